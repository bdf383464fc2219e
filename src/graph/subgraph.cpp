#include "graph/subgraph.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "base/recent_cache.h"
#include "base/sizes.h"
#include "runtime/device_traits.h"

namespace ferrule::detail {
namespace {

using Signature = std::vector<std::int64_t>;

std::uint64_t new_identity() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

bool append_composite(const CompositeAttributes& composite, AttributeWords& words) {
  words.push_back(static_cast<std::int64_t>(composite.parameters.index()));
  return std::visit(
      [&]<typename Parameters>(const Parameters& parameters) {
        if constexpr (std::is_trivially_copyable_v<Parameters>) {
          // Padding may tell equal ones apart, which only costs time.
          const std::size_t first = words.size();
          words.resize(first + ceil_div(sizeof(Parameters), sizeof(std::int64_t)));
          std::memcpy(&words[first], &parameters, sizeof(Parameters));
        }
        return std::is_trivially_copyable_v<Parameters>;
      },
      composite.parameters);
}

void append_spec(const Shape& shape, Dtype dtype, Signature& signature) {
  signature.push_back(std::ssize(shape) << 8 | static_cast<int>(dtype));
  signature.insert(signature.end(), shape.begin(), shape.end());
}

bool append_graph(const TracedGraph& graph, Signature& signature) {
  signature.insert(signature.end(),
                   {std::ssize(graph.inputs), std::ssize(graph.code), std::ssize(graph.outputs)});
  for (const ArraySpec& input : graph.inputs) append_spec(input.shape, input.dtype, signature);
  for (const auto& [op, inputs, result, result_count] : graph.code) {
    AttributeWords words;
    if (const Subgraph* inner = op.subgraph()) {
      words.push_back(static_cast<std::int64_t>(inner->identity));
    } else if (op.kind != Kind::Call && !append_attributes(op, words)) {
      return false;
    }
    signature.insert(signature.end(),
                     {static_cast<int>(op.kind) | std::ssize(words) << 8 | std::ssize(inputs) << 32,
                      result_count});
    append_spec(op.shape, op.dtype, signature);
    signature.insert(signature.end(), words.begin(), words.end());
    signature.insert(signature.end(), inputs.begin(), inputs.end());
  }
  signature.insert(signature.end(), graph.outputs.begin(), graph.outputs.end());
  return true;
}

std::uint64_t identity_of(const Subgraph& subgraph) {
  Signature signature{static_cast<int>(subgraph.form),
                      static_cast<std::int64_t>(subgraph.state_count),
                      static_cast<std::int64_t>(subgraph.sequence_count),
                      subgraph.length,
                      subgraph.reverse,
                      subgraph.device == cpu ? -1 : subgraph.device.index};
  for (const TracedGraph& graph : subgraph.graphs) {
    if (subgraph.needs_host || !append_graph(graph, signature)) return new_identity();
  }
  // Threads may outlive static destructors.
  static const auto& known = *new RecentCache<Signature, std::uint64_t>(128);
  return known.get(signature, new_identity);
}

bool may_raise(const Op& op) {
  if (const Subgraph* inner = op.subgraph()) return inner->may_raise;
  if (op.kind != Kind::Gather && op.kind != Kind::Scatter)
    return op.composite<LinalgParameters>() != nullptr;
  return op.places().out_of_bounds == OutOfBounds::Raise;
}

void survey(Subgraph& subgraph) {
  std::optional<DeviceId> device;
  for (const TracedGraph& graph : subgraph.graphs) {
    double count = 1;
    for (const TracedGraph::Instruction& instruction : graph.code) {
      const Op& op = instruction.op;
      if (is_view(op.kind) || op.kind == Kind::Call || op.kind == Kind::Constant) continue;
      const Subgraph* inner = op.subgraph();
      subgraph.needs_host |= op.device != device.value_or(op.device) ||
                             (op.kind == Kind::Custom && (inner == nullptr || inner->needs_host));
      subgraph.may_raise |= may_raise(op);
      count += inner != nullptr ? inner->instruction_count : 1;
      if (!device) device = op.device;
    }
    subgraph.instruction_count = std::max(subgraph.instruction_count, count);
  }
  subgraph.device = device.value_or(default_device());
  if (subgraph.form == Subgraph::Form::Scan)
    subgraph.instruction_count *= static_cast<double>(subgraph.length);
  if (subgraph.form == Subgraph::Form::While) subgraph.instruction_count = INFINITY;
}

}  // namespace

std::string_view Subgraph::name() const {
  constexpr std::array<std::string_view, 4> names{"compiled_call", "scan", "while_loop", "cond"};
  return names[static_cast<std::size_t>(form)];
}

std::shared_ptr<const Subgraph> sealed(Subgraph subgraph) {
  subgraph.needs_host = subgraph.may_raise = false;
  subgraph.instruction_count = 0;
  survey(subgraph);
  const std::vector<ArraySpec> specs = specs_of(subgraph.body());
  subgraph.results.clear();
  for (const ValueId id : subgraph.body().outputs) {
    ArraySpec& result = subgraph.results.emplace_back(specs[id]);
    if (subgraph.form == Subgraph::Form::Scan && subgraph.results.size() > subgraph.state_count)
      result.shape = with_first_axis(subgraph.length, result.shape);
  }
  // Even copying them takes a device that has them.
  const auto is_double = [](const ArraySpec& spec) { return spec.dtype == Dtype::Float64; };
  subgraph.needs_host |=
      std::ranges::any_of(specs, is_double) && !traits_of(subgraph.device).has_float64;
  double total_bytes = 0;
  for (const auto& [shape, dtype] : specs)
    total_bytes += static_cast<double>(element_count(shape) * size_of(dtype));
  subgraph.has_small_arrays = total_bytes <= static_cast<double>(specs.size() * 16 * kibibyte);
  subgraph.identity = identity_of(subgraph);
  return std::make_shared<const Subgraph>(std::move(subgraph));
}

Arrays make_subgraph_op(std::shared_ptr<const Subgraph> subgraph, std::span<const Array> inputs) {
  const Subgraph& held = *subgraph;
  Arrays operands(inputs.begin(), inputs.end());
  for (std::size_t i = 0; i < held.state_count; ++i)
    operands[i] = make_contiguous(operands[i], held.device);
  return make_custom({std::string(held.name()), {}, {}, held.is_long(), std::move(subgraph)},
                     operands, held.results, held.device);
}

std::vector<ArraySpec> specs_of(const TracedGraph& graph) {
  std::vector<ArraySpec> specs = graph.inputs;
  specs.reserve(graph.value_count);
  for (const auto& [op, inputs, result, result_count] : graph.code) {
    if (op.kind == Kind::Custom) {
      for (const Array& each : op.as<CustomAttributes>().results)
        specs.push_back({each.node()->shape, each.dtype()});
    } else if (op.kind == Kind::Call) {
      for (const ValueId id : std::span(inputs).last(result_count)) specs.push_back(specs[id]);
    } else {
      specs.push_back({op.shape, op.dtype});
    }
  }
  return specs;
}

bool append_attributes(const Op& op, AttributeWords& words) {
  const auto put = [&](auto... fields) {
    (words.push_back(static_cast<std::int64_t>(fields)), ...);
    return true;
  };
  const auto put_all = [&](const auto& list) {
    words.append(list.begin(), list.end());
    return put(list.size());
  };
  switch (op.kind) {
    case Kind::Constant: return put(op.as<ConstantAttributes>().bits);
    case Kind::Map: return put(op.as<MapAttributes>().op);
    case Kind::Reduce: return put(op.as<ReduceAttributes>().op, op.as<ReduceAttributes>().axes);
    case Kind::ArgReduce:
      return put(op.as<ArgReduceAttributes>().op, op.as<ArgReduceAttributes>().axis);
    case Kind::Scan: {
      const auto& scan = op.as<ScanAttributes>();
      return put(scan.op, scan.axis, scan.reverse, scan.inclusive);
    }
    case Kind::Concatenate: return put(op.as<ConcatenateAttributes>().axis);
    case Kind::Scatter: put(op.as<ScatterAttributes>().op); [[fallthrough]];
    case Kind::Gather:
      return put(op.places().out_of_bounds) && put_all(op.places().indexed_axes) &&
             put_all(op.places().walked_axes);
    case Kind::Transpose: return put_all(op.as<TransposeAttributes>().order);
    case Kind::Slice:
    case Kind::SliceUpdate:
      for (const auto& [start, step] : op.as<SliceAttributes>().axes) put(start, step);
      return true;
    case Kind::Alias:
      return put(op.as<AliasAttributes>().offset_bytes) &&
             put_all(op.as<AliasAttributes>().strides);
    case Kind::Composite: return append_composite(op.as<CompositeAttributes>(), words);
    case Kind::Output: return put(op.as<OutputAttributes>().index);
    default: return !op.has_several_results() && op.kind != Kind::Capture;
  }
}

}  // namespace ferrule::detail
