// How one launch of a fused program is cut into tiles and tasks. See Note [Tiles and registers].
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/elementwise/schedule.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail::cpu {

/// A *unit* is one tile's extent of the kept axes, with all of the reduced ones. Nothing here
/// depends on the number of threads, so neither does any result.
struct Tiling {
  int rank = 0;
  int kept_rank = 0;
  /// The axes that a tile lies along. With reduced axes, exactly one of the two is among them.
  int row_axis = -1;  ///< -1 if the domain has only one axis.
  int column_axis = 0;
  TileSize tile;  ///< Tiles at the far edges are smaller.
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
  /// If above 1, so many tasks share each unit's tiles, and leave partial results in scratch space.
  std::int64_t parts = 1;

  /// The bytes of each kind of register, without the granule that holds a uniform value.
  std::size_t row_bytes = 0;
  std::size_t element_bytes = 0;

  /// Whether a Row value belongs to a row of the tile, and not to a column.
  [[nodiscard]] bool reduces_columns() const { return column_axis >= kept_rank; }
  [[nodiscard]] std::int64_t step(int axis) const {
    return axis == column_axis ? tile.columns : axis == row_axis ? tile.rows : 1;
  }
};

Tiling choose_tiling(const CompiledProgram& program, const FusedLaunch& launch);

}  // namespace ferrule::detail::cpu
