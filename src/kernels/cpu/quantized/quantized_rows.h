// GEMV on rows of quantized weights, and dequantizing them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/quantized_matmul_shape.h"
#include "base/sizes.h"
#include "kernels/cpu/gemm/matmul.h"
#include "kernels/cpu/simd/dispatch.h"

namespace ferrule::detail::cpu {

/// Some neighbouring rows of the weights.
struct QuantizedRows {
  const std::byte* codes;
  const std::byte* scales;
  const std::byte* biases;
  std::int64_t count;
  const std::byte* end;  ///< Of all the codes, beyond which nothing is read.

  [[nodiscard]] QuantizedRows part(const QuantizedMatmulShape& shape, std::int64_t first,
                                   std::int64_t rows) const {
    const bool has_biases = shape.format.has_biases();
    const std::int64_t offset =
        first * shape.groups() * (has_biases ? static_cast<std::int64_t>(size_of(shape.dtype)) : 1);
    return {codes + first * shape.row_bytes(), scales + offset,
            has_biases ? biases + offset : nullptr, rows, end};
  }
};

struct ResultRows {
  std::byte* data;
  std::int64_t stride;  ///< In elements.
};

/// A row of x that is ready for `multiply_rows`: floats in the order that it reads them, and then
/// the sum of each group.
inline std::int64_t prepared_floats(const QuantizedMatmulShape& shape) {
  return round_up(shape.k, 128) + round_up(shape.groups(), 16);
}
extern Dispatched<void(const QuantizedMatmulShape& shape, const std::byte* x, float* prepared)>
    prepare_row;

/// What the rest need to work in.
inline std::int64_t row_room_floats(const QuantizedMatmulShape& shape) {
  return round_up(shape.groups(), 16) + round_up(shape.row_length() / 4, 16) + 64;
}
inline constexpr int most_prepared_rows = 4;
/// Each of `count` prepared rows times each of the weights'.
extern Dispatched<void(const QuantizedMatmulShape& shape, const float* prepared, std::int64_t count,
                       const QuantizedRows& rows, ResultRows out, float* room)>
    multiply_rows;
/// So many weights of each row, from `first` on, into dense rows of the dtype. Both are multiples
/// of 16.
extern Dispatched<void(const QuantizedMatmulShape& shape, const QuantizedRows& rows,
                       std::int64_t first, std::int64_t count, std::byte* out, float* room)>
    dequantize_columns;
inline void dequantize_rows(const QuantizedMatmulShape& shape, const QuantizedRows& rows,
                            std::byte* out, float* room) {
  dequantize_columns(shape, rows, 0, shape.k, out, room);
}

inline constexpr std::int64_t most_across_columns = 512;
/// As `gemv_by_rows`, where `b` is these rows from weight `first` on.
extern Dispatched<void(const QuantizedMatmulShape& shape, const Matmul& matmul,
                       const MatmulBlock& block, const QuantizedRows& rows, std::int64_t first,
                       float* room)>
    gemv_across;

}  // namespace ferrule::detail::cpu
