// Transposing a matrix that is too large for a core's own caches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/tuning.h"

namespace ferrule::detail::cpu {

/// A copy from contiguous columns to contiguous rows. Strides are in elements.
struct Transposition {
  std::int64_t to_stride;
  std::int64_t from_stride;
  std::size_t element_bytes;
  bool is_non_temporal;

  /// Whether the core follows a band's columns by itself. On Ice Lake that is up to 1.4 times as
  /// fast as prefetching the next band, but a band of bytes has too many.
  [[nodiscard]] bool follows_band() const {
    return tuning().read_order == ReadOrder::ManyRuns && element_bytes > 1;
  }
  /// Otherwise, whether its rows are so far apart that memory takes short runs of them slowly.
  [[nodiscard]] bool suits_blocks() const {
    return tuning().transposes_in_blocks && to_stride * element_bytes % 1024 == 0;
  }
};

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
extern Dispatched<void(const Transposition& transposition, const TransposedTile& tile)>
    transpose_tile;

}  // namespace ferrule::detail::cpu
