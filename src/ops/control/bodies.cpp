#include "ops/control/bodies.h"

#include <algorithm>
#include <unordered_set>

#include "ferrule/ops.h"
#include "ops/attention/traced_attention.h"
#include "ops/remaking.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

using Form = Subgraph::Form;

/// It is made again inside, so that it fuses.
bool is_literal(const Array& a) { return a.node()->kind == Kind::Constant || a.node()->size == 0; }

std::size_t place_of(const Array& a, const Arrays& arrays) {
  return std::ranges::find(arrays, a.node(), &Array::node) - arrays.begin();
}

/// Appends what a graph captures to its inputs.
void add_captured(const TracedGraph& graph, Arrays& inputs) {
  std::unordered_set<const Node*> known;
  for (const Array& input : inputs) known.insert(input.node());
  for (const Array& a : graph.captured) {
    if (!is_literal(a) && known.insert(a.node()).second) inputs.push_back(a);
  }
}

std::vector<bool> used_values(const TracedGraph& graph) {
  std::vector<bool> is_used(graph.value_count);
  for (const ValueId id : graph.outputs) is_used[id] = true;
  for (const TracedGraph::Instruction& instruction : graph.code) {
    for (const ValueId id : instruction.inputs) is_used[id] = true;
  }
  return is_used;
}

Arrays run_subgraph_if(const Array& is_wanted, const Subgraph& subgraph, Arrays inputs) {
  if (subgraph.form == Form::Call) return run_if(is_wanted, subgraph.body(), inputs);
  if (subgraph.form == Form::Cond) {
    const Arrays operands(inputs.begin() + 1, inputs.end());
    return make_cond(
        inputs[0], [&] { return run_if(is_wanted, subgraph.graphs[0], operands); },
        [&] { return run_if(is_wanted, subgraph.graphs[1], operands); });
  }
  if (subgraph.form == Form::While) {
    inputs[0] = logical_and(inputs[0], is_wanted);
    return make_subgraph_op(std::make_shared<const Subgraph>(subgraph), inputs);
  }
  LoopBuilder loop;
  for (std::size_t i = 0; i < subgraph.first_constant(); ++i)
    inputs[i] = i < subgraph.state_count ? loop.add_state(inputs[i]) : loop.add_sequence(inputs[i]);
  return loop.scan(run_if(is_wanted, subgraph.body(), inputs), subgraph.length, subgraph.reverse);
}

}  // namespace

Arrays values_of(const TracedGraph& graph, Arrays inputs, const Override& override) {
  Arrays values = std::move(inputs);
  values.reserve(graph.value_count);
  for (const TracedGraph::Instruction& instruction : graph.code) {
    const Operands operands = operands_of(instruction, values);
    std::optional<Arrays> results = override ? override(instruction, operands) : std::nullopt;
    if (!results && instruction.op.has_several_results())
      results = apply_several(instruction.op, operands);
    if (results) {
      std::ranges::move(*results, std::back_inserter(values));
    } else {
      values.push_back(apply_one(instruction.op, operands));
    }
  }
  return values;
}

Arrays outputs_among(const TracedGraph& graph, const Arrays& values) {
  Arrays outputs;
  for (const ValueId id : graph.outputs) outputs.push_back(values[id]);
  return outputs;
}

Arrays run_if(const Array& is_wanted, const TracedGraph& graph, const Arrays& inputs) {
  const auto guard = [&](const TracedGraph::Instruction& instruction,
                         Operands operands) -> std::optional<Arrays> {
    const Op& op = instruction.op;
    const DeviceScope scope(op.device);
    if (const Subgraph* inner = op.subgraph(); inner && (inner->may_raise || inner->is_long()))
      return run_subgraph_if(is_wanted, *inner, {operands.begin(), operands.end()});
    if ((op.kind != Kind::Gather && op.kind != Kind::Scatter) ||
        op.places().out_of_bounds != OutOfBounds::Raise)
      return std::nullopt;
    for (Array& index : std::span(operands).last(op.places().indexed_axes.size()))
      index = where(is_wanted, index, 0);
    return Arrays{apply_one(op, operands)};
  };
  return outputs_among(graph, values_of(graph, inputs, guard));
}

Arrays select_branch(const Subgraph& cond, std::span<const Array> inputs) {
  const DeviceScope scope(cond.device);
  const Arrays operands(inputs.begin() + 1, inputs.end());
  Arrays results = run_if(inputs[0], cond.graphs[0], operands);
  const Arrays others = run_if(logical_not(inputs[0]), cond.graphs[1], operands);
  for (std::size_t i = 0; i < results.size(); ++i)
    results[i] = where(inputs[0], results[i], others[i]);
  return results;
}

Array slice_of(const Array& sequence, std::int64_t index) {
  const Shape& shape = sequence.node()->shape;
  Window window{Shape(shape.size(), 0), Shape(shape.size(), 1), shape};
  window.starts[0] = index;
  window.shape[0] = 1;
  return make_reshape(make_slice(sequence, window), without_first_axis(shape), sequence.device());
}

Arrays unroll(const Subgraph& scan, std::span<const Array> inputs) {
  const DeviceScope scope(scan.device);
  Arrays operands(inputs.begin(), inputs.end());
  std::vector<Arrays> rows(scan.results.size());
  for (std::int64_t turn = 0; turn < scan.length; ++turn) {
    for (std::size_t i = scan.state_count; i < scan.first_constant(); ++i)
      operands[i] = slice_of(inputs[i], scan.reverse ? scan.length - 1 - turn : turn);
    const Arrays outputs = run(scan.body(), operands, {});
    std::copy_n(outputs.begin(), scan.state_count, operands.begin());
    for (std::size_t i = scan.state_count; i < outputs.size(); ++i) rows[i].push_back(outputs[i]);
  }
  operands.resize(scan.state_count, Array(nullptr));
  for (Arrays& parts : std::span(rows).subspan(scan.state_count)) {
    if (scan.reverse) std::ranges::reverse(parts);
    operands.push_back(stack(parts));
  }
  return operands;
}

TracedGraph without_literals(TracedGraph graph) {
  for (TracedGraph::Instruction& instruction : graph.code) {
    Op& op = instruction.op;
    if (op.kind != Kind::Capture) continue;
    const Array& literal = graph.captured[op.as<CaptureAttributes>().index];
    op.kind = Kind::Constant;
    op.set(ConstantAttributes{constant_value(literal).value_or(0).bits()});
  }
  graph.captured.clear();
  graph.is_element_wise = false;
  return graph;
}

TracedGraph closed_graph(const Trace& trace, const Arrays& inputs, const Arrays& outputs,
                         Coverage coverage) {
  return without_literals(record(trace, inputs, outputs, coverage).graph);
}

Array LoopBuilder::add_state(const Array& first) {
  state_.push_back({trace_.placeholder({first.shape(), first.dtype()}), first});
  return state_.back().inner;
}

Array LoopBuilder::add_sequence(const Array& sequence) {
  replace_by_sequence(trace_.placeholder({without_first_axis(sequence.shape()), sequence.dtype()}),
                      sequence);
  return sequences_.back().inner;
}

void LoopBuilder::replace_by_sequence(const Array& value, const Array& sequence) {
  sequences_.push_back({value, sequence});
}

Arrays LoopBuilder::scan(const Arrays& outputs, std::int64_t length, bool reverse) {
  return finish({.form = Form::Scan, .graphs = {}, .length = length, .reverse = reverse}, outputs);
}

Arrays LoopBuilder::while_loop(const Arrays& next) {
  return finish({.form = Form::While, .graphs = {}}, next);
}

Arrays LoopBuilder::finish(Subgraph loop, const Arrays& outputs) {
  // The results that are known without the loop, and where the others are among its own.
  Arrays results(outputs.size(), Array(nullptr));
  std::vector<std::size_t> places(outputs.size());
  std::vector<Link> links;
  std::vector<Link> constants;
  Arrays computed;
  for (std::size_t i = 0; i < state_.size(); ++i) {
    if (outputs[i].node() == state_[i].inner.node() && (i != 0 || loop.form != Form::While)) {
      results[i] = constants.emplace_back(state_[i]).outer;
    } else {
      places[i] = computed.size();
      computed.push_back(outputs[i]);
      links.push_back(state_[i]);
    }
  }
  loop.state_count = computed.size();
  Arrays rows;
  for (std::size_t i = state_.size(); i < outputs.size(); ++i) {
    const auto same = std::ranges::find(sequences_, outputs[i].node(),
                                        [](const Link& link) { return link.inner.node(); });
    if (same != sequences_.end()) {
      results[i] = same->outer;
      continue;
    }
    places[i] = loop.state_count + place_of(outputs[i], rows);
    if (places[i] == loop.state_count + rows.size()) rows.push_back(outputs[i]);
  }
  computed.insert(computed.end(), rows.begin(), rows.end());
  if (computed.empty()) return results;

  Arrays inner;
  for (const std::vector<Link>* list : {&links, &sequences_, &constants}) {
    for (const Link& link : *list) inner.push_back(link.inner);
  }
  const TracedGraph open = record_with_fused_attention(trace_, inner, computed).graph;
  const std::vector<bool> is_used = used_values(open);
  std::size_t next = loop.state_count;
  for (const std::vector<Link>* list : {&sequences_, &constants}) {
    std::ranges::copy_if(*list, std::back_inserter(links),
                         [&](const Link& /*link*/) { return is_used[next++]; });
    if (list == &sequences_) loop.sequence_count = links.size() - loop.state_count;
  }
  inner.clear();
  Arrays outer;
  for (const Link& link : links) {
    inner.push_back(link.inner);
    outer.push_back(link.outer);
  }
  add_captured(open, inner);
  outer.insert(outer.end(), inner.begin() + std::ssize(outer), inner.end());
  loop.graphs.push_back(closed_graph(trace_, inner, computed, Coverage::Dependents));
  const Arrays made = make_subgraph_op(sealed(std::move(loop)), outer);
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].node() == nullptr) results[i] = made[places[i]];
  }
  return results;
}

Arrays make_cond(const Array& predicate, const std::function<Arrays()>& if_true,
                 const std::function<Arrays()>& if_false,
                 const std::function<void(const Arrays&, const Arrays&)>& check) {
  Subgraph cond{.form = Form::Cond, .graphs = {}};
  Arrays inputs;
  {
    const Trace trace;
    const Arrays outputs[] = {if_true(), if_false()};
    if (check) check(outputs[0], outputs[1]);
    if (outputs[0].empty()) return {};
    for (const Arrays& each : outputs)
      add_captured(record(trace, {}, each, Coverage::AllMade).graph, inputs);
    for (const Arrays& each : outputs)
      cond.graphs.push_back(closed_graph(trace, inputs, each, Coverage::AllMade));
  }
  inputs.insert(inputs.begin(), predicate);
  return make_subgraph_op(sealed(std::move(cond)), inputs);
}

}  // namespace ferrule::detail
