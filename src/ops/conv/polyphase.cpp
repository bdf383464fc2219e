// The outputs fall into phases, each of which meets real elements with only some of the taps. So no
// zero is stored or multiplied.
#include "ops/conv/polyphase.h"

#include <algorithm>
#include <numeric>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "ops/conv/plain_convolution.h"
#include "ops/indexing/windows.h"

namespace ferrule::detail {
namespace {

/// The outputs `first`, `first + period`, ... of one axis.
struct Phase {
  std::int64_t first = 0;
  std::int64_t period = 1;
  Slice taps;
  ConvolutionAxis axis;
};

/// Those that any tap reaches. Here the padding of `whole` may be negative.
std::vector<Phase> phases_of(const ConvolutionAxis& whole, std::int64_t spread) {
  const std::int64_t period = spread / std::gcd(spread, whole.stride);
  const std::int64_t tap_step = spread / std::gcd(spread, whole.dilation);
  std::vector<Phase> phases;
  for (std::int64_t first = 0; first < std::min(period, whole.output); ++first) {
    for (std::int64_t tap = 0; tap < std::min(tap_step, whole.taps); ++tap) {
      const std::int64_t place = first * whole.stride + tap * whole.dilation - whole.padding;
      if (place % spread != 0) continue;
      phases.push_back({first,
                        period,
                        {.start = tap, .step = tap_step},
                        {whole.input, ceil_div(whole.taps - tap, tap_step),
                         ceil_div(whole.output - first, period), whole.stride * period / spread,
                         whole.dilation * tap_step / spread, -place / spread}});
    }
  }
  return phases;
}

}  // namespace

Array polyphase_convolution(const Array& input, const Array& weights, ConvolutionShape shape,
                            const InputDilation& input_dilation) {
  std::array<std::vector<Phase>, 3> phases;
  for (int i = 0; i < 3; ++i) phases[i] = phases_of(shape.axes[i], input_dilation[i]);
  const Shape sizes = shape.output_shape();
  Array result = zeros(sizes, shape.dtype);
  const std::size_t count = phases[0].size() * phases[1].size() * phases[2].size();
  for (std::size_t number = 0; number < count; ++number) {
    Window outputs = whole_window(sizes);
    Array taps = weights;
    for (std::size_t i = 0, rest = number; i < 3; rest /= phases[i++].size()) {
      const Phase& phase = phases[i][rest % phases[i].size()];
      const int axis = static_cast<int>(i) + 1;
      narrow(outputs, axis, {.start = phase.first, .step = phase.period});
      taps = slice_axis(taps, axis, phase.taps);
      shape.axes[i] = phase.axis;
    }
    result =
        make_slice_update(result, plain_convolution(input, taps, shape), outputs, default_device());
  }
  return result;
}

Array transposed_filters(const Array& weights, std::int64_t groups) {
  return flatten(swapaxes(unflatten(weights, 0, {groups, -1}), 1, -1), 0, 1);
}

}  // namespace ferrule::detail
