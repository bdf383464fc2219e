// Choosing which arrays leave a memory that is full.
//
// Note [Coldness]
// Time is counted in the steps that evals run. An array's coldness is how long it goes between two
// uses: as the running plan foresees it, or else as its past suggests. The coldest leave first.
//
// A model that is read in a cycle has weights that are all equally cold, and evicting the least
// recently used would fetch every one of them for every token. So an array that has made way once
// is *streamed*, and counts as colder than its like. A fixed part then stays, and the rest passes
// through a small window. Experts that are often picked are warmer than others, and what the
// program has stopped using grows colder than all.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "ferrule/device_id.h"

namespace ferrule::detail {

class Storage;

/// It runs only while spilling is on, and once memory has been short.
inline std::atomic<std::uint64_t> step_clock{1};

/// Threads may race on it, which only makes it a worse guess.
class UseHistory {
 public:
  /// `sparsity` is how many times more of the array there is than the use reads.
  void note_use(std::uint64_t now, std::uint64_t sparsity);
  void foresee_use(std::uint64_t then) { next_use_.store(then, std::memory_order_relaxed); }
  void mark_streamed() { is_streamed_.store(true, std::memory_order_relaxed); }

  [[nodiscard]] bool is_streamed() const { return is_streamed_.load(std::memory_order_relaxed); }
  [[nodiscard]] double coldness(std::uint64_t now) const;

 private:
  std::atomic<std::uint64_t> last_use_{step_clock.load(std::memory_order_relaxed)};
  std::atomic<std::uint64_t> next_use_{0};
  std::atomic<std::uint64_t> period_{0};  ///< 0 until the second use.
  std::atomic<bool> was_used_{false};
  std::atomic<bool> is_streamed_{false};
};

/// Lets the storage be evicted from now on, unless it is too small to be worth that.
void enroll(const std::shared_ptr<Storage>& storage);
/// How many evictions the calling thread has caused.
std::uint64_t evictions_by_thread();
/// Whether spilling has been asked for room, or a plan has foreseen that it will be.
bool has_been_short();
void foresee_shortage();
/// What spilling could move out of a memory now.
std::size_t movable_bytes(DeviceId memory);

}  // namespace ferrule::detail
