#include "plan/fit/round.h"

#include <algorithm>

#include "graph/file_parts.h"
#include "graph/subgraph.h"
#include "plan/fit/costs.h"

namespace ferrule::detail {

bool has_effects(const Tape& tape, EntryId id) {
  if (tape[id].kind != Kind::Custom) return false;
  const Subgraph* subgraph = tape.node(id).subgraph();
  return subgraph == nullptr || subgraph->needs_host;
}

bool may_stay_away(const Tape& tape, EntryId id, std::size_t room) {
  const Node& node = tape.node(id);
  if (tape[id].kind != Kind::Input || node.size_bytes() <= room / 8) return false;
  // One that is in memory may not be by the time that it is read.
  if (tape.spills() && node.storage->is_on(memory_of(Device::get(node.device))))
    return node.contiguous && !node.storage->index_check && !node.storage->is_pinned();
  // A batch on the host is better fetched whole, as its eval can then have an executable.
  return tape.spills() || node.size_bytes() > room / 2 ? can_be_read_in_parts(node)
                                                       : is_in_file(node);
}

Round::Round(const Tape& its_tape, const Plan& its_plan, const Forecast::Memory& memory,
             const Attempt& so_far)
    : tape(its_tape),
      plan(its_plan),
      limit(static_cast<Bytes>(memory.limit)),
      room(static_cast<Bytes>(memory.room())),
      consumers(tape.size()),
      needs(memory.needs.begin(), memory.needs.end()),
      scratch(memory.scratch.begin(), memory.scratch.end()),
      is_replaced(tape.size()),
      is_rewired(tape.size()),
      inserted(plan.steps.size()),
      attempt(so_far),
      granule_(static_cast<Bytes>(memory.granule)),
      stored_bytes_(tape.size()),
      first_steps_(plan.step_of) {
  for (StepId id = 0; id < step_count(); ++id) {
    const Step& step = plan.steps[id];
    has_any_effects |= has_effects(tape, step.root);
    const bool is_here = memory_of(Device::get(step.device)) == memory.id;
    double& cost = costs.emplace_back(launch_cost(step.device));
    const auto touch = [&](EntryId value, bool is_stored) {
      const auto size = static_cast<Bytes>(tape.node(value).size_bytes());
      cost += static_cast<double>(size);
      if (!is_here || !is_stored) return;
      stored_bytes_[value] = with_margin(size);
      first_steps_[value] = id;
    };
    for (const EntryId value : step.writes) touch(value, true);
    for (const EntryId value : step.reads)
      touch(value, stored_bytes_[value] == 0 && may_stay_away(tape, value, room));
  }
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].kind == Kind::Result) continue;
    for (const EntryId input : node_inputs(tape, id)) {
      if (consumers[input].empty() || consumers[input].back() != id) consumers[input].push_back(id);
    }
    if (plan.step_of[id] >= 0) costs[plan.step_of[id]] += arithmetic_cost(tape, id);
  }
  for (const double cost : costs) total_cost += cost;
}

StepId Round::last_step(EntryId value) const {
  const bool is_wanted =
      plan.values[value].is_kept || (tape[value].kind == Kind::Input && tape[value].is_held);
  return is_wanted && !tape.spills() ? step_count() - 1 : plan.values[value].last_use;
}

StepId Round::hungriest() const {
  return static_cast<StepId>(std::ranges::max_element(needs) - needs.begin());
}

void Round::finish(Tape& own_tape) && {
  Arrays order;
  for (StepId id = 0; id < step_count(); ++id) {
    std::ranges::move(inserted[id], std::back_inserter(order));
    const Step& step = plan.steps[id];
    if (!is_replaced[step.root]) order.push_back(tape[step.root].array);
    if (!step.anchor) continue;
    for (const EntryId value : step.writes) {
      if (!is_replaced[value]) order.push_back(tape[value].array);
    }
  }
  Arrays anchors;
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].is_held && tape[id].kind != Kind::Result && !is_leaf(tape, id) &&
        (plan.values[plan.value_of[id]].is_kept || has_effects(tape, id)))
      anchors.push_back(tape[id].array);
  }
  own_tape.rerecord(std::move(order), std::move(anchors));
}

}  // namespace ferrule::detail
