#include "plan/fit/totals.h"

#include <algorithm>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/reduce/selection.h"
#include "ops/remaking.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

Dtype sum_dtype(Dtype dtype) { return is_half(dtype) ? Dtype::Float32 : dtype; }

Array zeros_of(const Node& node, const Shape& shape) {
  return make_constant(Scalar(0).cast(node.dtype), shape, node.device);
}

}  // namespace

Total::Way Total::way_of(const Tape& tape, EntryId id, const ChunkAxes& split) {
  if (split.cut) return Way::SideBySide;
  switch (tape[id].kind) {
    case Kind::Slice: return Way::Collected;
    case Kind::Scatter: return Way::Scattered;
    case Kind::Gather: return Way::Picked;
    case Kind::ArgReduce: return Way::Selected;
    case Kind::Output: return Way::Last;
    default:
      return tape.node(id).composite<SelectionParameters>() != nullptr ? Way::Selected
                                                                       : Way::Combined;
  }
}

std::size_t Total::size_bytes(const Tape& tape, EntryId id, const ChunkAxes& split) {
  const Node& node = tape.node(id);
  const Way way = way_of(tape, id, split);
  return way == Way::Combined   ? node.size * size_of(sum_dtype(node.dtype))
         : way == Way::Selected ? 2 * node.size_bytes()
                                : node.size_bytes();
}

Total::Total(const Tape& tape, EntryId id, const ChunkAxes& split, Array start)
    : tape_(tape),
      id_(id),
      node_(tape.node(id)),
      split_(split),
      way_(way_of(tape, id, split)),
      value_(std::move(start)) {}

void Total::add(const Array& chunk, Range range) {
  if (way_ == Way::Last) {
    value_ = chunk;
  } else {
    place(chunk, split_.cut, range);
  }
}

void Total::add(std::span<const Array> inputs, Range range, bool is_earlier) {
  const DeviceScope scope(node_.device);
  if (way_ == Way::Picked) return pick(inputs, range);
  if (way_ == Way::Selected) return select(inputs.front(), range, is_earlier);
  if (way_ == Way::Collected && inputs.front().node() == nullptr) return;
  SmallVector<Array, 4> operands(inputs.begin(), inputs.end());
  if (way_ == Way::Scattered && value_.node() != nullptr) operands.front() = value_;
  const Array chunk = apply_to_chunk(tape_, id_, split_, range, operands);
  const Cut cut = split_.inputs.front();
  if (way_ == Way::Collected) return place(chunk, cut, range_within(node_, cut.axis, range));
  if (way_ == Way::Combined) return combine(chunk);
  value_ = chunk;
}

Array Total::whole(Dtype dtype) const {
  return astype(make_reshape(value_, node_.shape, node_.device), dtype, node_.device);
}

void Total::place(const Array& chunk, Cut cut, Range range) {
  const bool has_runs = cut.outer != 1;
  const Array part = has_runs ? with_runs_apart(chunk, cut) : chunk;
  const int axis = cut.axis + (has_runs ? 1 : 0);
  Shape shape = part.shape();
  shape[axis] = cut.length_in(node_.shape);
  if (value_.node() == nullptr) value_ = zeros_of(node_, shape);
  value_ = make_slice_update(value_, part, range.window_in(shape, axis), node_.device);
}

void Total::combine(const Array& chunk) {
  const ReduceOp op = node_.kind == Kind::Reduce ? node_.as<ReduceAttributes>().op : ReduceOp::Sum;
  Array sum = astype(chunk, sum_dtype(node_.dtype));
  if (value_.node() != nullptr) {
    sum = op == ReduceOp::Sum       ? ferrule::add(value_, sum)
          : op == ReduceOp::Product ? multiply(value_, sum)
          : op == ReduceOp::Max     ? maximum(value_, sum)
                                    : minimum(value_, sum);
  }
  // Or one kernel would take several chunks at once.
  value_ = stored_apart(sum);
}

void Total::pick(std::span<const Array> inputs, Range range) {
  const Shape& table = tape_.node(tape_.inputs(id_).front()).shape;
  const int axis = split_.inputs.front().axis;
  const Axes& indexed = node_.places().indexed_axes;
  SmallVector<Array, 4> operands(inputs.begin(), inputs.end());
  if (value_.node() == nullptr) {
    // This deals with the indices that are out of range.
    operands.front() = make_broadcast(zeros_of(node_, {}), table);
    value_ = apply_one(node_, operands);
    operands.front() = inputs.front();
  }
  Array& index = operands[1 + (std::ranges::find(indexed, axis) - indexed.begin())];
  Array place = place_of_index(index, table[axis]);
  if (node_.places().out_of_bounds == OutOfBounds::Ignore)
    place = minimum(maximum(place, 0), table[axis] - 1);
  const Array is_here = place >= range.start && place < range.end;
  index = where(is_here, place - range.start, 0);
  value_ = stored_apart(where(is_here, apply_one(node_, operands), value_));
}

void Total::select(const Array& input, Range range, bool is_earlier) {
  const int axis = split_.inputs.front().axis;
  const auto among = [&](const Array& values) {
    if (node_.kind == Kind::ArgReduce) return apply_one(node_, {&values, 1});
    const std::int64_t length = values.shape(axis);
    const std::int64_t count = std::min(node_.shape[axis], length);
    const SelectionKind kind = node_.composite<SelectionParameters>()->kind;
    return select_along_rows(
        values, kind, kind == SelectionKind::Smallest ? count - 1 : length - count, node_.device);
  };
  const Array own = among(input);
  Array values = take_along_axis(input, own, axis);
  Array indices = own + range.start;
  if (value_.node() != nullptr) {
    // Of equal values, the order of their places decides.
    const auto joined = [&](const Array& before, const Array& now) {
      return concatenate(is_earlier ? Arrays{now, before} : Arrays{before, now}, axis);
    };
    values = joined(best_, values);
    const Array chosen = among(values);
    values = take_along_axis(values, chosen, axis);
    indices = take_along_axis(joined(value_, indices), chosen, axis);
  }
  best_ = stored_apart(values);
  value_ = stored_apart(indices);
}

}  // namespace ferrule::detail
