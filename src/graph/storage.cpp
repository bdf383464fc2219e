#include "graph/storage.h"

#include <cstring>

#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// Unplaced data up to this size stays on the host as well, where reading it back is free.
constexpr std::size_t most_bytes_kept_on_host = 4096;

void read_copy(const Storage::Copy& copy, void* destination, std::size_t offset, std::size_t size) {
  copy.ready.wait();
  const Allocation& allocation = *copy.buffer.allocation();
  if (allocation.host != nullptr) {
    std::memcpy(destination, static_cast<const char*>(allocation.host) + copy.offset + offset,
                size);
  } else {
    allocation.device->driver->read(destination, allocation.address + copy.offset + offset, size);
  }
}

}  // namespace

Storage::Storage(Copy copy, std::size_t size_bytes, Placement placement)
    : size_bytes_(size_bytes), placement_(placement) {
  copies_.push_back(std::move(copy));
}

Storage::Storage(std::shared_ptr<const Source> source, std::size_t size_bytes)
    : size_bytes_(size_bytes), source_(std::move(source)), placement_(Placement::Unplaced) {}

Storage::Copy* Storage::find(DeviceId device) {
  for (Copy& copy : copies_) {
    const bool by_host = device == cpu && copy.buffer.contents() != nullptr;
    if (by_host || copy.buffer.device() == device) return &copy;
  }
  return nullptr;
}

Storage::Copy Storage::bring_to_host(const Label& label) {
  if (const Copy* copy = find(cpu)) return *copy;
  if (source_) return {source_->fetch(), 0, {}};
  Buffer buffer =
      Device::cpu().state().allocator.allocate({.size_bytes = size_bytes_, .label = label});
  read_copy(copies_.front(), buffer.contents(), 0, size_bytes_);
  return {std::move(buffer), 0, {}};
}

/// The GPU uses the host's own pages. A buffer that shares its pages is small, and is copied, which
/// is quicker than telling the GPU of them.
Storage::Copy Storage::share(const Device& device, const Label& label) {
  const Copy host = bring_to_host(label);
  if (host.buffer.allocation()->may_wire) {
    if (Buffer shared = share_with(device, host.buffer))
      return {std::move(shared), host.offset, host.ready};
  }
  if (!host.ready.done()) return upload(device, label);
  Buffer buffer = device.state().allocator.allocate({.size_bytes = size_bytes_, .label = label});
  read_copy(host, buffer.contents(), 0, size_bytes_);
  return {std::move(buffer), 0, {}};
}

Storage::Copy Storage::upload(const Device& device, const Label& label) {
  Buffer buffer = device.state().allocator.allocate(
      {.size_bytes = size_bytes_, .ordering = Ordering::QueueOrdered, .label = label});
  const Copy host = bring_to_host(label);
  CommandBuffer commands = device.command_buffer();
  commands.wait(host.ready);
  commands.copy(host.buffer, host.offset, buffer, 0, size_bytes_);
  Copy copy{std::move(buffer), 0, commands.commit()};
  if (pins_ != 0) copy.ready.wait();  // The host may write again as soon as this returns.
  return copy;
}

Storage::Copy Storage::on(const Device& device, const Label& label) {
  if (size_bytes_ == 0) return {device.wrap(nullptr, 0), 0, {}};
  const std::lock_guard lock(mutex_);
  if (Copy* found = find(device.id())) {
    const std::shared_ptr<Submission>& writer = found->ready.submission();
    if (writer && writer->has_succeeded()) found->ready = {};
    placement_ = Placement::Placed;
    return *found;
  }
  Copy copy = device.id() == cpu                 ? bring_to_host(label)
              : device.info().has_unified_memory ? share(device, label)
                                                 : upload(device, label);
  if (pins_ != 0) return copy;
  if (placement_ == Placement::Unplaced && size_bytes_ > most_bytes_kept_on_host) copies_.clear();
  placement_ = Placement::Placed;
  copies_.push_back(copy);
  return copy;
}

bool Storage::may_overwrite(DeviceId device) {
  const std::lock_guard lock(mutex_);
  const Copy* copy = find(device);
  return copy != nullptr && pins_ == 0 && is_sole_owner(copy->buffer, device);
}

bool Storage::may_export(DeviceId device) {
  const std::lock_guard lock(mutex_);
  const Copy* copy = find(device);
  return copy != nullptr && pins_ == 0 && is_sole_owner(copy->buffer, copy->buffer.device());
}

bool Storage::is_unplaced() {
  const std::lock_guard lock(mutex_);
  return placement_ == Placement::Unplaced && pins_ == 0;
}

std::optional<Storage::Copy> Storage::host_copy() {
  const std::lock_guard lock(mutex_);
  const Copy* copy = find(cpu);
  return copy != nullptr ? std::optional(*copy) : std::nullopt;
}

void Storage::wait() {
  std::unique_lock lock(mutex_);
  const SmallVector<Copy, 1> copies = copies_;
  lock.unlock();
  for (const Copy& copy : copies) copy.ready.wait();
}

void Storage::read(void* destination, std::size_t offset, std::size_t size_bytes) {
  if (size_bytes == 0) return;
  std::unique_lock lock(mutex_);
  const Copy* host = find(cpu);
  if (host == nullptr && source_ && (source_->reads_parts() || size_bytes == size_bytes_)) {
    const std::shared_ptr<const Source> source = source_;
    lock.unlock();
    return source->read(destination, offset, size_bytes);
  }
  if (copies_.empty()) copies_.push_back({source_->fetch(), 0, {}});
  const Copy copy = host != nullptr ? *host : copies_.front();
  lock.unlock();
  read_copy(copy, destination, offset, size_bytes);
}

std::shared_ptr<void> Storage::pin(const std::shared_ptr<Storage>& storage, const void* exporter,
                                   DeviceId device) {
  {
    const std::lock_guard lock(storage->mutex_);
    const Copy kept = *storage->find(device);
    storage->copies_ = {kept};
    storage->source_.reset();
    storage->exporter_ = exporter;
    ++storage->pins_;
  }
  return {nullptr, [storage](void* /*nothing*/) {
            const std::lock_guard lock(storage->mutex_);
            --storage->pins_;
          }};
}

bool Storage::is_pinned_by(const void* exporter, DeviceId device) {
  const std::lock_guard lock(mutex_);
  return pins_ != 0 && exporter_ == exporter && find(device) != nullptr;
}

}  // namespace ferrule::detail
