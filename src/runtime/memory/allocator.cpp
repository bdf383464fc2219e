#include "runtime/memory/allocator.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <thread>

#include "base/environment.h"
#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"
#include "runtime/memory/holders.h"
#include "runtime/memory/locked_pages.h"
#include "runtime/process/faults.h"
#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t small_alignment = 256;
// Segments are addresses only. Wide ones let freed neighbours merge.
constexpr std::size_t small_segment_bytes = 256 * mebibyte;
constexpr std::size_t large_segment_bytes = 8 * gibibyte;
constexpr std::size_t locked_segment_bytes = 16 * mebibyte;  ///< These have all their memory.
constexpr std::size_t heaps_per_source = 3;
constexpr std::size_t most_spare_records = 4096;
constexpr int most_hasty_spills = 8;
constexpr std::size_t everything = std::numeric_limits<std::size_t>::max();

constexpr std::string_view injected_cause = "a fault was injected";
constexpr std::string_view refused_cause = "the system has no more to give";
constexpr std::string_view stalled_cause =
    "the work in flight that could free some waits for a timeline that nothing signals";

void set_label(Allocation& allocation, const Label& label) {
  allocation.purpose = label.purpose;
  allocation.holds_array = label.shape != nullptr;
  if (allocation.holds_array) {
    allocation.shape = *label.shape;
    allocation.dtype = label.dtype;
  }
  allocation.where.clear();
  if (label.where != nullptr) allocation.where = *label.where;
}

}  // namespace

Allocator::Allocator(DeviceState& device, std::shared_ptr<Account> account)
    : device_(device),
      large_size_(std::max(device.driver->pages().granule() / 2, 8 * page_size())),
      shared_account_(std::move(account)),
      account_(*shared_account_) {
  spare_records_.reserve(most_spare_records);
  for (PageSource* pages : {&device.driver->pages(), device.driver->private_pages()}) {
    if (pages == nullptr) continue;
    const bool whole = pages->is_indivisible();
    const std::size_t small_bytes = whole ? pages->granule() : small_segment_bytes;
    heaps_.push_back(std::make_unique<Heap>(*pages, small_alignment, small_bytes));
    heaps_.push_back(std::make_unique<Heap>(*pages, small_alignment, small_bytes));
    heaps_.push_back(
        std::make_unique<Heap>(*pages, page_size(), whole ? page_size() : large_segment_bytes));
  }
  const Lock lock(account_.mutex);
  for (const std::unique_ptr<Heap>& heap : heaps_)
    account_.heaps.push_back({heap.get(), device.queue.get()});
  account_.queues.push_back(device.queue);
}

bool Allocator::is_private(const Request& request) const {
  return request.visibility == Visibility::Private && heaps_.size() > heaps_per_source;
}

Heap& Allocator::heap_for(const Request& request) {
  const std::size_t first = is_private(request) ? heaps_per_source : 0;
  if (request.size_bytes >= large_size_ || request.locking == Locking::ByOwner)
    return *heaps_[first + 2];
  return *heaps_[first + (request.ordering == Ordering::QueueOrdered ? 0 : 1)];
}

std::size_t Allocator::committed() const {
  std::size_t total = 0;
  for (const auto& [heap, queue] : account_.heaps) total += heap->committed();
  return total;
}

std::size_t Allocator::releasable() const {
  std::size_t total = 0;
  for (const auto& [heap, queue] : account_.heaps) total += heap->releasable();
  return total;
}

Allocator::Lock Allocator::collect_and_lock() {
  Lock lock(account_.mutex);
  const std::vector<std::shared_ptr<Queue>> queues = account_.queues;
  lock.unlock();
  for (const std::shared_ptr<Queue>& queue : queues) queue->collect();
  lock.lock();
  return lock;
}

/// Freed bytes that share a granule with a live buffer are kept for reuse like any others, so they
/// count as cache, until the user asks for less cache than giving pages back can achieve.
std::size_t Allocator::cache() const {
  const std::size_t room = std::max(account_.memory_limit, account_.active + account_.mapped) -
                           account_.active - account_.mapped;
  return std::max(releasable(),
                  std::min({account_.freed, committed() - account_.active, cache_limit(), room}));
}

std::size_t Allocator::excess(std::size_t size_bytes, std::size_t bound) const {
  return std::max(committed() + account_.mapped + size_bytes, bound) - bound;
}

std::size_t Allocator::release(std::size_t wanted, const Heap::Block* spare) {
  std::size_t released = 0;
  for (std::size_t i = account_.heaps.size(); i-- > 0 && released < wanted;) {
    const auto& [heap, queue] = account_.heaps[i];
    released += heap->release(wanted - released, queue->completed(), spare);
  }
  account_.freed -= std::min(account_.freed, released);
  return released;
}

/// Without waiting: what is still in use by queued work goes at a later call.
void Allocator::trim() {
  const std::size_t held = committed();
  std::size_t wanted =
      std::max(held + account_.mapped, account_.memory_limit) - account_.memory_limit;
  if (held - account_.active > cache_limit()) {
    wanted = std::max(wanted, std::max(releasable(), cache_limit()) - cache_limit());
  }
  if (wanted != 0) release(wanted);
}

void Allocator::trim_now(Lock& lock, std::size_t cache_to_keep) {
  const auto wanted = [&] {
    return std::max(excess(0, account_.memory_limit),
                    std::max(releasable(), cache_to_keep) - cache_to_keep);
  };
  release(wanted());
  for (std::size_t i = 0; i < account_.queues.size() && wanted() != 0; ++i) {
    Queue* const busy = account_.queues[i].get();
    Tick latest = 0;
    for (const auto& [heap, queue] : account_.heaps) {
      if (queue == busy) latest = std::max(latest, heap->latest_tick());
    }
    lock.unlock();
    busy->wait_through(latest, Patience::Bounded);
    lock.lock();
    release(wanted());
  }
  account_.freed = std::min(account_.freed, cache_to_keep);
  note_change();
}

Heap::Block* Allocator::try_take(Heap& heap, std::size_t size, const Request& request,
                                 std::size_t bound) {
  if (account_.active + account_.mapped + size > bound) return nullptr;
  const Tick passed = request.ordering == Ordering::QueueOrdered ? std::numeric_limits<Tick>::max()
                                                                 : device_.queue->completed();
  if (Heap::Block* block = heap.take_cached(size, passed)) {
    account_.freed -= std::min(account_.freed, size);
    return block;
  }

  // Cache that did not serve this request makes way for it. So buffers whose sizes keep changing
  // hold little more than the most that was ever needed at once, however high the limit is.
  const std::size_t needed = std::max(account_.most_needed, account_.active + size);
  const std::size_t slack = std::max({needed / 8, 4 * mebibyte, 8 * large_size_});
  const std::size_t target = std::min(bound, account_.mapped + needed + slack);
  Heap::Site site = heap.find_site(size, passed);
  while (const std::size_t over = excess(site.commit_bytes, target)) {
    if (release(over, site.first) == 0) break;
    site = heap.find_site(size, passed);
  }
  if (excess(site.commit_bytes, bound) != 0) return nullptr;

  Heap::Block* block = heap.grow(site, size);
  if (block == nullptr && release(everything) != 0) {
    block = heap.grow(heap.find_site(size, passed), size);
  }
  if (block == nullptr) return nullptr;
  account_.freed -= std::min(account_.freed, size - std::min(size, site.commit_bytes));
  ++account_.system_allocations;
  return block;
}

bool Allocator::try_make_room(std::size_t size, std::size_t bound) {
  if (const std::size_t over = excess(size, account_.memory_limit)) release(over);
  return excess(size, bound) == 0;
}

/// Repeats `attempt` as work in flight ends. Every queue may hold the host's buffers. Work that is
/// committed after this point is not waited for, or busy threads could keep a request waiting for
/// ever.
template <typename Attempt>
Allocator::Outcome Allocator::wait_for_room(Lock& lock, Attempt attempt) {
  const bool is_host = account_.queues.front()->device() == cpu;
  bool stalled = false;
  lock.unlock();
  for (const std::shared_ptr<Queue>& queue : is_host ? Queue::all() : std::vector{device_.queue}) {
    const Tick last = queue->committed();
    for (Tick next = queue->completed(); next <= last && !stalled; ++next) {
      stalled = !queue->wait_through(next, Patience::Bounded);
      lock.lock();
      if (attempt(account_.memory_limit)) return Outcome::Served;
      lock.unlock();
    }
  }
  lock.lock();
  return stalled ? Outcome::Stalled : Outcome::Unserved;
}

/// Whether anything made way.
bool Allocator::spill(Lock& lock, std::size_t size, Victims victims) {
  if (size > account_.memory_limit || device_.lifetime != Lifetime::Process) return false;
  const std::size_t wanted = account_.active + account_.mapped + size;
  const std::size_t missing = std::max(wanted, account_.memory_limit + 1) - account_.memory_limit;
  // An integrated GPU has copies of its own, in the same account as the host's.
  SmallVector<DeviceId, 2> memories;
  for (const std::shared_ptr<Queue>& queue : account_.queues) memories.push_back(queue->device());
  lock.unlock();
  const bool moved = std::ranges::any_of(memories, [&](DeviceId id) {
    return (id == cpu || !Device::get(id).info().has_unified_memory) &&
           make_room(id, missing, victims);
  });
  lock.lock();
  return moved;
}

/// Repeats `attempt` as room is made, and throws when there is no more to make.
template <typename Attempt>
void Allocator::insist(Lock& lock, const Request& request, std::size_t size, Attempt attempt) {
  if (should_fail(faults::Site::Allocation)) refuse(request, size, injected_cause);
  if (attempt(account_.memory_limit)) return;

  // A GPU's queue can use a dropped weight's memory at once, so the host need not stop for it.
  if (!device_.info.has_unified_memory && request.ordering == Ordering::QueueOrdered) {
    for (int i = 0; i < most_hasty_spills && spill(lock, size, Victims::Streamed); ++i) {
      if (attempt(account_.memory_limit)) return;
    }
  }
  Outcome outcome = Outcome::Unserved;
  if (size <= last_bound()) {
    do {
      outcome = wait_for_room(lock, attempt);
    } while (outcome == Outcome::Unserved && spill(lock, size, Victims::Any));
  }
  if (outcome == Outcome::Served) return;
  const bool stalled = outcome == Outcome::Stalled;
  release(everything);
  if (attempt(last_bound())) return;
  const std::size_t pages_needed = round_up(size, heap_for(request).granule());
  const bool within_limit = excess(pages_needed, last_bound()) == 0;
  refuse(request, size, stalled ? stalled_cause : within_limit ? refused_cause : "");
}

void Allocator::refuse(const Request& request, std::size_t size, std::string_view cause) const {
  const std::string message =
      describe({.device = device_.id,
                .request_bytes = request.size_bytes == 0 ? size : request.size_bytes,
                .label = request.label,
                .in_use_bytes = account_.active + account_.mapped,
                .fragmented_bytes = committed() - account_.active - releasable(),
                .limit_bytes = cause.empty() ? last_bound() : account_.memory_limit,
                .is_ceiling = last_bound() == account_.ceiling,
                .is_for_eval = request.ordering == Ordering::QueueOrdered,
                .live = account_.live,
                .cause = cause});
  capture_event(account_.queues.front()->device(), Event::Refusal, message);
  throw OutOfMemory(message);
}

void Allocator::note_change() {
  account_.peak = std::max(account_.peak, account_.active);
  account_.peak_with_mapped =
      std::max(account_.peak_with_mapped, account_.active + account_.mapped);
  account_.most_needed = std::max(account_.most_needed, account_.active);
  account_.clearing.note_use(account_.active);
  if (!is_capturing()) return;
  capture_memory(
      account_.queues.front()->device(),
      {account_.active, account_.mapped, committed() - account_.active, account_.memory_limit});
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
  allocation->device = device_.share();
  allocation->address = allocation->pages = pages;
  const bool host_can_address = device_.info.has_unified_memory && !is_private(request);
  allocation->host = host_can_address ? reinterpret_cast<void*>(pages) : nullptr;
  allocation->size = request.size_bytes;
  allocation->counted = counted;
  allocation->kind = kind;
  allocation->ordering = request.ordering;
  allocation->access = is_mapping ? Access::ReadOnly : Access::ReadWrite;
  allocation->may_wire = is_host && request.locking != Locking::ByOwner &&
                         (is_mapping || request.size_bytes >= large_size_);
  allocation->shares_pages = request.locking == Locking::SharedPages;
  set_label(*allocation, request.label);

  allocation->previous = nullptr;
  allocation->next = std::exchange(account_.live, allocation);
  if (allocation->next != nullptr) allocation->next->previous = allocation;
  (is_mapping ? account_.mapped : account_.active) += counted;
  for (Wiring* wiring : wirings_) wiring->try_wire(*allocation);
  note_change();
  return allocation;
}

std::size_t Allocator::counted_size(const Request& request) {
  const std::size_t mask = heap_for(request).alignment() - 1;
  return (std::max<std::size_t>(request.size_bytes, 1) + mask) & ~mask;
}

void Allocator::relabel(const Buffer& buffer, const Label& label) {
  const Lock lock(account_.mutex);
  set_label(*buffer.allocation(), label);
}

Buffer Allocator::allocate(const Request& request) {
  Heap& heap = heap_for(request);
  if (request.size_bytes > gibibyte) {
    debug_log(fmt::format("allocating {} on {} for {}", format_size(request.size_bytes),
                          to_string(device_.id), request.label.purpose));
  }
  Lock lock(account_.mutex);
  if (const std::size_t longest = device_.info.max_buffer_length; request.size_bytes > longest) {
    refuse(
        request, request.size_bytes,
        fmt::format("no buffer can be longer than {} ({} bytes)", format_size(longest), longest));
  }
  const std::size_t size = counted_size(request);
  Heap::Block* block = nullptr;
  insist(lock, request, size, [&](std::size_t bound) {
    block = try_take(heap, size, request, bound);
    return block != nullptr;
  });
  return enroll_block(request, heap, block, size);
}

Buffer Allocator::allocate_locked(const Request& request, const std::shared_ptr<Driver>& gpu) {
  const Lock lock(account_.mutex);
  if (!locked_heap_) {
    locked_pages_ = locked_pages(device_.driver->pages(), gpu);
    locked_heap_ = std::make_unique<Heap>(*locked_pages_, page_size(), locked_segment_bytes);
    // The first gives its pages back last.
    account_.heaps.insert(account_.heaps.begin(), {locked_heap_.get(), device_.queue.get()});
  }
  Request own = request;
  own.locking = Locking::ByOwner;
  const std::size_t size = counted_size(own);
  Heap::Block* block = try_take(*locked_heap_, size, own, account_.memory_limit);
  return block != nullptr ? enroll_block(own, *locked_heap_, block, size) : Buffer();
}

Buffer Allocator::enroll_block(const Request& request, Heap& heap, Heap::Block* block,
                               std::size_t size) {
  Allocation* allocation = enroll(request, Allocation::Kind::Block, block->start, size);
  allocation->heap = &heap;
  allocation->block = block;
  allocation->native = heap.pages().buffer_at(block->start);
  return Buffer(allocation);
}

Buffer Allocator::count_mapped(const Request& request, void* start, const std::string& file,
                               std::function<void()> on_release) {
  const auto address = reinterpret_cast<Address>(start);
  const Address pages = round_down(address, page_size());
  const std::size_t size = round_up(address + request.size_bytes, page_size()) - pages;
  Lock lock(account_.mutex);
  insist(lock, request, size, [&](std::size_t bound) { return try_make_room(size, bound); });
  Allocation* allocation = enroll(request, Allocation::Kind::Mapping, pages, size);
  allocation->address = address;
  allocation->host = start;
  allocation->native = {};
  allocation->purpose = "load";
  allocation->file = file;
  allocation->on_release = std::move(on_release);
  return Buffer(allocation);
}

void Allocator::free(Allocation* allocation) noexcept {
  // The last buffer of a private handle takes this allocator with it, after the lock is dropped.
  const std::shared_ptr<DeviceState> device = std::move(allocation->device);
  const std::shared_ptr<File> file = std::move(allocation->tensor_file);
  std::unique_ptr<Allocation> record(allocation);
  const Lock lock(account_.mutex);
  if (is_capturing()) capture_holders(account_.queues.front()->device(), account_.live);
  if (allocation->wiring != nullptr) allocation->wiring->unwire(*allocation);
  (allocation->previous != nullptr ? allocation->previous->next : account_.live) = allocation->next;
  if (allocation->next != nullptr) allocation->next->previous = allocation->previous;

  if (allocation->kind == Allocation::Kind::Mapping) {
    std::exchange(allocation->on_release, nullptr)();
    account_.mapped -= allocation->counted;
  } else {
    allocation->heap->give_back(allocation->block,
                                allocation->last_use.load(std::memory_order_relaxed));
    account_.active -= allocation->counted;
    account_.freed += allocation->counted;
    trim();
  }
  if (spare_records_.size() < most_spare_records) spare_records_.push_back(std::move(record));
  note_change();
}

MemoryStats Allocator::stats() {
  Lock lock = collect_and_lock();
  if (account_.clearing.is_pending()) trim_now(lock, account_.clearing.settle(account_.active));
  trim();
  const std::size_t cached = cache();
  MemoryStats stats{.active = account_.active,
                    .peak = account_.peak,
                    .mapped = account_.mapped,
                    .active_with_mapped = account_.active + account_.mapped,
                    .peak_with_mapped = account_.peak_with_mapped,
                    .cache = cached,
                    .fragmented = committed() - account_.active - cached,
                    .memory_limit = account_.memory_limit,
                    .cache_limit = cache_limit(),
                    .system_allocations = account_.system_allocations};
  if (device_.id.type == DeviceType::Cpu) device_.wiring.report(stats);
  return stats;
}

std::size_t Allocator::limit() {
  const Lock lock(account_.mutex);
  return account_.memory_limit;
}

std::size_t Allocator::room() {
  const Lock lock(account_.mutex);
  return account_.memory_limit - std::min(account_.memory_limit, account_.active + account_.mapped);
}

Usage Allocator::usage() {
  const Lock lock(account_.mutex);
  return {account_.memory_limit, account_.active + account_.mapped,
          committed() - account_.active - releasable(), heaps_.back()->granule()};
}

std::vector<BufferInfo> Allocator::snapshot(std::span<const Allocation* const> left_out) {
  const Lock lock = collect_and_lock();
  return list_buffers(account_.live, everything, left_out);
}

void Allocator::reset_peak() {
  const Lock lock = collect_and_lock();
  account_.peak = account_.peak_with_mapped = 0;
  note_change();
}

void Allocator::clear_cache() {
  Lock lock = collect_and_lock();
  account_.clearing.begin(account_.active, releasable());
  if (!account_.clearing.is_pending()) {
    account_.most_needed = 0;
    return trim_now(lock, 0);
  }
  if (account_.has_clearing_thread) return;
  std::thread([device = device_.share()] { device->allocator.clear_when_due(); }).detach();
  account_.has_clearing_thread = true;
}

void Allocator::clear_when_due() {
  Lock lock(account_.mutex);
  Clearing& clearing = account_.clearing;
  while (clearing.is_pending()) {
    if (const auto due = clearing.due(); Clearing::Clock::now() < due) {
      lock.unlock();
      std::this_thread::sleep_until(due);
      lock = collect_and_lock();
      continue;
    }
    const std::size_t kept = clearing.settle(account_.active);
    release(std::max(releasable(), kept) - kept);
    account_.freed = std::min(account_.freed, kept);
  }
  account_.has_clearing_thread = false;
}

bool Allocator::is_relaxed() {
  const Lock lock(account_.mutex);
  return account_.relaxed;
}

std::size_t Allocator::set_memory_limit(std::size_t limit, bool relaxed) {
  Lock lock(account_.mutex);
  const std::size_t previous =
      std::exchange(account_.memory_limit, std::min(limit, account_.ceiling));
  account_.relaxed = relaxed;
  trim_now(lock, cache_limit());
  if (is_capturing() && account_.memory_limit != previous) {
    capture_event(
        account_.queues.front()->device(), Event::Limit,
        fmt::format("from {} to {}", format_size(previous), format_size(account_.memory_limit)));
  }
  return previous;
}

std::size_t Allocator::set_cache_limit(std::size_t limit) {
  Lock lock(account_.mutex);
  const std::size_t previous = cache_limit();
  account_.cache_limit = limit;
  trim_now(lock, limit);
  return previous;
}

std::size_t Allocator::set_wired_limit(Wiring& wiring, std::size_t limit) {
  const Lock lock(account_.mutex);
  const std::size_t previous = std::exchange(wiring.limit, limit);
  std::erase(wirings_, &wiring);
  if (limit != 0) wirings_.push_back(&wiring);
  for (Allocation* live = account_.live; live != nullptr && wiring.wired > limit;
       live = live->next) {
    if (live->wiring == &wiring) wiring.unwire(*live);
  }
  if (limit > previous) {
    for (Allocation* live = account_.live; live != nullptr; live = live->next)
      wiring.try_wire(*live);
  }
  return previous;
}

bool Allocator::leave_locking(const Buffer& buffer) {
  const Lock lock(account_.mutex);
  Allocation& allocation = *buffer.allocation();
  if (!allocation.may_wire || allocation.shares_pages) return false;
  if (allocation.wiring != nullptr) allocation.wiring->unwire(allocation);
  allocation.may_wire = false;
  return true;
}

void Allocator::read_wiring(const Wiring& wiring, MemoryStats& stats) {
  const Lock lock(account_.mutex);
  wiring.report(stats);
}

}  // namespace ferrule::detail
