#include "plan/fusion/group.h"

#include <algorithm>

namespace ferrule::detail {
namespace {

/// All operands of a kernel are alive at once. Without this bound, summing twenty matrix products
/// would hold ten times the memory that running the sums one by one does.
constexpr std::size_t most_computed_operands = 4;
constexpr int most_pieces = 48;

}  // namespace

bool is_piecewise(const Tape& tape, const Member& member) {
  const Kind kind = tape[member.entry].kind;
  return !member.is_stored && (kind == Kind::Concatenate || kind == Kind::SliceUpdate);
}

std::span<const EntryId> inputs_of(const Tape& tape, const Member& member) {
  if (member.part >= 0) return tape.inputs(member.entry).subspan(member.part, 1);
  return is_piecewise(tape, member) ? tape.inputs(member.entry) : fused_inputs(tape, member.entry);
}

Reach reach_input(const Tape& tape, const Values& values, const Member& member, std::size_t index) {
  const Kind kind = tape[member.entry].kind;
  if (is_reduction(kind)) return {};
  Reach reach = member.reach;
  const std::span<const EntryId> inputs = inputs_of(tape, member);
  if (is_piecewise(tape, member)) {
    reach.path.push_back({PathStep::Type::Part, member.entry, static_cast<std::uint32_t>(index)});
  } else if (kind == Kind::Map || kind == Kind::Gather || kind == Kind::Scatter) {
    values.extend_by_broadcast(reach.path, inputs[index],
                               kind == Kind::Scatter ? inputs.front() : member.entry);
  }
  return reach;
}

bool assume_same_shape(const Tape& tape, const Values& values, EntryId a, EntryId b,
                       std::vector<Guard>& guards) {
  if (values[a].shape == values[b].shape) return true;
  const Guard guard{Guard::Test::SameShape, a, b};
  if (!guard.evaluate(tape)) return false;
  guards.push_back(guard);
  return true;
}

void Group::add_member(const Tape& tape, const Values& values, Member member) {
  const std::span<const EntryId> inputs = inputs_of(tape, member);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Demand demand{values[inputs[i]].value, reach_input(tape, values, member, i), inputs[i]};
    values.extend_to_value(demand.reach.path, inputs[i]);
    needs_layout_guard |= is_piecewise(tape, member);
    if (is_piecewise(tape, member) && values.is_free(demand.value))
      whole_reads.push_back(demand.value);
    const auto found = std::ranges::find(demands, demand);
    if (found == demands.end()) {
      demands.push_back(std::move(demand));
    } else if (values[inputs[i]].is_reshaped) {
      found->input = inputs[i];
    }
  }
  if (tape[member.entry].kind == Kind::Gather)
    whole_reads.push_back(values[tape.inputs(member.entry).front()].value);
  members.push_back(std::move(member));
}

bool Group::fits(const Tape& tape, const Values& values) const {
  int operands = 0;
  int instructions = 0;
  int pieces = 0;
  for (const Member& member : members) {
    if (has_step(member.reach.path, PathStep::Type::Part)) continue;
    const Kind kind = tape[member.entry].kind;
    const int stores = member.is_stored ? 1 : 0;
    operands += stores +
                (kind == Kind::Gather    ? 2
                 : kind == Kind::Scatter ? 1
                                         : 0) +
                (is_piecewise(tape, member) ? 1 : 0);
    // A reduction may need its argument spread over the row.
    instructions += stores + (is_reduction(kind) ? 2 : 1);
  }
  SmallVector<EntryId, 8> computed;
  const auto note_read = [&](EntryId value) {
    if (tape[value].kind != Kind::Input && !values.is_free(value) && !is_fusible(tape, value) &&
        std::ranges::find(computed, value) == computed.end())
      computed.push_back(value);
  };
  for (const Demand& demand : demands) {
    const Values::Facts& facts = values[demand.value];
    if (has_step(demand.reach.path, PathStep::Type::Part)) {
      ++pieces;
      continue;
    }
    instructions += std::max(facts.free_cost, 1);
    if (facts.free_cost == 0 || facts.uses_index) ++operands;
    // What may yet be read in pieces is not held against it.
    if (tape[demand.value].kind != Kind::Concatenate) note_read(demand.value);
  }
  for (const Member& member : members) {
    if (tape[member.entry].kind == Kind::Gather)
      note_read(values[tape.inputs(member.entry).front()].value);
  }
  return operands <= max_program_operands && instructions <= max_program_instructions &&
         pieces <= most_pieces && computed.size() <= most_computed_operands;
}

}  // namespace ferrule::detail
