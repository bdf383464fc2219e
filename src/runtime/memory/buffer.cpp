#include "ferrule/buffer.h"

#include "runtime/device_state.h"
#include "runtime/memory/allocation.h"
#include "runtime/memory/file.h"

namespace ferrule {

using detail::Allocation;

Buffer::Buffer(const Buffer& other) noexcept : allocation_(other.allocation_) {
  if (allocation_ != nullptr) allocation_->references.fetch_add(1, std::memory_order_relaxed);
}

void Buffer::release() noexcept {
  if (allocation_->references.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
  if (allocation_->kind == Allocation::Kind::Block ||
      allocation_->kind == Allocation::Kind::Mapping) {
    return allocation_->device->allocator.free(allocation_);
  }
  const std::unique_ptr<Allocation> last(allocation_);
  if (last->on_release) last->on_release();
}

std::size_t Buffer::size() const noexcept { return allocation_->size; }
DeviceId Buffer::device() const noexcept { return allocation_->device->id; }
bool Buffer::is_read_only() const noexcept {
  return allocation_->access == detail::Access::ReadOnly;
}
void* Buffer::contents() const noexcept { return allocation_->host; }
void* Buffer::native_handle() const noexcept {
  if (allocation_->device->info.backend == Backend::Metal) return allocation_->native.handle;
  return reinterpret_cast<void*>(allocation_->address);
}
std::size_t Buffer::native_offset() const noexcept {
  return allocation_->native.handle == nullptr ? 0
                                               : allocation_->address - allocation_->native.start;
}

void Buffer::upload(const void* source, std::size_t size_bytes, std::size_t offset) const {
  CommandBuffer commands(allocation_->device->queue);
  // It is only read.
  const Buffer host = Device::cpu().wrap(const_cast<void*>(source), size_bytes);
  commands.copy(host, 0, *this, offset, size_bytes);
  commands.commit(Commit::WillWait).wait();
}

void Buffer::download(void* destination, std::size_t size_bytes, std::size_t offset) const {
  CommandBuffer commands(allocation_->device->queue);
  commands.copy(*this, offset, Device::cpu().wrap(destination, size_bytes), 0, size_bytes);
  commands.commit(Commit::WillWait).wait();
}

void detail::check_mapping(const Buffer& buffer) {
  const Allocation& allocation = *buffer.allocation();
  const Allocation& pages = allocation.viewed ? *allocation.viewed.allocation() : allocation;
  if (pages.tensor_file) pages.tensor_file->check_mapping();
}

bool detail::is_sole_owner(const Buffer& buffer, DeviceId device) {
  const Allocation& allocation = *buffer.allocation();
  const Allocation* viewed = allocation.viewed.allocation();
  const Allocation::Kind kind = viewed == nullptr ? allocation.kind : viewed->kind;
  const bool owns_memory =
      (kind == Allocation::Kind::Block || kind == Allocation::Kind::Simulated) &&
      (viewed == nullptr ||
       (viewed->references == 1 && viewed->last_use <= viewed->device->queue->completed()));
  return owns_memory && allocation.device.get() == &Device::get(device).state() &&
         owner_count(allocation) == 1;
}

}  // namespace ferrule
