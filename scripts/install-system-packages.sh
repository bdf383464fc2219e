#!/usr/bin/env bash
# Installs the system packages that a job needs and this machine lacks, by apt or Homebrew. Where
# there is neither, it names the missing programs, and leaves it to CMake to name the libraries.
set -euo pipefail

if [[ $(uname) == Darwin ]]; then
  if ! command -v brew >/dev/null; then
    echo "Install Homebrew (https://brew.sh), which also installs Apple's compiler." >&2
    exit 1
  fi
  formulae=(cmake ninja ccache highway fmt nlohmann-json xxhash doctest python@3.12 open-mpi)
  [[ ${1:-} != lint ]] || formulae=(llvm)
  for formula in "${formulae[@]}"; do
    [[ -e $(brew --prefix)/opt/$formula ]] || brew install --quiet "$formula"
  done
  exit 0
fi

missing=()

# program COMMAND PACKAGE
program() {
  command -v "$1" >/dev/null || missing+=("$2")
}

# library HEADER PACKAGE. A copy that did not come from apt counts too.
library() {
  command -v apt-get >/dev/null || return 0
  [[ -e /usr/include/$1 || -e /usr/local/include/$1 ]] || missing+=("$2")
}

# python_has CODE PACKAGE
python_has() {
  "${PYTHON:-python3}" -c "$1" 2>/dev/null || missing+=("$2")
}

case "${1:-}" in
  build)
    program "${CXX:-c++}" g++
    program cmake cmake
    program ninja ninja-build
    if command -v apt-get >/dev/null; then program ccache ccache; fi
    library hwy/highway.h libhwy-dev
    library fmt/format.h libfmt-dev
    library nlohmann/json.hpp nlohmann-json3-dev
    library doctest/doctest.h doctest-dev
    if [[ $(uname -m) == x86_64 ]]; then library xbyak/xbyak.h libxbyak-dev; fi
    library xxhash.h libxxhash-dev
    library zlib.h zlib1g-dev
    if command -v apt-get >/dev/null; then program mpirun openmpi-bin; fi
    python_has 'import ensurepip, venv' python3-venv
    python_has 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' \
      python3-dev
    ;;
  lint)
    program clang-format clang-format
    if grep -qs bookworm /etc/os-release; then
      program clang-tidy-22 clang-tidy-22
    else
      program clang-tidy clang-tidy
    fi
    ;;
  metal)
    program clang clang
    program ld binutils
    ;;
  fuzz)
    if grep -qs bookworm /etc/os-release; then
      program clang++-22 clang-22
      compgen -G '/usr/lib/llvm-22/lib/clang/*/lib/*/libclang_rt.fuzzer*' >/dev/null ||
        missing+=(libclang-rt-22-dev)
    else
      program clang++ clang
    fi
    ;;
  cross)
    program qemu-aarch64 qemu-user
    [[ -e /usr/aarch64-linux-gnu/lib/libc.so.6 ]] || missing+=(libc6-arm64-cross)
    ;;
  *)
    echo "usage: $0 (build | lint | metal | fuzz | cross)" >&2
    exit 2
    ;;
esac

((${#missing[@]})) || exit 0

if ! command -v apt-get >/dev/null; then
  echo "Install your system's equivalents of these Debian packages: ${missing[*]}" >&2
  exit 1
fi

as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo "${as_root[@]}")
fi

echo "Installing ${missing[*]}"
# One unreachable source fails the update, though the packages may all come from the others.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}"
