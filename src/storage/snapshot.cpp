// Copying a storage that another program may write to. See Note [Writable views].
#include <cstring>

#include "runtime/device_state.h"
#include "storage/storage.h"

namespace ferrule::detail {

std::shared_ptr<Storage> Storage::snapshot(std::size_t offset, std::size_t size_bytes,
                                           const Label& label) {
  std::unique_lock lock(mutex_);
  const Copy source = copies_.front();
  const bool is_whole = size_bytes == size_bytes_;
  std::shared_ptr<Storage> result = is_whole ? last_snapshot_ : nullptr;
  lock.unlock();

  if (source.buffer.contents() == nullptr) {
    const Device& device = Device::get(source.buffer.device());
    Buffer buffer = device.state().allocator.allocate({size_bytes, Ordering::QueueOrdered, label});
    CommandBuffer commands = device.command_buffer();
    commands.copy(source.buffer, source.offset + offset, buffer, 0, size_bytes);
    commands.commit(Commit::WillWait).wait();  // The next write may come on any stream.
    return make_storage(Copy{std::move(buffer), 0, {}}, size_bytes);
  }

  // Many ops on bytes that have not changed share one copy.
  const char* bytes = static_cast<const char*>(source.buffer.contents()) + source.offset + offset;
  if (const std::optional<Copy> last = result ? result->host_copy() : std::nullopt;
      last && std::memcmp(last->buffer.contents(), bytes, size_bytes) == 0)
    return result;
  Buffer buffer =
      Device::cpu().state().allocator.allocate({.size_bytes = size_bytes, .label = label});
  std::memcpy(buffer.contents(), bytes, size_bytes);
  result = make_storage(Copy{std::move(buffer), 0, {}}, size_bytes);
  std::shared_ptr<Storage> replaced;
  lock.lock();
  if (is_whole && pins_ != 0) replaced = std::exchange(last_snapshot_, result);
  lock.unlock();
  return result;
}

}  // namespace ferrule::detail
