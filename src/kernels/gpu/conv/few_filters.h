// Launches the kernel of few_filters.device.h.
#pragma once

#include "kernels/gpu/codegen/parameters.device.h"
#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/launches/convolution.h"

namespace ferrule::detail {

/// For the forward pass.
bool suits_few_filters(const ConvolutionShape& shape);
/// Whether the decomposition of an input's gradient comes to that kernel, and is the quicker way.
bool has_few_channels(const ConvolutionShape& shape);
void encode_few_filters(Encoder& encoder, const PipelineTable& table,
                        const ConvolutionLaunch& launch);
/// A thread takes `lanes` channels: 1, or 16 bytes of them.
KernelDefinition define_few_filters(Dtype dtype, int filters, int lanes);

/// Of a shape that 32 bits can count.
shader::GroupedConvolutionParameters window_parameters(const ConvolutionShape& shape,
                                                       std::int64_t count);

}  // namespace ferrule::detail
