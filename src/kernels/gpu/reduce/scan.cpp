// Launches the kernels of scan.h and lookback_scan.h.
#include <fmt/format.h>

#include <array>

#include "kernels/gpu/kernels.h"
#include "kernels/launches/reduce.h"

namespace ferrule::detail {
namespace {

constexpr std::uint32_t group_threads = 256;
constexpr std::size_t total_bytes = 8;
constexpr std::array op_structs{"op::Add", "op::Multiply", "op::Maximum", "op::Minimum",
                                "LogAddExp"};

Along direction_of(const ScanShape& shape) { return shape.inner == 1 ? Along::X : Along::Y; }

TeamGrid teams_for(const ScanShape& shape, const Device& device) {
  return plan_teams({.direction = direction_of(shape),
                     .rows = shape.outer * shape.inner,
                     .length = ceil_div(shape.length, std::int64_t{shader::scan_lanes}),
                     .share = 1,
                     .max_threads = group_threads,
                     .may_split = true},
                    device.info().compute_units);
}

constexpr std::int64_t lookback_threads = 256;

/// The tiles of each line, or 0 unless they suit decoupled look-back. For less than the cache
/// holds, a second pass costs less than the waiting does.
std::int64_t lookback_tiles(const ScanShape& shape, const Device& device) {
  const bool suits = device.info().backend == Backend::Cuda && shape.inner == 1 &&
                     size_of(shape.dtype) <= 4 &&
                     shape.outer * shape.length * size_of(shape.dtype) >= 16 * mebibyte &&
                     teams_for(shape, device).split.phase == shader::Phase::Parts;
  return suits ? ceil_div(shape.length, 2 * lookback_threads * shader::scan_lanes) : 0;
}

}  // namespace

std::size_t scan_scratch_bytes(const ScanShape& shape, const Device& device) {
  if (const std::int64_t tiles = lookback_tiles(shape, device))
    return 2 * tiles * shape.outer * sizeof(std::uint64_t);
  const shader::Split split = teams_for(shape, device).split;
  return split.phase == shader::Phase::Parts ? split.parts * shape.outer * shape.inner * total_bytes
                                             : 0;
}

void encode_scan(Encoder& encoder, const PipelineTable& table, const ScanLaunch& launch) {
  const std::size_t bytes = scan_scratch_bytes(launch.shape, encoder.device());
  encode_scan(encoder, table, launch, bytes > 0 ? encoder.scratch(bytes) : Location{});
}

void encode_scan(Encoder& encoder, const PipelineTable& table, const ScanLaunch& launch,
                 Location partials) {
  const ScanShape& shape = launch.shape;
  const Along direction = direction_of(shape);
  const std::int64_t tiles = lookback_tiles(shape, encoder.device());
  const Pipeline& pipeline =
      table.get(encoder, variant_key(shape.op, shape.dtype, direction, tiles != 0), [&] {
        return tiles != 0 ? define_lookback_scan(shape.op, shape.dtype)
                          : define_scan(shape.op, shape.dtype, direction);
      });
  const std::int64_t lines = shape.outer * shape.inner;
  const TeamGrid teams = tiles == 0 ? teams_for(shape, encoder.device())
                                    : TeamGrid{make_size(lines * tiles),
                                               make_size(lookback_threads),
                                               {0, static_cast<int>(tiles), shader::Phase::Parts}};
  const std::size_t item = size_of(shape.dtype);
  Alignment alignment;
  alignment.include(launch.input);
  alignment.include(launch.out);
  alignment.include(lines, shape.length * item);
  shader::ScanParameters parameters{teams.split,
                                    lines,
                                    shape.length,
                                    shape.inner,
                                    shape.reverse,
                                    shape.inclusive,
                                    shape.inner == 1 && !shape.reverse && alignment.bytes() == 16};
  parameters.split.span *= shader::scan_lanes;

  const bool is_split = teams.split.phase == shader::Phase::Parts;
  const Arg scratch = is_split ? partials.write() : unused_argument(*launch.input.buffer);
  const std::array args{launch.input.read(), launch.out.write(), scratch, Arg::value(parameters)};
  if (is_split) {
    const Size3 grid =
        tiles == 0 ? teams.grid : make_size(ceil_div(2 * lines * tiles, lookback_threads));
    encoder.commands().dispatch(pipeline, grid, teams.group, args);
    parameters.split.phase = shader::Phase::Merge;
  }
  const std::uint64_t elements = lines * shape.length;
  encoder.commands().dispatch(pipeline, teams.grid, teams.group, args,
                              {2 * elements * item, elements});
}

KernelDefinition define_scan(ScanOp op, Dtype dtype, Along direction) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("{}_{}", name_of(op), name_of(dtype)),
          .header = "scan.h",
          .arguments = {{Arg::Kind::Read, type, "input"},
                        {Arg::Kind::Write, type, "out"},
                        {Arg::Kind::Write, "uint8", "scratch"},
                        {Arg::Kind::Inline, "ScanParameters", "sizes"}},
          .shared_type = fmt::format("TeamMemory<{}>", group_threads * total_bytes),
          .max_threads = group_threads,
          .call = fmt::format("scan<{}, Along::{}>(context, memory, input, out, scratch, sizes)",
                              op_structs[static_cast<std::size_t>(op)],
                              direction == Along::X ? 'X' : 'Y')};
}

KernelDefinition define_lookback_scan(ScanOp op, Dtype dtype) {
  KernelDefinition definition = define_scan(op, dtype, Along::X);
  definition.header = "lookback_scan.h";
  definition.max_threads = lookback_threads;
  definition.call = fmt::format("lookback_scan<{}>(context, memory, input, out, scratch, sizes)",
                                op_structs[static_cast<std::size_t>(op)]);
  return definition;
}

}  // namespace ferrule::detail
