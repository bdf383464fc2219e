// A convolution with three spatial axes and no dilation of its input.
#pragma once

#include "base/convolution_shape.h"
#include "ferrule/array.h"

namespace ferrule::detail {

/// On the default device. The operands have the shape's dtype, and are not empty. Here a padding
/// may be negative, and the outputs may reach past the input by any amount.
Array plain_convolution(const Array& input, const Array& weights, ConvolutionShape shape);

}  // namespace ferrule::detail
