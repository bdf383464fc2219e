// Launches the kernels of sort.device.h and radix_sort.device.h.
#include <fmt/format.h>

#include <array>

#include "kernels/gpu/kernels.h"
#include "kernels/launches/reduce.h"
#include "kernels/launches/sort.h"

namespace ferrule::detail {
namespace {

/// The bitonic network takes rows up to this length.
constexpr std::int64_t short_row = 2 * shader::sort_threads;

Dtype key_dtype(Dtype dtype) { return size_of(dtype) == 8 ? Dtype::UInt64 : Dtype::UInt32; }

const Pipeline& pipeline_for(Encoder& encoder, const PipelineTable& table, SortStep step,
                             Dtype dtype) {
  return table.get(encoder, variant_key(step, dtype), [&] { return define_sort(step, dtype); });
}

shader::SortParameters sizes_of(const SortLaunch& launch) {
  const auto tile =
      static_cast<std::int64_t>(shader::sort_tile_bytes / size_of(key_dtype(launch.dtype)));
  return {launch.rows,
          launch.length,
          power_of_two_from(launch.length),
          ceil_div(launch.length, tile),
          0,
          static_cast<int>(8 * size_of(launch.dtype))};
}

ScanShape scan_of_counts(const shader::SortParameters& sizes) {
  return {.dtype = Dtype::UInt32,
          .inclusive = false,
          .outer = sizes.rows,
          .length = shader::sort_threads * sizes.tiles};
}

/// Keys and indices go back and forth between two places each, and the indices end in the output.
void encode_long_rows(Encoder& encoder, const PipelineTable& table, const PipelineTable& scans,
                      const SortLaunch& launch, shader::SortParameters sizes) {
  const Dtype key = key_dtype(launch.dtype);
  const int passes = sizes.key_bits / shader::digit_bits;
  const ScanShape scan = scan_of_counts(sizes);
  const std::size_t elements = launch.rows * launch.length;
  const std::array<std::size_t, 5> sizes_bytes{
      scan.outer * scan.length * sizeof(std::uint32_t), scan_scratch_bytes(scan, encoder.device()),
      passes > 1 ? elements * sizeof(std::uint32_t) : 0, passes > 1 ? elements * size_of(key) : 0,
      passes > 2 ? elements * size_of(key) : 0};
  std::size_t total = 0;
  for (const std::size_t bytes : sizes_bytes) total += round_up(bytes, 256);
  std::array<Location, 5> places{encoder.scratch(total)};
  for (std::size_t i = 1; i < places.size(); ++i)
    places[i] = places[i - 1] + round_up(sizes_bytes[i - 1], 256);
  const auto [counts, partials, spare_indices, even_keys, odd_keys] = places;

  const Size3 grid = make_size(launch.rows * sizes.tiles);
  const Size3 group = make_size(shader::sort_threads);
  const Arg unused = unused_argument(*launch.input.buffer);
  Arg keys = launch.input.read();
  Arg indices = unused;
  for (int pass = 0; pass < passes; ++pass, sizes.shift += shader::digit_bits) {
    const Dtype dtype = pass == 0 ? launch.dtype : key;
    const Location to_keys = pass % 2 == 0 ? even_keys : odd_keys;
    const Location to_indices = (passes - pass) % 2 == 1 ? launch.out : spare_indices;
    encoder.commands().dispatch(pipeline_for(encoder, table, SortStep::CountDigits, dtype), grid,
                                group, {keys, counts.write(), Arg::value(sizes)},
                                {elements * size_of(dtype), 0});
    encode_scan(encoder, scans, {scan, counts, counts}, partials);
    encoder.commands().dispatch(pipeline_for(encoder, table, SortStep::MoveByDigit, dtype), grid,
                                group,
                                {keys, to_indices.write(), indices, counts.read(),
                                 pass + 1 < passes ? to_keys.write() : unused, Arg::value(sizes)},
                                {2 * elements * (size_of(key) + sizeof(std::uint32_t)), 0});
    keys = to_keys.read();
    indices = to_indices.read();
  }
}

}  // namespace

void encode_arg_sort(Encoder& encoder, const PipelineTable& table, const PipelineTable& scans,
                     const SortLaunch& launch) {
  const shader::SortParameters sizes = sizes_of(launch);
  if (sizes.tiles > 1) return encode_long_rows(encoder, table, scans, launch, sizes);
  const bool is_short = launch.length <= short_row;
  encoder.commands().dispatch(
      pipeline_for(encoder, table, is_short ? SortStep::ShortRows : SortStep::Rows, launch.dtype),
      make_size(is_short ? ceil_div(launch.rows * sizes.run, short_row) : launch.rows),
      make_size(shader::sort_threads), {launch.input.read(), launch.out.write(), Arg::value(sizes)},
      {launch.rows * launch.length * (size_of(launch.dtype) + sizeof(std::uint32_t)), 0});
}

bool suits_value_sort(Dtype dtype, std::int64_t length) {
  return size_of(dtype) >= 4 && length * size_of(dtype) > shader::sort_tile_bytes;
}

void encode_sort(Encoder& encoder, const PipelineTable& table, const PipelineTable& scans,
                 const SortLaunch& launch) {
  shader::SortParameters sizes = sizes_of(launch);
  const Dtype dtype = launch.dtype;
  const ScanShape scan = scan_of_counts(sizes);
  const std::size_t bytes = launch.rows * launch.length * size_of(dtype);
  const std::size_t count_bytes = round_up(scan.outer * scan.length * sizeof(std::uint32_t), 256);
  const std::size_t scan_bytes = round_up(scan_scratch_bytes(scan, encoder.device()), 256);
  const Location counts = encoder.scratch(count_bytes + scan_bytes + bytes);
  const Location spare = counts + count_bytes + scan_bytes;

  const Size3 grid = make_size(launch.rows * sizes.tiles);
  const Size3 group = make_size(shader::sort_threads);
  Location from = launch.input;
  for (int pass = 0; sizes.shift < sizes.key_bits; ++pass, sizes.shift += shader::digit_bits) {
    const Location to = pass % 2 == 0 ? spare : launch.out;
    encoder.commands().dispatch(pipeline_for(encoder, table, SortStep::CountDigits, dtype), grid,
                                group, {from.read(), counts.write(), Arg::value(sizes)},
                                {bytes, 0});
    encode_scan(encoder, scans, {scan, counts, counts}, counts + count_bytes);
    encoder.commands().dispatch(pipeline_for(encoder, table, SortStep::MoveValues, dtype), grid,
                                group, {from.read(), to.write(), counts.read(), Arg::value(sizes)},
                                {2 * bytes, 0});
    from = to;
  }
}

KernelDefinition define_sort(SortStep step, Dtype dtype) {
  constexpr std::array bodies{"sort_short_rows", "sort_rows", "count_digits", "move_by_digit",
                              "move_values"};
  const std::string_view body = bodies[static_cast<std::size_t>(step)];
  const std::string key = kernel_type(key_dtype(dtype));
  const bool moves = step == SortStep::MoveByDigit;
  const bool moves_values = step == SortStep::MoveValues;
  std::vector<KernelArgument> arguments{{Arg::Kind::Read, kernel_type(dtype), "input"},
                                        {Arg::Kind::Write, moves_values ? key : "uint32", "out"}};
  if (moves_values) arguments.push_back({Arg::Kind::Read, "uint32", "starts"});
  if (moves) {
    arguments.insert(arguments.end(), {{Arg::Kind::Read, "uint32", "indices"},
                                       {Arg::Kind::Read, "uint32", "starts"},
                                       {Arg::Kind::Write, key, "keys"}});
  }
  arguments.push_back({Arg::Kind::Inline, "SortParameters", "sizes"});
  return {.label = fmt::format("{}_{}", body, name_of(dtype)),
          .header = step == SortStep::ShortRows ? "sort.h" : "radix_sort.h",
          .arguments = std::move(arguments),
          .shared_type = step == SortStep::CountDigits
                             ? "DigitCounts"
                             : fmt::format("{}Memory<{}>",
                                           step == SortStep::ShortRows ? "Bitonic" : "Radix", key),
          .max_threads = shader::sort_threads,
          .call = fmt::format("{}(context, memory, input, out, {}sizes)", body,
                              moves          ? "indices, starts, keys, "
                              : moves_values ? "starts, "
                                             : "")};
}

}  // namespace ferrule::detail
