// A fused program on a GPU.
#pragma once

#include <array>
#include <memory>

#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/gpu/elementwise/fused_variant.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail {

class GpuFusedKernel final : public FusedKernel {
 public:
  explicit GpuFusedKernel(const Program& program);

  void encode(Encoder& encoder, const FusedLaunch& launch) const override;
  void encode_all(Encoder& encoder, std::span<const FusedLaunch> launches) const override;
  /// For a program with rows, which are then never split, so that it takes no scratch space.
  void encode_unsplit(Encoder& encoder, const FusedLaunch& launch) const;

  const ProgramTraits traits;
  /// The scans that have it as their prologue, for each ScanOp and each kernel.
  std::array<std::array<PipelineTable, 3>, 5> as_prologue;

 private:
  void encode_together(Encoder& encoder, std::span<const FusedLaunch> launches) const;

  PipelineTable variants_;
  /// The same program in fewer passes, if it can be. See Note [Online reductions].
  std::unique_ptr<const GpuFusedKernel> online_;
};

/// As `KernelSet::takes_whole_rows`.
bool suits_whole_rows(const RowsShape& shape, int compute_units);

}  // namespace ferrule::detail
