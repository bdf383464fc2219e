// Launches the kernels of device/sort.h.
#include <fmt/format.h>

#include <algorithm>

#include "kernels/gpu/kernels.h"

namespace ferrule::detail {
namespace {

std::size_t rank_bytes(Dtype dtype) { return size_of(dtype) == 8 ? 8 : 4; }

}  // namespace

void encode_arg_sort(Encoder& encoder, const PipelineTable& table, const ArgSortLaunch& launch) {
  const std::size_t entry_bytes = 2 * rank_bytes(launch.dtype);
  const std::int64_t tile = shader::sort_tile_bytes / entry_bytes;
  const auto pipeline = [&](SortStep step, Dtype dtype) -> const Pipeline& {
    return table.get(encoder.device(), variant_key(step, dtype),
                     [&] { return define_sort(step, dtype); });
  };
  const std::size_t elements = launch.rows * launch.length;
  const std::size_t bytes = elements * entry_bytes;
  const bool merges = launch.length > tile;
  // The last merge writes only the indices, so a single one needs no second set of runs.
  const bool has_spare = launch.length > 2 * tile;
  const Location scratch = merges ? encoder.scratch((has_spare ? 2 : 1) * bytes) : Location{};
  const Arg unused = unused_argument(*launch.input.buffer);

  shader::SortParameters sizes{launch.rows, launch.length,
                               std::min(power_of_two_from(launch.length), tile)};
  const Size3 group = make_size(shader::sort_threads);
  encoder.commands().dispatch(
      pipeline(SortStep::Tiles, launch.dtype),
      make_size(ceil_div(launch.rows * round_up(launch.length, std::int64_t{sizes.run}), tile)),
      group,
      {launch.input.read(), merges ? scratch.write() : unused, launch.out.write(),
       Arg::value(sizes)},
      {elements * (size_of(launch.dtype) + sizeof(std::uint32_t)), 0});

  const std::int64_t threads =
      launch.rows * ceil_div(launch.length, std::int64_t{shader::merge_lanes});
  for (std::size_t from = 0; sizes.run < launch.length; sizes.run *= 2, from = bytes - from) {
    encoder.commands().dispatch(
        pipeline(SortStep::Merge, entry_bytes == 16 ? Dtype::UInt64 : Dtype::UInt32),
        make_size(ceil_div(threads, std::int64_t{shader::sort_threads})), group,
        {(scratch + from).read(), has_spare ? (scratch + (bytes - from)).write() : unused,
         launch.out.write(), Arg::value(sizes)});
  }
}

KernelDefinition define_sort(SortStep step, Dtype dtype) {
  const bool is_first = step == SortStep::Tiles;
  const std::string rank = fmt::format("uint{}", 8 * rank_bytes(dtype));
  const std::string entry = fmt::format("SortEntry<{}>", rank);
  const std::string_view body = is_first ? "sort_tiles" : "merge_runs";
  return {.label = fmt::format("{}_{}", body, name_of(dtype)),
          .header = "sort.h",
          .arguments = {{Arg::Kind::Read, is_first ? kernel_type(dtype) : entry, "input"},
                        {Arg::Kind::Write, entry, "runs"},
                        {Arg::Kind::Write, "uint32", "out"},
                        {Arg::Kind::Inline, "SortParameters", "sizes"}},
          .shared_type = is_first ? fmt::format("SortMemory<{}>", rank) : "NothingShared",
          .max_threads = shader::sort_threads,
          .call = fmt::format("{}(context, memory, input, runs, out, sizes)", body)};
}

}  // namespace ferrule::detail
