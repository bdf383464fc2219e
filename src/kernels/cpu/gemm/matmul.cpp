// Running a matmul's tiles on the pool, each with its epilogue.
#include "kernels/cpu/gemm/matmul.h"

#include <algorithm>

#include "kernels/cpu/elementwise/epilogue.h"
#include "kernels/cpu/gemm/matmul_plan.h"
#include "kernels/cpu/kernels.h"

namespace ferrule::detail::cpu {
namespace {

/// The arguments are a, b, out if the product is stored, the scratch space if any, and the plan.
class Runner {
 public:
  Runner(const Launch& launch, const FusedJob* epilogue)
      : launch_(launch),
        plan_(launch.value<MatmulPlan>(launch.args.size() - 1)),
        matmul_(plan_.matmul),
        epilogue_(epilogue),
        scratch_(launch.pointer<std::byte>(launch.args.size() - 2)),
        size_(static_cast<std::int64_t>(size_of(matmul_.dtype))),
        out_size_(matmul_.keeps_float32 ? 4 : size_),
        sum_bytes_(plan_.sum_bytes()) {}

  void run() const {
    const std::int64_t tiles = plan_.tiles();
    const std::int64_t parts = plan_.parts();
    const auto run_tile = [&](std::int64_t index) { run_whole(tile_at(index)); };
    if (parts > 1) {
      parallel_for(tiles * parts, [&](std::int64_t task) { run_part(task % tiles, task / tiles); });
      parallel_items(tiles, 16 * kibibyte / (parts * plan_.block_sum_bytes()),
                     [&](std::int64_t index) { add_up(index); });
    } else if (plan_.tiles_per_task <= 1) {
      parallel_for(tiles, run_tile);
    } else {
      parallel_items(tiles, plan_.tiles_per_task, run_tile);
    }
    if (epilogue_ != nullptr) finish_epilogue(*epilogue_);
  }

 private:
  struct Tile {
    std::int64_t item;
    std::int64_t row;
    std::int64_t column;
    MatmulBlock whole;
  };

  /// Gives the remainder, and leaves the quotient. Tiny matmuls would wait for the divisions.
  static std::int64_t take_digit(std::int64_t& index, std::int64_t length, std::int64_t step) {
    if (step >= length) return 0;
    const std::int64_t count = ceil_div(length, step);
    return std::exchange(index, index / count) % count * step;
  }

  [[nodiscard]] Tile tile_at(std::int64_t index) const {
    const Matmul& p = matmul_;
    const std::int64_t column = take_digit(index, p.n, plan_.tile_n);
    const std::int64_t row = take_digit(index, p.m, p.block_m);
    std::int64_t items = 1;
    if (plan_.tile_items > 1) {
      const std::int64_t first = take_digit(index, plan_.last_batch_size, plan_.tile_items);
      items = std::min(plan_.tile_items, plan_.last_batch_size - first);
      index = index * plan_.last_batch_size + first;
    }
    const auto offsets = plan_.batch.offsets(index);
    const std::int64_t at = index * p.m * p.n + row * p.out.row + column * p.out.column;
    return {index,
            row,
            column,
            {.a = launch_.pointer<std::byte>(0) + (offsets[0] + row * p.a.row) * size_,
             .b = launch_.pointer<std::byte>(1) + (offsets[1] + column * p.b.column) * size_,
             .out = plan_.tile_bytes > 0 ? scratch_ + sum_bytes_ + pool_slot() * plan_.tile_bytes
                                         : launch_.pointer<std::byte>(2) + at * out_size_,
             .m = std::min(p.block_m, p.m - row),
             .n = std::min(plan_.tile_n, p.n - column),
             .k = p.k,
             .sums = nullptr,
             .items = items}};
  }

  void multiply(const Matmul& matmul, const MatmulBlock& block) const {
    switch (plan_.method) {
      case MatmulMethod::Dots: return gemv_by_dots(matmul, block);
      case MatmulMethod::Rows: return gemv_by_rows(matmul, block);
      case MatmulMethod::Thin: return thin_gemm(matmul, block);
      case MatmulMethod::Gemm: return gemm(matmul, block);
      case MatmulMethod::Accelerate: return accelerate_gemm(matmul, block);
    }
  }

  void run_whole(const Tile& tile) const {
    const bool by_rows = plan_.method == MatmulMethod::Rows;
    MatmulBlock block = tile.whole;
    if (by_rows) block.sums = thread_workspace();
    if (sum_bytes_ > 0) block.sums = scratch_ + pool_slot() * plan_.block_sum_bytes();
    for (std::int64_t left = tile.whole.n; left > 0; left -= block.n) {
      block.n = std::min(matmul_.block_n, left);
      multiply(matmul_, block);
      if (by_rows) add_up_sums(matmul_, block, 1);
      block.b += block.n * matmul_.b.column * size_;
      block.out += block.n * matmul_.out.column * out_size_;
    }
    finish(tile);
  }

  [[nodiscard]] std::byte* sums_of(std::int64_t index, std::int64_t part) const {
    return scratch_ + (index * plan_.parts() + part) * plan_.block_sum_bytes();
  }

  void run_part(std::int64_t index, std::int64_t part) const {
    Matmul partial = matmul_;
    partial.out = {partial.block_n, 1};
    partial.keeps_float32 = is_half(partial.dtype);
    MatmulBlock block = tile_at(index).whole;
    const std::int64_t k = part * partial.block_k;
    block.a += k * partial.a.column * size_;
    block.b += k * partial.b.row * size_;
    block.k = std::min(partial.block_k, partial.k - k);
    block.out = block.sums = sums_of(index, part);
    multiply(partial, block);
  }

  void add_up(std::int64_t index) const {
    Tile tile = tile_at(index);
    tile.whole.sums = sums_of(index, 0);
    add_up_sums(matmul_, tile.whole, plan_.parts());
    finish(tile);
  }

  void finish(const Tile& tile) const {
    if (epilogue_ == nullptr) return;
    const MatmulBlock& whole = tile.whole;
    Range rows{tile.row, tile.row + whole.m};
    Range columns{tile.column, tile.column + whole.n};
    if (plan_.is_flipped) std::swap(rows, columns);
    const std::int64_t above = tile.item * (plan_.is_flipped ? matmul_.n : matmul_.m);
    run_epilogue(*epilogue_,
                 {.data = whole.out,
                  .stride = plan_.is_flipped ? matmul_.out.column : matmul_.out.row,
                  .rows = {above + rows.begin, above + rows.begin + whole.items * rows.size()},
                  .columns = columns,
                  .part = plan_.is_flipped ? 0 : tile.column / plan_.tile_n});
  }

  const Launch& launch_;
  const MatmulPlan& plan_;
  const Matmul& matmul_;
  const FusedJob* epilogue_;
  std::byte* scratch_;
  std::int64_t size_;
  std::int64_t out_size_;
  std::int64_t sum_bytes_;
};

Work work_of(const MatmulLaunch& launch, const MatmulPlan& plan) {
  const std::uint64_t results = product(element_count(launch.batch), launch.m, launch.n);
  const std::uint64_t inputs =
      product(distinct_elements(launch.batch, launch.a.batch_strides), launch.m, launch.k) +
      product(distinct_elements(launch.batch, launch.b.batch_strides), launch.k, launch.n);
  const std::uint64_t stored = plan.tile_bytes == 0 ? results : 0;
  return {inputs * size_of(launch.dtype) + stored * size_of(launch.out_dtype()),
          2 * results * launch.k};
}

SmallVector<Arg, 5> arguments_of(const MatmulLaunch& launch, const MatmulPlan& plan,
                                 const Location& scratch) {
  SmallVector<Arg, 5> args{launch.a.data.read(), launch.b.data.read()};
  if (plan.is_flipped) std::swap(args[0], args[1]);
  if (plan.tile_bytes == 0) args.push_back(launch.out.write());
  if (plan.scratch_bytes() > 0) args.push_back(scratch.write());
  args.push_back(plan.batch.trimmed(plan));
  return args;
}

}  // namespace

void CpuKernels::matmul(Encoder& encoder, const MatmulLaunch& launch) const {
  static const auto& pipelines =
      *new PipelinesByDtype("matmul", [](const Launch& bound) { Runner(bound, nullptr).run(); });
  const MatmulPlan plan = plan_matmul(launch);
  const std::int64_t bytes = plan.scratch_bytes();
  const auto args = arguments_of(launch, plan, bytes > 0 ? encoder.scratch(bytes) : Location{});
  encoder.commands().dispatch(pipelines[launch.dtype], {}, {}, {args.data(), args.size()},
                              work_of(launch, plan));
}

bool CpuKernels::has_fused_matmul(const MatmulLaunch& layout, const MatmulFusion& outline) const {
  return outline.epilogue && !outline.prologues[0] && !outline.prologues[1] &&
         plan_fused_matmul(layout, outline, program_of(outline.epilogue).passes);
}

void CpuKernels::fused_matmul(Encoder& encoder, const MatmulLaunch& launch,
                              const MatmulFusion& fusion) const {
  const MatmulPlan plan =
      plan_fused_matmul(launch, fusion, program_of(fusion.epilogue).passes).value();
  const EpilogueLaunch epilogue(encoder, fusion, plan.tile(), plan.scratch_bytes());
  const auto args = arguments_of(launch, plan, epilogue.scratch());
  epilogue.encode(
      "matmul", [](const Launch& bound, const FusedJob& job) { Runner(bound, &job).run(); },
      {args.data(), args.size()}, work_of(launch, plan));
}

}  // namespace ferrule::detail::cpu
