#include "kernels/program.h"

#include <fmt/format.h>

#include <algorithm>

namespace ferrule::detail {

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
    if (code[i].opcode == Opcode::Reduce) ++depth[i];
  }
  return depth;
}

std::string Program::signature() const {
  static_assert(max_program_instructions < 255, "each field is written as one byte");
  std::string text;
  for (const Instruction& i : code) {
    for (const int field :
         {static_cast<int>(i.opcode), static_cast<int>(i.dtype), static_cast<int>(i.level),
          static_cast<int>(i.map_op), static_cast<int>(i.reduce_op), i.slot + 1, i.args[0] + 1,
          i.args[1] + 1, i.args[2] + 1}) {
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
    std::string_view word;
    if (instruction.opcode == Opcode::Reduce) word = name_of(instruction.reduce_op);
    if (instruction.opcode == Opcode::Map) word = row_of(instruction.map_op).name;
    if (instruction.opcode == Opcode::Store) result = instruction.dtype;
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
