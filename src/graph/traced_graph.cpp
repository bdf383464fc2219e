#include "graph/traced_graph.h"

#include <algorithm>
#include <bit>

#include "ferrule/ops.h"
#include "ops/checks.h"

namespace ferrule::detail {
namespace {

/// The number of each node's value. `std::unordered_map` would allocate for each.
class Numbering {
 public:
  [[nodiscard]] bool contains(const Node* node) const {
    return slots_[place(node)].node != nullptr;
  }
  [[nodiscard]] ValueId at(const Node* node) const { return slots_[place(node)].id; }

  /// A node keeps the first number that it gets.
  void add(const Node* node, ValueId id) {
    if (2 * ++count_ > slots_.size()) {
      for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(4 * slots_.size()))) {
        if (slot.node != nullptr) slots_[place(slot.node)] = slot;
      }
    }
    if (Slot& slot = slots_[place(node)]; slot.node == nullptr) slot = {node, id};
  }

 private:
  struct Slot {
    const Node* node = nullptr;
    ValueId id = 0;
  };

  /// Its own, or else an empty one. The number of slots is a power of two.
  [[nodiscard]] std::size_t place(const Node* node) const {
    std::size_t at = reinterpret_cast<std::uintptr_t>(node) * 0x9e3779b97f4a7c15 >>
                     std::countl_zero(slots_.size() - 1);
    while (slots_[at].node != nullptr && slots_[at].node != node)
      at = (at + 1) & (slots_.size() - 1);
    return at;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(64);
  std::size_t count_ = 0;
};

class Recorder {
 public:
  Recorder(TraceNumber trace, Coverage coverage) : trace_(trace), coverage_(coverage) {}

  Traced run(const Arrays& inputs, const Arrays& outputs) && {
    for (const Array& input : inputs) {
      ids_.add(input.node(), static_cast<ValueId>(values_.size()));
      values_.push_back(input);
      graph_.inputs.push_back({input.shape(), input.dtype()});
    }
    for (const Array& output : outputs) graph_.outputs.push_back(visit(output));
    graph_.value_count = static_cast<ValueId>(values_.size());
    return {std::move(graph_), std::move(values_)};
  }

 private:
  [[nodiscard]] bool is_inside(const Node& node) const {
    if (node.kind == Kind::Placeholder || node.kind == Kind::Input) return false;
    if (node.is_evaluated()) return node.keeps_inputs && node.trace >= trace_;
    return node.trace >= trace_ || (coverage_ == Coverage::AllMade && node.made_in >= trace_);
  }

  static const CallResultPayload* call_of(const Node& node) {
    return node.kind == Kind::Reshape ? static_cast<const CallResultPayload*>(node.payload.get())
                                      : nullptr;
  }

  static std::span<const Array> inputs_of(const Node& node) {
    if (const CallResultPayload* result = call_of(node)) return {&result->call, 1};
    return node.inputs;
  }

  ValueId visit(const Array& root) {
    std::vector<std::pair<const Array*, std::size_t>> stack;
    const auto enter = [&](const Array& a) {
      if (ids_.contains(a.node())) return;
      if (is_inside(*a.node())) return static_cast<void>(stack.emplace_back(&a, 0));
      const auto number = static_cast<std::int64_t>(graph_.captured.size());
      graph_.captured.push_back(a);
      add(a, {{Kind::Input, 0, a.dtype(), a.device(), a.shape(), {number}}, {}});
    };
    for (enter(root); !stack.empty();) {
      auto& [array, next] = stack.back();
      const std::span<const Array> inputs = inputs_of(*array->node());
      if (next < inputs.size()) {
        enter(inputs[next++]);
      } else {
        finish(*array);
        stack.pop_back();
      }
    }
    return ids_.at(root.node());
  }

  void add(const Array& a, TracedGraph::Instruction instruction) {
    instruction.result = static_cast<ValueId>(values_.size());
    ids_.add(a.node(), instruction.result);
    values_.resize(values_.size() + instruction.result_count,
                   instruction.op.has_several_results() ? Array(nullptr) : a);
    graph_.code.push_back(std::move(instruction));
  }

  void finish(const Array& a) {
    const Node& node = *a.node();
    const CallResultPayload* result = call_of(node);
    if (result != nullptr || node.kind == Kind::Output) {
      const auto id =
          static_cast<ValueId>(ids_.at(inputs_of(node).front().node()) +
                               (result != nullptr ? result->index : node.attributes[0]));
      ids_.add(&node, id);
      values_[id] = a;
      return;
    }
    TracedGraph::Instruction instruction{op_of(node), {}};
    for (const Array& input : node.inputs) instruction.inputs.push_back(ids_.at(input.node()));
    if (node.kind == Kind::Custom)
      instruction.result_count = node.payload_as<CustomPayload>().results.size();
    if (node.kind == Kind::Call)
      instruction.result_count = node.inputs.size() - node.payload_as<CallPayload>().argument_count;
    add(a, std::move(instruction));
  }

  TraceNumber trace_;
  Coverage coverage_;
  TracedGraph graph_;
  Arrays values_;
  Numbering ids_;
};

bool is_element_wise(const Traced& traced) {
  const TracedGraph& graph = traced.graph;
  const auto is_empty = [](const ArraySpec& input) { return element_count(input.shape) == 0; };
  return std::none_of(graph.inputs.begin(), graph.inputs.end(), is_empty) &&
         std::all_of(graph.code.begin(), graph.code.end(),
                     [&](const TracedGraph::Instruction& instruction) {
                       const Op& op = instruction.op;
                       if (op.kind == Kind::Input || op.kind == Kind::Call ||
                           (op.kind == Kind::Reshape && op.code != 0))
                         return true;
                       if (op.kind != Kind::Map && op.kind != Kind::Constant) return false;
                       Shape shape;
                       for (const ValueId id : instruction.inputs)
                         shape = common_shape("compile", shape, traced.values[id].shape());
                       return shape == op.shape;
                     });
}

/// An op of an element-wise recipe, at the sizes of its inputs.
Array apply_resized(Op op, std::span<const Array> inputs) {
  op.shape = {};
  for (const Array& input : inputs) op.shape = common_shape("compile", op.shape, input.shape());
  return apply_one(op, inputs);
}

}  // namespace

Traced record(const Trace& trace, const Arrays& inputs, const Arrays& outputs, Coverage coverage) {
  Traced traced = Recorder(trace.number(), coverage).run(inputs, outputs);
  traced.graph.is_element_wise = coverage == Coverage::AllMade && is_element_wise(traced);
  return traced;
}

Arrays apply_several(const Op& op, std::span<const Array> inputs) {
  if (op.kind == Kind::Call) {
    const auto& call = op.payload_as<CallPayload>();
    const auto results = inputs.begin() + static_cast<std::ptrdiff_t>(call.argument_count);
    return with_rules(Arrays(inputs.begin(), results), Arrays(results, inputs.end()), call.rules);
  }
  const auto& custom = op.payload_as<CustomPayload>();
  std::vector<ArraySpec> outputs;
  outputs.reserve(custom.results.size());
  for (const Array& result : custom.results) outputs.push_back({result.shape(), result.dtype()});
  return custom.may_fail ? make_fallible_op(custom.name, inputs, outputs, custom.record, op.device)
                         : custom_op(custom.name, inputs, outputs, custom.record, op.device);
}

Operands operands_of(const TracedGraph::Instruction& instruction, const Arrays& values) {
  Operands operands;
  for (const ValueId id : instruction.inputs) operands.push_back(values[id]);
  return operands;
}

Arrays run(const TracedGraph& graph, const Arrays& inputs, const Arrays& captured, bool resizes) {
  Arrays values;
  values.reserve(graph.value_count);
  values.assign(inputs.begin(), inputs.end());
  for (const TracedGraph::Instruction& instruction : graph.code) {
    const Op& op = instruction.op;
    const Operands operands = operands_of(instruction, values);
    if (op.kind == Kind::Input) {
      values.push_back(captured[op.attributes[0]]);
    } else if (op.has_several_results()) {
      for (Array& result : apply_several(op, operands)) values.push_back(std::move(result));
    } else {
      values.push_back(resizes ? apply_resized(op, operands) : apply_one(op, operands));
    }
  }
  Arrays outputs;
  outputs.reserve(graph.outputs.size());
  for (const ValueId id : graph.outputs) outputs.push_back(values[id]);
  return outputs;
}

Arrays matched(std::string_view op, std::string_view what, const Arrays& given,
               std::string_view twins_name, std::span<const Array> twins) {
  if (given.size() != twins.size())
    refuse(op, "there are {} {}s for {} {}s.", given.size(), what, twins.size(), twins_name);
  Arrays results;
  results.reserve(given.size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].shape() != twins[i].shape())
      refuse(op, "{} {} has shape {}, but its {} has shape {}.", what, i, given[i].shape(),
             twins_name, twins[i].shape());
    results.push_back(astype(given[i], twins[i].dtype()));
  }
  return results;
}

}  // namespace ferrule::detail
