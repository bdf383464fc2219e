#include "plan/fit/fitting.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"
#include "base/sizes.h"
#include "plan/fit/remedies.h"
#include "plan/plan_cache.h"
#include "runtime/device_state.h"
#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

constexpr int most_rounds = 16;
constexpr int most_rounds_without_gain = 3;
/// Beyond these, the host's time and memory for the graph outweigh what is saved.
constexpr std::size_t most_added_nodes = 200'000;

/// A generous guess at what a step's kernels ask for beside its arrays.
std::size_t scratch_guess(const Tape& tape, const Step& step) {
  const Kind kind = tape[step.root].kind;
  const std::size_t copies = kind == Kind::ArgSort                           ? 8
                             : kind == Kind::Composite || kind == Kind::Sort ? 4
                                                                             : 1;
  return copies * tape.node(step.root).size_bytes() + 64 * mebibyte;
}

bool surely_fits(const Tape& tape, const Plan& plan) {
  SmallVector<EntryId, 32> inputs;
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].kind == Kind::Input) inputs.push_back(id);
  }
  return RoughNeed(tape, plan).surely_fits(tape, inputs);
}

/// The memory that is the furthest over its limit, or nearest to it.
Forecast::Memory tightest(const Tape& tape, const Plan& plan, const Premises& premises,
                          bool is_exact) {
  Forecast forecast =
      dry_run(tape, plan, premises, {.is_exact = is_exact, .streams_inputs = tape.spills()});
  const auto load = [](const Forecast::Memory& memory) {
    return static_cast<double>(memory.need) / static_cast<double>(memory.limit + 1);
  };
  return std::move(
      *std::max_element(forecast.memories.begin(), forecast.memories.end(),
                        [&](const auto& a, const auto& b) { return load(a) < load(b); }));
}

Forecast::Memory measure(const Tape& tape, const Plan& plan, const Premises& premises) {
  Forecast::Memory rough = tightest(tape, plan, premises, false);
  std::size_t scratch = 0;
  for (const Step& step : plan.steps) scratch = std::max(scratch, scratch_guess(tape, step));
  const bool is_clear = rough.need > rough.limit || rough.need + scratch <= rough.limit;
  return is_clear ? rough : tightest(tape, plan, premises, true);
}

std::size_t droppable_bytes(const Tape& tape, const Plan& plan, std::size_t limit) {
  std::vector<bool> is_wanted(tape.size());
  std::size_t total = 0;
  for (EntryId id = tape.size(); id-- > 0;) {
    if (tape[id].is_target) is_wanted[plan.value_of[id]] = true;
    const bool is_optional = plan.values[id].is_kept && may_stay_unevaluated(tape.node(id), limit);
    if (!is_wanted[id] && (is_optional || may_stay_in_file(tape, id, limit)))
      total += tape.node(id).size_bytes();
  }
  return total;
}

/// It falls when one of several equal peaks is dealt with.
std::size_t summed_excess(const Forecast::Memory& memory) {
  std::size_t total = 0;
  for (const std::size_t need : memory.needs) total += need - std::min(need, memory.limit);
  return total;
}

bool apply_remedies(Round& round) {
  const auto hungriest = [&] {
    return static_cast<StepId>(std::max_element(round.needs.begin(), round.needs.end()) -
                               round.needs.begin());
  };
  StepId step = hungriest();
  if (round.needs[step] <= round.limit) return false;
  if (!chunk_around(round, step, Chunking::IfGood))
    return rematerialize_after(round, step) || chunk_around(round, step, Chunking::AsLastResort);
  // Each layer of a model may have the same peak.
  do {
    step = hungriest();
  } while (round.needs[step] > round.limit && chunk_around(round, step, Chunking::IfGood));
  return true;
}

void rerecord(Tape& tape, Round round) {
  std::vector<Array> order;
  for (std::size_t step = 0; step < round.inserted.size(); ++step) {
    std::move(round.inserted[step].begin(), round.inserted[step].end(), std::back_inserter(order));
    const EntryId root = round.plan.steps[step].root;
    if (!round.is_replaced[root]) order.push_back(tape[root].array);
    if (!round.plan.steps[step].anchor) continue;
    for (const EntryId value : round.plan.steps[step].writes) {
      if (!round.is_replaced[value]) order.push_back(tape[value].array);
    }
  }
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].is_held && !round.is_replaced[id] &&
        round.plan.values[round.plan.value_of[id]].is_kept)
      round.anchors.push_back(tape[id].array);
  }
  tape.rerecord(std::move(order), std::move(round.anchors));
}

}  // namespace

RoughNeed::RoughNeed(const Tape& tape, const Plan& plan) {
  std::size_t scratch = 0;
  for (const Step& step : plan.steps) {
    for (const EntryId value : step.writes) bytes_ += tape.node(value).size_bytes();
    scratch = std::max(scratch, scratch_guess(tape, step));
    if (std::ranges::find(devices_, step.device) == devices_.end()) devices_.push_back(step.device);
  }
  bytes_ += scratch;
}

bool RoughNeed::has_room(const Tape& tape, std::span<const EntryId> inputs,
                         std::size_t size_bytes) const {
  return std::ranges::all_of(devices_, [&](DeviceId id) {
    const Device& device = Device::get(id);
    const DeviceId memory = memory_of(device);
    std::size_t total = size_bytes;
    for (const EntryId input : inputs) {
      const Storage& storage = *tape.node(input).storage;
      if (!storage.is_on(memory)) total += storage.size_bytes();
    }
    return total <= device.state().allocator.room();
  });
}

Round::Round(const Tape& its_tape, const Plan& its_plan, DeviceId memory,
             std::vector<std::size_t> its_needs, std::size_t its_limit)
    : tape(its_tape),
      plan(its_plan),
      limit(its_limit),
      needs(std::move(its_needs)),
      is_replaced(tape.size()),
      inserted(plan.steps.size()),
      stored_bytes_(tape.size()),
      first_steps_(plan.step_of) {
  for (StepId id = 0; id < std::ssize(plan.steps); ++id) {
    const Step& step = plan.steps[id];
    if (memory_of(Device::get(step.device)) != memory) continue;
    for (const EntryId value : step.writes) stored_bytes_[value] = tape.node(value).size_bytes();
    for (const EntryId value : step.reads) {
      if (stored_bytes_[value] != 0 || !may_stay_in_file(tape, value, limit)) continue;
      stored_bytes_[value] = tape.node(value).size_bytes();
      first_steps_[value] = id;
    }
  }
}

FittedPlan fit(Tape& tape, const Premises& premises) {
  FittedPlan result{find_or_make_plan(tape, premises.limit ? Loops::AsWritten : Loops::Rolled)};
  result.surely_fits =
      result.plan->steps.empty() || (!premises.limit && surely_fits(tape, *result.plan));
  if (result.surely_fits) return result;
  Forecast::Memory memory = measure(tape, *result.plan, premises);
  if (memory.need > memory.limit && Device::get(memory.id).in_flight() != 0) {
    Queue::settle_all();  // It may hold memory.
    memory = measure(tape, *result.plan, premises);
  }
  if (memory.need <= memory.limit) {
    const std::size_t in_use = Device::get(memory.id).state().allocator.usage().in_use;
    result.measured_bytes = memory.need - std::min(memory.need, in_use);
  }
  if (memory.need <= memory.limit || premises.is_traced || tape.has_traced_nodes()) return result;

  // Nothing helps work whose results alone are too large.
  if (!tape.spills() &&
      memory.final_use > memory.limit + droppable_bytes(tape, *result.plan, memory.limit))
    return result;

  const CapturedSpan span("plan", "fit");
  std::size_t nodes_left = most_added_nodes;
  std::size_t lowest = memory.need;
  std::size_t least_excess = summed_excess(memory);
  for (int i = 0, fruitless = 0; i < most_rounds && fruitless < most_rounds_without_gain; ++i) {
    Round round(tape, *result.plan, memory.id, std::move(memory.needs), memory.limit);
    round.nodes_left = nodes_left;
    if (!apply_remedies(round)) break;
    nodes_left = round.nodes_left;
    rerecord(tape, std::move(round));
    result = {find_or_make_plan(tape), true};
    memory = measure(tape, *result.plan, premises);
    if (debug_enabled()) {
      const Node& node = tape.node(result.plan->steps[memory.hungriest].root);
      debug_log(fmt::format("that leaves a need of {}, at {} {}, step {} of {}",
                            format_size(memory.need), op_name(node), to_string(node.shape),
                            memory.hungriest, result.plan->steps.size()));
    }
    if (memory.need <= memory.limit) break;
    const std::size_t excess = summed_excess(memory);
    const bool has_gained =
        memory.need < lowest - lowest / 64 || excess < least_excess - least_excess / 8;
    fruitless = has_gained ? 0 : fruitless + 1;
    least_excess = std::min(least_excess, excess);
    lowest = std::min(lowest, memory.need);
  }
  return result;
}

}  // namespace ferrule::detail
