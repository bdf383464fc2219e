#include "plan/fit/fitting.h"

#include <algorithm>
#include <cmath>

#include "graph/file_parts.h"
#include "plan/fit/pieces.h"
#include "plan/fit/search.h"
#include "plan/plan_cache.h"
#include "runtime/device_state.h"
#include "runtime/profile/capture.h"
#include "storage/eviction.h"

namespace ferrule::detail {
namespace {

constexpr double rungs_in_a_doubling = 4;
/// Lower rungs are tried until there are so many, and they have taken about a second.
constexpr int fewest_rungs_tried = 2;
constexpr std::int64_t most_effort = 500'000;

bool surely_fits(const Tape& tape, const Plan& plan) {
  SmallVector<EntryId, 32> inputs;
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (tape[id].kind == Kind::Input) inputs.push_back(id);
  }
  const RoughNeed need(tape, plan);
  return need.surely_fits(tape, inputs) || (tape.spills() && need.surely_streams(tape, plan));
}

/// What the eval adds for good, whatever is done.
std::size_t result_bytes(const Tape& tape, const Plan& plan, const Forecast::Memory& memory) {
  if (tape.spills()) return 0;
  std::vector<bool> is_wanted(tape.size());
  std::size_t spared = memory.first_use;
  for (EntryId id = tape.size(); id-- > 0;) {
    if (tape[id].is_target) is_wanted[plan.value_of[id]] = true;
    const bool is_optional = tape[id].kind == Kind::Input
                                 ? tape[id].is_held && can_be_read_in_parts(tape.node(id))
                                 : plan.values[id].is_kept && !is_wanted[id];
    if (is_optional) spared += tape.node(id).size_bytes();
  }
  return memory.final_use - std::min(memory.final_use, spared);
}

/// Within a longer stage, a step may overwrite what it could not by itself.
std::size_t lowest_peak(const Tape& tape, const Plan& plan, const Premises& premises,
                        const Forecast::Memory& memory) {
  if (tape.spills()) return memory.peak;
  const Forecast staged = dry_run(tape, plan, premises, {.length = Stager::Length::ManySteps});
  return std::min(memory.peak,
                  std::ranges::find(staged.memories, memory.id, &Forecast::Memory::id)->peak);
}

/// The first finding that fits, or else the one that comes nearest. Null if there is no rung.
std::shared_ptr<const Finding> descend(const Search& search, const Forecast::Memory& memory,
                                       std::size_t floor) {
  std::shared_ptr<const Finding> best;
  std::int64_t effort = 0;
  double rung =
      std::floor(std::log2(static_cast<double>(memory.room() - floor)) * rungs_in_a_doubling);
  for (int tried = 0;
       tried < fewest_rungs_tried || effort < share_of_effort(most_effort, memory.room());
       ++tried, --rung) {
    const auto slack = static_cast<std::size_t>(std::exp2(rung / rungs_in_a_doubling));
    if (slack < std::max(memory.granule, floor / 64)) break;
    std::shared_ptr<const Finding> finding = search.within(floor + slack);
    if (finding->is_exact && finding->need <= memory.room()) return finding;
    effort += finding->effort;
    if (!best || finding->need < best->need) best = std::move(finding);
  }
  return best;
}

FittedPlan search_for_fit(Tape& tape, FittedPlan result, const Premises& premises,
                          const Measure& measured) {
  const CapturedSpan span("plan", "fit");
  const Forecast::Memory& memory = measured.memory;
  const std::size_t floor = result_bytes(tape, *result.plan, memory);
  const std::shared_ptr<const Finding> found =
      floor < memory.room() ? descend(Search(tape, result.plan, premises, memory), memory, floor)
                            : nullptr;
  const bool fits = found && found->is_exact && found->need <= memory.room();
  if (!(fits && found->has_remedies) && measured.least_need() <= memory.limit) {
    result.measured_bytes = memory.room();  // Eviction alone is to make room.
    return result;
  }

  result.least_need = measured.least_need();
  const bool is_lower =
      found && found->graph && memory.first_need + found->need < result.least_need;
  if (is_lower) result.least_need = memory.first_need + found->need;
  if (!fits) {
    const Obstacle as_written = find_obstacle(tape, *result.plan, measured);
    result.obstacle = is_lower && found->obstacle ? found->obstacle : as_written;
    // Pieces are cut from the graph as it was written.
    result.obstacle->spilling_helps |= as_written.spilling_helps;
    if (!found && floor != 0)
      std::tie(result.obstacle->cause, result.obstacle->size_bytes) =
          std::pair(Obstacle::Cause::Results, floor);
    result.short_memory = memory.id;
    result.added_bytes = lowest_peak(tape, *result.plan, premises, memory) - memory.first_use;
    if (!is_lower || !Device::get(memory.id).state().allocator.is_relaxed()) return result;
  }
  found->graph->apply_to(tape);
  result.plan = find_or_make_plan(tape);
  result.is_rewritten = true;
  if (!fits) return result;
  result.measured_bytes = found->need + memory.first_need - memory.first_use;
  result.ample_bytes = std::min(memory.need, memory.limit + memory.room() / 4) - memory.first_use;
  return result;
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

bool RoughNeed::surely_streams(const Tape& tape, const Plan& plan) const {
  std::size_t most = 0;
  for (const Step& step : plan.steps) {
    std::size_t total = 0;
    for (const EntryId value : step.reads) {
      if (tape[value].kind == Kind::Input) total += tape.node(value).storage->size_bytes();
    }
    most = std::max(most, total);
  }
  return std::ranges::all_of(devices_, [&](DeviceId id) {
    const Device& device = Device::get(id);
    return bytes_ + most <= device.state().allocator.room() + movable_bytes(memory_of(device));
  });
}

FittedPlan fit(Tape& tape, const Premises& premises) {
  FittedPlan result{find_or_make_plan(tape, premises.limit ? Loops::AsWritten : Loops::Rolled)};
  result.surely_fits =
      result.plan->steps.empty() || (!premises.limit && surely_fits(tape, *result.plan));
  if (result.surely_fits) return result;
  Measure measured = measure(tape, *result.plan, premises);
  const Forecast::Memory& memory = measured.memory;
  if (memory.need > memory.limit && !tape.spills() && Device::get(memory.id).in_flight() != 0) {
    Queue::settle_all();  // It may hold memory.
    measured = measure(tape, *result.plan, premises);
  }
  if (memory.need <= memory.limit)
    result.measured_bytes = memory.need - std::min(memory.need, memory.first_use);
  if (memory.need <= memory.limit || tape.has_traced_nodes()) return result;
  return search_for_fit(tape, std::move(result), premises, measured);
}

void give_up_early(const Tape& tape, const FittedPlan& fitted) {
  if (tape.spills()) {
    if (fitted.obstacle->spilling_helps) ask_for_pieces(tape, *fitted.plan, fitted.short_memory);
    return;
  }
  // The host may yet run a loop's turns as evals, each of which is fitted.
  const auto is_loop = [&](const Step& step) { return tape.node(step.root).subgraph() != nullptr; };
  Allocator& allocator = Device::get(fitted.short_memory).state().allocator;
  if (allocator.is_relaxed() || std::ranges::any_of(fitted.plan->steps, is_loop) ||
      fitted.added_bytes <= allocator.room())
    return;
  // The allocator refuses it in its own words, unless room has been made meanwhile.
  try {
    allocator.allocate(
        {fitted.added_bytes, Ordering::QueueOrdered, {"an eval's arrays at their peak"}});
  } catch (const OutOfMemory& error) {
    throw RefusedEarly{error};
  }
}

}  // namespace ferrule::detail
