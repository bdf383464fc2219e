#include "kernels/gpu/gemm/tiled_gemm.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/gpu/gemm/backend.h"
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
  if (matrix.data.buffer != nullptr) alignment.include(matrix.data);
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
  operand.cost = {element_bytes * (is_whole ? 1 : 3), 8 * element_bytes};
  if (prologue) {
    const ProgramCost cost = cost_of(program_of(prologue), prologue.slot);
    operand.cost = {operand.cost.instructions + cost.instructions + 2,
                    std::max(cost.bits, 8 * element_bytes)};
  }
  return operand;
}

/// As `TiledGemm::Memory`, or a little more.
std::uint32_t shared_bytes(const GemmEncoding& gemm) {
  const GemmChoice& choice = gemm.choice;
  const bool is_mma = choice.engine == Engine::Mma;
  const std::size_t sum_bytes = std::max<std::size_t>(4, size_of(gemm.launch.dtype));
  std::size_t blocks = 0;
  for (const int side : {0, 1}) {
    const int size = side == 0 ? choice.rows : choice.columns;
    blocks += !is_mma                                   ? choice.depth * (size + 4) * sum_bytes
              : gemm.problem.operands[side].along_depth ? size * (choice.depth + 8) * 2
                                                        : choice.depth * (size + 8) * 2;
  }
  const std::size_t staged_bytes =
      is_mma && choice.slices == 1 ? size_of(gemm.handed_dtype()) : sum_bytes;
  return std::max(2 * blocks, staged_bytes * choice.slices * choice.rows *
                                  (choice.columns + (choice.columns < 32 ? 0 : 8)));
}

KernelDefinition define_tiled_gemm(const GemmEncoding& gemm) {
  const GemmChoice& choice = gemm.choice;
  const bool is_mma = choice.engine == Engine::Mma;
  const std::string type = kernel_type(gemm.launch.dtype);
  const std::string core =
      is_mma ? fmt::format("MmaCore<{}, {}", type, kernel_type(gemm.handed_dtype()))
             : fmt::format("FmaCore<Wide<{}>", type);
  KernelDefinition definition = gemm.define(is_mma ? "mma_gemm" : "tiled_gemm");
  definition.declarations =
      fmt::format("using Gemm = TiledGemm<{}, {}, {}, {}, {}, {}>, {}, {}>;\n", core, choice.rows,
                  choice.columns, choice.depth, choice.down, choice.across,
                  gemm.problem.operands[0].along_depth, gemm.problem.operands[1].along_depth);
  definition.max_threads = shader::gemm_tile_threads;
  definition.resident_groups = 2;
  if (shared_bytes(gemm) > 48 * kibibyte) definition.dynamic_shared_bytes = shared_bytes(gemm);
  definition.call = fmt::format(
      "Gemm::run(context, memory, {}, {}.place(context.group_index().x, 0), launch.sizes)",
      definition.call, gemm.tiles());
  return definition;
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

GemmProblem describe_gemm(const MatmulLaunch& launch, const MatmulFusion& fusion) {
  GemmProblem problem{launch.dtype, launch.out_dtype(), element_count(launch.batch),
                      launch.m,     launch.n,           launch.k};
  for (const int side : {0, 1})
    problem.operands[side] = describe_operand(launch, side, fusion.prologues[side]);
  if (fusion.epilogue) {
    const Program& program = program_of(fusion.epilogue);
    problem.epilogue = cost_of(program, fusion.epilogue.slot);
    problem.reduced = fusion.reduced;
    problem.needs_whole_rows =
        fusion.reduced != Reduced::Nothing && !has_partial_form(program, fusion.reduced);
  }
  if (fusion.stores_product)
    problem.epilogue.bits += static_cast<int>(8 * size_of(problem.out_dtype));
  return problem;
}

GemmEncoding::GemmEncoding(Encoder& encoder, const ProgramCache& cache,
                           const MatmulLaunch& its_launch, const MatmulFusion& fusion,
                           const GemmProblem& its_problem, const GemmChoice& its_choice,
                           const QuantizedMatmulLaunch* quantized)
    : launch(its_launch),
      problem(its_problem),
      choice(its_choice),
      row_tiles(round_up(ceil_div(launch.m, choice.rows), choice.cluster)),
      column_tiles(ceil_div(launch.n, choice.columns)),
      tile_count(make_size(row_tiles * column_tiles * problem.batch * choice.splits).x),
      programs(encoder, cache, {problem.out_dtype, problem.batch * launch.m, launch.n, launch.out},
               fusion, partition()),
      quantized_(quantized) {
  parameters_.append(shader::TileParameters{
      launch.m, launch.n, launch.k, choice.span, OperandLines(launch, 0).lead,
      OperandLines(launch, 1).lead, static_cast<int>(row_tiles), static_cast<int>(column_tiles)});
  // The origin of a prologue counts lines.
  const auto step = [&](int side, std::size_t axis) {
    return matrix_of(launch, side).batch_strides[axis] /
           (fusion.prologues[side] ? OperandLines(launch, side).lead : 1);
  };
  SmallVector<WalkAxis<3>, 8> axes;
  for (std::size_t axis = launch.batch.size(); axis-- > 0;)
    axes.push_back({launch.batch[axis], {step(0, axis), step(1, axis), 0}});
  if (choice.splits > 1 || axes.empty()) axes.push_back({choice.splits, {0, 0, choice.span}});
  axes_ = axes.size() == 1 ? 1 : walk_capacity(axes.size());
  parameters_.append_walk(axes, axes_);
}

Dtype GemmEncoding::handed_dtype() const {
  return KernelPrograms::handed_dtype(problem.out_dtype, choice.splits);
}

Work GemmEncoding::work() const {
  return quantized_ != nullptr ? quantized_->work() : work_of(launch);
}

int GemmEncoding::lanes_of(int side) const {
  const int run = problem.operands[side].along_depth ? choice.depth
                  : side == 0                        ? choice.rows
                                                     : choice.columns;
  return std::min<int>(run, 16 / size_of(launch.dtype));
}

Partition GemmEncoding::partition() const {
  // A team has at most a warp. Fewer members make fewer exchanges when they reduce a row.
  const int vector = problem.reduced == Reduced::EachRow ? 8 : 16 / size_of(handed_dtype());
  const int lanes = std::clamp<int>(vector, choice.columns / warp_threads, choice.columns);
  const bool has_loaders = !problem.operands[0].suits_tma || !problem.operands[1].suits_tma;
  const int warps =
      choice.engine != Engine::Wgmma
          ? shader::gemm_tile_threads / warp_threads
          : shader::wgmma_helper_warps - (has_loaders ? shader::wgmma_loading_warps : 1);
  return {lanes,
          {lanes_of(0), lanes_of(1)},
          choice.splits,
          column_tiles,
          problem.batch * row_tiles * warps};
}

std::string GemmEncoding::source(int side) const {
  const GemmOperand& operand = problem.operands[side];
  const std::string type = kernel_type(launch.dtype);
  const char name = side == 0 ? 'a' : 'b';
  if (choice.engine == Engine::Wgmma && operand.suits_tma) return "MappedSource{}";
  if (operand.source == Source::Program) return KernelPrograms::prologue_source(side);
  if (operand.source == Source::Quantized) {
    const QuantizedFormat format = quantized_->shape.format;
    return fmt::format(
        "QuantizedSource<{}, {}, {}, {}, {}>{{b, scales, biases, launch.sizes.b_lead}}", type,
        format.has_biases(), format.bits, format.group_size, operand.alignment_bytes == 16);
  }
  if (operand.source == Source::Ragged && choice.engine != Engine::Fma)
    return fmt::format("ShiftedSource<{0}>{{{1}, launch.sizes.{1}_lead}}", type, name);
  return fmt::format("PlainSource<{0}, {1}, {2}>{{{3}, launch.sizes.{3}_lead}}", type,
                     lanes_of(side), operand.source == Source::Whole, name);
}

std::string GemmEncoding::tiles() const {
  return fmt::format("BatchTiles<{}, {}, {}, TileLaunch<{}>>{{&launch}}", choice.rows,
                     choice.columns, choice.cluster, axes_);
}

std::uint64_t GemmEncoding::key() const {
  const auto bits_of = [&](const GemmOperand& operand) {
    return static_cast<int>(operand.source) << 2 | int{operand.along_depth} << 1 |
           int{operand.source == Source::Quantized
                   ? operand.alignment_bytes == 16
                   : operand.suits_tma && choice.engine == Engine::Wgmma};
  };
  const QuantizedFormat format =
      quantized_ != nullptr ? quantized_->shape.format : QuantizedFormat{};
  const auto log = [](unsigned size) { return std::bit_width(size); };
  return variant_key(static_cast<int>(choice.engine) << 4 | choice.cluster, launch.dtype,
                     log(choice.rows) << 4 | log(choice.columns),
                     log(choice.depth) << 4 | log(format.group_size),
                     bits_of(problem.operands[0]) << 4 | bits_of(problem.operands[1]), axes_,
                     format.coding, format.bits);
}

KernelDefinition GemmEncoding::define(std::string_view name) const {
  const std::string type = kernel_type(launch.dtype);
  KernelDefinition definition{
      .label = fmt::format("{}{}_{}x{}_{}", quantized_ != nullptr ? "quantized_" : "", name,
                           choice.rows, choice.columns, name_of(launch.dtype)),
      .header = quantized_ != nullptr ? "quantized_gemm.h" : fmt::format("{}.h", name),
      .arguments = {{Arg::Kind::Read, type, "a"},
                    {Arg::Kind::Read, quantized_ != nullptr ? "uint32" : type, "b"}},
      .shared_type = "Gemm::Memory",
      .call = fmt::format("{}, {}, TileEpilogue<Epilogue>{}", source(0), source(1),
                          KernelPrograms::epilogue_members)};
  if (quantized_ != nullptr) {
    definition.arguments.push_back({Arg::Kind::Read, "uint8", "scales"});
    definition.arguments.push_back({Arg::Kind::Read, "uint8", "biases"});
  }
  definition.arguments.push_back(
      {Arg::Kind::Inline, fmt::format("TileLaunch<{}>", axes_), "launch"});
  return definition;
}

SmallVector<Arg, max_arguments> GemmEncoding::arguments() const {
  const auto read_if_there = [&](const Location& data) {
    return data.buffer != nullptr ? data.read() : unused_argument(programs.any_buffer());
  };
  SmallVector<Arg, max_arguments> args{read_if_there(launch.a.data), read_if_there(launch.b.data)};
  if (quantized_ != nullptr) {
    args.push_back(quantized_->scales.read());
    args.push_back(read_if_there(quantized_->biases));
  }
  args.push_back(parameters_.arg());
  return args;
}

void encode_tiled_gemm(const GemmEncoding& gemm) {
  gemm.programs.dispatch(
      gemm.key(), [&] { return define_tiled_gemm(gemm); }, make_size(gemm.tile_count),
      make_size(shader::gemm_tile_threads), gemm.arguments(), gemm.work());
}

}  // namespace ferrule::detail
