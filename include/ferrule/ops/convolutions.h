// Convolutions in one to three dimensions, with the channels last.
//
// The input is (batch, sizes..., channels) and real floating, and the weights are (filters,
// taps..., channels / groups). An option has a number for each spatial axis, or one for all.
#pragma once

#include <cstdint>

#include "ferrule/ops/arguments.h"

namespace ferrule {

struct ConvolutionOptions {
  Shape stride = {1};
  Shape padding_before = {0};  ///< Zeros; a negative number cuts elements off.
  Shape padding_after = {0};
  Shape kernel_dilation = {1};
  Shape input_dilation = {1};  ///< Spreads the input out, with zeros between.
  std::int64_t groups = 1;
  bool flip = false;  ///< Without it the result is a cross-correlation, as in neural networks.
};

Array conv_general(const Array& input, const Array& weights, const ConvolutionOptions& options = {},
                   StreamOrDevice where = {});

struct TransposedOptions {
  Shape stride = {1};
  Shape padding = {0};
  Shape dilation = {1};
  Shape output_padding = {0};
  std::int64_t groups = 1;
};

/// The gradient, with respect to its input, of the convolution with these options.
Array conv_transpose(const Array& input, const Array& weights,
                     const TransposedOptions& options = {}, StreamOrDevice where = {});

enum class ConvolveMode : std::uint8_t {
  Full,   ///< Wherever the two overlap.
  Same,   ///< The middle of that, as long as the longer.
  Valid,  ///< Where they overlap wholly.
};

/// The convolution of two vectors.
Array convolve(const Array& a, const Array& v, ConvolveMode mode = ConvolveMode::Full,
               StreamOrDevice where = {});

}  // namespace ferrule
