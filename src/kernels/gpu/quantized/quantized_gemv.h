// Launches the kernels of quantized_gemv.device.h, quantized_batch.device.h and
// quantized_nibbles.device.h.
#pragma once

#include <cstdint>

#include "kernels/gpu/gemm/kernel_programs.h"
#include "kernels/launches/quantized_matmul.h"

namespace ferrule::detail {

bool suits_quantized_gemv(const QuantizedMatmulShape& shape, const DeviceInfo& device);
/// The epilogue has no reductions. Without one the kernels are in `table`.
void encode_quantized_gemv(Encoder& encoder, const PipelineTable& table, const ProgramCache& cache,
                           const QuantizedMatmulLaunch& launch, const MatmulFusion& fusion);

struct QuantizedGemvForm {
  /// The last two use CUDA's tensor cores. Nibbles is for affine codes of 4 bits.
  enum class Body : std::uint8_t { Teams, Batch, Nibbles };

  Body body;
  /// For a threadgroup: 1 or 4 with Teams, 8, 16 or 32 with Batch, and 1 or 2 with Nibbles.
  int vectors;
  // The template arguments of `QuantizedBatch`.
  int down = 1;
  int along = 4;
  int stages = 2;
  int cluster = 1;
};
KernelDefinition define_quantized_gemv(Dtype dtype, QuantizedFormat format, QuantizedGemvForm form,
                                       bool aligned, Results results = Results::Stored);

}  // namespace ferrule::detail
