#include "plan/schedule/liveness.h"

#include <algorithm>

#include "plan/fusion/anchors.h"

namespace ferrule::detail {
namespace {

void plan_steps_of_entries(const Tape& tape, const FusionGroups& fusion, Plan& plan) {
  std::vector<StepId>& computed_at = plan.step_of;
  computed_at.resize(tape.size(), -1);
  for (StepId id = 0; id < static_cast<StepId>(plan.steps.size()); ++id) {
    computed_at[plan.steps[id].root] = id;
    for (const EntryId value : plan.steps[id].writes) computed_at[value] = id;
    if (const Anchor* anchor = plan.steps[id].anchor.get()) {
      for (const Anchor::Part& prologue : anchor->prologues) {
        if (prologue.step) computed_at[prologue.step->root] = id;
      }
    }
  }
  const auto note_members = [&](const Group& group) {
    for (const Member& member : group.members)
      computed_at[member.entry] = std::max(computed_at[member.entry], computed_at[group.root]);
  };
  for (const Group& group : fusion.groups) {
    note_members(group);
    std::ranges::for_each(group.parts, note_members);
  }
}

void plan_values(const Tape& tape, const Values& values, Plan& plan) {
  plan.values.resize(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    const EntryId value = values[id].value;
    plan.value_of.push_back(value);
    plan.values[id].is_kept = values[id].is_kept;
    plan.values[id].is_inlined = values[id].is_inlined;
    // A repeat becomes evaluated even if it is not held. Its own inputs may be overwritten by then,
    // so an eval that takes up after a failed one must not come to them through it.
    if (value == id || !(tape[id].is_held || values[id].original != id)) continue;
    std::vector<EntryId>& aliases = plan.values[value].aliases;
    if (aliases.empty() && tape[value].kind == Kind::Input) plan.aliased_inputs.push_back(value);
    aliases.push_back(id);
  }
  for (StepId step = 0; step < static_cast<StepId>(plan.steps.size()); ++step) {
    for (const EntryId value : plan.steps[step].reads) plan.values[value].last_use = step;
    for (const EntryId value : plan.steps[step].writes) plan.values[value].last_use = step;
  }
}

void plan_releases(const Tape& tape, const Values& values, Plan& plan) {
  const std::vector<StepId>& computed_at = plan.step_of;
  std::vector<StepId> needed_until(tape.size(), 0);
  const auto extend = [&](EntryId id, StepId step) {
    needed_until[id] = std::max(needed_until[id], step);
  };
  for (EntryId id = tape.size(); id-- > 0;) {
    const Values::Facts& facts = values[id];
    extend(id, computed_at[facts.value]);
    plan.steps[needed_until[id]].releases.push_back(id);
    if (facts.original != id) {
      extend(facts.original, needed_until[id]);
      continue;
    }
    // Views and free values are looked through by each step that uses them.
    const bool is_transparent = !values.is_value(id) || values.is_free(id);
    for (const EntryId input : tape.inputs(id)) {
      extend(input, is_transparent ? needed_until[id] : computed_at[id]);
    }
  }
}

}  // namespace

void analyze_liveness(const Tape& tape, const Values& values, const FusionGroups& fusion,
                      Plan& plan) {
  plan_steps_of_entries(tape, fusion, plan);
  plan_values(tape, values, plan);
  if (!plan.steps.empty()) plan_releases(tape, values, plan);
}

}  // namespace ferrule::detail
