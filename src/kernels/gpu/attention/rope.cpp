// Launches the kernel of rope.device.h.
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <numeric>

#include "base/sizes.h"
#include "kernels/gpu/kernels.h"
#include "kernels/launches/rope.h"

namespace ferrule::detail {

namespace {

constexpr std::int64_t group_threads = 128;

}  // namespace

void encode_rope(Encoder& encoder, const PipelineTable& table, const RopeLaunch& launch) {
  const Shape& shape = launch.shape;
  const Strides& strides = launch.input.strides;
  const std::int64_t features = shape[3];
  const std::int64_t pairs = launch.rotated / 2;
  // Heads share their sines and cosines, where there are threads to spare.
  const bool is_large =
      element_count(shape) > 4 * threads_per_unit * encoder.device().info().compute_units;
  const std::int64_t heads =
      is_large ? std::gcd(shape[1], std::int64_t{shader::RopeParameters::most_heads}) : 1;
  const std::array axes{
      WalkAxis<4>{features - pairs, {}}, WalkAxis<4>{shape[2], {strides[2], features, 1, 0}},
      WalkAxis<4>{shape[1] / heads, {heads * strides[1], heads * shape[2] * features, 0, 0}},
      WalkAxis<4>{shape[0],
                  {strides[0], shape[1] * shape[2] * features, 0,
                   launch.offsets ? launch.offsets->step : 0}}};
  ParameterBlock parameters;
  parameters.append(shader::RopeParameters{
      .heads = heads,
      .input_step = strides[1],
      .out_step = shape[2] * features,
      .pairs = pairs,
      .offset = launch.offset,
      .log_base = launch.frequencies ? 0 : std::log(launch.base),
      .scale = launch.scale,
      .interleaved = launch.interleaved,
      .has_frequencies = launch.frequencies.has_value(),
      .offset_bytes = launch.offsets ? static_cast<long>(size_of(launch.offsets->dtype)) : 0});
  parameters.append_walk(axes);

  const auto define = [&] { return define_rope(launch.dtype); };
  const Pipeline& pipeline = table.get(encoder, variant_key(launch.dtype), define);
  const std::uint64_t rows = shape[0] * shape[1] * shape[2];
  encoder.commands().dispatch(
      pipeline, make_size(ceil_div<std::int64_t>(rows / heads * axes[0].size, group_threads)),
      make_size(group_threads),
      {launch.input.data.read(),
       launch.frequencies ? launch.frequencies->read() : unused_argument(*launch.out.buffer),
       launch.offsets ? launch.offsets->data.read() : unused_argument(*launch.out.buffer),
       launch.out.write(), parameters.arg()},
      {2 * rows * features * size_of(launch.dtype), 6 * rows * pairs});
  table.offer_to_batch(encoder, variant_key(launch.dtype), define);
}

KernelDefinition define_rope(Dtype dtype) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("rope_{}", name_of(dtype)),
          .header = "rope.h",
          .arguments = {{Arg::Kind::Read, type, "input"},
                        {Arg::Kind::Read, "float", "frequencies"},
                        {Arg::Kind::Read, "int32", "offsets"},
                        {Arg::Kind::Write, type, "out"},
                        {Arg::Kind::Inline, "RopeLaunch", "launch"}},
          .max_threads = group_threads,
          .call = "rope(memory, input, frequencies, offsets, out, launch.rotation, item)",
          .setup = "const RopeItem item = rope_item(context, launch)"};
}

}  // namespace ferrule::detail
