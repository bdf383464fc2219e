#include "plan/rewrite/chunk_axes.h"

#include <algorithm>
#include <numeric>

#include "base/sizes.h"
#include "graph/file_parts.h"
#include "graph/trace.h"
#include "ops/indexing/windows.h"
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

const ConvolutionShape* convolution_at(const Tape& tape, EntryId id) {
  if (tape[id].kind != Kind::Composite) return nullptr;
  const auto* convolution = tape.node(id).composite<ConvolutionParameters>();
  return convolution != nullptr ? &convolution->shape : nullptr;
}

bool is_weight_gradient(const Tape& tape, EntryId id) {
  const ConvolutionShape* shape = convolution_at(tape, id);
  return shape != nullptr && shape->pass == ConvolutionPass::WeightGradient;
}

std::int64_t span_of(const ConvolutionAxis& axis) { return (axis.taps - 1) * axis.dilation + 1; }

/// Whether it is an axis of space, along which every output reads some of the input.
bool can_have_halo(const ConvolutionShape& shape, int axis) {
  if (axis < 1 || axis > 3) return false;
  const ConvolutionAxis& along = shape.axes[axis - 1];
  return along.output > 1 && along.padding < span_of(along) &&
         (along.output - 1) * along.stride - along.padding < along.input;
}

/// Of the input for some outputs, or for the input's gradient, of the outputs for some inputs.
Range halo_of(const ConvolutionShape& shape, int axis, Range range) {
  const ConvolutionAxis& along = shape.axes[axis - 1];
  if (shape.pass != ConvolutionPass::InputGradient) {
    return {std::max<std::int64_t>(range.start * along.stride - along.padding, 0),
            std::min((range.end - 1) * along.stride - along.padding + span_of(along), along.input)};
  }
  const std::int64_t lowest =
      std::max<std::int64_t>(range.start + along.padding - span_of(along) + 1, 0);
  const std::int64_t start = std::min(lowest / along.stride, along.output - 1);
  return {start, std::min((range.end - 1 + along.padding) / along.stride + 1, along.output)};
}

ConvolutionShape chunk_of(ConvolutionShape shape, int axis, Range range) {
  if (axis == 0) {
    shape.batch = range.length();
    return shape;
  }
  Range outputs = range;
  Range inputs = halo_of(shape, axis, range);
  if (shape.pass == ConvolutionPass::InputGradient) std::swap(inputs, outputs);
  ConvolutionAxis& along = shape.axes[axis - 1];
  along.padding += inputs.start - outputs.start * along.stride;
  along.input = inputs.length();
  along.output = outputs.length();
  return shape;
}

/// Whether a Slice or a SliceUpdate only shifts the axis, as a stencil or a padding does.
bool only_shifts(const Tape& tape, EntryId id, int axis) {
  const Kind kind = tape[id].kind;
  if (kind != Kind::Slice && kind != Kind::SliceUpdate) return false;
  const Node& node = tape.node(id);
  const Node& other = tape.node(tape.inputs(id).back());
  const auto [part, whole] = std::minmax({node.shape[axis], other.shape[axis]});
  const std::int64_t step = node.as<SliceAttributes>().axes[axis].step;
  return part < whole && (kind == Kind::Slice ? step > 0 : step == 1) &&
         4 * part * step >= 3 * whole;
}

/// The updates and the indices of a Scatter, along an axis of its domain.
void align_with_domain(const Tape& tape, EntryId scatter, int axis, Axes& axes) {
  const std::span<const EntryId> inputs = tape.inputs(scatter);
  for (std::size_t i = 1; i < inputs.size(); ++i)
    axes[i] = aligned_axis(tape.node(inputs[i]), rank_of(tape.node(inputs[1])), axis);
}

bool has_long_runs(const Node& array, int axis) {
  constexpr std::size_t many_chunks = 64;
  const std::int64_t outer = element_count(Shape(array.shape.begin(), array.shape.begin() + axis));
  return outer == 1 || array.size_bytes() / outer >= many_chunks * shortest_mean_run_bytes;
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
      return true;
    }
    std::fill(axes.begin() + 1, axes.end(), 0);
    return !quantized->across_groups;
  }
  if (const auto* masked = std::get_if<MaskedMatmulParameters>(&parameters)) {
    if (axis == 0) std::fill(axes.begin(), axes.end(), 0);
    if (axis != 0) axes[axis - 1] = axis;
    return axis == 0 || masked->block_size == 0;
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
  if (std::holds_alternative<LinalgParameters>(parameters) ||
      std::holds_alternative<FftParameters>(parameters) ||
      std::holds_alternative<RecurrenceParameters>(parameters)) {
    std::fill(axes.begin(), axes.end(), axis);
    return axis == 0;
  }
  axes[0] = axis;
  if (std::holds_alternative<SelectionParameters>(parameters))
    return axis + 1 < rank_of(tape.node(id));
  if (const auto* rope = std::get_if<RopeParameters>(&parameters)) {
    if (rope->has_offsets && axis == 0 && input(axes.size() - 1).size > 1) axes.back() = 0;
    return axis <= 1;
  }
  const ConvolutionShape* convolution = convolution_at(tape, id);
  return convolution != nullptr && !is_weight_gradient(tape, id) &&
         (axis == 0 || can_have_halo(*convolution, axis));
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
    case Kind::Input: return is_in_file(node) && has_long_runs(node, axis);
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
    case Kind::Slice:
      return unless(!is_whole_along(node, node.shape, input(0).shape, axis) &&
                    !only_shifts(tape, id, axis));
    case Kind::SliceUpdate:
      return unless(!is_whole_along(node, input(1).shape, node.shape, axis) &&
                    !only_shifts(tape, id, axis));
    case Kind::Scatter: {
      const Axes& walked = node.places().walked_axes;
      const auto own = static_cast<int>(std::ranges::find(walked, axis) - walked.begin());
      if (own == std::ssize(walked) || input(1).shape[own] != node.shape[axis]) return false;
      axes[0] = axis;
      align_with_domain(tape, id, own, axes);
      return true;
    }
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
  split.units = chunked_length(tape, id, split);
  split.has_halo = convolution_at(tape, id) != nullptr
                       ? split.input_axes[0] != 0
                       : split.axis != none && only_shifts(tape, id, split.axis);
  for (std::size_t i = 0; i < split.input_axes.size() && !split.has_halo; ++i) {
    if (split.input_axes[i] != none)
      split.units = std::gcd(split.units, tape.node(tape.inputs(id)[i]).shape[split.input_axes[i]]);
  }
  return split;
}

/// Along an axis of its domain that its table does not have.
std::optional<ChunkAxes> scatter_in_turn(const Tape& tape, EntryId id, std::size_t input,
                                         int axis) {
  const Node& node = tape.node(id);
  const std::span<const EntryId> inputs = tape.inputs(id);
  const int own = axis + rank_of(tape.node(inputs[1])) - rank_of(tape.node(inputs[input]));
  const int walked = node.places().walked_axes[own];
  if (walked >= 0 && node.shape[walked] != 1) return std::nullopt;
  ChunkAxes split{none, Axes(inputs.size(), none)};
  align_with_domain(tape, id, own, split.input_axes);
  return with_units(tape, id, std::move(split));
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
  if (is_weight_gradient(tape, id) && (axis == 0 || can_have_halo(*convolution_at(tape, id), axis)))
    return with_units(tape, id, {none, {axis, axis}});
  if (tape[id].kind == Kind::Scatter && input != 0) {
    if (std::optional<ChunkAxes> split = scatter_in_turn(tape, id, input, axis)) return split;
  }
  for (int own = 0; own < rank_of(node); ++own) {
    std::optional<ChunkAxes> split = chunk_along(tape, id, own);
    if (split && split->input_axes[input] == axis) return split;
  }
  return std::nullopt;
}

Window Range::window_in(const Shape& shape, int axis) const {
  Window window = whole_window(shape);
  window.starts[axis] = start;
  window.shape[axis] = length();
  return window;
}

std::int64_t chunked_length(const Tape& tape, EntryId id, const ChunkAxes& split) {
  if (split.axis != none) return tape.node(id).shape[split.axis];
  const std::size_t input = split.input_axes.size() == 1 ? 0 : 1;
  return tape.node(tape.inputs(id)[input]).shape[split.input_axes[input]];
}

Range whole_units(const Tape& tape, EntryId id, const ChunkAxes& split, Range range) {
  const std::int64_t unit = chunked_length(tape, id, split) / split.units;
  return {range.start / unit * unit, (range.end + unit - 1) / unit * unit};
}

Range needed_range(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                   std::size_t input) {
  const int axis = split.input_axes[input];
  const std::int64_t length = tape.node(tape.inputs(id)[input]).shape[axis];
  if (!split.has_halo) {
    const std::int64_t unit = chunked_length(tape, id, split) / split.units;
    return {range.start / unit * (length / split.units), range.end / unit * (length / split.units)};
  }
  if (const ConvolutionShape* shape = convolution_at(tape, id))
    return input == 0 ? halo_of(*shape, axis, range) : range;
  const auto [start, step] = tape.node(id).as<SliceAttributes>().axes[axis];
  if (tape[id].kind == Kind::Slice)
    return {start + range.start * step, start + (range.end - 1) * step + 1};
  if (input == 0) return range;
  return {std::clamp<std::int64_t>(range.start - start, 0, length - 1),
          std::clamp<std::int64_t>(range.end - start, 1, length)};
}

Array apply_to_chunk(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                     std::span<const Array> inputs) {
  const Kind kind = tape[id].kind;
  if (kind == Kind::Input)
    return load_window(tape[id].array, range.window_in(tape.node(id).shape, split.axis));
  Op op = op_of(tape.node(id));
  if (split.axis != none) op.shape[split.axis] = range.length();
  if (const ConvolutionShape* shape = convolution_at(tape, id)) {
    CompositeAttributes convolution = op.as<CompositeAttributes>();
    convolution.parameters = ConvolutionParameters{chunk_of(*shape, split.input_axes[0], range)};
    op.set(convolution);
  } else if (split.has_halo) {
    std::int64_t& start = op.as<SliceAttributes>().axes[split.axis].start;
    start = kind == Kind::Slice
                ? 0
                : start + needed_range(tape, id, split, range, 1).start - range.start;
    if (start < 0 || start >= range.length()) return inputs.front();  // The update lies elsewhere.
  }
  Array result = apply_one(op, inputs);
  result.node()->take_line_of(tape.node(id));
  return result;
}

}  // namespace ferrule::detail
