// The chunks of a recurrence with a gate for each channel. See chunked_recurrence.h.
//
// c and D now lie inside the sums over the channels. So they are folded into copies of the vectors,
// and the products of two positions are found without the tensor cores. The low-rank rule *writes*
// twice: V by the keys, and by b what it recalls, R = F (c A S^T + (D * A K^T) V).
#pragma once

#include "ferrule/gpu/chunked_recurrence.h"

namespace ferrule::shader {

template <typename T, int Rule, int Depth>
struct ChannelChunk {
  using Layout = RecurrenceLayout;
  static constexpr int depth = Depth;
  static constexpr int blocks = chunk_length / 8;
  static constexpr bool is_delta = Rule == Layout::delta;
  static constexpr bool is_low_rank = Rule == Layout::low_rank;
  static constexpr bool recalls = is_delta || is_low_rank;
  static constexpr int writes = is_low_rank ? 2 : 1;
  static_assert(Depth <= Layout::threads);

  struct Factors {
    ChunkKeys<T, Depth> keys;                           ///< c Q, and c K or c A.
    FlashTile<T, chunk_length, Depth> written[writes];  ///< D[last] K, and D[last] B.
    ChunkSquare<T> scores[writes];                      ///< D * Q K^T, and D * Q B^T.
    ChunkSquare<T> solvers[writes];                     ///< The last is F, after any D * A K^T.
    float decay[Depth];                                 ///< c[last].
  };

  struct FactorsMemory {
    alignas(16) float vectors[2][chunk_length][Depth];  ///< Q, and K or A.
    float gates[chunk_length][Depth];
    /// Each warp's share of the products with those two.
    float products[chunk_warps][2][chunk_length][chunk_length];
  };

  FlashTile<T, chunk_length, chunk_rows> values;
  Factors factors;

  FERRULE_FUNCTION void fetch_keys(const RecurrenceInputs<T>&, int, const Layout&) {}

  /// A thread takes a channel down the chunk. The inputs lead to the chunk's first position.
  static FERRULE_FUNCTION void scale_keys(FactorsMemory& memory, const RecurrenceInputs<T>& in,
                                          int positions, Factors& out, const Layout& layout) {
    const int column = threadIdx.x;
    const T* const probes = is_low_rank ? in.a : in.k;
    const int64 step = layout.strides[is_low_rank ? Layout::a : Layout::k].position;
    const int count = column < layout.key_size ? positions : 0;
    const auto query =
        load_lanes<chunk_length>(in.q, int64(column), layout.strides[Layout::q].position, count);
    const auto probe = load_lanes<chunk_length>(probes, int64(column), step, recalls ? count : 0);
    const auto gates = load_lanes<chunk_length>(in.decay, int64(column),
                                                layout.strides[Layout::decay].position, count);
    float decay = 1;
#pragma unroll
    for (int i = 0; i < chunk_length; ++i) {
      const float before = decay;
      decay *= memory.gates[i][column] = i < count ? gates.get(i) : 1;
      memory.vectors[0][i][column] = query.wide(i);
      memory.vectors[1][i][column] = probe.wide(i);
      out.keys.each[0].at[i][column] = narrow<T>(query.wide(i) * decay);
      out.keys.each[1].at[i][column] = narrow<T>(probe.wide(i) * (is_low_rank ? before : decay));
    }
    out.decay[column] = decay;
  }

  /// A lane lets one position's vector decay through the later ones, in the warp's share of the
  /// channels. `size` is 0 if there is no such position.
  static FERRULE_FUNCTION void multiply_pairs(FactorsMemory& memory, const T* vector, int size,
                                              float scale,
                                              FlashTile<T, chunk_length, Depth>& written) {
    constexpr int share = Depth / chunk_warps;
    const int warp = threadIdx.x / warp_size;
    const int j = flash_lane();
    Vector<float, 4> own[share / 4];
#pragma unroll
    for (int p = 0; p < share / 4; ++p) {
      const Vector<T, 4> piece = load_piece<true>(vector, warp * share + 4 * p, size);
#pragma unroll
      for (int c = 0; c < 4; ++c) own[p].lanes[c] = scale * piece.wide(c);
    }
#pragma unroll 2
    for (int i = 0; i < chunk_length; ++i) {
      float score = 0;
      float recalled = 0;
#pragma unroll
      for (int p = 0; p < share / 4; ++p) {
        const int column = warp * share + 4 * p;
        const Vector<float, 4> gates = load_vector<4>(&memory.gates[i][column]);
        const Vector<float, 4> query = load_vector<4>(&memory.vectors[0][i][column]);
        const Vector<float, 4> probe = load_vector<4>(&memory.vectors[1][i][column]);
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          float& value = own[p].lanes[c];
          if constexpr (is_low_rank) recalled = math::fma(probe.lanes[c], value, recalled);
          if (i > j) value *= gates.lanes[c];
          if constexpr (is_delta) recalled = math::fma(probe.lanes[c], value, recalled);
          score = math::fma(query.lanes[c], value, score);
        }
      }
      memory.products[warp][0][i][j] = i >= j ? score : 0;
      memory.products[warp][1][i][j] = i > j ? recalled : 0;
    }
#pragma unroll
    for (int p = 0; p < share / 4; ++p)
      store_vector(&written.at[j][warp * share + 4 * p], narrow<T>(own[p]));
  }

  /// A threadgroup takes a chunk of one head.
  static FERRULE_FUNCTION void find_factors(Context context, FactorsMemory& memory,
                                            RecurrenceInputs<T> in, Factors* all,
                                            const Layout& layout) {
    const int start = blockIdx.x % chunks_of(layout) * chunk_length;
    const int head = blockIdx.x / chunks_of(layout) % layout.heads;
    const int64 item = blockIdx.x / chunks_of(layout) / layout.heads;
    const int key_head = head / layout.heads_of_key;
    const int j = flash_lane();
    const bool exists = start + j < layout.length;
    const float rate = exists ? in.rate[offset_in(layout, Layout::rate, item, start + j, head)] : 0;
    const T* const written[2] = {in.k + offset_in(layout, Layout::k, item, start + j, key_head),
                                 in.b + offset_in(layout, Layout::b, item, start + j, key_head)};
    in.q += offset_in(layout, Layout::q, item, start, key_head);
    in.k += offset_in(layout, Layout::k, item, start, key_head);
    in.a += offset_in(layout, Layout::a, item, start, key_head);
    in.decay += offset_in(layout, Layout::decay, item, start, head);
    Factors& out = all[blockIdx.x];
    if (threadIdx.x < Depth) scale_keys(memory, in, layout.length - start, out, layout);
    auto& lower = memory.products[0][1];
#pragma unroll
    for (int w = 0; w < writes; ++w) {
      context.barrier();
      multiply_pairs(memory, written[w], exists ? layout.key_size : 0,
                     is_delta || w == 1 ? 1 : rate, out.written[w]);
      context.barrier();
      for (int i = threadIdx.x / warp_size; i < chunk_length; i += chunk_warps) {
        float sums[2] = {};
#pragma unroll
        for (int m = 0; m < 2 * chunk_warps; ++m)
          sums[m % 2] += memory.products[m / 2][m % 2][i][j];
        out.scores[w].at[i][j] = narrow<T>(sums[0]);
        if (w + 1 < writes) out.solvers[w].at[i][j] = narrow<T>(sums[1]);
        lower[i][j] = sums[1] * (is_delta ? context.broadcast(rate, i) : -1);
      }
    }
    context.barrier();
    if (recalls && threadIdx.x < warp_size)
      solve_column(lower, is_delta ? rate : 1, out.solvers[writes - 1]);
  }

  /// Takes the warp's rows through the chunk.
  FERRULE_FUNCTION void advance(float (&state)[1][Depth / 8][4], ChunkSums& outputs) const {
    float recalled[1][recalls ? 2 * blocks : blocks][4] = {};
    add_rounded_products(recalled, state, factors.keys.both);
    ChunkSums given;
    ChunkSums targets;
    load_values(values, given);
#pragma unroll
    for (int i = 0; i < 4 * blocks; ++i) {
      outputs[0][i / 4][i % 4] = recalled[0][i / 4][i % 4];
      if constexpr (recalls) {
        const float own = recalled[0][blocks + i / 4][i % 4];
        targets[0][i / 4][i % 4] = is_delta ? given[0][i / 4][i % 4] - own : own;
      }
    }
#pragma unroll
    for (int i = 0; i < Depth / 2; ++i) state[0][i / 4][i % 4] *= factors.decay[column_of_sum(i)];
    const auto write = [&](const ChunkSums& updates, int w) {
      add_rounded_products(outputs, updates, factors.scores[w]);
      add_weighted_rows(state, updates, factors.written[w], 0);
    };
    if constexpr (is_low_rank) add_rounded_products(targets, given, factors.solvers[0]);
    if constexpr (!is_delta) write(given, 0);
    if constexpr (recalls) {
      ChunkSums solved = {};
      add_rounded_products(solved, targets, factors.solvers[writes - 1]);
      write(solved, writes - 1);
    }
  }
};

}  // namespace ferrule::shader
