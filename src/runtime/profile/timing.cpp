#include "runtime/profile/timing.h"

#include <algorithm>

#include "base/environment.h"
#include "runtime/profile/capture.h"
#include "runtime/profile/profile.h"
#include "runtime/queue/recording.h"

namespace ferrule::detail {

bool wants_launch_times() { return profile::enabled() || is_capturing(); }

std::unique_ptr<LaunchTimes> run_timed(Driver& driver, std::span<const Launch> launches) {
  auto times = std::make_unique<LaunchTimes>();
  times->submitted_seconds = host_seconds();
  for (std::size_t i = 0; i < launches.size(); ++i) {
    times->fences.push_back(driver.fence(Timing::On));
    driver.run(launches.subspan(i, 1));
    times->fences.push_back(driver.fence(Timing::On));
  }
  times->profiled = profile::enabled();
  return times;
}

void report_launch_times(DeviceId device, const Driver& driver, const Recording& recording,
                         const LaunchTimes& times, double& busy_until) noexcept try {
  const std::vector<Launch>& launches = recording.launches;
  const Fence& origin = *times.fences.front();
  const double start = std::max(times.submitted_seconds, busy_until);
  const double length = times.fences.back()->seconds_since(origin);
  busy_until = start + length;
  if (is_capturing()) capture_command_buffer(device, start, length, launches.size());

  double previous_end = 0;
  for (std::size_t i = 0; i < launches.size(); ++i) {
    const Fence& before = *times.fences[2 * i];
    const double seconds = times.fences[2 * i + 1]->seconds_since(before);
    if (times.profiled) add_to_profile(device, driver.ceilings(), launches[i], seconds);
    if (!is_capturing()) continue;
    // The device rounds each reading; a trace's slices must still not overlap.
    const double offset = std::max(before.seconds_since(origin), previous_end);
    previous_end = std::max(offset, std::min(offset + seconds, length));
    capture_kernel(device, driver, launches[i],
                   i < recording.origins.size() ? recording.origins[i] : no_origin, start + offset,
                   previous_end - offset);
  }
} catch (const std::exception& error) {
  debug_log(std::string("kernel times were lost: ") + error.what());
}

}  // namespace ferrule::detail
