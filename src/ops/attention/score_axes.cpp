#include "ops/attention/score_axes.h"

#include <algorithm>
#include <numeric>

#include "graph/nodes.h"

namespace ferrule::detail {
namespace {

void sort_by_axis(Factors& factors) { std::ranges::stable_sort(factors, {}, &Factor::axis); }

/// With axis i of the result being axis `order[i]` of `shape`.
Array permuted(const Array& a, const Shape& shape, const Axes& order) {
  return make_transpose(make_reshape(a, shape, default_device()), order);
}

}  // namespace

ScoreAxes::ScoreAxes(const Shape& scores) {
  std::int64_t stride = element_count(scores);
  int axis = -static_cast<int>(scores.size());
  for (const std::int64_t size : scores) {
    stride /= size;
    if (size > 1) factors_.push_back({size, stride, axis});
    ++axis;
  }
}

int ScoreAxes::axis_of(const Factor& part) const {
  const auto* found =
      std::ranges::find_if(factors_, [&](const Factor& own) { return own.contains(part); });
  return found != factors_.end() ? found->axis : 0;
}

bool ScoreAxes::varies(const Array& a, const Factor& part) const {
  const int axis = axis_of(part);
  return axis != 0 && -axis <= a.ndim() && a.shape(axis) != 1;
}

bool ScoreAxes::reshape(const Shape& shape) {
  Factors cut;
  Factor* next = factors_.begin();
  int axis = -static_cast<int>(shape.size());
  for (std::int64_t left : shape) {
    while (left > 1) {
      const std::int64_t size = std::min(left, next->size);
      if (left % size != 0 || next->size % size != 0) return false;
      left /= size;
      next->size /= size;
      cut.push_back({size, next->stride * next->size, axis});
      if (next->size == 1) ++next;
    }
    ++axis;
  }
  factors_ = cut;
  return true;
}

void ScoreAxes::transpose(const Axes& order) {
  const auto rank = static_cast<int>(order.size());
  for (Factor& factor : factors_)
    factor.axis =
        static_cast<int>(std::ranges::find(order, factor.axis + rank) - order.begin()) - rank;
  sort_by_axis(factors_);
}

ScoreAxes ScoreAxes::with_last_two_swapped() const {
  ScoreAxes result = *this;
  for (Factor& factor : result.factors_)
    factor.axis = factor.axis >= -2 ? -3 - factor.axis : factor.axis;
  sort_by_axis(result.factors_);
  return result;
}

ScoreAxes ScoreAxes::with_features(int axis) const {
  ScoreAxes result{Shape{}};
  for (const Factor& factor : factors_) {
    if (factor.axis != axis) result.factors_.push_back(factor);
  }
  result.factors_.push_back({0, 0, axis});
  sort_by_axis(result.factors_);
  return result;
}

Axes ScoreAxes::order_of(const Factors& parts) const {
  const auto place = [&](int i) {
    const auto* own =
        std::ranges::find_if(factors_, [&](const Factor& f) { return f.contains(parts[i]); });
    return std::pair(own, -parts[i].stride);
  };
  Axes order(parts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, place);
  return order;
}

Array ScoreAxes::grouped(const Array& a, std::span<const Factors> groups, Spread spread) const {
  Factors own;
  Shape narrow;
  Shape wide;
  Shape shape;
  for (const Factors& group : groups) {
    const auto differs = [&](const Factor& factor) { return varies(a, factor); };
    const bool repeats = spread == Spread::Repeating && shape.empty();
    bool is_spread = spread == Spread::Full || (!repeats && std::ranges::any_of(group, differs));
    shape.push_back(1);
    for (Factor factor : group) {
      if (factor.stride == 0) factor.size = a.shape(axis_of(factor));
      if (differs(factor)) own.push_back(factor);
      is_spread |= differs(factor);
      narrow.push_back(differs(factor) ? factor.size : 1);
      wide.push_back(is_spread ? factor.size : 1);
      shape.back() *= wide.back();
    }
  }
  const Axes order = order_of(own);
  Shape stored;
  Axes back(order.size());
  for (const int i : order) {
    back[i] = static_cast<int>(stored.size());
    stored.push_back(own[i].size);
  }
  Array result = std::ranges::is_sorted(back) ? a : permuted(a, stored, back);
  if (narrow != wide) result = make_broadcast(make_reshape(result, narrow, default_device()), wide);
  return make_reshape(result, shape, default_device());
}

Array ScoreAxes::ungrouped(const Array& a, const Factors& order, const Shape& shape) const {
  Shape sizes;
  for (const Factor& factor : order)
    sizes.push_back(factor.stride == 0 ? a.shape(-1) : factor.size);
  return make_reshape(permuted(a, sizes, order_of(order)), shape, default_device());
}

}  // namespace ferrule::detail
