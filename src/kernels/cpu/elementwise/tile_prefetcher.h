// Prefetching the next tile's operands while this one is computed.
//
// A tile's first steps would otherwise wait for memory, and memory would stand idle during the
// rest. Each operand is expected to move on as it last did, and at first to what follows it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/sizes.h"
#include "kernels/program.h"

namespace ferrule::detail::cpu {

class TilePrefetcher {
 public:
  struct Tile {
    std::uintptr_t first;
    std::size_t element_bytes;

    [[nodiscard]] std::byte* address_of(std::int64_t element) const {
      return reinterpret_cast<std::byte*>(first + element * element_bytes);
    }
    void prefetch(std::int64_t element) const {
      // Into the second cache: the first is full of this tile.
      __builtin_prefetch(address_of(element), 0, 2);
      asm volatile("");  // Or g++ drops the loop around it, as one without effect.
    }
  };

  void clear() { count_ = 0; }
  [[nodiscard]] int operand_count() const { return count_; }
  [[nodiscard]] Tile tile(int operand) const { return next_[operand]; }

  /// An operand's present tile, which is dense.
  void add(int slot, const std::byte* tile, std::size_t element_bytes, std::int64_t count) {
    const auto now = reinterpret_cast<std::uintptr_t>(tile);
    const std::uintptr_t before = std::exchange(earlier_[slot], now);
    const std::uintptr_t step = before != 0 ? now - before : count * element_bytes;
    if (step == 0) return;
    next_[count_++] = {now + step, element_bytes};
    widest_bytes_ = count_ == 1 ? element_bytes : std::max(widest_bytes_, element_bytes);
  }

  /// Asks for the elements from `begin` to `end` of each next tile, which need not exist. The tiles
  /// take turns, as memory serves several runs at once faster than one after another.
  void prefetch(std::int64_t begin, std::int64_t end) const {
    if (count_ == 0) return;
    const auto step =
        static_cast<std::int64_t>(std::size_t{line_bytes} >> std::countr_zero(widest_bytes_));
    if (count_ == 1) {
      for (const Tile only = next_[0]; begin < end; begin += step) only.prefetch(begin);
      return;
    }
    for (; begin < end; begin += step) {
      for (int i = 0; i < count_; ++i) next_[i].prefetch(begin);
    }
  }

 private:
  std::array<std::uintptr_t, max_program_operands> earlier_{};
  std::array<Tile, max_program_operands> next_;
  int count_ = 0;
  std::size_t widest_bytes_ = 1;
};

}  // namespace ferrule::detail::cpu
