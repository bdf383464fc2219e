// Launches the kernels of gemv.device.h and gemv_single.device.h.
#pragma once

#include <cstdint>

#include "kernels/gpu/gemm/kernel_programs.h"

namespace ferrule::detail {

/// Whether the matmul is quicker on `encode_gemv`, which takes any matmul, than on a GEMM.
bool suits_gemv(const MatmulLaunch& launch, const DeviceInfo& device);
/// It takes no prologues, and no reductions. Without an epilogue the kernels are in `table`.
void encode_gemv(Encoder& encoder, const PipelineTable& table, const ProgramCache& cache,
                 const MatmulLaunch& launch, const MatmulFusion& fusion);

/// Tiny is Short with fewer loads in flight.
enum class GemvForm : std::uint8_t { Along, Across, Single, Short, Tiny };
/// `vectors` is 1 or 4.
KernelDefinition define_gemv(Dtype dtype, Dtype out_dtype, GemvForm form, int vectors, int axes,
                             Results results = Results::Stored);

}  // namespace ferrule::detail
