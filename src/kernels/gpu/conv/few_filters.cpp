#include "kernels/gpu/conv/few_filters.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t most_filters = 4;
constexpr std::int64_t group_threads = 128;
constexpr std::int64_t thread_pixels = 4;
/// Each phase of an input's gradient is a launch.
constexpr std::int64_t most_phases = 16;

}  // namespace

bool suits_few_filters(const ConvolutionShape& shape) {
  const auto fits = [](const ConvolutionAxis& axis) {
    return std::max({axis.reach(), axis.padding, axis.stride, axis.dilation}) <= INT32_MAX;
  };
  return shape.pass == ConvolutionPass::Forward && shape.groups == 1 &&
         shape.filters <= most_filters && shape.elements() <= INT32_MAX &&
         std::ranges::all_of(shape.axes, fits);
}

bool has_few_channels(const ConvolutionShape& shape) {
  return shape.pass == ConvolutionPass::InputGradient && shape.groups == 1 &&
         shape.channels <= most_filters && shape.count(&ConvolutionAxis::stride) <= most_phases;
}

shader::GroupedConvolutionParameters window_parameters(const ConvolutionShape& shape,
                                                       std::int64_t count) {
  const auto narrow = [](std::int64_t size) { return static_cast<int>(size); };
  shader::GroupedConvolutionParameters sizes{narrow(count),
                                             narrow(shape.groups),
                                             narrow(shape.channels),
                                             narrow(shape.filters),
                                             shape.pass == ConvolutionPass::InputGradient,
                                             {}};
  for (int i = 0; i < 3; ++i) {
    const auto& [input, taps, output, stride, dilation, padding] = shape.axes[i];
    sizes.axes[i] = {narrow(input),  narrow(taps),     narrow(output),
                     narrow(stride), narrow(dilation), narrow(padding)};
  }
  return sizes;
}

void encode_few_filters(Encoder& encoder, const PipelineTable& table,
                        const ConvolutionLaunch& launch) {
  const ConvolutionShape& shape = launch.shape;
  const int widest = 16 / static_cast<int>(size_of(shape.dtype));
  const int lanes = shape.channels % widest == 0 ? widest : 1;
  const auto filters = static_cast<int>(shape.filters);
  // A team reads up to a cache line of each pixel.
  const auto team = static_cast<int>(
      std::bit_floor<std::uint64_t>(std::min<std::int64_t>(shape.channels, 8 * widest) / lanes));
  const int members = std::min(team, 32);
  encoder.commands().dispatch(
      table.get(encoder, variant_key(shape.dtype, filters, lanes),
                [&] { return define_few_filters(shape.dtype, filters, lanes); }),
      make_size(ceil_div(shape.pixels(), group_threads / members * thread_pixels)),
      make_size(group_threads),
      {launch.input.read(), launch.weights.read(), launch.out.write(),
       Arg::value(window_parameters(shape, shape.pixels())), Arg::value(members)},
      launch.work());
}

KernelDefinition define_few_filters(Dtype dtype, int filters, int lanes) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("convolution_few_filters_{}", name_of(dtype)),
          .header = "few_filters.h",
          .arguments = {{Arg::Kind::Read, type, "input"},
                        {Arg::Kind::Read, type, "weights"},
                        {Arg::Kind::Write, type, "out"},
                        {Arg::Kind::Inline, "GroupedConvolutionParameters", "sizes"},
                        {Arg::Kind::Inline, "int", "team"}},
          .max_threads = group_threads,
          .call = fmt::format(
              "convolve_few_filters<{}, {}, {}>(context, input, weights, out, sizes, team)",
              filters, thread_pixels, lanes)};
}

}  // namespace ferrule::detail
