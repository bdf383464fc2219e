#include "ops/conv/space_to_depth.h"

#include <algorithm>

#include "base/sizes.h"
#include "ferrule/device.h"
#include "ferrule/ops.h"
#include "ops/conv/plain_convolution.h"
#include "ops/indexing/windows.h"

namespace ferrule::detail {
namespace {

// Measured on an H200.
constexpr std::int64_t most_channels = 4;
constexpr std::int64_t fewest_pixels = 1 << 16;
constexpr std::int64_t pixels_across = 8;

/// An axis whose blocks each hold what `outputs` neighbouring outputs step over.
struct Fold {
  Fold(const ConvolutionAxis& axis, std::int64_t its_outputs)
      : outputs(its_outputs), block(outputs * axis.stride) {
    folded.taps = ceil_div((outputs - 1) * axis.stride + axis.taps, block);
    folded.output = ceil_div(axis.output, outputs);
    folded.input = folded.reach();
  }

  std::int64_t outputs;
  std::int64_t block;
  ConvolutionAxis folded;
};

/// Pads or cuts each axis to its length, after so many zeros in front.
Array fitted(const Array& a, std::initializer_list<std::array<std::int64_t, 3>> axes) {
  Array result = a;
  std::vector<PadWidth> widths(a.ndim());
  for (const auto& [axis, before, length] : axes) {
    const std::int64_t kept = std::min(a.shape()[axis], length - before);
    result = slice_axis(result, static_cast<int>(axis), {0, kept});
    widths[axis] = {before, length - before - kept};
  }
  return pad(result, widths);
}

}  // namespace

bool gains_by_folding(const ConvolutionShape& shape, DeviceId device) {
  const auto suits = [](const ConvolutionAxis& axis) {
    return axis.dilation == 1 && axis.stride <= 2 && axis.taps >= 3 && axis.padding >= 0 &&
           axis.padding < axis.taps;
  };
  return is_half(shape.dtype) && shape.channels <= most_channels && shape.groups == 1 &&
         shape.axes[0] == ConvolutionAxis{} && suits(shape.axes[1]) && suits(shape.axes[2]) &&
         shape.pixels() >= fewest_pixels && shape.filters % 8 == 0 && device != cpu &&
         Device::get(device).info().backend == Backend::Cuda;
}

Array folded_convolution(const Array& input, const Array& weights, const ConvolutionShape& shape) {
  const ConvolutionAxis& rows = shape.axes[1];
  const ConvolutionAxis& columns = shape.axes[2];
  const Fold down(rows, 1);
  const Fold across(columns, pixels_across / columns.stride);
  const std::int64_t channels = shape.channels;
  const std::int64_t run = across.block * channels;

  Array x = fitted(input, {{2, rows.padding, down.folded.input * down.block},
                           {3, columns.padding, across.folded.input * across.block}});
  x = swapaxes(reshape(x, {shape.batch, down.folded.input, down.block, -1, run}), 2, 3);

  // Lines that are read as one stride shorter than they were written each start that much later.
  const std::int64_t length = across.folded.taps * across.block;
  const std::int64_t height = down.folded.taps * down.block;
  Array w = fitted(weights, {{2, 0, height}, {3, 0, length + columns.stride}});
  w = broadcast_to(reshape(w, {shape.filters, height, 1, -1}),
                   {shape.filters, height, across.outputs, (length + columns.stride) * channels});
  w = slice_axis(flatten(w, 2, 3), 2, {0, across.outputs * length * channels});
  w = transpose(reshape(w, {shape.filters, down.folded.taps, down.block, across.outputs, -1, run}),
                {3, 0, 1, 4, 2, 5});

  const ConvolutionShape folded{shape.dtype,
                                shape.batch,
                                down.block * run,
                                across.outputs * shape.filters,
                                1,
                                {ConvolutionAxis{}, down.folded, across.folded}};
  const Array y = plain_convolution(reshape(x, folded.input_shape()),
                                    reshape(w, folded.weights_shape()), folded);
  return slice_axis(reshape(y, {shape.batch, 1, rows.output, -1, shape.filters}), 3,
                    {0, columns.output});
}

}  // namespace ferrule::detail
