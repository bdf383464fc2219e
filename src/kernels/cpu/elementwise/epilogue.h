// Running a matmul's epilogue on each tile of its product. See Note [Anchors].
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/cpu/elementwise/blocks.h"
#include "kernels/cpu/elementwise/fused.h"
#include "kernels/launches/matmul.h"

namespace ferrule::detail::cpu {

const CompiledProgram& program_of(const MatrixProgram& epilogue);

/// For an epilogue that reduces nothing, or each row. In that case a tile that is narrower than the
/// rows is one *part* of them, and the program must have one pass.
class EpilogueLaunch {
 public:
  /// It asks for the matmul's scratch space together with its own.
  EpilogueLaunch(Encoder& encoder, const MatmulFusion& fusion, TileSize tile,
                 std::size_t scratch_bytes);

  [[nodiscard]] const Location& scratch() const { return scratch_; }
  /// With its operands and one more for the launch and for scratch space, `args` must fit a
  /// dispatch.
  void encode(std::string_view name, InterpretedKernel::Anchor run, std::span<const Arg> args,
              Work work) const;

 private:
  Encoder& encoder_;
  const InterpretedKernel& kernel_;
  BlockedLaunch blocked_;
  Tiling tiling_;
  std::size_t own_scratch_at_;
  Location scratch_;
};

struct ProductTile {
  std::byte* data;
  std::int64_t stride;  ///< Of its rows, in elements.
  Range rows;
  Range columns;
  std::int64_t part = 0;
};

/// On the calling thread, and in its workspace.
void run_epilogue(const FusedJob& job, const ProductTile& tile);
/// Once all tiles have run.
void finish_epilogue(const FusedJob& job);

}  // namespace ferrule::detail::cpu
