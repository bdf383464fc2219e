// Choosing between GEMV and GEMM, and spreading a matmul over the pool.
#include "kernels/cpu/gemm/matmul.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "kernels/cpu/gemm/amx.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tuning.h"
#include "kernels/launches/matmul.h"

namespace ferrule::detail::cpu {
namespace {

// Measured on Zen 5.
/// The least that pays for handing a task to another thread: weights read, or multiply-adds.
constexpr std::int64_t task_weight_bytes = 64 * kibibyte;
constexpr std::int64_t task_multiplies = 256 * 1024;
/// The most that the partial sums of a matmul that is cut along k may take.
constexpr std::int64_t partial_sum_bytes = 2 * mebibyte;

enum class Method : std::uint8_t { Dots, Rows, Gemm, Accelerate };

struct Plan {
  Matmul matmul;
  Method method;
  std::int64_t batch_count;
  std::int64_t blocks_per_task;  ///< At the least.
  Domain<2> batch;

  [[nodiscard]] std::int64_t blocks_m() const { return ceil_div(matmul.m, matmul.block_m); }
  [[nodiscard]] std::int64_t blocks_n() const { return ceil_div(matmul.n, matmul.block_n); }
  [[nodiscard]] std::int64_t parts() const { return ceil_div(matmul.k, matmul.block_k); }
  [[nodiscard]] std::int64_t blocks() const { return batch_count * blocks_m() * blocks_n(); }
  [[nodiscard]] std::int64_t block_sum_bytes() const {
    return matmul.block_m * matmul.block_n * accumulator_bytes(matmul.dtype);
  }
  [[nodiscard]] std::int64_t scratch_bytes() const {
    if (parts() > 1) return blocks() * parts() * block_sum_bytes();
    const bool keeps_sums =
        method == Method::Gemm && is_half(matmul.dtype) && matmul.k > packed_depth;
    return keeps_sums ? pool_size() * block_sum_bytes() : 0;
  }
};

/// The same matmul as (b^T a^T)^T.
Matmul transposed(Matmul p) {
  std::swap(p.m, p.n);
  std::swap(p.block_m, p.block_n);
  std::swap(p.a, p.b);
  for (TileStrides* strides : {&p.a, &p.b, &p.out}) std::swap(strides->row, strides->column);
  return p;
}

Method method_for(const Matmul& p) {
  const bool along_k = p.a.column == 1 && p.b.row == 1;
  if (along_k && p.k >= 16 && p.m <= 2 * few_rows) return Method::Dots;
  if (p.b.column == 1 && p.m <= few_rows) return Method::Rows;
  return suits_accelerate(p) ? Method::Accelerate : Method::Gemm;
}

/// One block for each task, so that its runs of `b` are as long as they can be.
void cut_for_dots(Plan& plan) {
  Matmul& p = plan.matmul;
  const auto column_cost = static_cast<std::int64_t>(p.m * p.k * size_of(p.dtype));
  const double worth =
      static_cast<double>(plan.batch_count * p.n) * column_cost / task_weight_bytes;
  // With two tasks for each thread, a slow thread can be helped. That pays for half the size.
  const double wanted = std::clamp(2.0 * pool_size(), worth, 2 * worth);
  const std::int64_t cuts =
      ceil_div(pool_tasks(static_cast<std::int64_t>(wanted)), plan.batch_count);
  p.block_n = std::min(round_up(ceil_div(p.n, cuts), 4), p.n);
  plan.blocks_per_task = cuts > 1 ? 1 : task_weight_bytes / (p.n * column_cost);
}

/// Cuts along k too, so that each thread reads long runs of `b`. The cuts depend on sizes alone.
void cut_for_rows(Plan& plan) {
  Matmul& p = plan.matmul;
  const auto size = static_cast<std::int64_t>(size_of(p.dtype));
  p.block_n = equal_piece(
      p.n, 16 * static_cast<std::int64_t>(kibibyte) / (p.m * accumulator_bytes(p.dtype)), 16);
  const std::int64_t parts =
      std::min({32 / plan.blocks(), p.k / (64 * p.m), p.k * p.block_n * size / task_weight_bytes,
                partial_sum_bytes / (plan.blocks() * plan.block_sum_bytes())});
  p.block_k = parts > 1 ? round_up(ceil_div(p.k, parts), 8) : p.k;
  plan.blocks_per_task = task_weight_bytes / (p.block_n * p.k * size * p.m);
}

/// Each task packs its own block of `b`, so no thread waits for another. The cuts change no sum.
void cut_for_gemm(Plan& plan) {
  Matmul& p = plan.matmul;
  const BlockLimits limits{.most_rows = is_half(p.dtype) ? 528 : 1056,
                           .strip = suits_amx(p) ? Amx::side : 6,
                           .is_wide = has_wide_blocks(p)};
  const TileSize block = choose_gemm_block(p.dtype, plan.batch_count, {p.m, p.n}, p.k, limits);
  p.block_m = block.rows;
  p.block_n = block.columns;
  plan.blocks_per_task =
      task_multiplies / (p.block_m * std::min(p.block_n, round_up(p.n, 16)) * p.k);
}

/// The arguments are a, b, out, the scratch space if any, and the plan.
class Runner {
 public:
  explicit Runner(const Launch& launch)
      : launch_(launch),
        plan_(launch.value<Plan>(launch.args.size() - 1)),
        matmul_(plan_.matmul),
        scratch_(launch.args.size() > 4 ? launch.pointer<std::byte>(3) : nullptr) {}

  void run() const {
    const std::int64_t blocks = plan_.blocks();
    const std::int64_t parts = plan_.parts();
    const auto run_block = [&](std::int64_t index) { run_whole(block(index, 0)); };
    if (parts == 1 && plan_.blocks_per_task <= 1) return parallel_for(blocks, run_block);
    if (parts == 1) return parallel_items(blocks, plan_.blocks_per_task, run_block);
    const auto part_of = [&](std::int64_t index, std::int64_t part) {
      MatmulBlock piece = block(index, part);
      piece.sums = scratch_ + (index * parts + part) * plan_.block_sum_bytes();
      return piece;
    };
    parallel_for(blocks * parts, [&](std::int64_t task) {
      gemv_by_rows(matmul_, part_of(task % blocks, task / blocks));
    });
    parallel_for(blocks,
                 [&](std::int64_t index) { add_up_sums(matmul_, part_of(index, 0), parts); });
  }

 private:
  [[nodiscard]] MatmulBlock block(std::int64_t index, std::int64_t part) const {
    const Matmul& p = matmul_;
    const std::int64_t column = index % plan_.blocks_n() * p.block_n;
    index /= plan_.blocks_n();
    const std::int64_t row = index % plan_.blocks_m() * p.block_m;
    const std::int64_t item = index / plan_.blocks_m();
    const std::int64_t depth = part * p.block_k;
    const auto offsets = plan_.batch.offsets(item);
    const auto at = [&](std::size_t arg, std::int64_t offset) {
      const Dtype dtype = arg == 2 && p.keeps_float32 ? Dtype::Float32 : p.dtype;
      return launch_.pointer<std::byte>(arg) + offset * static_cast<std::int64_t>(size_of(dtype));
    };
    return {.a = at(0, offsets[0] + row * p.a.row + depth * p.a.column),
            .b = at(1, offsets[1] + depth * p.b.row + column * p.b.column),
            .out = at(2, item * p.m * p.n + row * p.out.row + column * p.out.column),
            .m = std::min(p.block_m, p.m - row),
            .n = std::min(p.block_n, p.n - column),
            .k = std::min(p.block_k, p.k - depth),
            .sums = nullptr};
  }

  void run_whole(MatmulBlock block) const {
    switch (plan_.method) {
      case Method::Dots: return gemv_by_dots(matmul_, block);
      case Method::Rows:
        block.sums = thread_workspace();
        gemv_by_rows(matmul_, block);
        return add_up_sums(matmul_, block, 1);
      case Method::Gemm:
        if (scratch_ != nullptr) block.sums = scratch_ + pool_slot() * plan_.block_sum_bytes();
        return gemm(matmul_, block);
      case Method::Accelerate: return accelerate_gemm(matmul_, block);
    }
  }

  const Launch& launch_;
  const Plan& plan_;
  const Matmul& matmul_;
  std::byte* scratch_;
};

Work work_of(const MatmulLaunch& launch) {
  const std::uint64_t results = product(element_count(launch.batch), launch.m, launch.n);
  const std::uint64_t inputs =
      product(distinct_elements(launch.batch, launch.a.batch_strides), launch.m, launch.k) +
      product(distinct_elements(launch.batch, launch.b.batch_strides), launch.k, launch.n);
  return {inputs * size_of(launch.dtype) + results * size_of(launch.out_dtype()),
          2 * results * launch.k};
}

}  // namespace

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

void CpuKernels::matmul(Encoder& encoder, const MatmulLaunch& launch) const {
  static const auto& pipelines =
      *new PipelinesByDtype("matmul", [](const Launch& bound) { Runner(bound).run(); });
  const auto strides = [](const MatrixOperand& x) {
    return TileStrides{x.row_stride, x.column_stride};
  };
  Plan plan;
  plan.matmul = {launch.dtype,      launch.m,          launch.n,     launch.k,
                 strides(launch.a), strides(launch.b), {launch.n, 1}};
  plan.matmul.keeps_float32 = launch.keeps_float32;
  plan.method = method_for(plan.matmul);
  const MatrixOperand* a = &launch.a;
  const MatrixOperand* b = &launch.b;
  if (const Matmul flipped = transposed(plan.matmul);
      launch.n < launch.m && method_for(flipped) < Method::Gemm) {
    plan.matmul = flipped;
    plan.method = method_for(flipped);
    std::swap(a, b);
  }
  plan.batch_count = element_count(launch.batch);
  for (std::size_t axis = 0; axis < launch.batch.size(); ++axis) {
    plan.batch.add_axis(launch.batch[axis], {a->batch_strides[axis], b->batch_strides[axis]});
  }
  switch (plan.method) {
    case Method::Dots: cut_for_dots(plan); break;
    case Method::Rows: cut_for_rows(plan); break;
    case Method::Gemm: cut_for_gemm(plan); break;
    case Method::Accelerate: plan.blocks_per_task = plan.batch_count;  // It has its own threads.
  }

  SmallVector<Arg, 5> args{a->data.read(), b->data.read(), launch.out.write()};
  if (const std::int64_t bytes = plan.scratch_bytes(); bytes > 0) {
    args.push_back(encoder.scratch(bytes).write());
  }
  args.push_back(plan.batch.trimmed(plan));
  encoder.commands().dispatch(pipelines[launch.dtype], {}, {}, {args.data(), args.size()},
                              work_of(launch));
}

}  // namespace ferrule::detail::cpu
