// GEMM on the SIMD groups' matrix instructions, accumulated in float.
//
// Operands pass through threadgroup memory, where they are widened and padded with zeros, and so do
// results. Nothing depends on which lane holds which element, as Metal does not say.
#pragma once

#include <metal_simdgroup_matrix>

#include "ferrule/gpu/gemm_tiles.h"

namespace ferrule::shader {

/// Each of a tile's 2 x 2 SIMD groups has `gemm_blocks` x `gemm_blocks` matrices of 8 x 8.
enum : int { gemm_depth = 16, gemm_part = gemm_side / 2, gemm_blocks = gemm_part / 8 };

/// The spare columns keep the rows of a matrix out of one bank.
struct GemmMemory {
  float a[gemm_side][gemm_depth + 4];
  float b[gemm_depth][gemm_side + 4];
  float out[4][8][gemm_part];
};

/// Fills a block of `Rows` x `Columns`, of which `rows` x `columns` exist. Neighbouring threads
/// read neighbouring elements.
template <int Rows, int Columns, typename T>
FERRULE_FUNCTION void stage_block(int member, threadgroup float* block, device const T* corner,
                                  int64 row_stride, int64 column_stride, int64 rows,
                                  int64 columns) {
  const bool by_rows = column_stride == 1;
#pragma unroll
  for (int round = 0; round < Rows * Columns / gemm_threads; ++round) {
    const int i = round * gemm_threads + member;
    const int row = by_rows ? i / Columns : i % Rows;
    const int column = by_rows ? i % Columns : i / Rows;
    block[row * (Columns + 4) + column] =
        row < rows && column < columns ? widen(corner[row * row_stride + column * column_stride])
                                       : 0.0F;
  }
}

/// Adds the product of the staged blocks to the sums of the part at (`top`, `left`).
FERRULE_FUNCTION void multiply_blocks(threadgroup GemmMemory& memory, int top, int left,
                                      thread metal::simdgroup_float8x8* sums) {
#pragma unroll
  for (int depth = 0; depth < gemm_depth; depth += 8) {
    metal::simdgroup_float8x8 a[gemm_blocks];
    metal::simdgroup_float8x8 b[gemm_blocks];
#pragma unroll
    for (int i = 0; i < gemm_blocks; ++i) {
      metal::simdgroup_load(a[i], &memory.a[top + 8 * i][depth], gemm_depth + 4);
      metal::simdgroup_load(b[i], &memory.b[depth][left + 8 * i], gemm_side + 4);
    }
#pragma unroll
    for (int i = 0; i < gemm_blocks * gemm_blocks; ++i) {
      metal::simdgroup_multiply_accumulate(sums[i], a[i / gemm_blocks], b[i % gemm_blocks],
                                           sums[i]);
    }
  }
}

template <typename T, typename Launch, typename Out>
FERRULE_FUNCTION void gemm(Context context, threadgroup GemmMemory& memory, device const T* a,
                           device const T* b, device Out* out, constant Launch& launch) {
  constant GemmParameters& sizes = launch.sizes;
  Offsets<int64, Launch::operands> at = {};
  launch.tiles.move(at, context.group_index().x);
  const int64 rows = sizes.m - at.of[Launch::first_row];
  const int64 columns = sizes.n - at.of[Launch::first_column];
  a += at.of[Launch::a] + at.of[Launch::first_row] * sizes.a_row_stride;
  b += at.of[Launch::b] + at.of[Launch::first_column] * sizes.b_column_stride;
  out += at.of[Launch::out];

  const int member = context.thread_index().x;
  const int part = member / warp_size;
  const int top = part / 2 * gemm_part;
  const int left = part % 2 * gemm_part;
  metal::simdgroup_float8x8 sums[gemm_blocks * gemm_blocks];
#pragma unroll
  for (int i = 0; i < gemm_blocks * gemm_blocks; ++i)
    sums[i] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0F);

  for (int64 depth = 0; depth < sizes.k; depth += gemm_depth) {
    stage_block<gemm_side, gemm_depth>(member, memory.a[0], a + depth * sizes.a_column_stride,
                                       sizes.a_row_stride, sizes.a_column_stride, rows,
                                       sizes.k - depth);
    stage_block<gemm_depth, gemm_side>(member, memory.b[0], b + depth * sizes.b_row_stride,
                                       sizes.b_row_stride, sizes.b_column_stride, sizes.k - depth,
                                       columns);
    context.barrier();
    if (top < rows && left < columns) multiply_blocks(memory, top, left, sums);
    context.barrier();
  }

  // Eight rows at a time, with a lane for each column.
  const int lane = member % warp_size;
#pragma unroll
  for (int i = 0; i < gemm_blocks; ++i) {
#pragma unroll
    for (int j = 0; j < gemm_blocks; ++j)
      metal::simdgroup_store(sums[i * gemm_blocks + j], &memory.out[part][0][8 * j], gemm_part);
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);
    for (int line = 0; line < 8; ++line) {
      const int row = top + 8 * i + line;
      if (row < rows && left + lane < columns)
        out[row * sizes.n + left + lane] = narrow<Out>(memory.out[part][line][lane]);
    }
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);
  }
}

}  // namespace ferrule::shader
