#include "plan/fit/costs.h"

#include <algorithm>
#include <cmath>

#include "graph/subgraph.h"

namespace ferrule::detail {
namespace {

/// Of an H100, and of a CPU of a few cores.
double multiply_adds_per_byte(DeviceId device, Dtype dtype) {
  return device == cpu ? 4 : size_of(dtype) == 2 ? 100 : 10;
}

double count_of(const Shape& shape) { return static_cast<double>(element_count(shape)); }

/// `inputs` are the shapes of the first two, or twice that of the only one.
double multiply_adds(const Op& op, const Shape& first, const Shape& second) {
  constexpr double for_each_comparison = 4;
  const double size = count_of(op.shape);
  const auto last = static_cast<double>(first.empty() ? 1 : first.back());
  if (op.kind == Kind::Matmul || op.composite<QuantizedMatmulParameters>() != nullptr)
    return size * last;
  if (op.kind == Kind::Sort || op.kind == Kind::ArgSort || op.composite<FftParameters>() != nullptr)
    return size * std::log2(size + 1) * for_each_comparison;
  if (op.kind != Kind::Composite) return 0;
  if (const auto* convolution = op.composite<ConvolutionParameters>()) {
    const ConvolutionShape& shape = convolution->shape;
    return static_cast<double>(shape.pixels() * shape.filters) * static_cast<double>(shape.depth());
  }
  if (op.composite<LinalgParameters>() != nullptr) return count_of(first) * last;
  const CompositeParameters& parameters = op.as<CompositeAttributes>().parameters;
  if (attention_in(parameters) == nullptr) return 0;
  return count_of(first) * static_cast<double>(second[2]) *
         (is_attention_gradient(parameters) ? 5 : 2);
}

double cost_of(const Subgraph& subgraph) {
  const std::vector<ArraySpec> specs = specs_of(subgraph.body());
  double turn = launch_cost(subgraph.device);
  for (const auto& [op, inputs, result, result_count] : subgraph.body().code) {
    if (is_view(op.kind) || inputs.empty()) continue;
    const ArraySpec& first = specs[inputs[0]];
    turn += op.subgraph() != nullptr
                ? cost_of(*op.subgraph())
                : count_of(op.shape) +
                      multiply_adds(op, first.shape, specs[inputs[inputs.size() > 1]].shape) /
                          multiply_adds_per_byte(subgraph.device, first.dtype);
  }
  return turn * static_cast<double>(std::max<std::int64_t>(subgraph.length, 1));
}

}  // namespace

double arithmetic_cost(const Tape& tape, EntryId id) {
  const Node& node = tape.node(id);
  const std::span<const EntryId> inputs = tape.inputs(id);
  if (inputs.empty() || is_view(tape[id].kind)) return 0;
  if (const Subgraph* subgraph = node.subgraph()) return cost_of(*subgraph);
  const Node& first = tape.node(inputs[0]);
  return multiply_adds(node, first.shape, tape.node(inputs[inputs.size() > 1]).shape) /
         multiply_adds_per_byte(node.device, first.dtype);
}

double launch_cost(DeviceId device) { return device == cpu ? 1e5 : 1e7; }

double transfer_cost(DeviceId device) { return device == cpu ? 12 : 60; }

}  // namespace ferrule::detail
