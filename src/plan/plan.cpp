// Making a plan: group, lower, order, link, then work out how long each entry is needed.
#include "plan/plan.h"

#include <algorithm>

#include "plan/fusion/horizontal.h"
#include "plan/fusion/lowering.h"
#include "plan/fusion/values.h"
#include "plan/fusion/vertical.h"
#include "plan/printing.h"
#include "plan/rewrite/cse.h"
#include "plan/schedule/order.h"

namespace ferrule::detail {
namespace {

/// The order suits the sizes that it was made for. For others it is still right.
std::vector<int> choose_order(const Tape& tape, const Values& values, std::span<const Step> steps) {
  std::vector<Task> tasks;
  for (const Step& step : steps) {
    tasks.push_back({{step.reads.begin(), step.reads.end()},
                     {step.writes.begin(), step.writes.end()},
                     tape[step.root].kind == Kind::Custom});
  }
  std::vector<TaskValue> sizes;
  sizes.reserve(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    sizes.push_back({tape.node(id).size_bytes(), values[id].is_kept || tape[id].is_held});
  }
  return order_for_lowest_peak(tasks, sizes);
}

void plan_steps_of_entries(const Tape& tape, const Grouping& grouping, Plan& plan) {
  std::vector<StepId>& computed_at = plan.step_of;
  computed_at.resize(tape.size(), -1);
  for (StepId id = 0; id < static_cast<StepId>(plan.steps.size()); ++id) {
    computed_at[plan.steps[id].root] = id;
    for (const EntryId value : plan.steps[id].writes) computed_at[value] = id;
  }
  for (const Group& group : grouping.groups) {
    for (const Member& member : group.members)
      computed_at[member.entry] = std::max(computed_at[member.entry], computed_at[group.root]);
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

bool Guard::evaluate(const Tape& tape) const {
  const Node& node = tape.node(entry);
  switch (test) {
    case Test::SameShape: return have_same_squeezed_shape(node, tape.node(other));
    case Test::SameValue:
      return node.shape == tape.node(other).shape &&
             (node.kind != Kind::Constant ||
              node.as<ConstantAttributes>().bits == tape.node(other).as<ConstantAttributes>().bits);
    case Test::WholeRows:
      return kernels_for(node.device)
          .takes_whole_rows(node.size, tape.node(other).size / node.size);
    case Test::Small: return node.size_bytes() <= most_bytes_of_small_step;
    case Test::Viewable: break;
  }
  return follow(tape, node, path).has_value();
}

std::shared_ptr<const Plan> make_plan(const Tape& tape, Speculation speculation) {
  auto made = std::make_shared<Plan>();
  Plan& plan = *made;
  plan.original_of = find_originals(tape, speculation, plan.guards);
  print_tape("common subexpression elimination", tape, plan.original_of);

  const Values values(tape, plan.original_of);
  const Grouping grouping = group_entries(tape, values);
  plan.guards.insert(plan.guards.end(), grouping.guards.begin(), grouping.guards.end());
  std::vector<Step> steps;
  steps.reserve(grouping.groups.size());
  for (const Group& group : grouping.groups) steps.push_back(lower_group(tape, values, group));
  print_steps("vertical fusion", tape, steps);

  plan.steps.reserve(steps.size());
  for (const int index : choose_order(tape, values, steps))
    plan.steps.push_back(std::move(steps[index]));
  if (tape.fusion() == Fusion::On) link_steps(tape, values, plan.steps, plan.guards);
  print_steps("scheduling and horizontal fusion", tape, plan.steps);
  plan_steps_of_entries(tape, grouping, plan);
  plan_values(tape, values, plan);
  if (!plan.steps.empty()) plan_releases(tape, values, plan);
  return made;
}

}  // namespace ferrule::detail
