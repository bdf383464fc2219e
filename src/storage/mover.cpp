#include "storage/mover.h"

#include <cstring>

#include "base/counters.h"
#include "runtime/device_state.h"

namespace ferrule::detail {

Buffer Mover::allocate(const Device& device, const Request& request) {
  return device.state().allocator.allocate(request);
}

Buffer Mover::fetch(const Source& source, bool maps, const Label& label) {
  Buffer buffer = source.fetch(maps);
  Device::cpu().state().allocator.relabel(buffer, label);
  return buffer;
}

Buffer Mover::share(const Device& device, const Buffer& host) { return share_with(device, host); }

void Mover::read(const Storage::Copy& from, void* to, std::size_t size_bytes) {
  from.ready.wait();
  const Allocation& allocation = *from.buffer.allocation();
  if (allocation.host != nullptr) {
    std::memcpy(to, static_cast<const char*>(allocation.host) + from.offset, size_bytes);
  } else {
    allocation.device->driver->read(to, allocation.address + from.offset, size_bytes);
  }
}

Submitted Mover::upload(const Device& device, const Storage::Copy& from, const Buffer& to) {
  CommandBuffer commands = device.command_buffer();
  commands.wait(from.ready);
  commands.copy(from.buffer, from.offset, to, 0, to.size());
  return commands.commit();
}

void Mover::count_fetched(std::size_t size_bytes) { bytes_fetched.add(size_bytes); }

}  // namespace ferrule::detail
