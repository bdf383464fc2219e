// Gathering a tile from a table, and scattering one to it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "base/indexing.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail::cpu {

/// Calls `visit(std::type_identity<Index>{})` for the dtype of an index.
template <typename Visitor>
decltype(auto) visit_index(Dtype dtype, const Visitor& visit) {
  if (dtype == Dtype::Int32) return visit(std::type_identity<std::int32_t>{});
  if (dtype == Dtype::UInt32) return visit(std::type_identity<std::uint32_t>{});
  return visit(std::type_identity<std::int64_t>{});
}

/// The values of one index over a tile.
struct IndexTile {
  const std::byte* data;
  TileStrides strides;
  Dtype dtype;  ///< int32, uint32 or int64.
  IndexedAxis axis;
};

/// The elements of a table that a tile's points lead to.
struct TableTile {
  std::byte* data;  ///< The table's first element.
  /// The offset of the tile's first point, and of the others from that, if all indices were 0.
  std::int64_t offset;
  TileStrides strides;
  std::int64_t element_bytes;
  std::span<const IndexTile> indices;
  std::int64_t* faults = nullptr;  ///< Unless it is null, as `IndexedLaunch::faults`.

  /// For how many rows past the tile the indices may be read, to prefetch their runs.
  std::int64_t later_rows = 0;

  /// Whether each row of the tile has one value of each index.
  [[nodiscard]] bool is_indexed_by_rows() const;
  /// Whether each is then a plain run of the table.
  [[nodiscard]] bool is_in_runs() const { return strides.column == 1 && is_indexed_by_rows(); }
};

/// The part of a table that one of several threads writes. A run belongs where it starts.
struct Share {
  std::uint32_t index = 0;
  std::uint32_t count = 1;

  /// Blocks of the table are dealt out by a hash, as those that are hit most are often neighbours.
  static constexpr int block_bits = 10;
  static constexpr std::uint32_t multiplier = 0x9e3779b1;

  [[nodiscard]] bool owns(std::int64_t offset) const {
    const std::uint32_t hash = static_cast<std::uint32_t>(offset >> block_bits) * multiplier;
    return std::uint64_t{hash} * count >> 32 == index;
  }
};

/// The points of a block that a scatter takes, and their items.
struct Updates {
  std::byte* table;
  const std::int64_t* offsets;
  const std::byte* items;
  std::int64_t item_stride;
  const std::int64_t* picked;  ///< Which of the block's points, or null for all.
  std::int64_t count;
  std::int64_t known = count;  ///< The offsets past `count` are of runs that come next.
};

struct ScatterLoops {
  void (*elements)(const Updates& updates) = nullptr;
  /// Each point is the start of a run, in the table and in the items.
  void (*runs)(const Updates& updates, std::int64_t length) = nullptr;
  std::uint64_t identity = 0;  ///< The element that changes no other, for an op that combines.
};

/// Of an overwrite's dtype, only the size counts.
extern Dispatched<ScatterLoops(ScatterOp op, Dtype dtype)> scatter_loops;
/// Copies the runs of a table at the first offsets to rows that are `to_stride_bytes` apart.
/// The other offsets come next.
extern Dispatched<void(std::byte* to, std::int64_t to_stride_bytes, const std::byte* table,
                       std::span<const std::int64_t> offsets, TileSize size,
                       std::int64_t element_bytes)>
    gather_runs;
/// How many runs ahead those are prefetched.
inline constexpr std::int64_t runs_ahead = 12;
/// Gathers the first row's elements by its only index, until one is not in range as it stands.
/// Gives how many it took.
extern Dispatched<std::int64_t(std::byte* to, const TableTile& table, std::int64_t count)>
    gather_in_range;

/// The offsets `start + i * step` of a line of points, or those that `offsets` has if `adds`, moved
/// by an index with adjacent values. It stops at a vector that is not whole, or has a value that is
/// not in range as it stands, and gives how many it took.
extern Dispatched<std::int64_t(std::int64_t* offsets, const IndexTile& index, std::int64_t start,
                               std::int64_t step, bool adds, std::int64_t count)>
    locate_in_range;
/// Keeps the offsets that the share owns, and lists their numbers, from `first` on. Gives how many.
extern Dispatched<std::int64_t(std::int64_t* offsets, std::int64_t* numbers, std::int64_t first,
                               std::int64_t count, Share share)>
    keep_owned;

/// Writes rows of adjacent elements. An index out of range is clamped, or gives `fill` unless that
/// is 0: see `IndexedLaunch::fill`.
void gather_tile(std::byte* to, std::int64_t to_stride, const TableTile& table, TileSize size,
                 std::uint64_t fill);
/// The element that the first point leads to, or null if an index is out of range.
const std::byte* find_first(const TableTile& table);

/// Takes the points in order, but for those out of range and those of other shares. A table that
/// is in runs needs items with a column stride of 1.
void scatter_tile(const TableTile& table, const std::byte* items, TileStrides item_strides,
                  TileSize size, const ScatterLoops& loops, Share share = {});

/// The most points whose places are worked out at once.
inline constexpr std::int64_t block_points = 512;
/// For a table in runs: lists those of so many rows from `first` on that belong to the share, and
/// gives their number. A row out of range belongs to one share too.
std::int64_t pick_rows(std::int64_t* picked, const TableTile& table, std::int64_t first,
                       std::int64_t count, Share share);

}  // namespace ferrule::detail::cpu
