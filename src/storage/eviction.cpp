#include "storage/eviction.h"

#include <algorithm>
#include <limits>
#include <mutex>
#include <vector>

#include "runtime/memory/spill.h"
#include "storage/storage.h"

namespace ferrule::detail {
namespace {

constexpr double streamed_factor = 1.5;
/// An array that has to be written out costs two transfers, where another costs one.
constexpr double unbacked_factor = 0.5;

constinit thread_local std::uint64_t evictions = 0;
std::atomic<bool> was_short{false};

bool evict(DeviceId memory, std::size_t size_bytes, Victims victims);

class Roll {
 public:
  Roll() { set_evictor(&evict); }

  void add(const std::shared_ptr<Storage>& storage) {
    const std::lock_guard lock(mutex_);
    if (storages_.size() >= next_sweep_) {
      std::erase_if(storages_, [](const std::weak_ptr<Storage>& old) { return old.expired(); });
      next_sweep_ = 2 * storages_.size() + 256;
    }
    storages_.push_back(storage);
  }

  std::vector<std::shared_ptr<Storage>> in(DeviceId memory) {
    std::vector<std::shared_ptr<Storage>> found;
    std::unique_lock lock(mutex_);
    found.reserve(storages_.size());
    for (const std::weak_ptr<Storage>& each : storages_) found.push_back(each.lock());
    lock.unlock();  // One of these may be the last reference.
    std::erase_if(found, [&](const auto& storage) { return !storage || !storage->is_on(memory); });
    return found;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Storage>> storages_;
  std::size_t next_sweep_ = 0;
};

Roll& roll() {
  static auto* const instance = new Roll;  // Threads may outlive static destructors.
  return *instance;
}

bool evict(DeviceId memory, std::size_t size_bytes, Victims victims) {
  foresee_shortage();
  const std::uint64_t now = step_clock.load(std::memory_order_relaxed);
  const std::vector<std::shared_ptr<Storage>> present = roll().in(memory);
  std::vector<std::pair<double, Storage*>> heap;
  heap.reserve(present.size());
  for (const std::shared_ptr<Storage>& storage : present) {
    const double cost = storage->is_backed(memory) ? 1 : unbacked_factor;
    heap.emplace_back(storage->history.coldness(now) * cost, storage.get());
  }
  std::make_heap(heap.begin(), heap.end());
  std::size_t moved = 0;
  for (; !heap.empty() && moved < size_bytes; heap.pop_back()) {
    std::pop_heap(heap.begin(), heap.end());
    Storage& victim = *heap.back().second;
    if (victims == Victims::Streamed && !victim.history.is_streamed()) break;
    if (!victim.evict(memory)) continue;
    moved += victim.size_bytes();
    ++evictions;
  }
  return moved != 0;
}

}  // namespace

void UseHistory::note_use(std::uint64_t now, std::uint64_t sparsity) {
  constexpr auto relaxed = std::memory_order_relaxed;
  const std::uint64_t last = last_use_.exchange(now, relaxed);
  if (!was_used_.exchange(true, relaxed) || now <= last) return;
  const std::uint64_t gap = (now - last) * sparsity;
  const std::uint64_t period = period_.load(relaxed);
  period_.store(period == 0 ? gap : (3 * period + gap + 2) / 4, relaxed);
}

double UseHistory::coldness(std::uint64_t now) const {
  constexpr auto relaxed = std::memory_order_relaxed;
  const std::uint64_t period = period_.load(relaxed);
  const std::uint64_t next = next_use_.load(relaxed);
  if (is_streamed() && period == 0 && next < now) return std::numeric_limits<double>::infinity();
  const std::uint64_t last = last_use_.load(relaxed);
  const std::uint64_t gap = std::max({now, next, last}) - last;
  return static_cast<double>(std::max(period, gap)) * (is_streamed() ? streamed_factor : 1);
}

void enroll(const std::shared_ptr<Storage>& storage) {
  if (storage->size_bytes() >= fewest_bytes_evicted) roll().add(storage);
}

std::uint64_t evictions_by_thread() { return evictions; }

bool has_been_short() { return was_short.load(std::memory_order_relaxed); }
void foresee_shortage() { was_short.store(true, std::memory_order_relaxed); }

std::size_t movable_bytes(DeviceId memory) {
  std::size_t total = 0;
  for (const std::shared_ptr<Storage>& storage : roll().in(memory))
    total += storage->evictable_bytes(memory);
  return total;
}

}  // namespace ferrule::detail
