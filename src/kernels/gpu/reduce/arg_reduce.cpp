// Launches the kernel of arg_reduce.device.h.
#include <fmt/format.h>

#include <array>
#include <cstdlib>

#include "kernels/gpu/kernels.h"
#include "kernels/launches/reduce.h"

namespace ferrule::detail {

namespace {

constexpr std::uint32_t group_threads = 256;
constexpr std::size_t candidate_bytes = 16;

}  // namespace

void encode_arg_reduce(Encoder& encoder, const PipelineTable& table,
                       const ArgReduceLaunch& launch) {
  SmallVector<WalkAxis<2>, 8> axes;
  std::int64_t rows = 1;
  for (std::size_t axis = launch.shape.size(); axis-- > 0; rows *= launch.shape[axis]) {
    axes.push_back({launch.shape[axis], {launch.input.strides[axis], rows}});
  }
  const bool rows_are_closer =
      axes[0].size > 1 && std::abs(axes[0].strides[0]) < std::abs(launch.axis_stride);
  const Along direction = rows_are_closer ? Along::Y : Along::X;
  const int capacity = walk_capacity(axes.size());
  const Pipeline& pipeline =
      table.get(encoder, variant_key(launch.dtype, direction, capacity),
                [&] { return define_arg_reduce(launch.dtype, direction, capacity); });

  const TeamGrid teams = plan_teams({.direction = direction,
                                     .rows = rows,
                                     .length = launch.axis_size,
                                     .share = 8,
                                     .max_threads = group_threads,
                                     .may_split = true},
                                    encoder.device().info().compute_units);
  ParameterBlock parameters;
  parameters.append(shader::ArgReduceParameters{teams.split, launch.axis_size, launch.axis_stride,
                                                launch.op == ArgReduceOp::ArgMin});
  parameters.append_walk(axes);
  std::array<Arg, 4> args{launch.input.data.read(), launch.out.write()};
  const std::uint64_t elements = rows * launch.axis_size;
  dispatch_teams(encoder, pipeline, teams, args, parameters, rows * candidate_bytes,
                 {elements * size_of(launch.dtype) + rows * sizeof(std::uint32_t), elements});
}

KernelDefinition define_arg_reduce(Dtype dtype, Along direction, int axes) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("arg_reduce_{}", name_of(dtype)),
          .header = "arg_reduce.h",
          .arguments = {{Arg::Kind::Read, type, "input"},
                        {Arg::Kind::Write, "uint32", "out"},
                        {Arg::Kind::Write, "uint8", "partials"},
                        {Arg::Kind::Inline, fmt::format("ArgReduceLaunch<{}>", axes), "launch"}},
          .shared_type = fmt::format("TeamMemory<{}>", group_threads * candidate_bytes),
          .max_threads = group_threads,
          .call = fmt::format(
              "arg_reduce<{}, Along::{}>(context, memory, input, out, partials, launch)", type,
              direction == Along::X ? 'X' : 'Y')};
}

}  // namespace ferrule::detail
