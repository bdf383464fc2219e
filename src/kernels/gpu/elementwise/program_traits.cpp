#include "kernels/gpu/elementwise/program_traits.h"

#include <algorithm>
#include <utility>

namespace ferrule::detail {

namespace {

bool is_element_value(const Instruction& instruction) {
  return instruction.level == Level::Element && instruction.opcode != Opcode::Scalar;
}

/// With the Element values that they depend on, short of those that are `done`.
InstructionSet with_sources(const Program& program, InstructionSet needed,
                            const InstructionSet& done) {
  for (std::size_t i = program.code.size(); i-- > 0;) {
    if (!needed[i]) continue;
    for (const int arg : program.code[i].args) {
      if (arg >= 0 && is_element_value(program.code[arg]) && !done[arg]) needed[arg] = true;
    }
  }
  return needed;
}

InstructionSet results_of(const ProgramTraits& traits, int pass) {
  InstructionSet results;
  for (std::size_t i = 0; i < traits.program.code.size(); ++i) {
    const Instruction& instruction = traits.program.code[i];
    if (is_reduction(instruction.opcode)) results[i] = traits.depths[i] == pass + 1;
    if (is_written(instruction) && instruction.level == Level::Element)
      results[i] = pass == traits.passes - 1;
  }
  return results;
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

int bytes_of_total(const Program& program, const Instruction& reduction) {
  const int words = reduction.opcode == Opcode::Reduce         ? 1
                    : reduction.opcode == Opcode::SumOfSquares ? 4
                                                               : 2;
  return words * std::max(4, static_cast<int>(size_of(program.code[reduction.args[0]].dtype)));
}

int scalars_of(const Instruction& operand) {
  if (is_indexed(operand)) return 1 + 2 * static_cast<int>(indices_of(operand).size());
  return operand.opcode == Opcode::Index ? 1 : 0;
}

}  // namespace

std::span<const InstructionId> indices_of(const Instruction& instruction) {
  if (!is_indexed(instruction)) return {};
  const auto* const first = instruction.args.data() + (instruction.opcode == Opcode::Scatter);
  return {first, std::find(first, instruction.args.data() + instruction.args.size(), -1)};
}

ProgramTraits::ProgramTraits(Program source)
    : program(std::move(source)),
      depths(program.depths()),
      operands(program.operand_count),
      first_scalars{program.scalar_count},
      has_rows(program.has_rows()) {
  for (std::size_t i = 0; i < program.code.size(); ++i) {
    const Instruction& instruction = program.code[i];
    const bool reduces = is_reduction(instruction.opcode);
    if (is_operand(instruction.opcode)) operands[instruction.slot] = instruction;
    if (instruction.opcode == Opcode::Scatter) scattered = instruction.slot;
    if (reduces) {
      passes = std::max(passes, depths[i]);
      total_bytes = std::max(total_bytes, bytes_of_total(program, instruction));
    }
    if (is_element_value(instruction)) passes = std::max(passes, depths[i] + 1);
    gathering[i] = instruction.opcode == Opcode::Gather && instruction.level == Level::Element;
    has_indices |= is_indexed(instruction);
    stores_elements |= is_written(instruction) && instruction.level == Level::Element;
    reductions += reduces;
    element_ops += reduces || (instruction.opcode == Opcode::Map && is_element_value(instruction));
  }
  while (!is_written(operands[first_output])) ++first_output;
  for (const Instruction& operand : operands)
    first_scalars.push_back(first_scalars.back() + scalars_of(operand));
  gathering = with_sources(program, gathering, {});
  carried_bytes = bytes_carried(*this);
  for (const int i : steps(0, true)) {
    const Instruction& step = program.code[i];
    if (step.opcode != Opcode::Load && step.opcode != Opcode::Gather) continue;
    loaded_first |= 1U << step.slot;
    if (gathering[i]) loaded_early |= 1U << step.slot;
  }
}

std::vector<int> ProgramTraits::steps(int pass, bool fresh) const {
  InstructionSet done;
  InstructionSet needed;
  for (int current = fresh ? pass : 0; current <= pass; ++current) {
    needed = with_sources(program, results_of(*this, current), done);
    done |= needed;
  }
  std::vector<int> result;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    if (needed[i]) result.push_back(i);
  }
  return result;
}

}  // namespace ferrule::detail
