#include "plan/fit/measuring.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/backlog.h"
#include "plan/fit/chunk_rules.h"
#include "runtime/memory/holders.h"

namespace ferrule::detail {
namespace {

Measure tightest(const Tape& tape, const Plan& plan, const Premises& premises, bool is_exact) {
  Backlog unbuilt;  // The plan may never run.
  Forecast forecast =
      dry_run(tape, plan, premises,
              {.is_exact = is_exact, .streams_inputs = tape.spills(), .backlog = &unbuilt});
  const auto load = [&](const Forecast::Memory& memory) -> double {
    if (premises.limit && premises.limit->first == memory.id) return INFINITY;
    return static_cast<double>(memory.need) / static_cast<double>(memory.limit + 1);
  };
  return {std::move(*std::ranges::max_element(forecast.memories, {}, load)), tape.spills(),
          is_exact};
}

std::size_t own_bytes(const Tape& tape, const Step& step) {
  std::size_t total = 0;
  for (const EntryId value : step.reads) total += tape.node(value).size_bytes();
  for (const EntryId value : step.writes) total += tape.node(value).size_bytes();
  return total;
}

/// With spilling on, its operands and its result may each be in pieces.
bool can_run_in_pieces(const Tape& tape, const Step& step) {
  const Kind kind = tape[step.root].kind;
  if (kind == Kind::Custom) return tape.node(step.root).subgraph() != nullptr;
  if (kind != Kind::Composite) return true;
  for (int axis = 0; axis < std::ssize(tape.node(step.root).shape); ++axis) {
    if (split_along(tape, step.root, {axis})) return true;
  }
  return false;
}

}  // namespace

std::size_t scratch_guess(const Tape& tape, const Step& step) {
  const Kind kind = tape[step.root].kind;
  const std::size_t copies = kind == Kind::ArgSort                           ? 8
                             : kind == Kind::Composite || kind == Kind::Sort ? 4
                                                                             : 1;
  return copies * tape.node(step.root).size_bytes() + 64 * mebibyte;
}

Measure measure(const Tape& tape, const Plan& plan, const Premises& premises, bool is_exact) {
  std::size_t scratch = 0;
  for (const Step& step : plan.steps) {
    scratch = std::max(scratch, scratch_guess(tape, step));
    is_exact |= tape.node(step.root).subgraph() != nullptr;  // Its temporaries are scratch space.
  }
  Measure rough = tightest(tape, plan, premises, is_exact);
  // The next rung has less than a quarter more room.
  const std::size_t limit = rough.memory.limit;
  const bool is_clear =
      rough.least_need() > limit + rough.memory.room() / 4 || rough.memory.need + scratch <= limit;
  return is_exact || is_clear ? rough : tightest(tape, plan, premises, true);
}

std::string describe_step(const Tape& tape, const Step& step) {
  const Node& node = tape.node(step.root);
  std::string text =
      node.kind == Kind::Custom
          ? node.as<CustomAttributes>().name
          : fmt::format("{} giving {}", op_name(node), array_text(info_of(0, label_of(node))));
  if (node.where && !node.where->empty()) text += " at " + *node.where;
  return text;
}

Obstacle find_obstacle(const Tape& tape, const Plan& plan, const Measure& measured) {
  const Forecast::Memory& memory = measured.memory;
  const StepId id = std::max(measured.spills ? memory.largest_stage : memory.hungriest, 0);
  const Step& step = plan.steps[id];
  const std::size_t added = memory.needs[id] - std::min(memory.needs[id], memory.first_need);
  const std::size_t own = own_bytes(tape, step) + memory.scratch[id];
  const bool is_step = measured.spills || 2 * own > added;
  const auto could_run = [&](const Step& each) {
    return own_bytes(tape, each) + memory.scratch[&each - plan.steps.data()] < memory.limit ||
           can_run_in_pieces(tape, each);
  };
  return {is_step ? Obstacle::Cause::Step : Obstacle::Cause::Waiting, is_step ? own : added - own,
          describe_step(tape, step),
          tape[step.root].kind == Kind::Custom && tape.node(step.root).subgraph() == nullptr,
          std::ranges::all_of(plan.steps, could_run) && memory.limit > 16 * memory.granule};
}

}  // namespace ferrule::detail
