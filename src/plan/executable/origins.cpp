#include "plan/executable/origins.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "plan/plan_cache.h"
#include "plan/rewrite/expansion.h"
#include "plan/rewrite/rewrite.h"

namespace ferrule::detail {

Origins::Origins(const Tape& source)
    : signature(source),
      is_fixed(source.size()),
      shadow_of(source.size()),
      source_(entries_of(source)),
      latest_(source_) {
  std::iota(shadow_of.begin(), shadow_of.end(), 0);
  for (EntryId id = 0; id < source.size(); ++id) {
    if (source[id].kind != Kind::Formula) continue;
    const auto& graph = source.node(id).as<FormulaAttributes>().graph;
    const auto is_it = [&](const auto& known) { return known.lock() == graph; };
    if (graph && std::ranges::none_of(graphs, is_it)) graphs.emplace_back(graph);
  }
}

void Origins::rewrite(Tape& source) {
  expand(source);
  shadow_of = counterparts(source_, source);
  latest_ = entries_of(source);
  for (EntryId id = 0; id < std::ssize(source_); ++id) {
    if (shadow_of[id] != no_entry && source[shadow_of[id]].kind == source_[id].kind) continue;
    // A scalar that is still there was not looked at: see `expand`.
    is_fixed[id] = 1;
    for (const EntryId input : source_[id].inputs)
      is_fixed[input] |= source_[input].is_scalar ? 0 : 1;
  }
  detail::rewrite(source);
  advance(source, std::vector<bool>(latest_.size()));
  has_applied_rules = !std::ranges::equal(std::exchange(latest_, entries_of(source)), latest_, {},
                                          &Entry::identity, &Entry::identity);
}

void Origins::advance(const Tape& tape, const std::vector<bool>& is_gathered) {
  const std::vector<EntryId> counterpart = counterparts(latest_, tape);
  const std::vector<bool> is_seen = seen_by_rules(tape, counterpart);
  for (EntryId id = 0; id < std::ssize(source_); ++id) {
    EntryId& own = shadow_of[id];
    if (own == no_entry) continue;
    if (is_seen[own] && !is_gathered[own]) is_fixed[id] = 1;
    own = counterpart[own];
  }
}

/// Gives for each entry of `latest_` whether it is a scalar that is read only through sequences.
std::vector<bool> Origins::note_gathered(const Tape& planned,
                                         std::span<const ScalarSequence> sequences) {
  std::vector<bool> is_gathered(latest_.size());
  if (sequences.empty()) return is_gathered;
  std::map<NodeIdentity, EntryId> inputs;
  for (EntryId id = 0; id < planned.size(); ++id) {
    if (planned[id].kind == Kind::Input) inputs.emplace(planned.node(id), id);
  }
  std::map<NodeIdentity, EntryId> scalars;  // As entries of the source.
  for (EntryId id = 0; id < std::ssize(source_); ++id) {
    if (source_[id].is_scalar && shadow_of[id] != no_entry)
      scalars.emplace(source_[id].identity, id);
  }
  std::vector<int> other_reads(latest_.size());
  for (const Entry& entry : latest_) {
    if (is_view(entry.kind)) continue;
    for (EntryId input : entry.inputs) {
      while (is_view(latest_[input].kind)) input = latest_[input].inputs.front();
      ++other_reads[input];
    }
  }
  for (const ScalarSequence& sequence : sequences) {
    const auto input = inputs.find(sequence.input);
    if (input == inputs.end()) continue;
    auto known = std::ranges::find(gathered, input->second, &Gathered::input);
    if (known == gathered.end()) known = gathered.insert(known, {input->second, sequence.bytes});
    std::vector<EntryId>& turns = known->scalars.emplace_back();
    for (const NodeIdentity& scalar : sequence.scalars) {
      const auto found = scalars.find(scalar);
      turns.push_back(found != scalars.end() ? found->second : no_entry);
      if (found == scalars.end()) continue;
      const EntryId own = shadow_of[found->second];
      is_gathered[own] = --other_reads[own] == 0;
    }
  }
  return is_gathered;
}

bool Origins::follow(const Tape& planned, std::span<const ScalarSequence> sequences) {
  advance(planned, note_gathered(planned, sequences));
  source_of.assign(planned.size(), no_entry);
  for (EntryId id = 0; id < std::ssize(source_); ++id) {
    if (shadow_of[id] != no_entry) source_of[shadow_of[id]] = id;
    if (shadow_of[id] == no_entry && !note_dropped(id)) return false;
  }
  for (EntryId id = 0; id < planned.size(); ++id) {
    if (planned[id].kind != Kind::Input || std::ranges::count(gathered, id, &Gathered::input) != 0)
      continue;
    if (source_of[id] == no_entry || source_[source_of[id]].kind != Kind::Input) return false;
  }
  source_ = Entries();
  latest_ = Entries();
  return true;
}

bool Origins::note_dropped(EntryId id) {
  const Entry& entry = source_[id];
  if (entry.kind == Kind::Input) {
    unused_inputs.push_back(id);
    return true;
  }
  if (entry.kind != Kind::Custom) return !entry.is_held || entry.is_scalar;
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
    entries.push_back({NodeIdentity(node),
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
    const auto place = by_node.find(entry.identity.node);
    const bool is_there = place != by_node.end() && place->first->serial == entry.identity.serial;
    found.push_back(is_there ? place->second : no_entry);
  }
  return found;
}

/// For each entry of `latest_`.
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
    return counterpart[id] == no_entry || rewritten[counterpart[id]].kind != latest_[id].kind;
  };
  // Through how many more ops a rule may have looked, from each entry down. -1 where none looked.
  std::vector<int> reach(latest_.size(), -1);
  std::vector<bool> is_seen(latest_.size());
  for (auto id = static_cast<EntryId>(latest_.size()); id-- > 0;) {
    const Entry& entry = latest_[id];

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
  std::vector<bool> shows_replacement(latest_.size());
  for (EntryId id = 0; id < std::ssize(latest_); ++id) {
    const Entry& entry = latest_[id];
    shows_replacement[id] =
        is_rewritten(id) || (is_view(entry.kind) && shows_replacement[entry.inputs[0]]);
    if (shows_replacement[id]) is_seen[id] = true;
  }
  return is_seen;
}

}  // namespace ferrule::detail
