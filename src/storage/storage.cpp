#include "storage/storage.h"

#include <cstring>

#include "base/counters.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

DeviceId memory_of(const Buffer& buffer) {
  return buffer.contents() != nullptr ? cpu : buffer.device();
}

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

/// The owner of the part keeps the whole alive.
class PartSource final : public Source {
 public:
  PartSource(Storage& whole, std::size_t offset, std::size_t size_bytes)
      : whole_(whole), offset_(offset), size_bytes_(size_bytes) {}

  [[nodiscard]] std::size_t size_bytes() const override { return size_bytes_; }
  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    whole_.read(destination, offset_ + offset, size_bytes);
  }

 private:
  Storage& whole_;
  std::size_t offset_;
  std::size_t size_bytes_;
};

Storage::Copy download(const Storage::Copy& copy, std::size_t size_bytes) {
  const Allocation& from = *copy.buffer.allocation();
  const Label label{from.purpose, from.holds_array ? &from.shape : nullptr, from.dtype,
                    &from.where};
  Buffer buffer =
      Device::cpu().state().allocator.allocate({.size_bytes = size_bytes, .label = label});
  CommandBuffer commands(from.device->queue);
  commands.wait(copy.ready);
  commands.copy(copy.buffer, copy.offset, buffer, 0, size_bytes);
  return {std::move(buffer), 0, commands.commit()};
}

}  // namespace

class Storage::Visit {
 public:
  explicit Visit(Storage& storage) : storage_(storage), lock_(storage.mutex_) { begin(); }
  /// Gives up at once if anyone has it.
  Visit(Storage& storage, std::try_to_lock_t /*tag*/)
      : storage_(storage), lock_(storage.mutex_, std::defer_lock) {
    if (!storage.is_visited_.load(std::memory_order_relaxed) && lock_.try_lock()) begin();
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    if (!lock_) return;
    storage_.note_places();
    storage_.is_visited_.store(false, std::memory_order_relaxed);
  }

  explicit operator bool() const { return lock_.owns_lock(); }

 private:
  void begin() { storage_.is_visited_.store(true, std::memory_order_relaxed); }

  Storage& storage_;
  std::unique_lock<std::mutex> lock_;
};

Storage::Storage(Copy copy, std::size_t size_bytes, Placement placement)
    : size_bytes_(size_bytes), placement_(placement) {
  copies_.push_back(std::move(copy));
  note_places();
}

Storage::Storage(std::shared_ptr<const Source> source, std::size_t size_bytes)
    : size_bytes_(size_bytes), source_(std::move(source)), placement_(Placement::Unplaced) {
  note_places();
}

void Storage::note_places() {
  std::uint64_t places = source_ ? source_bit : 0;
  for (const Copy& copy : copies_) places |= bit_of(memory_of(copy.buffer));
  places_.store(places, std::memory_order_release);
}

Storage::Copy* Storage::find(DeviceId device) {
  for (Copy& copy : copies_) {
    const bool by_host = device == cpu && copy.buffer.contents() != nullptr;
    if (by_host || copy.buffer.device() == device) return &copy;
  }
  return nullptr;
}

Storage::Copy Storage::readable(const Copy& copy) const {
  if (source_ && memory_of(copy.buffer) == cpu) source_->check_mapping();
  return copy;
}

Storage::Copy Storage::bring_to_host(const Label& label) {
  if (const Copy* copy = find(cpu)) return readable(*copy);
  if (source_) {
    Buffer buffer = source_->fetch();
    const bool is_mapped = buffer.allocation()->kind == Allocation::Kind::Mapping;
    Device::cpu().state().allocator.relabel(
        buffer, {is_mapped || placement_ == Placement::Unplaced ? "load" : label.purpose,
                 label.shape, label.dtype, label.where});
    return {std::move(buffer), 0, {}};
  }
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

/// A streamed array stays on the host as well, page-locked, from where it comes several times as
/// fast and with no wait for the host.
Storage::Copy Storage::host_copy_to_upload(const Device& device, const Label& label) {
  Copy host = bring_to_host(label);
  if (!history.is_streamed() || pins_ != 0) return host;
  if (find(cpu) == nullptr) copies_.push_back(host);
  placement_ = Placement::Placed;
  if (!locked_ && host.buffer.allocation()->may_wire) locked_ = share_with(device, host.buffer);
  if (locked_ && locked_.device() == device.id()) host.buffer = locked_;
  return host;
}

Storage::Copy Storage::upload(const Device& device, const Label& label) {
  const std::uint64_t evictions = evictions_by_thread();
  Buffer buffer = device.state().allocator.allocate(
      {.size_bytes = size_bytes_, .ordering = Ordering::QueueOrdered, .label = label});
  if (evictions_by_thread() != evictions) history.mark_streamed();
  const Copy host = host_copy_to_upload(device, label);
  CommandBuffer commands = device.command_buffer();
  commands.wait(host.ready);
  commands.copy(host.buffer, host.offset, buffer, 0, size_bytes_);
  Copy copy{std::move(buffer), 0, commands.commit()};
  if (pins_ != 0) copy.ready.wait();  // The host may write again as soon as this returns.
  return copy;
}

void Storage::keep(Copy copy) {
  if (placement_ == Placement::Unplaced && size_bytes_ > most_bytes_kept_on_host) copies_.clear();
  placement_ = Placement::Placed;
  copies_.push_back(std::move(copy));
}

Storage::Copy Storage::on(const Device& device, const Label& label) {
  if (size_bytes_ == 0) return {device.wrap(nullptr, 0), 0, {}};
  const Visit visit(*this);
  if (Copy* found = find(device.id())) {
    const std::shared_ptr<Submission>& writer = found->ready.submission();
    if (writer && writer->has_succeeded()) found->ready = {};
    placement_ = Placement::Placed;
    return readable(*found);
  }
  const std::uint64_t evictions = evictions_by_thread();
  Copy copy = device.id() == cpu                 ? bring_to_host(label)
              : device.info().has_unified_memory ? share(device, label)
                                                 : upload(device, label);
  bytes_fetched.add(size_bytes_);
  if (pins_ == 0) keep(copy);
  if (evictions_by_thread() != evictions && memory_of(device) == cpu) history.mark_streamed();
  return copy;
}

std::optional<Storage::Copy> Storage::fetch_ahead(const Device& device, CommandBuffer& commands,
                                                  const Label& label) {
  const Visit visit(*this);
  const Copy* host = find(cpu);
  if (host == nullptr && source_) source_->expect();
  if (find(device.id()) != nullptr || !locked_ || locked_.device() != device.id())
    return std::nullopt;
  const std::shared_ptr<Submission>& writer = host->ready.submission();
  if (writer && !writer->has_succeeded()) return std::nullopt;
  Buffer buffer = device.state().allocator.allocate(
      {.size_bytes = size_bytes_, .ordering = Ordering::QueueOrdered, .label = label});
  commands.dispatch(device.state().driver->side_copy_pipeline(), {}, {},
                    {Arg::write(buffer), Arg::read(locked_, host->offset), Arg::value(size_bytes_)},
                    {2 * size_bytes_, 0});
  bytes_fetched.add(size_bytes_);
  return Copy{std::move(buffer), 0, {}};
}

void Storage::adopt(Copy copy) {
  const Visit visit(*this);
  if (pins_ == 0 && find(copy.buffer.device()) == nullptr) keep(std::move(copy));
}

const Allocation* Storage::own_allocation(DeviceId memory) {
  const Allocation* counted = nullptr;
  std::uint64_t references = 0;
  bool has_other_owner = false;
  const auto count = [&](const Buffer& buffer) {
    if (!buffer || memory_of(buffer) != memory) return;
    const Allocation& allocation = *buffer.allocation();
    counted = allocation.viewed ? allocation.viewed.allocation() : &allocation;
    has_other_owner |= allocation.viewed && owner_count(allocation) > 1;
    ++references;
  };
  for (const Copy& copy : copies_) count(copy.buffer);
  count(locked_);
  const bool is_own = counted != nullptr && counted->kind != Allocation::Kind::Foreign &&
                      !has_other_owner && owner_count(*counted) <= references;
  return is_own && pins_ == 0 ? counted : nullptr;
}

bool Storage::evict(DeviceId memory) {
  const Visit visit(*this, std::try_to_lock);
  if (!visit || own_allocation(memory) == nullptr) return false;
  if (!is_backed(memory)) {
    const Copy last = *find(memory);
    if (memory != cpu) {
      copies_.push_back(download(last, size_bytes_));
    } else {
      try {
        last.ready.wait();
      } catch (const Error&) {
        return false;  // It must keep its error.
      }
      source_ = spilled_source(static_cast<const char*>(last.buffer.contents()) + last.offset,
                               size_bytes_);
    }
    bytes_spilled.add(size_bytes_);
  }
  if (memory == cpu) locked_ = {};
  while (const Copy* copy = find(memory)) copies_.erase(copy);
  history.mark_streamed();
  return true;
}

std::size_t Storage::evictable_bytes(DeviceId memory) {
  const std::lock_guard lock(mutex_);
  const Allocation* allocation = own_allocation(memory);
  return allocation != nullptr ? allocation->counted : 0;
}

SmallVector<Storage::Holding, 2> Storage::holdings() {
  const std::lock_guard lock(mutex_);
  SmallVector<Holding, 2> found;
  for (const Copy& copy : copies_) {
    const DeviceId memory = memory_of(copy.buffer);
    if (&copy != find(memory)) continue;
    const Allocation* own = own_allocation(memory);
    found.push_back({memory, own, own != nullptr ? own->counted : 0});
  }
  return found;
}

std::shared_ptr<const Source> Storage::source() {
  const std::lock_guard lock(mutex_);
  return source_;
}

std::shared_ptr<Storage> Storage::part(const std::shared_ptr<Storage>& whole, std::size_t offset,
                                       std::size_t size_bytes) {
  const std::lock_guard lock(whole->mutex_);
  std::shared_ptr<Storage>& part = whole->parts_[{offset, size_bytes}];
  if (!part) {
    std::shared_ptr<const Source> source =
        whole->source_ ? whole->source_->part(offset, size_bytes) : nullptr;
    if (!source) source = std::make_shared<PartSource>(*whole, offset, size_bytes);
    part = make_storage(std::move(source), size_bytes);
  }
  return {whole, part.get()};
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
  return copy != nullptr ? std::optional(readable(*copy)) : std::nullopt;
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
  const Copy copy = host != nullptr ? readable(*host) : copies_.empty() ? Copy{} : copies_.front();
  lock.unlock();
  if (!copy.buffer) {
    const Visit visit(*this);
    if (find(cpu) == nullptr) copies_.push_back(bring_to_host({}));
    return read_copy(*find(cpu), destination, offset, size_bytes);
  }
  read_copy(copy, destination, offset, size_bytes);
}

std::shared_ptr<void> Storage::pin(const std::shared_ptr<Storage>& storage, const void* exporter,
                                   DeviceId device) {
  {
    const Visit visit(*storage);
    const Copy kept = *storage->find(device);
    storage->copies_ = {kept};
    storage->source_.reset();
    storage->locked_ = {};
    storage->parts_.clear();
    storage->exporter_ = exporter;
    ++storage->pins_;
  }
  return {nullptr, [storage](void* /*nothing*/) {
            const std::lock_guard lock(storage->mutex_);
            --storage->pins_;
          }};
}

bool Storage::is_pinned() {
  const std::lock_guard lock(mutex_);
  return pins_ != 0;
}

bool Storage::is_pinned_by(const void* exporter, DeviceId device) {
  const std::lock_guard lock(mutex_);
  return pins_ != 0 && exporter_ == exporter && find(device) != nullptr;
}

}  // namespace ferrule::detail
