// Making a fused program ready to run: its schedules, their assembled strips, and what the tiling
// needs to know of it.
#include <algorithm>
#include <bit>

#include "kernels/cpu/elementwise/assembly/assembled_strip.h"
#include "kernels/cpu/elementwise/schedule.h"
#include "kernels/launches/indexed.h"

namespace ferrule::detail::cpu {
namespace {

/// Long enough to repay the calls of its loops, while the local values fit the first cache.
std::int64_t choose_piece(const Schedule& schedule, std::size_t widest_bytes) {
  const std::size_t fitting =
      32 * kibibyte / (std::max(schedule.local_registers, 1) * widest_bytes);
  return std::clamp<std::int64_t>(std::bit_floor(fitting), vectors_in_turn * granule,
                                  widest_bytes == 1 ? 2048 : 512);
}

void assemble_strips(Schedule& schedule, std::vector<std::unique_ptr<AssembledStrip>>& strips) {
  for (Section& section : schedule.sections) {
    for (auto last = section.begin();; ++last) {
      const auto first = std::ranges::find_if(last, section.end(), &Step::suits_assembler);
      if (first == section.end()) break;
      last = std::ranges::find_if(first, section.end(), &Step::closes_strip);
      first->assembled = strips.emplace_back(AssembledStrip::of({first, last + 1})).get();
    }
  }
}

void add_sources(const Program& program, InstructionId last, Indexing::Index& index) {
  std::vector<bool> is_needed(last + 1);
  is_needed[last] = true;
  for (InstructionId id = last; id >= 0; --id) {
    const Instruction& instruction = program.code[id];
    if (!is_needed[id]) continue;
    index.uses_rows |= instruction.level == Level::Row;
    if (instruction.level == Level::Row) continue;
    if (is_operand(instruction.opcode)) index.sources |= 1U << instruction.slot;
    for (const InstructionId arg : instruction.args) {
      if (arg >= 0) is_needed[arg] = true;
    }
  }
}

Indexing indexing_of(const Program& program, const Instruction& instruction) {
  const bool scatters = instruction.opcode == Opcode::Scatter;
  Indexing indexing;
  for (const InstructionId id : std::span(instruction.args).subspan(scatters ? 1 : 0)) {
    if (id < 0) continue;
    const Instruction& value = program.code[id];
    indexing.indices.push_back(
        {value.dtype, value.opcode == Opcode::Load ? value.slot : -1, 0, false});
    add_sources(program, id, indexing.indices.back());
  }
  indexing.raises = instruction.out_of_bounds == OutOfBounds::Raise;
  if (scatters) {
    indexing.op = instruction.scatter_op;
    indexing.loops = scatter_loops(instruction.scatter_op, instruction.dtype);
  } else if (instruction.out_of_bounds == OutOfBounds::Fill) {
    indexing.fill = repeated_nan(instruction.dtype);
  }
  return indexing;
}

int passes_of(const Program& program) {
  const std::vector<int> depths = program.depths();
  int passes = 1;
  for (std::size_t i = 0; i < depths.size(); ++i) {
    const Instruction& instruction = program.code[i];
    const bool per_element =
        instruction.level == Level::Element && instruction.opcode != Opcode::Scalar;
    passes = std::max(passes, depths[i] + (per_element ? 1 : 0));
  }
  return passes;
}

/// For each element, in additions.
std::int64_t cost_of(const Instruction& instruction) {
  const Opcode opcode = instruction.opcode;
  if (opcode == Opcode::SumOfExponentials) return cpu::cost_of(MapOp::Exp);
  if (is_reduction(opcode)) return opcode == Opcode::Reduce ? 1 : 2;
  if (instruction.level == Level::Row || opcode == Opcode::Scalar) return 0;
  if (opcode == Opcode::Gather || opcode == Opcode::Scatter) return 5;
  return opcode == Opcode::Map ? cpu::cost_of(instruction.map_op) : 1;
}

}  // namespace

CompiledProgram::~CompiledProgram() = default;

CompiledProgram::CompiledProgram(const Program& program)
    : whole(schedule_of(program, 0)),
      operands(program.operand_count),
      scalar_count(program.scalar_count) {
  for (const Instruction& instruction : program.code) {
    const Opcode opcode = instruction.opcode;
    widest_bytes = std::max(widest_bytes, size_of(computed_as(instruction.dtype)));
    cost_per_element += cost_of(instruction);
    if (is_reduction(opcode)) ++reduce_count;
    if (is_reduction(opcode) || (opcode == Opcode::Map && instruction.level == Level::Element))
      ++ops_per_element;
    if (!is_operand(opcode)) continue;
    OperandUse& use = operands[instruction.slot];
    use = {opcode, instruction.level, instruction.dtype,
           static_cast<std::uint8_t>(size_of(instruction.dtype)), opcode == Opcode::Load};
    if (use.is_table()) {
      use.indexing = indexing_of(program, instruction);
      read_by_index |= 1U << instruction.slot;
    }
    for (const Indexing::Index& index : use.indexing.indices)
      read_by_index |= index.slot >= 0 ? 1U << index.slot : 0;
    if (opcode == Opcode::Store) outputs |= 1U << instruction.slot;
    if (opcode == Opcode::Scatter) scattered = instruction.slot;
  }
  cost_per_element = std::max<std::int64_t>(cost_per_element, 1);
  const Section& first = whole.sections[0];
  for (const Step& step : first) {
    if (step.action == Action::Load) operands[step.slot].is_only_index = false;
  }
  only_copies = program.code.size() == 2 && first.size() == 2 && first[0].action == Action::Load &&
                first[1].action == Action::Store;
  whole.piece = choose_piece(whole, widest_bytes);
  assemble_strips(whole, assembled_strips);
  has_assembled_strips = !assembled_strips.empty();
  if (!program.has_rows()) return;

  const Program online = with_online_reductions(program);
  passes = passes_of(online);
  has_online_sums = std::ranges::any_of(
      online.code, [](const Instruction& instruction) { return is_online(instruction.opcode); });
  multipass = schedule_of(online, passes);
  multipass.piece = choose_piece(multipass, widest_bytes);
  assemble_strips(multipass, assembled_strips);
  const auto stays_in_place = [&](const Step& step) {
    return step.action == Action::Load || step.action == Action::Locate ||
           (step.action == Action::Reduce && step.reduce.columns != nullptr);
  };
  const Section& pass = multipass.sections[element_phase];
  const auto takes_constant = [&](const Step& step) {
    return step.arity > 0 && step.args[0] < multipass.constant_registers;
  };
  only_reduces_loads = !rereads_rows() && std::ranges::all_of(pass, stays_in_place) &&
                       std::ranges::none_of(pass, takes_constant);
}

}  // namespace ferrule::detail::cpu
