// A convolution with three spatial axes and no dilation of its input, and its two gradients.
#pragma once

#include "base/convolution_shape.h"
#include "ferrule/array.h"

namespace ferrule::detail {

/// The shape's pass, on the default device. The operands have the shape's dtype. Here the outputs
/// may reach past the input by any amount, and in the forward pass a padding may be negative.
Array plain_convolution(const Array& first, const Array& second, ConvolutionShape shape);

/// Whether it is short, depthwise and along one axis, as before a recurrence. Such a one decomposes
/// into Maps, which is better than a kernel: they fuse with its padding and its activation.
bool is_sum_of_shifts(const ConvolutionShape& shape);

}  // namespace ferrule::detail
