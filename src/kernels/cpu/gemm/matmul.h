// The kernels of a matmul: two GEMVs and two GEMMs. matmul_plan.h chooses among them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/dispatch.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {

/// A batch of matmuls, cut into tasks that each cover a block of m, n and k.
struct Matmul {
  Dtype dtype;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  TileStrides a;
  TileStrides b;
  TileStrides out;
  std::int64_t block_m = m;
  std::int64_t block_n = n;
  std::int64_t block_k = k;
  bool keeps_float32 = false;  ///< As in `MatmulLaunch`.
  // Along the last axis of the batch.
  std::int64_t a_item_stride = 0;
  std::int64_t b_item_stride = 0;
};

/// The corner of one task's block in each matrix, and its size.
struct MatmulBlock {
  const std::byte* a;
  const std::byte* b;
  std::byte* out;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  /// Room for `block_m` by `block_n` sums in the type that the matmul accumulates in.
  std::byte* sums;
  std::int64_t items = 1;  ///< Only `thin_gemm` takes several, which are then whole matrices.
};

/// These two read each element of `b` once and in place, so for a few rows they run at the speed
/// of memory.
inline constexpr std::int64_t few_rows = 4;
/// `a` and `b` are both contiguous along k.
extern Dispatched<void(const Matmul& matmul, const MatmulBlock& block)> gemv_by_dots;
/// `b` is contiguous along n. The result goes to `sums`, for `add_up_sums` to store.
extern Dispatched<void(const Matmul& matmul, const MatmulBlock& block)> gemv_by_rows;
/// Stores the total of `parts` blocks of sums that lie one after another.
extern Dispatched<void(const Matmul& matmul, const MatmulBlock& block, std::int64_t parts)>
    add_up_sums;

/// The limits of `thin_gemm`'s blocks, as sums. The second is for 16-bit floats and
/// transposed outputs.
inline constexpr std::int64_t thin_row_bytes = 2048;
inline constexpr std::int64_t thin_block_bytes = 64 * 1024;
inline constexpr std::int64_t thin_strip_rows = 24;  ///< It is quickest for a multiple.
/// For any layouts.
extern Dispatched<void(const Matmul& matmul, const MatmulBlock& block)> thin_gemm;

/// The limits of `gemm`'s blocks: `block_n` is a multiple of the first and, unless they
/// are wide, at most the second. It uses `sums` only for 16-bit floats with a k above the third.
inline constexpr std::int64_t panel_bytes = 256;
inline constexpr std::int64_t packed_row_bytes = 512;
inline constexpr std::int64_t packed_depth = 352;
inline constexpr std::int64_t packed_bytes = packed_depth * packed_row_bytes;
/// A transposed `a` is packed again for each block, so its blocks may be wider, and are less deep.
/// On Zen 3 that is 1.03 to 1.07 times as fast; with few rows it is slower.
inline constexpr std::int64_t wide_row_bytes = 1024;
inline constexpr std::int64_t wide_depth = 256;
inline bool has_wide_blocks(const Matmul& matmul) {
  return matmul.a.column != 1 && matmul.m >= 192 && matmul.n > 128 && !is_half(matmul.dtype);
}
/// For any layouts, with a dense output.
extern Dispatched<void(const Matmul& matmul, const MatmulBlock& block)> gemm;
/// Whether that is quickest on Intel's matrix units.
bool suits_amx(const Matmul& matmul);
/// Whether Apple's Accelerate is there, and is the quickest. It takes a whole matmul as its block.
bool suits_accelerate(const Matmul& matmul);
void accelerate_gemm(const Matmul& matmul, const MatmulBlock& block);

struct BlockLimits {
  std::int64_t most_rows;
  std::int64_t strip = 6;  ///< The rows are a multiple of it.
  bool is_wide = false;
};
/// The block with which the pool ends so many GEMMs soonest.
TileSize choose_gemm_block(Dtype dtype, std::int64_t matmuls, TileSize size, std::int64_t depth,
                           BlockLimits limits);

}  // namespace ferrule::detail::cpu
