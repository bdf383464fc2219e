#include "kernels/gpu/sort/selection.h"

#include <fmt/format.h>

#include "base/sizes.h"
#include "kernels/gpu/reduce/teams.h"
#include "kernels/gpu/sort/selection_parameters.device.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t warp_lanes = 32;
constexpr std::int64_t longest_short_row = 32 * warp_lanes;
/// One threadgroup gets through this length in the time of the passes over parts.
constexpr std::int64_t longest_whole_row = 8 * shader::selection_tile;
/// Each part reads the counts of all.
constexpr std::int64_t most_parts = 512;

}  // namespace

bool suits_selection_kernel(const SelectionShape& shape) {
  return !shape.is_sorted() || shape.count() <= shader::most_sorted_by_group;
}

void encode_selection(Encoder& encoder, const PipelineTable& table, const SelectionLaunch& launch) {
  const SelectionShape& shape = launch.shape;
  shader::SelectionSizes sizes{
      shape.rows, shape.length,     shape.kth, shape.first(), shape.count(), shape.length, 1, 0,
      0,          shape.is_sorted()};
  const auto dispatch = [&](SelectedRows rows, int each, std::int64_t groups,
                            std::initializer_list<Arg> more) {
    SmallVector<Arg, 5> arguments{launch.input.read(), launch.out.write(), Arg::value(sizes)};
    arguments.append(more.begin(), more.end());
    encoder.commands().dispatch(
        table.get(encoder, variant_key(rows, shape.dtype, each),
                  [&] { return define_selection(rows, shape.dtype, each); }),
        make_size(groups), make_size(shader::selection_threads), arguments, launch.work());
  };
  // Several elements for each thread spare shuffles, and fewer lanes have less room to sort in.
  const std::int64_t padded = power_of_two_from(shape.length);
  const std::int64_t fewest_lanes = shape.is_sorted() ? power_of_two_from(shape.count()) *
                                                            warp_lanes / shader::most_sorted_by_warp
                                                      : 1;
  const std::int64_t lanes =
      std::max({std::min(padded / 8, warp_lanes), fewest_lanes, std::int64_t{1}});
  if (shape.length <= longest_short_row && lanes <= warp_lanes) {
    sizes.lanes = static_cast<int>(lanes);
    return dispatch(SelectedRows::Short, static_cast<int>(padded / lanes),
                    ceil_div(shape.rows, shader::selection_threads / lanes), {});
  }
  const std::int64_t parts =
      std::min(most_parts, 4 * std::int64_t{encoder.device().info().compute_units} / shape.rows);
  if (shape.length <= longest_whole_row || parts < 2)
    return dispatch(SelectedRows::Whole, 0, shape.rows, {});
  sizes.span = round_up<std::int64_t>(ceil_div(shape.length, parts), shader::selection_tile);
  sizes.parts = static_cast<int>(ceil_div(shape.length, sizes.span));
  const std::int64_t groups = shape.rows * sizes.parts;
  const std::size_t count_bytes = 2 * groups * shader::selection_threads * sizeof(std::uint32_t);
  const Location counts = encoder.scratch(count_bytes + groups * shader::selection_state_bytes);
  const auto pass = [&] {
    dispatch(SelectedRows::Long, 0, shape.rows * sizes.parts,
             {counts.write(), (counts + count_bytes).write()});
  };
  for (; sizes.pass <= static_cast<int>(size_of(shape.dtype)); ++sizes.pass) pass();
  sizes.parts = 1;
  if (shape.is_sorted()) pass();
}

KernelDefinition define_selection(SelectedRows rows, Dtype dtype, int each) {
  const std::string type = kernel_type(dtype);
  KernelDefinition kernel{
      .label = fmt::format("select_{}", name_of(dtype)),
      .header = "selection.h",
      .arguments = {{Arg::Kind::Read, type, "input"},
                    {Arg::Kind::Write, "uint32", "out"},
                    {Arg::Kind::Inline, "SelectionSizes", "sizes"}},
      .shared_type = fmt::format("SelectionMemory<Word<{}>>", type),
      .max_threads = shader::selection_threads,
      .call = rows == SelectedRows::Short
                  ? fmt::format("select_short_rows<{}>(context, memory, input, out, sizes)", each)
                  : "select_rows(context, memory, input, out, sizes)"};
  if (rows != SelectedRows::Long) return kernel;
  kernel.arguments.push_back({Arg::Kind::Write, "uint32", "counts"});
  kernel.arguments.push_back({Arg::Kind::Write, "uint8", "states"});
  kernel.call = "select_long_rows(context, memory, input, out, sizes, counts, states)";
  return kernel;
}

}  // namespace ferrule::detail
