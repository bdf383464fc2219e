// The chunks of a recurrence with a gate for each head. See chunked_recurrence.h.
#pragma once

#include "ferrule/gpu/chunked_recurrence.h"

namespace ferrule::shader {

/// For the additive rule and the delta rule.
template <typename T, int Rule, int Depth>
struct HeadChunk {
  using Layout = RecurrenceLayout;
  static constexpr int depth = Depth;
  static constexpr int blocks = chunk_length / 8;
  static constexpr bool is_delta = Rule == Layout::delta;

  struct Factors {
    /// D * Q K^T, and then F. The additive rule has no F, and its rates are in the others.
    ChunkSquare<T> squares[is_delta ? 2 : 1];
    float from_start[chunk_length];  ///< c.
    float to_end[chunk_length];      ///< D[last].
  };

  struct FactorsMemory {
    ChunkKeys<T, Depth> keys;
    float products[2 * chunk_length][chunk_length + 8];  ///< Q K^T, and below it K K^T.
    alignas(16) float lower[chunk_warps][chunk_length][chunk_length];
  };

  ChunkKeys<T, Depth> keys;
  FlashTile<T, chunk_length, chunk_rows> values;
  Factors factors;

  static FERRULE_FUNCTION void fetch_keys(ChunkKeys<T, Depth>& to, const RecurrenceInputs<T>& in,
                                          int start, const Layout& layout) {
    fetch_chunk(to.each[0], in.q, Layout::q, start, layout.key_size, layout);
    fetch_chunk(to.each[1], in.k, Layout::k, start, layout.key_size, layout);
  }
  FERRULE_FUNCTION void fetch_keys(const RecurrenceInputs<T>& in, int start, const Layout& layout) {
    fetch_keys(keys, in, start, layout);
  }

  /// A threadgroup takes a chunk of one key head, a warp one of its heads, and a lane a column.
  static FERRULE_FUNCTION void find_factors(Context context, FactorsMemory& memory,
                                            RecurrenceInputs<T> in, Factors* all,
                                            const Layout& layout) {
    const int chunks = chunks_of(layout);
    const int shares = (layout.heads_of_key + chunk_warps - 1) / chunk_warps;
    const int key_heads = layout.heads / layout.heads_of_key;
    const int key_head = blockIdx.x / shares % key_heads;
    const int chunk = blockIdx.x / shares / key_heads % chunks;
    const int64 item = blockIdx.x / shares / key_heads / chunks;
    const int warp = threadIdx.x / warp_size;
    const int j = flash_lane();
    const int own = blockIdx.x % shares * chunk_warps + warp;
    const int head = key_head * layout.heads_of_key + own;
    const int position = chunk * chunk_length + j;

    in.q += offset_in(layout, Layout::q, item, 0, key_head);
    in.k += offset_in(layout, Layout::k, item, 0, key_head);
    fetch_keys(memory.keys, in, chunk * chunk_length, layout);
    const bool exists = own < layout.heads_of_key && position < layout.length;
    const float gate =
        exists ? in.decay[offset_in(layout, Layout::decay, item, position, head)] : 1;
    const float rate = exists ? in.rate[offset_in(layout, Layout::rate, item, position, head)] : 0;
    finish_copies(context);
    ChunkSums sums = {};
    add_products(
        sums, [&](int, int column) { return memory.keys.both.left_operand(16 * warp, column); },
        memory.keys.each[1]);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      store_row<true>(memory.products[16 * warp + 8 * half + j / 4], sums[0], half, 1,
                      chunk_length);
    context.barrier();
    if (own >= layout.heads_of_key) return;

    Factors& out = all[(item * layout.heads + head) * chunks + chunk];
    const float scale = is_delta ? 1 : rate;
    float decay = 0;
    float from_start = 1;
#pragma unroll
    for (int i = 0; i < chunk_length; ++i) {
      const float gate_i = context.broadcast(gate, i);
      decay = i == j ? 1 : decay * gate_i;
      if (i <= j) from_start *= gate_i;
      out.squares[0].at[i][j] = narrow<T>(i >= j ? memory.products[i][j] * decay * scale : 0.0F);
      if constexpr (is_delta)
        memory.lower[warp][i][j] =
            context.broadcast(rate, i) * decay * memory.products[chunk_length + i][j];
    }
    out.from_start[j] = from_start;
    out.to_end[j] = decay * scale;
    context.warp_barrier();
    if constexpr (is_delta) solve_column(memory.lower[warp], rate, out.squares[1]);
  }

  /// Takes the warp's rows through the chunk.
  FERRULE_FUNCTION void advance(float (&state)[1][Depth / 8][4], ChunkSums& outputs) const {
    float recalled[1][is_delta ? 2 * blocks : blocks][4] = {};
    add_rounded_products(recalled, state, keys.both);
    ChunkSums targets;
    load_values(values, targets);
#pragma unroll
    for (int i = 0; i < 4 * blocks; ++i) {
      const float decay = factors.from_start[column_of_sum(i)];
      float& target = targets[0][i / 4][i % 4];
      if constexpr (is_delta)
        target = math::fma(-decay, recalled[0][blocks + i / 4][i % 4], target);
      outputs[0][i / 4][i % 4] = decay * recalled[0][i / 4][i % 4];
    }
    ChunkSums solved = {};
    if constexpr (is_delta) add_rounded_products(solved, targets, factors.squares[1]);
    ChunkSums& updates = is_delta ? solved : targets;
    add_rounded_products(outputs, updates, factors.squares[0]);
#pragma unroll
    for (int i = 0; i < 4 * blocks; ++i)
      updates[0][i / 4][i % 4] *= factors.to_end[column_of_sum(i)];
    const float decay = factors.from_start[chunk_length - 1];
#pragma unroll
    for (int i = 0; i < Depth / 2; ++i) state[0][i / 4][i % 4] *= decay;
    add_weighted_rows(state, updates, keys.each[1], 0);
  }
};

}  // namespace ferrule::shader
