#include "storage/storage.h"

#include <algorithm>

#include "base/counters.h"
#include "base/sizes.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"
#include "storage/eviction.h"
#include "storage/mover.h"

namespace ferrule::detail {
namespace {

DeviceId memory_of(const Buffer& buffer) {
  return buffer.contents() != nullptr ? cpu : buffer.device();
}

/// As an integrated GPU's does. Moving it to the host would then make no room.
bool shares_account_of_host(const Buffer& buffer) {
  return buffer.allocation()->device->allocator.account() ==
         Device::cpu().state().allocator.account();
}

/// What the host cannot address goes in pieces, as there is no room for a whole copy.
std::shared_ptr<const Source> spill(const Storage::Copy& copy, std::size_t size_bytes) {
  if (const auto* data = static_cast<const char*>(copy.buffer.contents()))
    return spilled_source(data + copy.offset, size_bytes);
  std::vector<std::byte> piece(std::min(size_bytes, mebibyte));
  std::vector<Run> runs;
  for (std::size_t done = 0; done < size_bytes; done += piece.size()) {
    const std::size_t count = std::min(piece.size(), size_bytes - done);
    copy.buffer.allocation()->device->driver->read(
        piece.data(), address_of(copy.buffer, copy.offset + done), count);
    runs.push_back({done, count, spilled_source(piece.data(), count), 0});
  }
  return joined_source(std::move(runs));
}

bool is_mapping(const Storage::Copy& copy) {
  const Allocation& allocation = *copy.buffer.allocation();
  const Allocation& pages = allocation.viewed ? *allocation.viewed.allocation() : allocation;
  return pages.kind == Allocation::Kind::Mapping;
}

/// Another program may have changed the file that it maps.
Storage::Copy readable(const Storage::Copy& copy) {
  check_mapping(copy.buffer);
  return copy;
}

/// Half of the limit is left, so that a program can look at more than it could hold.
bool has_ample_room(std::size_t size_bytes) {
  Allocator& host = Device::cpu().state().allocator;
  return size_bytes + host.limit() / 2 + huge_page_bytes / 8 <= host.room();
}

/// The owner of the part keeps the whole alive.
class PartSource final : public Source {
 public:
  PartSource(const std::shared_ptr<Storage>& whole, std::size_t offset, std::size_t size_bytes)
      : whole_(whole), offset_(offset), size_bytes_(size_bytes) {}

  /// A copy that keeps the whole alive itself, and so may outlive the part.
  [[nodiscard]] std::shared_ptr<const Source> owning_copy() const {
    const std::shared_ptr<Storage> whole = whole_.lock();
    auto copy = std::make_shared<PartSource>(whole, offset_, size_bytes_);
    copy->owned_ = whole;
    return copy;
  }

  [[nodiscard]] std::size_t size_bytes() const override { return size_bytes_; }
  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    whole_.lock()->read(destination, offset_ + offset, size_bytes);
  }

 private:
  std::weak_ptr<Storage> whole_;
  std::shared_ptr<Storage> owned_;
  std::size_t offset_;
  std::size_t size_bytes_;
};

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

Mover& Storage::real_mover() {
  static auto* const instance = new Mover;  // Threads may outlive static destructors.
  return *instance;
}

Storage::Storage(Copy copy, std::size_t size_bytes, Placement placement, Mover& mover)
    : size_bytes_(size_bytes), mover_(mover), placement_(placement) {
  copies_.push_back(std::move(copy));
  note_places();
}

Storage::Storage(std::shared_ptr<const Source> source, std::size_t size_bytes, Mover& mover)
    : size_bytes_(size_bytes),
      mover_(mover),
      source_(std::move(source)),
      placement_(Placement::Unplaced) {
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

bool Storage::has_mapping() const {
  return std::any_of(copies_.begin(), copies_.end(), is_mapping);
}

Storage::Copy Storage::bring_to_host(const Label& label, bool may_map) {
  if (const Copy* copy = find(cpu)) return readable(*copy);
  if (copies_.empty()) {
    const bool maps = may_map && source_->maps(history.is_streamed() && memory::is_spilling());
    Label named = label;
    if (maps || placement_ == Placement::Unplaced) named.purpose = "load";
    return {mover_.fetch(*source_, maps, named), 0, {}};
  }
  Buffer buffer = mover_.allocate(Device::cpu(), {.size_bytes = size_bytes_, .label = label});
  mover_.read(copies_.front(), buffer.contents(), size_bytes_);
  return {std::move(buffer), 0, {}};
}

/// The GPU uses the host's own pages. A buffer that shares its pages is small, and is copied, which
/// is quicker than telling the GPU of them.
Storage::Copy Storage::share(const Device& device, const Label& label) {
  const Copy host = bring_to_host(label);
  if (host.buffer.allocation()->may_wire) {
    if (Buffer shared = mover_.share(device, host.buffer))
      return {std::move(shared), host.offset, host.ready};
  }
  if (!host.ready.done()) return upload(device, label);
  Buffer buffer = mover_.allocate(device, {.size_bytes = size_bytes_, .label = label});
  mover_.read(host, buffer.contents(), size_bytes_);
  return {std::move(buffer), 0, {}};
}

/// A streamed array stays on the host as well, page-locked, from where it comes several times as
/// fast and with no wait for the host.
Storage::Copy Storage::host_copy_to_upload(const Device& device, const Label& label) {
  Copy host = bring_to_host(label, /*may_map=*/false);
  return history.is_streamed() ? keep_on_host(device, std::move(host)) : host;
}

Storage::Copy Storage::keep_on_host(const Device& device, Copy host) {
  if (pins_ != 0) return host;
  if (find(cpu) == nullptr) copies_.push_back(host);
  placement_ = Placement::Placed;
  if (!locked_) locked_ = mover_.share(device, host.buffer);
  if (locked_ && locked_.device() == device.id()) host.buffer = locked_;
  return host;
}

Storage::Copy Storage::upload(const Device& device, const Label& label) {
  const std::uint64_t evictions = evictions_by_thread();
  const Buffer buffer = mover_.allocate(
      device, {.size_bytes = size_bytes_, .ordering = Ordering::QueueOrdered, .label = label});
  if (evictions_by_thread() != evictions) history.mark_streamed();
  Copy copy{buffer, 0, mover_.upload(device, host_copy_to_upload(device, label), buffer)};
  if (pins_ != 0) copy.ready.wait();  // The host may write again as soon as this returns.
  return copy;
}

void Storage::keep(Copy copy) {
  if (copy.buffer.device() != cpu) expert_cache_.reset();
  if (placement_ == Placement::Unplaced && size_bytes_ > most_bytes_kept_on_host) copies_.clear();
  placement_ = Placement::Placed;
  copies_.push_back(std::move(copy));
  if (!memory::is_spilling() && !has_mapping()) source_.reset();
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
  mover_.count_fetched(size_bytes_);
  if (pins_ == 0) keep(copy);
  if (evictions_by_thread() != evictions && memory_of(device) == cpu) history.mark_streamed();
  return copy;
}

Storage::Copy Storage::on_host(const Device& device, const Label& label) {
  const Visit visit(*this);
  history.mark_streamed();
  Copy copy = host_copy_to_upload(device, label);
  Submitted& ready = find(cpu) != nullptr ? find(cpu)->ready : copy.ready;
  if (ready.submission() && ready.submission()->has_succeeded()) ready = copy.ready = {};
  return copy;
}

std::optional<Storage::Copy> Storage::locked_copy(const Device& device) {
  const Visit visit(*this);
  const Copy* host = find(cpu);
  if (host == nullptr && source_) source_->expect();
  if (host == nullptr || device.info().has_unified_memory || !history.is_streamed())
    return std::nullopt;
  const std::shared_ptr<Submission>& writer = host->ready.submission();
  if (writer && !writer->has_succeeded() && &writer->queue() != device.state().queue.get())
    return std::nullopt;
  Copy copy = keep_on_host(device, *host);
  return copy.buffer == locked_ ? std::optional(std::move(copy)) : std::nullopt;
}

std::optional<Storage::Copy> Storage::only_copy(DeviceId memory) {
  const std::lock_guard lock(mutex_);
  const Copy* copy = find(memory);
  if (copy == nullptr || pins_ != 0 || is_backed(memory) ||
      copy->buffer.allocation()->kind != Allocation::Kind::Block)
    return std::nullopt;
  return *copy;
}

void Storage::adopt(Copy copy) {
  const Visit visit(*this);
  if (pins_ != 0 || find(copy.buffer.device()) != nullptr) return;
  history.mark_streamed();
  keep(std::move(copy));
  reconsider(*this);
}

std::shared_ptr<const ExpertCache> Storage::expert_cache() {
  const std::lock_guard lock(mutex_);
  return expert_cache_;
}

void Storage::set_expert_cache(std::shared_ptr<const ExpertCache> cache) {
  const std::lock_guard lock(mutex_);
  expert_cache_.swap(cache);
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
  if (source_ && !has_mapping() && !source_->is_readable()) {
    source_.reset();
    note_places();
  }
  if (!is_backed(memory)) {
    const Copy last = *find(memory);
    if (memory != cpu && !shares_account_of_host(last.buffer)) {
      copies_.push_back(download(last, size_bytes_));
    } else {
      try {
        last.ready.wait();
      } catch (const Error&) {
        return false;  // It must keep its error.
      }
      source_ = spill(last, size_bytes_);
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

std::shared_ptr<Storage> Storage::simulate(Mover& mover, const StandIn& stand_in) {
  std::unique_lock lock(mutex_);
  auto simulated = std::make_shared<Storage>(source_, size_bytes_, mover);
  SmallVector<CopyState, 2> states;

  for (const Copy& copy : copies_) {
    const DeviceId memory = memory_of(copy.buffer);
    const Allocation* own = &copy == find(memory) ? own_allocation(memory) : nullptr;
    states.push_back({copy.buffer.device(), copy.buffer.size(),
                      is_sole_owner(copy.buffer, copy.buffer.device()), own,
                      own != nullptr ? own->counted : 0});
  }
  simulated->placement_ = placement_;
  simulated->pins_ = pins_;
  lock.unlock();
  for (const CopyState& state : states) simulated->copies_.push_back({stand_in(state), 0, {}});
  if (history.is_streamed()) simulated->history.mark_streamed();

  simulated->note_places();
  return simulated;
}

std::shared_ptr<const Source> Storage::source() {
  const std::lock_guard lock(mutex_);
  const auto* part = dynamic_cast<const PartSource*>(source_.get());
  return part != nullptr ? part->owning_copy() : source_;
}

std::shared_ptr<Storage> Storage::part(const std::shared_ptr<Storage>& whole, std::size_t offset,
                                       std::size_t size_bytes) {
  const std::lock_guard lock(whole->mutex_);
  std::shared_ptr<Storage>& part = whole->parts_[{offset, size_bytes}];
  if (!part) {
    std::shared_ptr<const Source> source =
        whole->source_ ? whole->source_->part(offset, size_bytes) : nullptr;
    if (!source) source = std::make_shared<PartSource>(whole, offset, size_bytes);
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

std::optional<Storage::Copy> Storage::copy_to_read(std::size_t size_bytes) {
  if (const Copy* host = find(cpu)) return readable(*host);
  if (!copies_.empty()) return copies_.front();
  if (!source_) return std::nullopt;
  const bool owns = !memory::is_spilling() && !source_->maps(false) && has_ample_room(size_bytes_);
  if (!owns && (source_->reads_parts() || size_bytes == size_bytes_)) return std::nullopt;
  copies_.push_back(bring_to_host({}));
  if (owns) source_.reset();
  return copies_.back();
}

std::optional<Storage::Copy> Storage::host_copy() {
  const Visit visit(*this);
  std::optional<Copy> copy = copy_to_read(size_bytes_);
  return copy && memory_of(copy->buffer) == cpu ? copy : std::nullopt;
}

SmallVector<Submitted, 2> Storage::writers() {
  const std::lock_guard lock(mutex_);
  SmallVector<Submitted, 2> found;
  for (const Copy& copy : copies_) {
    const std::shared_ptr<Submission>& writer = copy.ready.submission();
    if (writer && !writer->has_succeeded()) found.push_back(copy.ready);
  }
  return found;
}

void Storage::read(void* destination, std::size_t offset, std::size_t size_bytes) {
  if (size_bytes == 0) return;
  std::optional<Visit> visit(std::in_place, *this);
  std::optional<Copy> copy = copy_to_read(size_bytes);
  const std::shared_ptr<const Source> source = source_;
  visit.reset();
  if (!copy) return source->read(destination, offset, size_bytes);
  copy->offset += offset;
  mover_.read(*copy, destination, size_bytes);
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
    storage->expert_cache_.reset();
    storage->exporter_ = exporter;
    if (++storage->pins_ == 1) note_pinned(storage->size_bytes_);
  }
  return {nullptr, [storage](void* /*nothing*/) {
            std::shared_ptr<Storage> snapshot;  // Freed once the lock is gone.
            const std::lock_guard lock(storage->mutex_);
            if (--storage->pins_ == 0) snapshot.swap(storage->last_snapshot_);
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
