// When `clear_cache` gives memory back.
//
// Note [Futile clears]
// Some training loops clear the cache after every step, and then need all of it again. Giving pages
// back and mapping them again can take longer than the step. So after several such rounds a clear
// is put off, until someone reads the statistics or a second has passed. What has been needed again
// by then stays, as it would have come back anyway.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "base/sizes.h"

namespace ferrule::detail {

class Clearing {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds delay{1};

  void note_use(std::size_t active) { most_active_ = std::max(most_active_, active); }

  /// For a call of `clear_cache`. It then `is_pending` if it should be put off.
  void begin(std::size_t active, std::size_t cache) {
    const bool was_futile = cleared_ >= least_bytes && most_active_ - active_then_ >= cleared_ / 2;
    futile_rounds_ = was_futile ? futile_rounds_ + 1 : 0;
    is_pending_ = futile_rounds_ >= rounds_to_see;
    due_ = Clock::now() + delay;
    cleared_ = cache;
    most_active_ = active_then_ = active;
  }

  [[nodiscard]] bool is_pending() const { return is_pending_; }
  [[nodiscard]] Clock::time_point due() const { return due_; }

  /// Ends the wait, and gives how much cache may stay.
  std::size_t settle(std::size_t active) {
    is_pending_ = false;
    if (most_active_ > active_then_)
      return most_active_ - active + (most_active_ - active_then_) / 4;
    futile_rounds_ = 0;  // Nothing followed the clear, so this was no such loop.
    return 0;
  }

 private:
  static constexpr std::size_t least_bytes = 16 * mebibyte;
  static constexpr std::size_t rounds_to_see = 3;

  bool is_pending_ = false;
  std::size_t futile_rounds_ = 0;
  Clock::time_point due_;
  std::size_t cleared_ = 0;
  std::size_t active_then_ = 0;
  std::size_t most_active_ = 0;
};

}  // namespace ferrule::detail
