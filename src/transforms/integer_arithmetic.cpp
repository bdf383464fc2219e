#include "transforms/integer_arithmetic.h"

#include <algorithm>

#include "ferrule/ops/elementwise.h"
#include "ops/checks.h"

namespace ferrule::detail {
namespace {

using Instruction = TracedGraph::Instruction;

/// How many of its first operands are numbers that it computes with, and could be floats.
std::size_t arithmetic_operands(const Instruction& instruction) {
  const Op& op = instruction.op;
  if (op.dtype == Dtype::Bool) return 0;
  switch (op.kind) {
    case Kind::Map:
      return accepts(op.as<MapAttributes>().op, Dtype::Float32) ? instruction.inputs.size() : 0;
    case Kind::Gather: return 1;
    case Kind::Scatter: return 2;
    case Kind::Reduce:
    case Kind::Scan:
    case Kind::SliceUpdate:
    case Kind::Concatenate: return instruction.inputs.size();
    case Kind::Mark: return op.as<MarkAttributes>().mark == Mark::StopGradient ? 0 : 1;
    default: return is_view(op.kind) && op.kind != Kind::Alias ? 1 : 0;
  }
}

std::span<const ValueId> numbers_of(const Instruction& instruction) {
  return {instruction.inputs.data(), arithmetic_operands(instruction)};
}

/// The integers that come from integer inputs by arithmetic alone.
std::vector<bool> find_dependents(const Traced& traced) {
  std::vector<bool> depends(traced.values.size());
  for (std::size_t i = 0; i < traced.graph.inputs.size(); ++i)
    depends[i] = is_integer(traced.values[i].dtype());
  for (const Instruction& instruction : traced.graph.code) {
    const auto* product = instruction.op.composite<QuantizedMatmulParameters>();
    if (product != nullptr && product->format.has_scales() && depends[instruction.inputs[2]])
      refuse(
          "quantized_matmul",
          "scales that are stored as codes have no derivative. Freeze them, or use stop_gradient.");
    if (is_integer(instruction.op.dtype))
      depends[instruction.result] =
          std::ranges::any_of(numbers_of(instruction), [&](ValueId id) { return depends[id]; });
  }
  return depends;
}

/// Of those, the ones that arithmetic takes on to an output or to a float.
std::vector<bool> find_carriers(const Traced& traced) {
  const std::vector<bool> depends = find_dependents(traced);
  std::vector<bool> carries(depends.size());
  for (const ValueId id : traced.graph.outputs) carries[id] = depends[id];
  for (std::size_t left = traced.graph.code.size(); left > 0; --left) {
    const Instruction& instruction = traced.graph.code[left - 1];
    if (!is_inexact(instruction.op.dtype) && !carries[instruction.result]) continue;
    for (const ValueId id : numbers_of(instruction)) carries[id] = depends[id];
  }
  return carries;
}

}  // namespace

void treat_integers_as_floats(Traced& traced) {
  TracedGraph& graph = traced.graph;
  if (std::ranges::none_of(graph.inputs, is_integer, &ArraySpec::dtype)) return;
  const std::vector<bool> carries = find_carriers(traced);
  const auto as_float = [&](ValueId id) {
    return astype(traced.values[id], Dtype::Float32, traced.values[id].device());
  };
  const auto add_constant = [&](Array value) {
    traced.values.push_back(std::move(value));
    return graph.value_count++;
  };
  for (Instruction& instruction : graph.code) {
    const bool is_carrier = instruction.result_count == 1 && carries[instruction.result];
    const std::size_t numbers =
        is_carrier || is_inexact(instruction.op.dtype) ? arithmetic_operands(instruction) : 0;
    for (std::size_t i = 0; i < instruction.inputs.size(); ++i) {
      ValueId& id = instruction.inputs[i];
      if (carries[id] && i >= numbers) {
        id = add_constant(traced.values[id]);
      } else if (!carries[id] && i < numbers && is_carrier &&
                 is_integer(traced.values[id].dtype())) {
        id = add_constant(as_float(id));
      }
    }
    if (is_carrier) instruction.op.dtype = Dtype::Float32;
  }
  for (ValueId id = 0; id < std::ssize(carries); ++id) {
    if (carries[id]) traced.values[id] = as_float(id);
  }
}

}  // namespace ferrule::detail
