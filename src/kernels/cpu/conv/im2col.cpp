#include "kernels/cpu/conv/im2col.h"

#include <numeric>

#include "kernels/cpu/gemm/matmul.h"

namespace ferrule::detail::cpu {
namespace {

// Measured on Zen 3.
/// An input tile shares the second-level cache with the panels.
constexpr std::int64_t most_input_tile_bytes = 160 * kibibyte;
/// In the weights' gradient each step of a GEMM goes to another pixel, so only an input tile with
/// few channels stays in the first-level cache.
constexpr std::int64_t gradient_channels = 16;
/// So many rows of the weights' gradient repay packing the cotangent.
constexpr std::int64_t gradient_rows = 576;
constexpr std::int64_t gradient_tasks = 32;

/// Of at most `most` points, and whole along as many of the last axes as it can be.
Four block_of(const Four& size, std::int64_t most) {
  Four block{};
  for (int axis = 3; axis >= 0; --axis) {
    block[axis] = equal_piece(size[axis], most);
    most = block[axis] == size[axis] ? most / size[axis] : 1;
  }
  return block;
}

std::int64_t phases_along(const ConvolutionAxis& axis) { return std::min(axis.stride, axis.input); }

/// The taps of one phase are so far apart.
std::int64_t tap_period(const ConvolutionAxis& axis) {
  return axis.stride / std::gcd(axis.stride, axis.dilation);
}

/// The phase that starts at input `first` and tap `tap`, with its taps reversed.
ConvolutionAxis backward(const ConvolutionAxis& axis, std::int64_t first, std::int64_t tap) {
  const std::int64_t period = tap_period(axis);
  const std::int64_t taps = ceil_div(axis.taps - tap, period);
  const std::int64_t last = tap + (taps - 1) * period;
  return {.input = axis.output,
          .taps = taps,
          .output = ceil_div(axis.input - first, axis.stride),
          .dilation = axis.dilation * period / axis.stride,
          .padding = (last * axis.dilation - first - axis.padding) / axis.stride};
}

}  // namespace

std::int64_t Grid::count() const {
  std::int64_t boxes = 1;
  for (int axis = 0; axis < 4; ++axis) boxes *= ceil_div(size[axis], block[axis]);
  return boxes;
}

Box Grid::operator[](std::int64_t index) const {
  Box box{};
  for (int axis = 3; axis >= 0; --axis) {
    const std::int64_t boxes = ceil_div(size[axis], block[axis]);
    box.first[axis] = index % boxes * block[axis];
    box.size[axis] = std::min(block[axis], size[axis] - box.first[axis]);
    index /= boxes;
  }
  return box;
}

InputTile::InputTile(const ConvolutionAxes& axes, const Four& pixels, const Four& taps,
                     std::int64_t per_word)
    : size(pixels), width(ceil_div(taps[3], per_word)) {
  std::int64_t step = width;
  tap_steps[3] = 1;
  for (int i = 2; i >= 0; --i) {
    const std::int64_t reach =
        (pixels[i + 1] - 1) * axes[i].stride + (taps[i] - 1) * axes[i].dilation + 1;
    shares[i] = reach <= pixels[i + 1] * taps[i];
    size[i + 1] = shares[i] ? reach : pixels[i + 1] * taps[i];
    pixel_steps[i + 1] = step * (shares[i] ? axes[i].stride : taps[i]);
    tap_steps[i] = step * (shares[i] ? axes[i].dilation : 1);
    step *= size[i + 1];
  }
  pixel_steps[0] = step;
}

Im2colPlan::Im2colPlan(const ConvolutionShape& whole) : shape(whole) {
  ConvolutionAxes axes = shape.axes;
  for (ConvolutionAxis& axis : axes) axis = is_backward() ? backward(axis, 0, 0) : axis;
  pixels.size = {shape.batch, axes[0].output, axes[1].output, axes[2].output};
  taps.size = {axes[0].taps, axes[1].taps, axes[2].taps,
               (is_backward() ? shape.filters : shape.channels) / shape.groups};
  const std::int64_t word = accumulator_bytes(shape.dtype);
  const auto take_columns = [&](std::int64_t most) {
    block_columns = std::min(most, round_up(columns(), panel_bytes / word));
    return std::min(largest_box, packed_bytes / (block_columns * word));
  };
  if (shape.pass == ConvolutionPass::WeightGradient) {
    const std::int64_t deepest = take_columns(packed_row_bytes / word);
    cut_taps(gradient_rows, gradient_channels);
    cut_pixels(axes, std::min(deepest, packed_depth));
    tap_boxes_per_tile = equal_piece(taps.count(), gradient_rows / volume(taps.block));
    parts = std::clamp<std::int64_t>(pixels.count() / 2, 1, ceil_div(gradient_tasks, tiles()));
    sum_bytes = tap_boxes_per_tile * volume(taps.block) * block_columns * word;
    return;
  }
  const TileSize block =
      choose_gemm_block(shape.dtype, phases() * shape.groups, {volume(pixels.size), columns()},
                        volume(taps.size), {is_half(shape.dtype) ? largest_box / 2 : largest_box});
  cut_taps(take_columns(block.columns), channels());
  cut_pixels(axes, block.rows);
  // Whole panels of a wide dtype are summed where they belong.
  if (is_half(shape.dtype) || columns() * word % (panel_bytes / 2) != 0)
    sum_bytes = volume(pixels.block) * block_columns * word;
}

/// Channels are cut first, as the taps of one channel share most of an input tile.
void Im2colPlan::cut_taps(std::int64_t deepest, std::int64_t most_channels) {
  constexpr std::int64_t line = 16;
  const Four all = {1, taps.size[0], taps.size[1], taps.size[2]};
  const std::int64_t limit =
      std::min(most_channels, std::max(line, round_down(deepest / volume(all), line)));
  const std::int64_t width = std::min(limit, equal_piece(channels(), limit, line));
  const Four block = block_of(all, deepest / std::min(width, channels()));
  taps.block = {block[1], block[2], block[3], std::min(width, channels())};
}

void Im2colPlan::cut_pixels(const ConvolutionAxes& axes, std::int64_t most) {
  do {
    pixels.block = block_of(pixels.size, most);
    const InputTile input_tile(axes, pixels.block, taps.block, 1);
    input_tile_bytes = volume(input_tile.size) * input_tile.width * accumulator_bytes(shape.dtype);
    most = volume(pixels.block) * 3 / 4;
  } while (input_tile_bytes > most_input_tile_bytes);
  // Copying may write a vector too many.
  input_tile_bytes = round_up(input_tile_bytes + line_bytes, line_bytes);
}

std::int64_t Im2colPlan::phases() const {
  const ConvolutionAxes& axes = shape.axes;
  return is_backward() ? phases_along(axes[0]) * phases_along(axes[1]) * phases_along(axes[2]) : 1;
}

Phase Im2colPlan::phase(std::int64_t index) const {
  const auto sizes = [](const Shape& five, int first) {
    return Four{five[first], five[first + 1], five[first + 2], five[first + 3]};
  };
  const Shape result = shape.result_shape();
  Phase phase{.axes = shape.axes,
              .tap_steps = dense_steps(sizes(shape.weights_shape(), 1), 1),
              .pixel_steps = dense_steps(sizes(result, 0), result[4])};
  if (!is_backward()) return phase;
  phase.tap_steps[3] = shape.depth();
  for (int i = 2; i >= 0; index /= phases_along(shape.axes[i--])) {
    const ConvolutionAxis& axis = shape.axes[i];
    const std::int64_t first = index % phases_along(axis);
    const std::int64_t period = tap_period(axis);
    std::int64_t tap = 0;
    while (tap < axis.taps && (first + axis.padding - tap * axis.dilation) % axis.stride != 0)
      ++tap;
    phase.axes[i] = backward(axis, first, tap);
    phase.first_tap += (tap + (phase.axes[i].taps - 1) * period) * phase.tap_steps[i];
    phase.tap_steps[i] *= -period;
    phase.first_pixel += first * phase.pixel_steps[i + 1];
    phase.pixel_steps[i + 1] *= axis.stride;
  }
  return phase;
}

}  // namespace ferrule::detail::cpu
