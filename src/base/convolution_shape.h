// The sizes of a convolution, as its op, its decomposition and its kernels all know them.
#pragma once

#include <array>
#include <compare>
#include <cstdint>

#include "ferrule/dtype.h"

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

/// A dense input (batch, inputs..., channels) and dense weights (filters, taps..., channels /
/// groups) give (batch, outputs..., filters). One of fewer than three axes has leading ones of
/// size 1.
struct ConvolutionShape {
  Dtype dtype = Dtype::Float32;
  std::int64_t batch = 1;
  std::int64_t channels = 1;
  std::int64_t filters = 1;
  std::int64_t groups = 1;
  std::array<ConvolutionAxis, 3> axes;

  [[nodiscard]] std::int64_t count(std::int64_t ConvolutionAxis::*size) const {
    return axes[0].*size * axes[1].*size * axes[2].*size;
  }
  [[nodiscard]] std::int64_t pixels() const { return batch * count(&ConvolutionAxis::output); }
  /// Whether each of several channels has one filter, of its own.
  [[nodiscard]] bool is_depthwise() const {
    return groups > 1 && groups == channels && groups == filters;
  }
  /// How many products go into one result.
  [[nodiscard]] std::int64_t depth() const {
    return count(&ConvolutionAxis::taps) * (channels / groups);
  }
  /// In the input, the weights and the result together.
  [[nodiscard]] std::int64_t elements() const {
    return batch * count(&ConvolutionAxis::input) * channels + (depth() + pixels()) * filters;
  }
  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const ConvolutionShape&, const ConvolutionShape&) = default;
};

}  // namespace ferrule::detail
