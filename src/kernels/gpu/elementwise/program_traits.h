// What the GPU needs to know of a fused program, whatever its launch.
#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/program.h"

namespace ferrule::detail {

using InstructionSet = std::bitset<max_program_instructions>;

/// See Note [Generated programs].
struct ProgramTraits {
  explicit ProgramTraits(Program source);

  /// The instructions that a pass runs on each chunk, in order. Unless `fresh`, it leaves out what
  /// earlier passes ran.
  [[nodiscard]] std::vector<int> steps(int pass, bool fresh) const;

  /// Whether nothing needs the operand before the last ops of its chunk.
  [[nodiscard]] bool may_load_late(const Instruction& operand) const {
    return passes == 1 && operand.opcode == Opcode::Load && operand.level == Level::Element &&
           (loaded_early >> operand.slot & 1) == 0;
  }

  Program program;
  std::vector<int> depths;
  std::vector<Instruction> operands;  ///< By slot.
  /// By slot, and then for the end: where its part of the kernel's scalars begins. Those are the
  /// program's, and then an Index operand's first index or, for a Gather or a Scatter, whether it
  /// has faults and the size and the stride of each indexed axis.
  std::vector<int> first_scalars;
  InstructionSet gathering;  ///< The Element Gathers, and the Element values that they need.
  int first_output = 0;      ///< A slot.
  int scattered = -1;        ///< The Scatter's slot.
  bool has_rows = false;
  bool has_indices = false;
  bool stores_elements = false;
  int passes = 1;
  int carried_bytes = 0;           ///< The most that one lane carries from a pass into later ones.
  int total_bytes = 4;             ///< Of the largest total: see totals.device.h.
  std::uint32_t loaded_first = 0;  ///< A bit for each operand that the first pass reads.
  std::uint32_t loaded_early = 0;  ///< The same for the operands among `gathering`.
  int reductions = 0;
  int element_ops = 0;
};

constexpr bool is_indexed(const Instruction& instruction) {
  return instruction.opcode == Opcode::Gather || instruction.opcode == Opcode::Scatter;
}

/// An Element operand whose places follow from its strides alone.
constexpr bool is_streamed(const Instruction& operand) {
  return operand.level == Level::Element &&
         (operand.opcode == Opcode::Load || operand.opcode == Opcode::Store);
}

constexpr bool is_written(const Instruction& instruction) {
  return instruction.opcode == Opcode::Store || instruction.opcode == Opcode::Scatter;
}

/// Whether its kernel has an argument for `FusedOperand::faults`.
constexpr bool reports_faults(const Instruction& instruction) {
  return is_indexed(instruction) && instruction.out_of_bounds == OutOfBounds::Raise;
}

/// The arguments of a Gather or a Scatter that are indices, and none of any other instruction.
std::span<const InstructionId> indices_of(const Instruction& instruction);

}  // namespace ferrule::detail
