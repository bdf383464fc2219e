#include "plan/fusion/values.h"

#include <algorithm>

namespace ferrule::detail {
namespace {

/// Enough for an arange with a start, a step and two casts.
constexpr int highest_free_cost = 8;

bool moves_only_unit_axes(const Node& transpose) {
  std::int64_t previous = -1;
  for (std::size_t axis = 0; axis < transpose.shape.size(); ++axis) {
    if (has_axis(transpose.unit_axes, axis)) continue;
    const int from = transpose.as<TransposeAttributes>().order[axis];
    if (std::exchange(previous, from) > from) return false;
  }
  return true;
}

}  // namespace

std::span<const EntryId> fused_inputs(const Tape& tape, EntryId member) {
  return tape.inputs(member).subspan(tape[member].kind == Kind::SliceUpdate ? 1 : 0);
}

Values::Values(const Tape& tape, std::span<const EntryId> originals)
    : tape_(tape), facts_(tape.size()) {
  for (EntryId id = 0; id < tape.size(); ++id) facts_[id].original = originals[id];
  find_aliased_entries();
  for (EntryId id = 0; id < tape.size(); ++id) classify(id);
}

void Values::find_aliased_entries() {
  for (EntryId id = tape_.size(); id-- > 0;) {
    const Kind kind = tape_[id].kind;
    if (kind == Kind::Alias || (is_view(kind) && facts_[id].is_aliased)) {
      facts_[facts_[tape_.inputs(id).front()].original].is_aliased = true;
    }
  }
}

void Values::classify(EntryId id) {
  Facts& facts = facts_[id];
  const Kind kind = tape_[id].kind;
  if (facts.original != id) {
    facts.value = facts_[facts.original].value;
  } else if (is_view(kind)) {
    facts.value = facts_[tape_.inputs(id).front()].value;
  } else {
    facts.value = id;
    if (has_no_inputs(kind) && !facts.is_aliased) facts.free_cost = 1;
    facts.uses_index = kind == Kind::Iota && !facts.is_aliased;
    if (kind == Kind::Reduce) facts.reduce = id;
    if (kind == Kind::Map) classify_map(id);
  }
  if (kind == Kind::Map || kind == Kind::Reduce || kind == Kind::SliceUpdate) {
    for (const EntryId input : fused_inputs(tape_, id))
      facts_[facts_[input].value].is_inlined = is_free(facts_[input].value);
  }
  // An input's own entry does not keep it: whether that is held is not in the key.
  const bool keeps = is_free(facts.value) ? tape_[id].is_target : tape_[id].is_held;
  if (keeps && kind != Kind::Input) facts_[facts.value].is_kept = true;
}

void Values::classify_map(EntryId id) {
  Facts& facts = facts_[id];
  int cost = 1;
  int indices = 0;
  bool may_be_free = tape_.fusion() == Fusion::On && !facts.is_aliased &&
                     !is_costly(tape_.node(id).as<MapAttributes>().op);
  for (const EntryId input : tape_.inputs(id)) {
    const Facts& source = facts_[facts_[input].value];
    may_be_free &= source.free_cost != 0;
    // It may be on the CPU because its users' device has no float64.
    may_be_free &= tape_.node(input).dtype != Dtype::Float64 ||
                   tape_.node(id).dtype == Dtype::Float64 || tape_.node(id).device != cpu;
    cost += source.free_cost;
    indices += source.uses_index ? 1 : 0;
    if (!source.uses_index && source.reduce == no_entry) continue;
    Path path;
    extend_by_broadcast(path, input, id);
    extend_to_value(path, input);
    may_be_free &= path.empty();
    if (path.empty() && facts.reduce == no_entry) facts.reduce = source.reduce;
  }
  if (may_be_free && indices <= 1 && cost <= highest_free_cost) {
    facts.free_cost = cost;
    facts.uses_index = indices != 0;
  }
}

bool Values::is_read_by(EntryId value, std::span<const EntryId> entries) const {
  return std::any_of(entries.begin(), entries.end(),
                     [&](EntryId entry) { return facts_[entry].value == value; });
}

void Values::extend_by_broadcast(Path& path, EntryId input, EntryId consumer) const {
  const AxisMask added = broadcast_axes(tape_.node(input), tape_.node(consumer));
  if (added != 0) path.push_back({.added = added});
}

void Values::extend_to_value(Path& path, EntryId entry) const {
  const bool is_index = facts_[facts_[entry].value].uses_index;
  for (entry = facts_[entry].original; !is_value(entry);) {
    if (!is_index && path.size() >= longest_path) return path.push_back({.view = entry});
    const Node& view = tape_.node(entry);
    const Kind kind = tape_[entry].kind;
    const EntryId input = tape_.inputs(entry).front();
    if (kind == Kind::Broadcast) {
      extend_by_broadcast(path, input, entry);
    } else if (kind == Kind::Slice || kind == Kind::Alias ||
               (kind == Kind::Transpose && !moves_only_unit_axes(view)) ||
               (kind == Kind::Reshape && !have_same_squeezed_shape(view, tape_.node(input)))) {
      path.push_back({.view = entry});
    }
    entry = facts_[input].original;
  }
}

}  // namespace ferrule::detail
