// Convolutions. A task lays the windows of a block of pixels side by side, where they stay in the
// cache, and multiplies them by the weights. Where each channel has its own filter, it goes tap by
// tap.
#include <algorithm>

#include "base/thread_pool.h"
#include "kernels/cpu/depthwise.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/matmul.h"

namespace ferrule::detail::cpu {
namespace {

/// A block's windows fit the second-level cache, unless that leaves too few to repay packing the
/// weights.
constexpr std::int64_t window_bytes = 384 * kibibyte;
constexpr std::int64_t fewest_pixels = 96;
constexpr std::int64_t most_pixels = 528;
/// Very long windows come fewer at a time.
constexpr std::int64_t most_window_bytes = 4 * mebibyte;
constexpr std::int64_t task_multiplies = 256 * 1024;

struct Plan {
  ConvolutionShape shape;
  Product product;  ///< Of one group.
  std::int64_t task_filters;

  [[nodiscard]] std::int64_t item() const {
    return static_cast<std::int64_t>(size_of(shape.dtype));
  }
  [[nodiscard]] std::int64_t pixel_blocks() const { return ceil_div(product.m, product.block_m); }
  [[nodiscard]] std::int64_t filter_blocks() const { return ceil_div(product.n, task_filters); }
  [[nodiscard]] std::int64_t tasks() const {
    return pixel_blocks() * shape.groups * filter_blocks();
  }
  [[nodiscard]] std::int64_t sum_bytes() const {
    return is_half(shape.dtype) ? product.block_m * packed_row_bytes : 0;
  }
  [[nodiscard]] std::int64_t thread_bytes() const {
    return sum_bytes() + round_up(product.block_m * product.k * item(), 64);
  }
};

Plan plan_for(const ConvolutionShape& shape) {
  const std::int64_t pixels = shape.pixels();
  const std::int64_t depth = shape.depth();
  const std::int64_t filters = shape.filters / shape.groups;
  const auto row_bytes = static_cast<std::int64_t>(depth * size_of(shape.dtype));
  const std::int64_t limit =
      std::min(std::clamp(window_bytes / row_bytes, fewest_pixels, most_pixels),
               ceil_div(most_window_bytes, row_bytes));
  const std::int64_t rows = round_up(ceil_div(pixels, ceil_div(pixels, limit)), 6);
  const std::int64_t columns = packed_row_bytes / (shape.dtype == Dtype::Float64 ? 8 : 4);
  Plan plan{shape,
            {shape.dtype,
             pixels,
             filters,
             depth,
             {depth, 1},
             {1, depth},
             {shape.filters, 1},
             rows,
             columns,
             depth},
            round_up(filters, columns)};
  while (plan.tasks() < 4 * pool_size() && plan.task_filters > columns)
    plan.task_filters = round_up(plan.task_filters / 2, columns);
  return plan;
}

/// Writes one pixel's window over the channels that start at `input`.
void lay_window(const ConvolutionShape& shape, std::int64_t item, const std::byte* input,
                const Pixel& pixel, std::byte* to) {
  const auto& [depths, rows, columns] = shape.axes;
  const std::int64_t tap_bytes = shape.channels / shape.groups * item;
  const std::int64_t pixel_bytes = shape.channels * item;
  const TapRange along[] = {pixel.taps(shape, 0), pixel.taps(shape, 1), pixel.taps(shape, 2)};
  const std::int64_t count = along[2].end - along[2].begin;
  if ((along[0].end - along[0].begin) * (along[1].end - along[1].begin) * count !=
      shape.count(&ConvolutionAxis::taps)) {
    std::memset(to, 0, shape.depth() * item);
  }
  if (count == 0) return;
  for (std::int64_t d = along[0].begin; d < along[0].end; ++d) {
    for (std::int64_t r = along[1].begin; r < along[1].end; ++r) {
      const std::byte* from = input + pixel.input_at(shape, d, r, along[2].begin) * pixel_bytes;
      std::byte* run = to + ((d * rows.taps + r) * columns.taps + along[2].begin) * tap_bytes;
      if (columns.dilation == 1 && shape.groups == 1) {
        std::memcpy(run, from, count * tap_bytes);
        continue;
      }
      for (std::int64_t c = 0; c < count; ++c)
        std::memcpy(run + c * tap_bytes, from + c * columns.dilation * pixel_bytes, tap_bytes);
    }
  }
}

void run_task(const Launch& launch, const Plan& plan, std::int64_t task) {
  const ConvolutionShape& shape = plan.shape;
  const Product& product = plan.product;
  const std::int64_t item = plan.item();
  const std::int64_t first_filter = task % plan.filter_blocks() * plan.task_filters;
  const std::int64_t group = task / plan.filter_blocks() % shape.groups;
  const std::int64_t first_pixel = task / plan.filter_blocks() / shape.groups * product.block_m;
  const std::int64_t pixels = std::min(product.block_m, product.m - first_pixel);
  std::byte* const sums = launch.pointer<std::byte>(3) + pool_slot() * plan.thread_bytes();
  std::byte* const windows = sums + plan.sum_bytes();

  const std::byte* input =
      launch.pointer<std::byte>(0) + group * (shape.channels / shape.groups) * item;
  Pixel pixel(shape, first_pixel);
  for (std::int64_t i = 0; i < pixels; ++i, pixel.advance(shape))
    lay_window(shape, item, input, pixel, windows + i * product.k * item);

  const std::int64_t end = std::min(product.n, first_filter + plan.task_filters);
  for (std::int64_t column = first_filter; column < end; column += product.block_n) {
    const std::int64_t filter = group * product.n + column;
    multiply_packed(product,
                    {windows, launch.pointer<std::byte>(1) + filter * product.k * item,
                     launch.pointer<std::byte>(2) + (first_pixel * shape.filters + filter) * item,
                     pixels, std::min(product.block_n, end - column), product.k, sums});
  }
}

void run_products(const Launch& launch) {
  const auto& plan = launch.value<Plan>(4);
  const std::int64_t multiplies = plan.product.block_m * plan.product.k * plan.task_filters;
  parallel_ranges(plan.tasks(), task_multiplies / multiplies,
                  [&](std::int64_t begin, std::int64_t end) {
                    for (std::int64_t task = begin; task < end; ++task)
                      run_task(launch, plan, task);
                  });
}

void run_depthwise(const Launch& launch) {
  const auto& shape = launch.value<ConvolutionShape>(4);
  const std::int64_t taps = shape.depth();
  auto* const by_tap = launch.pointer<std::byte>(3);
  copy_tile(by_tap, {shape.channels, 1}, launch.pointer<std::byte>(1), {1, taps},
            {taps, shape.channels}, size_of(shape.dtype));
  parallel_ranges(shape.pixels(), task_multiplies / (taps * round_up(shape.channels, 16)),
                  [&](std::int64_t begin, std::int64_t end) {
                    convolve_depthwise(shape, launch.pointer<std::byte>(0), by_tap,
                                       launch.pointer<std::byte>(2), begin, end);
                  });
}

}  // namespace

void encode_convolution(Encoder& encoder, const ConvolutionLaunch& launch) {
  static const auto& products = *new PipelinesByDtype("convolution", run_products);
  static const auto& depthwise = *new PipelinesByDtype("convolution_depthwise", run_depthwise);
  const ConvolutionShape& shape = launch.shape;
  const auto dispatch = [&](const PipelinesByDtype& pipelines, std::size_t scratch_bytes,
                            Arg sizes) {
    encoder.commands().dispatch(pipelines[shape.dtype], {}, {},
                                {launch.input.read(), launch.weights.read(), launch.out.write(),
                                 encoder.scratch(scratch_bytes).write(), sizes},
                                launch.work());
  };
  if (shape.is_depthwise()) {
    return dispatch(depthwise, product(shape.depth(), shape.filters, size_of(shape.dtype)),
                    Arg::value(shape));
  }
  const Plan plan = plan_for(shape);
  dispatch(products, product(pool_size(), plan.thread_bytes()), Arg::value(plan));
}

}  // namespace ferrule::detail::cpu
