// Launches the kernel of fft.device.h.
#pragma once

#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/launches/fft.h"

namespace ferrule::detail {

bool suits_fft_kernel(const FftShape& shape, const FftLayout& layout, Backend backend);
void encode_fft(Encoder& encoder, const PipelineTable& table, const FftLaunch& launch);
/// Each length has a kernel of its own.
KernelDefinition define_fft(const FftShape& shape, const FftLayout& layout, Backend backend);

}  // namespace ferrule::detail
