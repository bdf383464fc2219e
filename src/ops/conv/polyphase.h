// A convolution whose input is dilated, as a transposed one's is, by its polyphase decomposition.
#pragma once

#include <array>

#include "base/convolution_shape.h"
#include "ferrule/array.h"

namespace ferrule::detail {

/// How far apart the input's elements lie along each spatial axis, with zeros between them.
using InputDilation = std::array<std::int64_t, 3>;

/// As the forward pass of `plain_convolution`. The shape counts the input's real elements.
Array polyphase_convolution(const Array& input, const Array& weights, ConvolutionShape shape,
                            const InputDilation& input_dilation);

/// Exchanges the filters and the channels of each group.
Array transposed_filters(const Array& weights, std::int64_t groups);

}  // namespace ferrule::detail
