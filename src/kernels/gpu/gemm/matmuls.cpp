#include "kernels/gpu/gemm/matmuls.h"

#include <vector>

#include "kernels/gpu/gemm/backend.h"
#include "kernels/gpu/gemm/gemv.h"

namespace ferrule::detail {

struct GpuMatmuls::Kernels {
  explicit Kernels(const Device& device)
      : units(device.info().compute_units),
        gemm(device.info().backend == Backend::Cuda ? make_cuda_gemm(device) : make_metal_gemm()) {}

  [[nodiscard]] bool is_large(const MatmulLaunch& launch) const {
    return gemm->prefers(launch) || !suits_gemv(launch, units);
  }

  int units;
  std::unique_ptr<GemmBackend> gemm;
  PipelineTable gemv;
};

GpuMatmuls::GpuMatmuls(const Device& device) : kernels_(std::make_unique<Kernels>(device)) {}
GpuMatmuls::~GpuMatmuls() = default;

void GpuMatmuls::encode(Encoder& encoder, const MatmulLaunch& launch) const {
  if (kernels_->is_large(launch) && kernels_->gemm->encode(encoder, launch, {})) return;
  encode_gemv(encoder, kernels_->gemv, launch);
}

bool GpuMatmuls::takes(const MatmulLaunch& layout, const MatmulFusion& outline) const {
  return !kernels_->is_large(layout) && outline.reduced == Reduced::Nothing &&
         !outline.prologues[0] && !outline.prologues[1];
}

void GpuMatmuls::encode(Encoder& encoder, const MatmulLaunch& launch,
                        const MatmulFusion& fusion) const {
  const MatrixProgram& epilogue = fusion.epilogue;
  MatmulLaunch stored = launch;
  if (!fusion.stores_product)
    stored.out = encoder.scratch(element_count(epilogue.shape) * size_of(launch.out_dtype()));
  std::vector<FusedOperand> operands(epilogue.operands.begin(), epilogue.operands.end());
  operands[epilogue.slot].data = stored.out;
  const FusedLaunch program{epilogue.shape, 0, operands, epilogue.scalars};
  if (encode_gemv(encoder, stored, *epilogue.kernel, program)) return;
  encode_gemv(encoder, kernels_->gemv, stored);
  epilogue.kernel->encode(encoder, program);
}

}  // namespace ferrule::detail
