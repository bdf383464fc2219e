#include "plan/tape.h"

#include <algorithm>
#include <mutex>

#include "base/prefetch.h"
#include "ferrule/error.h"
#include "graph/subgraph.h"
#include "plan/claims.h"
#include "plan/op_word.h"

namespace ferrule::detail {
namespace {

thread_local std::size_t last_size = 32;

/// For a pass over all nodes, which is at that entry.
void prefetch_after(const Tape& tape, EntryId id) {
  constexpr EntryId distance = 12;
  if (id + distance < tape.size()) prefetch_object(&tape.node(id + distance), 4 * node_line_bytes);
}

/// For an unevaluated node, before its inputs are visited.
void prepare(const Array& array) {
  Node& node = *array.node();
  if (node.kind == Kind::Placeholder) {
    throw InvalidArgument(
        // Libraries look for the first sentence.
        "eval: Not allowed inside a graph transformation. An array that depends on the inputs of a "
        "function has no value while compile, vmap, scan or while_loop traces that function, nor "
        "afterwards. Return it, or list it in compile's "
        "outputs.");
  }
  if (is_traced(node)) keep_inputs(array);
  if (node.kind != Kind::Output || node.is_replaced) return;
  const Node& producer = *node.inputs.front().node();
  const Array& result = producer.as<CustomAttributes>().results[node.as<OutputAttributes>().index];
  if (producer.is_evaluated()) {
    node.set_evaluated(result.node()->storage);
  } else if (!claims().is_running(producer.claim) && producer.is_replaced) {
    node.stand_for(result);  // Another eval has inlined the call.
  }
}

}  // namespace

bool have_same_squeezed_shape(const Node& a, const Node& b) {
  if (a.size != b.size) return false;
  const std::int64_t* other = b.shape.begin();
  for (const std::int64_t size : a.shape) {
    if (size == 1) continue;
    while (*other == 1) ++other;
    if (*other++ != size) return false;
  }
  return true;
}

Tape::Tape(std::span<const Array> targets, Fusion fusion) : targets_(targets), fusion_(fusion) {
  if (is_inside_eval()) {
    throw InvalidArgument("eval: arrays cannot be evaluated while an op records its dispatches.");
  }
  // Growing would copy them, and the last eval's size is a good guess.
  entries_.reserve(last_size);
  inputs_.reserve(2 * last_size);
  std::unique_lock lock(claims().mutex);
  while (!record({})) {
    entries_.clear();
    inputs_.clear();
    claims().ended.wait(lock);
  }
  find_held();
  claims().begin(claim_);
  last_size = std::clamp<std::size_t>(entries_.size(), 32, 32'768);
}

Tape::Tape(const Tape& model, std::span<const Array> clones)
    : fusion_(model.fusion_),
      spills_(model.spills_),
      entries_(model.entries_),
      inputs_(model.inputs_) {
  for (EntryId id = 0; id < size(); ++id) {
    entries_[id].array = clones[id];
    node(id).entry = id;
  }
}

Tape::~Tape() {
  if (claim_ == 0) return;
  claims().end(claim_);
  // Readers first, so that each node is freed as it is met, while it is in the cache.
  while (!entries_.empty()) entries_.pop_back();
}

void Tape::rerecord(std::vector<Array> order, std::vector<Array> anchors) {
  {
    // Nodes are freed only once the lock is gone.
    std::vector<Entry> earlier[2];
    std::vector<Array> needed;
    const std::lock_guard lock(claims().mutex);
    std::erase(claims().running, claim_);
    const auto restart = [&](std::vector<Entry>& old, std::span<const Array> first) {
      old.swap(entries_);
      entries_.reserve(old.size());
      inputs_.clear();
      record(first);  // All that it can meet is its own or new.
    };
    restart(earlier[0], anchors);
    if (!order.empty()) {
      std::copy_if(order.begin(), order.end(), std::back_inserter(needed),
                   [&](const Array& array) { return array.node()->claim == claim_; });
      needed.insert(needed.end(), anchors.begin(), anchors.end());
      restart(earlier[1], needed);
    }
    for (const Array& anchor : anchors) entries_[anchor.node()->entry].is_anchor = true;
    claims().running.push_back(claim_);
  }
  keeps_order_ |= !order.empty();
  origin_ = "fitting";
  order.clear();
  anchors.clear();
  find_held();
}

void Tape::rerecord() {
  std::vector<Array> order;
  std::vector<Array> anchors;
  for (const Entry& entry : entries_) {
    if (keeps_order_) order.push_back(entry.array);
    if (entry.is_anchor) anchors.push_back(entry.array);
  }
  rerecord(std::move(order), std::move(anchors));
  origin_ = "rewriting";
}

bool Tape::record(std::span<const Array> first) {
  struct Visit {
    const Array* array;
    std::uint32_t next_input;
  };
  SmallVector<Visit, 64> stack;
  Claims& all = claims();
  claim_ = ++all.last;

  const auto enter = [&](const Array& array) {
    Node& node = *array.node();
    if (node.claim == claim_) return true;
    if (!node.is_evaluated()) {
      if (all.is_running(node.claim)) return false;
      for (const Array& input : node.inputs) prefetch_object(input.node(), 4 * node_line_bytes);
      prepare(array);
    }
    node.claim = claim_;
    if (node.is_evaluated()) {
      add_entry(array, Kind::Input);
    } else {
      stack.push_back({&array, 0});
    }
    return true;
  };

  const auto walk = [&](const Array& root) {
    if (!enter(root)) return false;
    while (!stack.empty()) {
      Visit& visit = stack.back();
      Node& node = *visit.array->node();
      if (visit.next_input == node.inputs.size()) {
        append(*visit.array);
        stack.pop_back();
      } else if (!enter(node.inputs[visit.next_input++])) {
        return false;
      }
    }
    return true;
  };

  if (!std::all_of(first.begin(), first.end(), walk)) return false;
  for (const Array& target : targets_) {
    if (target.is_evaluated()) continue;
    if (!walk(target)) return false;
    entries_[target.node()->entry].is_target = true;
  }
  return true;
}

EntryId Tape::add_entry(const Array& array, Kind kind) {
  array.node()->entry = size();
  entries_.emplace_back(array, kind, static_cast<std::uint32_t>(inputs_.size()));
  return array.node()->entry;
}

void Tape::add_edge(EntryId input) {
  inputs_.push_back(input);
  ++entries_.back().input_count;
}

void Tape::append(const Array& array) {
  const Node& node = *array.node();
  const EntryId id = add_entry(array, node.is_replaced ? Kind::Replaced : node.kind);
  for (const Array& input : node.inputs) {
    const EntryId from = input.node()->entry;
    ++entries_[from].edges;
    add_edge(entries_[id].kind == Kind::Output
                 ? from + 1 + static_cast<EntryId>(node.as<OutputAttributes>().index)
                 : from);
  }
  if (node.kind != Kind::Custom) return;
  keeps_order_ |= node.subgraph() == nullptr || node.subgraph()->needs_host;
  for (const Array& result : node.as<CustomAttributes>().results) {
    add_entry(result, Kind::Result);
    add_edge(id);
  }
}

void Tape::find_held() {
  for (EntryId id = 0; id < size(); ++id) {
    Entry& entry = entries_[id];
    if (entry.kind == Kind::Result) {
      entry.is_held = entries_[inputs(id).front()].is_held;
    } else {
      // The tape has one reference of its own.
      entry.is_held = node(id).references.load(std::memory_order_acquire) > entry.edges + 1;
    }
    if (!node(id).keeps_inputs) continue;
    has_traced_nodes_ = true;
    for (const EntryId input : inputs(id)) entries_[input].is_held = true;
  }
}

std::uint32_t Tape::op_word(EntryId id) const {
  return detail::op_word(entries_[id].kind, node(id));
}

PlanKey Tape::key() const {
  PlanKey key(3 * entries_.size() + inputs_.size() + 1);
  std::size_t used = 0;
  key[used++] = static_cast<std::uint32_t>(fusion_) | std::uint32_t{spills_} << 1 |
                std::uint32_t{picks_} << 2;
  for (EntryId id = 0; id < size(); ++id) {
    prefetch_after(*this, id);
    const Entry& entry = entries_[id];
    const Node& n = node(id);
    std::uint32_t word = op_word(id);
    if (entry.kind != Kind::Input) {
      const bool only_squeezes =
          entry.kind == Kind::Reshape && have_same_squeezed_shape(n, node(inputs(id).front()));
      word |= std::uint32_t{entry.is_held} << 29 | std::uint32_t{entry.is_target} << 30 |
              std::uint32_t{only_squeezes} << 31;
    }
    key[used++] = word;
    key[used++] = n.unit_axes;
    if (entry.kind == Kind::Input) continue;
    key[used++] = entry.input_count;
    for (const EntryId input : inputs(id)) key[used++] = input;
    if (entry.kind != Kind::Reduce && entry.kind != Kind::Transpose) continue;
    key.resize(key.size() + n.shape.size());
    if (entry.kind == Kind::Reduce) {
      key[used++] = n.as<ReduceAttributes>().axes;
    } else {
      for (const int axis : n.as<TransposeAttributes>().order) key[used++] = axis;
    }
  }
  key.resize(used);
  return key;
}

}  // namespace ferrule::detail
