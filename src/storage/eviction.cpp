// Note [Ranking]
// Each memory keeps a heap of its storages by coldness from one eviction to the next. Those that
// are new or were used since are added to it, and one that comes to the top is looked at again, as
// it may have grown warmer. What only grows colder by waiting is seen when the heap is made anew,
// after changes that number a quarter of the storages. So an eviction takes logarithmic time,
// amortized.
#include "storage/eviction.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "runtime/device_state.h"
#include "runtime/memory/spill.h"
#include "runtime/profile/capture.h"
#include "storage/storage.h"

namespace ferrule::detail {
namespace {

/// An array that has to be written out costs two transfers, where another costs one.
constexpr double unbacked_factor = 0.5;
constexpr std::size_t storages_per_change = 4;
/// How many storages a call of `movable_bytes` may look at, on average.
constexpr std::size_t storages_per_count = 1024;

constinit thread_local std::uint64_t evictions = 0;
std::atomic<bool> was_short{false};
std::atomic<std::uint64_t> end_of_plan{0};

using Storages = std::vector<std::weak_ptr<Storage>>;

double coldness_in(DeviceId memory, const Storage& storage) {
  const std::uint64_t now = step_clock.load(std::memory_order_relaxed);
  const std::uint64_t end = std::max(end_of_plan.load(std::memory_order_relaxed), now);
  return storage.history.coldness(now, end - now) *
         (storage.is_backed(memory) ? 1 : unbacked_factor);
}

class Ranking {
 public:
  void add(DeviceId memory, const Storages& storages) {
    for (const std::weak_ptr<Storage>& each : storages) {
      const std::shared_ptr<Storage> storage = each.lock();
      if (storage && storage->is_on(memory)) push({coldness_in(memory, *storage), each});
    }
  }

  /// Returns how many bytes have left. One that is in use leaves the heap until it is reconsidered.
  std::size_t evict(DeviceId memory, std::size_t size_bytes, Victims victims) {
    std::size_t moved = 0;
    while (!heap_.empty() && moved < size_bytes) {
      std::ranges::pop_heap(heap_, {}, &Entry::coldness);
      const std::shared_ptr<Storage> victim = heap_.back().storage.lock();
      const double before = heap_.back().coldness;
      heap_.pop_back();
      if (!victim || !victim->is_on(memory)) continue;
      const double coldness = coldness_in(memory, *victim);
      // Many grow warmer side by side, and must not all be sorted again at each step.
      const bool is_overtaken =
          coldness < 0.875 * before && !heap_.empty() && coldness < heap_.front().coldness;
      if (is_overtaken || (victims == Victims::Streamed && !victim->history.is_streamed())) {
        push({coldness, victim});
        if (!is_overtaken) break;
      } else if (victim->evict(memory)) {
        moved += victim->size_bytes();
        ++evictions;
        reconsider(*victim);  // It may have come to the host.
      }
    }
    return moved;
  }

 private:
  struct Entry {
    double coldness;
    std::weak_ptr<Storage> storage;
  };

  void push(Entry entry) {
    heap_.push_back(std::move(entry));
    std::ranges::push_heap(heap_, {}, &Entry::coldness);
  }

  std::vector<Entry> heap_;
};

bool evict(DeviceId memory, std::size_t size_bytes, Victims victims);

/// No storage is held under its lock, as that may be the last reference.
class Roll {
 public:
  Roll() { set_evictor(&evict); }

  void add(const std::shared_ptr<Storage>& storage) {
    const std::lock_guard lock(mutex_);
    if (storages_.size() >= next_sweep_) sweep();
    storages_.push_back(storage);
    note_change(storages_.back());
  }

  void reconsider(const std::weak_ptr<Storage>& storage) {
    const std::lock_guard lock(mutex_);
    note_change(storage);
  }

  Storages all() {
    const std::lock_guard lock(mutex_);
    sweep();
    return storages_;
  }

  /// None if it is out of date, or another thread has it.
  std::optional<Ranking> take_ranking(DeviceId id) {
    std::unique_lock lock(mutex_);
    Memory& memory = memory_of(id);
    std::optional<Ranking> ranking = std::exchange(memory.ranking, {});
    const Storages changed = std::exchange(memory.changed, {});
    if (!ranking || is_outdated(++memory.changes)) return std::nullopt;
    lock.unlock();
    ranking->add(id, changed);
    return ranking;
  }

  Ranking new_ranking(DeviceId id) {
    {
      const std::lock_guard lock(mutex_);
      memory_of(id).changes = 0;
    }
    Ranking ranking;
    ranking.add(id, all());
    return ranking;
  }

  void put_back(DeviceId id, Ranking ranking) {
    const std::lock_guard lock(mutex_);
    Memory& memory = memory_of(id);
    if (!is_outdated(memory.changes)) memory.ranking = std::move(ranking);
  }

  /// None if they are to be counted again.
  std::optional<std::size_t> known_unmovable_bytes(DeviceId id) {
    const std::lock_guard lock(mutex_);
    Memory& memory = memory_of(id);
    if (++memory.guesses * storages_per_count >= storages_.size()) memory.unmovable_bytes.reset();
    return memory.unmovable_bytes;
  }

  void set_unmovable_bytes(DeviceId id, std::size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    memory_of(id).unmovable_bytes = size_bytes;
    memory_of(id).guesses = 0;
  }

  void add_unmovable_bytes(std::size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    for (Memory& memory : memories_) {
      if (memory.unmovable_bytes) *memory.unmovable_bytes += size_bytes;
    }
  }

 private:
  struct Memory {
    DeviceId id;
    std::optional<Ranking> ranking = {};
    Storages changed = {};    ///< Since the ranking was last taken.
    std::size_t changes = 0;  ///< Since it was made.
    std::optional<std::size_t> unmovable_bytes = {};
    std::size_t guesses = 0;  ///< Since those were counted.
  };

  Memory& memory_of(DeviceId id) {
    const auto found = std::ranges::find(memories_, id, &Memory::id);
    return found != memories_.end() ? *found : memories_.emplace_back(Memory{id});
  }

  [[nodiscard]] bool is_outdated(std::size_t changes) const {
    return changes * storages_per_change >= storages_.size();
  }

  void note_change(const std::weak_ptr<Storage>& storage) {
    for (Memory& memory : memories_) {
      if (is_outdated(++memory.changes)) {
        memory.ranking.reset();
        memory.changed.clear();
      } else {
        memory.changed.push_back(storage);
      }
    }
  }

  void sweep() {
    std::erase_if(storages_, [](const std::weak_ptr<Storage>& old) { return old.expired(); });
    next_sweep_ = 2 * storages_.size() + 256;
  }

  std::mutex mutex_;
  Storages storages_;
  std::size_t next_sweep_ = 0;
  std::list<Memory> memories_;
};

Roll& roll() {
  static auto* const instance = new Roll;  // Threads may outlive static destructors.
  return *instance;
}

bool evict(DeviceId memory, std::size_t size_bytes, Victims victims) {
  foresee_shortage();
  std::optional<Ranking> ranking = roll().take_ranking(memory);
  std::size_t moved = ranking ? ranking->evict(memory, size_bytes, victims) : 0;
  if (!ranking || (moved == 0 && victims == Victims::Any)) {
    ranking = roll().new_ranking(memory);
    moved = ranking->evict(memory, size_bytes, victims);
  }
  roll().put_back(memory, std::move(*ranking));
  if (moved != 0) capture_event(memory, Event::Spilling, "arrays made way", moved);
  return moved != 0;
}

}  // namespace

void enroll(const std::shared_ptr<Storage>& storage) {
  if (storage->size_bytes() >= fewest_bytes_evicted) roll().add(storage);
}

void reconsider(Storage& storage) {
  if (storage.size_bytes() >= fewest_bytes_evicted) roll().reconsider(storage.weak_from_this());
}

void foresee_steps(std::uint64_t count) {
  end_of_plan.store(step_clock + count, std::memory_order_relaxed);
}

std::uint64_t evictions_by_thread() { return evictions; }

bool has_been_short() { return was_short.load(std::memory_order_relaxed); }
void foresee_shortage() { was_short.store(true, std::memory_order_relaxed); }

std::vector<std::shared_ptr<Storage>> storages_in(DeviceId memory) {
  std::vector<std::shared_ptr<Storage>> found;
  for (const std::weak_ptr<Storage>& each : roll().all()) {
    std::shared_ptr<Storage> storage = each.lock();
    if (storage && storage->is_on(memory)) found.push_back(std::move(storage));
  }
  return found;
}

std::size_t movable_bytes(DeviceId memory) {
  const Usage usage = Device::get(memory).state().allocator.usage();
  const std::optional<std::size_t> unmovable = roll().known_unmovable_bytes(memory);
  if (unmovable && *unmovable <= usage.limit / 4)
    return usage.in_use - std::min(usage.in_use, *unmovable);
  std::size_t total = 0;
  for (const std::shared_ptr<Storage>& storage : storages_in(memory))
    total += storage->evictable_bytes(memory);
  roll().set_unmovable_bytes(memory, usage.in_use - std::min(usage.in_use, total));
  return total;
}

void note_pinned(std::size_t size_bytes) { roll().add_unmovable_bytes(size_bytes); }

}  // namespace ferrule::detail
