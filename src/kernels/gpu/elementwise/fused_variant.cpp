#include "kernels/gpu/elementwise/fused_variant.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <optional>
#include <utility>

#include "kernels/gpu/codegen/parameters.device.h"

namespace ferrule::detail {

namespace {

bool is_element_value(const Instruction& instruction) {
  return instruction.level == Level::Element && instruction.opcode != Opcode::Scalar;
}

bool touches_memory(const Instruction& instruction) {
  return instruction.opcode == Opcode::Load || instruction.opcode == Opcode::Store;
}

// Marks the Element instructions that a pass depends on, short of those that are `done`.
std::vector<bool> needed_by(const ProgramTraits& traits, int pass, const std::vector<bool>& done) {
  const std::vector<Instruction>& code = traits.program.code;
  std::vector<bool> needed(code.size());
  for (std::size_t i = code.size(); i-- > 0;) {
    const Instruction& instruction = code[i];
    if (instruction.opcode == Opcode::Reduce) needed[i] = traits.depths[i] == pass + 1;
    if (instruction.opcode == Opcode::Store && instruction.level == Level::Element) {
      needed[i] = pass == traits.passes - 1;
    }
    if (!needed[i]) continue;
    for (const int arg : instruction.args) {
      if (arg >= 0 && is_element_value(code[arg]) && !done[arg]) needed[arg] = true;
    }
  }
  return needed;
}

int bytes_carried(const ProgramTraits& traits) {
  const std::vector<Instruction>& code = traits.program.code;
  std::vector<int> made(code.size());
  std::vector<int> last_used(code.size());
  for (int pass = 0; pass < traits.passes; ++pass) {
    for (const int i : traits.steps(pass, false)) {
      made[i] = pass;
      for (const int arg : code[i].args) {
        if (arg >= 0 && is_element_value(code[arg])) last_used[arg] = pass;
      }
    }
  }
  std::vector<std::size_t> carried(traits.passes);
  for (std::size_t i = 0; i < code.size(); ++i) {
    for (int pass = made[i]; pass < last_used[i]; ++pass) carried[pass] += size_of(code[i].dtype);
  }
  return static_cast<int>(*std::max_element(carried.begin(), carried.end()));
}

int chunks_within(int budget_bytes, int chunk_bytes, int most) {
  const int count = std::clamp(budget_bytes / std::max(chunk_bytes, 1), 1, most);
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(count)));
}

// The last axis in [begin, end) along which the elements are neighbours.
std::optional<int> contiguous_axis(const Shape& shape, const Strides& strides, int begin, int end) {
  for (int axis = end; axis-- > begin;) {
    if (shape[axis] > 1 && std::abs(strides[axis]) == 1) return axis;
  }
  return std::nullopt;
}

// The axes of [begin, end): `first`, and then the others from the last one back.
Axes order_axes(int begin, int end, int first) {
  Axes axes{first};
  for (int axis = end; axis-- > begin;) {
    if (axis != first) axes.push_back(axis);
  }
  return axes;
}

bool is_repeated(const Shape& shape, const Strides& strides, int lane_axis) {
  bool has_lines = false;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (axis == lane_axis || shape[axis] == 1) continue;
    if (strides[axis] != 0) return false;
    has_lines = true;
  }
  return has_lines;
}

void classify_operands(const ProgramTraits& traits, const FusedLaunch& launch, int lane_axis,
                       FusedVariant& variant) {
  if (launch.shape[lane_axis] == 1) return;  // No chunk is whole, so any class will do.
  for (std::size_t slot = 0; slot < traits.operands.size(); ++slot) {
    const Instruction& operand = traits.operands[slot];
    if (operand.level == Level::Row) continue;
    const Strides& strides = launch.operands[slot].strides;
    if (operand.opcode == Opcode::Index && strides[lane_axis] != 0) continue;
    if (strides[lane_axis] != 1) {
      variant.access[slot] = strides[lane_axis] == 0 ? OperandAccess::Same : OperandAccess::Strided;
    } else if (traits.passes == 1 && operand.opcode == Opcode::Load &&
               is_repeated(launch.shape, strides, lane_axis)) {
      variant.access[slot] = OperandAccess::Repeated;
    }
  }
}

// Changes an Elements layout to Tiles if an input is contiguous along another axis.
void try_tiles(const ProgramTraits& traits, const FusedLaunch& launch, FusedLayout& layout) {
  constexpr std::int64_t shortest_side = 8;  // Below it, most of a tile's threads would be idle.
  const int x = layout.inner[0];
  const auto rank = static_cast<int>(launch.shape.size());
  if (launch.shape[x] < shortest_side) return;
  FusedVariant& variant = layout.variant;
  std::optional<int> y;
  for (std::size_t slot = 0; slot < traits.operands.size(); ++slot) {
    if (variant.access[slot] != OperandAccess::Strided) continue;
    if (traits.operands[slot].opcode != Opcode::Load) continue;
    const auto axis = contiguous_axis(launch.shape, launch.operands[slot].strides, 0, rank);
    if (!axis || *axis == x || launch.shape[*axis] < shortest_side || *axis != y.value_or(*axis)) {
      continue;
    }
    y = axis;
    variant.access[slot] = OperandAccess::Transposed;
  }
  if (!y) return;
  for (OperandAccess& access : variant.access) {
    if (access != OperandAccess::Transposed) access = OperandAccess::Strided;
  }
  for (const int axis : layout.inner) {
    if (axis != x && axis != *y) layout.outer.push_back(axis);
  }
  layout.inner = {x, *y};
  variant.form = FusedForm::Tiles;
  variant.outer_capacity = walk_capacity(rank);
  variant.inner_capacity = 2;
}

void lay_out_elements(const ProgramTraits& traits, const FusedLaunch& launch, FusedLayout& layout) {
  const auto rank = static_cast<int>(launch.shape.size());
  const int lane_axis =
      contiguous_axis(launch.shape, launch.operands[traits.first_output].strides, 0, rank)
          .value_or(rank - 1);
  layout.inner = order_axes(0, rank, lane_axis);
  layout.variant.inner_capacity = walk_capacity(rank);
  classify_operands(traits, launch, lane_axis, layout.variant);
  try_tiles(traits, launch, layout);
}

// The first of the Element operands that have the most elements of their own.
const Strides* largest_operand(const ProgramTraits& traits, const FusedLaunch& launch) {
  const Strides* largest = nullptr;
  std::int64_t most = 0;
  for (std::size_t slot = 0; slot < traits.operands.size(); ++slot) {
    const Instruction& operand = traits.operands[slot];
    if (operand.level == Level::Row || !touches_memory(operand)) continue;
    const Strides& strides = launch.operands[slot].strides;
    std::int64_t count = 1;
    for (std::size_t axis = 0; axis < strides.size(); ++axis) {
      if (strides[axis] != 0) count *= launch.shape[axis];
    }
    if (count > std::exchange(most, std::max(most, count))) largest = &strides;
  }
  return largest;
}

void lay_out_rows(const ProgramTraits& traits, const FusedLaunch& launch, FusedLayout& layout) {
  const auto rank = static_cast<int>(launch.shape.size());
  const int kept = rank - launch.reduced_rank;
  std::optional<int> along;
  std::optional<int> across;
  if (const Strides* strides = largest_operand(traits, launch)) {
    along = contiguous_axis(launch.shape, *strides, kept, rank);
    if (!along) across = contiguous_axis(launch.shape, *strides, 0, kept);
  }
  layout.outer = order_axes(0, kept, across.value_or(kept - 1));
  layout.inner = order_axes(kept, rank, along.value_or(rank - 1));
  FusedVariant& variant = layout.variant;
  variant.form = across ? FusedForm::Columns : FusedForm::Rows;
  variant.outer_capacity = walk_capacity(kept);
  variant.inner_capacity = launch.reduced_rank == 1 ? 1 : walk_capacity(launch.reduced_rank);
  classify_operands(traits, launch, across.value_or(layout.inner[0]), variant);
}

}  // namespace

ProgramTraits::ProgramTraits(Program source)
    : program(std::move(source)),
      depths(program.depths()),
      operands(program.operand_count),
      has_rows(program.has_rows()) {
  for (std::size_t i = 0; i < program.code.size(); ++i) {
    const Instruction& instruction = program.code[i];
    const bool reduces = instruction.opcode == Opcode::Reduce;
    if (touches_memory(instruction) || instruction.opcode == Opcode::Index) {
      operands[instruction.slot] = instruction;
    }
    if (reduces) passes = std::max(passes, depths[i]);
    if (is_element_value(instruction)) passes = std::max(passes, depths[i] + 1);
    reductions += reduces;
    element_ops += reduces || (instruction.opcode == Opcode::Map && is_element_value(instruction));
  }
  while (operands[first_output].opcode != Opcode::Store) ++first_output;
  carried_bytes = bytes_carried(*this);
  for (const int i : steps(0, true)) {
    if (program.code[i].opcode == Opcode::Load) loaded_first |= 1U << program.code[i].slot;
  }
}

std::vector<int> ProgramTraits::steps(int pass, bool fresh) const {
  std::vector<bool> done(program.code.size());
  std::vector<int> result;
  for (int current = fresh ? pass : 0; current <= pass; ++current) {
    const std::vector<bool> needed = needed_by(*this, current, done);
    result.clear();
    for (std::size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i]) continue;
      result.push_back(static_cast<int>(i));
      done[i] = true;
    }
  }
  return result;
}

ThreadShare share_for(const ProgramTraits& traits, const FusedVariant& variant) {
  if (variant.form == FusedForm::Tiles) return {.lanes = shader::tile_lanes};
  // Only what comes from memory has to move in whole vectors, and to be asked for early.
  int widest_bytes = 2;
  int loaded = 0;
  for (const Instruction& operand : traits.operands) {
    const OperandAccess access = variant.access[operand.slot];
    if (operand.level == Level::Row || access == OperandAccess::Repeated ||
        ((access == OperandAccess::Same || operand.opcode == Opcode::Index) && traits.passes == 1))
      continue;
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

OffsetWidth offset_width(const FusedLaunch& launch) {
  // Short of 2^31, since indices run some way past the end before they are tested.
  constexpr std::int64_t narrow_limit = std::int64_t{1} << 30;
  if (element_count(launch.shape) > narrow_limit) return OffsetWidth::Wide;
  for (const FusedOperand& operand : launch.operands) {
    std::int64_t reach = 0;
    for (std::size_t axis = 0; axis < launch.shape.size(); ++axis) {
      reach += (launch.shape[axis] - 1) * std::abs(operand.strides[axis]);
    }
    if (reach > narrow_limit) return OffsetWidth::Wide;
  }
  return OffsetWidth::Narrow;
}

std::uint64_t FusedVariant::key() const {
  static_assert(2 * max_program_operands + 15 <= 64 && max_rank < 64);
  std::uint64_t key = static_cast<unsigned>(form) << 1 | (width == OffsetWidth::Wide ? 1U : 0U);
  key = (key << 6 | outer_capacity) << 6 | inner_capacity;
  // Tiles have no Adjacent operands, so a Transposed one can count as that.
  for (const OperandAccess how : access) key = key << 2 | (static_cast<unsigned>(how) & 3);
  return key;
}

FusedLayout choose_layout(const ProgramTraits& traits, const FusedLaunch& launch) {
  FusedLayout layout;
  layout.variant.width = offset_width(launch);
  if (traits.has_rows) {
    lay_out_rows(traits, launch, layout);
  } else {
    lay_out_elements(traits, launch, layout);
  }
  return layout;
}

}  // namespace ferrule::detail
