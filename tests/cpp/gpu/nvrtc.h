// For tests that compile kernels.
#pragma once

#include <doctest/doctest.h>

#include "runtime/cuda/compiler.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::testing {

/// Says so when there is none, and the test should return.
inline bool has_nvrtc() {
  if (Loaded<cuda::CompilerApi>::find() != nullptr) return true;
  MESSAGE("skipped: ", Loaded<cuda::CompilerApi>::failure());
  return false;
}

}  // namespace ferrule::detail::testing
