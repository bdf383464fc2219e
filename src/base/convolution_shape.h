// The sizes of a convolution, as its op, its decomposition and its kernels all know them.
#pragma once

#include <array>
#include <compare>
#include <cstdint>

#include "ferrule/dtype.h"
#include "ferrule/shape.h"

namespace ferrule::detail {

/// Output o takes, for each tap t, input `o * stride + t * dilation - padding`, or 0 outside.
struct ConvolutionAxis {
  std::int64_t input = 1;
  std::int64_t taps = 1;
  std::int64_t output = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t padding = 0;  ///< Not negative.

  /// How much of the padded input the outputs read.
  [[nodiscard]] std::int64_t reach() const {
    return (output - 1) * stride + (taps - 1) * dilation + 1;
  }
  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const ConvolutionAxis&, const ConvolutionAxis&) = default;
};

/// Which of a convolution's three arrays is computed from the other two.
enum class ConvolutionPass : std::uint8_t {
  Forward,         ///< From the input and the weights.
  InputGradient,   ///< From the output's cotangent and the weights.
  WeightGradient,  ///< From the input and the output's cotangent.
};

/// A dense input (batch, inputs..., channels) and dense weights (filters, taps..., channels /
/// groups) give (batch, outputs..., filters). One of fewer than three axes has leading ones of
/// size 1. The sizes are those of the forward pass, whichever `pass` is.
struct ConvolutionShape {
  Dtype dtype = Dtype::Float32;
  std::int64_t batch = 1;
  std::int64_t channels = 1;
  std::int64_t filters = 1;
  std::int64_t groups = 1;
  std::array<ConvolutionAxis, 3> axes;
  ConvolutionPass pass = ConvolutionPass::Forward;

  [[nodiscard]] ConvolutionShape for_pass(ConvolutionPass other) const {
    ConvolutionShape shape = *this;
    shape.pass = other;
    return shape;
  }
  [[nodiscard]] Shape input_shape() const {
    return {batch, axes[0].input, axes[1].input, axes[2].input, channels};
  }
  [[nodiscard]] Shape weights_shape() const {
    return {filters, axes[0].taps, axes[1].taps, axes[2].taps, channels / groups};
  }
  [[nodiscard]] Shape output_shape() const {
    return {batch, axes[0].output, axes[1].output, axes[2].output, filters};
  }
  /// Of what this pass computes.
  [[nodiscard]] Shape result_shape() const {
    if (pass == ConvolutionPass::Forward) return output_shape();
    return pass == ConvolutionPass::InputGradient ? input_shape() : weights_shape();
  }

  [[nodiscard]] std::int64_t count(std::int64_t ConvolutionAxis::*size) const {
    return axes[0].*size * axes[1].*size * axes[2].*size;
  }
  [[nodiscard]] std::int64_t pixels() const { return batch * count(&ConvolutionAxis::output); }
  /// Whether each of several channels has one filter, of its own.
  [[nodiscard]] bool is_depthwise() const {
    return groups > 1 && groups == channels && groups == filters;
  }
  /// How many products go into one output.
  [[nodiscard]] std::int64_t depth() const {
    return count(&ConvolutionAxis::taps) * (channels / groups);
  }
  /// In the input, the weights and the output together.
  [[nodiscard]] std::int64_t elements() const {
    return batch * count(&ConvolutionAxis::input) * channels + (depth() + pixels()) * filters;
  }
  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const ConvolutionShape&, const ConvolutionShape&) = default;
};

}  // namespace ferrule::detail
