// FlashAttention on the tensor cores. A warp takes 16 queries, and keeps their online softmax in
// registers while its threadgroup brings the keys and values past in tiles.
#pragma once

#include "ferrule/gpu/attention.h"
#include "ferrule/gpu/tensor_cores.h"

namespace ferrule::shader {

constexpr int flash_attention_threads = 128;

template <typename T, int Features>
struct AttentionTiles {
  static constexpr int keys = Features > 128 ? 32 : 64;
  /// The padding puts the rows of a block into different banks.
  using Tile = T[keys][Features + 8];

  alignas(16) Tile k;
  alignas(16) Tile v;
  alignas(8) float biases[keys];  ///< Of a mask that is the same for all queries.

  static FERRULE_FUNCTION void fetch(Context context, Tile& tile, const T* rows, int64 stride,
                                     int count, int size) {
    constexpr int pieces = Features / 8;
#pragma unroll
    for (int i = 0; i < keys * pieces; i += flash_attention_threads) {
      const int row = (i + context.thread_index().x) / pieces;
      const int column = (i + context.thread_index().x) % pieces * 8;
      const bool exists = row < count && column < size;
      start_copy(&tile[row][column], exists ? rows + row * stride + column : rows, exists);
    }
  }
};

/// A thread's part of two rows, 8 apart.
template <int Features>
struct OnlineRows {
  static constexpr float log2_e = 1.44269504F;

  float peaks[2];
  float weights[2];  ///< Of this thread's keys alone.
  float sums[Features / 8][4];

  /// Turns the scores into weights.
  template <int Blocks>
  FERRULE_FUNCTION void weigh(Context context, float (&scores)[Blocks][4]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = peaks[r];
#pragma unroll
      for (int b = 0; b < Blocks; ++b)
        peak = fmaxf(peak, fmaxf(scores[b][2 * r], scores[b][2 * r + 1]));
      peak = fmaxf(peak, context.shuffle_xor(peak, 1));
      peak = fmaxf(peak, context.shuffle_xor(peak, 2));
      const float level = peak == lowest<float>() ? 0.0F : peak;
      const float factor = quick_exp2((peaks[r] - level) * log2_e);
      peaks[r] = peak;
      weights[r] *= factor;
#pragma unroll
      for (int i = 2 * r; i < 2 * r + 2; ++i) {
#pragma unroll
        for (int b = 0; b < Features / 8; ++b) sums[b][i] *= factor;
#pragma unroll
        for (int b = 0; b < Blocks; ++b)
          weights[r] += scores[b][i] = quick_exp2((scores[b][i] - level) * log2_e);
      }
    }
  }
};

template <typename T, int Features>
FERRULE_FUNCTION void flash_attention(Context context, AttentionTiles<T, Features>& tiles,
                                      const T* q, const T* k, const T* v, const uint8* mask,
                                      const float* sinks, T* out,
                                      const FlashAttentionParameters& sizes) {
  constexpr int tile_keys = AttentionTiles<T, Features>::keys;
  constexpr int tile_queries = flash_attention_threads / 2;
  const int lane = context.thread_index().x % 32;
  const int column = lane % 4 * 2;
  // The last queries go first: under a causal mask they take longest.
  const int all_heads = context.grid_size().x / ((sizes.queries + tile_queries - 1) / tile_queries);
  const int first_query =
      (context.grid_size().x - 1 - context.group_index().x) / all_heads * tile_queries;
  const int item = context.group_index().x % all_heads / sizes.heads;
  const int head = context.group_index().x % sizes.heads;
  const int query = first_query + context.thread_index().x / 32 * 16 + lane / 4;
  const int key_head = head / sizes.heads_for_each_key_head;
  q += item * sizes.q[0] + head * sizes.q[1];
  k += item * sizes.k[0] + key_head * sizes.k[1];
  v += item * sizes.v[0] + key_head * sizes.v[1];
  // Query i sees the keys before i + reach.
  const int reach = sizes.masking == Masking::Causal ? sizes.keys - sizes.queries + 1 : sizes.keys;
  const int end = min(sizes.keys, first_query + tile_queries - 1 + reach);
  if (end > 0) tiles.fetch(context, tiles.k, k, sizes.k[2], end, sizes.key_size);

  Fragment queries[Features / 16];
#pragma unroll
  for (int i = 0; i < Features / 4; ++i) {
    const int row = query + i % 2 * 8;
    const int feature = i / 2 * 8 + column;
    queries[i / 4].blocks[i % 4] =
        row < sizes.queries && feature < sizes.key_size
            ? *reinterpret_cast<const uint32*>(q + row * sizes.q[2] + feature)
            : 0;
  }
  const float sink = sizes.has_sinks ? sinks[head] : lowest<float>();
  const float sink_weight = sink != lowest<float>() && column == 0 ? 1.0F : 0.0F;
  OnlineRows<Features> rows = {{sink, sink}, {sink_weight, sink_weight}, {}};

  mask += (item * sizes.mask[0] + head * sizes.mask[1]) *
          (sizes.masking == Masking::Additive ? sizeof(T) : 1);
  const bool masks_keys = sizes.masking >= Masking::Boolean && sizes.mask[2] == 0;

#pragma unroll 1
  for (int first = 0; first < end; first += tile_keys) {
    const int own_key = first + context.thread_index().x;
    float own_bias = lowest<float>();
    if (masks_keys && own_key < min(end, first + tile_keys))
      own_bias = load_bias<T>(mask, own_key * sizes.mask[3], sizes.masking);
    finish_copies(context);
    tiles.fetch(context, tiles.v, v + first * sizes.v[2], sizes.v[2], end - first,
                sizes.value_size);
    float scores[tile_keys / 8][4] = {};
#pragma unroll
    for (int f = 0; f < Features / 16; ++f) {
#pragma unroll
      for (int b = 0; b < tile_keys / 8; b += 2) {
        const Fragment keys =
            load_fragment(&tiles.k[8 * b + lane % 8 + lane / 16 * 8][16 * f + (lane & 8)]);
        multiply_add<T>(scores[b], queries[f], keys, 0);
        multiply_add<T>(scores[b + 1], queries[f], keys, 2);
      }
    }
    if (masks_keys && own_key < first + tile_keys) tiles.biases[own_key - first] = own_bias;
    finish_copies(context);
    const int next = first + tile_keys;
    if (next < end)
      tiles.fetch(context, tiles.k, k + next * sizes.k[2], sizes.k[2], end - next, sizes.key_size);

#pragma unroll
    for (int i = 0; i < tile_keys / 2; ++i) scores[i / 4][i % 4] *= sizes.scale;
    if (masks_keys) {
#pragma unroll
      for (int b = 0; b < tile_keys / 8; ++b) {
        const auto biases = load_vector<2>(&tiles.biases[8 * b + column]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float bias = biases.lanes[i % 2];
          scores[b][i] = bias == lowest<float>() ? bias : scores[b][i] + bias;
        }
      }
    } else if (sizes.masking >= Masking::Boolean || next > min(sizes.keys, first_query + reach)) {
#pragma unroll
      for (int i = 0; i < tile_keys / 2; ++i) {
        const int row = query + (i & 2) * 4;
        const int key = first + i / 4 * 8 + column + i % 2;
        const int64 place = row * sizes.mask[2] + key * sizes.mask[3];
        const float bias = row < sizes.queries && key < min(sizes.keys, row + reach)
                               ? load_bias<T>(mask, place, sizes.masking)
                               : lowest<float>();
        scores[i / 4][i % 4] = bias == lowest<float>() ? bias : scores[i / 4][i % 4] + bias;
      }
    }
    rows.weigh(context, scores);
#pragma unroll
    for (int b = 0; b < tile_keys / 8; b += 2) {
      Fragment weights;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        weights.blocks[i] =
            Pair<T>::make(scores[b + i / 2][i % 2 * 2], scores[b + i / 2][i % 2 * 2 + 1]);
#pragma unroll
      for (int f = 0; f < Features / 8; f += 2) {
        const Fragment values =
            load_transposed_fragment(&tiles.v[8 * b + lane % 16][8 * f + lane / 16 * 8]);
        multiply_add<T>(rows.sums[f], weights, values, 0);
        multiply_add<T>(rows.sums[f + 1], weights, values, 2);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float total = rows.weights[r] + context.shuffle_xor(rows.weights[r], 1);
    total += context.shuffle_xor(total, 2);
    const float factor = total == 0 ? 0.0F : 1 / total;
    T* row = out + ((int64(item) * sizes.queries + query + 8 * r) * sizes.heads + head) *
                       sizes.value_size;
#pragma unroll
    for (int f = 0; f < Features / 8; ++f) {
      if (query + 8 * r < sizes.queries && 8 * f < sizes.value_size)
        *reinterpret_cast<uint32*>(row + 8 * f + column) =
            Pair<T>::make(rows.sums[f][2 * r] * factor, rows.sums[f][2 * r + 1] * factor);
    }
  }
}

}  // namespace ferrule::shader
