// Grouping the rows of a gathered matmul by the matrix that they meet, whether sorted or not.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/quantized_matmul_shape.h"
#include "ferrule/small_vector.h"

namespace ferrule::detail::cpu {

/// Neighbouring places of a `RowOrder`, whose rows meet one matrix.
struct Run {
  std::int64_t matrix;
  std::int64_t first;
  std::int64_t count;
  bool has_dense_x;    ///< Its rows of x follow each other in memory.
  bool has_dense_out;  ///< And those of the result.
};

/// The rows of the result, in the order of their matrices.
class RowOrder {
 public:
  /// The indices are null if the shape has none. They are clamped.
  RowOrder(const QuantizedMatmulShape& shape, const std::uint32_t* lefts,
           const std::uint32_t* rights);

  /// Each matrix's rows, in the fewest equal runs of at most so many.
  [[nodiscard]] SmallVector<Run, 16> runs(std::int64_t most_rows) const;

  [[nodiscard]] std::int64_t out_row(std::int64_t place) const {
    return lefts_ == nullptr ? place : pair(place / shape_.m) * shape_.m + place % shape_.m;
  }
  [[nodiscard]] std::int64_t x_row(std::int64_t place) const {
    if (lefts_ == nullptr) return place;
    const std::int64_t left = lefts_[pair(place / shape_.m)];
    return std::min(left, shape_.lefts - 1) * shape_.m + place % shape_.m;
  }

 private:
  [[nodiscard]] std::int64_t pair(std::int64_t i) const { return pairs_.empty() ? i : pairs_[i]; }
  [[nodiscard]] std::int64_t matrix(std::int64_t pair) const {
    return rights_ == nullptr ? 0 : std::min<std::int64_t>(rights_[pair], shape_.rights - 1);
  }

  const QuantizedMatmulShape& shape_;
  const std::uint32_t* lefts_;
  const std::uint32_t* rights_;
  SmallVector<std::int64_t, 16> pairs_;  ///< Empty if they came sorted.
};

}  // namespace ferrule::detail::cpu
