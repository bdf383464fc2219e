#include "kernels/gpu/elementwise/fused_variant.h"

#include <algorithm>
#include <bit>

#include "kernels/gpu/codegen/parameters.device.h"

namespace ferrule::detail {

namespace {

int chunks_within(int budget_bytes, int chunk_bytes, int most) {
  const int count = std::clamp(budget_bytes / std::max(chunk_bytes, 1), 1, most);
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(count)));
}

bool contains(const Axes& axes, int axis) { return std::ranges::find(axes, axis) != axes.end(); }

bool is_repeated(const Shape& shape, const Strides& strides, const Axes& lane_axes) {
  bool has_lines = false;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1 || contains(lane_axes, axis)) continue;
    if (strides[axis] != 0) return false;
    has_lines = true;
  }
  return has_lines;
}

OperandAccess access_of(const ProgramTraits& traits, const FusedLaunch& launch,
                        const Instruction& operand, const Axes& lane_axes) {
  const Strides& strides = launch.operands[operand.slot].strides;
  const std::int64_t stride = strides[lane_axes[0]];
  if (!is_continuous(launch.shape, strides, lane_axes)) return OperandAccess::Strided;
  if (stride == 0) return is_written(operand) ? OperandAccess::Strided : OperandAccess::Same;
  if (operand.opcode == Opcode::Index) return OperandAccess::Adjacent;
  if (stride != 1) return OperandAccess::Strided;
  return traits.may_load_late(operand) && is_repeated(launch.shape, strides, lane_axes)
             ? OperandAccess::Repeated
             : OperandAccess::Adjacent;
}

}  // namespace

bool is_continuous(const Shape& shape, const Strides& strides, const Axes& axes) {
  for (std::size_t i = 1; i < axes.size(); ++i) {
    if (strides[axes[i]] != strides[axes[i - 1]] * shape[axes[i - 1]]) return false;
  }
  return true;
}

InstructionSet uniform_values(const ProgramTraits& traits, const FusedVariant& variant) {
  InstructionSet uniform;
  for (std::size_t i = 0; i < traits.program.code.size(); ++i) {
    const Instruction& instruction = traits.program.code[i];
    if (instruction.level == Level::Row && !variant.has_row_lanes()) {
      uniform[i] = true;
    } else if (!is_reduction(instruction.opcode)) {
      uniform[i] =
          (!is_operand(instruction.opcode) ||
           variant.access[instruction.slot] == OperandAccess::Same) &&
          std::ranges::all_of(instruction.args, [&](int arg) { return arg < 0 || uniform[arg]; });
    }
  }
  return uniform;
}

bool has_uniform_indices(const Instruction& instruction, const InstructionSet& uniform) {
  return std::ranges::all_of(indices_of(instruction), [&](int index) { return uniform[index]; });
}

void classify_operands(const ProgramTraits& traits, const FusedLaunch& launch,
                       const Axes& lane_axes, FusedVariant& variant) {
  if (launch.shape[lane_axes[0]] == 1) return;  // No chunk is whole, so any class will do.
  for (const Instruction& operand : traits.operands) {
    if (operand.level == Level::Element || variant.has_row_lanes())
      variant.access[operand.slot] = access_of(traits, launch, operand, lane_axes);
  }
  if (!traits.has_indices) return;
  const InstructionSet uniform = uniform_values(traits, variant);
  for (const Instruction& operand : traits.operands) {
    OperandAccess& access = variant.access[operand.slot];
    if (access == OperandAccess::Adjacent && !has_uniform_indices(operand, uniform))
      access = OperandAccess::Strided;
  }
}

int peeled_operand(const ProgramTraits& traits, const FusedVariant& variant) {
  if (variant.form != FusedForm::OddRows) return -1;
  const auto found = std::ranges::find_if(traits.operands, [&](const Instruction& operand) {
    return is_streamed(operand) && variant.access[operand.slot] == OperandAccess::Adjacent;
  });
  return found->slot;
}

ThreadShare share_for(const ProgramTraits& traits, const FusedVariant& variant) {
  if (variant.form == FusedForm::Tiles) return {.lanes = shader::tile_lanes};
  if (variant.form == FusedForm::Prologue) return {.lanes = shader::scan_lanes};
  if (variant.form == FusedForm::Merge) return {};
  // Only what comes from memory has to move in whole vectors, and to be asked for early. Down
  // columns each lane has a total too.
  int widest_bytes = std::max(variant.form == FusedForm::ShortRows ? 4 : 2,
                              variant.has_row_lanes() ? traits.total_bytes / 4 : 0);
  int loaded = 0;
  for (const Instruction& operand : traits.operands) {
    const OperandAccess access = variant.access[operand.slot];
    const bool is_cached = !is_indexed(operand) && traits.passes == 1 &&
                           (access == OperandAccess::Same || operand.opcode == Opcode::Index ||
                            (access == OperandAccess::Strided && variant.folded_axes != 0));
    if (operand.level == Level::Row || access == OperandAccess::Repeated || is_cached) continue;
    const auto bytes = static_cast<int>(size_of(operand.dtype));
    widest_bytes = std::max(widest_bytes, bytes);
    if ((traits.loaded_first >> operand.slot & 1) != 0) loaded += bytes;
  }
  const int lanes = 16 / widest_bytes;
  loaded *= lanes;

  // The bytes that a thread keeps in flight or in registers were measured on an H200. Long programs
  // have enough to do without unrolling, and would compile slowly.
  const bool is_long = traits.element_ops > 24;
  if (!traits.has_rows) return {lanes, 0, chunks_within(32, loaded, is_long ? 1 : 2)};
  if (traits.passes == 1) return {lanes, 0, chunks_within(64, loaded, is_long ? 1 : 4)};
  return {lanes,
          chunks_within(128, std::max(loaded, lanes * traits.carried_bytes), is_long ? 2 : 4),
          loaded <= 16 && !is_long ? 2 : 1};
}

std::uint64_t FusedVariant::key() const {
  constexpr int capacities = max_rank / 4 + 1;
  static_assert(2 * max_program_operands + std::bit_width(12U * capacities * capacities * 32) <=
                    64 &&
                static_cast<int>(FusedForm::Prologue) < 12);
  auto key = static_cast<std::uint64_t>(form);
  key = (key * capacities + outer_capacity / 4) * capacities + inner_capacity / 4;
  key = key << 5 | folded_axes << 3 | lane_axis << 2 | (holds_rows ? 2 : 0) |
        (width == OffsetWidth::Wide ? 1 : 0);
  // Tiles have no Adjacent operands, so a Transposed one can count as that.
  for (const OperandAccess how : access) key = key << 2 | (static_cast<unsigned>(how) & 3);
  return key;
}

}  // namespace ferrule::detail
