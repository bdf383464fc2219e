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

bool keeps_squeezed_shape(const Tape& tape, EntryId id, EntryId input) {
  const Node& node = tape.node(id);
  switch (tape[id].kind) {
    case Kind::Map:
    case Kind::Broadcast: return broadcast_axes(tape.node(input), node) == 0;
    case Kind::Transpose: return moves_only_unit_axes(node);
    case Kind::Reshape: return have_same_squeezed_shape(node, tape.node(input));
    default: return is_identity(tape[id].kind);
  }
}

}  // namespace

bool is_fusible(const Tape& tape, EntryId id) {
  const Kind kind = tape[id].kind;
  // While arrays are spilled, a table should not have to be present beside other operands.
  if (kind == Kind::Gather) return !tape.spills() && !fused_inputs(tape, id).empty();
  return kind == Kind::Map || is_reduction(kind);
}

std::span<const EntryId> fused_inputs(const Tape& tape, EntryId id) {
  const std::span<const EntryId> inputs = tape.inputs(id);
  const auto from = [&](std::size_t first, bool fits) {
    return inputs.subspan(fits ? first : inputs.size());
  };
  switch (tape[id].kind) {
    case Kind::Map:
    case Kind::Reduce:
    case Kind::ArgReduce:
    case Kind::Scan: return inputs;
    case Kind::Concatenate: return from(0, inputs.size() <= most_fused_parts);
    case Kind::SliceUpdate: return from(1, true);
    case Kind::Gather: return from(1, inputs.size() <= 1 + max_program_indices);
    case Kind::Scatter: return from(1, inputs.size() <= 2 + max_program_indices);
    default: return from(0, false);
  }
}

Values::Values(const Tape& tape, std::span<const EntryId> originals)
    : tape_(tape), facts_(tape.size()) {
  for (EntryId id = 0; id < tape.size(); ++id) facts_[id].original = originals[id];
  find_aliased_entries();
  find_equal_shapes();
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

/// By union-find, where each entry points to an earlier one.
void Values::find_equal_shapes() {
  const auto first_like = [&](EntryId id) {
    while (facts_[id].shape != id) id = facts_[id].shape = facts_[facts_[id].shape].shape;
    return id;
  };
  for (EntryId id = 0; id < tape_.size(); ++id) {
    facts_[id].shape = facts_[id].original;
    for (const EntryId input : tape_.inputs(id)) {
      if (!keeps_squeezed_shape(tape_, id, input)) continue;
      const auto [earlier, later] = std::minmax({first_like(id), first_like(input)});
      facts_[later].shape = earlier;
    }
  }
  for (EntryId id = 0; id < tape_.size(); ++id) facts_[id].shape = first_like(id);
}

void Values::classify(EntryId id) {
  Facts& facts = facts_[id];
  const Kind kind = tape_[id].kind;
  if (facts.original != id) {
    const Facts& original = facts_[facts.original];
    facts.value = original.value;
    facts.barrier = original.barrier;
    facts.is_reshaped = original.is_reshaped;
  } else if (is_view(kind)) {
    const Facts& viewed = facts_[tape_.inputs(id).front()];
    facts.value = viewed.value;
    const bool bars =
        kind == Kind::Mark && tape_.node(id).as<MarkAttributes>().mark == Mark::Barrier;
    facts.barrier = bars ? id : viewed.barrier;
    facts.is_reshaped =
        viewed.is_reshaped ||
        (kind == Kind::Reshape && !keeps_squeezed_shape(tape_, id, tape_.inputs(id).front()));
  } else {
    facts.value = id;
    if (has_no_inputs(kind) && !facts.is_aliased) facts.free_cost = 1;
    facts.uses_index = kind == Kind::Iota && !facts.is_aliased;
    if (is_reduction(kind)) facts.reduce = id;
    if (kind == Kind::Map) classify_map(id);
    note_uses(id);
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
  // A CPU would compute a table of powers or of sines again for each row that it is broadcast to.
  const MapOp op = tape_.node(id).as<MapAttributes>().op;
  const bool is_function = (op >= MapOp::Exp && op <= MapOp::Sigmoid) || op == MapOp::Power;
  may_be_free &= indices == 0 || !is_function || tape_.node(id).device != cpu;
  if (may_be_free && indices <= 1 && cost <= highest_free_cost) {
    facts.free_cost = cost;
    facts.uses_index = indices != 0;
  }
}

void Values::note_uses(EntryId id) {
  const Kind kind = tape_[id].kind;
  const std::span<const EntryId> inputs = tape_.inputs(id);
  const std::size_t first_fused = inputs.size() - fused_inputs(tape_, id).size();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Facts& read = facts_[facts_[inputs[i]].value];
    const bool is_base = i == 0 && (kind == Kind::SliceUpdate || kind == Kind::Scatter);
    const bool is_whole = i < first_fused && !(is_base && starts_from_constant(id));
    if (i == 0 || inputs[i] != inputs[i - 1]) ++read.uses;
    read.is_updated |= is_base && is_whole;
    read.is_read_whole |= is_whole;
    read.is_inlined |= !is_whole && read.free_cost != 0;
  }
}

bool Values::is_in_memory(EntryId value) const {
  const Facts& facts = facts_[value];
  return facts.is_kept || facts.is_aliased || facts.is_read_whole ||
         (!is_free(value) && !is_fusible(tape_, value));
}

bool Values::starts_from_constant(EntryId update) const {
  const EntryId base = facts_[tape_.inputs(update).front()].value;
  return tape_[base].kind == Kind::Constant && is_free(base);
}

bool Values::is_read_by(EntryId value, std::span<const EntryId> entries) const {
  return std::any_of(entries.begin(), entries.end(),
                     [&](EntryId entry) { return facts_[entry].value == value; });
}

void Values::extend_by_broadcast(Path& path, EntryId input, EntryId consumer) const {
  const AxisMask added = broadcast_axes(tape_.node(input), tape_.node(consumer));
  if (added != 0)
    path.push_back({PathStep::Type::Broadcast, consumer, added, facts_[consumer].shape});
}

void Values::extend_to_value(Path& path, EntryId entry) const {
  const bool is_index = facts_[facts_[entry].value].uses_index;
  for (entry = facts_[entry].original; !is_value(entry);) {
    if (!is_index && path.size() >= longest_path)
      return path.push_back({PathStep::Type::View, entry});
    const Kind kind = tape_[entry].kind;
    const EntryId input = tape_.inputs(entry).front();
    if (kind == Kind::Broadcast) {
      extend_by_broadcast(path, input, entry);
    } else if (kind == Kind::Slice || kind == Kind::Alias ||
               (kind == Kind::Transpose && !moves_only_unit_axes(tape_.node(entry)))) {
      path.push_back({PathStep::Type::View, entry});
    }
    entry = facts_[input].original;
  }
}

}  // namespace ferrule::detail
