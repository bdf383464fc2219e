#!/usr/bin/env bash
# Builds for Apple silicon's processor on Linux, with zig's clang and libc++, in build/cross.
#
#   cross.sh macos   compiles and links the library and its tests for macOS
#   cross.sh neon    builds for Linux on aarch64, and runs the CPU kernels' tests under qemu
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
  macos) triple=aarch64-macos.14.0 system=Darwin processor=apple_m1 ;;
  neon) triple=aarch64-linux-gnu.2.28 system=Linux processor=neoverse_n1 ;;
  *)
    echo "usage: $0 (macos | neon)" >&2
    exit 2
    ;;
esac

root=$PWD/build/cross
if ! "$root/zig/bin/python" -c "import ziglang" 2>/dev/null; then
  "${PYTHON:-python3}" -m venv "$root/zig"
  "$root/zig/bin/pip" install --quiet 'ziglang==0.14.1'
fi
# On this processor ferrule needs only its libraries' headers, which are the same everywhere.
headers=$root/$1-headers
mkdir -p "$headers"
for library in doctest fmt hwy nlohmann xxhash.h zconf.h zlib.h; do
  ln -sfn "${HEADERS:-/usr/include}/$library" "$headers/$library"
done

compiler=$root/$1-c++
printf '#!/bin/sh\nexec "%s" -m ziglang c++ -target %s -mcpu=%s -g0 -fno-sanitize=undefined "$@"\n' \
  "$root/zig/bin/python" "$triple" "$processor" >"$compiler"
chmod +x "$compiler"

# Nothing is installed, so Apple's tool for that is never run.
cmake -S . -B "$root/$1" -G Ninja --log-level=WARNING -DFERRULE_BUILD_TESTS=ON -DFERRULE_WERROR=ON \
  -DCMAKE_SYSTEM_NAME=$system -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER="$compiler" \
  -DCMAKE_INSTALL_NAME_TOOL="$(type -P false)" -DFERRULE_CROSS_HEADERS="$headers" >/dev/null
cmake --build "$root/$1" --parallel "${JOBS:-$(nproc)}" -- -k 0

if [[ $1 == neon ]]; then
  qemu-aarch64 -L /usr/aarch64-linux-gnu "$root/neon/tests/cpp/ferrule_tests" \
    --source-file='*/kernels/*,*/half_test.cpp'
fi
