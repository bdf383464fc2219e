// A convolution of an image with very few channels, as one with more.
//
// Tensor cores want dozens of channels. So blocks of neighbouring pixels become single pixels, and
// a few neighbouring outputs become one, with the weights shifted and filled up with zeros to
// match. Those zeros carry an infinity or a NaN to the outputs a few pixels further on.
#pragma once

#include "base/convolution_shape.h"
#include "ferrule/array.h"

namespace ferrule::detail {

bool gains_by_folding(const ConvolutionShape& shape, DeviceId device);

/// As the forward pass of `plain_convolution`.
Array folded_convolution(const Array& input, const Array& weights, const ConvolutionShape& shape);

}  // namespace ferrule::detail
