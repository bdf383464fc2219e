#include "kernels/gpu/elementwise/map_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "kernels/gpu/codegen/definition.h"
#include "kernels/gpu/codegen/headers.h"

namespace ferrule::detail {

namespace {

/// The instructions that `outputs` are computed by, short of `inputs`.
std::vector<bool> lying_between(const Program& program, std::span<const int> inputs,
                                std::span<const int> outputs) {
  std::vector<bool> is_needed(program.code.size());
  for (const int output : outputs) is_needed[output] = true;
  for (auto i = static_cast<int>(program.code.size()); i-- > 0;) {
    if (std::ranges::find(inputs, i) != inputs.end()) is_needed[i] = false;
    for (const int arg : program.code[i].args) {
      if (arg >= 0 && is_needed[i]) is_needed[arg] = true;
    }
  }
  return is_needed;
}

}  // namespace

std::string map_expression(const Program& program, int map, std::string_view lanes,
                           const std::function<std::string(int)>& value) {
  const Instruction& instruction = program.code[map];
  const std::string type = kernel_type(instruction.dtype);
  std::string op(device_op_name(instruction.map_op));
  if (instruction.map_op == MapOp::Cast) {
    if (program.code[instruction.args[0]].dtype == instruction.dtype)
      return value(instruction.args[0]);
    op += fmt::format("<Wide<{}>>", type);
  }
  std::vector<std::string> args(row_of(instruction.map_op).arity);
  for (std::size_t n = 0; n < args.size(); ++n) args[n] = value(instruction.args[n]);
  return fmt::format("map<op::{}, {}, {}>({})", op, type, lanes, fmt::join(args, ", "));
}

std::string maps_function(const Program& program, std::string_view name,
                          std::span<const int> inputs, std::span<const int> outputs) {
  const auto type = [&](int i) { return kernel_type(program.code[i].dtype); };
  const auto value = [](int i) { return fmt::format("v{}", i); };
  std::string text = fmt::format("template <int Lanes> FERRULE_FUNCTION void {}(", name);
  for (const int i : inputs) text += fmt::format("Vector<{}, Lanes> v{}, ", type(i), i);
  for (std::size_t n = 0; n < outputs.size(); ++n)
    text += fmt::format("FERRULE_THREAD Vector<{}, Lanes>& out{}, ", type(outputs[n]), n);
  text += "FERRULE_CONSTANT uint64* scalars) {\n";

  const std::vector<bool> is_needed = lying_between(program, inputs, outputs);
  for (int i = 0; i < std::ssize(is_needed); ++i) {
    if (!is_needed[i]) continue;
    const Instruction& instruction = program.code[i];
    const std::string expression =
        instruction.opcode == Opcode::Scalar
            ? fmt::format("scalar<{}, Lanes>(scalars[{}])", type(i), instruction.slot)
        : instruction.opcode == Opcode::Store ? value(instruction.args[0])
                                              : map_expression(program, i, "Lanes", value);
    text += fmt::format("  const auto v{} = {};\n", i, expression);
  }
  for (std::size_t n = 0; n < outputs.size(); ++n)
    text += fmt::format("  out{} = v{};\n", n, outputs[n]);
  return text + "}\n";
}

std::string maps_function(const Program& program, std::string_view name) {
  std::vector<int> by_slot(program.operand_count);
  for (int i = 0; i < std::ssize(program.code); ++i) {
    if (is_operand(program.code[i].opcode)) by_slot[program.code[i].slot] = i;
  }
  const auto outputs = std::stable_partition(by_slot.begin(), by_slot.end(), [&](int i) {
    return program.code[i].opcode != Opcode::Store;
  });
  return maps_function(program, name, {by_slot.begin(), outputs}, {outputs, by_slot.end()});
}

}  // namespace ferrule::detail
