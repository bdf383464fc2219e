// Transposing a matrix that is too large for a core's own caches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/cpu/copy/copy.h"

namespace ferrule::detail::cpu {

/// A copy from contiguous columns to contiguous rows. Strides are in elements.
struct Transposition {
  std::int64_t to_stride;
  std::int64_t from_stride;
  std::size_t element_bytes;
  bool is_non_temporal;  ///< It writes as `copy_non_temporal` does.
};

/// Whether the core follows a band's columns by itself. On Ice Lake that is up to 1.4 times as fast
/// as prefetching the next band, but a band of bytes has too many.
bool follows_band(const Transposition& transposition);
/// Otherwise, whether its rows are so far apart that memory takes short runs of them slowly. On
/// Zen 3, blocks are then 1.05 to 1.5 times as fast as bands, and otherwise 0.9 times. On Zen 4
/// bands are the faster for such rows too.
bool suits_blocks(const Transposition& transposition);

/// The largest tile that suits an array of so many elements. None if plain copies of small tiles
/// are faster.
std::optional<TileSize> tile_for(const Transposition& transposition, std::int64_t count);

struct TransposedTile {
  std::byte* to;
  const std::byte* from;
  TileSize size;
  /// Of the tiles beside it. A cache line that two share may be left to the first, as memory takes
  /// a part of a line slowly.
  std::int64_t columns_before = 0;
  std::int64_t columns_after = 0;
};

/// It may use all of the thread's workspace.
void transpose_tile(const Transposition& transposition, const TransposedTile& tile);

}  // namespace ferrule::detail::cpu
