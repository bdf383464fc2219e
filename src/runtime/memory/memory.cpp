// The memory functions that name a device, on the process's handle for it.
#include "ferrule/memory.h"

#include "base/sizes.h"
#include "base/system.h"
#include "runtime/device_state.h"

namespace ferrule::memory {

std::size_t physical_memory() { return detail::physical_memory(); }

MemoryStats stats(DeviceId device) { return Device::get(device).memory(); }
std::size_t active_memory(DeviceId device) { return stats(device).active_with_mapped; }
std::size_t peak_memory(DeviceId device) { return stats(device).peak_with_mapped; }
void reset_peak_memory(DeviceId device) { Device::get(device).reset_peak_memory(); }
std::size_t cache_memory(DeviceId device) { return stats(device).cache; }
void clear_cache(DeviceId device) { Device::get(device).clear_cache(); }

std::size_t set_memory_limit(std::size_t limit, bool relaxed, DeviceId device) {
  return Device::get(device).set_memory_limit(limit, relaxed);
}

std::size_t set_cache_limit(std::size_t limit, DeviceId device) {
  return Device::get(device).set_cache_limit(limit);
}

std::size_t set_wired_limit(std::size_t limit, DeviceId device) {
  return Device::get(device).set_wired_limit(limit);
}

std::vector<BufferInfo> snapshot(DeviceId device) {
  return Device::get(device).state().allocator.snapshot();
}

bool can_wire(DeviceId device) { return Device::get(device).can_wire(); }

LimitScope::LimitScope(std::size_t limit, bool relaxed, DeviceId device)
    : device_(device),
      was_relaxed_(Device::get(device).state().allocator.is_relaxed()),
      previous_(set_memory_limit(limit, relaxed, device)) {}

LimitScope::~LimitScope() { set_memory_limit(previous_, was_relaxed_, device_); }

std::size_t parse_size(std::string_view text, DeviceId device) {
  return detail::parse_size(text, Device::get(device).info().memory_size);
}

std::string format_size(std::size_t size_bytes) { return detail::format_size(size_bytes); }

}  // namespace ferrule::memory
