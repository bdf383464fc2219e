#include "graph/traced_graph.h"

#include <algorithm>

#include "graph/numbering.h"

namespace ferrule::detail {
namespace {

class Recorder {
 public:
  Recorder(TraceNumber trace, Coverage coverage, std::size_t expected)
      : trace_(trace), coverage_(coverage), ids_(expected) {
    values_.reserve(expected);
    graph_.captured.reserve(expected / 4);
    if (coverage == Coverage::Dependents) graph_.code.reserve(expected);  // The others are kept.
  }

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

  /// Null unless it is the result of a call whose trace goes on.
  static const CallResultAttributes* call_of(const Node& node) {
    if (node.kind != Kind::CallResult) return nullptr;
    const auto& result = node.as<CallResultAttributes>();
    return result.call.node() != nullptr ? &result : nullptr;
  }

  static std::span<const Array> inputs_of(const Node& node) {
    if (const CallResultAttributes* result = call_of(node)) return {&result->call, 1};
    return node.inputs;
  }

  ValueId visit(const Array& root) {
    SmallVector<std::pair<const Array*, std::size_t>, 32> stack;
    const auto enter = [&](const Array& a) {
      if (ids_.contains(a.node())) return;
      if (is_inside(*a.node())) return stack.push_back({&a, 0});
      const CaptureAttributes capture{graph_.captured.size()};
      graph_.captured.push_back(a);
      Op& op = graph_.code.emplace_back().op;
      op.kind = Kind::Capture;
      op.dtype = a.node()->dtype;
      op.device = a.node()->device;
      op.shape = a.shape();
      op.set(capture);
      add_results(a);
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

  /// Of the last instruction. Each is filled in where it lies, as an op takes long to move.
  void add_results(const Array& a) {
    TracedGraph::Instruction& instruction = graph_.code.back();
    instruction.result = static_cast<ValueId>(values_.size());
    ids_.add(a.node(), instruction.result);
    if (instruction.op.has_several_results()) {
      values_.resize(values_.size() + instruction.result_count, Array(nullptr));
    } else {
      values_.push_back(a);
    }
  }

  void finish(const Array& a) {
    const Node& node = *a.node();
    const CallResultAttributes* result = call_of(node);
    if (result != nullptr || node.kind == Kind::Output) {
      const auto id = static_cast<ValueId>(
          ids_.at(inputs_of(node).front().node()) +
          (result != nullptr ? result->index : node.as<OutputAttributes>().index));
      ids_.add(&node, id);
      values_[id] = a;
      return;
    }
    TracedGraph::Instruction& instruction = graph_.code.emplace_back();
    if (node.is_replaced || node.kind == Kind::CallResult) {
      instruction.op = op_of(node);
    } else {
      instruction.op = node;
    }
    for (const Array& input : node.inputs) instruction.inputs.push_back(ids_.at(input.node()));
    if (node.kind == Kind::Custom)
      instruction.result_count = node.as<CustomAttributes>().results.size();
    if (node.kind == Kind::Call)
      instruction.result_count = node.inputs.size() - node.as<CallAttributes>().argument_count;
    add_results(a);
  }

  TraceNumber trace_;
  Coverage coverage_;
  TracedGraph graph_;
  Arrays values_;
  Numbering ids_;
};

/// Whether a Map or a Constant has the shape that its inputs broadcast to.
bool follows_inputs(const TracedGraph::Instruction& instruction, const Arrays& values) {
  Shape shape;
  for (const ValueId id : instruction.inputs) {
    const Shape& own = values[id].shape();
    while (shape.size() < own.size()) shape.insert(shape.begin(), 1);
    std::int64_t* size = shape.end() - own.size();
    std::transform(own.begin(), own.end(), size, size, std::ranges::max);
  }
  return shape == instruction.op.shape;
}

bool is_element_wise(const Traced& traced) {
  const auto is_empty = [](const ArraySpec& input) { return element_count(input.shape) == 0; };
  return std::ranges::none_of(traced.graph.inputs, is_empty) &&
         std::ranges::all_of(traced.graph.code, [&](const TracedGraph::Instruction& instruction) {
           const Kind kind = instruction.op.kind;
           if (kind == Kind::Map || kind == Kind::Constant)
             return follows_inputs(instruction, traced.values);
           return kind == Kind::Capture || kind == Kind::Call || kind == Kind::Mark;
         });
}

}  // namespace

Traced record(const Trace& trace, const Arrays& inputs, const Arrays& outputs, Coverage coverage) {
  Traced traced =
      Recorder(trace.number(), coverage, expected_values(inputs, outputs)).run(inputs, outputs);
  traced.graph.is_element_wise = coverage == Coverage::AllMade && is_element_wise(traced);
  return traced;
}

Operands operands_of(const TracedGraph::Instruction& instruction, const Arrays& values) {
  Operands operands;
  for (const ValueId id : instruction.inputs) operands.push_back(values[id]);
  return operands;
}

}  // namespace ferrule::detail
