#include "plan/rewrite/chunk_axes.h"

#include <numeric>

#include "graph/trace.h"
#include "ops/remaking.h"

namespace ferrule::detail {
namespace {

constexpr int none = ChunkAxes::none;

int rank_of(const Node& node) { return static_cast<int>(node.shape.size()); }

/// The axis of `input` that broadcasts to `axis` of a shape of this rank.
int aligned_axis(const Node& input, int rank, int axis) {
  const int own = axis - (rank - rank_of(input));
  return own >= 0 && input.shape[own] != 1 ? own : none;
}

/// The one that has as many elements in front of it.
int reshaped_axis(const Node& node, const Node& input, int axis) {
  const std::int64_t outer = element_count(Shape(node.shape.begin(), node.shape.begin() + axis));
  std::int64_t before = 1;
  for (int own = 0; own < rank_of(input); before *= input.shape[own++]) {
    if (before == outer && input.shape[own] != 1) return own;
  }
  return none;
}

bool is_whole_along(const Node& node, const Shape& window, const Shape& whole, int axis) {
  return window[axis] == whole[axis] && node.as<SliceAttributes>().axes[axis].step == 1;
}

bool is_weight_gradient(const Tape& tape, EntryId id) {
  if (tape[id].kind != Kind::Composite) return false;
  const auto* convolution = tape.node(id).composite<ConvolutionParameters>();
  return convolution != nullptr && convolution->shape.pass == ConvolutionPass::WeightGradient;
}

bool chunk_composite(const Tape& tape, EntryId id, int axis, Axes& axes) {
  const CompositeParameters& parameters = tape.node(id).as<CompositeAttributes>().parameters;
  if (const auto* quantized = std::get_if<QuantizedMatmulParameters>(&parameters)) {
    if (quantized->has_indices) {
      axes[axes.size() - 2] = axes.back() = 0;
      return axis == 0;
    }
    if (axis + 1 < rank_of(tape.node(id))) {
      axes[0] = axis;
    } else {
      std::fill(axes.begin() + 1, axes.end(), 0);
    }
    return true;
  }
  const auto input = [&](std::size_t i) -> const Node& { return tape.node(tape.inputs(id)[i]); };
  if (const auto* attention = std::get_if<AttentionParameters>(&parameters);
      attention != nullptr && axis == 1) {
    // Along the queries, unless their places matter.
    axes[0] = 2;
    for (std::size_t i = 3; i < attention->end_of_arrays(); ++i)
      axes[i] = aligned_axis(input(i), 4, 2);
    return !attention->causal && attention->window == 0;
  }
  if (attention_in(parameters) != nullptr) {
    for (std::size_t i = 0; i < axes.size(); ++i) {
      axes[i] = aligned_axis(input(i), 4, 0);
      // A score array may repeat along the batch, and its gradient is then a sum over that.
      if (axes[i] != none && input(i).shape[0] != tape.node(id).shape[0]) return false;
    }
    return axis == 0;
  }
  axes[0] = axis;
  if (const auto* rope = std::get_if<RopeParameters>(&parameters)) {
    if (rope->has_offsets && axis == 0 && input(axes.size() - 1).size > 1) axes.back() = 0;
    return axis <= 1;
  }
  return axis == 0 && std::holds_alternative<ConvolutionParameters>(parameters) &&
         !is_weight_gradient(tape, id);
}

bool find_input_axes(const Tape& tape, EntryId id, int axis, Axes& axes) {
  const Node& node = tape.node(id);
  const int rank = rank_of(node);
  const auto input = [&](std::size_t i) -> const Node& { return tape.node(tape.inputs(id)[i]); };
  const auto align_from = [&](std::size_t first) {
    for (std::size_t i = first; i < axes.size(); ++i) axes[i] = aligned_axis(input(i), rank, axis);
  };
  const auto unless = [&](bool is_blocked) {
    std::fill(axes.begin(), axes.end(), axis);
    return !is_blocked;
  };
  switch (tape[id].kind) {
    case Kind::Constant:
    case Kind::Map:
    case Kind::Broadcast: align_from(0); return true;
    case Kind::Mark:
    case Kind::CallResult:
    case Kind::Replaced:
    case Kind::Reduce:
    case Kind::ArgReduce: return unless(false);  // Reduced axes have size 1.
    case Kind::Scan: return unless(axis == node.as<ScanAttributes>().axis);
    case Kind::Concatenate: return unless(axis == node.as<ConcatenateAttributes>().axis);
    case Kind::Sort:
    case Kind::ArgSort: return unless(axis == rank - 1);
    case Kind::Slice: return unless(!is_whole_along(node, node.shape, input(0).shape, axis));
    case Kind::SliceUpdate: return unless(!is_whole_along(node, input(1).shape, node.shape, axis));
    case Kind::Transpose: axes[0] = node.as<TransposeAttributes>().order[axis]; return true;
    case Kind::Reshape: return (axes[0] = reshaped_axis(node, input(0), axis)) != none;
    case Kind::Gather: {
      align_from(1);
      const int walked = node.places().walked_axes[axis];
      if (walked < 0 || input(0).shape[walked] == 1) return true;
      axes[0] = walked;
      return input(0).shape[walked] == node.shape[axis];
    }
    case Kind::Matmul:
      align_from(0);
      if (axis >= rank - 2) axes[axis == rank - 2 ? 1 : 0] = none;
      return true;
    case Kind::Composite: return chunk_composite(tape, id, axis, axes);
    default: return false;
  }
}

ChunkAxes with_units(const Tape& tape, EntryId id, ChunkAxes split) {
  if (split.axis != none) split.units = tape.node(id).shape[split.axis];
  for (std::size_t i = 0; i < split.input_axes.size(); ++i) {
    if (split.input_axes[i] != none)
      split.units = std::gcd(split.units, tape.node(tape.inputs(id)[i]).shape[split.input_axes[i]]);
  }
  return split;
}

}  // namespace

std::optional<ChunkAxes> chunk_along(const Tape& tape, EntryId id, int axis) {
  ChunkAxes split{axis, Axes(tape[id].input_count, none)};
  if (tape.node(id).shape[axis] == 1 || !find_input_axes(tape, id, axis, split.input_axes))
    return std::nullopt;
  return with_units(tape, id, std::move(split));
}

std::optional<ChunkAxes> chunk_through(const Tape& tape, EntryId id, std::size_t input, int axis) {
  const Node& node = tape.node(id);
  if (tape[id].kind == Kind::Reduce && has_axis(node.as<ReduceAttributes>().axes, axis))
    return with_units(tape, id, {none, {axis}});
  if (tape[id].kind == Kind::Matmul) {
    const Axes inner{rank_of(tape.node(tape.inputs(id)[0])) - 1,
                     rank_of(tape.node(tape.inputs(id)[1])) - 2};
    if (axis == inner[input]) return with_units(tape, id, {none, inner});
  }
  if (axis == 0 && is_weight_gradient(tape, id)) return with_units(tape, id, {none, {0, 0}});
  for (int own = 0; own < rank_of(node); ++own) {
    std::optional<ChunkAxes> split = chunk_along(tape, id, own);
    if (split && split->input_axes[input] == axis) return split;
  }
  return std::nullopt;
}

Array apply_to_chunk(const Tape& tape, EntryId id, const ChunkAxes& split, std::int64_t length,
                     std::span<const Array> inputs) {
  Op op = op_of(tape.node(id));
  if (split.axis != none) op.shape[split.axis] = length;
  if (op.composite<ConvolutionParameters>() != nullptr) {
    CompositeAttributes convolution = op.as<CompositeAttributes>();
    std::get<ConvolutionParameters>(convolution.parameters).shape.batch = inputs[0].shape(0);
    op.set(convolution);
  }
  Array result = apply_one(op, inputs);
  result.node()->take_line_of(tape.node(id));
  return result;
}

}  // namespace ferrule::detail
