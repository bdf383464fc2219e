#include "plan/fit/clones.h"

#include <algorithm>
#include <unordered_set>

#include "graph/file_parts.h"
#include "ops/indexing/windows.h"
#include "plan/fit/round.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

Array clone_over(const Tape& tape, EntryId id, const Arrays& nodes) {
  SmallVector<Array, 4> inputs;
  for (const EntryId input : node_inputs(tape, id)) inputs.push_back(nodes[input]);
  return clone_node(tape.node(id), inputs);
}

/// Of what it keeps alive.
std::size_t bytes_behind(const Tape& tape, EntryId id) {
  if (tape[id].kind != Kind::Custom) return tape.node(tape.base_of(id)).size_bytes();
  std::size_t total = 0;
  for (const Array& result : tape.node(id).as<CustomAttributes>().results) total += result.nbytes();
  return total;
}

enum class Fate : std::uint8_t {
  Reused,
  Held,    ///< By one that is left.
  Copied,  ///< Its readers get another node, and it stays as it is.
};

/// What is left lazy keeps its large inputs lazy too.
std::vector<Fate> find_fates(const Tape& tape, const Plan& plan, std::size_t most_held_bytes) {
  std::vector<Fate> fates(tape.size(), Fate::Reused);
  std::vector<bool> is_wanted(tape.size());
  for (EntryId id = tape.size(); id-- > 0;) {
    if (tape[id].is_target) is_wanted[id] = true;
    if (tape[id].kind == Kind::Result) continue;
    const EntryId base = tape.base_of(id);
    const bool is_of_effect =
        has_effects(tape, tape[base].kind == Kind::Result ? tape.inputs(base).front() : base);
    const bool is_left = (tape[id].is_held || fates[id] == Fate::Held) && !is_wanted[id] &&
                         !is_leaf(tape, id) && !is_of_effect &&
                         bytes_behind(tape, id) > most_held_bytes;
    if (is_left) fates[id] = Fate::Copied;
    for (const EntryId input : node_inputs(tape, id)) {
      if (is_left) fates[input] = Fate::Held;
      if (is_wanted[id] && is_view(tape[id].kind) && tape[id].kind != Kind::Output)
        is_wanted[input] = true;
    }
  }
  // A merge that rests on a scalar's value holds only for that value.
  for (const Guard& guard : plan.guards) {
    if (guard.test != Guard::Test::SameValue || !is_scalar(tape, guard.other)) continue;
    if (!tape[guard.other].is_target) fates[guard.other] = Fate::Copied;
  }
  return fates;
}

/// For each entry: whether more than a transform refers to it, or it could not be computed again.
std::vector<bool> find_held_by_user(const Tape& tape) {
  std::unordered_map<const Node*, std::uint32_t> by_calls;
  std::unordered_set<const Node*> calls;
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].kind != Kind::CallResult) continue;
    const Node* call = tape.node(id).as<CallResultAttributes>().call.node();
    if (call == nullptr) continue;
    ++by_calls[&tape.node(id)];
    if (!calls.insert(call).second) continue;
    for (const Array& input : call->inputs) ++by_calls[input.node()];
  }
  std::vector<bool> is_held(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    const Node& node = tape.node(id);
    const auto found = by_calls.find(&node);
    const std::uint32_t known = tape[id].edges + 1 + (node.keeps_inputs ? 1 : 0) +
                                (found != by_calls.end() ? found->second : 0);
    is_held[id] = tape[id].is_target || tape[id].kind == Kind::Input || has_effects(tape, id) ||
                  node.references.load(std::memory_order_acquire) > known;
  }
  return is_held;
}

}  // namespace

Array clone_node(const Node& node, std::span<const Array> inputs) {
  Array clone = node.is_evaluated() ? new_input(node.storage, node.dtype, node.shape, node.device)
                                    : clone_of(node, inputs);
  clone.node()->set_layout(node.layout);
  clone.node()->has_aligned_storage = node.has_aligned_storage;
  clone.node()->viewed_bytes = node.viewed_bytes;
  return clone;
}

bool must_leave_trace(const Tape& tape) {
  if (!tape.has_traced_nodes()) return false;
  std::size_t total = 0;
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (!is_view(tape[id].kind) && !is_leaf(tape, id)) total += tape.node(id).size_bytes();
  }
  const Usage usage = Device::get(tape.node(tape.size() - 1).device).state().allocator.usage();
  return usage.in_use + total > usage.limit / 4;
}

Clones::Clones(const Tape& tape, std::span<const Array> arrays)
    : nodes(tape.size(), Array(nullptr)) {
  const std::vector<bool> is_held =
      must_leave_trace(tape) ? find_held_by_user(tape) : std::vector<bool>();
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].kind == Kind::Result) continue;
    nodes[id] = clone_over(tape, id, nodes);
    nodes[id].node()->serial = tape.node(id).serial;  // See Note [Rolling].
    if (tape[id].kind == Kind::Input) ++premises.originals[tape.node(id).storage.get()];
  }
  for (const Array& array : arrays)
    targets.push_back(array.is_evaluated() ? array : nodes[array.node()->entry]);
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (!(is_held.empty() ? tape[id].is_held : is_held[id])) nodes[id] = Array(nullptr);
  }
}

void Clones::hand_over(const Tape& tape) const {
  for (EntryId id = 0; id < tape.size(); ++id) {
    const Node* clone = nodes[id].node();
    if (clone == nullptr || !clone->is_evaluated() || tape[id].kind == Kind::Input) continue;
    if (tape[id].kind == Kind::Custom) {
      if (!has_effects(tape, id)) continue;
      EntryId result = id;
      for (const Array& value : clone->as<CustomAttributes>().results)
        tape.node(++result).set_evaluated(value.node()->storage);
    }
    tape.node(id).set_evaluated(clone->storage);
  }
}

Draft::Draft(const Tape& source, const Plan& plan, const Premises& premises,
             std::size_t most_held_bytes, bool reloads)
    : premises_(premises) {
  const std::vector<Fate> fates = find_fates(source, plan, most_held_bytes);
  Arrays for_readers(source.size(), Array(nullptr));
  for (EntryId id = 0; id < source.size(); ++id) {
    const Tape::Entry& entry = source[id];
    const Node& node = source.node(id);
    if (entry.kind == Kind::Result) continue;
    if (reloads && entry.kind == Kind::Input && node.size_bytes() > most_held_bytes &&
        is_in_file(node) && node.is_dense() && node.has_aligned_storage) {
      for_readers[id] = load_window(entry.array, whole_window(node.shape));
      const Node& part = *for_readers[id].node();
      parts_.insert({{&part, part.serial}, {id, whole_window(node.shape)}});
      continue;
    }
    const EntryId original = plan.original_of[id];
    const bool is_held = fates[id] != Fate::Copied && (entry.is_held || fates[id] == Fate::Held);
    const bool is_merged = original != id && !is_held;
    for_readers[id] = is_merged ? for_readers[original] : clone_over(source, id, for_readers);
    if (is_merged) continue;
    const Array& clone = order_.emplace_back(for_readers[id]);
    if (entry.kind == Kind::Input) ++premises_.originals[node.storage.get()];
    if (fates[id] == Fate::Copied) continue;
    origins_.emplace(clone.node(), Origin{clone.node()->serial, id});
    if (is_held) held_.push_back(clone);
    if (entry.is_anchor) anchors_.push_back(clone);
    if (entry.is_target) targets_.push_back(clone);
  }
}

void Draft::order(Tape& tape) {
  tape.rerecord(std::exchange(order_, {}), std::exchange(anchors_, {}));
}

void Draft::note_part(const Array& part, const Node& whole, Window window) {
  EntryId origin = origin_of(whole);
  if (const Part* outer = part_at(whole)) {
    origin = outer->whole;
    for (std::size_t axis = 0; axis < window.starts.size(); ++axis)
      window.starts[axis] += outer->window.starts[axis];
  }
  if (origin != no_entry)
    parts_.insert({{part.node(), part.node()->serial}, {origin, std::move(window)}});
}

const Draft::Part* Draft::part_at(const Node& node) const {
  const auto found = parts_.find({&node, node.serial});
  return found != parts_.end() ? &found->second : nullptr;
}

EntryId Draft::origin_of(const Node& node) const {
  const auto found = origins_.find(&node);
  return found != origins_.end() && found->second.serial == node.serial ? found->second.entry
                                                                        : no_entry;
}

}  // namespace ferrule::detail
