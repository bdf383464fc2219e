// The shape ops that give another view of the same elements.
#include <algorithm>
#include <numeric>

#include "ferrule/ops/shapes.h"
#include "graph/copies.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"

namespace ferrule {

using namespace detail;

namespace {

/// `wanted` with its -1 worked out, so that it has as many elements as `from`.
Shape resolved_shape(std::string_view op, const Shape& from, const Shape& wanted) {
  Shape shape = wanted;
  std::int64_t* open = nullptr;
  std::int64_t known = 1;
  for (std::int64_t& size : shape) {
    if (size == -1 && open == nullptr) {
      open = &size;
    } else if (size < 0) {
      refuse(op, "in the shape {}, only one size may be -1 and no other negative.", wanted);
    } else {
      known = checked_product(op, known, size);
    }
  }
  const std::int64_t count = element_count(from);
  if (open != nullptr && known == 0) {
    refuse(op, "the -1 in the empty shape {} could be any size. Give it.", wanted);
  }
  if (open != nullptr ? count % known != 0 : count != known) {
    refuse(op, "cannot reshape {}, which has {} elements, into {}.", from, count, wanted);
  }
  if (open != nullptr) *open = count / known;
  return shape;
}

/// `shape` with the axes from `first` up to `last` replaced.
Shape spliced(const Shape& shape, int first, int last, const Shape& middle) {
  Shape result(shape.begin(), shape.begin() + first);
  result.append(middle.begin(), middle.end());
  result.append(shape.begin() + last, shape.end());
  return result;
}

Axes in_order(int rank) {
  Axes order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Array permuted(const Array& a, const Axes& order) {
  return std::is_sorted(order.begin(), order.end()) ? a : make_transpose(a, order);
}

bool is_column_major(const Array& a) {
  std::int64_t dense = 1;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    if (a.shape()[axis] != 1 && a.strides()[axis] != dense) return false;
    dense *= a.shape()[axis];
  }
  return true;
}

}  // namespace

Array reshape(const Array& a, const Shape& shape, StreamOrDevice where) {
  return with_shape(a, resolved_shape("reshape", a.shape(), shape), where.device());
}

Array flatten(const Array& a, int first, int last, StreamOrDevice where) {
  const int rank = a.ndim();
  if (rank == 0) return make_reshape(a, {1}, where.device());
  const int begin = std::max(first < 0 ? first + rank : first, 0);
  const int end = std::min(last < 0 ? last + rank : last, rank - 1) + 1;
  if (begin >= end) {
    refuse("flatten", "the shape {} has no axes from {} to {}.", a.shape(), first, last);
  }
  const Shape merged(a.shape().begin() + begin, a.shape().begin() + end);
  return with_shape(a, spliced(a.shape(), begin, end, {element_count(merged)}), where.device());
}

Array unflatten(const Array& a, int axis, const Shape& sizes, StreamOrDevice where) {
  axis = checked_axis("unflatten", axis, a.ndim());
  if (sizes.empty()) refuse("unflatten", "give at least one size.");
  const Shape middle = resolved_shape("unflatten", {a.shape()[axis]}, sizes);
  return with_shape(a, spliced(a.shape(), axis, axis + 1, middle), where.device());
}

Array squeeze(const Array& a, const AxisChoice& axes, StreamOrDevice where) {
  const Axes dropped = chosen_axes("squeeze", axes, a.ndim());
  Shape shape;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    const std::int64_t size = a.shape()[axis];
    if (size == 1 && contains(dropped, axis)) continue;
    if (axes.listed() != nullptr && contains(dropped, axis)) {
      refuse("squeeze", "axis {} of the shape {} does not have size 1.", axis, a.shape());
    }
    shape.push_back(size);
  }
  return with_shape(a, shape, where.device());
}

Array expand_dims(const Array& a, const Axes& axes, StreamOrDevice where) {
  const int rank = a.ndim() + static_cast<int>(axes.size());
  Shape shape = a.shape();
  for (const int axis : chosen_axes("expand_dims", axes, rank))
    shape.insert(shape.begin() + axis, 1);
  return with_shape(a, shape, where.device());
}

Array expand_dims(const Array& a, int axis, StreamOrDevice where) {
  Shape shape = a.shape();
  shape.insert(shape.begin() + checked_axis("expand_dims", axis, a.ndim() + 1), 1);
  return make_reshape(a, shape, where.device());
}

Array transpose(const Array& a, const AxisChoice& order, StreamOrDevice /*where*/) {
  const Axes* listed = order.listed();
  if (listed == nullptr) {
    Axes reversed = in_order(a.ndim());
    std::reverse(reversed.begin(), reversed.end());
    return permuted(a, reversed);
  }
  if (listed->size() != a.shape().size()) {
    refuse("transpose", "got {} axes for the shape {}. Give each axis once.", listed->size(),
           a.shape());
  }
  return permuted(a, checked_axes("transpose", *listed, a.ndim()));
}

Array swapaxes(const Array& a, int first, int second, StreamOrDevice /*where*/) {
  Axes order = in_order(a.ndim());
  std::swap(order[checked_axis("swapaxes", first, a.ndim())],
            order[checked_axis("swapaxes", second, a.ndim())]);
  return permuted(a, order);
}

Array moveaxis(const Array& a, int source, int destination, StreamOrDevice /*where*/) {
  source = checked_axis("moveaxis", source, a.ndim());
  destination = checked_axis("moveaxis", destination, a.ndim());
  Axes order = in_order(a.ndim());
  order.erase(order.begin() + source);
  order.insert(order.begin() + destination, source);
  return permuted(a, order);
}

Array flip(const Array& a, const AxisChoice& axes, StreamOrDevice /*where*/) {
  Window window = whole_window(a.shape());
  for (const int axis : chosen_axes("flip", axes, a.ndim())) narrow(window, axis, {.step = -1});
  return view_through(a, window);
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  check_shape("broadcast_shapes", a);
  check_shape("broadcast_shapes", b);
  return common_shape("broadcast_shapes", a, b);
}

Array broadcast_to(const Array& a, const Shape& shape, StreamOrDevice /*where*/) {
  if (a.shape() == shape) return a;
  check_shape("broadcast_to", shape);
  if (!broadcasts_to(a.shape(), shape)) {
    refuse("broadcast_to",
           "the shape {} cannot be broadcast to {}. Counting from the last axis, each size must "
           "be the new one or 1.",
           a.shape(), shape);
  }
  return make_broadcast(a, shape);
}

std::vector<Array> broadcast_arrays(const std::vector<Array>& arrays, StreamOrDevice where) {
  Shape shape;
  for (const Array& a : arrays) shape = common_shape("broadcast_arrays", shape, a.shape());
  std::vector<Array> results;
  results.reserve(arrays.size());
  for (const Array& a : arrays) results.push_back(broadcast_to(a, shape, where));
  return results;
}

Array contiguous(const Array& a, bool allow_column_major, StreamOrDevice where) {
  const bool is_dense = a.is_contiguous() || (allow_column_major && is_column_major(a));
  if (is_dense && !is_small_part(*a.node())) return snapshot(a);
  return make_map(MapOp::Cast, a.dtype(), a.shape(), {&a, 1}, where.device());
}

std::vector<Array> split(const Array& a, std::int64_t count, int axis, StreamOrDevice /*where*/) {
  axis = checked_axis("split", axis, a.ndim());
  if (count <= 0 || a.shape()[axis] % count != 0) {
    refuse("split",
           "axis {} of the shape {} does not divide into {} equal parts. For unequal parts, give "
           "the places to cut.",
           axis, a.shape(), count);
  }
  check_part_count("split", count);
  const std::int64_t length = a.shape()[axis] / count;
  std::vector<Array> parts;
  parts.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) {
    parts.push_back(slice_axis(a, axis, {i * length, (i + 1) * length}));
  }
  return parts;
}

std::vector<Array> split_at(const Array& a, const Shape& places, int axis,
                            StreamOrDevice /*where*/) {
  axis = checked_axis("split", axis, a.ndim());
  std::vector<Array> parts;
  parts.reserve(places.size() + 1);
  std::int64_t start = 0;
  for (const std::int64_t stop : places) {
    parts.push_back(slice_axis(a, axis, {start, stop}));
    start = stop;
  }
  parts.push_back(slice_axis(a, axis, {start}));
  return parts;
}

Array atleast_1d(const Array& a, StreamOrDevice where) {
  return a.ndim() == 0 ? expand_dims(a, 0, where) : a;
}
Array atleast_2d(const Array& a, StreamOrDevice where) {
  return a.ndim() < 2 ? reshape(a, {1, a.size()}, where) : a;
}
Array atleast_3d(const Array& a, StreamOrDevice where) {
  return a.ndim() < 3 ? expand_dims(atleast_2d(a, where), 2, where) : a;
}

}  // namespace ferrule
