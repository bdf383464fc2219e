#!/usr/bin/env bash
# Builds for Apple silicon's processor on Linux, with zig's clang and libc++, in build/cross.
#
#   cross.sh macos   compiles and links the library and its tests for macOS
#   cross.sh neon    builds for Linux on aarch64, and runs the CPU kernels' tests under qemu
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
  macos) triple=aarch64-macos.14.0 system=Darwin platform=osx-arm64 processor=apple_m1 ;;
  neon) triple=aarch64-linux-gnu.2.28 system=Linux platform=linux-aarch64 processor=neoverse_n1 ;;
  *)
    echo "usage: $0 (macos | neon)" >&2
    exit 2
    ;;
esac
if ! command -v micromamba >/dev/null; then
  echo "This takes micromamba, for conda-forge's builds of the libraries: https://mamba.readthedocs.io" >&2
  exit 1
fi

root=$PWD/build/cross
libraries=$root/$1-libraries
if [[ ! -x $root/zig/bin/python-zig ]]; then
  "${PYTHON:-python3}" -m venv "$root/zig"
  "$root/zig/bin/pip" install --quiet 'ziglang==0.14.1'
fi
if [[ ! -d $libraries ]]; then
  packages=(libhwy fmt nlohmann_json doctest)
  [[ $1 == macos ]] || packages+=(sysroot_linux-aarch64=2.28)
  CONDA_OVERRIDE_OSX=14.0 CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes \
    --prefix "$libraries" --platform "$platform" --channel conda-forge "${packages[@]}"
fi

compiler=$root/$1-c++
printf '#!/bin/sh\nexec "%s" c++ -target %s -mcpu=%s -g0 -fno-sanitize=undefined "$@"\n' \
  "$root/zig/bin/python-zig" "$triple" "$processor" >"$compiler"
chmod +x "$compiler"

# Nothing is installed, so Apple's tool for that is never run.
cmake -S . -B "$root/$1" -G Ninja --log-level=WARNING -DFERRULE_BUILD_TESTS=ON -DFERRULE_WERROR=ON \
  -DCMAKE_SYSTEM_NAME=$system -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER="$compiler" \
  -DCMAKE_INSTALL_NAME_TOOL="$(type -P false)" -DCMAKE_PREFIX_PATH="$libraries" >/dev/null
cmake --build "$root/$1" --parallel "${JOBS:-$(nproc)}" -- -k 0

if [[ $1 == neon ]]; then
  qemu-aarch64 -L "$libraries/aarch64-conda-linux-gnu/sysroot" -E LD_LIBRARY_PATH="$libraries/lib" \
    "$root/neon/tests/cpp/ferrule_tests" --source-file='*/kernels/*,*/half_test.cpp'
fi
