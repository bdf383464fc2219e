#include "kernels/hybrid/rates.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <mutex>

namespace ferrule::detail {

bool Rate::wants_sample() {
  const std::uint64_t offer = offers_.fetch_add(1, std::memory_order_relaxed);
  return offer < 64 || offer % 7 == 0;
}

/// A thread that the system has set aside, or a kernel's first run, must not count for much.
void Rate::add(std::size_t size_bytes, double seconds) {
  const double before = seconds_per_byte();
  const double seen = std::min(seconds / static_cast<double>(size_bytes), 1.5 * before);
  seconds_.store(before + (seen - before) / 8, std::memory_order_relaxed);
}

void Rate::pass_over() {
  seconds_.store(std::max(seconds_per_byte() * 0.995, 1e-12), std::memory_order_relaxed);
}

Rates& rates_for(const QuantizedMatmulShape& shape) {
  const auto magnitude = [](std::int64_t count) {
    return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(count)));
  };
  const std::array key{static_cast<int>(shape.dtype),
                       static_cast<int>(shape.format.coding),
                       shape.format.bits,
                       shape.has_indices ? magnitude(shape.pairs) : 0,
                       magnitude(shape.m),
                       magnitude(shape.n * shape.k) / 2};
  static std::mutex mutex;
  // Threads may outlive static destructors.
  static auto& known = *new std::map<std::array<int, 6>, Rates>;
  const std::lock_guard lock(mutex);
  return known[key];
}

}  // namespace ferrule::detail
