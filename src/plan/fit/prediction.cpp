#include "plan/fit/prediction.h"

#include <fmt/format.h>

#include <bit>
#include <chrono>
#include <cmath>

#include "base/sizes.h"
#include "ferrule/eval.h"
#include "ferrule/function.h"
#include "plan/eval.h"
#include "plan/fit/clones.h"
#include "plan/fit/fitting.h"
#include "runtime/device_state.h"
#include "runtime/memory/holders.h"

namespace ferrule {
namespace detail {
namespace {

struct Outlook {
  /// With spilling on, its needs are those of single stages.
  Forecast forecast;
  FittedPlan fitted;

  [[nodiscard]] const Forecast::Memory* short_memory() const {
    for (const Forecast::Memory& memory : forecast.memories) {
      if (memory.need > memory.limit) return &memory;
    }
    return nullptr;
  }
};

Outlook look_ahead(std::span<const Array> arrays, bool lists_buffers,
                   std::optional<std::pair<DeviceId, std::size_t>> limit = {}) {
  Clones clones(Tape(arrays, current_fusion()), arrays);
  clones.premises.limit = limit;
  Tape tape(clones.targets, current_fusion());
  FittedPlan fitted = fit(tape, clones.premises);
  const std::shared_ptr<const Plan> plan = fitted.plan;
  const auto length = is_checking() ? Stager::Length::OneStep : Stager::Length::ManySteps;
  Outlook outlook{
      dry_run(tape, *plan, clones.premises, {length, true, false, lists_buffers, clones.targets}),
      std::move(fitted)};
  std::vector<Forecast::Memory>& memories = outlook.forecast.memories;
  if (tape.spills()) {
    const Forecast streamed =
        dry_run(tape, *plan, clones.premises, {.is_exact = true, .streams_inputs = true});
    for (std::size_t i = memories.size(); i-- > 0;) {
      Forecast::Memory& memory = memories[i];
      // What leaves a GPU goes to the host, which is first.
      if (i != 0 && memory.peak > memory.limit) memories[0].peak += memory.peak - memory.limit;
      memory.need = 0;
      for (const Forecast::Memory& other : streamed.memories) {
        if (other.id != memory.id) continue;
        memory.need = other.stage_need;
        memory.hungriest = other.largest_stage;
      }
      memory.peak = std::min(memory.peak, std::max(memory.limit, memory.need));
    }
  } else if (outlook.short_memory() != nullptr) {
    // A stage that is refused is tried again with fewer steps.
    const Forecast single =
        dry_run(tape, *plan, clones.premises, {.is_exact = true, .targets = clones.targets});
    for (std::size_t i = 0; i < memories.size(); ++i) {
      memories[i].need = single.memories[i].need;
      memories[i].hungriest = single.memories[i].hungriest;
    }
  }
  if (const Forecast::Memory* memory = outlook.short_memory();
      memory != nullptr && !outlook.fitted.obstacle && memory->hungriest >= 0)
    outlook.fitted.obstacle = find_obstacle(tape, *plan, {*memory});
  return outlook;
}

/// To within a sixteenth, unless the searches take long.
std::size_t least_limit(std::span<const Array> arrays, const Outlook& now) {
  const Forecast::Memory& memory = *now.short_memory();
  std::size_t low = memory.limit;
  std::size_t high = memory.need;
  // The best that the search has found is mostly near the least.
  std::size_t next = now.fitted.least_need > low ? now.fitted.least_need : high;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  const auto has_time = [&] {
    return high == memory.need || std::chrono::steady_clock::now() < deadline;
  };
  for (bool is_first = true; high > low + low / 24 && has_time(); is_first = false) {
    next = std::clamp(next, low + low / 48 + 1, high - high / 48);
    const Outlook outlook = look_ahead(arrays, false, {{memory.id, next}});
    const bool fits = outlook.short_memory() == nullptr;
    (fits ? high : low) = next;
    next = is_first && fits ? high - high / 26
                            : static_cast<std::size_t>(std::sqrt(static_cast<double>(low + 1)) *
                                                       std::sqrt(static_cast<double>(high)));
  }
  // Another process may use its pages a little less well.
  return round_up(high + high / 128, std::bit_floor(high / 128 + 1));
}

std::string describe(const Obstacle& obstacle) {
  const std::string size = format_size(obstacle.size_bytes);
  std::string text = fmt::format(" The op that needs the most is {}.", obstacle.op);
  switch (obstacle.cause) {
    case Obstacle::Cause::Results:
      return text + fmt::format(" The work cannot be made to fit, as its results take {}.", size);
    case Obstacle::Cause::Step:
      return text + fmt::format(" It takes {} by itself, and {}.", size,
                                obstacle.is_custom ? "a custom op is never cut into chunks"
                                                   : "cannot be cut into smaller chunks");
    case Obstacle::Cause::Waiting: break;
  }
  return text +
         fmt::format(" Beside it wait {} that can be neither chunked nor computed again.", size);
}

}  // namespace

std::optional<OutOfMemory> with_advice(const OutOfMemory& error, std::span<const Array> arrays) {
  const std::string_view verdict = " would do.";
  std::string text = error.what();
  if (text.ends_with(verdict)) return error;  // It comes from an eval within this one.
  const Outlook now = look_ahead(arrays, false);
  const Forecast::Memory* memory = now.short_memory();
  if (memory == nullptr) return std::nullopt;
  if (const std::optional<Obstacle>& obstacle = now.fitted.obstacle) {
    text += describe(*obstacle);
    if (obstacle->spilling_helps && !memory::is_spilling())
      text += " It would run with spilling on (--spill, FERRULE_SPILL=1).";
  }
  const std::size_t least = least_limit(arrays, now);
  return OutOfMemory(fmt::format("{} A limit of {} ({} bytes) on {}{}", text, format_size(least),
                                 least, to_string(memory->id), verdict));
}

}  // namespace detail

memory::Prediction memory::predict(std::span<const Array> arrays, DeviceId device) {
  const Device& handle = Device::get(device);
  detail::Queue::settle_all();
  detail::Outlook outlook = detail::look_ahead(arrays, true);
  Prediction prediction;
  prediction.fits =
      outlook.short_memory() == nullptr ||
      (is_spilling() && outlook.fitted.obstacle && outlook.fitted.obstacle->spilling_helps);
  prediction.host_peak = outlook.forecast.memories.front().peak;
  for (detail::Forecast::Memory& memory : outlook.forecast.memories) {
    if (memory.id != detail::memory_of(handle)) continue;
    prediction.peak = memory.peak;
    prediction.largest = std::move(memory.largest);
    return prediction;
  }
  prediction.peak = active_memory(device);  // The work does not touch it.
  prediction.largest = snapshot(device);
  prediction.largest.resize(std::min(prediction.largest.size(), detail::most_buffers_listed));
  return prediction;
}

}  // namespace ferrule
