// Checks a convolution, and reduces it to plain ones.
#include "ferrule/ops/convolutions.h"

#include <algorithm>
#include <optional>

#include "base/sizes.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/conv/plain_convolution.h"
#include "ops/conv/polyphase.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

void check_operands(std::string_view op, const Array& input, const Array& weights,
                    std::int64_t groups) {
  if (!is_floating(input.dtype()) || weights.dtype() == Dtype::Complex64) {
    refuse(op, "it needs a real floating input and real weights, not {} and {}.",
           name_of(input.dtype()), name_of(weights.dtype()));
  }
  if (input.ndim() < 3 || input.ndim() > 5 || weights.ndim() != input.ndim()) {
    refuse(op,
           "the input, of shape {}, and the weights, of shape {}, need the same 1 to 3 spatial "
           "axes between their first and last.",
           input.shape(), weights.shape());
  }
  if (groups < 1 || input.shape(-1) != checked_product(op, weights.shape(-1), groups) ||
      weights.shape(0) % groups != 0) {
    refuse(op,
           "the input has shape {} and the weights {}, but with {} groups they must be (batch, "
           "..., channels) and (a multiple of groups, ..., channels / groups).",
           input.shape(), weights.shape(), groups);
  }
}

/// An option with one number for each spatial axis.
Shape for_each_axis(std::string_view op, std::string_view name, const Shape& given, int rank,
                    std::int64_t lowest = -INT32_MAX) {
  if (given.size() != 1 && given.size() != static_cast<std::size_t>(rank))
    refuse(op, "the {} is {}, but there are {} spatial axes.", name, given, rank);
  if (std::any_of(given.begin(), given.end(),
                  [&](auto value) { return value < lowest || value > INT32_MAX; }))
    refuse(op, "the {} is {}, but must lie from {} to {}.", name, given, lowest, INT32_MAX);
  return given.size() == 1 ? Shape(rank, given.front()) : given;
}

/// With three spatial axes.
Array widened(const Array& a, Dtype dtype) {
  Shape shape = a.shape();
  while (shape.size() < 5) shape.insert(shape.begin() + 1, 1);
  return reshape(astype(a, dtype), shape);
}

/// The shape of the convolution that this one is the input's gradient of, if it is a transposed
/// one.
std::optional<ConvolutionShape> as_input_gradient(ConvolutionShape shape,
                                                  const InputDilation& input_dilation) {
  if (input_dilation == InputDilation{1, 1, 1}) return std::nullopt;
  for (int i = 0; i < 3; ++i) {
    ConvolutionAxis& axis = shape.axes[i];
    axis.padding = (axis.taps - 1) * axis.dilation - axis.padding;
    if (axis.stride != 1 || axis.padding < 0 || axis.padding > INT32_MAX) return std::nullopt;
    axis.stride = input_dilation[i];
    std::swap(axis.input, axis.output);
  }
  std::swap(shape.channels, shape.filters);
  return shape.for_pass(ConvolutionPass::InputGradient);
}

Array convolution(std::string_view op, const Array& input, const Array& weights,
                  const ConvolutionOptions& options) {
  check_operands(op, input, weights, options.groups);
  const int rank = input.ndim() - 2;
  const Shape stride = for_each_axis(op, "stride", options.stride, rank, 1);
  const Shape before = for_each_axis(op, "padding", options.padding_before, rank);
  const Shape after = for_each_axis(op, "padding", options.padding_after, rank);
  const Shape dilation = for_each_axis(op, "dilation", options.kernel_dilation, rank, 1);
  const Shape spread = for_each_axis(op, "dilation of the input", options.input_dilation, rank, 1);

  ConvolutionShape shape{promote_types(input.dtype(), weights.dtype()),
                         input.shape(0),
                         input.shape(-1),
                         weights.shape(0),
                         options.groups,
                         {}};
  InputDilation input_dilation{1, 1, 1};
  Shape sizes{shape.batch};
  for (int i = 0; i < rank; ++i) {
    const std::int64_t length = input.shape(i + 1);
    const std::int64_t taps = weights.shape(i + 1);
    const std::int64_t padded = checked_sum(
        op, length == 0 ? 0 : checked_product(op, length - 1, spread[i]) + 1, before[i] + after[i]);
    const std::int64_t span = checked_product(op, taps - 1, dilation[i]) + 1;
    if (taps == 0 || span > padded) {
      refuse(op,
             "the weights, of shape {}, span {} elements of axis {}, where the input, of shape {}, "
             "has {} with its padding.",
             weights.shape(), taps == 0 ? 0 : span, i + 1, input.shape(), padded);
    }
    sizes.push_back((padded - span) / stride[i] + 1);
    shape.axes[3 - rank + i] = {length, taps, sizes.back(), stride[i], dilation[i], before[i]};
    input_dilation[3 - rank + i] = spread[i];
  }
  sizes.push_back(shape.filters);
  check_shape(op, sizes);
  if (input.size() == 0 || weights.size() == 0) return zeros(sizes, shape.dtype);
  const Array x = widened(input, shape.dtype);
  const std::optional<ConvolutionShape> gradient = as_input_gradient(shape, input_dilation);
  Array taps = widened(weights, shape.dtype);
  if (options.flip != gradient.has_value()) taps = flip(taps, {1, 2, 3});
  return reshape(gradient ? plain_convolution(x, transposed_filters(taps, shape.groups), *gradient)
                          : polyphase_convolution(x, taps, shape, input_dilation),
                 sizes);
}

}  // namespace

Array conv_general(const Array& input, const Array& weights, const ConvolutionOptions& options,
                   StreamOrDevice where) {
  const DeviceScope scope(where);
  return convolution("conv", input, weights, options);
}

Array conv_transpose(const Array& input, const Array& weights, const TransposedOptions& options,
                     StreamOrDevice where) {
  constexpr std::string_view op = "conv_transpose";
  const DeviceScope scope(where);
  check_operands(op, input, weights, options.groups);
  const int rank = input.ndim() - 2;
  const Shape dilation = for_each_axis(op, "dilation", options.dilation, rank, 1);
  Shape before = for_each_axis(op, "padding", options.padding, rank);
  Shape after = for_each_axis(op, "output padding", options.output_padding, rank);
  for (int i = 0; i < rank; ++i) {
    before[i] = checked_product(op, dilation[i], weights.shape(i + 1) - 1) - before[i];
    after[i] += before[i];
  }
  return convolution(op, input, weights,
                     {{1},
                      before,
                      after,
                      dilation,
                      for_each_axis(op, "stride", options.stride, rank, 1),
                      options.groups,
                      true});
}

Array convolve(const Array& a, const Array& v, ConvolveMode mode, StreamOrDevice where) {
  const DeviceScope scope(where);
  if (a.ndim() != 1 || v.ndim() != 1 || a.size() == 0 || v.size() == 0)
    refuse("convolve", "it needs two vectors that are not empty, but got shapes {} and {}.",
           a.shape(), v.shape());
  if (v.size() > a.size()) return convolve(v, a, mode, where);
  const std::int64_t overhang = mode == ConvolveMode::Valid ? 0 : v.size() - 1;
  const bool is_same = mode == ConvolveMode::Same;
  const Array input = astype(reshape(a, {1, -1, 1}), promote_types(a.dtype(), v.dtype()));
  return flatten(convolution("convolve", input, reshape(v, {1, -1, 1}),
                             {.padding_before = {is_same ? v.size() / 2 : overhang},
                              .padding_after = {is_same ? overhang / 2 : overhang},
                              .flip = true}));
}

}  // namespace ferrule
