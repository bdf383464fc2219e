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

#include "kernels/cpu/simd/prefetch.h"
#include "kernels/program.h"

namespace ferrule::detail::cpu {

class TilePrefetcher {
 public:
  struct Tile {
    const std::byte* first;
    std::int64_t element_bytes;
  };

  void clear() { count_ = 0; }
  /// For tiles that are in the cache already: "next" is then so many tiles on.
  void set_lead(std::int64_t tiles) { lead_ = tiles; }
  [[nodiscard]] int operand_count() const { return count_; }
  [[nodiscard]] Tile tile(int operand) const { return next_[operand]; }

  /// An operand's present tile, which has about so many bytes for each element. One that comes
  /// twice counts once.
  void add(int slot, const std::byte* tile, std::int64_t element_bytes, std::int64_t count) {
    const std::byte* const before = std::exchange(earlier_[slot], tile);
    const std::int64_t step = before != nullptr ? tile - before : count * element_bytes;
    if (step == 0) return;
    next_[count_++] = {tile + step * lead_, element_bytes};
    widest_bytes_ = std::max<std::size_t>(count_ == 1 ? 1 : widest_bytes_, element_bytes);
  }

  /// The elements from `begin` to `end` of each next tile, which need not exist, go to the second
  /// cache: the first is full of this tile. The tiles take turns, as memory serves several runs at
  /// once faster than one after another.
  void prefetch(std::int64_t begin, std::int64_t end) const {
    const std::int64_t step = line_bytes >> std::countr_zero(widest_bytes_);
    for (; count_ > 0 && begin < end; begin += step) {
      for (int i = 0; i < count_; ++i)
        cpu::prefetch<2>(next_[i].first, begin * next_[i].element_bytes);
    }
  }

 private:
  std::array<const std::byte*, max_program_operands> earlier_{};
  std::array<Tile, max_program_operands> next_;
  int count_ = 0;
  std::int64_t lead_ = 1;
  std::size_t widest_bytes_ = 1;
};

}  // namespace ferrule::detail::cpu
