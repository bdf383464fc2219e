#include "runtime/compile/digest.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace ferrule::detail {

namespace {

// Every step can be undone, so two states that differ never merge on equal input.
struct State {
  std::uint64_t left = 0x243f6a8885a308d3;
  std::uint64_t right = 0x13198a2e03707344;

  static std::uint64_t scramble(std::uint64_t word) {
    word = (word ^ (word >> 32)) * 0x9e3779b97f4a7c15;
    word = (word ^ (word >> 29)) * 0xb7e151628aed2a6b;
    return word ^ (word >> 32);
  }

  void absorb(std::uint64_t word) {
    left = scramble(left ^ word) + right;
    right = scramble(right) ^ std::rotl(left, 23);
  }
};

}  // namespace

std::string digest(std::string_view text) {
  static_assert(std::endian::native == std::endian::little);
  State state;
  for (std::size_t at = 0; at < text.size(); at += sizeof(std::uint64_t)) {
    std::uint64_t word = 0;
    std::memcpy(&word, text.data() + at, std::min(sizeof(word), text.size() - at));
    state.absorb(word);
  }
  state.absorb(text.size());
  state.absorb(0);
  return fmt::format("{:016x}{:016x}", state.left, state.right);
}

}  // namespace ferrule::detail
