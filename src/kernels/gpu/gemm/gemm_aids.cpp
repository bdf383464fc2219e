#include "kernels/gpu/gemm/gemm_aids.h"

#include <fmt/format.h>

#include "kernels/gpu/gemm/gemm_parameters.device.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t padding_threads = 256;

}  // namespace

KernelDefinition define_padding(int axes) {
  // It only moves bits, so one type serves both.
  return {.label = "pad_lines",
          .header = "gemm_aids.h",
          .arguments = {{Arg::Kind::Read, "Float16", "from"},
                        {Arg::Kind::Write, "Float16", "to"},
                        {Arg::Kind::Inline, fmt::format("PaddingLaunch<{}>", axes), "launch"}},
          .max_threads = padding_threads,
          .call = "pad_lines(context, from, to, launch)"};
}

KernelDefinition define_grouping() {
  return {.label = "group_rows",
          .header = "groups.h",
          .arguments = {{Arg::Kind::Read, "uint32", "left_indices"},
                        {Arg::Kind::Read, "uint32", "right_indices"},
                        {Arg::Kind::Write, "uint32", "table"},
                        {Arg::Kind::Inline, "GroupingParameters", "sizes"}},
          .shared_type = "GroupingMemory",
          .max_threads = shader::grouping_threads,
          .call = "group_rows(context, memory, left_indices, right_indices, table, sizes)"};
}

void pad_operand(Encoder& encoder, const PipelineTable& table, GemmLaunch& launch, int side,
                 Location to) {
  const OperandLines lines(launch, side);
  const std::int64_t lead = padded_length(lines.length);
  MatrixOperand& matrix = launch.matrix(side);
  SmallVector<WalkAxis<1>, 8> axes{{lead / 8, {8}}, {lines.count, {lines.lead}}};
  std::int64_t size = lead * lines.count;
  for (std::size_t axis = launch.batch.size(); axis-- > 0;) {
    if (matrix.batch_strides[axis] == 0) continue;
    axes.push_back({launch.batch[axis], {std::exchange(matrix.batch_strides[axis], size)}});
    size *= launch.batch[axis];
  }
  ParameterBlock parameters;
  parameters.append(lines.length);
  parameters.append_walk(axes);
  const int capacity = walk_capacity(axes.size());
  encoder.commands().dispatch(
      table.get(encoder, capacity, [&] { return define_padding(capacity); }),
      make_size(ceil_div(size / 8, padding_threads)), make_size(padding_threads),
      {matrix.data.read(), to.write(), parameters.arg()},
      {static_cast<std::uint64_t>(4 * size), 0});
  const bool is_by_rows = lines.along_depth == (side == 0);
  matrix.data = to;
  matrix.row_stride = is_by_rows ? lead : 1;
  matrix.column_stride = is_by_rows ? 1 : lead;
}

std::size_t group_table_bytes(std::int64_t rows, std::int64_t row_tiles) {
  return sizeof(std::uint32_t) * (4 * (1 + row_tiles) + 2 * rows);
}

void group_rows(Encoder& encoder, const PipelineTable& table, const QuantizedMatmulLaunch& launch,
                int tile_rows, std::int64_t row_tiles, Location to) {
  const QuantizedMatmulShape& shape = launch.shape;
  const auto narrow = [](std::int64_t size) { return static_cast<unsigned>(size); };
  const shader::GroupingParameters sizes{narrow(shape.pairs), narrow(shape.m),
                                         narrow(shape.lefts), narrow(shape.rights),
                                         narrow(tile_rows),   narrow(row_tiles)};
  encoder.commands().dispatch(
      table.get(encoder, 0, define_grouping), {}, make_size(shader::grouping_threads),
      {launch.left_indices.read(), launch.right_indices.read(), to.write(), Arg::value(sizes)});
}

}  // namespace ferrule::detail
