#include "transforms/gradient_cache.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <unordered_map>

#include "base/sizes.h"
#include "ferrule/ops/creation.h"
#include "transforms/sweeps.h"

namespace ferrule::detail {
namespace {

/// Of the graphs whose gradients a thread keeps, in all. Each takes under a kilobyte.
constexpr std::size_t most_instructions = 32'768;
/// A device goes through a value of this size in the time that the host takes over a few nodes.
constexpr std::size_t small_bytes_on_cpu = 64 * kibibyte;
constexpr std::size_t small_bytes_on_gpu = mebibyte;

using Key = AttributeWords;

void append_spec(std::int64_t kind, Dtype dtype, DeviceId device, const Shape& shape, Key& key) {
  key.push_back(kind << 40 | std::int64_t{static_cast<int>(dtype)} << 32 | std::ssize(shape) << 24 |
                (device == cpu ? 0 : 1 + device.index));
  key.append(shape.begin(), shape.end());
}

void append_operand(const Node& node, Key& key) {
  append_spec(0, node.dtype, node.device, node.shape, key);
  key.append(node.layout.strides.begin(), node.layout.strides.end());
}

/// False if its gradient cannot be kept.
bool make_key(const Traced& traced, Key& key) {
  const TracedGraph& graph = traced.graph;
  key.clear();
  append_spec(std::ssize(graph.inputs), Dtype::Bool, default_device(), {}, key);
  for (const Array& input : std::span(traced.values).first(graph.inputs.size())) {
    const Node& node = *input.node();
    if (!is_inexact(node.dtype) || node.where) return false;
    append_operand(node, key);
  }
  for (const auto& [op, inputs, result, result_count] : graph.code) {
    if (op.has_several_results()) return false;
    const Node& node = *traced.values[result].node();
    if (op.kind == Kind::Capture) {
      append_operand(node, key);
      continue;
    }
    append_spec(std::ssize(inputs) << 5 | static_cast<int>(op.kind), op.dtype, op.device, op.shape,
                key);
    key.append(inputs.begin(), inputs.end());
    if (node.is_evaluated() || !append_attributes(op, key)) return false;
  }
  key.push_back(-1);
  key.append(graph.outputs.begin(), graph.outputs.end());
  return true;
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
  std::vector<ValueId> operands = {};
};

void derive(const Traced& traced, Known& known) {
  const Trace trace;
  Traced blank{traced.graph, {}};
  std::unordered_map<const Node*, ValueId> ids;
  for (const Array& value : traced.values) {
    const Node& node = *value.node();
    Node& placeholder =
        *blank.values.emplace_back(trace.placeholder({node.shape, node.dtype}, node.device)).node();
    placeholder.set_layout({node.layout.strides, 0});
    ids.emplace(&placeholder, ids.size());
  }
  const Arrays gradients = swept_gradient(blank);
  const Arrays read = record(trace, {}, gradients, Coverage::AllMade).graph.captured;
  // A rule may have brought data of its own.
  if (!std::ranges::all_of(read, [&](const Array& a) { return ids.contains(a.node()); })) return;
  for (const Array& a : read) known.operands.push_back(ids[a.node()]);
  known.sweep = std::make_shared<const CompiledCall>(
      std::make_shared<const TracedGraph>(graph_as_made(trace, read, gradients)),
      CompiledCall::Inlining::Preferred);
}

class Cache {
 public:
  /// Null unless the graph has come before.
  const Known* find(const Traced& traced) {
    if (traced.graph.code.size() > most_instructions || !make_key(traced, key_)) return nullptr;
    const std::size_t hash = std::hash<std::string_view>{}(
        {reinterpret_cast<const char*>(key_.data()), key_.size() * sizeof(key_[0])});
    Known& known = slots_[hash % slots_.size()];
    if (known.key == key_) return &known;
    if (known.hash != hash) {
      known = {hash};
      return nullptr;
    }
    Known derived{hash, key_, traced.graph.code.size()};
    if (is_worth_keeping(traced)) derive(traced, derived);
    std::size_t total = derived.instructions;
    for (Known& other : slots_) {
      if (total + other.instructions > most_instructions) other = {};
      total += other.instructions;
    }
    return &(known = std::move(derived));
  }

 private:
  std::array<Known, 61> slots_;
  Key key_;
};

}  // namespace

Arrays swept_gradient(const Traced& traced) {
  const Array& output = traced.values[traced.graph.outputs.front()];
  return input_cotangents(traced, {ones_like(output, {}, output.device())});
}

std::optional<GradientCall> cached_gradient(const Traced& traced) {
  thread_local const auto cache = std::make_unique<Cache>();
  const Known* const known = cache->find(traced);
  if (known == nullptr || !known->sweep) return std::nullopt;
  GradientCall call{known->sweep, {}};
  call.operands.reserve(known->operands.size());
  for (const ValueId id : known->operands) call.operands.push_back(traced.values[id]);
  return call;
}

}  // namespace ferrule::detail
