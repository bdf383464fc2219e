// The decomposition is im2col: the windows, laid out as the rows of a matrix, meet a GEMM.
#include "ops/conv/plain_convolution.h"

#include <algorithm>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/conv/polyphase.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// The decomposition lays the windows out in parts of at most this size.
constexpr std::int64_t most_window_bytes = 64 * mebibyte;
/// Groups with fewer filters are not worth a GEMM.
constexpr std::int64_t fewest_filters_multiplied = 4;
constexpr std::int64_t most_shifts = 4;
constexpr std::int64_t fewest_channels_shifted = 64;
/// For more outputs than these, a sum of shifts first lays each tap's weights side by side.
constexpr std::int64_t most_pixels_in_place = 16;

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

/// Some of the pixels: `step` at a time along `axis`.
struct Parts {
  int axis;
  std::int64_t step;
};

/// None if the windows are few enough to be laid out at once.
std::optional<Parts> parts_of(const Array& windows) {
  const auto bytes = static_cast<std::int64_t>(windows.nbytes());
  for (int axis = 0; axis < 4 && bytes > most_window_bytes; ++axis) {
    const std::int64_t size = windows.shape(axis);
    if (size > 1) return Parts{axis, std::max<std::int64_t>(most_window_bytes / (bytes / size), 1)};
  }
  return std::nullopt;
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
  if (const std::optional<Parts> parts = parts_of(windows)) {
    const auto [axis, step] = *parts;
    std::vector<Array> results;
    for (std::int64_t first = 0; first < pixels[axis]; first += step)
      results.push_back(
          multiply_windows(slice_axis(windows, axis, {first, first + step}), weights));
    return concatenate(results, axis);
  }
  const Array rows =
      reshape(moveaxis(windows, -1, 0), {groups, element_count(pixels), weights.shape(1)});
  return reshape(swapaxes(matmul(rows, weights), 0, 1), shape);
}

/// The weights' gradient as (groups, filters of a group, depth), in the working dtype.
Array correlate_windows(const Array& windows, const Array& cotangent) {
  const std::int64_t groups = windows.shape(-1);
  const std::int64_t filters = cotangent.shape(-1) / groups;
  const Dtype working = working_dtype(windows.dtype());
  if (filters < fewest_filters_multiplied) {
    const Array terms = astype(expand_dims(windows, -1), working) *
                        astype(unflatten(cotangent, -1, {1, 1, 1, 1, groups, filters}), working);
    return transpose(reshape(sum(terms, {0, 1, 2, 3}), {-1, groups, filters}), {1, 2, 0});
  }
  if (const std::optional<Parts> parts = parts_of(windows)) {
    const auto part = [&](std::int64_t first) {
      const Slice slice{first, first + parts->step};
      return correlate_windows(slice_axis(windows, parts->axis, slice),
                               slice_axis(cotangent, parts->axis, slice));
    };
    Array total = part(0);
    for (auto first = parts->step; first < windows.shape(parts->axis); first += parts->step)
      total = total + part(first);
    return total;
  }
  const Array by_filter = transpose(reshape(cotangent, {-1, groups, filters}), {1, 2, 0});
  const Array rows = reshape(moveaxis(windows, -1, 0), {groups, by_filter.shape(2), -1});
  return matmul(astype(by_filter, working), astype(rows, working));
}

/// The cotangent, spread out by the stride, meets the weights backward.
Array convolve_backward(const Array& cotangent, const Array& weights, ConvolutionShape shape) {
  InputDilation input_dilation{};
  for (int i = 0; i < 3; ++i) {
    ConvolutionAxis& axis = shape.axes[i];
    axis.padding = (axis.taps - 1) * axis.dilation - axis.padding;
    input_dilation[i] = std::exchange(axis.stride, 1);
    std::swap(axis.input, axis.output);
  }
  std::swap(shape.channels, shape.filters);
  return polyphase_convolution(cotangent,
                               flip(transposed_filters(weights, shape.groups), {1, 2, 3}),
                               shape.for_pass(ConvolutionPass::Forward), input_dilation);
}

/// For an input that is padded to its reach.
Array sum_shifts(const Array& input, const Array& weights, const ConvolutionShape& shape) {
  const ConvolutionAxis& axis = shape.axes[2];
  const Dtype working = working_dtype(shape.dtype);
  Array by_tap = swapaxes(reshape(weights, {shape.channels, axis.taps}), 0, 1);
  if (shape.pixels() > most_pixels_in_place) {
    // No kernel fuses through the alias, so the copy is made.
    by_tap = as_strided(by_tap, by_tap.shape(), {shape.channels, 1});
  }
  const auto term = [&](std::int64_t tap) {
    const Slice shifted{tap * axis.dilation, tap * axis.dilation + axis.output};
    return astype(slice_axis(input, 3, shifted), working) *
           astype(slice_axis(by_tap, 0, {tap, tap + 1}), working);
  };
  Array total = term(0);
  for (std::int64_t tap = 1; tap < axis.taps; ++tap) total = total + term(tap);
  return astype(total, shape.dtype);
}

Array decompose(std::span<const Array> inputs, const CompositeParameters& parameters,
                DeviceId device) {
  const DeviceScope scope(device);
  ConvolutionShape shape = std::get<ConvolutionParameters>(parameters).shape;
  if (shape.pass == ConvolutionPass::InputGradient)
    return convolve_backward(inputs[0], inputs[1], shape);
  const auto is_padded = [](const ConvolutionAxis& axis) {
    return axis.padding != 0 || axis.reach() != axis.input;
  };
  if (std::any_of(shape.axes.begin(), shape.axes.end(), is_padded)) {
    // A kernel that refused the padding may take it now.
    const Array padded = padded_to_reach(inputs[0], shape);
    return plain_convolution(padded, inputs[1], shape);
  }
  if (is_sum_of_shifts(shape)) return sum_shifts(inputs[0], inputs[1], shape);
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
  const Array windows = as_strided(inputs[0], sizes, strides);
  if (shape.pass == ConvolutionPass::WeightGradient)
    return reshape(astype(correlate_windows(windows, inputs[1]), shape.dtype),
                   shape.weights_shape());
  return multiply_windows(windows,
                          swapaxes(reshape(inputs[1], {shape.groups, -1, shape.depth()}), 1, 2));
}

}  // namespace

bool is_sum_of_shifts(const ConvolutionShape& shape) {
  const ConvolutionAxis& axis = shape.axes[2];
  return shape.pass == ConvolutionPass::Forward && shape.is_depthwise() &&
         shape.channels >= fewest_channels_shifted && shape.axes[0] == ConvolutionAxis{} &&
         shape.axes[1] == ConvolutionAxis{} && axis.stride == 1 && axis.taps <= most_shifts;
}

Array plain_convolution(const Array& first, const Array& second, ConvolutionShape shape) {
  Array part = first;
  bool is_matmul = shape.groups == 1 && shape.pass == ConvolutionPass::Forward;
  bool is_zero = first.size() == 0 || second.size() == 0;
  for (int i = 0; i < 3; ++i) {
    ConvolutionAxis& axis = shape.axes[i];
    if (axis.output == 1) axis.stride = 1;
    if (axis.taps == 1) axis.dilation = 1;
    if (axis.padding < 0) {
      part = slice_axis(part, i + 1, {-std::exchange(axis.padding, 0)});
      axis.input = part.shape(i + 1);
    }
    is_zero |= axis.input == 0 || axis.padding >= axis.reach();
    is_matmul &= axis.taps == 1 && axis.padding == 0 && axis.reach() <= axis.input;
  }
  if (is_zero) return zeros(shape.result_shape(), shape.dtype);
  if (is_matmul) {
    // In one slice, whose gradient is spread out once.
    Window pixels = whole_window(part.shape());
    for (int i = 0; i < 3; ++i)
      narrow(pixels, i + 1, {0, shape.axes[i].reach(), shape.axes[i].stride});
    part = view_through(part, pixels);
    return reshape(matmul(flatten(part, 0, 3), transpose(flatten(second, 1))),
                   shape.result_shape());
  }
  const DeviceId device = default_device();
  const Array inputs[] = {make_aligned(part, device), make_aligned(second, device)};
  return make_composite(ConvolutionParameters{shape}, decompose, inputs, shape.result_shape(),
                        device);
}

Array composite_of(std::span<const Array> inputs, const ConvolutionParameters& parameters) {
  return plain_convolution(inputs[0], inputs[1], parameters.shape);
}

}  // namespace ferrule::detail
