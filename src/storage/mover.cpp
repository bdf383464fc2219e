#include "storage/mover.h"

#include <cstring>

#include "base/counters.h"
#include "base/sizes.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// Locked pages go back to the system only in large pieces, so this share of the limit has none.
constexpr std::size_t share_left_unlocked = 4;
constexpr std::size_t fewest_bytes_locked = 32 * kibibyte;

Request request_like(const Storage::Copy& copy, std::size_t size_bytes) {
  const Allocation& from = *copy.buffer.allocation();
  return {
      .size_bytes = size_bytes,
      .label = {from.purpose, from.holds_array ? &from.shape : nullptr, from.dtype, &from.where}};
}

}  // namespace

Buffer locked_target(const Storage::Copy& from, std::size_t size_bytes) {
  Allocator& host = Device::cpu().state().allocator;
  if (size_bytes < fewest_bytes_locked ||
      size_bytes + host.limit() / share_left_unlocked + 64 * mebibyte > host.room())
    return {};
  return host.allocate_locked(request_like(from, size_bytes),
                              from.buffer.allocation()->device->driver);
}

Storage::Copy download(const Storage::Copy& from, std::size_t size_bytes) {
  Buffer buffer = locked_target(from, size_bytes);
  if (!buffer) buffer = Device::cpu().state().allocator.allocate(request_like(from, size_bytes));
  CommandBuffer commands(from.buffer.allocation()->device->queue);
  commands.wait(from.ready);
  commands.copy(from.buffer, from.offset, buffer, 0, size_bytes);
  return {std::move(buffer), 0, commands.commit()};
}

Buffer Mover::allocate(const Device& device, const Request& request) {
  return device.state().allocator.allocate(request);
}

Buffer Mover::fetch(const Source& source, bool maps, const Label& label) {
  Buffer buffer = source.fetch(maps);
  Device::cpu().state().allocator.relabel(buffer, label);
  return buffer;
}

Buffer Mover::share(const Device& device, const Buffer& host) {
  const bool is_locked = host.allocation()->native.handle != nullptr;
  const bool may_lock = device.info().has_unified_memory || is_locked ||
                        Device::cpu().state().allocator.leave_locking(host);
  return may_lock ? share_with(device, host) : Buffer();
}

void Mover::read(const Storage::Copy& from, void* to, std::size_t size_bytes) {
  from.ready.wait();
  const Allocation& allocation = *from.buffer.allocation();
  if (allocation.host != nullptr) {
    std::memcpy(to, static_cast<const char*>(allocation.host) + from.offset, size_bytes);
    check_mapping(from.buffer);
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
