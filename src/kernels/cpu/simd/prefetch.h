// Asking for rows of memory a few cache lines at a time, in between other work.
//
// A core has about a dozen places for misses of its first cache. A burst of requests takes them
// all, and its arithmetic then stands still for want of operands from the second.
#pragma once

#include <cstdint>

#include "base/sizes.h"

namespace ferrule::detail::cpu {

class RowPrefetcher {
 public:
  RowPrefetcher() = default;
  template <typename T>
  RowPrefetcher(const T* first, std::int64_t stride, std::int64_t rows, std::int64_t columns)
      : row_(reinterpret_cast<std::uintptr_t>(first)),
        row_bytes_(columns * sizeof(T)),
        next_(row_),
        stride_bytes_(stride * sizeof(T)),
        rows_left_(rows) {}

  [[nodiscard]] bool is_done() const { return rows_left_ <= 0; }

  /// The next lines, if any are left. The last of a row may lie past its end.
  template <int CacheLevel, int Lines>
  [[gnu::always_inline]] void prefetch() {
    if (is_done()) return;
#pragma GCC unroll 8
    for (int i = 0; i < Lines; ++i)
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + i * line_bytes), 0, 4 - CacheLevel);
    asm volatile("");  // Or g++ may drop a loop of these, as one without effect.
    next_ = round_down(next_, line_bytes) + Lines * line_bytes;
    if (next_ < row_ + row_bytes_) return;
    next_ = row_ += stride_bytes_;
    --rows_left_;
  }

 private:
  // No two that change are neighbours, or g++ would update them in a vector register.
  std::uintptr_t row_ = 0;
  std::uintptr_t row_bytes_ = 0;
  std::uintptr_t next_ = 0;
  std::uintptr_t stride_bytes_ = 0;
  std::int64_t rows_left_ = 0;
};

}  // namespace ferrule::detail::cpu
