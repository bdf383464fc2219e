// Process-wide counts of work that a warmed-up loop should not be doing. See `ferrule::Counters`.
#pragma once

#include <atomic>
#include <cstdint>

namespace ferrule::detail {

class Counter {
 public:
  void add(std::uint64_t count = 1) noexcept { value_.fetch_add(count, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t value() const noexcept {
    return value_.load(std::memory_order_relaxed);
  }

 private:
  std::atomic<std::uint64_t> value_{0};
};

inline Counter plans_built;
inline Counter kernels_built;
inline Counter update_copies;
inline Counter plan_hits;
inline Counter stages_run;
inline Counter dispatches_run;
inline Counter graph_replays;
inline Counter bytes_fetched;
inline Counter bytes_spilled;
inline Counter evals_fitted;
inline Counter executable_hits;
inline Counter steps_bound;
inline Counter host_matmuls;

}  // namespace ferrule::detail
