#include "kernels/cpu/gemm/matmul_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/cpu/elementwise/loops.h"
#include "kernels/cpu/gemm/amx.h"
#include "kernels/cpu/tuning.h"

namespace ferrule::detail::cpu {
namespace {

using enum MatmulMethod;

// Measured on Zen 5.
/// The least that pays for handing a task to another thread: weights read, or multiply-adds.
constexpr std::int64_t task_weight_bytes = 64 * kibibyte;
constexpr std::int64_t task_multiplies = 256 * 1024;
/// The same in cycles.
constexpr std::int64_t task_cycles = 16 * 1024;
/// The most that the partial sums of a matmul that is cut along k may take.
constexpr std::int64_t partial_sum_bytes = 2 * mebibyte;
/// The most tasks that such cuts make.
constexpr std::int64_t split_tasks = 32;
/// The largest tile that is still in the second cache for its epilogue, in elements.
constexpr std::int64_t most_in_tile = 128 * 1024;

/// The same matmul as (b^T a^T)^T.
Matmul transposed(Matmul p) {
  std::swap(p.m, p.n);
  std::swap(p.block_m, p.block_n);
  std::swap(p.a, p.b);
  std::swap(p.a_item_stride, p.b_item_stride);
  for (TileStrides* strides : {&p.a, &p.b, &p.out}) std::swap(strides->row, strides->column);
  return p;
}

std::int64_t lanes_of(const Matmul& p) { return vector_lanes() * 4 / accumulator_bytes(p.dtype); }

/// About how long one matrix of the batch takes, or a block of it. Measured on Zen 4.
double thin_cycles(const Matmul& p, TileSize size, std::int64_t k) {
  const std::int64_t lanes = lanes_of(p);
  const auto vectors = static_cast<double>(ceil_div(size.columns, lanes));
  const double transposing =
      p.b.column == 1 || p.n == 1
          ? 0
          : std::min(2.0 * size.columns * k, vectors * ceil_div(k, lanes) * 6 * lanes);
  return size.rows * vectors * (k + 2) + transposing + 20;
}
double dots_cycles(const Matmul& p) {
  return static_cast<double>(p.n) * (p.m * (ceil_div(p.k, lanes_of(p)) + 3) + 8) + 100;
}

/// The GEMV that suits `p`, which is `given` or its transpose.
std::optional<MatmulMethod> gemv_for(const Matmul& p, const Matmul& given, bool is_flipped) {
  if (p.a.column == 1 && p.b.row == 1 && p.m <= 2 * few_rows &&
      dots_cycles(p) < thin_cycles(given, {given.m, given.n}, given.k))
    return Dots;
  // A thin GEMM would leave most of its lanes empty, or else read `b` in short runs.
  const bool is_wide = is_flipped ? p.m <= 2 * few_rows && p.n >= 16 : p.m <= few_rows && p.n > 64;
  if (p.b.column == 1 && p.k > 16 && is_wide) return Rows;
  return std::nullopt;
}

bool is_thin(const Matmul& p) {
  const std::int64_t lanes = lanes_of(p);
  if (p.m <= 2 * few_rows && p.n <= 64) return true;
  // GEMM has instructions for them, which are twice as fast or more.
  if (is_half(p.dtype)) return p.n <= 16 || p.k <= 8 || (p.m <= 32 && p.n <= 32 && p.k <= 32);
  return p.n <= 3 * lanes || p.k <= 32;
}

/// Whether the transpose is a thin GEMM that fills more lanes or transposes less, by more than it
/// takes to transpose its result. A few rows times a linear layer's weights are such.
bool is_thinner_flipped(const Matmul& p) {
  const Matmul flipped = transposed(p);
  if (is_half(p.dtype) || flipped.n > 3 * lanes_of(p)) return false;
  const double storing = (std::min(p.m, p.n) < lanes_of(p) ? 1.5 : 0.5) * p.m * p.n + 50;
  return 1.1 * (thin_cycles(flipped, {p.n, p.m}, p.k) + storing) < thin_cycles(p, {p.m, p.n}, p.k);
}

/// One block for each task, so that its runs of `b` are as long as they can be.
void cut_for_dots(MatmulPlan& plan) {
  Matmul& p = plan.matmul;
  const auto column_cost = static_cast<std::int64_t>(p.m * (p.block_k * size_of(p.dtype) + 64));
  const std::int64_t matmuls = plan.batch_count * plan.parts();
  const double worth = static_cast<double>(matmuls * p.n) * column_cost / task_weight_bytes;
  // With two tasks for each thread, a slow thread can be helped. That pays for half the size.
  const double wanted = std::clamp(2.0 * pool_size(), worth, 2 * worth);
  const std::int64_t cuts = ceil_div(pool_tasks(static_cast<std::int64_t>(wanted)), matmuls);
  p.block_n = std::min(round_up(ceil_div(p.n, cuts), 4), p.n);
  plan.tiles_per_task = cuts > 1 ? 1 : task_weight_bytes / (p.n * column_cost);
}

/// Cuts along k too, so that each thread reads long runs of `b`. The cuts depend on sizes alone.
void cut_for_rows(MatmulPlan& plan) {
  Matmul& p = plan.matmul;
  const auto size = static_cast<std::int64_t>(size_of(p.dtype));
  plan.tile_n = p.block_n = equal_piece(
      p.n, 16 * static_cast<std::int64_t>(kibibyte) / (p.m * accumulator_bytes(p.dtype)), 16);
  const std::int64_t parts = std::min(
      {split_tasks / plan.tiles(), p.k / (64 * p.m), p.k * p.block_n * size / task_weight_bytes,
       partial_sum_bytes / (plan.tiles() * plan.block_sum_bytes())});
  p.block_k = parts > 1 ? round_up(ceil_div(p.k, parts), 8) : p.k;
  plan.tiles_per_task = task_weight_bytes / (p.block_n * p.k * size * p.m);
}

/// A small result has too few blocks, or blocks so small that each would read most of the operands.
/// These cuts change the sums, so they depend on sizes alone.
void cut_depth(MatmulPlan& plan) {
  Matmul& p = plan.matmul;
  const std::int64_t results = plan.batch_count * p.m * p.n;
  if (results > (plan.method == Dots ? 64 : 32 * 1024) || p.k < 4 * std::max(p.m, p.n)) return;
  const double cycles = plan.method == Dots ? dots_cycles(p) * 4 : thin_cycles(p, {p.m, p.n}, p.k);
  const std::int64_t parts =
      std::min({split_tasks / plan.batch_count, p.k / 256, partial_sum_bytes / (results * 8),
                static_cast<std::int64_t>(cycles / task_cycles)});
  if (parts > 1) p.block_k = round_up(ceil_div(p.k, std::int64_t{1} << std::ilogb(parts)), 32);
}

/// `is_whole` if a tile has whole rows.
void cut_for_thin(MatmulPlan& plan, bool is_whole) {
  Matmul& p = plan.matmul;
  const std::int64_t word = accumulator_bytes(p.dtype);
  const double matrix = thin_cycles(p, {p.m, p.n}, p.block_k);
  const double all = matrix * static_cast<double>(plan.batch_count * plan.parts());
  const double each =
      all / static_cast<double>(pool_tasks(static_cast<std::int64_t>(all / task_cycles)));
  const auto cuts = static_cast<std::int64_t>(std::ceil(0.99 * matrix / each));
  const std::int64_t row_cuts =
      std::clamp<std::int64_t>(p.m / (is_whole ? thin_strip_rows : 96), 1, cuts);
  const std::int64_t widest =
      std::min(thin_row_bytes / word, ceil_div(p.n, is_whole ? 1 : ceil_div(cuts, row_cuts)));
  p.block_n = std::min(p.n, equal_piece(p.n, std::max<std::int64_t>(widest, 64), 64));
  // Not all blocks need room, but an epilogue finds a small one in the cache.
  const std::int64_t room = thin_block_bytes / (word * round_up(p.block_n, 16));
  // Each block transposes its columns of `b` again.
  const bool transposes = p.b.column != 1 && p.out.column == 1 && !plan.is_flipped;
  const std::int64_t tallest = is_half(p.dtype) ? std::min<std::int64_t>(room, 192)
                               : transposes     ? std::max(room, 5 * thin_strip_rows)
                                                : room;
  p.block_m = std::min({p.m, round_down(tallest, thin_strip_rows),
                        round_up(ceil_div(p.m, row_cuts), thin_strip_rows)});
  if (p.block_m == p.m && p.block_n == p.n && plan.parts() == 1) {
    plan.tile_items =
        std::clamp<std::int64_t>(std::min(static_cast<std::int64_t>(std::ceil(each / matrix)),
                                          thin_block_bytes / (word * p.m * p.n)),
                                 1, plan.last_batch_size);
  }
  const double tile =
      thin_cycles(p, {p.block_m, p.block_n}, p.k) * static_cast<double>(plan.tile_items);
  plan.tiles_per_task = static_cast<std::int64_t>(task_cycles / tile);
}

/// Each task packs its own block of `b`, so no thread waits for another. The cuts change no sum.
void cut_for_gemm(MatmulPlan& plan, std::int64_t most_rows) {
  Matmul& p = plan.matmul;
  const BlockLimits limits{
      .most_rows = most_rows, .strip = suits_amx(p) ? Amx::side : 6, .is_wide = has_wide_blocks(p)};
  const TileSize block =
      choose_gemm_block(p.dtype, plan.batch_count * plan.parts(), {p.m, p.n}, p.block_k, limits);
  p.block_m = block.rows;
  p.block_n = block.columns;
  plan.tiles_per_task =
      task_multiplies / (p.block_m * std::min(p.block_n, round_up(p.n, 16)) * p.k);
}

/// With its method, and uncut.
MatmulPlan choose_method(const MatmulLaunch& launch) {
  const auto strides = [](const MatrixOperand& x) {
    return TileStrides{x.row_stride, x.column_stride};
  };
  Matmul given{launch.dtype,      launch.m,          launch.n,     launch.k,
               strides(launch.a), strides(launch.b), {launch.n, 1}};
  given.keeps_float32 = launch.keeps_float32;
  MatmulPlan plan;
  plan.batch_count = element_count(launch.batch);
  if (!launch.batch.empty()) {
    plan.last_batch_size = launch.batch.back();
    given.a_item_stride = launch.a.batch_strides.back();
    given.b_item_stride = launch.b.batch_strides.back();
  }
  std::optional<MatmulMethod> method;
  if (launch.n < launch.m) method = gemv_for(transposed(given), given, true);
  plan.is_flipped = method.has_value();
  if (!method) method = gemv_for(given, given, false);
  if (!method && suits_accelerate(given)) method = Accelerate;
  if (!method && is_thinner_flipped(given)) method = Thin, plan.is_flipped = true;
  plan.method = method.value_or(is_thin(given) ? Thin : Gemm);
  plan.matmul = plan.is_flipped ? transposed(given) : given;
  const Strides& left = (plan.is_flipped ? launch.b : launch.a).batch_strides;
  const Strides& right = (plan.is_flipped ? launch.a : launch.b).batch_strides;
  for (std::size_t axis = 0; axis < launch.batch.size(); ++axis)
    plan.batch.add_axis(launch.batch[axis], {left[axis], right[axis]});
  if (plan.method != Rows && plan.method != Accelerate) cut_depth(plan);
  return plan;
}

void cut(MatmulPlan& plan, bool has_epilogue) {
  switch (plan.method) {
    case Dots: cut_for_dots(plan); break;
    case Rows: cut_for_rows(plan); break;
    case Thin: cut_for_thin(plan, false); break;
    case Gemm: cut_for_gemm(plan, has_epilogue || is_half(plan.matmul.dtype) ? 528 : 1056); break;
    case Accelerate: plan.tiles_per_task = plan.batch_count;  // It has its own threads.
  }
  plan.tile_n = plan.matmul.block_n;
}

/// For an epilogue that reduces rows: a tile has whole ones, or else a fixed number of columns,
/// whose results are combined afterwards. False if neither is worth it.
bool cut_for_reduced_rows(MatmulPlan& plan, int passes) {
  Matmul& p = plan.matmul;
  if (plan.is_flipped || plan.method < Thin || plan.parts() > 1) return false;
  // With fewer rows, a tile takes long to pack `b` beside multiplying by it.
  const std::int64_t enough_rows =
      std::min(p.m, std::clamp<std::int64_t>(4 * p.k, thin_strip_rows, 264));
  const std::int64_t all_rows = plan.batch_count * p.m;
  const bool is_whole = enough_rows * p.n <= 2 * most_in_tile;
  if (!is_whole && (passes > 1 || all_rows * p.n < 8 * most_in_tile)) return false;
  plan.tile_n = is_whole ? p.n : p.k <= 64 ? 2048 : 512;
  if (plan.method == Thin) {
    cut_for_thin(plan, is_whole);
  } else {
    p.block_n = packed_row_bytes / accumulator_bytes(p.dtype);
    const std::int64_t most_rows =
        std::clamp(most_in_tile / plan.tile_n, enough_rows, std::int64_t{528});
    const std::int64_t others = plan.batch_count * plan.tiles_n();
    const std::int64_t cuts =
        ceil_div(round_up(others * ceil_div(p.m, most_rows), pool_size()), others);
    p.block_m = round_up(ceil_div(p.m, cuts), suits_amx(p) ? Amx::side : 6);
    plan.tiles_per_task = task_multiplies / (p.block_m * plan.tile_n * p.k);
  }
  return p.n <= p.block_n || !is_whole ||
         all_rows >= std::min<std::int64_t>(4 * p.k, 264) * pool_size();
}

}  // namespace

std::int64_t MatmulPlan::sum_bytes() const {
  // Sums are read as whole vectors.
  if (parts() > 1) return round_up(tiles() * parts() * block_sum_bytes(), line_bytes) + line_bytes;
  const bool keeps_sums = method == Gemm && is_half(matmul.dtype) && matmul.k > packed_depth;
  return keeps_sums ? pool_size() * block_sum_bytes() : 0;
}

TileSize MatmulPlan::tile() const {
  TileSize own{std::min(matmul.block_m, matmul.m), std::min(tile_n, matmul.n)};
  if (is_flipped) std::swap(own.rows, own.columns);
  return {tile_items * own.rows, own.columns};
}

MatmulPlan plan_matmul(const MatmulLaunch& launch) {
  MatmulPlan plan = choose_method(launch);
  cut(plan, false);
  return plan;
}

std::optional<MatmulPlan> plan_fused_matmul(const MatmulLaunch& launch, const MatmulFusion& fusion,
                                            int passes) {
  MatmulPlan plan = choose_method(launch);
  if (plan.method == Accelerate || fusion.reduced > Reduced::EachRow) return std::nullopt;
  if (fusion.reduced == Reduced::Nothing || (plan.is_flipped && plan.method != Thin)) {
    cut(plan, true);
  } else if (!cut_for_reduced_rows(plan, passes)) {
    return std::nullopt;
  }
  if (fusion.stores_product) return plan;
  const TileSize tile = plan.tile();
  plan.tile_bytes = round_up<std::int64_t>(tile.count() * size_of(launch.out_dtype()), line_bytes);
  plan.matmul.out = plan.is_flipped ? TileStrides{1, tile.columns} : tile.dense();
  return plan;
}

bool suits_amx(const Matmul& matmul) {
  return matmul.dtype == Dtype::BFloat16 && matmul.k >= Amx::tile && has_amx();
}

TileSize choose_gemm_block(Dtype dtype, std::int64_t matmuls, TileSize size, std::int64_t depth,
                           BlockLimits limits) {
  const auto [most_rows, strip, is_wide] = limits;
  const double packing_cost = tuning().packing_cost;
  const double reading_cost = is_wide ? packing_cost : packing_cost / 3;  // Of an element of `a`.
  const std::int64_t word = accumulator_bytes(dtype);
  TileSize best{equal_piece(size.rows, most_rows, strip), packed_row_bytes / word};
  if (static_cast<double>(matmuls * size.count()) * depth < 2 * task_multiplies) return best;
  double least = std::numeric_limits<double>::infinity();
  for (std::int64_t columns = (is_wide ? wide_row_bytes : packed_row_bytes) / word;
       columns >= panel_bytes / word; columns /= 2) {
    const std::int64_t across = matmuls * ceil_div(size.columns, columns);
    const std::int64_t width = std::min(columns, size.columns);
    const std::int64_t fewest = ceil_div(size.rows, most_rows);
    for (std::int64_t cuts = fewest; (cuts - fewest) * across <= 8 * pool_size(); ++cuts) {
      const std::int64_t rows = round_up(ceil_div(size.rows, cuts), strip);
      const double time = pool_turns(across * ceil_div(size.rows, rows)) *
                          (rows * width + packing_cost * width + reading_cost * rows);
      if (time < least) least = time, best = {rows, columns};
      if (rows <= 2 * strip) break;
    }
  }
  return best;
}

}  // namespace ferrule::detail::cpu
