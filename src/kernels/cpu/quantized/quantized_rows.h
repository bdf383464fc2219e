// GEMV on rows of quantized weights, and dequantizing them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/quantized_matmul_shape.h"
#include "base/sizes.h"
#include "kernels/cpu/simd/dispatch.h"
#include "kernels/launches/quantized_matmul.h"

namespace ferrule::detail::cpu {

/// Some neighbouring rows of the weights.
struct QuantizedRows {
  const std::byte* codes;
  const std::byte* scales;
  const std::byte* biases;
  std::int64_t count;
  const std::byte* end;  ///< Of all the codes, beyond which nothing is read.
};

/// A row of x that is ready for `multiply_rows`: floats in the order that it reads them, and then
/// the sum of each group.
inline std::int64_t prepared_floats(const QuantizedMatmulShape& shape) {
  return round_up(shape.k, 128) + round_up(shape.groups(), 16);
}
extern Dispatched<void(const QuantizedMatmulShape& shape, const std::byte* x, float* prepared)>
    prepare_row;

/// What the next two need to work in.
inline std::int64_t row_room_floats(const QuantizedMatmulShape& shape) {
  return round_up(shape.groups(), 16) + round_up(shape.k / 4, 16) + 64;
}
/// Each of `count` prepared rows times each of the weights'. A row of `out` has `shape.n` elements.
extern Dispatched<void(const QuantizedMatmulShape& shape, const float* prepared, std::int64_t count,
                       const QuantizedRows& rows, std::byte* out, float* room)>
    multiply_rows;
/// Into dense rows of the dtype.
extern Dispatched<void(const QuantizedMatmulShape& shape, const QuantizedRows& rows, std::byte* out,
                       float* room)>
    dequantize_rows;

}  // namespace ferrule::detail::cpu
