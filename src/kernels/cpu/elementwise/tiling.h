// How one launch of a fused program is cut into tiles and tasks. See Note [Tiles and registers].
//
// Note [Groups]
// A short last axis would make tiles tiny, or their runs of memory short. So a tile's columns may
// be two axes: several *groups*, each with all of the inner axis. Most operands run on from group
// to group, and stay in place. If the inner axis is reduced, as a group norm's channels are, a Row
// value is held once for each column, and a group's totals are combined at the end of a sweep. Both
// axes may be reduced too, as in the sum over a cropped image.
//
// Note [Scatters]
// An element's updates come in the same order with any number of threads. Tasks split an axis that
// the table has too, if there is one. A small table is copied for each of a fixed number of tasks,
// and the copies are combined in order. Otherwise each thread goes over all the indices and writes
// its own share of the table; for rows, it computes only those that it picks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/sizes.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/elementwise/schedule.h"

#include "kernels/launches/fused.h"

namespace ferrule::detail::cpu {

/// How a launch is spread over tasks.
enum class Split : std::uint8_t {
  Units,
  Parts,  ///< Several tasks share each unit's tiles, and leave partial results in scratch space.
  // See Note [Scatters].
  OwnedAxis,
  PrivateTables,
  Shares,
  PickedRows,
};

/// The most elements that stay in the second cache from one pass over them to the next.
inline constexpr std::int64_t most_cached = 128 * 1024;
/// The room for copies of what the rows that a thread has picked load.
inline constexpr std::int64_t picked_bytes = 32 * kibibyte;

/// A *unit* is one tile's extent of the kept axes, with all of the reduced ones. No result depends
/// on the number of threads.
struct Tiling {
  int rank = 0;
  int kept_rank = 0;
  /// The axes that a tile lies along. With reduced axes, exactly one of the two is among them.
  int row_axis = -1;  ///< -1 if the domain has only one axis.
  int column_axis = 0;
  TileSize tile;  ///< Tiles at the far edges are smaller.
  /// See Note [Groups]. Without them this is the column axis, and each column is a group.
  int inner_axis = 0;
  std::uint32_t grouped = 0;  ///< A bit for each operand that does not run on from group to group.
  bool indexes_by_groups = false;  ///< A Gather or a Scatter takes each row's groups as a tile.
  std::int64_t group_length = 1;
  std::int64_t groups = 1;  ///< In a tile.
  // A bit for each operand.
  std::uint32_t vary_by_column = 0;
  std::uint32_t broadcast = 0;
  std::uint32_t packed = 0;  ///< See packing.h.
  int packed_axis = 0;
  int block_row_rank = 0;  ///< See blocks.h.
  bool multipass = false;
  /// The tile is read where it lies, and has no registers. Its rows may have any stride, unless
  /// they are what is reduced.
  bool reduces_in_place = false;
  /// The tile goes from one operand to the other by `transpose_tile`, and has no registers.
  bool transposes_in_tiles = false;
  std::uint32_t non_temporal_outputs = 0;  ///< A bit for each operand that has such stores.

  std::int64_t units = 1;
  std::int64_t units_per_task = 1;  ///< At the least.
  std::int64_t tiles_per_unit = 1;
  std::int64_t tiles_per_chunk = 1;  ///< See Note [Chunks].

  Split split = Split::Units;
  int owned_axis = 0;
  std::int64_t parts = 1;
  std::int64_t shares = 1;          ///< Or tables.
  std::int64_t table_elements = 0;  ///< Of a private table.
  std::size_t scratch_bytes = 0;

  /// The bytes of each kind of register, without the granule that holds a uniform value.
  std::size_t row_bytes = 0;
  std::size_t element_bytes = 0;
  std::size_t partial_bytes = 0;  ///< Of a Row register in the scratch space.

  /// Whether a Row value belongs to a row of the tile, and not to a column.
  [[nodiscard]] bool reduces_columns() const { return column_axis >= kept_rank; }
  [[nodiscard]] bool reduces_groups() const {
    return !reduces_columns() && inner_axis >= kept_rank;
  }
  [[nodiscard]] std::int64_t step(int axis) const {
    if (axis == column_axis) return groups;
    return axis == row_axis ? tile.rows : axis == inner_axis ? group_length : 1;
  }
};

/// Whether strips should read rows of this length where they lie. They then compute whole vectors
/// of each, which must waste less than copies into dense tiles would take.
inline bool suits_strides(const CompiledProgram& program, std::int64_t columns) {
  const std::int64_t padded = round_up(columns, granule);
  return program.has_assembled_strips && 2 * columns >= granule &&
         (padded - columns) * program.cost_per_element <= 4 * padded;
}

/// With another operand.
bool shares_its_memory(const FusedLaunch& launch, std::size_t slot);

/// What a launch is of.
enum class Extent : std::uint8_t {
  Whole,
  Block,       ///< See blocks.h. Its kept axes may then be given other sizes.
  PartOfRows,  ///< And its one reduced axis too.
};

/// With one task for all: see splitting.h.
Tiling choose_tiling(const CompiledProgram& program, const FusedLaunch& launch,
                     Extent extent = Extent::Whole);
/// The same for a launch that may pack operands: see packing.h.
Tiling choose_packed_tiling(const CompiledProgram& program, const FusedLaunch& launch);

}  // namespace ferrule::detail::cpu
