// Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace ferrule::detail {

inline constexpr std::array<int, 8> threefry_rotations{13, 15, 26, 6, 17, 29, 16, 24};
inline constexpr std::uint32_t threefry_parity = 0x1BD11BDA;

/// See MapOp::RandomWord.
constexpr std::uint32_t random_word(std::uint64_t key, std::uint32_t index, std::uint32_t count) {
  const std::uint32_t half = count - count / 2;
  const std::uint32_t first = index < half ? index : index - half;
  const auto high = static_cast<std::uint32_t>(key >> 32);
  const auto low = static_cast<std::uint32_t>(key);
  const std::array keys{high, low, high ^ low ^ threefry_parity};
  std::uint32_t x = first + keys[0];
  std::uint32_t y = (first < count / 2 ? first + half : 0) + keys[1];
  for (std::uint32_t block = 1; block <= 5; ++block) {
    for (std::uint32_t round = 0; round < 4; ++round) {
      x += y;
      y = std::rotl(y, threefry_rotations[(block - 1) % 2 * 4 + round]) ^ x;
    }
    x += keys[block % 3];
    y += keys[(block + 1) % 3] + block;
  }
  return index < half ? x : y;
}

}  // namespace ferrule::detail
