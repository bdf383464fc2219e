// A quantized matmul's launch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/quantized_matmul_shape.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// All operands are dense, and as `QuantizedMatmulParameters` describes them. Sums are in float32.
struct QuantizedMatmulLaunch {
  QuantizedMatmulShape shape;
  Location x;
  Location weights;
  Location scales;
  Location biases;
  Location left_indices;
  Location right_indices;
  Location out;

  [[nodiscard]] Work work() const {
    const std::uint64_t size = size_of(shape.dtype);
    const std::uint64_t row =
        shape.row_bytes() + shape.groups() * (shape.format.has_biases() ? 2 * size : 1);
    return {std::min(shape.pairs, shape.rights) * shape.rows() * row +
                (shape.lefts * shape.k + shape.pairs * shape.n) * shape.m * size,
            std::uint64_t{2} * shape.pairs * shape.m * shape.n * shape.k};
  }
};

}  // namespace ferrule::detail
