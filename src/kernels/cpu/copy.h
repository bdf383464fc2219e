// Copying a small matrix between any two layouts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ferrule::detail::cpu {

/// The steps along the two axes of a tile, in elements.
struct TileStrides {
  std::int64_t row = 0;
  std::int64_t column = 0;
};

struct TileSize {
  std::int64_t rows = 1;
  std::int64_t columns = 1;

  [[nodiscard]] std::int64_t count() const { return rows * columns; }
  [[nodiscard]] TileStrides dense() const { return {columns, 1}; }
};

/// The two must not overlap. Elements have 1, 2, 4 or 8 bytes.
void copy_tile(std::byte* to, TileStrides to_strides, const std::byte* from,
               TileStrides from_strides, TileSize size, std::size_t element_bytes);
/// Copies a dense tile past the caches, which spares reading what it overwrites. False, with
/// nothing done, unless its rows are whole lines of them.
bool stream_tile(std::byte* to, TileStrides to_strides, const std::byte* from, TileSize size,
                 std::size_t element_bytes);

}  // namespace ferrule::detail::cpu
