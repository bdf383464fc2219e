// Matmuls that sum over only a part of their depth: a segment, or the blocks that a mask keeps.
#include "kernels/launches/masked_matmul.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/elementwise/job.h"
#include "kernels/cpu/gemm/matmul.h"
#include "kernels/cpu/kernels.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t most_tile_rows = 384;

struct Sizes {
  explicit Sizes(const MaskedMatmulLaunch& launch)
      : matmul{launch.matmul.dtype,
               launch.matmul.m,
               launch.matmul.n,
               launch.matmul.k,
               {launch.matmul.a.row_stride, launch.matmul.a.column_stride},
               {launch.matmul.b.row_stride, launch.matmul.b.column_stride},
               {launch.matmul.n, 1},
               equal_piece(launch.matmul.m, most_tile_rows, 64),
               packed_row_bytes / accumulator_bytes(launch.matmul.dtype)},
        count(launch.matmul.batch[0]),
        block_size(launch.block_size) {
    matmul.a_item_stride = launch.matmul.a.batch_strides[0];
    matmul.b_item_stride = launch.matmul.b.batch_strides[0];
  }

  [[nodiscard]] std::int64_t sum_bytes() const {
    return matmul.block_m * matmul.block_n * accumulator_bytes(matmul.dtype);
  }

  Matmul matmul;
  std::int64_t count;
  std::int64_t block_size;
};

/// A part of one matrix of the result.
struct Cell {
  std::int64_t item;
  Range rows;
  Range columns;
};

/// The arguments are a, b, the mask, out, two blocks of sums for each thread, and the sizes.
class Runner {
 public:
  explicit Runner(const Launch& launch)
      : launch_(launch),
        sizes_(launch.value<Sizes>(5)),
        matmul_(sizes_.matmul),
        size_(static_cast<std::int64_t>(size_of(matmul_.dtype))) {}

  void run() const {
    const std::int64_t down = ceil_div(matmul_.m, matmul_.block_m);
    const std::int64_t across = ceil_div(matmul_.n, matmul_.block_n);
    parallel_for(sizes_.count * down * across, [&](std::int64_t task) {
      const std::int64_t row = task / across % down * matmul_.block_m;
      const std::int64_t column = task % across * matmul_.block_n;
      const Cell tile{task / across / down,
                      {row, std::min(row + matmul_.block_m, matmul_.m)},
                      {column, std::min(column + matmul_.block_n, matmul_.n)}};
      sizes_.block_size == 0 ? multiply_segment(tile) : multiply_blocks(tile);
    });
  }

 private:
  [[nodiscard]] MatmulBlock block_of(const Cell& cell, Range depth) const {
    const std::int64_t a = cell.item * matmul_.a_item_stride + cell.rows.begin * matmul_.a.row +
                           depth.begin * matmul_.a.column;
    const std::int64_t b = cell.item * matmul_.b_item_stride + depth.begin * matmul_.b.row +
                           cell.columns.begin * matmul_.b.column;
    const std::int64_t out =
        (cell.item * matmul_.m + cell.rows.begin) * matmul_.n + cell.columns.begin;
    return {launch_.pointer<std::byte>(0) + a * size_,
            launch_.pointer<std::byte>(1) + b * size_,
            launch_.pointer<std::byte>(3) + out * size_,
            cell.rows.size(),
            cell.columns.size(),
            depth.size(),
            launch_.pointer<std::byte>(4) + 2 * sizes_.sum_bytes() * pool_slot()};
  }

  void fill_with_zeros(const MatmulBlock& block) const {
    for (std::int64_t row = 0; row < block.m; ++row)
      std::memset(block.out + row * matmul_.n * size_, 0, block.n * size_);
  }

  void multiply_segment(const Cell& tile) const {
    const std::int64_t* const bounds = launch_.pointer<std::int64_t>(2) + 2 * tile.item;
    const std::int64_t start = std::clamp<std::int64_t>(bounds[0], 0, matmul_.k);
    const MatmulBlock block = block_of(tile, {start, std::clamp(bounds[1], start, matmul_.k)});
    block.k == 0 ? fill_with_zeros(block) : gemm(matmul_, block);
  }

  [[nodiscard]] std::int64_t blocks_in(std::int64_t length) const {
    return ceil_div(length, sizes_.block_size);
  }

  /// A flag for each block of the depth.
  [[nodiscard]] std::span<const bool> kept_at(std::int64_t item, std::int64_t row,
                                              std::int64_t column) const {
    const std::int64_t block =
        (item * blocks_in(matmul_.m) + row / sizes_.block_size) * blocks_in(matmul_.n) +
        column / sizes_.block_size;
    return {launch_.pointer<bool>(2) + block * blocks_in(matmul_.k),
            static_cast<std::size_t>(blocks_in(matmul_.k))};
  }

  /// Calls `visit(run)` for each longest run of blocks that are all `alike(first, other)`.
  template <typename Alike, typename Visit>
  void for_each_run(Range whole, const Alike& alike, const Visit& visit) const {
    for (std::int64_t first = whole.begin, end = first; first < whole.end; first = end) {
      while (end < whole.end && alike(first, end)) end += sizes_.block_size;
      visit(Range{first, std::min(end, whole.end)});
    }
  }

  /// Neighbouring blocks with the same flags are multiplied as one.
  void multiply_blocks(const Cell& tile) const {
    const auto columns_are_alike = [&](std::int64_t one, std::int64_t other) {
      for (std::int64_t row = tile.rows.begin; row < tile.rows.end; row += sizes_.block_size) {
        if (!std::ranges::equal(kept_at(tile.item, row, one), kept_at(tile.item, row, other)))
          return false;
      }
      return true;
    };
    for_each_run(tile.columns, columns_are_alike, [&](Range columns) {
      const auto rows_are_alike = [&](std::int64_t one, std::int64_t other) {
        return std::ranges::equal(kept_at(tile.item, one, columns.begin),
                                  kept_at(tile.item, other, columns.begin));
      };
      for_each_run(tile.rows, rows_are_alike, [&](Range rows) {
        multiply_kept({tile.item, rows, columns});
      });
    });
  }

  /// The first block of sums has the total, and the second the latest run of the depth.
  void multiply_kept(const Cell& cell) const {
    const std::span<const bool> kept = kept_at(cell.item, cell.rows.begin, cell.columns.begin);
    const auto is_kept = [&](std::int64_t depth) { return kept[depth / sizes_.block_size]; };
    const MatmulBlock whole = block_of(cell, {0, 0});
    Matmul partial = matmul_;
    partial.out = {partial.block_n, 1};
    partial.keeps_float32 = is_half(partial.dtype);
    MatmulBlock total = whole;
    total.out = whole.sums;
    bool has_total = false;
    const auto are_alike = [&](std::int64_t a, std::int64_t b) { return is_kept(a) == is_kept(b); };
    for_each_run({0, matmul_.k}, are_alike, [&](Range depth) {
      if (!is_kept(depth.begin)) return;
      MatmulBlock block = block_of(cell, depth);
      block.out = block.sums = whole.sums + (has_total ? sizes_.sum_bytes() : 0);
      gemm(partial, block);
      if (std::exchange(has_total, true)) add_up_sums(partial, total, 2);
    });
    has_total ? add_up_sums(matmul_, whole, 1) : fill_with_zeros(whole);
  }

  const Launch& launch_;
  const Sizes& sizes_;
  const Matmul& matmul_;
  std::int64_t size_;
};

}  // namespace

void CpuKernels::masked_matmul(Encoder& encoder, const MaskedMatmulLaunch& launch) const {
  static const auto& pipelines =
      *new PipelinesByDtype("masked_matmul", [](const Launch& bound) { Runner(bound).run(); });
  const MatmulLaunch& matmul = launch.matmul;
  const Sizes sizes(launch);
  const Location sums = encoder.scratch(2 * sizes.sum_bytes() * pool_size());
  encoder.commands().dispatch(pipelines[matmul.dtype], {}, {},
                              {matmul.a.data.read(), matmul.b.data.read(), launch.mask.read(),
                               matmul.out.write(), sums.write(), Arg::value(sizes)},
                              launch.work());
}

}  // namespace ferrule::detail::cpu
