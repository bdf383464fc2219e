// Decorators for tests that need NVRTC or a CUDA device.
#pragma once

#include <doctest/doctest.h>

#include "base/environment.h"
#include "ferrule/cuda.h"
#include "runtime/cuda/compiler.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::testing {

/// Skips a test unless the need is met. CTest runs each suite apart, so that it can report that.
struct Need {
  const char* suite;
  bool is_met;

  void fill(doctest::detail::TestCase& test) const {
    test.m_test_suite = suite;
    test.m_skip = !is_met;
  }
};

/// With KERNEL_TESTS_NEED_NVRTC=1 the tests run, and fail, without it.
inline Need needs_nvrtc() {
  return {"nvrtc", environment_flag("KERNEL_TESTS_NEED_NVRTC", false) ||
                       Loaded<cuda::CompilerApi>::find() != nullptr};
}

inline Need needs_cuda() { return {"cuda", ferrule::cuda::is_available()}; }

}  // namespace ferrule::detail::testing
