#include <bit>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/elementwise/complex.h"
#include "ops/indexing/windows.h"
#include "ops/reduce/selection.h"

namespace ferrule {

using namespace detail;

namespace {

/// A shorter line's median comes quicker from its sort.
constexpr std::int64_t shortest_selected_median = 64;

/// An array with the axis to sort it along moved to the end, and dense.
class Lines {
 public:
  Lines(std::string_view op, const Array& a, std::optional<int> axis, StreamOrDevice where)
      : op_(op),
        device_(where.device()),
        given_(axis ? a : with_shape(a, {a.size()}, device_)),
        axis_(checked_axis(op, axis.value_or(0), given_.ndim())),
        rows_(make_contiguous(swapaxes(given_, axis_, -1), device_)) {
    if (length() >= UINT32_MAX)
      refuse<SizeOverflow>(op, "uint32 cannot index {} elements.", length());
  }

  [[nodiscard]] std::int64_t length() const { return rows_.shape(-1); }

  // These give indices along the last axis.
  [[nodiscard]] Array order() const { return make_arg_sort(keys(), device_); }
  [[nodiscard]] Array select(SelectionKind kind, std::int64_t kth) const {
    if (kth < -length() || kth >= length())
      refuse(op_, "axis {} of shape {} has no element {}.", axis_, given_.shape(), kth);
    return select_along_rows(keys(), kind, kth < 0 ? kth + length() : kth, device_);
  }

  // These put the axis back in its place.
  [[nodiscard]] Array indices(const Array& places) const { return swapaxes(places, axis_, -1); }
  [[nodiscard]] Array values(const Array& places) const {
    return swapaxes(take_along_axis(rows_, places, -1, device_), axis_, -1);
  }

 private:
  [[nodiscard]] Array keys() const {
    return rows_.dtype() == Dtype::Complex64 ? order_keys(rows_, NanPlace::Last, device_) : rows_;
  }

  std::string_view op_;
  DeviceId device_;
  Array given_;
  int axis_;
  Array rows_;
};

Array comes_before(const Array& a, const Array& b, StreamOrDevice s) {
  if (!is_inexact(a.dtype())) return less(a, b, s);
  return logical_and(logical_not(greater_equal(a, b, s), s), equal(a, a, s), s);
}

}  // namespace

Array sort(const Array& a, std::optional<int> axis, StreamOrDevice where) {
  const Lines lines("sort", a, axis, where);
  return lines.values(lines.order());
}
Array argsort(const Array& a, std::optional<int> axis, StreamOrDevice where) {
  const Lines lines("argsort", a, axis, where);
  return lines.indices(lines.order());
}
Array partition(const Array& a, std::int64_t kth, std::optional<int> axis, StreamOrDevice where) {
  const Lines lines("partition", a, axis, where);
  return lines.values(lines.select(SelectionKind::Partition, kth));
}
Array argpartition(const Array& a, std::int64_t kth, std::optional<int> axis,
                   StreamOrDevice where) {
  const Lines lines("argpartition", a, axis, where);
  return lines.indices(lines.select(SelectionKind::Partition, kth));
}

Array topk(const Array& a, std::int64_t count, std::optional<int> axis, StreamOrDevice where) {
  const Lines lines("topk", a, axis, where);
  if (count < 0 || count > lines.length()) {
    refuse("topk", "cannot take {} of {} elements, in shape {}.", count, lines.length(), a.shape());
  }
  if (count != 0 && 2 * count <= lines.length())
    return lines.values(lines.select(SelectionKind::Largest, -count));
  const Array order = lines.order();
  return lines.values(slice_axis(order, order.ndim() - 1, {lines.length() - count}));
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
  const Array rows = make_contiguous(reshape(transpose(a, order), lines, s), s.device());
  const Lines selected("median", rows, -1, s);
  const std::optional<Array> sorted =
      count < shortest_selected_median ? std::optional(sort(rows, -1, s)) : std::nullopt;
  const auto at = [&](std::int64_t place) {
    const Array element =
        sorted ? take(*sorted, place, -1, s)
               : squeeze(selected.values(selected.select(SelectionKind::Element, place)), -1);
    return astype(element, working_dtype(a.dtype()), s);
  };
  const Array low = at((count - 1) / 2);
  const Array high = count % 2 == 1 ? low : at(count / 2);
  // Halving first would lose the smallest numbers, and adding first the largest.
  const Array total = add(low, high, s);
  const Array halves = add(multiply(low, 0.5, s), multiply(high, 0.5, s), s);
  const Array middle = where(isinf(total, s), halves, multiply(total, 0.5, s), s);
  // NaN comes last in a sort, and wins a maximum.
  const Array last = sorted ? at(-1) : max(rows, -1, false, s);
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
