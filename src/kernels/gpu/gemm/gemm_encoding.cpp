#include "kernels/gpu/gemm/gemm_encoding.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/gpu/codegen/vector_loads.h"
#include "kernels/gpu/gemm/backend.h"
#include "kernels/gpu/gemm/gemm_aids.h"
#include "kernels/gpu/gemm/gemm_parameters.device.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

using Engine = GemmChoice::Engine;
using Source = GemmOperand::Source;

const MatrixOperand& matrix_of(const MatmulLaunch& launch, int side) {
  return side == 0 ? launch.a : launch.b;
}

GemmOperand describe_operand(const MatmulLaunch& launch, int side, const MatrixProgram& prologue) {
  const MatrixOperand& matrix = matrix_of(launch, side);
  const OperandLines lines(launch, side);
  const auto element_bytes = static_cast<int>(size_of(launch.dtype));
  GemmOperand operand{.along_depth = lines.along_depth};
  Alignment alignment;
  if (matrix.data.buffer != nullptr) alignment.include(for_vector_loads(matrix.data));
  alignment.include(lines.count, lines.lead * element_bytes);
  std::int64_t reach = 0;
  bool goes_forwards = true;
  for (std::size_t axis = 0; axis < launch.batch.size(); ++axis) {
    const std::int64_t stride = matrix.batch_strides[axis];
    alignment.include(launch.batch[axis], stride * element_bytes);
    if (stride != 0) operand.matrices *= launch.batch[axis];
    reach += (launch.batch[axis] - 1) * stride;
    goes_forwards &= stride >= 0;
  }
  operand.alignment_bytes = static_cast<int>(alignment.bytes());
  const bool is_whole = alignment.bytes() == 16 && lines.length * element_bytes % 16 == 0;
  operand.source = prologue ? Source::Program : is_whole ? Source::Whole : Source::Ragged;
  operand.suits_tma = !prologue && alignment.bytes() == 16 && goes_forwards &&
                      reach / 8 < INT32_MAX && lines.lead % 8 == 0;
  operand.cost = {is_whole             ? element_bytes
                  : element_bytes == 2 ? 16
                                       : 3 * element_bytes,
                  8 * element_bytes};
  if (prologue) {
    const ProgramCost cost = cost_of(program_of(prologue), prologue.slot);
    operand.cost = {operand.cost.instructions + cost.instructions + 2,
                    std::max(cost.bits, 8 * element_bytes)};
  }
  return operand;
}

/// The cost model sees groups as a batch, of a little more than their mean size.
void describe_groups(const QuantizedMatmulShape& shape, GemmProblem& problem) {
  problem.has_groups = true;
  problem.batch = std::min(shape.pairs, shape.rights);
  problem.m = ceil_div(5 * shape.pairs * shape.m, 4 * problem.batch);
  for (GemmOperand& operand : problem.operands) operand.matrices = problem.batch;
}

/// It sees segments as having their mean length. They may start anywhere along a line.
void describe_mask(const MaskedMatmulLaunch& launch, GemmProblem& problem) {
  problem.is_masked = true;
  problem.mask_block = static_cast<int>(launch.block_size);
  if (!launch.has_segments()) return;
  problem.k = ceil_div(problem.k, problem.batch);
  for (GemmOperand& operand : problem.operands) {
    if (operand.along_depth) operand.source = Source::Ragged;
  }
}

std::int64_t count_row_tiles(const GemmLaunch& launch, const GemmProblem& problem,
                             const GemmChoice& choice) {
  return launch.has_groups() ? launch.m / choice.rows + problem.batch
                             : round_up(ceil_div(launch.m, choice.rows), choice.cluster);
}

/// Of the product.
std::int64_t matrices_of(const GemmProblem& problem) {
  return problem.has_groups ? 1 : problem.batch;
}

}  // namespace

OperandLines::OperandLines(const MatmulLaunch& launch, int side) {
  const MatrixOperand& matrix = matrix_of(launch, side);
  const std::int64_t size = side == 0 ? launch.m : launch.n;
  const std::int64_t depth_stride = side == 0 ? matrix.column_stride : matrix.row_stride;
  const std::int64_t side_stride = side == 0 ? matrix.row_stride : matrix.column_stride;
  along_depth = depth_stride == 1 && (side_stride != 1 || launch.k > 1);
  count = along_depth ? size : launch.k;
  length = along_depth ? launch.k : size;
  lead = along_depth ? side_stride : depth_stride;
}

GemmLaunch::GemmLaunch(const QuantizedMatmulLaunch& given)
    : GemmLaunch(MatmulLaunch{given.shape.dtype,
                              {given.shape.rights},
                              given.shape.pairs * given.shape.m,
                              given.shape.n,
                              given.shape.k,
                              {given.x, given.shape.k, 1, {0}},
                              {given.weights,
                               given.shape.across_groups ? given.shape.n : 1,
                               given.shape.across_groups ? 1 : given.shape.k,
                               {given.shape.n * given.shape.k}},
                              given.out}) {
  stacked = &given;
}

GemmProblem describe_gemm(const GemmLaunch& launch, const MatmulFusion& fusion) {
  GemmProblem problem{launch.dtype, launch.out_dtype(), element_count(launch.batch),
                      launch.m,     launch.n,           launch.k};
  for (const int side : {0, 1})
    problem.operands[side] = describe_operand(launch, side, fusion.prologues[side]);
  if (launch.has_groups()) describe_groups(launch.stacked->shape, problem);
  if (launch.implicit != nullptr)
    launch.implicit->describe(problem.operands[launch.implicit->side()]);
  if (launch.masked != nullptr) describe_mask(*launch.masked, problem);
  if (launch.is_quantized()) {
    const QuantizedFormat format = launch.stacked->shape.format;
    GemmOperand& weights = problem.operands[1];
    weights.source = Source::Quantized;
    weights.cost = {format.has_biases() && format.bits % 4 == 0 ? 3 : 4, format.bits + 1};
    if (launch.stacked->shape.row_bytes() % 16 != 0) weights.alignment_bytes = 4;
  }
  problem.may_band =
      launch.batch.empty() && !fusion.epilogue && !fusion.prologues[0] && !fusion.prologues[1];
  if (fusion.epilogue) {
    const Program& program = program_of(fusion.epilogue);
    const bool is_partial =
        fusion.reduced != Reduced::Nothing && has_partial_form(program, fusion.reduced);
    problem.epilogue = (is_partial ? cost_of : cost_in_tile)(program, fusion.epilogue.slot);
    problem.reduced = fusion.reduced;
    problem.needs_whole_rows = fusion.reduced != Reduced::Nothing && !is_partial;
  }
  if (fusion.stores_product)
    problem.epilogue.bits += static_cast<int>(8 * size_of(problem.out_dtype));
  return problem;
}

GemmEncoding::GemmEncoding(Encoder& encoder, const GemmKernels& kernels, const GemmLaunch& given,
                           const MatmulFusion& fusion, const GemmProblem& its_problem,
                           const GemmChoice& its_choice)
    : problem(its_problem),
      choice(its_choice),
      row_tiles(count_row_tiles(given, problem, choice)),
      column_tiles(ceil_div(given.n, choice.columns)),
      tile_count(make_size(row_tiles * column_tiles * matrices_of(problem) * choice.splits).x),
      programs(
          encoder, kernels.programs,
          {problem.out_dtype, matrices_of(problem) * given.m, given.n, given.out, given.out_lead},
          fusion, partition(given)),
      launch_(given) {
  Location held = programs.held();
  if (problem.has_groups)
    group_rows(encoder, kernels.aids, *given.stacked, choice.rows, row_tiles, held);
  for (const int side : {0, 1}) {
    if (!maps(side) || problem.operands[side].suits_tma) continue;
    pad_operand(encoder, kernels.aids, launch_, side, held);
    held = held + padded_bytes(problem, side);
  }
  fill_parameters();
}

void GemmEncoding::fill_parameters() {
  const std::array leads{OperandLines(launch_, 0).lead, OperandLines(launch_, 1).lead};
  const std::int64_t span = problem.is_masked ? launch_.k : choice.span;
  parameters_.append(shader::TileParameters{launch_.m, launch_.n, launch_.k, span, leads[0],
                                            leads[1], static_cast<int>(row_tiles),
                                            static_cast<int>(column_tiles)});
  // The origin of a prologue counts lines.
  const auto step = [&](int side, std::size_t axis) {
    return launch_.matrix(side).batch_strides[axis] /
           (problem.operands[side].source == Source::Program ? leads[side] : 1);
  };
  SmallVector<WalkAxis<3>, 8> axes;
  for (std::size_t axis = launch_.batch.size(); axis-- > 0;)
    axes.push_back({launch_.batch[axis], {step(0, axis), step(1, axis), 0}});
  if (choice.splits > 1 || axes.empty()) axes.push_back({choice.splits, {0, 0, choice.span}});
  axes_ = axes.size() == 1 ? 1 : walk_capacity(axes.size());
  parameters_.append_walk(axes, axes_);
}

bool GemmEncoding::maps(int side) const {
  return choice.engine == Engine::Wgmma &&
         (side == 0 ? !problem.has_groups : problem.operands[1].source != Source::Quantized);
}

Dtype GemmEncoding::handed_dtype() const {
  return KernelPrograms::handed_dtype(problem.out_dtype, choice.splits);
}

Work GemmEncoding::work() const {
  if (problem.is_masked) return launch_.masked->work();
  if (launch_.implicit != nullptr) return launch_.implicit->work();
  return launch_.stacked != nullptr ? launch_.stacked->work() : work_of(launch_);
}

int GemmEncoding::lanes_of(int side) const {
  const int run = problem.operands[side].along_depth ? choice.depth
                  : side == 0                        ? choice.rows
                                                     : choice.columns;
  return std::min<int>(run, 16 / size_of(problem.dtype));
}

std::size_t GemmEncoding::held_bytes(const GemmLaunch& given) const {
  if (problem.has_groups) return group_table_bytes(given.m, row_tiles);
  return choice.engine == Engine::Wgmma ? padded_bytes(problem, 0) + padded_bytes(problem, 1) : 0;
}

Partition GemmEncoding::partition(const GemmLaunch& given) const {
  // Where some warps load, no epilogue reduces columns, so their number does not matter.
  const int warps = choice.engine == Engine::Wgmma ? shader::wgmma_helper_warps - 1
                                                   : shader::gemm_tile_threads / warp_threads;
  // A team has at most a warp, and every thread should have a chunk.
  const int lanes =
      std::clamp<int>(16 / size_of(handed_dtype()), choice.columns / warp_threads, choice.columns);
  const int most_lanes =
      std::min(choice.columns / 8, choice.rows * choice.columns / shader::gemm_tile_threads);
  return {{lanes, most_lanes}, {lanes_of(0), lanes_of(1)},        choice.splits,
          column_tiles,        problem.batch * row_tiles * warps, held_bytes(given)};
}

std::string GemmEncoding::source(int side) const {
  const GemmOperand& operand = problem.operands[side];
  const std::string type = kernel_type(problem.dtype);
  if (maps(side)) return "MappedSource{}";
  if (launch_.implicit != nullptr && launch_.implicit->side() == side)
    return launch_.implicit->source(operand, lanes_of(side));
  if (operand.source == Source::Program) return KernelPrograms::prologue_source(side);
  if (operand.source == Source::Quantized) {
    const QuantizedFormat format = launch_.stacked->shape.format;
    return fmt::format(
        "QuantizedSource<{}, {}, {}, {}, {}>{{{{b, scales, biases, launch.sizes.b_lead}}}}", type,
        format.has_biases(), format.bits, format.group_size, operand.alignment_bytes == 16);
  }
  const std::string plain =
      operand.source == Source::Ragged && choice.engine != Engine::Fma && is_half(problem.dtype)
          ? fmt::format("ShiftedSource<{}>", type)
          : fmt::format("PlainSource<{}, {}, {}>", type, lanes_of(side),
                        operand.source == Source::Whole);
  if (side == 0 && problem.has_groups)
    return fmt::format("GatheredSource<{}>{{{{a, launch.sizes.a_lead}}, tiles.rows_of_x()}}",
                       plain);
  return fmt::format("{0}{{{1}, launch.sizes.{1}_lead}}", plain, side == 0 ? 'a' : 'b');
}

std::string GemmEncoding::tiles() const {
  if (problem.mask_block != 0)
    return fmt::format("BlockTiles<{}, TileLaunch<1>>{{&launch, mask}}", problem.mask_block);
  if (problem.is_masked) {
    return fmt::format("SegmentTiles<{}, {}, TileLaunch<1>>{{&launch, mask}}", choice.rows,
                       choice.columns);
  }
  if (problem.has_groups)
    return fmt::format("GroupTiles<{}, TileLaunch<{}>>{{&launch, group_table}}", choice.columns,
                       axes_);
  return fmt::format("BatchTiles<{}, {}, {}, TileLaunch<{}>>{{&launch}}", choice.rows,
                     choice.columns, choice.cluster, axes_);
}

std::uint64_t GemmEncoding::key() const {
  const auto bits_of = [&](int side) {
    const GemmOperand& operand = problem.operands[side];
    return (maps(side) ? 0 : static_cast<int>(operand.source)) << 2 |
           int{operand.along_depth} << 1 |
           int{operand.source == Source::Quantized && operand.alignment_bytes == 16};
  };
  const QuantizedFormat format =
      launch_.is_quantized() ? launch_.stacked->shape.format : QuantizedFormat{};
  const ImplicitGemm* const implicit = launch_.implicit;
  const int patches = implicit != nullptr ? implicit->rank() << 1 | implicit->side() : 0;
  const auto log = [](unsigned size) { return std::bit_width(size); };
  return variant_key(static_cast<int>(choice.engine) << 4 | int{problem.has_groups} << 3 |
                         int{choice.rows % 3 == 0} << 2 | choice.cluster,
                     problem.dtype, log(choice.rows) << 4 | log(choice.columns),
                     log(choice.depth) << 4 | log(format.group_size), bits_of(0) << 4 | bits_of(1),
                     axes_ | patches << 5,
                     int{problem.is_masked} << 5 | int{problem.mask_block != 0} << 4 |
                         static_cast<int>(format.coding),
                     format.bits);
}

KernelDefinition GemmEncoding::define(std::string_view name) const {
  const std::string type = kernel_type(problem.dtype);
  KernelDefinition definition{
      .label = fmt::format("{}{}{}_{}x{}_{}",
                           problem.has_groups  ? "grouped_"
                           : problem.is_masked ? "masked_"
                                               : "",
                           launch_.is_quantized() ? "quantized_" : "", name, choice.rows,
                           choice.columns, name_of(problem.dtype)),
      .header = launch_.stacked != nullptr ? "quantized_gemm.h" : fmt::format("{}.h", name),
      .arguments = {{Arg::Kind::Read, type, "a"},
                    {Arg::Kind::Read, launch_.is_quantized() ? "uint32" : type, "b"}},
      .shared_type = "Gemm::Memory",
      .call = fmt::format("{}, {}, TileEpilogue<Epilogue>{{{}, {}}}, tiles", source(0), source(1),
                          KernelPrograms::epilogue_members,
                          problem.has_groups ? "tiles.rows_of_product()" : "nullptr"),
      .setup = "const auto tiles = " + tiles()};
  if (launch_.is_quantized()) {
    definition.arguments.push_back({Arg::Kind::Read, "uint8", "scales"});
    definition.arguments.push_back({Arg::Kind::Read, "uint8", "biases"});
  }
  if (problem.is_masked)
    definition.arguments.push_back(
        {Arg::Kind::Read, problem.mask_block != 0 ? "uint8" : "int64", "mask"});
  if (problem.has_groups)
    definition.arguments.push_back({Arg::Kind::Read, "uint32", "group_table"});
  if (launch_.implicit != nullptr) {
    definition.label.insert(0, "convolution_");
    definition.arguments.push_back({Arg::Kind::Inline, "Patches", "patches"});
  }
  definition.arguments.push_back(
      {Arg::Kind::Inline, fmt::format("TileLaunch<{}>", axes_), "launch"});
  return definition;
}

SmallVector<Arg, max_arguments> GemmEncoding::arguments() const {
  const auto read_if_there = [&](const Location& data) {
    return data.buffer != nullptr ? data.read() : unused_argument(programs.any_buffer());
  };
  SmallVector<Arg, max_arguments> args{read_if_there(launch_.a.data),
                                       read_if_there(launch_.b.data)};
  if (launch_.is_quantized()) {
    args.push_back(launch_.stacked->scales.read());
    args.push_back(read_if_there(launch_.stacked->biases));
  }
  if (problem.is_masked) args.push_back(launch_.masked->mask.read());
  if (problem.has_groups) args.push_back(programs.held().read());
  if (launch_.implicit != nullptr) args.push_back(launch_.implicit->parameters());
  args.push_back(parameters_.arg());
  return args;
}

}  // namespace ferrule::detail
