// Finding where the extreme of a row is, once a Reduce has its value.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ferrule/dtype.h"
#include "kernels/cpu/copy/copy.h"

namespace ferrule::detail::cpu {

/// A tile, and the extremes of what it continues, with the tile and without it. Where the two
/// differ, the index is set to that of the tile's first element with the new value. NaN equals NaN.
struct Search {
  const std::byte* tile;
  TileSize size;
  std::int64_t stride;  ///< Of its rows.
  const std::byte* extremes;
  const std::byte* earlier_extremes;  ///< Null for a first tile.
  std::uint32_t first_index;
  std::uint32_t* indices;
};

struct LocateLoops {
  void (*in_rows)(const Search& search) = nullptr;
  void (*in_columns)(const Search& search) = nullptr;
};

/// For a real dtype that is no 16-bit float.
extern Dispatched<LocateLoops(Dtype dtype)> locate_loops;

}  // namespace ferrule::detail::cpu
