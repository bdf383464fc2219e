// Choosing a matmul's kernel, and cutting it into tasks.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/cpu/gemm/matmul.h"
#include "kernels/launches/matmul.h"

namespace ferrule::detail::cpu {

enum class MatmulMethod : std::uint8_t { Dots, Rows, Thin, Gemm, Accelerate };

/// A *tile* of the result is one or more blocks side by side, or whole matrices of the batch. One
/// thread makes it, and runs any epilogue on it.
struct MatmulPlan {
  Matmul matmul;
  MatmulMethod method = MatmulMethod::Gemm;
  bool is_flipped = false;  ///< It runs as (b^T a^T)^T.
  std::int64_t batch_count = 1;
  std::int64_t last_batch_size = 1;
  std::int64_t tile_items = 1;  ///< Along the last batch axis.
  std::int64_t tile_n = 0;
  std::int64_t tiles_per_task = 1;  ///< At the least.
  /// Where the product is not stored: the room that each thread has for a tile of it.
  std::int64_t tile_bytes = 0;
  Domain<2> batch;

  [[nodiscard]] std::int64_t tiles_m() const { return ceil_div(matmul.m, matmul.block_m); }
  [[nodiscard]] std::int64_t tiles_n() const { return ceil_div(matmul.n, tile_n); }
  [[nodiscard]] std::int64_t item_groups() const { return ceil_div(last_batch_size, tile_items); }
  [[nodiscard]] std::int64_t tiles() const {
    return batch_count / last_batch_size * item_groups() * tiles_m() * tiles_n();
  }
  /// Along k. With more than one, a tile is one block.
  [[nodiscard]] std::int64_t parts() const { return ceil_div(matmul.k, matmul.block_k); }
  [[nodiscard]] std::int64_t block_sum_bytes() const {
    return matmul.block_m * matmul.block_n * accumulator_bytes(matmul.dtype);
  }
  /// The scratch space has these, and then each thread's tile.
  [[nodiscard]] std::int64_t sum_bytes() const;
  [[nodiscard]] std::int64_t scratch_bytes() const {
    return sum_bytes() + pool_size() * tile_bytes;
  }
  /// The usual size of a tile in the result, whose matrices lie one under another.
  [[nodiscard]] TileSize tile() const;
};

MatmulPlan plan_matmul(const MatmulLaunch& launch);
/// None if the epilogue should run apart. `passes` is its program's.
std::optional<MatmulPlan> plan_fused_matmul(const MatmulLaunch& launch, const MatmulFusion& fusion,
                                            int passes);

}  // namespace ferrule::detail::cpu
