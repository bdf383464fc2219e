#include "runtime/metal/buffers.h"

#include <fmt/format.h>

#include <atomic>

#include "base/sizes.h"
#include "ferrule/error.h"
#include "runtime/metal/gpu.h"

namespace ferrule::detail::metal {
namespace {

std::atomic<Address> next_private_address{first_private_address};

/// Asking for more would abort under Metal's validation layer.
bool is_possible(std::size_t size_bytes) { return size_bytes <= the_gpu().info.max_buffer_length; }

Object new_buffer(std::size_t size_bytes, UInteger storage) {
  require_usable();
  if (!is_possible(size_bytes)) return {};
  return Object::adopt(
      selectors::new_buffer(the_gpu().device, size_bytes, storage | hazards_untracked));
}

}  // namespace

std::size_t BufferPages::granule() const { return mebibyte; }

std::optional<Address> BufferPages::reserve(std::size_t size_bytes) {
  const Pool pool;
  const bool is_shared = visibility_ == Visibility::Shared;
  Object buffer = new_buffer(size_bytes, is_shared ? storage_shared : storage_private);
  if (!buffer) return std::nullopt;
  const Address start = is_shared ? reinterpret_cast<Address>(selectors::contents(buffer))
                                  : next_private_address.fetch_add(size_bytes);
  residency_.add(buffer.get(), size_bytes, Access::ReadWrite);
  const std::lock_guard lock(mutex_);
  buffers_.emplace(start, std::move(buffer));
  return start;
}

void BufferPages::release(Address start, std::size_t /*size_bytes*/) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = buffers_.find(start);
  residency_.remove(found->second.get());
  buffers_.erase(found);
}

NativeBuffer BufferPages::buffer_at(Address address) const {
  const std::lock_guard lock(mutex_);
  const auto& [start, buffer] = *std::prev(buffers_.upper_bound(address));
  return {buffer.get(), start};
}

std::optional<LockedPages> HostViews::open(void* start, std::size_t size_bytes, Access access) {
  require_usable();
  const Pool pool;
  const std::lock_guard lock(mutex_);
  auto found = views_.find({start, size_bytes});
  if (found == views_.end()) {
    if (!is_possible(size_bytes)) return std::nullopt;
    Object buffer = Object::adopt(selectors::new_buffer_over(
        the_gpu().device, start, size_bytes, storage_shared | hazards_untracked, nullptr));
    if (!buffer) return std::nullopt;
    residency_.add(buffer.get(), size_bytes, access);
    found = views_.emplace(std::pair(start, size_bytes), View{std::move(buffer), 0}).first;
  }
  ++found->second.users;
  const auto address = reinterpret_cast<Address>(start);
  return LockedPages{address, {found->second.buffer.get(), address}};
}

void HostViews::close(void* start, std::size_t size_bytes) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = views_.find({start, size_bytes});
  if (--found->second.users != 0) return;
  residency_.remove(found->second.buffer.get());
  views_.erase(found);
}

Object new_shared_buffer(std::size_t size_bytes) {
  const Pool pool;
  if (Object buffer = new_buffer(size_bytes, storage_shared)) return buffer;
  throw OutOfMemory(
      fmt::format("out of memory on gpu:0: Metal refused a buffer of {} bytes.", size_bytes));
}

}  // namespace ferrule::detail::metal
