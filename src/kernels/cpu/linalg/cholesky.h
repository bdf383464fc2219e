// Cholesky's factorization with GEMM's micro-kernel, on the pool.
#pragma once

#include <cstdint>

#include "kernels/cpu/linalg/problems.h"
#include "kernels/cpu/simd/dispatch.h"

namespace ferrule::detail::cpu {

/// Beyond this a panel leaves the second cache, and LAPACK is quicker.
inline constexpr std::int64_t largest_in_panels = 2048;

/// Enough for panels of up to 256 bytes.
constexpr std::int64_t panel_scratch_bytes(std::int64_t n, std::int64_t element_bytes) {
  const std::int64_t side = n + 2 * 256 / element_bytes;
  return side * side * element_bytes / 2;
}

/// Writes the lower factor by columns. False unless the matrix is positive definite. The panels
/// take the first area of scratch space.
extern Dispatched<bool(const HostProblem& problem)> factor_in_panels;

}  // namespace ferrule::detail::cpu
