// Ops whose results have a size that depends on the values. They evaluate what gives that size.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ferrule/ops/arguments.h"

namespace ferrule {

/// For each axis, the indices of the elements that are not zero, in row-major order. They are
/// int32, or int64 for more than 2^31 elements.
std::vector<Array> nonzero(const Array& a, StreamOrDevice where = {});

struct Unique {
  Array values;   ///< Sorted. Every NaN counts as another.
  Array index;    ///< uint32: where each first occurs in the flat array.
  Array inverse;  ///< uint32, in the array's shape: where each element is among the values.
  Array counts;   ///< int32.
};

/// With a `size`, nothing is evaluated: the largest values are dropped, or `fill` (by default the
/// first value) is added with a count of 0.
Unique unique(const Array& a, std::optional<std::int64_t> size = {},
              std::optional<ArrayOrScalar> fill = {}, StreamOrDevice where = {});

/// How often each number occurs in a vector of integers that are not negative, as int32; or the
/// sums of their weights.
Array bincount(const Array& a, const std::optional<Array>& weights = {},
               std::int64_t least_length = 0, StreamOrDevice where = {});

}  // namespace ferrule
