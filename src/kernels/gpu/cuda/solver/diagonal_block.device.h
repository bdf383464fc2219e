// The step of a triangular solve that is no matmul: a block on the diagonal.
#pragma once

#include "ferrule/gpu/backend.h"
#include "ferrule/gpu/linalg_parameters.h"
#include "ferrule/gpu/solver_parameters.h"

namespace ferrule::shader {

/// A *strip* is a warp's width of the block's columns.
template <typename T>
struct StripMemory {
  enum : int { rows = block_row_bytes / sizeof(T), strips = rows / warp_size };
  T strip[rows][warp_size + 1];
};

/// A thread's share of a strip, read along the axis that is dense. Past the block's last row it is
/// the identity.
template <typename T, bool ByRows>
struct StripShare {
  enum : int { count = StripMemory<T>::rows * warp_size / block_threads };
  T elements[count];

  FERRULE_FUNCTION int row_of(int i) const {
    const int index = i * block_threads + threadIdx.x;
    return ByRows ? index / warp_size : index % StripMemory<T>::rows;
  }
  FERRULE_FUNCTION int column_of(int i) const {
    const int index = i * block_threads + threadIdx.x;
    return ByRows ? index % warp_size : index / StripMemory<T>::rows;
  }
  FERRULE_FUNCTION void load(const T* a, const DiagonalBlock& block, int left) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int row = row_of(i);
      const int column = left + column_of(i);
      elements[i] = row == column ? 1 : 0;
      if (row >= column && row < block.rows)
        elements[i] = a[row * block.a.row + column * block.a.column];
    }
  }
  FERRULE_FUNCTION void store(StripMemory<T>& memory) const {
#pragma unroll
    for (int i = 0; i < count; ++i) memory.strip[row_of(i)][column_of(i)] = elements[i];
  }
};

/// A warp holds one right-hand side. The next strip is on its way while it works through one.
template <bool ByRows, typename T>
FERRULE_FUNCTION void solve_diagonal_block(Context context, StripMemory<T>& memory, const T* a,
                                           T* x, const DiagonalBlock& block) {
  constexpr int strips = StripMemory<T>::strips;
  const uint32 groups = (block.sides + block_sides - 1) / block_sides;
  const int64 problem = context.group_index().x / groups;
  const int side = context.group_index().x % groups * block_sides + threadIdx.x / warp_size;
  const int lane = threadIdx.x % warp_size;
  a += problem * block.a.batch;
  x += problem * block.x.batch + side * block.x.column;
  StripShare<T, ByRows> next;
  next.load(a, block, 0);
  // What is left of the strip at hand comes first.
  T rests[strips];
#pragma unroll
  for (int i = 0; i < strips; ++i) {
    const int row = i * warp_size + lane;
    rests[i] = side < block.sides && row < block.rows ? x[row * block.x.row] : 0;
  }
#pragma unroll 1
  for (int left = 0; left < block.rows; left += warp_size) {
    context.barrier();
    next.store(memory);
    context.barrier();
    if (left + warp_size < block.rows) next.load(a, block, left + warp_size);
    if (side >= block.sides) continue;
    const int row = left + lane;
    const T pivot = memory.strip[row][lane];
    const T inverse = 1 / pivot;
    T known[warp_size];
#pragma unroll
    for (int j = 0; j < warp_size; ++j) {
      known[j] = __shfl_sync(0xffffffff, rests[0] * inverse, j);
      if (lane > j) rests[0] = math::fma(-memory.strip[row][j], known[j], rests[0]);
    }
    if (row < block.rows) x[row * block.x.row] = rests[0] / pivot;
#pragma unroll
    for (int i = 1; i < strips; ++i) {
      rests[i - 1] = rests[i];
      if (left + i * warp_size >= block.rows) continue;
#pragma unroll
      for (int j = 0; j < warp_size; ++j)
        rests[i - 1] = math::fma(-memory.strip[row + i * warp_size][j], known[j], rests[i - 1]);
    }
  }
}

}  // namespace ferrule::shader
