// A recurrence in chunks of positions, on the tensor cores (Dao and Gu, 2024; Yang et al., 2024).
// See Note [Recurrences].
//
// Within a chunk, let D[i, j] be the product of the gates after position j up to i, and c[i] that
// of all up to i. The updates are U = F (V - c K S^T), where F solves the delta rule's dependence
// of each update on those before it. The outputs are c Q S^T + (D * Q K^T) U, and the next state is
// c[last] S + U^T (D[last] K). No gate is divided by, so one may be 0.
//
// A first kernel finds the *factors* that need no S, for all chunks at once. The second is here. A
// warp keeps 16 rows of S, and works on the transposes so that they are its left operand. What it
// needs of a chunk is a *stage*, whose type head_chunks.h or channel_chunks.h has.
#pragma once

#include "ferrule/gpu/flash_tiles.h"
#include "ferrule/gpu/recurrence.h"

namespace ferrule::shader {

constexpr int chunk_length = 32;
constexpr int chunk_warps = RecurrenceLayout::threads / warp_size;
constexpr int chunk_rows = 16 * chunk_warps;  ///< Of a threadgroup.

template <typename T>
using ChunkSquare = FlashTile<T, chunk_length, chunk_length>;
/// A warp's 16 rows of the state, by the positions of a chunk.
using ChunkSums = float[1][chunk_length / 8][4];

FERRULE_FUNCTION int chunks_of(const RecurrenceLayout& layout) {
  return (layout.length + chunk_length - 1) / chunk_length;
}

/// The vectors that the state is multiplied by: the queries, and then those that it recalls by.
template <typename T, int Depth>
union ChunkKeys {
  FlashTile<T, 2 * chunk_length, Depth> both;
  FlashTile<T, chunk_length, Depth> each[2];
};

/// Starts to bring in a chunk of q, k or v. `first` leads to it at the first position.
template <typename T, int Columns>
FERRULE_FUNCTION void fetch_chunk(FlashTile<T, chunk_length, Columns>& tile, const T* first,
                                  int operand, int start, int size,
                                  const RecurrenceLayout& layout) {
  const int64 step = layout.strides[operand].position;
  tile.fetch_pieces([&](int i) { return first + uint32(start + i) * step; }, layout.length - start,
                    size);
}

/// A lane's column of (I + L)^-1 times a diagonal matrix. Only the strictly lower part of L is
/// read.
template <typename T>
FERRULE_FUNCTION void solve_column(const float (&lower)[chunk_length][chunk_length], float diagonal,
                                   ChunkSquare<T>& solver) {
  const int j = flash_lane();
  float column[chunk_length];
#pragma unroll
  for (int i = 0; i < chunk_length; ++i) {
    column[i] = i == j ? diagonal : 0;
#pragma unroll
    for (int m = 0; m < i; ++m) column[i] = math::fma(-lower[i][m], column[m], column[i]);
    solver.at[i][j] = narrow<T>(column[i]);
  }
}

/// Adds the rows of `left`, rounded, times each row of the tile.
template <int Blocks, int LeftBlocks, typename T, int Rows, int Depth>
FERRULE_FUNCTION void add_rounded_products(float (&sums)[1][Blocks][4],
                                           const float (&left)[1][LeftBlocks][4],
                                           const FlashTile<T, Rows, Depth>& right) {
  const auto rounded = [&](int, int column) {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = left[0][column / 8 + i / 2] + i % 2 * 2;
      fragment.blocks[i] = Pair<T>::make(pair[0], pair[1]);
    }
    return fragment;
  };
  add_products(sums, rounded, right);
}

/// The column of a thread's `index`-th sum.
FERRULE_FUNCTION int column_of_sum(int index) {
  return index / 4 * 8 + flash_lane() % 4 * 2 + index % 2;
}

template <typename T>
FERRULE_FUNCTION void load_values(const FlashTile<T, chunk_length, chunk_rows>& tile,
                                  ChunkSums& values) {
  const int lane = flash_lane();
#pragma unroll
  for (int b = 0; b < chunk_length / 8; b += 2) {
    const Fragment pairs =
        load_transposed_fragment(&tile.at[8 * b + lane % 8 + lane / 16 * 8]
                                         [threadIdx.x / warp_size * 16 + lane / 8 % 2 * 8]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[0][b + i / 2][i % 2 * 2] = Pair<T>::first(pairs.blocks[i]);
      values[0][b + i / 2][i % 2 * 2 + 1] = Pair<T>::second(pairs.blocks[i]);
    }
  }
}

/// `first` leads to the warp's first feature at the chunk's first position. The features are a
/// multiple of 8.
template <typename T>
FERRULE_FUNCTION void store_chunk(T* first, int64 step, int positions, int features,
                                  const ChunkSums& outputs) {
  const int lane = flash_lane();
  uint32 pairs[chunk_length / 4];
#pragma unroll
  for (int i = 0; i < chunk_length / 4; ++i) {
    const float* sums = outputs[0][i / 2] + i % 2 * 2;
    pairs[i] = Pair<T>::make(sums[0], sums[1]);
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs[i]));
  }
  first += lane / 4 * step + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < chunk_length / 4; ++i) {
    if (i / 2 * 8 + lane / 4 < positions && i % 2 * 8 < features)
      *reinterpret_cast<uint32*>(first + i % 2 * 8) = pairs[i];
    if (i % 2 == 1) first += 8 * step;
  }
}

template <typename Stage, int Stages>
struct ChunksMemory {
  Stage stages[Stages];
};

template <typename Stage, int Stages, typename T>
FERRULE_FUNCTION void run_chunks(Context context, ChunksMemory<Stage, Stages>& memory,
                                 RecurrenceInputs<T> in, const typename Stage::Factors* factors,
                                 T* outputs, float* last, const RecurrenceLayout& layout) {
  using Layout = RecurrenceLayout;
  const int chunks = chunks_of(layout);
  const int shares = (layout.value_size + chunk_rows - 1) / chunk_rows;
  const int first_feature = blockIdx.x % shares * chunk_rows;
  const int head = blockIdx.x / shares % layout.heads;
  const int64 item = blockIdx.x / shares / layout.heads;
  const int feature = first_feature + threadIdx.x / warp_size * 16;
  const int row = feature + flash_lane() / 4;  // And the eighth after it.
  factors += (item * layout.heads + head) * chunks;
  in.q += offset_in(layout, Layout::q, item, 0, head / layout.heads_of_key);
  in.k += offset_in(layout, Layout::k, item, 0, head / layout.heads_of_key);
  in.v += offset_in(layout, Layout::v, item, 0, head) + first_feature;

  const auto fetch = [&](int chunk) {
    if (chunk < chunks) {
      Stage& stage = memory.stages[chunk % Stages];
      stage.fetch_keys(in, chunk * chunk_length, layout);
      fetch_chunk(stage.values, in.v, Layout::v, chunk * chunk_length,
                  layout.value_size - first_feature, layout);
#pragma unroll
      for (int first = 0; first < sizeof(*factors); first += 16 * Layout::threads) {
        const int at = first + 16 * threadIdx.x;
        if (at >= sizeof(*factors)) break;
        start_copy(reinterpret_cast<uint8*>(&stage.factors) + at,
                   reinterpret_cast<const uint8*>(factors + chunk) + at, true);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
#pragma unroll
  for (int chunk = 0; chunk < Stages - 1; ++chunk) fetch(chunk);

  float state[1][Stage::depth / 8][4];
#pragma unroll
  for (int i = 0; i < Stage::depth / 2; ++i) {
    const int own = row + i / 2 % 2 * 8;
    const bool exists = own < layout.value_size && column_of_sum(i) < layout.key_size;
    state[0][i / 4][i % 4] =
        exists ? in.state[offset_in(layout, Layout::state, item, head, own) + column_of_sum(i)] : 0;
  }
  outputs += item * layout.length * layout.rows + head * layout.value_size + feature;
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Stages - 2) : "memory");
    context.barrier();
    fetch(chunk + Stages - 1);
    ChunkSums found;
    memory.stages[chunk % Stages].advance(state, found);
    const int start = chunk * chunk_length;
    store_chunk(outputs + int64(start) * layout.rows, layout.rows,
                layout.has_outputs ? layout.length - start : 0, layout.value_size - feature, found);
  }
  last += (item * layout.rows + head * layout.value_size + row) * layout.key_size;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    store_row<true>(last + 8 * half * layout.key_size, state[0], half, 1,
                    row + 8 * half < layout.value_size ? layout.key_size : 0);
  }
}

}  // namespace ferrule::shader
