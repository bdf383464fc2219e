#include "kernels/cpu/elementwise/blocks.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/elementwise/interpreter.h"

namespace ferrule::detail::cpu {
namespace {

/// Leaves the last axes of the range whole, up to so many positions.
void clip(Shape& shape, int begin, int end, std::int64_t positions) {
  for (int axis = end - 1; axis >= begin; --axis) {
    shape[axis] = std::min(shape[axis], positions);
    positions = ceil_div(positions, shape[axis]);
  }
}

}  // namespace

BlockedLaunch::BlockedLaunch(FusedLaunch whole, int column_rank, TileSize block)
    : launch(std::move(whole)),
      operands(launch.operands.begin(), launch.operands.end()),
      row_rank(static_cast<int>(launch.shape.size()) - launch.reduced_rank - column_rank),
      block_(block) {
  launch.operands = operands;
}

Tiling BlockedLaunch::tiling(const CompiledProgram& program) const {
  FusedLaunch usual = launch;
  clip(usual.shape, 0, row_rank, block_.rows);
  clip(usual.shape, row_rank, static_cast<int>(usual.shape.size()) - usual.reduced_rank,
       block_.columns);
  Tiling tiling =
      choose_tiling(program, usual, usual.reduced_rank == 0 ? Extent::Whole : Extent::Block);
  // A block must not cut groups.
  const bool has_whole_rows =
      row_rank + 1 == tiling.rank && usual.shape.back() == launch.shape.back();
  if (tiling.inner_axis != tiling.column_axis && !(has_whole_rows && tiling.inner_axis == row_rank))
    tiling = choose_tiling(program, usual, Extent::Block);
  tiling.block_row_rank = row_rank;
  return tiling;
}

void run_block(FusedJob job, Range rows, Range columns) {
  const int row_rank = job.tiling.block_row_rank;
  for_each_box(job, 0, row_rank, rows, [&] {
    for_each_box(job, row_rank, job.tiling.kept_rank, columns,
                 [&] { run_units(job, 0, job.units()); });
  });
}

}  // namespace ferrule::detail::cpu
