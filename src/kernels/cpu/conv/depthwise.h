// The convolution in which each channel has its own filter.
#pragma once

#include <cstddef>

#include "base/convolution_shape.h"
#include "kernels/cpu/simd/dispatch.h"
#include "kernels/launches/convolution.h"

namespace ferrule::detail::cpu {

/// Computes the pixels from `begin` to `end`. The weights are laid out as (taps, channels).
extern Dispatched<void(const ConvolutionShape& shape, const std::byte* input,
                       const std::byte* weights, std::byte* out, std::int64_t begin,
                       std::int64_t end)>
    convolve_depthwise;

}  // namespace ferrule::detail::cpu
