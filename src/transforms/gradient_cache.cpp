#include "transforms/gradient_cache.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/sizes.h"
#include "ferrule/ops/creation.h"
#include "graph/numbering.h"
#include "transforms/compiled_calls.h"
#include "transforms/sweeps.h"

namespace ferrule::detail {
namespace {

/// Of the graphs whose gradients a thread keeps, in all. Each takes under a kilobyte.
constexpr std::size_t most_instructions = 32'768;
/// A device goes through a value of this size in the time that the host takes over a few nodes.
constexpr std::size_t small_bytes_on_cpu = 64 * kibibyte;
constexpr std::size_t small_bytes_on_gpu = mebibyte;

using Key = AttributeWords;

/// A traced function's nodes, and all that their sweep rests on. It takes a fraction of the time
/// that recording their graph does.
class Outline {
 public:
  /// False if the gradient cannot be kept.
  bool draw(const Trace& trace, const Arrays& inputs, const Arrays& outputs) {
    key.clear();
    nodes.clear();
    Numbering ids(expected_values(inputs, outputs));
    append_spec(std::ssize(inputs), Dtype::Bool, default_device(), {});
    for (const Array& input : inputs) {
      if (!is_inexact(input.dtype()) || input.node()->where) return false;
      add_operand(*input.node(), ids);
    }
    for (const Array& output : outputs) {
      if (!walk(*output.node(), trace.number(), ids)) return false;
      key.push_back(-1 - ids.at(output.node()));
    }
    return true;
  }

  Key key;
  std::vector<Node*> nodes;

 private:
  void append_spec(std::int64_t kind, Dtype dtype, DeviceId device, const Shape& shape) {
    key.push_back(kind << 40 | std::int64_t{static_cast<int>(dtype)} << 32 |
                  std::ssize(shape) << 24 | (device == cpu ? 0 : 1 + device.index));
    key.append(shape.begin(), shape.end());
  }

  void add(Node& node, std::int64_t kind, Numbering& ids) {
    ids.add(&node, static_cast<ValueId>(nodes.size()));
    nodes.push_back(&node);
    append_spec(kind, node.dtype, node.device, node.shape);
  }

  void add_operand(Node& node, Numbering& ids) {
    add(node, 0, ids);
    key.append(node.layout.strides.begin(), node.layout.strides.end());
  }

  bool add_op(Node& node, Numbering& ids) {
    const Kind kind = node.is_replaced ? Kind::Replaced : node.kind;
    add(node, std::ssize(node.inputs) << 5 | static_cast<int>(kind), ids);
    for (const Array& input : node.inputs) key.push_back(ids.at(input.node()));
    return (node.is_replaced || append_attributes(node, key)) && nodes.size() <= most_instructions;
  }

  bool walk(Node& root, TraceNumber trace, Numbering& ids) {
    SmallVector<std::pair<Node*, std::size_t>, 32> stack;
    const auto enter = [&](Node& node) {
      if (ids.contains(&node)) return true;
      if (node.trace < trace) {
        add_operand(node, ids);
        return true;
      }
      stack.push_back({&node, 0});
      return !node.is_evaluated() && node.kind != Kind::CallResult && node.kind != Kind::Output &&
             node.kind != Kind::Placeholder;
    };
    bool is_plain = enter(root);
    while (is_plain && !stack.empty()) {
      auto& [node, next] = stack.back();
      if (next < node->inputs.size()) {
        is_plain = enter(*node->inputs[next++].node());
      } else {
        is_plain = add_op(*node, ids);
        stack.pop_back();
      }
    }
    return is_plain;
  }
};

Arrays swept_gradient(const Traced& traced) {
  const Array& output = traced.values[traced.graph.outputs.front()];
  return input_cotangents(traced, {ones_like(output, {}, output.device())});
}

bool is_worth_keeping(const Traced& traced) {
  const bool is_on_cpu = traced.values[traced.graph.outputs.front()].device() == cpu;
  double total_bytes = 0;
  for (const Array& value : traced.values) {
    if (value.node()->size == 0) return false;
    total_bytes += static_cast<double>(value.node()->size_bytes());
  }
  return total_bytes <= static_cast<double>(traced.values.size() *
                                            (is_on_cpu ? small_bytes_on_cpu : small_bytes_on_gpu));
}

/// What is known of the graphs with one hash.
struct Known {
  std::size_t hash = 0;
  Key key = {};  ///< Empty until it has come twice.
  std::size_t instructions = 0;
  std::shared_ptr<const CompiledCall> sweep = {};  ///< Null if it is not worth keeping.
  std::vector<ValueId> operands = {};              ///< Among the nodes of the outline.
};

void derive(const Traced& traced, const Outline& outline, Known& known) {
  const Trace trace;
  Traced blank{traced.graph, {}};
  Numbering places(outline.nodes.size());
  for (ValueId id = 0; id < std::ssize(outline.nodes); ++id) places.add(outline.nodes[id], id);
  Numbering ids(traced.values.size());
  for (const Array& value : traced.values) {
    const Node& node = *value.node();
    Node& placeholder =
        *blank.values.emplace_back(trace.placeholder({node.shape, node.dtype}, node.device)).node();
    placeholder.set_layout({node.layout.strides, 0});
    ids.add(&placeholder, places.at(&node));
  }
  const Arrays gradients = swept_gradient(blank);
  const Arrays read = record(trace, {}, gradients, Coverage::AllMade).graph.captured;
  // A rule may have brought data of its own.
  if (!std::ranges::all_of(read, [&](const Array& a) { return ids.contains(a.node()); })) return;
  for (const Array& a : read) known.operands.push_back(ids.at(a.node()));
  known.sweep = std::make_shared<const CompiledCall>(
      std::make_shared<const TracedGraph>(graph_as_made(trace, read, gradients)),
      CompiledCall::Inlining::Preferred);
}

class Cache {
 public:
  /// What is known of a function that has just run. Null unless it has come twice before.
  const Known* find(const Trace& trace, const Arrays& inputs, const Arrays& outputs) {
    static const Known never;
    if (!outline_.draw(trace, inputs, outputs)) return &never;
    const Key& key = outline_.key;
    hash_ = std::hash<std::string_view>{}(
        {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(key[0])});
    return slot().key == key ? &slot() : nullptr;
  }

  /// Right after `find` has given null. Null the first time.
  const Known* learn(const Traced& traced) {
    if (slot().hash != hash_) {
      slot() = {hash_};
      return nullptr;
    }
    Known derived{hash_, outline_.key, outline_.nodes.size()};
    if (is_worth_keeping(traced)) derive(traced, outline_, derived);
    std::size_t total = derived.instructions;
    for (Known& other : slots_) {
      if (total + other.instructions > most_instructions) other = {};
      total += other.instructions;
    }
    return &(slots_[derived.hash % slots_.size()] = std::move(derived));
  }

  /// Among the nodes of the last `find`.
  [[nodiscard]] Arrays operands_of(const Known& known) const {
    Arrays operands;
    operands.reserve(known.operands.size());
    for (const ValueId id : known.operands) operands.push_back(outline_.nodes[id]->share());
    return operands;
  }

 private:
  Known& slot() { return slots_[hash_ % slots_.size()]; }

  std::array<Known, 61> slots_;
  Outline outline_;
  std::size_t hash_ = 0;
};

}  // namespace

std::pair<Arrays, Arrays> outputs_and_gradient(const Function& function, const Arrays& primals) {
  thread_local const auto cache = std::make_unique<Cache>();
  const bool is_outermost = current_trace() == 0;
  std::optional<const Trace> trace(std::in_place);
  Arrays inputs;
  inputs.reserve(primals.size());
  for (const Array& primal : primals) inputs.push_back(trace->follow(primal));
  Arrays outputs = function(inputs);

  const Known* known = is_outermost ? cache->find(*trace, inputs, outputs) : nullptr;
  if (known == nullptr || !known->sweep) {
    const Traced traced = record_for_sweeps(*trace, inputs, outputs, Direction::Backward);
    if (is_outermost && known == nullptr) {
      known = cache->find(*trace, inputs, outputs);  // Recording may have fused attention.
      if (known == nullptr) known = cache->learn(traced);
    }
    if (known == nullptr || !known->sweep) return {std::move(outputs), swept_gradient(traced)};
  }
  const std::shared_ptr<const CompiledCall> sweep = known->sweep;
  const Arrays operands = cache->operands_of(*known);
  trace.reset();  // Or the call would be made op by op.
  return {std::move(outputs), (*sweep)(operands, false)};
}

}  // namespace ferrule::detail
