// Running a fused program a block at a time, beside the kernel that makes its input or takes its
// result, while that is in the cache.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ferrule/small_vector.h"
#include "kernels/cpu/elementwise/job.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail::cpu {

/// A launch whose kept axes are seen as a matrix, in their order. Its blocks are cut from that.
class BlockedLaunch {
 public:
  /// The columns are its last kept axis, or with a rank of 0 a single one. `block` is the usual
  /// size.
  BlockedLaunch(FusedLaunch whole, int column_rank, TileSize block);
  BlockedLaunch(const BlockedLaunch&) = delete;
  BlockedLaunch& operator=(const BlockedLaunch&) = delete;

  [[nodiscard]] Tiling tiling(const CompiledProgram& program) const;

  FusedLaunch launch;
  SmallVector<FusedOperand, max_program_operands> operands;
  int row_rank;  ///< How many axes make up the rows.

 private:
  TileSize block_;
};

/// Narrows the job to each of the few boxes that make up a range of these axes' positions, calls
/// `visit()`, and restores it.
template <typename Visit>
void for_each_box(FusedJob& job, int axis, int end_axis, Range range, const Visit& visit) {
  if (axis == end_axis) return visit();
  const std::int64_t length = job.shape[axis];
  std::int64_t inner = 1;
  for (int later = axis + 1; later < end_axis; ++later) inner *= job.shape[later];
  while (range.begin < range.end) {
    const std::int64_t position = range.begin / inner;
    const std::int64_t first = range.begin % inner;
    const std::int64_t count = first == 0 ? range.size() / inner : 0;
    const std::int64_t taken = count > 0 ? count * inner : std::min(inner - first, range.size());
    job.narrow(axis, position, std::max<std::int64_t>(count, 1));
    count > 0 ? visit() : for_each_box(job, axis + 1, end_axis, {first, first + taken}, visit);
    job.narrow(axis, -position, length);
    range.begin += taken;
  }
}

/// Runs it on the calling thread, and in its workspace.
void run_block(FusedJob job, Range rows, Range columns = {});

}  // namespace ferrule::detail::cpu
