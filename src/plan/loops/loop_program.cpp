#include "plan/loops/loop_program.h"

#include <algorithm>
#include <map>

#include "graph/nodes.h"

namespace ferrule::detail {
namespace {

using Value = LoopProgram::Value;
using View = LoopProgram::View;

/// A slice of up to this size is loaded ahead for any op, by way of a copy.
constexpr std::int64_t most_elements_copied = 2048;

bool has_narrow_offsets(const Shape& shape, const Strides& strides) {
  const Extent extent = extent_of(shape, {strides});
  return std::max(extent.last, -extent.first) < INT32_MAX / 2;
}

/// All but its arguments.
std::optional<Value> value_for(const Node& node) {
  Value value{LoopOp::Map, node.dtype, node.shape};
  const auto as = [&](LoopOp opcode) {
    value.opcode = opcode;
    return std::optional(value);
  };
  switch (node.kind) {
    case Kind::Iota: return as(LoopOp::Iota);
    case Kind::Matmul: return as(LoopOp::Matmul);
    case Kind::Map: value.map_op = node.as<MapAttributes>().op; return value;
    case Kind::Reduce:
      value.reduce_op = node.as<ReduceAttributes>().op;
      value.axes = reduced_axes(node);
      return as(LoopOp::Reduce);
    case Kind::ArgReduce: {
      const auto [op, axis] = node.as<ArgReduceAttributes>();
      value.reduce_op = op == ArgReduceOp::ArgMax ? ReduceOp::Max : ReduceOp::Min;
      value.axes = {axis};
      return as(LoopOp::ArgReduce);
    }
    case Kind::Scan: {
      const auto& scan = node.as<ScanAttributes>();
      value.reduce_op = static_cast<ReduceOp>(scan.op);
      value.axes = {scan.axis};
      value.reverse = scan.reverse;
      value.inclusive = scan.inclusive;
      return scan.op != ScanOp::LogSumExp ? as(LoopOp::Scan) : std::nullopt;
    }
    case Kind::Concatenate:
      value.axes = {node.as<ConcatenateAttributes>().axis};
      return as(LoopOp::Concatenate);
    case Kind::SliceUpdate: {
      const Window window = window_of(node, {});
      value.starts = window.starts;
      value.steps = window.steps;
      return as(LoopOp::Update);
    }
    case Kind::Scatter:
      if (const ScatterOp op = node.as<ScatterAttributes>().op; op < ScatterOp::Overwrite)
        value.reduce_op = static_cast<ReduceOp>(op);
      [[fallthrough]];
    case Kind::Gather:
      value.axes = node.places().indexed_axes;
      value.walked_axes = node.places().walked_axes;
      value.out_of_bounds = node.places().out_of_bounds;
      if (node.dtype == Dtype::Complex64) return std::nullopt;
      return as(node.kind == Kind::Gather ? LoopOp::Gather : LoopOp::Scatter);
    default: return std::nullopt;
  }
}

class Lowering {
 public:
  Lowering(LoopProgram& program, const GraphTape& graph)
      : program_(program), graph_(graph), tape_(graph.tape()), value_of_(tape_.size()) {}

  bool run() && {
    for (std::size_t i = 0; i < graph_.inputs().size(); ++i) {
      if (const EntryId id = graph_.entry_of(graph_.inputs()[i]); id != no_entry)
        value_of_[id] = static_cast<int>(i);
    }
    for (EntryId id = 0; id < tape_.size(); ++id) {
      if (!lower(id)) return false;
    }
    for (const Array& output : graph_.outputs())
      program_.outputs.push_back(view_of(graph_.entry_of(output)));
    return true;
  }

 private:
  int add(Value value) {
    program_.values.push_back(std::move(value));
    return static_cast<int>(program_.values.size() - 1);
  }

  [[nodiscard]] View view_of(EntryId id) const {
    const Node& node = tape_.node(id);
    if (program_.values[value_of_[id]].opcode == LoopOp::Scalar)
      return {value_of_[id], node.shape, Strides(node.shape.size(), 0)};
    return {value_of_[id], node.shape, node.layout.strides, node.layout.offset};
  }

  bool lower(EntryId id) {
    const Node& node = tape_.node(id);
    if (node.kind == Kind::Input)
      return std::ranges::count(graph_.inputs(), &node, &Array::node) != 0;
    if (is_view(node.kind)) {
      value_of_[id] = value_of_[tape_.inputs(id).front()];
      return node.dtype == program_.values[value_of_[id]].dtype;
    }
    if (node.kind == Kind::Constant) {
      const std::uint64_t bits = node.as<ConstantAttributes>().bits;
      const auto [known, is_new] = scalars_.try_emplace({node.dtype, bits});
      if (is_new)
        known->second =
            add({.opcode = LoopOp::Scalar, .dtype = node.dtype, .shape = {}, .bits = bits});
      value_of_[id] = known->second;
      return true;
    }
    std::optional<Value> value = value_for(node);
    if (!value) return false;
    for (const EntryId input : tape_.inputs(id)) {
      View view = view_of(input);
      const Value& source = program_.values[view.value];
      if (source.opcode == LoopOp::Slice && node.kind != Kind::Map &&
          element_count(view.shape) <= most_elements_copied) {
        view = {add({LoopOp::Map, source.dtype, view.shape, {view}}), view.shape,
                contiguous_strides(view.shape)};
      }
      value->args.push_back(std::move(view));
    }
    value_of_[id] = add(std::move(*value));
    return true;
  }

  LoopProgram& program_;
  const GraphTape& graph_;
  const Tape& tape_;
  std::vector<int> value_of_;  ///< For each entry: the value that it is, or is a view of.
  std::map<std::pair<Dtype, std::uint64_t>, int> scalars_;
};

}  // namespace

std::optional<LoopProgram> lower_loop(const Loop& loop, const Frame& frame,
                                      std::span<const RowAxis* const> axes) {
  const Subgraph& subgraph = loop.subgraph;
  LoopProgram program;
  program.state_count = subgraph.state_count;
  program.is_while = subgraph.form == Subgraph::Form::While;
  program.may_raise = subgraph.may_raise;
  TracedGraph row = loop.body;
  for (const RowAxis* axis : axes) {
    row = with_rows(std::move(row), *axis, 1);
    program.rows.push_back(axis->size);
  }
  const Frame turn = loop.turn_frame(frame, 0);
  const std::vector<std::int64_t> turn_bytes = loop.turn_bytes(frame);
  for (std::size_t i = 0; i < turn.strides.size(); ++i) {
    auto [shape, dtype] = loop.spec_at(i);
    LoopProgram::Place place{
        turn.strides[i], {}, turn_bytes[i] / static_cast<std::int64_t>(size_of(dtype))};
    for (const RowAxis* axis : axes) {
      const int own = axis->of_value[loop.value_at(i)];
      place.row_strides.push_back(own != RowAxis::none ? place.strides[own] : 0);
      if (own != RowAxis::none) shape[own] = 1;
    }
    if (element_count(shape) == 0 || !has_narrow_offsets(shape, place.strides)) return std::nullopt;
    program.places.push_back(std::move(place));
  }
  if (element_count(program.rows) > INT32_MAX ||
      (program.is_while && element_count(row.inputs[0].shape) != 1))
    return std::nullopt;

  std::vector<InputLayout> layouts;
  for (const auto& [shape, dtype] : row.inputs) {
    const std::size_t i = layouts.size();
    const LoopOp opcode = i < subgraph.state_count        ? LoopOp::State
                          : i < subgraph.first_constant() ? LoopOp::Slice
                                                          : LoopOp::Constant;
    program.values.push_back({opcode, dtype, shape});
    layouts.push_back({opcode == LoopOp::State ? contiguous_strides(shape) : turn.strides[i]});
  }
  const GraphTape graph(row, layouts, subgraph.device);
  return Lowering(program, graph).run() ? std::optional(std::move(program)) : std::nullopt;
}

}  // namespace ferrule::detail
