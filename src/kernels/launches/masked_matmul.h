// The launch of matmuls that sum over only a part of their depth.
#pragma once

#include <cstdint>

#include "kernels/launches/matmul.h"

namespace ferrule::detail {

/// The batch has one axis. The mask is dense, and as `MaskedMatmulParameters` describes it. What it
/// leaves out is not read.
struct MaskedMatmulLaunch {
  MatmulLaunch matmul;
  std::int64_t block_size = 0;
  Location mask;

  [[nodiscard]] bool has_segments() const { return block_size == 0; }
  /// As if the segments shared out the depth, or all blocks were kept.
  [[nodiscard]] Work work() const {
    const std::uint64_t depths = has_segments() ? 1 : matmul.batch[0];
    return {(depths * matmul.k * (matmul.m + matmul.n) + matmul.batch[0] * matmul.m * matmul.n) *
                size_of(matmul.dtype),
            2 * depths * matmul.m * matmul.n * matmul.k};
  }
};

}  // namespace ferrule::detail
