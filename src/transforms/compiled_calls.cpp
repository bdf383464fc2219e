#include "transforms/compiled_calls.h"

#include <algorithm>
#include <mutex>
#include <tuple>

#include "ferrule/transforms.h"
#include "graph/formula.h"
#include "ops/checks.h"
#include "ops/control/bodies.h"
#include "ops/remaking.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t fewest_in_formula = 3;
constexpr std::size_t fewest_in_subgraph = 64;
/// A result takes two nodes.
constexpr std::size_t fewest_for_each_result = 3;

/// The inputs are the graph's, and then what it has captured. The number says whether it resizes.
Array expand_graph(std::span<const Array> inputs, const FormulaAttributes& attributes,
                   DeviceId /*device*/) {
  const TracedGraph& graph = *attributes.graph;
  const auto captured = inputs.begin() + std::ssize(graph.inputs);
  return run(graph, {inputs.begin(), captured}, {captured, inputs.end()}, attributes.number != 0)
      .front();
}
constexpr Formula compiled_formula{"compiled_call", expand_graph};

bool computes_one_result(const TracedGraph& graph) {
  const TracedGraph::Instruction& last = graph.code.back();
  const auto has_several_results = [](const auto& each) { return each.op.has_several_results(); };
  return graph.outputs.size() == 1 && last.result == graph.outputs.front() &&
         !is_view(last.op.kind) && std::ranges::none_of(graph.code, has_several_results);
}

/// Of the one result of an element-wise graph.
Shape resized_shape(const TracedGraph& graph, std::span<const Array> inputs) {
  Shape shape;
  const auto include = [&](const Array& a) {
    if (a.shape() != shape) shape = common_shape("compile", shape, a.shape());
  };
  for (const TracedGraph::Instruction& instruction : graph.code) {
    for (const ValueId id : instruction.inputs) {
      if (id < std::ssize(graph.inputs)) include(inputs[id]);
    }
  }
  std::ranges::for_each(graph.captured, include);
  return shape;
}

/// As a result of a subgraph, it would be copied or stored.
bool is_free(const Op& op) {
  return is_view(op.kind) || has_no_inputs(op.kind) || op.kind == Kind::Capture;
}

}  // namespace

TracedGraph graph_as_made(const Trace& trace, const Arrays& inputs, const Arrays& outputs) {
  Arrays roots = record(trace, inputs, outputs, Coverage::AllMade).values;
  std::erase_if(roots, [](const Array& a) { return a.node() == nullptr; });
  const std::uint32_t origin = roots.empty() ? 0 : roots.back().node()->serial;
  std::ranges::sort(roots, {}, [&](const Array& a) {
    return static_cast<std::int32_t>(a.node()->serial - origin);
  });
  roots.insert(roots.end(), outputs.begin(), outputs.end());
  TracedGraph graph = closed_graph(trace, inputs, roots, Coverage::AllMade);
  graph.outputs.erase(graph.outputs.begin(), graph.outputs.end() - std::ssize(outputs));
  return graph;
}

CompiledCall::CompiledCall(std::shared_ptr<const TracedGraph> graph, Inlining inlining)
    : graph_(std::move(graph)),
      suits_formula_(graph_->code.size() >= fewest_in_formula && computes_one_result(*graph_)) {
  if (suits_formula_ && inlining == Inlining::Preferred) return;
  std::vector<bool> is_wanted(graph_->value_count);
  for (const ValueId id : graph_->outputs) is_wanted[id] = true;
  for (std::size_t i = graph_->code.size(); i-- > 0;) {
    const auto& [op, inputs, result, result_count] = graph_->code[i];
    for (ValueId id = result + result_count; id-- > result;) {
      if (!is_wanted[id]) continue;
      if (!is_free(op)) {
        results_.push_back(id);
        continue;
      }
      tail_.push_back(i);
      for (const ValueId input : inputs) is_wanted[input] = true;
    }
  }
  std::ranges::reverse(results_);
  std::ranges::reverse(tail_);
  if (!results_.empty() &&
      graph_->code.size() - tail_.size() >=
          std::max(fewest_in_subgraph, fewest_for_each_result * results_.size()))
    make_subgraph();
}

void CompiledCall::make_subgraph() {
  TracedGraph graph = *graph_;
  graph.outputs = results_;
  const Trace trace;
  Arrays inputs;
  for (const ArraySpec& spec : graph.inputs) inputs.push_back(trace.placeholder(spec));
  Arrays all = inputs;
  for (Array& captured : graph.captured) {
    if (captured.node()->kind == Kind::Constant || captured.node()->size == 0) continue;
    operands_.push_back(captured);
    captured = all.emplace_back(trace.placeholder({captured.node()->shape, captured.dtype()}));
  }
  const Arrays results = run(graph, inputs, graph.captured);
  if (std::ranges::any_of(results, [](const Array& a) { return a.node()->size == 0; })) return;
  Subgraph call{.form = Subgraph::Form::Call, .graphs = {}};
  call.graphs.push_back(graph_as_made(trace, all, results));
  subgraph_ = sealed(std::move(call));
  // A rule may capture arrays that a transform follows, and a custom op has no derivative.
  const auto is_opaque = [](const auto& each) { return each.op.has_several_results(); };
  suits_transforms_ = subgraph_->has_small_arrays && std::ranges::none_of(graph.code, is_opaque);
}

Arrays CompiledCall::operator()(const Arrays& inputs, bool resizes) const {
  const auto is_followed = [](const Array& a) { return is_traced(*a.node()); };
  const bool is_transformed = current_trace() != 0 || std::ranges::any_of(inputs, is_followed) ||
                              std::ranges::any_of(graph_->captured, is_followed);
  if (subgraph_ && !resizes && !is_compiling() && !is_checking() &&
      (!is_transformed || suits_transforms_))
    return call_subgraph(inputs);
  return suits_formula_ && !is_transformed ? call_formula(inputs, resizes)
                                           : run(*graph_, inputs, graph_->captured, resizes);
}

Arrays CompiledCall::call_formula(const Arrays& inputs, bool resizes) const {
  SmallVector<Array, 8> all(inputs.begin(), inputs.end());
  all.append(graph_->captured.begin(), graph_->captured.end());
  const Op& last = graph_->code.back().op;
  Arrays results;
  results.push_back(make_formula({&compiled_formula, resizes ? 1.0 : 0.0, graph_}, all, last.dtype,
                                 resizes ? resized_shape(*graph_, inputs) : last.shape,
                                 last.device));
  return results;
}

Arrays CompiledCall::call_subgraph(const Arrays& inputs) const {
  Arrays values = inputs;
  values.insert(values.end(), operands_.begin(), operands_.end());
  Arrays results = make_subgraph_op(subgraph_, values);
  values.resize(inputs.size(), Array(nullptr));
  values.resize(graph_->value_count, Array(nullptr));
  for (std::size_t i = 0; i < results.size(); ++i) values[results_[i]] = std::move(results[i]);
  for (const std::size_t i : tail_) {
    const TracedGraph::Instruction& instruction = graph_->code[i];
    const Op& op = instruction.op;
    values[instruction.result] = op.kind == Kind::Capture
                                     ? graph_->captured[op.as<CaptureAttributes>().index]
                                     : apply_one(op, operands_of(instruction, values));
  }
  return outputs_among(*graph_, values);
}

Arrays derived_call(const Subgraph& call, Derivation derivation, std::vector<bool> key,
                    const Arrays& inputs, const Function& derive) {
  using Traces = TraceCache<std::tuple<std::uint64_t, Derivation, std::vector<bool>>>;
  // Threads may outlive static destructors.
  static auto& mutex = *new std::mutex;
  static auto& traces = *new Traces(64);
  std::tuple name(call.identity, derivation, std::move(key));
  std::unique_lock lock(mutex);
  auto entry = traces.find(name, inputs);
  lock.unlock();
  if (!entry) {
    entry = std::make_shared<const Traces::Entry>(
        Traces::Entry{std::move(name), TracedFunction(derive, inputs), false});
    const std::lock_guard adding(mutex);
    traces.add(entry);
  }
  return entry->function(inputs);
}

}  // namespace ferrule::detail
