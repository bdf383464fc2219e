// A convolution's launch.
#pragma once

#include <cstdint>

#include "base/convolution_shape.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// Both operands are aligned to 16. It accumulates in float32 or wider, and float32 is full
/// precision.
struct ConvolutionLaunch {
  ConvolutionShape shape;
  Location input;    ///< The first operand: for the input's gradient, the cotangent.
  Location weights;  ///< The second operand: for the weights' gradient, the cotangent.
  Location out;

  [[nodiscard]] Work work() const {
    return {shape.elements() * size_of(shape.dtype),
            std::uint64_t{2} * shape.pixels() * shape.filters * shape.depth()};
  }
};

}  // namespace ferrule::detail
