// Multiplying quantized weights by rows of 16-bit floats, with integer dot products.
//
// Note [Rounded rows]
// Each group of a row of x becomes 16-bit integers times a power of two, its *step*. With 8 bits, a
// product would have over three times the error that rounding x to bfloat16 gives. With 16 it has
// about a hundredth of it, unless an outlier makes the step of its group large. So a row is rounded
// only if the worst error that its steps allow is within twice what bfloat16 gives a row of its
// ordinary elements. Their size is the geometric mean, which outliers hardly raise: the weights
// that they meet may be zero. Other rows, and those with a NaN or an infinity, stay floats.
//
// A *quad* is four codes of one row of the weights, each in a byte of a word. A rounded row is two
// *planes*, each with a word for every quad. Where the processor multiplies bytes, the planes have
// the integers' high bytes and their low ones. Elsewhere they have the whole integers that meet a
// quad's even bytes, and those that meet its odd ones.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/quantized_matmul_shape.h"
#include "base/sizes.h"
#include "kernels/cpu/quantized/quantized_rows.h"
#include "kernels/cpu/simd/dispatch.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {

/// Where things are in a rounded row, in bytes. After its words, the first plane has each group's
/// step, and the second each group's sum.
struct RoundedLayout {
  explicit RoundedLayout(const QuantizedMatmulShape& shape)
      : floats_at(round_up(shape.k, line_bytes)),
        // An odd number of lines, so that planes fall into different sets of the cache.
        plane_bytes((floats_at + round_up(4 * shape.groups(), line_bytes)) | line_bytes) {}

  [[nodiscard]] std::int64_t row_bytes() const { return 2 * plane_bytes; }

  std::int64_t floats_at;
  std::int64_t plane_bytes;
};

/// The limits of `integer_gemm`. It may read up to a whole number of `rounded_strip` rows.
inline constexpr std::int64_t most_rounded_rows = 528;
inline constexpr std::int64_t rounded_strip = 8;

/// Up to how many rows integers are the quickest way, or 0 if they cannot be used.
extern Dispatched<std::int64_t(const QuantizedMatmulShape& shape)> rows_for_integers;

/// False if the row must stay floats.
extern Dispatched<bool(const QuantizedMatmulShape& shape, const std::byte* x, std::byte* rounded)>
    round_row;

/// Each of `count` rounded rows times each of the weights'. Both use the thread's workspace.
using IntegerMatmul = void(const QuantizedMatmulShape& shape, const std::byte* rounded,
                           std::int64_t count, const QuantizedRows& rows, ResultRows out);
extern Dispatched<IntegerMatmul> integer_gemm;
extern Dispatched<IntegerMatmul> integer_gemv;
inline constexpr std::int64_t most_gemv_rows = 2;
inline bool suits_integer_gemv(const QuantizedMatmulShape& shape, std::int64_t count) {
  // Its workspace has each row of x, and perhaps a copy of four of the weights.
  return count <= most_gemv_rows && (3 * count + 5) * shape.k + 4 * kibibyte <= workspace_bytes;
}

}  // namespace ferrule::detail::cpu
