#include "ferrule/metal.h"

namespace ferrule::metal {
namespace {

MemoryStats stats() { return is_available() ? device()->memory() : MemoryStats{}; }

}  // namespace

std::optional<Device> device() {
  // Only CUDA has a driver, and asking must not open it.
  return std::nullopt;
}

bool is_available() { return device().has_value(); }

std::optional<DeviceInfo> device_info() {
  if (!is_available()) return std::nullopt;
  return device()->info();
}

NaxStatus nax() { return is_available() ? NaxStatus::NoLibrary : NaxStatus::NoDevice; }

std::size_t get_active_memory() { return stats().active_with_mapped; }
std::size_t get_peak_memory() { return stats().peak_with_mapped; }
std::size_t get_cache_memory() { return stats().cache; }

void reset_peak_memory() {
  if (is_available()) device()->reset_peak_memory();
}

void clear_cache() {
  if (is_available()) device()->clear_cache();
}

std::size_t set_memory_limit(std::size_t limit, bool relaxed) {
  return is_available() ? device()->set_memory_limit(limit, relaxed) : 0;
}

std::size_t set_cache_limit(std::size_t limit) {
  return is_available() ? device()->set_cache_limit(limit) : 0;
}

std::size_t set_wired_limit(std::size_t limit) {
  return is_available() ? device()->set_wired_limit(limit) : 0;
}

void start_capture(const std::filesystem::path& /*path*/) {
  throw BackendError(
      "a Metal capture needs a Metal device, and there is none. A .json capture works everywhere.");
}

void stop_capture() {}

}  // namespace ferrule::metal
