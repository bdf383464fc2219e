#include "plan/fusion/values.h"

#include <algorithm>
#include <map>

namespace ferrule::detail {
namespace {

/// Enough for an arange with a start, a step and two casts.
constexpr int highest_free_cost = 8;

/// Whether all that its result depends on, apart from its inputs, is in the key.
bool can_merge(Kind kind) {
  return kind == Kind::Map || kind == Kind::Reduce || kind == Kind::Transpose ||
         kind == Kind::Matmul;
}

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

Values::Values(const Tape& tape) : tape_(tape), facts_(tape.size()) {
  merge_equal_entries();
  find_aliased_entries();
  for (EntryId id = 0; id < tape.size(); ++id) classify(id);
}

void Values::merge_equal_entries() {
  std::map<std::vector<std::int64_t>, EntryId> seen;
  for (EntryId id = 0; id < tape_.size(); ++id) {
    facts_[id].original = id;
    if (tape_.fusion() == Fusion::Off || !can_merge(tape_[id].kind)) continue;
    const Node& node = tape_.node(id);
    std::vector<std::int64_t> identity{
        static_cast<std::int64_t>(node.kind), static_cast<std::int64_t>(node.dtype),
        static_cast<std::int64_t>(node.device.type), node.device.index};
    for (const EntryId input : tape_.inputs(id)) identity.push_back(facts_[input].original);
    if (node.kind == Kind::Map) identity.push_back(static_cast<int>(node.as<MapAttributes>().op));
    if (node.kind == Kind::Reduce)
      identity.insert(identity.end(), {static_cast<int>(node.as<ReduceAttributes>().op),
                                       node.as<ReduceAttributes>().axes});
    if (node.kind == Kind::Transpose)
      std::ranges::copy(node.as<TransposeAttributes>().order, std::back_inserter(identity));
    facts_[id].original = seen.emplace(std::move(identity), id).first->second;
  }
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
