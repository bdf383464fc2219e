// A fused program on a GPU.
#pragma once

#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/gpu/elementwise/fused_variant.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail {

class GpuFusedKernel final : public FusedKernel {
 public:
  explicit GpuFusedKernel(const Program& program) : traits(program) {}

  void encode(Encoder& encoder, const FusedLaunch& launch) const override;

  const ProgramTraits traits;
  /// The GEMV kernels that have this program as their epilogue.
  PipelineTable as_epilogue;

 private:
  PipelineTable variants_;
};

/// Whether the launch suits a kernel of `define_epilogue`.
bool suits_epilogue(const FusedLaunch& launch);
/// The last arguments of such a kernel, which point into `parameters`.
void append_epilogue_arguments(const ProgramTraits& traits, const FusedLaunch& launch,
                               ParameterBlock& parameters, SmallVector<Arg, max_arguments>& args);

}  // namespace ferrule::detail
