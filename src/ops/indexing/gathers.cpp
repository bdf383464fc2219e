#include "ops/indexing/gathers.h"

#include <algorithm>
#include <cmath>

#include "ferrule/ops.h"
#include "graph/node.h"
#include "ops/checks.h"
#include "ops/elementwise/complex.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"
#include "runtime/device_traits.h"

namespace ferrule {
namespace detail {

/// The limit of `Indexing::indices`.
constexpr std::size_t max_index_arrays = 16;

Selection::Selection(std::string_view op, const Shape& table, const std::vector<Array>& indices,
                     Axes axes, int place, DeviceId device)
    : op_(op), device_(device), indexed_axes_(std::move(axes)) {
  if (indices.size() > max_index_arrays) {
    refuse(op, "at most {} axes can be indexed by arrays.", max_index_arrays);
  }
  for (int axis = 0; axis < static_cast<int>(table.size()); ++axis) {
    if (contains(indexed_axes_, axis)) continue;
    shape_.push_back(table[axis]);
    walked_axes_.push_back(axis);
  }
  const std::size_t axes_after = shape_.size() - place;
  Shape common;
  for (const Array& index : indices) {
    common = common_shape(op, common, index.shape());
    Shape aligned = index.shape();
    if (!aligned.empty()) aligned.resize(aligned.size() + axes_after, 1);
    indices_.push_back(as_indices(op, with_shape(index, aligned, device), device));
  }
  for (const std::int64_t size : common) {
    shape_.insert(shape_.begin() + place, size);
    walked_axes_.insert(walked_axes_.begin() + place, -1);
    ++place;
  }
  walk_counted_axis(table, indices, place - 1);
  check_axes_have_elements(table);
}

Selection::Selection(std::string_view op, const Shape& table, const Array& indices, int axis,
                     DeviceId device)
    : op_(op), device_(device), shape_(table), indexed_axes_{axis} {
  if (indices.shape().size() != table.size()) {
    refuse(op, "the indices, of shape {}, need as many dimensions as the array, of shape {}.",
           indices.shape(), table);
  }
  shape_[axis] = indices.shape()[axis];
  shape_ = common_shape(op, shape_, indices.shape());
  for (int i = 0; i < indices.ndim(); ++i) walked_axes_.push_back(i == axis ? -1 : i);
  indices_.push_back(as_indices(op, indices, device));
  check_axes_have_elements(table);
}

Indexing Selection::indexing(OutOfBounds out_of_bounds) const {
  return {shape_, indices_, indexed_axes_, walked_axes_, false, out_of_bounds};
}

void Selection::walk_counted_axis(const Shape& table, const std::vector<Array>& indices, int last) {
  for (std::size_t i = 0; i < indices.size() && indices.size() > 1; ++i) {
    const Node& index = *indices[i].node();
    if (index.kind != Kind::Iota || index.size != table[indexed_axes_[i]] ||
        index.size != shape_[last])
      continue;
    walked_axes_[last] = indexed_axes_[i];
    indexed_axes_.erase(&indexed_axes_[i]);
    indices_.erase(indices_.begin() + static_cast<std::ptrdiff_t>(i));
    return;
  }
}

void Selection::check_axes_have_elements(const Shape& table) const {
  for (const int axis : indexed_axes_) {
    if (table[axis] == 0 && element_count(shape_) != 0) {
      refuse(op_, "axis {} of the shape {} is empty, so no index is in range.", axis, table);
    }
  }
}

Array Selection::read(const Array& table) const {
  return make_gather(table, indexing(checked_read(table.dtype())), device_);
}

Array Selection::write(const Array& table, const ArrayOrScalar& value) const {
  const Array updates = update_for(op_, value, table.dtype(), shape_, device_);
  return make_scatter(table, updates, indexing(OutOfBounds::Raise), device_);
}

Array Selection::update(const Array& table, Update update, const ArrayOrScalar& value) const {
  const DeviceScope scope(device_);
  const Dtype dtype = table.dtype();
  // Atomic updates need 32 bits, and sums of 16-bit floats want them anyway.
  const Dtype wide = size_of(dtype) >= 4 ? dtype : is_half(dtype) ? Dtype::Float32 : Dtype::Int32;
  const Array x = astype(table, wide);
  const Array items = astype(update_for(op_, value, dtype, shape_, device_), wide);
  const Array result = [&] {
    switch (update) {
      case Update::Add: return combine(x, ReduceOp::Sum, items);
      case Update::Subtract: return combine(x, ReduceOp::Sum, -items);
      case Update::Multiply: return combine(x, ReduceOp::Product, items);
      case Update::Maximum: return combine(x, ReduceOp::Max, items);
      case Update::Minimum: return combine(x, ReduceOp::Min, items);
      case Update::Divide: break;
    }
    const Array divisors = combine(ones_like(x), ReduceOp::Product, items);
    return is_inexact(wide) ? x / divisors : where(divisors == 1, x, astype(x / divisors, wide));
  }();
  return astype(result, dtype);
}

Array Selection::combine(const Array& table, ReduceOp op, const Array& updates) const {
  if (table.dtype() == Dtype::Complex64 && (op == ReduceOp::Max || op == ReduceOp::Min)) {
    const NanPlace nan = op == ReduceOp::Max ? NanPlace::Last : NanPlace::First;
    return from_order_keys(
        combine(order_keys(table, nan, device_), op, order_keys(updates, nan, device_)),
        {table, updates}, device_);
  }
  return make_scatter(table, updates, indexing(OutOfBounds::Raise), device_, op);
}

Array as_indices(std::string_view op, const Array& indices, DeviceId device) {
  const Dtype dtype = indices.dtype();
  if (!is_integer(dtype))
    refuse(op, "indices must be integers, not {}. Convert them with astype.", name_of(dtype));
  // A plain cast would turn the largest into negative indices, which are in range.
  if (dtype == Dtype::UInt64)
    return astype(minimum(indices, INT64_MAX, device), Dtype::Int64, device);
  return size_of(dtype) < 4 ? astype(indices, Dtype::Int32, device) : indices;
}

Array are_in_range(const Shape& table, const Indexing& indexing) {
  Array inside(true);
  for (std::size_t i = 0; i < indexing.indices.size(); ++i) {
    const Array index = astype(indexing.indices[i], Dtype::Int64);
    const std::int64_t size = table[indexing.indexed_axes[i]];
    inside = inside && index >= -size && index < size;
  }
  return inside;
}

Array gather_as(const Array& table, Dtype dtype, Indexing indexing, DeviceId device) {
  const DeviceScope scope(device);
  const bool lacks_nan = indexing.out_of_bounds == OutOfBounds::Fill && !is_inexact(table.dtype());
  if (lacks_nan) indexing.out_of_bounds = OutOfBounds::Ignore;
  const Array items = astype(make_gather(table, indexing, device), dtype);
  return lacks_nan ? where(are_in_range(table.shape(), indexing), items, NAN) : items;
}

Array update_for(std::string_view op, const ArrayOrScalar& value, Dtype dtype, const Shape& shape,
                 DeviceId device) {
  check_fits(op, value, dtype);
  Shape trimmed = shape_of(value);
  while (trimmed.size() > shape.size() && trimmed.front() == 1) trimmed.erase(trimmed.begin());
  if (!broadcasts_to(trimmed, shape)) {
    refuse(op, "a value of shape {} cannot be broadcast to the chosen elements, of shape {}.",
           shape_of(value), shape);
  }
  return with_shape(operand_as(value, dtype, device), trimmed, device);
}

std::int64_t checked_index(std::string_view op, std::int64_t index, const Shape& shape, int axis) {
  const std::int64_t size = shape[axis];
  if (index < -size || index >= size) {
    refuse<OutOfRange>(op, "index {} is out of bounds for axis {} of the shape {}.", index, axis,
                       shape);
  }
  return index < 0 ? index + size : index;
}

}  // namespace detail

using namespace detail;

namespace {

/// A block that starts from the end must not wrap around to the front.
Array indices_from(const Array& start, const Array& counts, std::int64_t size) {
  const Array indices = counts + start;
  return where(start < 0 && indices >= 0, indices + size, indices);
}

/// The elements of `slice` and `slice_update`. Every axis that is not taken whole gets an index
/// array.
struct Block {
  [[nodiscard]] Indexing indexing(OutOfBounds out_of_bounds) const {
    return {shape, indices, indexed_axes, walked_axes, true, out_of_bounds};
  }

  Shape shape;
  std::vector<Array> indices = {};
  Axes indexed_axes = {};
  Axes walked_axes = {};
};

/// Whether working out an index for each element takes less time than a launch for the indices.
bool is_small_block(const Shape& sizes, DeviceId device) {
  return element_count(sizes) <= (traits_of(device).is_simt ? 1 << 19 : 1 << 8);
}

Block block_of(std::string_view op, const Array& a, const Array& starts, const Axes& given_axes,
               const Shape& sizes, StreamOrDevice where) {
  const DeviceScope scope(where);
  const Axes axes = checked_axes(op, given_axes, a.ndim());
  if (!is_integer(starts.dtype()) || starts.ndim() > 1 ||
      starts.size() != static_cast<std::int64_t>(axes.size())) {
    refuse(op, "the starts must be {} integers, one for each axis given, but are {} of shape {}.",
           axes.size(), name_of(starts.dtype()), starts.shape());
  }
  check_shape(op, sizes);
  if (sizes.size() != a.shape().size() ||
      !std::equal(sizes.begin(), sizes.end(), a.shape().begin(), std::less_equal())) {
    refuse(op, "a block of shape {} does not fit in the shape {}.", sizes, a.shape());
  }
  const DeviceId device = where.device();
  Block block{sizes};
  for (int axis = 0; axis < a.ndim(); ++axis) {
    const int* const given = std::ranges::find(axes, axis);
    const bool is_whole = given == axes.end() && sizes[axis] == a.shape()[axis];
    block.walked_axes.push_back(is_whole ? axis : -1);
    if (is_whole) continue;
    if (block.indices.size() == max_index_arrays)
      refuse(op, "at most {} axes can have a start or be taken in part.", max_index_arrays);
    Shape aligned(a.ndim() - axis, 1);
    aligned.front() = sizes[axis];
    Array index = with_shape(arange(sizes[axis], Dtype::Int64), aligned, device);
    if (given != axes.end()) {
      Array start = as_indices(
          op,
          with_shape(starts.size() == 1 ? starts : take(starts, given - axes.begin()), {}, device),
          device);
      // Maps fuse into the kernel only if they have its shape.
      if (sizes[axis] != 1 && is_small_block(sizes, device)) start = make_broadcast(start, sizes);
      index = sizes[axis] == 1 ? start
                               : indices_from(astype(start, Dtype::Int64), index, a.shape(axis));
    }
    block.indices.push_back(std::move(index));
    block.indexed_axes.push_back(axis);
  }
  return block;
}

}  // namespace

Array slice(const Array& a, const Array& starts, const Axes& axes, const Shape& sizes,
            StreamOrDevice where) {
  const Block block = block_of("slice", a, starts, axes, sizes, where);
  if (block.indices.empty()) return a;
  return make_gather(a, block.indexing(checked_read(a.dtype())), where.device());
}

Array slice_update(const Array& a, const Array& update, const Array& starts, const Axes& axes,
                   StreamOrDevice where) {
  // An update of lower rank is broadcast over the leading axes, or is one thick along a given one.
  Shape sizes = update.shape();
  const Axes given = checked_axes("slice_update", axes, a.ndim());
  for (int axis = a.ndim() - update.ndim() - 1; axis >= 0; --axis) {
    sizes.insert(sizes.begin(), contains(given, axis) ? 1 : a.shape()[axis]);
  }
  const Block block = block_of("slice_update", a, starts, axes, sizes, where);
  if (block.indices.empty()) return full_like(a, update, {}, where);
  return make_scatter(a, update_for("slice_update", update, a.dtype(), sizes, where.device()),
                      block.indexing(OutOfBounds::Raise), where.device());
}

Array take(const Array& a, const Array& indices, std::optional<int> given_axis,
           StreamOrDevice where) {
  if (!given_axis) return take(flatten(a, 0, -1, where), indices, 0, where);
  const int axis = checked_axis("take", *given_axis, a.ndim());
  return Selection("take", a.shape(), {indices}, {axis}, axis, where.device()).read(a);
}

Array take(const Array& a, std::int64_t index, std::optional<int> given_axis,
           StreamOrDevice where) {
  if (!given_axis) return take(flatten(a, 0, -1, where), index, 0, where);
  const int axis = checked_axis("take", *given_axis, a.ndim());
  index = checked_index("take", index, a.shape(), axis);
  return squeeze(slice_axis(a, axis, {index, index + 1}), axis, where);
}

Array take_along_axis(const Array& a, const Array& indices, std::optional<int> given_axis,
                      StreamOrDevice where) {
  if (!given_axis) return take_along_axis(flatten(a, 0, -1, where), indices, 0, where);
  const int axis = checked_axis("take_along_axis", *given_axis, a.ndim());
  return Selection("take_along_axis", a.shape(), indices, axis, where.device()).read(a);
}

Array put_along_axis(const Array& a, const Array& indices, ArrayOrScalar values,
                     std::optional<int> given_axis, StreamOrDevice where) {
  if (!given_axis) {
    const Array flat = put_along_axis(flatten(a, 0, -1, where), indices, values, 0, where);
    return with_shape(flat, a.shape(), where.device());
  }
  const int axis = checked_axis("put_along_axis", *given_axis, a.ndim());
  return Selection("put_along_axis", a.shape(), indices, axis, where.device()).write(a, values);
}

}  // namespace ferrule
