#include "runtime/allocator.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "base/environment.h"
#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/error.h"
#include "runtime/capture.h"
#include "runtime/device_state.h"
#include "runtime/faults.h"
#include "runtime/out_of_memory.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t small_alignment = 256;
// Segments are addresses only. Wide ones let freed neighbours merge.
constexpr std::size_t small_segment_bytes = 256 * mebibyte;
constexpr std::size_t large_segment_bytes = 8 * gibibyte;
constexpr std::size_t most_spare_records = 4096;
constexpr std::size_t everything = std::numeric_limits<std::size_t>::max();

constexpr std::string_view injected_cause = "a fault was injected";
constexpr std::string_view refused_cause = "the system has no more to give";
constexpr std::string_view stalled_cause =
    "the work in flight that could free some waits for a timeline that nothing signals";

}  // namespace

Allocator::Allocator(DeviceState& device, std::size_t memory_limit)
    : device_(device),
      large_size_(std::max(device.driver->pages().granule() / 2, 8 * page_size())),
      heaps_{Heap(device.driver->pages(), small_alignment, small_segment_bytes),
             Heap(device.driver->pages(), small_alignment, small_segment_bytes),
             Heap(device.driver->pages(), page_size(), large_segment_bytes)},
      memory_limit_(memory_limit) {
  spare_records_.reserve(most_spare_records);
}

Heap& Allocator::heap_for(const Request& request) {
  if (request.size_bytes >= large_size_ || request.locking == Locking::ByOwner)
    return heaps_.back();
  return heaps_[request.ordering == Ordering::QueueOrdered ? 0 : 1];
}

std::size_t Allocator::committed() const {
  std::size_t total = 0;
  for (const Heap& heap : heaps_) total += heap.committed();
  return total;
}

std::size_t Allocator::releasable() const {
  std::size_t total = 0;
  for (const Heap& heap : heaps_) total += heap.releasable();
  return total;
}

/// Freed bytes that share a granule with a live buffer are kept for reuse like any others, so they
/// count as cache, until the user asks for less cache than giving pages back can achieve.
std::size_t Allocator::cache() const {
  const std::size_t room = std::max(memory_limit_, active_ + mapped_) - active_ - mapped_;
  return std::max(releasable(), std::min({freed_, committed() - active_, cache_limit(), room}));
}

std::size_t Allocator::excess(std::size_t size_bytes, std::size_t ceiling) const {
  return std::max(committed() + mapped_ + size_bytes, ceiling) - ceiling;
}

std::size_t Allocator::release(std::size_t wanted, const Heap::Block* spare) {
  std::size_t released = 0;
  for (std::size_t i = heaps_.size(); i-- > 0 && released < wanted;) {
    released += heaps_[i].release(wanted - released, device_.queue->completed(), spare);
  }
  freed_ -= std::min(freed_, released);
  return released;
}

/// Without waiting: what is still in use by queued work goes at a later call.
void Allocator::trim() {
  std::size_t wanted = excess(0, memory_limit_);
  if (committed() - active_ > cache_limit()) {
    wanted = std::max(wanted, std::max(releasable(), cache_limit()) - cache_limit());
  }
  if (wanted != 0) release(wanted);
}

void Allocator::trim_now(Lock& lock, std::size_t cache_to_keep) {
  const auto wanted = [&] {
    return std::max(excess(0, memory_limit_),
                    std::max(releasable(), cache_to_keep) - cache_to_keep);
  };
  release(wanted());
  if (wanted() != 0) {
    Tick latest = 0;
    for (const Heap& heap : heaps_) latest = std::max(latest, heap.latest_tick());
    lock.unlock();
    device_.queue->wait_through(latest, Patience::Bounded);
    lock.lock();
    release(wanted());
  }
  freed_ = std::min(freed_, cache_to_keep);
  note_change();
}

Heap::Block* Allocator::try_take(Heap& heap, std::size_t size, Ordering ordering, Bound bound) {
  const std::size_t limit = bound == Bound::Limit ? memory_limit_ : everything;
  if (active_ + mapped_ + size > limit) return nullptr;
  const Tick passed = ordering == Ordering::QueueOrdered ? std::numeric_limits<Tick>::max()
                                                         : device_.queue->completed();
  if (Heap::Block* block = heap.take_cached(size, passed)) {
    freed_ -= std::min(freed_, size);
    return block;
  }

  // Cache that did not serve this request makes way for it. So buffers whose sizes keep changing
  // hold little more than the most that was ever needed at once, however high the limit is.
  const std::size_t needed = std::max(most_needed_, active_ + size);
  const std::size_t slack = std::max({needed / 8, 4 * mebibyte, 8 * large_size_});
  const std::size_t target = std::min(limit, mapped_ + needed + slack);
  Heap::Site site = heap.find_site(size, passed);
  while (const std::size_t over = excess(site.commit_bytes, target)) {
    if (release(over, site.first) == 0) break;
    site = heap.find_site(size, passed);
  }
  if (excess(site.commit_bytes, limit) != 0) return nullptr;

  Heap::Block* block = heap.grow(site, size);
  if (block == nullptr && release(everything) != 0) {
    block = heap.grow(heap.find_site(size, passed), size);
  }
  if (block == nullptr) return nullptr;
  freed_ -= std::min(freed_, size - std::min(size, site.commit_bytes));
  ++system_allocations_;
  return block;
}

bool Allocator::try_make_room(std::size_t size, Bound bound) {
  if (const std::size_t over = excess(size, memory_limit_)) release(over);
  return bound == Bound::None || excess(size, memory_limit_) == 0;
}

/// Repeats `attempt` as work in flight ends, and throws when there is nothing left to wait for.
template <typename Attempt>
void Allocator::insist(Lock& lock, const Request& request, std::size_t size, Attempt attempt) {
  if (should_fail(faults::Site::Allocation)) refuse(request, size, injected_cause);
  if (attempt(Bound::Limit)) return;

  bool stalled = false;
  if (size <= memory_limit_ || relaxed_) {
    // Every queue may hold the host's buffers. Work that is committed after this point is not
    // waited for, or busy threads could keep a request waiting for ever.
    const bool is_host = device_.id.type == DeviceType::Cpu;
    lock.unlock();
    for (const std::shared_ptr<Queue>& queue :
         is_host ? Queue::all() : std::vector{device_.queue}) {
      const Tick last = queue->committed();
      for (Tick next = queue->completed(); next <= last && !stalled; ++next) {
        stalled = !queue->wait_through(next, Patience::Bounded);
        lock.lock();
        if (attempt(Bound::Limit)) return;
        lock.unlock();
      }
    }
    lock.lock();
  }
  release(everything);
  if (attempt(relaxed_ ? Bound::None : Bound::Limit)) return;
  const std::size_t pages_needed = round_up(size, device_.driver->pages().granule());
  const bool within_limit = relaxed_ || excess(pages_needed, memory_limit_) == 0;
  refuse(request, size, stalled ? stalled_cause : within_limit ? refused_cause : "");
}

void Allocator::refuse(const Request& request, std::size_t size, std::string_view cause) const {
  throw OutOfMemory(describe({.device = device_.id,
                              .request_bytes = request.size_bytes == 0 ? size : request.size_bytes,
                              .label = request.label,
                              .in_use_bytes = active_ + mapped_,
                              .fragmented_bytes = committed() - active_ - releasable(),
                              .limit_bytes = memory_limit_,
                              .live = live_,
                              .cause = cause}));
}

void Allocator::note_change() {
  peak_ = std::max(peak_, active_);
  peak_with_mapped_ = std::max(peak_with_mapped_, active_ + mapped_);
  most_needed_ = std::max(most_needed_, active_);
  if (is_capturing()) capture_memory(device_.id, active_, mapped_, committed() - active_);
}

Allocation* Allocator::enroll(const Request& request, Allocation::Kind kind, Address pages,
                              std::size_t counted) {
  if (spare_records_.empty()) spare_records_.push_back(std::make_unique<Allocation>());
  Allocation* allocation = spare_records_.back().release();
  spare_records_.pop_back();

  const bool is_host = device_.id.type == DeviceType::Cpu;
  const bool is_mapping = kind == Allocation::Kind::Mapping;
  allocation->references.store(1, std::memory_order_relaxed);
  allocation->last_use.store(0, std::memory_order_relaxed);
  allocation->device = device_.shared_from_this();
  allocation->address = allocation->pages = pages;
  allocation->host = is_host ? reinterpret_cast<void*>(pages) : nullptr;
  allocation->size = request.size_bytes;
  allocation->counted = counted;
  allocation->kind = kind;
  allocation->ordering = request.ordering;
  allocation->access = is_mapping ? Access::ReadOnly : Access::ReadWrite;
  allocation->may_wire =
      request.locking == Locking::ByWiredLimit && (is_mapping || request.size_bytes >= large_size_);
  allocation->purpose = request.label.purpose;
  allocation->holds_array = request.label.shape != nullptr;
  if (allocation->holds_array) {
    allocation->shape = *request.label.shape;
    allocation->dtype = request.label.dtype;
  }

  allocation->previous = nullptr;
  allocation->next = std::exchange(live_, allocation);
  if (allocation->next != nullptr) allocation->next->previous = allocation;
  (is_mapping ? mapped_ : active_) += counted;
  for (Wiring* wiring : wirings_) wiring->try_wire(*allocation);
  note_change();
  return allocation;
}

Buffer Allocator::allocate(const Request& request) {
  Heap& heap = heap_for(request);
  if (request.size_bytes > gibibyte) {
    debug_log(fmt::format("allocating {} on {} for {}", format_size(request.size_bytes),
                          to_string(device_.id), request.label.purpose));
  }
  Lock lock(mutex_);
  if (const std::size_t longest = device_.info.max_buffer_length; request.size_bytes > longest) {
    refuse(
        request, request.size_bytes,
        fmt::format("no buffer can be longer than {} ({} bytes)", format_size(longest), longest));
  }
  const std::size_t mask = heap.alignment() - 1;
  const std::size_t size = (std::max<std::size_t>(request.size_bytes, 1) + mask) & ~mask;
  Heap::Block* block = nullptr;
  insist(lock, request, size, [&](Bound bound) {
    block = try_take(heap, size, request.ordering, bound);
    return block != nullptr;
  });
  Allocation* allocation = enroll(request, Allocation::Kind::Block, block->start, size);
  allocation->heap = &heap;
  allocation->block = block;
  return Buffer(allocation);
}

Buffer Allocator::map(const Request& request, std::size_t lead_bytes, const std::string& file,
                      const std::function<void*()>& map, const std::function<void(void*)>& unmap) {
  const std::size_t size = round_up(lead_bytes + request.size_bytes, page_size());
  Lock lock(mutex_);
  insist(lock, request, size, [&](Bound bound) { return try_make_room(size, bound); });
  void* pages = map();
  Allocation* allocation =
      enroll(request, Allocation::Kind::Mapping, reinterpret_cast<Address>(pages), size);
  allocation->address += lead_bytes;
  allocation->host = reinterpret_cast<void*>(allocation->address);
  allocation->purpose = {};  // A mapping is named by its file.
  allocation->file = file;
  allocation->on_release = [unmap, pages] { unmap(pages); };
  return Buffer(allocation);
}

void Allocator::free(Allocation* allocation) noexcept {
  // The last buffer of a private handle takes this allocator with it, after the lock is dropped.
  const std::shared_ptr<DeviceState> device = std::move(allocation->device);
  std::unique_ptr<Allocation> record(allocation);
  const Lock lock(mutex_);
  if (allocation->wiring != nullptr) allocation->wiring->unwire(*allocation);
  (allocation->previous != nullptr ? allocation->previous->next : live_) = allocation->next;
  if (allocation->next != nullptr) allocation->next->previous = allocation->previous;

  if (allocation->kind == Allocation::Kind::Mapping) {
    std::exchange(allocation->on_release, nullptr)();
    mapped_ -= allocation->counted;
  } else {
    allocation->heap->give_back(allocation->block,
                                allocation->last_use.load(std::memory_order_relaxed));
    active_ -= allocation->counted;
    freed_ += allocation->counted;
    trim();
  }
  if (spare_records_.size() < most_spare_records) spare_records_.push_back(std::move(record));
  note_change();
}

MemoryStats Allocator::stats() {
  device_.queue->collect();
  const Lock lock(mutex_);
  trim();
  const std::size_t cached = cache();
  MemoryStats stats{.active = active_,
                    .peak = peak_,
                    .mapped = mapped_,
                    .active_with_mapped = active_ + mapped_,
                    .peak_with_mapped = peak_with_mapped_,
                    .cache = cached,
                    .fragmented = committed() - active_ - cached,
                    .memory_limit = memory_limit_,
                    .cache_limit = cache_limit(),
                    .system_allocations = system_allocations_};
  if (device_.id.type == DeviceType::Cpu) device_.wiring.report(stats);
  return stats;
}

void Allocator::reset_peak() {
  device_.queue->collect();
  const Lock lock(mutex_);
  peak_ = peak_with_mapped_ = 0;
  note_change();
}

void Allocator::clear_cache() {
  device_.queue->collect();
  Lock lock(mutex_);
  most_needed_ = 0;
  trim_now(lock, 0);
}

bool Allocator::is_relaxed() {
  const Lock lock(mutex_);
  return relaxed_;
}

std::size_t Allocator::set_memory_limit(std::size_t limit, bool relaxed) {
  Lock lock(mutex_);
  const std::size_t previous = std::exchange(memory_limit_, limit);
  relaxed_ = relaxed;
  trim_now(lock, cache_limit());
  return previous;
}

std::size_t Allocator::set_cache_limit(std::size_t limit) {
  Lock lock(mutex_);
  const std::size_t previous = cache_limit();
  cache_limit_ = limit;
  trim_now(lock, limit);
  return previous;
}

std::size_t Allocator::set_wired_limit(Wiring& wiring, std::size_t limit) {
  const Lock lock(mutex_);
  const std::size_t previous = std::exchange(wiring.limit, limit);
  std::erase(wirings_, &wiring);
  if (limit != 0) wirings_.push_back(&wiring);
  for (Allocation* live = live_; live != nullptr && wiring.wired > limit; live = live->next) {
    if (live->wiring == &wiring) wiring.unwire(*live);
  }
  if (limit > previous) {
    for (Allocation* live = live_; live != nullptr; live = live->next) wiring.try_wire(*live);
  }
  return previous;
}

void Allocator::read_wiring(const Wiring& wiring, MemoryStats& stats) {
  const Lock lock(mutex_);
  wiring.report(stats);
}

}  // namespace ferrule::detail
