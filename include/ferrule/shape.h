// Shapes and strides.
#pragma once

#include <cstdint>
#include <string>

#include "ferrule/small_vector.h"

namespace ferrule {

using Shape = SmallVector<std::int64_t, 5>;
/// Steps between neighbours along each axis, in elements. They may be zero or negative.
using Strides = SmallVector<std::int64_t, 5>;
using Axes = SmallVector<int, 6>;

inline constexpr int max_rank = 32;

inline std::int64_t element_count(const Shape& shape) noexcept {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

/// The strides of a dense row-major array.
Strides contiguous_strides(const Shape& shape);

/// The shape as Python prints a tuple: "(2, 3)", "(5,)", "()".
std::string to_string(const Shape& shape);

}  // namespace ferrule
