#include "plan/executable/origins.h"

#include <algorithm>
#include <unordered_map>

#include "plan/rewrite/expansion.h"
#include "plan/rewrite/rewrite.h"

namespace ferrule::detail {

Origins::Origins(Tape& source)
    : signature(source), is_fixed(source.size()), source_(entries_of(source)) {
  for (EntryId id = 0; id < source.size(); ++id) {
    if (source[id].kind != Kind::Formula) continue;
    const auto& graph = source.node(id).as<FormulaAttributes>().graph;
    const auto is_it = [&](const auto& known) { return known.lock() == graph; };
    if (graph && std::ranges::none_of(graphs, is_it)) graphs.emplace_back(graph);
  }
  expand(source);
  shadow_of = counterparts(source_, source);
  expanded_ = entries_of(source);
  for (EntryId id = 0; id < std::ssize(source_); ++id) {
    if (shadow_of[id] != no_entry && source[shadow_of[id]].kind == source_[id].kind) continue;
    // A scalar that is still there was not looked at: see `expand`.
    is_fixed[id] = 1;
    for (const EntryId input : source_[id].inputs)
      is_fixed[input] |= source_[input].is_scalar ? 0 : 1;
  }
}

bool Origins::follow(const Tape& rewritten) {
  const std::vector<EntryId> counterpart = counterparts(expanded_, rewritten);
  const std::vector<bool> is_seen = seen_by_rules(rewritten, counterpart);
  source_of.assign(rewritten.size(), no_entry);
  for (EntryId id = 0; id < std::ssize(source_); ++id) {
    EntryId& own = shadow_of[id];
    if (own != no_entry && is_seen[own]) is_fixed[id] = 1;
    if (own != no_entry) own = counterpart[own];
    if (own != no_entry) source_of[own] = id;
    if (own == no_entry && !note_dropped(id)) return false;
  }
  for (EntryId id = 0; id < rewritten.size(); ++id) {
    if (rewritten[id].kind != Kind::Input) continue;
    if (source_of[id] == no_entry || source_[source_of[id]].kind != Kind::Input) return false;
  }
  source_ = Entries();
  expanded_ = Entries();
  return true;
}

bool Origins::note_dropped(EntryId id) {
  const Entry& entry = source_[id];
  if (entry.kind == Kind::Input) {
    unused_inputs.push_back(id);
    return true;
  }
  if (entry.kind != Kind::Custom) return !entry.is_held;
  // Its results are held along with it, and so are checked in their turn.
  if (entry.is_held) inlined_calls.push_back(id);
  return entry.has_subgraph;
}

Origins::Entries Origins::entries_of(const Tape& tape) {
  Entries entries;
  entries.reserve(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    const Node& node = tape.node(id);
    const std::span<const EntryId> inputs = tape.inputs(id);
    entries.push_back({&node,
                       node.serial,
                       tape[id].kind,
                       tape[id].is_held,
                       tape[id].kind == Kind::Constant && node.size == 1,
                       node.subgraph() != nullptr,
                       {inputs.begin(), inputs.end()}});
  }
  return entries;
}

std::vector<EntryId> Origins::counterparts(const Entries& before, const Tape& after) {
  std::unordered_map<const Node*, EntryId> by_node(after.size());
  for (EntryId id = 0; id < after.size(); ++id) by_node.emplace(&after.node(id), id);
  std::vector<EntryId> found;
  found.reserve(before.size());
  for (const Entry& entry : before) {
    const auto place = by_node.find(entry.node);
    const bool is_there = place != by_node.end() && place->first->serial == entry.serial;
    found.push_back(is_there ? place->second : no_entry);
  }
  return found;
}

/// For each entry of the expanded tape.
std::vector<bool> Origins::seen_by_rules(const Tape& rewritten,
                                         const std::vector<EntryId>& counterpart) const {
  std::vector<bool> is_old(rewritten.size());
  for (const EntryId id : counterpart) {
    if (id != no_entry) is_old[id] = true;
  }
  std::vector<bool> is_used_by_new(rewritten.size());
  for (EntryId id = 0; id < rewritten.size(); ++id) {
    if (is_old[id]) continue;
    for (const EntryId input : rewritten.inputs(id)) is_used_by_new[input] = true;
  }

  const auto is_rewritten = [&](EntryId id) {
    return counterpart[id] == no_entry || rewritten[counterpart[id]].kind != expanded_[id].kind;
  };
  // Through how many more ops a rule may have looked, from each entry down. -1 where none looked.
  std::vector<int> reach(expanded_.size(), -1);
  std::vector<bool> is_seen(expanded_.size());
  for (auto id = static_cast<EntryId>(expanded_.size()); id-- > 0;) {
    const Entry& entry = expanded_[id];

    if (!is_rewritten(id) && is_used_by_new[counterpart[id]]) reach[id] = reach_of_rules;
    is_seen[id] = reach[id] >= 0;
    const bool is_looked_through = entry.kind == Kind::Map || entry.kind == Kind::Reduce;
    const int below = is_rewritten(id)      ? reach_of_rules
                      : is_view(entry.kind) ? reach[id]
                      : is_looked_through   ? reach[id] - 1
                                            : -1;
    for (const EntryId input : entry.inputs) reach[input] = std::max(reach[input], below);
  }
  // A replacement need be right only where a view of it looks.
  std::vector<bool> shows_replacement(expanded_.size());
  for (EntryId id = 0; id < std::ssize(expanded_); ++id) {
    const Entry& entry = expanded_[id];
    shows_replacement[id] =
        is_rewritten(id) || (is_view(entry.kind) && shows_replacement[entry.inputs[0]]);
    if (shows_replacement[id]) is_seen[id] = true;
  }
  return is_seen;
}

}  // namespace ferrule::detail
