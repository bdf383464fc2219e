// Launches the kernel of depthwise.device.h.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/sizes.h"
#include "kernels/gpu/kernels.h"
#include "kernels/launches/convolution.h"

namespace ferrule::detail {

namespace {

constexpr std::int64_t group_threads = 256;

}  // namespace

bool suits_depthwise_kernel(const ConvolutionShape& shape) {
  const auto fits = [](const ConvolutionAxis& axis) {
    return std::max(axis.input, axis.reach() + shader::depthwise_run * axis.stride) <= INT32_MAX;
  };
  return shape.pass == ConvolutionPass::Forward && shape.is_depthwise() &&
         shape.pixels() * shape.channels <= INT32_MAX &&
         std::all_of(shape.axes.begin(), shape.axes.end(), fits);
}

void encode_depthwise(Encoder& encoder, const PipelineTable& table,
                      const ConvolutionLaunch& launch) {
  const ConvolutionShape& shape = launch.shape;
  const int lanes = shape.channels % 4 == 0 ? 4 : 1;
  ParameterBlock parameters;
  parameters.append(shape.channels);
  for (const ConvolutionAxis& axis : shape.axes) {
    for (const std::int64_t size :
         {axis.input, axis.taps, axis.output, axis.stride, axis.dilation, axis.padding})
      parameters.append(static_cast<int>(size));
  }
  const Shape sizes{shape.channels / lanes,
                    ceil_div<std::int64_t>(shape.axes[2].output, shader::depthwise_run),
                    shape.axes[1].output, shape.axes[0].output, shape.batch};
  const std::array<int, 5> steps{lanes, shader::depthwise_run, 1, 1, 1};
  parameters.append_walk(
      {OffsetWidth::Narrow, 5, 8}, 5, [&](int axis) { return sizes[axis]; },
      [&](int axis, int operand) { return axis == operand ? steps[axis] : 0; });
  const Pipeline& pipeline = table.get(encoder, variant_key(shape.dtype, lanes),
                                       [&] { return define_depthwise(shape.dtype, lanes); });
  encoder.commands().dispatch(
      pipeline, make_size(ceil_div(element_count(sizes), group_threads)), make_size(group_threads),
      {launch.input.read(), launch.weights.read(), launch.out.write(), parameters.arg()},
      launch.work());
}

KernelDefinition define_depthwise(Dtype dtype, int lanes) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("convolution_depthwise_{}", name_of(dtype)),
          .header = "depthwise.h",
          .arguments = {{Arg::Kind::Read, type, "input"},
                        {Arg::Kind::Read, type, "weights"},
                        {Arg::Kind::Write, type, "out"},
                        {Arg::Kind::Inline, "DepthwiseLaunch", "launch"}},
          .max_threads = group_threads,
          .call = fmt::format(
              "convolve_depthwise<{}>(context, memory, input, weights, out, launch)", lanes)};
}

}  // namespace ferrule::detail
