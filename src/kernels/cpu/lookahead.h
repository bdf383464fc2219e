// Fetching the next tile's operands while this one is computed.
//
// A tile's first steps would otherwise wait for memory, and memory would stand idle during the
// rest. Each operand is expected to move on as it last did, and at first to what follows it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kernels/program.h"

namespace ferrule::detail::cpu {

class Lookahead {
 public:
  void clear() { count_ = 0; }
  [[nodiscard]] bool is_empty() const { return count_ == 0; }

  /// An operand's present tile, which is dense.
  void add(int slot, const std::byte* tile, std::size_t element_bytes, std::int64_t count) {
    const auto now = reinterpret_cast<std::uintptr_t>(tile);
    const std::uintptr_t before = std::exchange(earlier_[slot], now);
    const std::uintptr_t step = before != 0 ? now - before : count * element_bytes;
    if (step != 0) next_[count_++] = {now + step, element_bytes};
  }

  /// Asks for the elements from `begin` to `end` of each next tile, which need not exist.
  void fetch(std::int64_t begin, std::int64_t end) const {
    constexpr std::size_t line_bytes = 64;
    for (int i = 0; i < count_; ++i) {
      const auto [first, size] = next_[i];
      for (std::uintptr_t at = first + begin * size; at < first + end * size; at += line_bytes) {
        // Into the second cache: the first is full of this tile.
        __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
        asm volatile("");  // Or g++ drops the loop, as one without effect.
      }
    }
  }

 private:
  struct Tile {
    std::uintptr_t first;
    std::size_t element_bytes;
  };
  std::array<std::uintptr_t, max_program_operands> earlier_{};
  std::array<Tile, max_program_operands> next_;
  int count_ = 0;
};

}  // namespace ferrule::detail::cpu
