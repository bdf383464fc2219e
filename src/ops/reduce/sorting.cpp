#include <bit>
#include <cmath>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/elementwise/complex.h"
#include "ops/indexing/windows.h"

namespace ferrule {

using namespace detail;

namespace {

/// An array and the axis to sort it along.
class Lines {
 public:
  Lines(std::string_view op, const Array& a, std::optional<int> axis, StreamOrDevice where)
      : op_(op),
        array_(axis ? a : with_shape(a, {a.size()}, where.device())),
        axis_(checked_axis(op, axis.value_or(0), array_.ndim())),
        where_(where) {
    if (length() >= UINT32_MAX)
      refuse<SizeOverflow>(op, "uint32 cannot index {} elements.", length());
  }

  [[nodiscard]] std::int64_t length() const { return array_.shape(axis_); }

  [[nodiscard]] const Lines& with_element(std::int64_t kth) const {
    if (kth < -length() || kth >= length())
      refuse(op_, "axis {} of shape {} has no element {}.", axis_, array_.shape(), kth);
    return *this;
  }

  [[nodiscard]] Array order() const {
    if (array_.dtype() != Dtype::Complex64) return order_of(array_);
    return order_of(order_keys(array_, NanPlace::Last, where_.device()));
  }

  /// A part of the sorted array.
  [[nodiscard]] Array sorted(const Slice& part = {}) const {
    return take_at(array_, slice_axis(order(), axis_, part));
  }

  /// Fewer elements, among which are the `count` largest. A line is laid out as a matrix; those lie
  /// in the `count` columns with the largest maxima, or in the row that is left over.
  [[nodiscard]] Array candidates(std::int64_t count) const {
    constexpr std::int64_t shortest_line = 256;
    if (count == 0 || length() < shortest_line || length() < 16 * count) return array_;
    // Whole vectors, and about as many as there are candidates.
    const std::int64_t columns =
        round_up(static_cast<std::int64_t>(std::sqrt(length() * count)), 16);
    const std::int64_t rows = length() / columns;
    const Array matrix =
        unflatten(slice_axis(array_, axis_, {0, rows * columns}), axis_, {rows, columns}, where_);
    const Array order = argsort(max(matrix, axis_, true, where_), axis_ + 1, where_);
    const Array best =
        take_along_axis(matrix, slice_axis(order, axis_ + 1, {-count}), axis_ + 1, where_);
    return concatenate(
        {flatten(best, axis_, axis_ + 1, where_), slice_axis(array_, axis_, {rows * columns})},
        axis_, where_);
  }

 private:
  [[nodiscard]] Array order_of(const Array& a) const {
    return swapaxes(make_arg_sort(swapaxes(a, axis_, -1), where_.device()), axis_, -1);
  }
  [[nodiscard]] Array take_at(const Array& a, const Array& places) const {
    return take_along_axis(a, places, axis_, where_);
  }

  std::string_view op_;
  Array array_;
  int axis_;
  StreamOrDevice where_;
};

Array comes_before(const Array& a, const Array& b, StreamOrDevice s) {
  if (!is_inexact(a.dtype())) return less(a, b, s);
  return logical_and(logical_not(greater_equal(a, b, s), s), equal(a, a, s), s);
}

}  // namespace

Array sort(const Array& a, std::optional<int> axis, StreamOrDevice where) {
  return Lines("sort", a, axis, where).sorted();
}
Array argsort(const Array& a, std::optional<int> axis, StreamOrDevice where) {
  return Lines("argsort", a, axis, where).order();
}
Array partition(const Array& a, std::int64_t kth, std::optional<int> axis, StreamOrDevice where) {
  return Lines("partition", a, axis, where).with_element(kth).sorted();
}
Array argpartition(const Array& a, std::int64_t kth, std::optional<int> axis,
                   StreamOrDevice where) {
  return Lines("argpartition", a, axis, where).with_element(kth).order();
}

Array topk(const Array& a, std::int64_t count, std::optional<int> axis, StreamOrDevice where) {
  const Lines lines("topk", a, axis, where);
  if (count < 0 || count > lines.length()) {
    refuse("topk", "cannot take {} of {} elements, in shape {}.", count, lines.length(), a.shape());
  }
  const Lines fewer("topk", lines.candidates(count), axis.value_or(0), where);
  return fewer.sorted({fewer.length() - count});
}

Array median(const Array& a, const AxisChoice& axes, bool keepdims, StreamOrDevice s) {
  const Axes reduced = chosen_axes("median", axes, a.ndim());
  Axes order;
  Shape lines;
  Shape shape;
  std::int64_t count = 1;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    const bool stays = !contains(reduced, axis);
    if (stays || keepdims) shape.push_back(stays ? a.shape(axis) : 1);
    if (!stays) {
      count *= a.shape(axis);
      continue;
    }
    order.push_back(axis);
    lines.push_back(a.shape(axis));
  }
  if (count == 0) refuse("median", "cannot reduce over an axis of size 0, in shape {}.", a.shape());
  order.append(reduced.begin(), reduced.end());
  lines.push_back(count);
  const Array sorted = sort(reshape(transpose(a, order), lines, s), -1, s);
  const auto at = [&](std::int64_t place) {
    return astype(take(sorted, place, -1, s), working_dtype(a.dtype()), s);
  };
  const Array low = at((count - 1) / 2);
  const Array high = at(count / 2);
  // Halving first would lose the smallest numbers, and adding first the largest.
  const Array total = add(low, high, s);
  const Array halves = add(multiply(low, 0.5, s), multiply(high, 0.5, s), s);
  const Array middle = where(isinf(total, s), halves, multiply(total, 0.5, s), s);
  const Array last = at(-1);
  return reshape(astype(where(isnan(last, s), last, middle, s), inexact_dtype(a.dtype()), s), shape,
                 s);
}

Array searchsorted(const Array& sorted, const Array& values, Side side, StreamOrDevice s) {
  constexpr std::string_view op = "searchsorted";
  if (sorted.ndim() != 1)
    refuse(op, "the sorted array must have one axis, but has shape {}.", sorted.shape());
  if (sorted.size() > INT32_MAX)
    refuse<SizeOverflow>(op, "it cannot search {} elements.", sorted.size());
  const Dtype dtype = common_dtype(op, sorted, values);
  const Array wanted = astype(values, dtype, s);
  // Each step passes over as many elements as its bit is worth, if they all come first.
  Array passed = zeros(values.shape(), Dtype::UInt32, s);
  const auto count = static_cast<std::uint32_t>(sorted.size());
  for (std::uint32_t step = std::bit_floor(count); step != 0; step /= 2) {
    const Array last = minimum(add(passed, step - 1, s), count - 1, s);
    const Array element = astype(take(sorted, last, 0, s), dtype, s);
    const Array is_first = side == Side::Left ? comes_before(element, wanted, s)
                                              : logical_not(comes_before(wanted, element, s), s);
    passed = where(is_first, add(last, 1, s), passed, s);
  }
  return passed;
}

}  // namespace ferrule
