#include "kernels/cpu/copy/transposition.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cstring>

#include "kernels/harness.h"

namespace ferrule::detail::testing {
namespace {

TEST_CASE("a large transposition writes its tiles and nothing else, at any alignment") {
  for_each_tuning([] {
    Random random(1);
    for (int round = 0; round < 60; ++round) {
      const auto width = random.pick<std::int64_t>({1, 2, 4, 8});
      // The tallest have no room in the workspace for a line of each row.
      const cpu::TileSize size{round % 20 == 1 ? 2100 : random.between(1, 300),
                               random.between(1, 600)};
      const bool fills_lines = random.one_in(3);
      const std::int64_t to_stride = random.one_in(3) ? 1024
                                     : fills_lines    ? 704
                                                      : size.columns + random.between(0, 2);
      const std::int64_t from_stride = size.rows + random.between(0, 2);
      std::vector<std::byte> from(size.columns * from_stride * width);
      std::generate(from.begin(), from.end(), [&] { return std::byte(random.bits()); });

      std::vector<std::byte> to(size.rows * to_stride * width + 256, std::byte{7});
      std::vector<std::byte> expected = to;
      // A complex64 is aligned only to half its size.
      const auto start =
          -reinterpret_cast<std::uintptr_t>(to.data()) % 64 + 64 +
          (fills_lines ? 0 : random.between(0, 15) * std::min<std::int64_t>(width, 4));
      for (std::int64_t row = 0; row < size.rows; ++row) {
        for (std::int64_t column = 0; column < size.columns; ++column) {
          std::memcpy(&expected[start + (row * to_stride + column) * width],
                      &from[(column * from_stride + row) * width], width);
        }
      }
      const std::int64_t step = random.one_in(3) ? size.columns : random.between(1, 300);
      for (std::int64_t left = 0; left < size.columns; left += step) {
        const std::int64_t columns = std::min(step, size.columns - left);
        cpu::transpose_tile(
            {to_stride, from_stride, static_cast<std::size_t>(width), round % 4 != 0},
            {&to[start + left * width],
             &from[left * from_stride * width],
             {size.rows, columns},
             left,
             size.columns - left - columns});
      }
      cpu::fence_non_temporal();
      CAPTURE(round);
      CHECK(std::equal(to.begin(), to.end(), expected.begin()));
    }
  });
}

}  // namespace
}  // namespace ferrule::detail::testing
