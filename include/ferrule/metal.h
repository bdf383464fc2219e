// Metal's own calls. This build has no Metal back end, so each answers as on a machine without one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "ferrule/device.h"
#include "ferrule/error.h"

namespace ferrule::metal {

/// The process's handle on the Metal device, if it has one.
std::optional<Device> device();
bool is_available();
std::optional<DeviceInfo> device_info();

enum class NaxStatus : std::uint8_t {
  On,
  NoDevice,
  Override,
  Os,
  NoLibrary,
  Generation,
  PipelineError,
};
/// Whether matrix products use the Neural Accelerators, or why not.
NaxStatus nax();

// As in memory.h, for the Metal device alone. Without one they give 0 and change nothing.
std::size_t get_active_memory();
std::size_t get_peak_memory();
std::size_t get_cache_memory();
void reset_peak_memory();
void clear_cache();
std::size_t set_memory_limit(std::size_t limit, bool relaxed = true);
std::size_t set_cache_limit(std::size_t limit);
std::size_t set_wired_limit(std::size_t limit);

/// Metal's own capture. Without the device, starting one is a BackendError.
void start_capture(const std::filesystem::path& path = {});
void stop_capture();

}  // namespace ferrule::metal
