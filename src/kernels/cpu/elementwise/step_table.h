// Where a Gather or a Scatter of a fused program finds its table and its indices, for one tile.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cpu/copy/tables.h"
#include "kernels/cpu/elementwise/job.h"
#include "kernels/cpu/elementwise/registers.h"

namespace ferrule::detail::cpu {

class StepTable {
 public:
  StepTable(const FusedJob& job, const TileCursor& cursor, Registers& registers, const Step& step);
  StepTable(const StepTable&) = delete;
  StepTable& operator=(const StepTable&) = delete;

  [[nodiscard]] const TableTile& tile() const { return table_; }

  /// Calls `visit(table, size, first)` for the tile, or for the groups of each of its rows, which
  /// start so many elements into a register. It may be called once.
  template <typename Visit>
  void for_each_plane(const Visit& visit) {
    const TileSize size = cursor_.size_at(step_.level);
    if (!job_.tiling.indexes_by_groups) return visit(table_, size, 0);
    const std::int64_t length = job_.tiling.group_length;
    turn_to_groups();
    for (std::int64_t row = 0; row < size.rows; ++row, go_to_next_row())
      visit(table_, TileSize{size.columns / length, length}, row * size.columns);
  }

 private:
  void turn_to_groups();
  void go_to_next_row();

  const FusedJob& job_;
  const TileCursor& cursor_;
  const Step& step_;
  TableTile table_;
  std::array<IndexTile, max_program_indices> indices_;
  std::array<std::int64_t, max_program_indices> row_bytes_;  ///< Of each index.
};

}  // namespace ferrule::detail::cpu
