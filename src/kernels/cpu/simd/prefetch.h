// Prefetching, at once or a few cache lines at a time.
#pragma once

#include <cstdint>

#include "base/sizes.h"

namespace ferrule::detail::cpu {

/// The cache line that is `ahead` elements on, which need not exist.
template <int CacheLevel = 1, typename T>
[[gnu::always_inline]] inline void prefetch(const T* from, std::int64_t ahead) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(from) + ahead * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - CacheLevel);
  asm volatile("");  // Or g++ may drop a loop of these, as one without effect.
}

template <int CacheLevel = 1, typename T>
void prefetch_run(const T* from, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += line_bytes / sizeof(T)) prefetch<CacheLevel>(from, i);
  prefetch<CacheLevel>(from, count - 1);
}

/// Prefetches rows into the second cache, in between other work. A core has about a dozen places
/// for misses of its first cache. A burst of requests takes them all, and its arithmetic then
/// stands still for want of operands.
class RowPrefetcher {
 public:
  RowPrefetcher() = default;
  template <typename T>
  RowPrefetcher(const T* first, std::int64_t stride, std::int64_t rows, std::int64_t columns)
      : row_(reinterpret_cast<const char*>(first)),
        row_bytes_(columns * sizeof(T)),
        stride_bytes_(stride * sizeof(T)),
        rows_left_(rows) {}

  /// The next lines of so many rows side by side, if any are left. They may lie past the end.
  template <int Lines, int Rows = 1>
  [[gnu::always_inline]] void advance() {
    if (rows_left_ <= 0) return;
#pragma GCC unroll 8
    for (int i = 0; i < Lines * Rows; ++i)
      prefetch<2>(row_, done_ + i % Rows * stride_bytes_ + i / Rows * line_bytes);
    done_ += Lines * line_bytes;
    if (done_ < row_bytes_) return;
    // A row that does not start a line ends in one more.
    for (int i = 0; i < Rows; ++i, row_ += stride_bytes_) prefetch<2>(row_, row_bytes_ - 1);
    done_ = 0;
    rows_left_ -= Rows;
  }

 private:
  // No two that change are neighbours, or g++ would update them in a vector register.
  const char* row_ = nullptr;
  std::int64_t row_bytes_ = 0;
  std::int64_t done_ = 0;
  std::int64_t stride_bytes_ = 0;
  std::int64_t rows_left_ = 0;
};

}  // namespace ferrule::detail::cpu
