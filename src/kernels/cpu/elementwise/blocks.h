// Running a fused program a block at a time, beside the kernel that makes its input or takes its
// result, while that is in the cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ferrule/small_vector.h"
#include "kernels/cpu/elementwise/job.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail::cpu {

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 1;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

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

/// Runs it on the calling thread, and in its workspace.
void run_block(const FusedJob& job, Range rows, Range columns = {});

}  // namespace ferrule::detail::cpu
