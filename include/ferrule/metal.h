// Metal's own calls. Each also answers on a machine that has no Metal device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "ferrule/device.h"
#include "ferrule/error.h"

namespace ferrule::metal {

/// The process's handle on the Metal device, if it has one.
std::optional<Device> device();
/// True on Apple silicon with macOS 14 or later.
bool is_available();
/// Empty if it is available.
std::string unavailable_reason();
std::optional<DeviceInfo> device_info();

enum class NaxStatus : std::uint8_t {
  On,
  NoDevice,
  Override,       ///< FERRULE_NAX is off.
  Os,             ///< Older than macOS 26.2.
  NoLibrary,      ///< Built without the kernels. Every build has them at present.
  Generation,     ///< The GPU has none, and FERRULE_NAX is not on.
  PipelineError,  ///< The kernel failed to build, and the ordinary one has taken over.
};
/// Whether matrix products use the Neural Accelerators, or why not.
NaxStatus nax();

/// The source of the kernels that `Device::pipeline` offers, to compile into a ferrule.metallib for
/// FERRULE_KERNEL_LIBRARY. It needs no device.
std::string library_source();

// These order a command buffer against an application's own Metal work, by its MTLSharedEvent.
/// Holds back what is recorded after it until the event has reached `value`.
void wait_for_event(CommandBuffer& commands, void* event, std::uint64_t value);
/// Signals when all before it is done, and also if the command buffer fails.
void signal_event(CommandBuffer& commands, void* event, std::uint64_t value);

// As in memory.h, for the Metal device. Without one they give 0 and change nothing.
std::size_t get_active_memory();
std::size_t get_peak_memory();
std::size_t get_cache_memory();
void reset_peak_memory();
void clear_cache();
std::size_t set_memory_limit(std::size_t limit, bool relaxed = true);
std::size_t set_cache_limit(std::size_t limit);
std::size_t set_wired_limit(std::size_t limit);

/// Metal's own capture: to a new .gputrace, which needs MTL_CAPTURE_ENABLED=1 at launch, or with no
/// path to Xcode. Without the device, starting one is a BackendError.
void start_capture(const std::filesystem::path& path = {});
void stop_capture();

}  // namespace ferrule::metal
