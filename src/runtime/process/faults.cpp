#include "runtime/process/faults.h"

#include <array>
#include <atomic>
#include <mutex>

#include "ferrule/error.h"

namespace ferrule {
namespace {

struct Schedule {
  std::atomic<bool> armed{false};
  std::uint64_t to_pass = 0;
  std::uint64_t to_fail = 0;
  std::uint64_t failed = 0;
};

std::mutex schedules_mutex;
std::array<Schedule, 3> schedules;

Schedule& schedule_of(faults::Site site) { return schedules[static_cast<std::size_t>(site)]; }

}  // namespace

void faults::inject(Site site, std::uint64_t nth, std::uint64_t count) {
  if (nth == 0) throw InvalidArgument("faults::inject: events are counted from 1.");
  const std::lock_guard lock(schedules_mutex);
  Schedule& schedule = schedule_of(site);
  schedule.to_pass = nth - 1;
  schedule.to_fail = count;
  schedule.failed = 0;
  schedule.armed = count != 0;
}

std::uint64_t faults::injected(Site site) {
  const std::lock_guard lock(schedules_mutex);
  return schedule_of(site).failed;
}

void faults::clear() {
  const std::lock_guard lock(schedules_mutex);
  for (Schedule& schedule : schedules) schedule.armed = false;
}

bool detail::should_fail(faults::Site site) noexcept {
  Schedule& schedule = schedule_of(site);
  if (!schedule.armed.load(std::memory_order_relaxed)) return false;
  const std::lock_guard lock(schedules_mutex);
  if (!schedule.armed) return false;
  if (schedule.to_pass != 0) {
    --schedule.to_pass;
    return false;
  }
  schedule.armed = ++schedule.failed < schedule.to_fail;
  return true;
}

}  // namespace ferrule
