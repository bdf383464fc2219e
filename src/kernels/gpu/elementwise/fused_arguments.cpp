#include "kernels/gpu/elementwise/fused_arguments.h"

#include <algorithm>

namespace ferrule::detail {

FusedArguments::FusedArguments(const ProgramTraits& traits, const FusedLaunch& launch,
                               const FusedLayout& layout, ParameterBlock& parameters,
                               ArgumentList& args)
    : traits_(traits),
      launch_(launch),
      layout_(layout),
      variant_(layout.variant),
      parameters_(parameters) {
  for (const Instruction& operand : traits.operands) {
    if (operand.opcode == Opcode::Index) continue;
    const FusedOperand& bound = launch.operands[operand.slot];
    args.push_back(is_written(operand) ? bound.data.write() : bound.data.read());
    if (!reports_faults(operand)) continue;
    args.push_back(bound.faults.buffer != nullptr ? bound.faults.write()
                                                  : unused_argument(*bound.data.buffer));
  }
}

std::int64_t FusedArguments::length(int axis) const {
  if (!is_folded(axis)) return launch_.shape[axis];
  std::int64_t product = 1;
  for (const int each : layout_.folded) product *= launch_.shape[each];
  return product;
}

bool FusedArguments::is_aligned(int lane_axis, int lanes) const {
  for (const Instruction& operand : traits_.operands) {
    const OperandAccess access = variant_.access[operand.slot];
    if ((access != OperandAccess::Adjacent && access != OperandAccess::Repeated) ||
        operand.opcode == Opcode::Index ||
        (operand.level == Level::Row && variant_.form != FusedForm::Columns))
      continue;
    const FusedOperand& bound = launch_.operands[operand.slot];
    const auto element_bytes = static_cast<std::int64_t>(size_of(operand.dtype));
    Alignment alignment;
    alignment.include(bound.data);
    for (const Axes* axes : {&layout_.outer, &layout_.inner}) {
      for (const int axis : *axes) {
        if (axis != lane_axis)
          alignment.include(launch_.shape[axis], bound.strides[axis] * element_bytes);
      }
    }
    for (const IndexedAxis& axis : bound.indexed_axes)
      alignment.include(axis.size, axis.stride * element_bytes);
    if (alignment.bytes() < std::min<std::size_t>(16, size_of(operand.dtype) * lanes)) return false;
  }
  return true;
}

Chunks FusedArguments::cut(int axis, int lanes, bool into_vectors) const {
  const std::int64_t elements = length(axis);
  const std::int64_t count = ceil_div(elements, lanes);
  if (into_vectors) {
    const std::int64_t whole = elements / lanes;
    return {axis, count, lanes, {whole, whole, 1, lanes, static_cast<int>(elements % lanes)}};
  }
  const auto fewest_lanes = static_cast<int>(elements / count);
  return {axis, count, 1, {0, elements % count, count, fewest_lanes + 1, fewest_lanes}};
}

Chunks FusedArguments::peel(int axis, int lanes) const {
  const auto misalignment = [&](const Instruction& operand) {
    const Location& data = launch_.operands[operand.slot].data;
    return static_cast<int>(address_of(*data.buffer, data.offset) / size_of(operand.dtype) % lanes);
  };
  Chunks chunks = cut(axis, lanes, true);
  ++chunks.count;
  chunks.chunking.long_lanes = misalignment(traits_.operands[peeled_operand(traits_, variant_)]);
  chunks.chunking.long_chunks =
      std::ranges::all_of(traits_.operands, [&](const Instruction& operand) {
        return operand.level == Level::Row ||
               variant_.access[operand.slot] != OperandAccess::Adjacent ||
               misalignment(operand) == chunks.chunking.long_lanes;
      });
  return chunks;
}

std::int64_t FusedArguments::count_points(const Axes& axes, const Chunks& chunks) const {
  std::int64_t count = 1;
  for (const int axis : axes) count *= size(axis, chunks);
  return count;
}

Work FusedArguments::work() const {
  Work work{.flops =
                static_cast<std::uint64_t>(element_count(launch_.shape)) * traits_.element_ops};
  for (const Instruction& operand : traits_.operands) {
    if (operand.opcode == Opcode::Index) continue;
    const Strides& strides = launch_.operands[operand.slot].strides;
    const std::int64_t picked_axes =
        !is_indexed(operand)
            ? 0
            : std::ssize(strides) - (operand.level == Level::Row ? launch_.reduced_rank : 0);
    std::uint64_t bytes = size_of(operand.dtype);
    for (int axis = 0; axis < std::ssize(strides); ++axis) {
      if (strides[axis] != 0 || axis < picked_axes) bytes *= launch_.shape[axis];
    }
    work.bytes += bytes;
  }
  return work;
}

void FusedArguments::append_head(shader::Split split, const Chunks& chunks) {
  parameters_.append(split);
  parameters_.append(chunks.chunking);
  for (int i = 0; i < traits_.program.scalar_count; ++i) parameters_.append(launch_.scalars[i]);
  for (const Instruction& operand : traits_.operands) {
    const FusedOperand& bound = launch_.operands[operand.slot];
    if (operand.opcode == Opcode::Index) parameters_.append(bound.first_index);
    if (!is_indexed(operand)) continue;
    parameters_.append(std::uint64_t{bound.faults.buffer != nullptr});
    for (const IndexedAxis& axis : bound.indexed_axes) parameters_.append(axis);
  }
  if (traits_.first_scalars.back() == 0) parameters_.append(std::uint64_t{0});
}

void FusedArguments::append_walk(const Axes& axes, int capacity, const Chunks& chunks) {
  parameters_.append_walk(
      walk_type(capacity), static_cast<int>(axes.size()),
      [&](int i) { return size(axes[i], chunks); },
      [&](int i, int slot) {
        return stride(slot, axes[i]) * (axes[i] == chunks.axis ? chunks.chunk_step : 1);
      });
}

void FusedArguments::append_lane_strides(int axis, std::int64_t step) {
  for (int slot = 0; slot < std::ssize(launch_.operands); ++slot)
    parameters_.append_offset(variant_.width, stride(slot, axis) * step);
  parameters_.align();
}

// A launch that folds nothing may borrow a variant that does, and then moves nowhere along it.
void FusedArguments::append_fold() {
  const Axes& axes = layout_.folded;
  parameters_.append_walk(
      walk_type(variant_.folded_axes), variant_.folded_axes,
      [&](int i) { return axes.empty() ? 1 : launch_.shape[axes[i]]; },
      [&](int i, int slot) { return axes.empty() ? 0 : launch_.operands[slot].strides[axes[i]]; });
}

void FusedArguments::append_parameters(shader::Split split, const Chunks& chunks) {
  append_head(split, chunks);
  if (variant_.has_outer_walk()) append_walk(layout_.outer, variant_.outer_capacity, chunks);
  append_walk(layout_.inner, variant_.inner_capacity, chunks);
  append_lane_strides(std::max(chunks.axis, 0), chunks.chunking.lane_step);
  if (variant_.folded_axes != 0) append_fold();
}

void FusedArguments::append_tile_parameters(shader::Split split, const Shape& tiles) {
  append_head(split, {});
  parameters_.append_walk(
      walk_type(variant_.outer_capacity), static_cast<int>(tiles.size()),
      [&](int i) { return tiles[i]; },
      [&](int i, int slot) { return i < 2 ? 0 : stride(slot, layout_.outer[i - 2]); });
  append_walk(layout_.inner, variant_.inner_capacity, {});
  append_lane_strides(layout_.inner[1], shader::tile_threads_y);
}

}  // namespace ferrule::detail
