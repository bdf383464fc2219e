// How an array has been used, and when it will be again.
//
// Note [Coldness]
// Time is counted in the steps that evals run. An array's coldness is how long it will go unused:
// as the running plan foresees it, or else as its past suggests, but at least until that plan ends.
// The coldest leave first.
//
// A model that is read in a cycle has weights that are all equally cold, and evicting the least
// recently used would fetch every one of them for every token. So an array that has made way once
// is *streamed*, and counts as colder than its like. A fixed part then stays, and the rest passes
// through a small window. Experts that are often picked are warmer than others, and what the
// program has stopped using grows colder than all.
#pragma once

#include <atomic>
#include <cstdint>

namespace ferrule::detail {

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
  [[nodiscard]] bool was_used() const { return was_used_.load(std::memory_order_relaxed); }
  /// The steps between two uses, by its past alone.
  [[nodiscard]] std::uint64_t interval(std::uint64_t now) const;
  /// `steps_left` are those of the running plan.
  [[nodiscard]] double coldness(std::uint64_t now, std::uint64_t steps_left) const;

 private:
  std::atomic<std::uint64_t> last_use_{step_clock.load(std::memory_order_relaxed)};
  std::atomic<std::uint64_t> next_use_{0};
  std::atomic<std::uint64_t> period_{0};  ///< 0 until the second use.
  std::atomic<bool> was_used_{false};
  std::atomic<bool> is_streamed_{false};
};

}  // namespace ferrule::detail
