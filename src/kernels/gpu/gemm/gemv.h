// Launches the kernels of gemv.device.h and gemv_single.device.h.
#pragma once

#include <cstdint>

#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/launches/matmul.h"

namespace ferrule::detail {

/// Whether the matmul is quicker on `encode_gemv`, which takes any matmul, than on a GEMM.
bool suits_gemv(const MatmulLaunch& launch, int compute_units);
void encode_gemv(Encoder& encoder, const PipelineTable& table, const MatmulLaunch& launch);
/// False, with nothing recorded, if one kernel cannot do both.
bool encode_gemv(Encoder& encoder, const MatmulLaunch& launch, const FusedKernel& program,
                 const FusedLaunch& epilogue);

enum class GemvForm : std::uint8_t { Along, Across, Short, Single };
/// `vectors` is 1 or 4.
KernelDefinition define_gemv(Dtype dtype, Dtype out_dtype, GemvForm form, int vectors, int axes);

}  // namespace ferrule::detail
