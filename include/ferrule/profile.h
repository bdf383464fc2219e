// Seeing the work: a profile of kernels, and traces.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "ferrule/device_id.h"

namespace ferrule {
namespace profile {

struct Entry {
  std::string kernel;
  std::uint64_t dispatches = 0;
  double seconds = 0;
  DeviceId device;
  std::uint64_t bytes = 0;  ///< The sum of the dispatches' `Work`.
  std::uint64_t flops = 0;
  /// The least time that the device's ceilings allow for that work, over `seconds`; 0 if unknown.
  double share_of_ceiling = 0;
};

/// FERRULE_PROFILE turns it on from the start, and prints the table at exit.
bool enabled();
/// While it is on, each dispatch is timed alone on its device. Returns the previous setting.
bool enable(bool on = true);
/// Waits for work in flight. The most expensive kernel comes first.
std::vector<Entry> report();
/// The report as text, with rates.
std::string table();
void reset();

}  // namespace profile

/// Records kernels, command buffers, compiles and memory counters of every device into a new
/// `.json` file, as a Chrome trace that Perfetto opens. A `.html` file gets a report that stands
/// alone: memory over time, what was alive at the peak, and the kernels. A path that exists, or a
/// second start, is an error.
void start_capture(const std::filesystem::path& path);
/// Waits for work in flight and completes the file. Does nothing if there is no capture.
void stop_capture();

}  // namespace ferrule
