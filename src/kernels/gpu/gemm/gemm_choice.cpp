// Times are in cycles of a compute unit. The constants were fitted on an H100 and an H200. Other
// devices have only their published rates, and Metal not even those.
#include "kernels/gpu/gemm/gemm_choice.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <tuple>

#include "base/sizes.h"
#include "kernels/gpu/gemm/gemm_parameters.device.h"
#include "kernels/gpu/gemm/kernel_programs.h"
#include "kernels/gpu/mma_support.h"

namespace ferrule::detail {
namespace {

using Engine = GemmChoice::Engine;
using Source = GemmOperand::Source;

constexpr double launch_cycles = 3000;
/// From a load to its use.
constexpr double latency_cycles = 700;
constexpr double instructions_in_cycle = 128;
constexpr double cached_bytes_in_cycle = 38;
// Scratch space beyond these would crowd the memory limit.
constexpr double free_split_bytes = 4 * mebibyte;
constexpr double most_split_bytes = 16 * mebibyte;
constexpr std::size_t most_padded_bytes = 40 * mebibyte;

/// Multiply-adds of one compute unit in a cycle, and its share of the memory's bytes.
struct Rates {
  double floats;
  double doubles;
  double mma;      ///< 0 without `mma.sync`.
  double library;  ///< For 16 bits.
  double bytes;
};

Rates rates_of(const DeviceInfo& device, Dtype dtype = Dtype::Float32) {
  if (device.backend != Backend::Cuda) return {128, 0, 0, 128, 7};
  const int generation = device.generation.value_or(0);
  if (generation < 80) return {64, 2, has_mma(generation, dtype) ? 256.0 : 0, 512, 5};
  if (generation == 80) return {64, 32, 1024, 1024, 11};
  if (generation == 90) return {128, 64, 1300, 2048, 12.5};
  if (generation / 10 == 10) return {128, 64, 1300, 4096, 25};
  return {128, 2, 256, 256, 4.5};
}

struct Tile {
  int rows;
  int columns;
  double efficiency;  ///< The share of the peak rate that its main loop reaches.
};

constexpr Tile fma_tiles[] = {{128, 128, 0.76}, {128, 64, 0.64}, {64, 128, 0.64}, {64, 64, 0.48},
                              {128, 32, 0.48},  {32, 128, 0.48}, {256, 16, 0.48}, {16, 256, 0.48},
                              {32, 32, 0.48},   {64, 16, 0.48},  {16, 64, 0.48},  {16, 16, 0.48},
                              {256, 4, 0.48},   {4, 256, 0.48},  {64, 4, 0.48},   {4, 64, 0.48}};
constexpr Tile mma_tiles[] = {{128, 128, 0.5}, {128, 64, 0.55}, {64, 128, 0.6}, {64, 64, 0.6},
                              {256, 32, 0.6},  {32, 256, 0.6},  {256, 16, 0.5}, {16, 256, 0.5},
                              {32, 32, 0.6},   {64, 16, 0.5},   {16, 64, 0.5},  {16, 16, 0.3}};
constexpr Tile wgmma_tiles[] = {
    {128, 256, 0.9}, {256, 128, 0.86}, {128, 128, 0.8}, {256, 64, 0.62}, {128, 64, 0.55}};
constexpr Tile quantized_wgmma_tiles[] = {
    {256, 128, 0.9}, {192, 128, 0.9}, {128, 128, 0.9}, {64, 128, 0.9}};
constexpr Tile library_tiles[] = {
    {128, 256, 0.92}, {256, 128, 0.92}, {192, 192, 0.92}, {128, 192, 0.9}, {128, 128, 0.85},
    {96, 128, 0.75},  {64, 128, 0.62},  {128, 64, 0.62},  {64, 64, 0.45},  {80, 64, 0.52},
    {64, 96, 0.55},   {64, 16, 0.15},   {16, 64, 0.15}};

/// See Note [Six products]. The first needs all the registers of its compute unit, so nothing hides
/// its ends.
struct Bf16x6Form {
  int columns;
  int depth;
  int stages;
  std::int64_t most_depth;
  double step;  ///< For a block, but for loading it.
  double ends;  ///< For a tile, but for its epilogue.
};
constexpr Bf16x6Form bf16x6_forms[] = {{128, 64, 2, INT64_MAX, 4900, 6000},
                                       {128, 32, 1, 32, 3000, 2400},
                                       {64, 32, 1, INT64_MAX, 1850, 1300}};

int instructions_of(const Instruction& instruction) {
  if (instruction.opcode == Opcode::Scalar) return 0;
  if (is_reduction(instruction.opcode)) return instruction.opcode == Opcode::Reduce ? 5 : 14;
  if (instruction.opcode != Opcode::Map) return 1;
  const MapOp op = instruction.map_op;
  if (op == MapOp::RandomWord) return 80;
  const bool is_function =
      (op >= MapOp::Sqrt && op <= MapOp::Sigmoid) || (op >= MapOp::Divide && op <= MapOp::Arctan2);
  return is_function ? 16 : 1;
}

class Chooser {
 public:
  Chooser(const GemmProblem& problem, const DeviceInfo& device)
      : problem_(problem),
        rates_(rates_of(device, problem.dtype)),
        units_(device.compute_units),
        is_cuda_(device.backend == Backend::Cuda),
        generation_(is_cuda_ ? device.generation.value_or(0) : 0) {}

  GemmChoice choose() && {
    if (problem_.mask_block != 0) return block_choice();
    if (problem_.library_calls != 0)
      consider({.engine = Engine::Library, .cycles = library_cycles()});
    if (!is_half(problem_.dtype) || rates_.mma == 0) {
      for (const Tile& tile : fma_tiles) consider_fma(tile);
      if (problem_.dtype == Dtype::Float32 && generation_ == 90 && !problem_.has_groups &&
          problem_.operands[1].source != Source::Quantized) {
        for (const Bf16x6Form& form : bf16x6_forms) consider_bf16x6(form);
      }
      return best_;
    }
    for (const Tile& tile : mma_tiles) consider_mma(tile);
    if (generation_ != 90 || problem_.is_masked ||
        std::max({problem_.m, problem_.n, problem_.k}) > INT32_MAX / 2)
      return best_;
    if (const std::optional<double> padding = padding_cycles()) {
      if (problem_.operands[1].source == Source::Quantized) {
        for (const Tile& tile : quantized_wgmma_tiles) consider_quantized_wgmma(tile, *padding);
        return best_;
      }
      for (const Tile& tile : wgmma_tiles) {
        for (const int cluster : {1, 2}) consider_wgmma(tile, cluster, *padding);
      }
    }
    return best_;
  }

 private:
  [[nodiscard]] GemmChoice block_choice() const {
    const int side = problem_.mask_block;
    if (is_half(problem_.dtype) && rates_.mma != 0)
      return {Engine::Mma, side, side, side, side / 32, side / 32, 2};
    return {Engine::Fma, side, side, 16, 1, 1, 4096 / (side * side)};
  }

  [[nodiscard]] double elements() const {
    return static_cast<double>(problem_.batch * problem_.m * problem_.n);
  }
  [[nodiscard]] double tiles_of(int rows, int columns) const {
    return static_cast<double>(problem_.batch * ceil_div(problem_.m, rows) *
                               ceil_div(problem_.n, columns));
  }
  [[nodiscard]] double waves(double groups, int resident = 1) const {
    return std::ceil(groups / (units_ * resident));
  }

  [[nodiscard]] double memory_cycles() const {
    const auto& [a, b] = problem_.operands;
    const double bits = static_cast<double>(problem_.k) * (a.matrices * problem_.m * a.cost.bits +
                                                           b.matrices * problem_.n * b.cost.bits) +
                        elements() * problem_.epilogue.bits;
    return bits / 8 / (rates_.bytes * units_);
  }

  /// To bring a tile's operands from the cache, for each step of the depth.
  [[nodiscard]] double fetch_cycles(int rows, int columns, int cluster = 1) const {
    const auto& [a, b] = problem_.operands;
    const std::int64_t bits = std::min<std::int64_t>(rows, problem_.m) * a.cost.bits +
                              std::min<std::int64_t>(columns, problem_.n) * b.cost.bits / cluster;
    return static_cast<double>(bits) / 8 / cached_bytes_in_cycle;
  }

  /// cuBLASLt seldom splits the depth but for float64, and is slow on unaligned lines of 16-bit
  /// floats.
  [[nodiscard]] double library_cycles() const {
    const auto& [a, b] = problem_.operands;
    const auto calls = static_cast<double>(problem_.library_calls);
    const auto k = static_cast<double>(problem_.k);
    double rate = problem_.dtype == Dtype::Float64 ? 2 * rates_.doubles : rates_.floats;
    if (is_half(problem_.dtype)) {
      const int alignment =
          std::min({a.alignment_bytes, b.alignment_bytes,
                    1 << std::countr_zero(problem_.n * size_of(problem_.out_dtype) | 16)});
      rate = alignment == 16 || !is_cuda_
                 ? rates_.library
                 : std::min(rates_.library, rates_.mma + 256) * (alignment == 2 ? 0.18 : 0.45);
    }
    double least = 1e30;
    for (const auto& [rows, columns, efficiency] : library_tiles) {
      const double tiles = tiles_of(rows, columns) / calls;
      const double step = std::max(
          rows * columns /
              (rate * (is_half(problem_.dtype) ? efficiency : std::min(0.8, efficiency + 0.2))),
          fetch_cycles(rows, columns, 2));
      const double ends = problem_.dtype == Dtype::Float32 ? 400 + 0.4 * rows * columns : 400;
      least = std::min(least, waves(tiles) * (k * step + ends));
      if (problem_.dtype == Dtype::Float64)
        least = std::min(least, tiles / units_ * k * step + 2 * launch_cycles);
    }
    // It wins a close call, as it has more tiles than these, and needs no compiling.
    return std::max(0.9 * calls * least, memory_cycles()) + calls * 1.3 * launch_cycles;
  }

  /// The deepest blocks that have about that many elements, and are no deeper than is needed.
  [[nodiscard]] int depth_for(Tile tile, unsigned size, int least) const {
    const std::uint64_t most = std::bit_ceil<std::uint64_t>(problem_.k);
    return std::max<int>(
        least, std::min<std::uint64_t>(most, std::bit_floor(size / (tile.rows + tile.columns))));
  }

  void consider_fma(Tile tile) {
    const bool is_double = problem_.dtype == Dtype::Float64;
    const bool is_cramped = is_double || !is_cuda_;
    const int size = tile.rows * tile.columns;
    if (size > (is_cramped ? 4096 : generation_ < 80 ? 8192 : 16384)) return;
    GemmChoice choice{Engine::Fma, tile.rows, tile.columns};
    if (size > 4096)
      std::tie(choice.down, choice.across) = std::pair(tile.rows / 64, tile.columns / 64);
    choice.slices = std::max(4096 / size, 1);
    // The largest tile leaves few registers for the blocks that are on their way.
    choice.depth =
        depth_for(tile, is_cramped || size > 8192 ? 2048 : 4096, std::max(choice.slices, 4));
    if (problem_.operands[1].source == Source::Quantized) {
      // A line of a block must hold a unit of the weights.
      if (tile.columns < 32 || tile.rows + tile.columns > 192) return;
      choice.depth = std::max(choice.depth, 32);
    }
    consider_tiled(choice,
                   (is_double ? std::min(rates_.doubles, rates_.floats / 4) : rates_.floats) *
                       tile.efficiency);
  }

  void consider_mma(Tile tile) {
    GemmChoice choice{Engine::Mma, tile.rows, tile.columns};
    choice.down = tile.rows * tile.columns > 8192 ? 4 : std::min(tile.rows, 32) / 16;
    choice.across = std::min(tile.columns, 32) / 16;
    choice.slices = 8 * 256 * choice.down * choice.across / (tile.rows * tile.columns);
    choice.depth = depth_for(tile, 9216, 16 * choice.slices);
    if (problem_.operands[1].source == Source::Quantized) {
      // Each thread should have a unit of the weights.
      if (tile.columns < 32 || tile.rows > 128) return;
      const int most = std::bit_floor(20480U / (tile.rows + tile.columns));
      choice.depth = std::max(choice.depth, std::min(16384 / tile.columns, most));
    }
    consider_tiled(choice, rates_.mma * tile.efficiency);
  }

  void consider_tiled(const GemmChoice& tiled, double rate) {
    const auto& [a, b] = problem_.operands;
    const double size = tiled.rows * tiled.columns;
    const int resident = size > 4096 ? 2 : 3;
    const double loading =
        (tiled.rows * a.cost.instructions + tiled.columns * b.cost.instructions) /
        instructions_in_cycle;
    const double step =
        tiled.depth * std::max(size / rate + loading, fetch_cycles(tiled.rows, tiled.columns));
    consider_splits(tiled, resident, [&](const GemmChoice& choice, int instructions) {
      const double groups = tiles_of(choice.rows, choice.columns) * choice.splits;
      const auto steps = static_cast<double>(ceil_div(choice.span, choice.depth));
      const double work =
          steps * step + 200 +
          size * (1.4 * instructions + 3 * choice.slices + 6) / instructions_in_cycle;
      // An epilogue's loads are one chunk ahead.
      const bool loads = choice.splits == 1 &&
                         problem_.epilogue.bits > 8 * static_cast<int>(size_of(problem_.out_dtype));
      const double chunks =
          size * size_of(problem_.out_dtype) / (16 * int{shader::gemm_tile_threads});
      const double waiting = (steps + 2 + (loads ? chunks : 0)) * latency_cycles;
      return std::max(waves(groups) * work, waves(groups, resident) * (waiting + work / 2));
    });
  }

  void consider_bf16x6(const Bf16x6Form& form) {
    constexpr int rows = 2 * shader::wgmma_box;
    constexpr int most_held_bits = 64;
    const auto& [a, b] = problem_.operands;
    // Of segments, only the mean length is known.
    const std::int64_t longest = problem_.is_masked ? INT64_MAX : problem_.k;
    if (std::max(a.cost.bits, b.cost.bits) > most_held_bits || longest > form.most_depth) return;
    GemmChoice tiled{Engine::Bf16x6, rows, form.columns, form.depth};
    tiled.stages = form.stages;
    const int resident = form.stages == 1 ? 2 : 1;
    const double step =
        form.step + form.depth * (rows * a.cost.instructions + form.columns * b.cost.instructions) /
                        instructions_in_cycle;
    consider_splits(tiled, resident, [&](const GemmChoice& choice, int instructions) {
      const double groups = tiles_of(rows, choice.columns) * choice.splits;
      const double work = static_cast<double>(ceil_div(choice.span, choice.depth)) * step +
                          form.ends +
                          rows * choice.columns * instructions / (0.7 * instructions_in_cycle);
      return waves(groups) * work + (resident - 1) * (work / 4 + 2 * latency_cycles);
    });
  }

  /// To copy what TMA cannot read as it is, or none if that is not possible.
  [[nodiscard]] std::optional<double> padding_cycles() const {
    const auto& [a, b] = problem_.operands;
    if (a.source == Source::Program || b.source == Source::Program) return {};
    const std::size_t bytes = padded_bytes(problem_, 0) + padded_bytes(problem_, 1);
    if (problem_.has_groups)
      return a.source == Source::Whole && bytes == 0 ? std::optional(0.0) : std::nullopt;
    const bool has_room = has_room_for_padding(problem_);
    if (!has_room && band_size(problem_, 0) == 0 && band_size(problem_, 1) == 0) return {};
    return (has_room ? 2.2 : 4.0) * static_cast<double>(bytes) / (rates_.bytes * units_) +
           (bytes != 0 ? launch_cycles : 0);
  }

  void consider_wgmma(Tile tile, int cluster, double padding) {
    const double size = tile.rows * tile.columns;
    if (cluster > 1 && (problem_.has_groups || tile.columns < 128 || problem_.m <= tile.rows))
      return;
    GemmChoice wgmma{Engine::Wgmma, tile.rows, tile.columns, shader::wgmma_box};
    wgmma.cluster = cluster;

    const double step =
        wgmma.depth * std::max(size / (rates_.library * tile.efficiency) + (cluster == 1 ? 0.1 : 0),
                               fetch_cycles(tile.rows, tile.columns, cluster)) +
        (problem_.has_groups ? tile.rows : 0);
    consider_warpgroups(wgmma, step, padding);
  }

  void consider_quantized_wgmma(Tile tile, double padding) {
    const GemmOperand& b = problem_.operands[1];

    // Groups vary in size, so they do better with the tallest tile.
    if (problem_.has_groups && tile.rows == 192) return;
    // The instruction is only as wide as the rows that a tile has.
    const std::int64_t filled = ceil_div(problem_.m, ceil_div(problem_.m, tile.rows));
    const auto rows =
        static_cast<int>(problem_.has_groups || tile.rows == 64 ? round_up(filled, 32) : tile.rows);
    const double multiplying = rows * tile.columns / (rates_.library * tile.efficiency);
    // A warp's own decoding and multiplying follow one another.
    const double in_turn = multiplying / 2 + 2.7 * b.cost.instructions;
    const double step = std::max({multiplying, in_turn, fetch_cycles(rows, tile.columns)});
    // A split must start where a block of codes does.
    consider_warpgroups({Engine::Wgmma, tile.rows, tile.columns, 256}, 256 * step, padding);
  }

  /// `step` is the cycles for a block of the choice's depth.
  void consider_warpgroups(const GemmChoice& wgmma, double step, double padding) {
    const double size = wgmma.rows * wgmma.columns;
    // The share of the instructions that the epilogue's warps get.
    const double share = problem_.operands[1].source == Source::Quantized ? 0.11
                         : problem_.has_groups                            ? 0.35
                                                                          : 0.6;
    consider_splits(wgmma, 1, [&](const GemmChoice& choice, int instructions) {
      if (size > 16384 && !is_half(KernelPrograms::handed_dtype(problem_.out_dtype, choice.splits)))
        return 1e30;
      const double multiplying =
          static_cast<double>(ceil_div(choice.span, choice.depth)) * step + 450;
      const double finishing = size * (instructions + 4) / (share * instructions_in_cycle) + 600;
      const double each = std::max(multiplying, finishing) + 0.2 * std::min(multiplying, finishing);
      const double groups =
          tiles_of(choice.rows * choice.cluster, choice.columns) * choice.cluster * choice.splits;
      return (waves(groups) - 1) * each + multiplying + finishing + 2000 + padding;
    });
  }

  /// `cycles` is given a choice, and the instructions of the epilogue that its kernel runs.
  template <typename Cycles>
  void consider_splits(GemmChoice choice, int resident, const Cycles& cycles) {
    if (problem_.needs_whole_rows && problem_.n > choice.columns) return;
    const double filling =
        units_ * resident /
        (tiles_of(choice.rows * choice.cluster, choice.columns) * choice.cluster);
    const double split_bytes = elements() * std::max<std::size_t>(4, size_of(problem_.dtype));
    // As a library's workspace does, the partial sums stay small beside the operands.
    const auto operand_bytes = static_cast<double>(
        problem_.batch * problem_.k * (problem_.m + problem_.n) * size_of(problem_.dtype));
    const double room_bytes = std::clamp(operand_bytes / 2, free_split_bytes, most_split_bytes);
    for (const double wanted : {0.0, filling / 3, filling, 2 * filling}) {
      const auto most = static_cast<std::int64_t>(std::min(wanted, room_bytes / split_bytes));
      if (wanted != 0 && (most < 2 || problem_.reduced != Reduced::Nothing || problem_.has_groups ||
                          problem_.is_masked))
        continue;
      choice.span = round_up(ceil_div(problem_.k, std::max<std::int64_t>(most, 1)), choice.depth);
      choice.splits = ceil_div(problem_.k, choice.span);
      const bool is_split = choice.splits > 1;
      const double own = cycles(choice, is_split ? 2 : problem_.epilogue.instructions);
      const double memory = memory_cycles();
      choice.cycles = launch_cycles + std::max(own, memory) + 0.15 * std::min(own, memory);
      if (is_split || (problem_.reduced != Reduced::Nothing && problem_.n > choice.columns))
        choice.cycles += 1.3 * launch_cycles;
      if (is_split) choice.cycles += choice.splits * split_bytes / (rates_.bytes * units_);
      consider(choice);
    }
  }

  void consider(const GemmChoice& choice) {
    if (choice.cycles < best_.cycles) best_ = choice;
  }

  const GemmProblem& problem_;
  Rates rates_;
  int units_;
  bool is_cuda_;
  int generation_;
  GemmChoice best_;
};

}  // namespace

ProgramCost cost_of(const Program& program, int matrix_slot) {
  ProgramCost cost;
  for (const Instruction& instruction : program.code) {
    if (instruction.level == Level::Row && !is_reduction(instruction.opcode)) continue;
    cost.instructions += instructions_of(instruction);
    const auto bits = static_cast<int>(8 * size_of(instruction.dtype));
    if (instruction.opcode == Opcode::Load && instruction.slot != matrix_slot)
      cost.bits += bits * 3 / 4;
    if (instruction.opcode == Opcode::Store && instruction.slot != matrix_slot) cost.bits += bits;
  }
  return cost;
}

ProgramCost cost_in_tile(const Program& program, int matrix_slot) {
  ProgramCost cost = cost_of(program, matrix_slot);
  cost.instructions += 2 * std::max(program.operand_count - 3, 0);
  int passes = 1;
  const std::vector<int> depths = program.depths();
  for (std::size_t i = 0; i < depths.size(); ++i) {
    const Instruction& instruction = program.code[i];
    if (instruction.level == Level::Element) passes = std::max(passes, depths[i] + 1);
    if (instruction.level == Level::Row && !is_reduction(instruction.opcode))
      cost.instructions += instructions_of(instruction);
  }
  cost.instructions += cost.instructions * (passes - 1) / 4;
  return cost;
}

std::int64_t padded_length(std::int64_t length) { return round_up(length, length > 512 ? 64 : 8); }

std::size_t padded_bytes(const GemmProblem& problem, int side) {
  const GemmOperand& operand = problem.operands[side];
  if (operand.suits_tma || operand.source == Source::Quantized) return 0;
  const std::int64_t size = side == 0 ? problem.m : problem.n;
  const std::int64_t elements =
      operand.along_depth ? size * padded_length(problem.k) : problem.k * padded_length(size);
  return round_up(2 * operand.matrices * elements, 256);
}

bool has_room_for_padding(const GemmProblem& problem) {
  return padded_bytes(problem, 0) + padded_bytes(problem, 1) <=
         most_padded_bytes + problem.batch * problem.m * problem.n * size_of(problem.out_dtype);
}

std::int64_t band_size(const GemmProblem& problem, int side) {
  const std::size_t other = padded_bytes(problem, 1 - side);
  if (!problem.may_band || other > std::min(padded_bytes(problem, side), most_padded_bytes / 4))
    return 0;
  return round_down<std::int64_t>((most_padded_bytes - other) / (2 * padded_length(problem.k)),
                                  128);
}

GemmChoice choose_gemm(const GemmProblem& problem, const DeviceInfo& device) {
  return Chooser(problem, device).choose();
}

double cycles_apart(ProgramCost cost, int matrix_bits, double elements, const DeviceInfo& device) {
  return 1.3 * launch_cycles +
         elements / device.compute_units *
             std::max((cost.bits + matrix_bits) / 8.0 / rates_of(device).bytes,
                      (cost.instructions + 2) / instructions_in_cycle);
}

}  // namespace ferrule::detail
