// A run's product with a block of columns, by the dense kernels. Quantized weights are dequantized
// for them a piece at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/quantized_matmul_shape.h"
#include "kernels/cpu/gemm/matmul.h"
#include "kernels/cpu/quantized/quantized_rows.h"

namespace ferrule::detail::cpu {

/// Up to so many rows are a GEMV, of any number of columns, or `most_across_columns` across the
/// groups. More are a GEMM, of up to `block_columns`.
inline constexpr std::int64_t most_direct_rows = 2 * few_rows;
inline constexpr std::int64_t block_columns = panel_bytes / sizeof(float);

struct DenseBlock {
  const std::byte* x;
  std::int64_t x_stride;
  std::int64_t rows;
  /// The columns' own rows. Across the groups it is the whole matrix, and `first_column` counts.
  QuantizedRows weights;
  std::int64_t first_column;
  std::int64_t columns;
  ResultRows out;
};

/// The room that a block of up to so many rows needs.
std::int64_t dense_room_bytes(const QuantizedMatmulShape& shape, std::int64_t rows);

/// Quantized weights must have more than `most_direct_rows`, or go across the groups.
void multiply_dense(const QuantizedMatmulShape& shape, const DenseBlock& block, std::byte* room);

}  // namespace ferrule::detail::cpu
