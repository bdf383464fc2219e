#include "kernels/program.h"

#include <fmt/format.h>

#include <algorithm>

namespace ferrule::detail {
namespace {

std::string_view word_for(const Instruction& instruction) {
  switch (instruction.opcode) {
    case Opcode::Map: return row_of(instruction.map_op).name;
    case Opcode::Reduce: return name_of(instruction.reduce_op);
    case Opcode::Gather: return "gather";
    case Opcode::Scatter: return "scatter";
    case Opcode::ArgReduce:
      return instruction.arg_reduce_op == ArgReduceOp::ArgMax ? "argmax" : "argmin";
    case Opcode::SumOfExponentials: return "sumexp";
    case Opcode::SumOfSquares: return "sumsquares";
    default: return {};
  }
}

bool is_map(const Instruction& instruction, MapOp op) {
  return instruction.opcode == Opcode::Map && instruction.map_op == op;
}

/// Whether the Row value is a formula of one reduction, which is `op` of `x`.
bool comes_from(const Program& program, InstructionId value, ReduceOp op, InstructionId x) {
  std::vector<bool> is_needed(value + 1);
  is_needed[value] = true;
  bool found = false;
  for (InstructionId id = value; id >= 0; --id) {
    const Instruction& instruction = program.code[id];
    if (!is_needed[id]) continue;
    if (is_reduction(instruction.opcode)) {
      if (instruction.opcode != Opcode::Reduce || instruction.reduce_op != op ||
          instruction.args[0] != x)
        return false;
      found = true;
      continue;
    }
    for (const InstructionId arg : instruction.args) {
      if (arg >= 0) is_needed[arg] = true;
    }
  }
  return found;
}

void make_online(const Program& program, Instruction& sum) {
  if (sum.opcode != Opcode::Reduce || sum.reduce_op != ReduceOp::Sum ||
      (sum.dtype != Dtype::Float32 && sum.dtype != Dtype::Float64))
    return;
  const Instruction& term = program.code[sum.args[0]];
  const bool is_square = is_map(term, MapOp::Multiply) && term.args[0] == term.args[1];
  if (!is_square && !is_map(term, MapOp::Exp)) return;
  const Instruction& difference = program.code[term.args[0]];
  if (!is_map(difference, MapOp::Subtract)) return;
  const InstructionId x = difference.args[0];
  const InstructionId centre = difference.args[1];
  if (program.code[x].level != Level::Element || program.code[centre].level != Level::Row ||
      !comes_from(program, centre, is_square ? ReduceOp::Sum : ReduceOp::Max, x))
    return;
  sum.opcode = is_square ? Opcode::SumOfSquares : Opcode::SumOfExponentials;
  sum.args = {x, centre};
}

/// Without the Maps that nothing uses.
Program without_dead_code(Program program) {
  std::vector<Instruction>& code = program.code;
  std::vector<bool> is_live(code.size());
  for (std::size_t i = code.size(); i-- > 0;) {
    if (code[i].opcode != Opcode::Map) is_live[i] = true;
    for (const InstructionId arg : code[i].args) {
      if (arg >= 0 && is_live[i]) is_live[arg] = true;
    }
  }
  std::vector<InstructionId> moved_to(code.size());
  InstructionId count = 0;
  for (std::size_t i = 0; i < code.size(); ++i) {
    if (!is_live[i]) continue;
    for (InstructionId& arg : code[i].args) {
      if (arg >= 0) arg = moved_to[arg];
    }
    moved_to[i] = count;
    code[count++] = code[i];
  }
  code.resize(count);
  return program;
}

}  // namespace

Program with_online_reductions(const Program& program) {
  Program online = program;
  for (Instruction& instruction : online.code) make_online(program, instruction);
  return without_dead_code(std::move(online));
}

bool Program::has_rows() const {
  return std::any_of(code.begin(), code.end(), [](const Instruction& instruction) {
    return instruction.level == Level::Row;
  });
}

std::vector<int> Program::depths() const {
  std::vector<int> depth(code.size());
  for (std::size_t i = 0; i < code.size(); ++i) {
    for (const std::int16_t arg : code[i].args) {
      if (arg >= 0) depth[i] = std::max(depth[i], depth[arg]);
    }
    if (is_online(code[i].opcode)) {
      depth[i] = std::max(depth[i], depth[code[i].args[0]] + 1);
    } else if (is_reduction(code[i].opcode)) {
      ++depth[i];
    }
  }
  return depth;
}

std::string Program::signature() const {
  static_assert(max_program_instructions < 255, "each field is written as one byte");
  std::string text;
  for (const Instruction& i : code) {
    for (const int field :
         {static_cast<int>(i.opcode), static_cast<int>(i.dtype), static_cast<int>(i.level),
          static_cast<int>(i.map_op), static_cast<int>(i.reduce_op),
          static_cast<int>(i.arg_reduce_op), static_cast<int>(i.scatter_op),
          static_cast<int>(i.out_of_bounds), i.slot + 1, i.args[0] + 1, i.args[1] + 1,
          i.args[2] + 1, i.args[3] + 1}) {
      text += fmt::format("{:02x}", field);
    }
  }
  return text;
}

std::string Program::name() const {
  constexpr std::size_t most_words = 6;
  std::vector<std::string_view> words;
  Dtype result = Dtype::Float32;
  bool casts = false;
  bool loads = false;
  for (const Instruction& instruction : code) {
    const std::string_view word = word_for(instruction);
    if (instruction.opcode == Opcode::Store || instruction.opcode == Opcode::Scatter)
      result = instruction.dtype;
    loads |= instruction.opcode == Opcode::Load;
    const bool is_cast = instruction.opcode == Opcode::Map && instruction.map_op == MapOp::Cast;
    casts |= is_cast;
    const bool is_new = std::find(words.begin(), words.end(), word) == words.end();
    if (!word.empty() && !is_cast && is_new && words.size() < most_words) words.push_back(word);
  }
  if (words.empty()) words.emplace_back(casts ? "astype" : loads ? "copy" : "fill");
  std::string text;
  for (const std::string_view word : words) text.append(word).append("_");
  return text.append(name_of(result));
}

}  // namespace ferrule::detail
