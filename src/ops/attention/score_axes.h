// Following the axes of an attention's scores through reshapes and transpositions.
//
// The scores are as the first matmul gives them. Views cut their axes into *factors*, and put those
// in other orders and groups. A factor is known by its stride in that first array.
#pragma once

#include <cstdint>
#include <span>

#include "graph/op.h"

namespace ferrule::detail {

struct Factor {
  std::int64_t size;
  std::int64_t stride;  ///< 0 for the features, which the scores do not have.
  int axis;             ///< Counted from the end, so it is negative.

  [[nodiscard]] bool contains(const Factor& part) const {
    return stride == 0 ? part.stride == 0 : part.stride >= stride && part.stride < stride * size;
  }
};
using Factors = SmallVector<Factor, 8>;

inline constexpr Factor feature_factor{0, 0, -1};

/// Which factors make up each axis of an array.
class ScoreAxes {
 public:
  explicit ScoreAxes(const Shape& scores);

  /// In row-major order.
  [[nodiscard]] const Factors& factors() const { return factors_; }
  /// Of a factor of these or of later axes; 0 if it is not among them.
  [[nodiscard]] int axis_of(const Factor& part) const;
  /// Whether an array that broadcasts to these axes differs along it.
  [[nodiscard]] bool varies(const Array& a, const Factor& part) const;

  /// False, if no cutting of factors can give that shape.
  [[nodiscard]] bool reshape(const Shape& shape);
  void transpose(const Axes& order);
  [[nodiscard]] ScoreAxes with_last_two_swapped() const;
  /// With the features in the place of an axis.
  [[nodiscard]] ScoreAxes with_features(int axis) const;

  enum class Spread : std::uint8_t {
    Full,
    Least,      ///< A group along which the array does not differ has size 1.
    Repeating,  ///< The same, and the first group also leaves out such factors in front.
  };
  /// An array that broadcasts to these axes, with one axis for each group of factors instead. The
  /// groups have every factor along which it differs.
  [[nodiscard]] Array grouped(const Array& a, std::span<const Factors> groups, Spread spread) const;
  /// The other way: `a` has these factors in this order, and the result has `shape`.
  [[nodiscard]] Array ungrouped(const Array& a, const Factors& order, const Shape& shape) const;

 private:
  /// The places in `parts`, in the row-major order of these axes.
  [[nodiscard]] Axes order_of(const Factors& parts) const;

  Factors factors_;
};

}  // namespace ferrule::detail
