// Timing each dispatch on its device, for the profile and the capture.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/driver.h"

namespace ferrule::detail {

struct Recording;

struct LaunchTimes {
  double submitted_seconds = 0;                ///< By `host_seconds`.
  std::vector<std::shared_ptr<Fence>> fences;  ///< One before and one after each launch.
  bool profiled = false;                       ///< Whether the profile was on when they ran.
};

bool wants_launch_times();
std::unique_ptr<LaunchTimes> run_timed(Driver& driver, std::span<const Launch> launches);

/// For launches that have ended. A device's clock is not the host's, so a command buffer is taken
/// to start when it was submitted or when the one before it ended; `busy_until` carries that end.
void report_launch_times(DeviceId device, const Driver& driver, const Recording& recording,
                         const LaunchTimes& times, double& busy_until) noexcept;

}  // namespace ferrule::detail
