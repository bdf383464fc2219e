// The order of a short row, in which an element's place is the count of those that come before it.
#pragma once

#include <cstdint>

#include "ferrule/dtype.h"
#include "kernels/cpu/simd/dispatch.h"

namespace ferrule::detail::cpu {

inline constexpr std::int64_t longest_counted = 256;

/// Writes the indices of the first `count` ranks in their stable order. It may read
/// `longest_counted` of them.
extern Dispatched<void(const std::uint32_t* ranks, std::int64_t count, std::uint32_t* out)>
    order_by_counting;

/// Rows so short that each gets one lane of a vector, of a dtype of 32 bits or a 16-bit float.
struct ShortRows {
  static constexpr std::int64_t longest = 48;

  [[nodiscard]] bool suit() const {
    return (size_of(dtype) == 4 || is_half(dtype)) && length <= longest && 2 * rows >= length;
  }

  Dtype dtype;
  std::int64_t rows;
  std::int64_t length;
  /// The places of each row's order that the result has. It has indices, or the 32-bit elements.
  std::int64_t first = 0;
  std::int64_t count = length;
  bool gives_elements = false;
  /// Unless it is -1, each side of this place is in the order of its indices instead.
  std::int64_t partition = -1;
};

/// On all threads.
extern Dispatched<void(const ShortRows& rows, const void* from, std::uint32_t* out)>
    order_short_rows;

}  // namespace ferrule::detail::cpu
