// Recording convolutions, and spreading them over the pool. Where each channel has its own filter,
// the kernel goes tap by tap. Otherwise see planar.h, winograd.h and Note [im2col].
#include <algorithm>

#include "kernels/cpu/conv/depthwise.h"
#include "kernels/cpu/conv/im2col.h"
#include "kernels/cpu/conv/planar.h"
#include "kernels/cpu/conv/winograd.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/convolution.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t task_multiplies = 256 * 1024;

/// The scratch has an input tile for each thread, and then sums: for each task if they are only
/// parts of the result, and otherwise for each thread.
std::size_t scratch_bytes(const Im2colPlan& plan) {
  return product(pool_size(), plan.input_tile_bytes) +
         product(plan.parts > 1 ? plan.tiles() * plan.parts : pool_size(), plan.sum_bytes);
}

Im2colTask task_of(const Launch& launch, std::int64_t sums) {
  const auto& plan = launch.value<Im2colPlan>(4);
  auto* const scratch = launch.pointer<std::byte>(3);
  return {plan,
          launch.pointer<std::byte>(0),
          launch.pointer<std::byte>(1),
          launch.pointer<std::byte>(2),
          scratch + pool_slot() * plan.input_tile_bytes,
          scratch + pool_size() * plan.input_tile_bytes + sums * plan.sum_bytes};
}

/// Calls `body(task)` for each of `count` tasks, which share the pass's work about equally.
template <typename Body>
void for_tasks(const ConvolutionShape& shape, std::int64_t count, const Body& body) {
  const std::int64_t each = ceil_div(shape.pixels() * shape.filters, count) * shape.depth();
  parallel_items(count, task_multiplies / each, body);
}

void run_boxes(const Launch& launch) {
  const auto& plan = launch.value<Im2colPlan>(4);
  if (suits_winograd(plan) &&
      convolve_by_winograd(plan, launch.pointer<float>(0), launch.pointer<float>(1),
                           launch.pointer<float>(2)))
    return;
  for_tasks(plan.shape,
            plan.phases() * plan.column_blocks() * plan.shape.groups * plan.pixels.count(),
            [&](std::int64_t task) { convolve_box(task_of(launch, pool_slot()), task); });
}

void run_weight_gradient(const Launch& launch) {
  const auto& plan = launch.value<Im2colPlan>(4);
  const std::int64_t tiles = plan.tiles();
  if (plan.parts == 1) {
    return for_tasks(plan.shape, tiles, [&](std::int64_t tile) {
      const Im2colTask task = task_of(launch, pool_slot());
      correlate_part(task, tile, 0);
      for (std::int64_t box = 0; box < plan.tap_boxes_per_tile; ++box)
        join_correlated_parts(task, tile, box);
    });
  }
  for_tasks(plan.shape, tiles * plan.parts, [&](std::int64_t task) {
    const std::int64_t tile = task % tiles;
    correlate_part(task_of(launch, tile * plan.parts + task / tiles), tile, task / tiles);
  });
  parallel_for(tiles * plan.tap_boxes_per_tile, [&](std::int64_t task) {
    const std::int64_t tile = task / plan.tap_boxes_per_tile;
    join_correlated_parts(task_of(launch, tile * plan.parts), tile, task % plan.tap_boxes_per_tile);
  });
}

void run_planar(const Launch& launch) {
  const auto& plan = launch.value<PlanarPlan>(4);
  const ConvolutionShape& shape = plan.whole.shape;
  const auto task_into = [&](std::byte* out) {
    return PlanarTask{plan, launch.pointer<std::byte>(0), launch.pointer<std::byte>(1), out};
  };
  if (shape.pass != ConvolutionPass::WeightGradient) {
    return for_tasks(shape, plan.whole.phases() * plan.pixels.count(), [&](std::int64_t task) {
      convolve_planes(task_into(launch.pointer<std::byte>(2)), task);
    });
  }
  const std::int64_t count = shape.filters * shape.depth();
  for_tasks(shape, plan.parts(), [&](std::int64_t part) {
    correlate_planes(task_into(launch.pointer<std::byte>(3) + part * count * size_of(shape.dtype)),
                     part);
  });
  const auto add_parts = [&]<typename T>(T* out) {
    const T* parts = launch.pointer<T>(3);
    std::copy_n(parts, count, out);
    for (std::int64_t part = 1; part < plan.parts(); ++part)
      std::transform(out, out + count, parts + part * count, out, std::plus());
  };
  shape.dtype == Dtype::Float64 ? add_parts(launch.pointer<double>(2))
                                : add_parts(launch.pointer<float>(2));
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

void CpuKernels::convolution(Encoder& encoder, const ConvolutionLaunch& launch) const {
  static const auto& by_pass =
      *new std::array{PipelinesByDtype("convolution", run_boxes),
                      PipelinesByDtype("convolution_input_gradient", run_boxes),
                      PipelinesByDtype("convolution_weight_gradient", run_weight_gradient)};
  static const auto& depthwise = *new PipelinesByDtype("convolution_depthwise", run_depthwise);
  static const auto& planar = *new PipelinesByDtype("convolution_planar", run_planar);
  const ConvolutionShape& shape = launch.shape;
  const auto dispatch = [&](const PipelinesByDtype& pipelines, std::size_t bytes, Arg sizes) {
    encoder.commands().dispatch(pipelines[shape.dtype], {}, {},
                                {launch.input.read(), launch.weights.read(), launch.out.write(),
                                 encoder.scratch(bytes).write(), sizes},
                                launch.work());
  };
  const auto dispatch_depthwise = [&] {
    dispatch(depthwise, product(shape.depth(), shape.filters, size_of(shape.dtype)),
             Arg::value(shape));
  };
  // Fewer channels, such as an image's colours, would leave most of its lanes empty.
  if (shape.is_depthwise() && shape.channels >= 8) return dispatch_depthwise();
  const PlanarPlan planes(shape);
  if (planes.is_suited()) {
    return dispatch(planar,
                    product(planes.parts(), shape.filters, shape.depth(), size_of(shape.dtype)),
                    Arg::value(planes));
  }
  if (shape.is_depthwise()) return dispatch_depthwise();
  const Im2colPlan& plan = planes.whole;
  dispatch(by_pass[static_cast<std::size_t>(shape.pass)], scratch_bytes(plan), Arg::value(plan));
}

}  // namespace ferrule::detail::cpu
