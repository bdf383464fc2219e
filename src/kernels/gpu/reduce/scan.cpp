// Launches the kernels of scan.h and lookback_scan.h.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "kernels/gpu/elementwise/fused_arguments.h"
#include "kernels/gpu/elementwise/fused_kernel.h"
#include "kernels/gpu/kernels.h"
#include "kernels/launches/reduce.h"

namespace ferrule::detail {
namespace {

constexpr std::uint32_t group_threads = 256;
constexpr std::size_t total_bytes = 8;
constexpr std::array op_structs{"op::Add", "op::Multiply", "op::Maximum", "op::Minimum",
                                "LogAddExp"};

Along direction_of(const ScanShape& shape) { return shape.inner == 1 ? Along::X : Along::Y; }

/// Lines that are not short are padded at their beginning, if they would not all be aligned.
std::int64_t padding_of(const ScanShape& shape) {
  constexpr std::int64_t shortest_padded = 64;
  const bool pads = shape.inner == 1 && shape.length >= shortest_padded &&
                    shape.length * size_of(shape.dtype) % 16 != 0 &&
                    (shape.outer > 1 || shape.reverse);
  return pads ? shader::scan_lanes - 1 : 0;
}

std::int64_t parts_of_line(const ScanShape& shape) {
  return ceil_div(shape.length + padding_of(shape), std::int64_t{shader::scan_lanes});
}

TeamGrid teams_for(const ScanShape& shape, const Device& device) {
  return plan_teams({.direction = direction_of(shape),
                     .rows = shape.outer * shape.inner,
                     .length = parts_of_line(shape),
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
  return suits ? ceil_div(parts_of_line(shape), 2 * lookback_threads) : 0;
}

enum class ScanKernel : std::uint8_t { Rows, Columns, Lookback };

ScanKernel kernel_for(const ScanShape& shape, const Device& device) {
  if (shape.inner != 1) return ScanKernel::Columns;
  return lookback_tiles(shape, device) != 0 ? ScanKernel::Lookback : ScanKernel::Rows;
}

KernelDefinition define(const ScanShape& shape, ScanKernel kernel) {
  return kernel == ScanKernel::Lookback ? define_lookback_scan(shape.op, shape.dtype)
                                        : define_scan(shape.op, shape.dtype, direction_of(shape));
}

Location scratch_for(Encoder& encoder, const ScanShape& shape) {
  const std::size_t bytes = scan_scratch_bytes(shape, encoder.device());
  return bytes > 0 ? encoder.scratch(bytes) : Location{};
}

/// The first three of `args` are filled in here. The rest say where the values come from.
void dispatch(Encoder& encoder, const Pipeline& pipeline, const ScanLaunch& launch,
              Location partials, std::span<Arg> args, bool has_aligned_input) {
  const ScanShape& shape = launch.shape;
  const std::int64_t tiles = lookback_tiles(shape, encoder.device());
  const std::int64_t lines = shape.outer * shape.inner;
  const TeamGrid teams = tiles == 0 ? teams_for(shape, encoder.device())
                                    : TeamGrid{make_size(lines * tiles),
                                               make_size(lookback_threads),
                                               {0, static_cast<int>(tiles), shader::Phase::Parts}};
  const std::size_t item = size_of(shape.dtype);
  Alignment alignment;
  alignment.include(launch.out);
  if (padding_of(shape) == 0) alignment.include(lines + shape.reverse, shape.length * item);
  const bool is_aligned = shape.inner == 1 && has_aligned_input && alignment.bytes() == 16;
  shader::ScanParameters parameters{
      teams.split,   lines,           shape.length, shape.inner,
      shape.reverse, shape.inclusive, is_aligned,   padding_of(shape)};
  parameters.split.span *= shader::scan_lanes;

  const bool is_split = teams.split.phase == shader::Phase::Parts;
  args[0] = launch.out.write();
  args[1] = is_split ? partials.write() : unused_argument(*launch.out.buffer);
  args[2] = Arg::value(parameters);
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

/// A vector of any operand of a prologue may start at a multiple of so many elements.
std::int64_t granule_of(const ProgramTraits& traits) {
  const auto is_narrow = [](const Instruction& operand) { return size_of(operand.dtype) < 4; };
  return std::ranges::any_of(traits.operands, is_narrow) ? shader::scan_lanes : 4;
}

/// For a prologue's lanes, if one axis of its domain holds the whole of each line.
std::optional<Chunks> chunks_along(const ScanShape& shape, const Shape& domain) {
  std::int64_t below = 1;
  for (auto axis = static_cast<int>(domain.size()); axis-- > 0; below *= domain[axis]) {
    if (shape.inner % below != 0 || below * domain[axis] % (shape.inner * shape.length) != 0)
      continue;
    return Chunks{axis, domain[axis], 1, {0, 0, shape.inner / below, 0, 0}};
  }
  return std::nullopt;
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
  encode_scan(encoder, table, launch, scratch_for(encoder, launch.shape));
}

void encode_scan(Encoder& encoder, const PipelineTable& table, const ScanLaunch& launch,
                 Location partials) {
  const ScanShape& shape = launch.shape;
  const ScanKernel kernel = kernel_for(shape, encoder.device());
  const Pipeline& pipeline = table.get(encoder, variant_key(shape.op, shape.dtype, kernel),
                                       [&] { return define(shape, kernel); });
  Alignment alignment;
  alignment.include(launch.input);
  ArgumentList args(3);
  args.push_back(launch.input.read());
  dispatch(encoder, pipeline, launch, partials, args, alignment.bytes() == 16);
}

bool encode_scan(Encoder& encoder, const ScanLaunch& launch, const Prologue& prologue) {
  constexpr std::size_t most_axes = 8;  // With more, the parameters might not fit.
  const ScanShape& shape = launch.shape;
  const FusedLaunch& fused = prologue.launch;
  const std::optional<Chunks> chunks = chunks_along(shape, fused.shape);
  if (!chunks || fused.shape.size() > most_axes) return false;
  const auto& program = static_cast<const GpuFusedKernel&>(prologue.kernel);
  FusedLayout layout;
  layout.variant = {FusedForm::Prologue, offset_width(fused), 1, walk_capacity(fused.shape.size())};
  layout.inner = from_last_axis(fused);
  classify_operands(program.traits, fused, {chunks->axis}, layout.variant);

  const ScanKernel kernel = kernel_for(shape, encoder.device());
  const PipelineTable& table =
      program.as_prologue[static_cast<std::size_t>(shape.op)][static_cast<std::size_t>(kernel)];
  const Pipeline& pipeline = table.get(encoder, layout.variant.key(), [&] {
    return define_prologue(define(shape, kernel), program.traits, layout.variant);
  });
  ParameterBlock parameters;
  ArgumentList args(3);
  FusedArguments arguments(program.traits, fused, layout, parameters, args);
  arguments.append_parameters({}, *chunks);
  args.push_back(parameters.arg());
  const std::int64_t granule = granule_of(program.traits);
  const bool starts_are_aligned =
      padding_of(shape) != 0 || shape.length % granule == 0 || (shape.outer == 1 && !shape.reverse);
  const bool is_aligned = starts_are_aligned &&
                          (fused.shape.size() == 1 || chunks->count % granule == 0) &&
                          arguments.is_aligned(chunks->axis, shader::scan_lanes);
  dispatch(encoder, pipeline, launch, scratch_for(encoder, shape), args, is_aligned);
  return true;
}

KernelDefinition define_scan(ScanOp op, Dtype dtype, Along direction) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("{}_{}", name_of(op), name_of(dtype)),
          .header = "scan.h",
          .arguments = {{Arg::Kind::Write, type, "out"},
                        {Arg::Kind::Write, "uint8", "scratch"},
                        {Arg::Kind::Inline, "ScanParameters", "sizes"},
                        {Arg::Kind::Read, type, "values"}},
          .shared_type = fmt::format("TeamMemory<{}>", group_threads * total_bytes),
          .max_threads = group_threads,
          .call = fmt::format("scan<{}, Along::{}>(context, memory, input, out, scratch, sizes)",
                              op_structs[static_cast<std::size_t>(op)],
                              direction == Along::X ? 'X' : 'Y'),
          .setup = fmt::format("const ScanInput<{}> input = {{values}}", type)};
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
