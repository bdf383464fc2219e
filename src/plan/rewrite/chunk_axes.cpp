#include "plan/rewrite/chunk_axes.h"

#include <algorithm>
#include <numeric>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "graph/file_parts.h"
#include "graph/trace.h"
#include "ops/indexing/windows.h"
#include "ops/reduce/selection.h"
#include "ops/remaking.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

constexpr int none = Cut::none;

int rank_of(const Node& node) { return static_cast<int>(node.shape.size()); }

/// The axis of `input` that broadcasts to `axis` of a shape of this rank.
int aligned_axis(const Node& input, int rank, int axis) {
  const int own = axis - (rank - rank_of(input));
  return own >= 0 && input.shape[own] != 1 ? own : none;
}

/// The one that has as many elements in front of it.
Cut reshaped_cut(const Shape& from, Cut cut, const Shape& to) {
  const std::int64_t runs = element_count(Shape(from.begin(), from.begin() + cut.axis)) * cut.outer;
  std::int64_t before = 1;
  for (int axis = 0; axis < std::ssize(to); before *= to[axis++]) {
    if (runs >= before * to[axis]) continue;
    return runs % before == 0 && to[axis] % (runs / before) == 0 ? Cut{axis, runs / before} : Cut{};
  }
  return {};
}

/// An Alias may be no more than a reshape that nothing is fused through.
bool reshapes(const Tape& tape, EntryId id) {
  if (tape[id].kind != Kind::Alias) return tape[id].kind == Kind::Reshape;
  const Node& alias = tape.node(id);
  const Node& input = tape.node(tape.inputs(id).front());
  return alias.contiguous && input.contiguous && alias.dtype == input.dtype &&
         alias.size == input.size && alias.layout.offset == input.layout.offset;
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

ConvolutionShape chunk_of(ConvolutionShape shape, Cut cut, Range range) {
  const int axis = cut.axis;
  if (axis == 0) {
    shape.batch = range.length() * cut.outer;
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

/// Whether the node takes a part of that axis, or puts parts of it together.
bool shifts(const Tape& tape, EntryId id, int axis) {
  const Node& node = tape.node(id);
  const auto last_input = [&] { return tape.node(tape.inputs(id).back()).shape; };
  switch (tape[id].kind) {
    case Kind::Slice: return !is_whole_along(node, node.shape, last_input(), axis);
    case Kind::SliceUpdate: return !is_whole_along(node, last_input(), node.shape, axis);
    case Kind::Concatenate: return axis == node.as<ConcatenateAttributes>().axis;
    default: return false;
  }
}

/// Of the elements `start + i * step` of a window, those `i` that lie in a range.
Range indices_within(SliceAttributes::Range window, std::int64_t count, Range range) {
  const auto [start, step] = window;
  if (step < 0) return indices_within({-start, -step}, count, {1 - range.end, 1 - range.start});
  const auto first_from = [&](std::int64_t place) {
    return std::min(ceil_div(std::max<std::int64_t>(place - window.start, 0), window.step), count);
  };
  return {first_from(range.start), first_from(range.end)};
}

Range span_of(SliceAttributes::Range window, Range indices) {
  if (indices.is_empty()) return {};
  const auto [low, high] = std::minmax(
      {window.start + indices.start * window.step, window.start + (indices.end - 1) * window.step});
  return {low, high + 1};
}

/// Which of a Gather's or a Scatter's indices is for that axis of its table, if any.
std::optional<std::size_t> index_for(const Node& node, int axis) {
  const Axes& indexed = node.places().indexed_axes;
  const auto* found = std::ranges::find(indexed, axis);
  return found != indexed.end() ? std::optional(found - indexed.begin()) : std::nullopt;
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
      std::holds_alternative<RecurrenceParameters>(parameters)) {
    std::fill(axes.begin(), axes.end(), axis);
    return axis == 0;
  }
  axes[0] = axis;
  if (const auto* fft = std::get_if<FftParameters>(&parameters)) {
    const int last = rank_of(input(0)) - 1;
    return axis == 0 ||
           (rank_of(tape.node(id)) == last + 1 && (axis == last || axis < last - fft->shape.rank));
  }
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
    case Kind::Input: return node.contiguous && has_long_runs(node, axis);
    case Kind::Iota:
    case Kind::Constant:
    case Kind::Map:
    case Kind::Broadcast: align_from(0); return true;
    case Kind::Mark:
    case Kind::CallResult:
    case Kind::Replaced:
    case Kind::Scan:
    case Kind::Concatenate:
    case Kind::Slice:
    case Kind::SliceUpdate:
    case Kind::Reduce:
    case Kind::ArgReduce: return unless(false);  // Reduced axes have size 1.
    case Kind::Sort:
    case Kind::ArgSort: return unless(axis == rank - 1);
    case Kind::Scatter: {
      const Axes& walked = node.places().walked_axes;
      const auto own = static_cast<int>(std::ranges::find(walked, axis) - walked.begin());
      axes[0] = axis;
      if (own == std::ssize(walked)) return true;
      if (input(1).shape[own] != node.shape[axis]) return false;
      align_with_domain(tape, id, own, axes);
      return true;
    }
    case Kind::Transpose: axes[0] = node.as<TransposeAttributes>().order[axis]; return true;
    case Kind::Alias:  // As another dtype.
      return unless(node.dtype == input(0).dtype || !node.contiguous || !input(0).contiguous ||
                    rank != rank_of(input(0)) || node.shape[axis] != input(0).shape[axis]);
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

/// `axes` has one for each input.
std::optional<ChunkAxes> split_of(const Tape& tape, EntryId id, Cut cut, const Axes& axes,
                                  std::int64_t outer) {
  const Kind kind = tape[id].kind;
  ChunkAxes split{cut, {}};
  for (const int axis : axes) split.inputs.push_back(axis == none ? Cut{} : Cut{axis, outer});
  split.has_halo =
      convolution_at(tape, id) != nullptr ? axes[0] != 0 : cut && shifts(tape, id, cut.axis);
  if (kind == Kind::Scan && cut.axis == tape.node(id).as<ScanAttributes>().axis)
    split.carry = tape.node(id).as<ScanAttributes>().reverse ? Carry::Backward : Carry::Forward;
  const bool counts_places = split.has_halo || split.carry != Carry::None || kind == Kind::Input ||
                             kind == Kind::Iota ||
                             (kind == Kind::Scatter && cut && index_for(tape.node(id), cut.axis));
  const std::int64_t length = split.units = chunked_length(tape, id, split);
  for (std::size_t i = 0; i < axes.size() && !split.has_halo; ++i) {
    if (!split.inputs[i]) continue;
    const std::int64_t own = split.inputs[i].length_in(tape.node(tape.inputs(id)[i]).shape);
    if (outer != 1 && own != length) return std::nullopt;
    split.units = std::gcd(split.units, own);
  }
  if (outer != 1 && counts_places) return std::nullopt;
  return split;
}

/// Along an axis of its domain that its table does not have.
bool scatters_in_turn(const Tape& tape, EntryId id, std::size_t input, int axis, Axes& axes) {
  const Node& node = tape.node(id);
  const std::span<const EntryId> inputs = tape.inputs(id);
  const int own = axis + rank_of(tape.node(inputs[1])) - rank_of(tape.node(inputs[input]));
  align_with_domain(tape, id, own, axes);
  const int walked = node.places().walked_axes[own];
  return walked < 0 || node.shape[walked] == 1;
}

/// Whether the node takes that axis of its input away, in a way that can go chunk by chunk.
bool consumes(const Tape& tape, EntryId id, std::size_t input, Cut cut, Axes& axes) {
  const Node& node = tape.node(id);
  const int axis = axes[input] = cut.axis;
  const auto rank_of_input = [&](int i) { return rank_of(tape.node(tape.inputs(id)[i])); };
  switch (tape[id].kind) {
    case Kind::Reduce: return has_axis(node.as<ReduceAttributes>().axes, axis);
    case Kind::ArgReduce: return axis == node.as<ArgReduceAttributes>().axis && cut.outer == 1;
    case Kind::Matmul:
      axes = {rank_of_input(0) - 1, rank_of_input(1) - 2};
      return axis == axes[input];
    case Kind::Scatter: return input != 0 && scatters_in_turn(tape, id, input, axis, axes);
    case Kind::Gather: return input == 0 && cut.outer == 1 && index_for(node, axis);
    case Kind::Composite: break;
    default: return false;
  }
  if (node.composite<SelectionParameters>() != nullptr) {
    return axis == rank_of(node) - 1 && cut.outer == 1 &&
           selection_shape(node.inputs[0], *node.composite<SelectionParameters>()).is_sorted();
  }
  axes = {axis, axis};
  return is_weight_gradient(tape, id) &&
         (axis == 0 || can_have_halo(*convolution_at(tape, id), axis));
}

/// What falls elsewhere in the table goes to a spare row, so an index out of range still is.
Array scatter_into_chunk(const Node& node, int axis, Range range, std::span<const Array> inputs) {
  const DeviceScope scope(node.device);
  SmallVector<Array, 4> operands(inputs.begin(), inputs.end());
  Array& index = operands[2 + *index_for(node, axis)];
  const std::int64_t spare = range.length();
  const Array place = place_of_index(index, node.shape[axis]);
  index = where(place >= range.start && place < range.end, place - range.start,
                astype(place < 0 || place >= node.shape[axis], Dtype::Int64) + spare);
  std::vector<PadWidth> widths(node.shape.size());
  widths[axis] = {0, 1};
  operands[0] = pad(operands[0], widths);
  return slice_axis(apply_one(node, operands), axis, {0, spare});
}

/// For a node that `shifts` the axis.
Array shifted_chunk(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                    std::span<const Array> inputs) {
  const Node& node = tape.node(id);
  const int axis = split.inputs.front().axis;
  if (node.kind == Kind::Concatenate) {
    Arrays parts;
    std::ranges::copy_if(inputs, std::back_inserter(parts), &Array::node);
    return make_concatenate(parts, axis, node.device);
  }
  if (node.kind == Kind::SliceUpdate && inputs[1].node() == nullptr) return inputs[0];
  Op op = op_of(node);
  op.shape[axis] = (split.cut ? range : range_within(node, axis, range)).length();
  auto& [start, step] = op.as<SliceAttributes>().axes[axis];
  if (node.kind == Kind::Slice) {
    start = step > 0 ? 0 : inputs[0].shape(axis) - 1;
  } else {
    start += needed_range(tape, id, split, range, 1).start * step - range.start;
  }
  return apply_one(op, inputs);
}

Array chunk_of_node(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                    std::span<const Array> inputs) {
  const Node& node = tape.node(id);
  const Kind kind = tape[id].kind;
  const Cut cut = split.cut;
  if (kind == Kind::Input)
    return load_window(tape[id].array, range.window_in(node.shape, cut.axis));
  if (kind == Kind::Iota)
    return add(make_iota(range.length(), node.dtype, node.device), range.start, node.device);
  if (kind == Kind::Scatter && cut && index_for(node, cut.axis))
    return scatter_into_chunk(node, cut.axis, range, inputs);
  Op op = op_of(node);
  if (cut) op.shape[cut.axis] = range.length() * cut.outer;
  if (const ConvolutionShape* shape = convolution_at(tape, id)) {
    CompositeAttributes convolution = op.as<CompositeAttributes>();
    convolution.parameters = ConvolutionParameters{chunk_of(*shape, split.inputs[0], range)};
    op.set(convolution);
  } else if (split.has_halo) {
    return shifted_chunk(tape, id, split, range, inputs);
  } else if (kind == Kind::Alias) {
    op.as<AliasAttributes>().strides = contiguous_strides(op.shape);
  }
  return apply_one(op, inputs);
}

}  // namespace

std::optional<ChunkAxes> chunk_along(const Tape& tape, EntryId id, Cut cut) {
  const Shape& shape = tape.node(id).shape;
  if (cut.length_in(shape) == 1) return std::nullopt;
  if (reshapes(tape, id)) {
    const Shape& from = tape.node(tape.inputs(id).front()).shape;
    const Cut input = reshaped_cut(shape, cut, from);
    if (!input) return std::nullopt;
    return ChunkAxes{cut, {input}, std::gcd(cut.length_in(shape), input.length_in(from))};
  }
  Axes axes(tape[id].input_count, none);
  if (!find_input_axes(tape, id, cut.axis, axes)) return std::nullopt;
  return split_of(tape, id, cut, axes, cut.outer);
}

std::optional<ChunkAxes> plain_chunk_along(const Tape& tape, EntryId id, int axis) {
  const Node& node = tape.node(id);
  const Kind kind = tape[id].kind;
  if (kind == Kind::Iota || kind == Kind::Alias || (kind == Kind::Input && !is_in_file(node)) ||
      (kind == Kind::Scatter && index_for(node, axis)))
    return std::nullopt;
  std::optional<ChunkAxes> split = chunk_along(tape, id, {axis});
  const auto is_merged = [](Cut cut) { return cut.outer != 1; };
  if (split && (split->has_halo || split->carry != Carry::None ||
                std::ranges::any_of(split->inputs, is_merged)))
    return std::nullopt;
  return split;
}

std::optional<ChunkAxes> chunk_through(const Tape& tape, EntryId id, std::size_t input, Cut cut) {
  const Node& node = tape.node(id);
  if (reshapes(tape, id)) {
    const Cut own = reshaped_cut(tape.node(tape.inputs(id).front()).shape, cut, node.shape);
    return own ? chunk_along(tape, id, own) : std::nullopt;
  }
  if (Axes axes(tape[id].input_count, none); consumes(tape, id, input, cut, axes))
    return split_of(tape, id, {}, axes, cut.outer);
  for (int own = 0; own < rank_of(node); ++own) {
    if (node.shape[own] % cut.outer != 0) continue;
    std::optional<ChunkAxes> split = chunk_along(tape, id, {own, cut.outer});
    if (split && split->inputs[input] == cut) return split;
  }
  return std::nullopt;
}

std::optional<ChunkAxes> collect_slice(const Tape& tape, EntryId id, Cut cut) {
  if (tape[id].kind != Kind::Slice || cut.outer != 1 || !shifts(tape, id, cut.axis))
    return std::nullopt;
  return ChunkAxes{{}, {cut}, tape.node(tape.inputs(id).front()).shape[cut.axis], true};
}

bool moves_chunks(const Tape& tape, EntryId id, const ChunkAxes& split, std::size_t input) {
  if (!split.cut || !shifts(tape, id, split.cut.axis)) return false;
  const int axis = split.cut.axis;
  const Node& node = tape.node(id);
  if (node.kind == Kind::SliceUpdate && input == 0) return false;
  const std::int64_t step =
      node.kind == Kind::Concatenate ? 1 : node.as<SliceAttributes>().axes[axis].step;
  const auto [part, whole] =
      std::minmax({node.shape[axis], tape.node(tape.inputs(id)[input]).shape[axis]});
  return 8 * part * step < 7 * whole;
}

Window Range::window_in(const Shape& shape, int axis) const {
  Window window = whole_window(shape);
  window.starts[axis] = start;
  window.shape[axis] = length();
  return window;
}

std::int64_t chunked_length(const Tape& tape, EntryId id, const ChunkAxes& split) {
  if (split.cut) return split.cut.length_in(tape.node(id).shape);
  // A convolution's chunks are of its second input.
  const std::size_t input = split.inputs.size() > 1 && split.inputs[1] ? 1 : 0;
  return split.inputs[input].length_in(tape.node(tape.inputs(id)[input]).shape);
}

Range whole_units(const Tape& tape, EntryId id, const ChunkAxes& split, Range range) {
  const std::int64_t unit = chunked_length(tape, id, split) / split.units;
  return {range.start / unit * unit, (range.end + unit - 1) / unit * unit};
}

Range range_within(const Node& slice, int axis, Range of_input) {
  return indices_within(slice.as<SliceAttributes>().axes[axis], slice.shape[axis], of_input);
}

Range needed_range(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                   std::size_t input) {
  const Node& node = tape.node(id);
  const Cut cut = split.inputs[input];
  const auto length_of = [&](std::size_t i) {
    return cut.length_in(tape.node(tape.inputs(id)[i]).shape);
  };
  if (!split.has_halo) {
    const std::int64_t unit = chunked_length(tape, id, split) / split.units;
    const std::int64_t input_unit = length_of(input) / split.units;
    return {range.start / unit * input_unit, range.end / unit * input_unit};
  }
  if (const ConvolutionShape* shape = convolution_at(tape, id))
    return input == 0 ? halo_of(*shape, cut.axis, range) : range;
  if (node.kind == Kind::Concatenate) {
    std::int64_t start = 0;
    for (std::size_t i = 0; i < input; ++i) start += length_of(i);
    return indices_within({start, 1}, length_of(input), range);
  }
  const SliceAttributes::Range window = node.as<SliceAttributes>().axes[cut.axis];
  if (node.kind == Kind::Slice)
    return span_of(window, split.cut ? range : range_within(node, cut.axis, range));
  return input == 0 ? range : indices_within(window, length_of(input), range);
}

Array apply_to_chunk(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                     std::span<const Array> inputs) {
  Array result = chunk_of_node(tape, id, split, range, inputs);
  result.node()->take_line_of(tape.node(id));
  return result;
}

Array place_of_index(const Array& index, std::int64_t length) {
  const Array wide = astype(index, Dtype::Int64);
  return where(wide < 0, wide + length, wide);
}

}  // namespace ferrule::detail
