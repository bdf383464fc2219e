// Walking over the pixels of a convolution, and the kernel in which each channel has its own
// filter.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "base/convolution_shape.h"
#include "base/sizes.h"

namespace ferrule::detail::cpu {

/// The taps of one axis that fall inside the input.
struct TapRange {
  std::int64_t begin;
  std::int64_t end;
};

/// A place in the output.
class Pixel {
 public:
  Pixel(const ConvolutionShape& shape, std::int64_t index) {
    for (int axis = 2; axis >= 0; index /= shape.axes[axis--].output)
      at_[axis] = index % shape.axes[axis].output;
    image_ = index;
  }

  void advance(const ConvolutionShape& shape) {
    for (int axis = 2; axis >= 0; at_[axis--] = 0) {
      if (++at_[axis] < shape.axes[axis].output) return;
    }
    ++image_;
  }

  [[nodiscard]] TapRange taps(const ConvolutionShape& shape, int axis) const {
    const ConvolutionAxis& sizes = shape.axes[axis];
    const std::int64_t first = place(shape, axis, 0);
    const std::int64_t begin =
        first >= 0 ? 0 : std::min(sizes.taps, ceil_div(-first, sizes.dilation));
    if (place(shape, axis, sizes.taps - 1) < sizes.input) return {begin, sizes.taps};
    return {begin, first >= sizes.input ? begin : ceil_div(sizes.input - first, sizes.dilation)};
  }

  /// The number of the input's pixel under a tap.
  [[nodiscard]] std::int64_t input_at(const ConvolutionShape& shape, std::int64_t depth,
                                      std::int64_t row, std::int64_t column) const {
    const std::int64_t plane = image_ * shape.axes[0].input + place(shape, 0, depth);
    return (plane * shape.axes[1].input + place(shape, 1, row)) * shape.axes[2].input +
           place(shape, 2, column);
  }

 private:
  [[nodiscard]] std::int64_t place(const ConvolutionShape& shape, int axis,
                                   std::int64_t tap) const {
    const ConvolutionAxis& sizes = shape.axes[axis];
    return at_[axis] * sizes.stride + tap * sizes.dilation - sizes.padding;
  }

  std::int64_t image_;
  std::array<std::int64_t, 3> at_{};
};

/// Computes the pixels from `begin` to `end`. The weights are laid out as (taps, channels).
void convolve_depthwise(const ConvolutionShape& shape, const std::byte* input,
                        const std::byte* weights, std::byte* out, std::int64_t begin,
                        std::int64_t end);

}  // namespace ferrule::detail::cpu
