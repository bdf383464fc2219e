// The ways to multiply matrices. matmul.cpp chooses among them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ferrule/dtype.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {

/// A batch of products, cut into tasks that each cover a block of m, n and k.
struct Product {
  Dtype dtype;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  TileStrides a;
  TileStrides b;
  TileStrides out;
  std::int64_t block_m;
  std::int64_t block_n;
  std::int64_t block_k;
};

/// The corner of one task's block in each matrix, and its size.
struct ProductBlock {
  const std::byte* a;
  const std::byte* b;
  std::byte* out;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  /// Room for `block_m` by `block_n` sums in the type that the product accumulates in.
  std::byte* sums;
};

/// These two read each element of `b` once and in place, so for a few rows they run at the speed
/// of memory.
inline constexpr std::int64_t few_rows = 4;
/// `a` and `b` are both contiguous along k.
void multiply_by_dots(const Product& product, const ProductBlock& block);
/// `b` is contiguous along n. The result goes to `sums`, for `add_up_sums` to store.
void multiply_by_rows(const Product& product, const ProductBlock& block);
/// Stores the total of `parts` blocks of sums that lie one after another.
void add_up_sums(const Product& product, const ProductBlock& block, std::int64_t parts);

/// The limits of `multiply_packed`'s blocks: `block_n` is a multiple of the first and, unless they
/// are wide, at most the second. It uses `sums` only for 16-bit floats with a k above the third.
inline constexpr std::int64_t panel_bytes = 256;
inline constexpr std::int64_t packed_row_bytes = 512;
inline constexpr std::int64_t packed_depth = 352;
inline constexpr std::int64_t packed_bytes = packed_depth * packed_row_bytes;
/// A transposed `a` is packed again for each block, so its blocks may be wider, and are less deep.
/// On Zen 3 that is 1.03 to 1.07 times as fast; with few rows it is slower.
inline constexpr std::int64_t wide_row_bytes = 1024;
inline constexpr std::int64_t wide_depth = 256;
inline bool has_wide_blocks(const Product& product) {
  return product.a.column != 1 && product.m >= 192 && product.n > 128 && !is_half(product.dtype);
}
/// For any layouts, with a dense output.
void multiply_packed(const Product& product, const ProductBlock& block);
/// Whether that is quickest on Intel's matrix units.
bool suits_amx(const Product& product);

struct BlockLimits {
  std::int64_t most_rows;
  std::int64_t strip = 6;  ///< The rows are a multiple of it.
  bool is_wide = false;
};
/// The block with which the pool ends so many packed products soonest.
TileSize block_for_packing(Dtype dtype, std::int64_t products, TileSize size, std::int64_t depth,
                           BlockLimits limits);

}  // namespace ferrule::detail::cpu
