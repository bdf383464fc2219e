#include <fmt/format.h>

#include "ferrule/metal.h"
#include "ferrule/metal_import.h"
#include "runtime/device_state.h"
#include "runtime/metal/buffers.h"
#include "runtime/metal/gpu.h"

namespace ferrule::metal {

using namespace detail::metal;

Buffer import_buffer(void* native, std::size_t offset, std::size_t size_bytes,
                     std::function<void()> on_release) {
  if (!is_available())
    throw BackendError(
        fmt::format("import_buffer: there is no Metal device: {}.", unavailable_reason()));
  if (native == nullptr) throw InvalidArgument("import_buffer: the buffer is nil.");
  const Pool pool;
  auto held = std::make_shared<const Object>(Object::retain(static_cast<Id>(native)));
  if (const std::size_t whole = selectors::length(*held);
      offset > whole || size_bytes > whole - offset)
    throw InvalidArgument(fmt::format("import_buffer: {} bytes from {} on pass its length of {}.",
                                      size_bytes, offset, whole));

  // See Note [Addresses on Metal].
  const bool is_shared = selectors::storage_mode(*held) == storage_shared;
  const detail::Address start = is_shared
                                    ? reinterpret_cast<detail::Address>(selectors::contents(*held))
                                    : detail::metal::first_private_address;
  const Device gpu = *device();
  auto allocation = std::make_unique<detail::Allocation>();
  allocation->device = gpu.state().share();
  allocation->address = start + offset;
  allocation->host = is_shared ? reinterpret_cast<void*>(start + offset) : nullptr;
  allocation->size = size_bytes;
  allocation->native = {native, start};
  allocation->on_release = [held, then = std::move(on_release)] {
    if (then) then();
  };
  Buffer theirs(allocation.release());
  if (is_shared) return theirs;

  Buffer copy = gpu.alloc_shared(size_bytes);
  CommandBuffer commands = gpu.command_buffer();
  commands.copy(theirs, 0, copy, 0, size_bytes);
  commands.commit().wait();
  return copy;
}

}  // namespace ferrule::metal
