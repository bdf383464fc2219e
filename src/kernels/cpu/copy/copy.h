// Copying a small matrix between any two layouts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/simd/dispatch.h"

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
extern Dispatched<void(std::byte* to, TileStrides to_strides, const std::byte* from,
                       TileStrides from_strides, TileSize size, std::size_t element_bytes)>
    copy_tile;

/// The steps of a tile whose columns are in groups.
struct GroupStrides {
  std::int64_t row = 0;
  std::int64_t group = 0;
  std::int64_t column = 0;
};
/// The same for such a tile.
extern Dispatched<void(std::byte* to, GroupStrides to_strides, const std::byte* from,
                       GroupStrides from_strides, TileSize size, std::int64_t group_length,
                       std::int64_t element_bytes)>
    copy_groups;

/// Non-temporal stores bypass the caches, and do not read what they overwrite. Other threads see
/// the bytes only after this one's `fence_non_temporal`.
extern Dispatched<void(std::byte* to, const std::byte* from, std::int64_t size_bytes)>
    copy_non_temporal;
void fence_non_temporal();
/// Of a shorter run, too much shares its cache lines with others.
inline constexpr std::int64_t shortest_non_temporal_bytes = 256;

}  // namespace ferrule::detail::cpu
