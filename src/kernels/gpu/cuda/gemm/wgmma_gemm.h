// Launches the kernels of wgmma_gemm.device.h and bf16x6_gemm.device.h.
#pragma once

#include "base/recent_cache.h"
#include "kernels/gpu/gemm/gemm_encoding.h"

namespace ferrule::detail::cuda {

KernelDefinition define_wgmma_gemm(const GemmEncoding& gemm);
KernelDefinition define_bf16x6_gemm(const GemmEncoding& gemm);

/// It serves one device.
class WgmmaGemm {
 public:
  void encode(Encoder& encoder, const GemmEncoding& gemm) const;

 private:
  /// For each compiled kernel, the pipeline that gives it its tensor maps.
  RecentCache<const Kernel*, Pipeline> launchers_{1024};
};

}  // namespace ferrule::detail::cuda
