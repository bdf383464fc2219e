// Running a fused program a block at a time, beside the kernel that makes its input or takes its
// result, while that is in the cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "ferrule/small_vector.h"
#include "kernels/cpu/elementwise/job.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail::cpu {

/// A launch whose kept axes are seen as a matrix, in their order. Its blocks are cut from that.
class BlockedLaunch {
 public:
  /// `block` is the usual size. With one column the domain needs no axis of that length.
  BlockedLaunch(const FusedLaunch& whole, std::int64_t columns, TileSize block);
  BlockedLaunch(const BlockedLaunch&) = delete;
  BlockedLaunch& operator=(const BlockedLaunch&) = delete;

  /// None if the axes cannot be split so.
  [[nodiscard]] std::optional<Tiling> tiling(const CompiledProgram& program) const;

  FusedLaunch launch;
  SmallVector<FusedOperand, max_program_operands> operands;
  int row_rank = -1;  ///< How many axes make up the rows.

 private:
  TileSize block_;
};

/// Calls `visit(job)` for each of the few boxes that make up a range of these axes' positions.
template <typename Visit>
void for_each_box(const FusedJob& job, int axis, int end_axis, Range range, const Visit& visit) {
  if (axis == end_axis) return visit(job);
  std::int64_t inner = 1;
  for (int later = axis + 1; later < end_axis; ++later) inner *= job.shape[later];
  while (range.begin < range.end) {
    FusedJob box = job;
    const std::int64_t first = range.begin % inner;
    const std::int64_t count = first == 0 ? range.size() / inner : 0;
    box.narrow(axis, range.begin / inner, std::max<std::int64_t>(count, 1));
    const std::int64_t taken = count > 0 ? count * inner : std::min(inner - first, range.size());
    count > 0 ? visit(box) : for_each_box(box, axis + 1, end_axis, {first, first + taken}, visit);
    range.begin += taken;
  }
}

/// Runs it on the calling thread, and in its workspace.
void run_block(const FusedJob& job, Range rows, Range columns = {});

}  // namespace ferrule::detail::cpu
