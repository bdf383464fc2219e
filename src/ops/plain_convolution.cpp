#include "ops/plain_convolution.h"

#include <algorithm>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// The decomposition lays the windows out in parts of at most this size.
constexpr std::int64_t most_window_bytes = 64 * mebibyte;
/// Groups with fewer filters are not worth a matrix product.
constexpr std::int64_t fewest_filters_multiplied = 4;

Shape result_shape(const ConvolutionShape& shape) {
  return {shape.batch, shape.axes[0].output, shape.axes[1].output, shape.axes[2].output,
          shape.filters};
}

/// Just what the outputs read, with its zeros.
Array padded_to_reach(const Array& input, ConvolutionShape& shape) {
  Array part = input;
  std::vector<PadWidth> widths(input.ndim());
  for (int i = 0; i < 3; ++i) {
    ConvolutionAxis& axis = shape.axes[i];
    part = slice_axis(part, i + 1, {0, axis.reach() - axis.padding});
    widths[i + 1] = {axis.padding, axis.reach() - axis.padding - part.shape(i + 1)};
    axis.input = axis.reach();
    axis.padding = 0;
  }
  return pad(part, widths);
}

/// `windows` is (batch, outputs..., taps..., channels of a group, groups), and `weights` is
/// (groups, depth, filters of a group).
Array multiply_windows(const Array& windows, const Array& weights) {
  const std::int64_t groups = weights.shape(0);
  const Shape pixels(windows.shape().begin(), windows.shape().begin() + 4);
  Shape shape = pixels;
  shape.push_back(groups * weights.shape(2));
  if (weights.shape(2) < fewest_filters_multiplied) {
    Shape by_tap(windows.shape().begin() + 4, windows.shape().end());
    by_tap.push_back(weights.shape(2));
    const Dtype working = working_dtype(windows.dtype());
    const Array terms = astype(expand_dims(windows, -1), working) *
                        astype(reshape(contiguous(swapaxes(weights, 0, 1)), by_tap), working);
    return reshape(astype(sum(terms, {4, 5, 6, 7}), windows.dtype()), shape);
  }
  const auto bytes = static_cast<std::int64_t>(windows.nbytes());
  const auto* longer =
      std::find_if(pixels.begin(), pixels.end(), [](auto size) { return size > 1; });
  if (bytes > most_window_bytes && longer != pixels.end()) {
    const auto axis = static_cast<int>(longer - pixels.begin());
    const std::int64_t step = std::max<std::int64_t>(most_window_bytes / (bytes / *longer), 1);
    std::vector<Array> parts;
    for (std::int64_t first = 0; first < *longer; first += step)
      parts.push_back(multiply_windows(slice_axis(windows, axis, {first, first + step}), weights));
    return concatenate(parts, axis);
  }
  const Array rows =
      reshape(moveaxis(windows, -1, 0), {groups, element_count(pixels), weights.shape(1)});
  return reshape(swapaxes(matmul(rows, weights), 0, 1), shape);
}

Array decompose(std::span<const Array> inputs, const CompositeParameters& parameters,
                DeviceId device) {
  const DeviceScope scope(device);
  ConvolutionShape shape = std::get<ConvolutionParameters>(parameters).shape;
  const auto is_padded = [](const ConvolutionAxis& axis) {
    return axis.padding != 0 || axis.reach() != axis.input;
  };
  if (std::any_of(shape.axes.begin(), shape.axes.end(), is_padded)) {
    // A kernel that refused the padding may take it now.
    const Array padded = padded_to_reach(inputs[0], shape);
    return plain_convolution(padded, inputs[1], shape);
  }
  const Strides dense = contiguous_strides(inputs[0].shape());
  const std::int64_t channels = shape.channels / shape.groups;
  Shape sizes{shape.batch, 0, 0, 0, 0, 0, 0, channels, shape.groups};
  Strides strides{dense[0], 0, 0, 0, 0, 0, 0, 1, channels};
  for (int i = 0; i < 3; ++i) {
    const ConvolutionAxis& axis = shape.axes[i];
    sizes[1 + i] = axis.output;
    sizes[4 + i] = axis.taps;
    strides[1 + i] = dense[1 + i] * axis.stride;
    strides[4 + i] = dense[1 + i] * axis.dilation;
  }
  return multiply_windows(as_strided(inputs[0], sizes, strides),
                          swapaxes(reshape(inputs[1], {shape.groups, -1, shape.depth()}), 1, 2));
}

}  // namespace

Array plain_convolution(const Array& input, const Array& weights, ConvolutionShape shape) {
  Array part = input;
  bool is_product = shape.groups == 1;
  for (int i = 0; i < 3; ++i) {
    ConvolutionAxis& axis = shape.axes[i];
    if (axis.output == 1) axis.stride = 1;
    if (axis.taps == 1) axis.dilation = 1;
    if (axis.padding < 0) part = slice_axis(part, i + 1, {-std::exchange(axis.padding, 0)});
    axis.input = part.shape(i + 1);
    if (axis.input == 0 || axis.padding >= axis.reach())
      return zeros(result_shape(shape), shape.dtype);
    is_product &= axis.taps == 1 && axis.padding == 0 && axis.reach() <= axis.input;
  }
  if (is_product) {
    for (int i = 0; i < 3; ++i)
      part = slice_axis(part, i + 1, {0, shape.axes[i].reach(), shape.axes[i].stride});
    return reshape(matmul(flatten(part, 0, 3), transpose(flatten(weights, 1))),
                   result_shape(shape));
  }
  const DeviceId device = default_device();
  const Array inputs[] = {make_aligned(part, device), make_aligned(weights, device)};
  return make_composite(ConvolutionParameters{shape}, decompose, inputs, result_shape(shape),
                        device);
}

Array composite_of(std::span<const Array> inputs, const ConvolutionParameters& parameters) {
  return plain_convolution(inputs[0], inputs[1], parameters.shape);
}

}  // namespace ferrule::detail
