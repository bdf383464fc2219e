// The backward pass of FlashAttention on the tensor cores. One kernel gives the gradients of a
// block of queries, another those of a block of keys and their values, and a third that of a tile
// of a bias. Each makes the weights again from the logsumexp. So nothing is summed across
// threadgroups, and the results repeat exactly.
#pragma once

#include "ferrule/gpu/flash_scores.h"

namespace ferrule::shader {

/// Of one query.
struct alignas(16) RowStatistics {
  float peak;
  float rest;  ///< Of its logsumexp, to base 2.
  float mean;  ///< Of its weights' gradients, which is its result times its cotangent.
};

/// Eight threads take a row. With sinks, it also stores the terms of their gradient.
template <typename Form>
FERRULE_FUNCTION void find_statistics(Context context, NothingShared&,
                                      const AttentionInputs<Form>& inputs,
                                      const typename Form::T* cotangent,
                                      const typename Form::T* result, const float* logsumexp,
                                      RowStatistics* statistics, typename Form::T* out,
                                      const AttentionParameters& sizes,
                                      const FlashParameters& flash) {
  const int rows = sizes.batch * sizes.heads * sizes.queries;
  const int own = blockIdx.x * (blockDim.x / 8) + threadIdx.x / 8;
  const int place = min(own, rows - 1);
  const int head = place % sizes.heads;
  const int query = place / sizes.heads % sizes.queries;
  const int item = place / sizes.heads / sizes.queries;
  cotangent += offset_of(flash.cotangent, item, head, query);
  result += int64(place) * sizes.value_size;
  float mean = 0;
  for (int f = threadIdx.x % 8 * attention_lanes; f < sizes.value_size; f += 8 * attention_lanes) {
    const auto a = load_features<Form::is_aligned>(cotangent + f, sizes.value_size - f);
    const auto b = load_features<Form::is_aligned>(result + f, sizes.value_size - f);
#pragma unroll
    for (int i = 0; i < attention_lanes; ++i) mean = math::fma(a.wide(i), b.wide(i), mean);
  }
  for (int mask = 1; mask < 8; mask *= 2) mean += context.shuffle_xor(mean, mask);
  if (own >= rows) return;

  const int64 term = int64(head) * sizes.queries + query;
  const int64 row = int64(item) * sizes.heads * sizes.queries + term;
  const int terms = flash.survey.logsumexp_terms;
  const bool is_empty = !Form::is_literal && logsumexp[row * terms] == lowest<float>();
  const float peak = is_empty ? highest<float>() : logsumexp[row * terms];
  const float rest = terms == 2 ? logsumexp[2 * row + 1] : 0.0F;
  const int lane = threadIdx.x % 8;
  if (lane == 0) statistics[row] = {peak, rest * log2_e, mean};
  if (!sizes.has_sinks || !flash.has_result) return;
  const bool pads = term + 1 == int64(sizes.heads) * sizes.queries &&
                    flash.sinks + term + lane < flash.packed_size;
  if (lane == 0 || pads) {
    out[item * flash.packed_size + flash.sinks + term + lane] = narrow<typename Form::T>(
        lane == 0 ? -math::exp(inputs.sinks[head] - peak - rest) * mean : 0.0F);
  }
}

/// Queries and their cotangents, or keys and their values.
template <typename Form, typename Tiling, int Rows>
struct SideTiles {
  FlashTile<typename Form::T, Rows, Tiling::key_features> first;
  FlashTile<typename Form::T, Rows, Tiling::value_features> second;
  RowStatistics statistics[Rows];  ///< Of queries.
};

/// With `ByKey` the threadgroup's own rows are keys. The other side has two buffers.
template <typename Form, typename Tiling, bool ByKey>
struct BackwardTiles {
  SideTiles<Form, Tiling, Tiling::rows> own;
  SideTiles<Form, Tiling, Tiling::tile> other[2];
  ArrayTiles<Form, ByKey ? Tiling::tile : Tiling::rows, ByKey ? Tiling::rows : Tiling::tile>
      arrays[2];
};

template <typename Form>
struct BackwardInputs {
  const AttentionInputs<Form>& forward;
  const typename Form::T* cotangent;
  const RowStatistics* statistics;
  const AttentionParameters& sizes;
  const FlashParameters& flash;

  FERRULE_FUNCTION QueryRows queries(int item, int head, int first) const {
    return {item, head, 1, first, sizes.queries - first};
  }

  template <typename Tiling, int Rows>
  FERRULE_FUNCTION void fetch_queries(SideTiles<Form, Tiling, Rows>& tiles, QueryRows rows) const {
    const auto* const q = forward.q + offset_of(sizes.q, rows.item, rows.first_head, rows.first);
    const auto* const given =
        cotangent + offset_of(flash.cotangent, rows.item, rows.first_head, rows.first);
    tiles.first.template fetch<Form::is_aligned>([&](int i) { return q + i * sizes.q[2]; },
                                                 rows.count, sizes.key_size);
    tiles.second.template fetch<Form::is_aligned>(
        [&](int i) { return given + i * flash.cotangent[2]; }, rows.count, sizes.value_size);
    const int64 first =
        (int64(rows.item) * sizes.heads + rows.first_head) * sizes.queries + rows.first;
    if (threadIdx.x < Rows)
      start_copy(&tiles.statistics[threadIdx.x], statistics + first + threadIdx.x,
                 threadIdx.x < rows.count);
  }

  template <typename Tiling, int Rows>
  FERRULE_FUNCTION void fetch_keys(SideTiles<Form, Tiling, Rows>& tiles, int item, int head,
                                   int first, int end) const {
    tiles.first.fetch(stored_rows<false>(forward, sizes, item, head / sizes.sharing), first, end);
    tiles.second.fetch(stored_rows<true>(forward, sizes, item, head / sizes.sharing), first, end);
  }
};

/// A warp's part of one tile.
template <typename Tiling>
struct TileGradients {
  static constexpr int strips = Tiling::strips;
  static constexpr int blocks = Tiling::tile / 8;

  float weights[strips][blocks][4] = {};
  float of_scores[strips][blocks][4] = {};  ///< As they are before step `FirstSlope`.

  template <int FirstSlope, typename Form, bool ByKey>
  FERRULE_FUNCTION void find(BackwardTiles<Form, Tiling, ByKey>& tiles, int buffer,
                             const AttentionParameters& sizes, int first_own, int first_other,
                             uint32 active) {
    const auto& other = tiles.other[buffer];
    const auto operands_of = [](const auto& tile) {
      return [&](int s, int column) {
        return tile.left_operand(Tiling::first_row() + 16 * s, column);
      };
    };
    const auto statistics = [&](int i) -> const RowStatistics& {
      return ByKey ? other.statistics[i / 4 % blocks * 8 + flash_lane() % 4 * 2 + i % 2]
                   : tiles.own.statistics[Tiling::row(i / 4 / blocks * 2 + i % 4 / 2)];
    };
    const auto element = [](auto& all, int i) -> float& {
      return all[i / 4 / blocks][i / 4 % blocks][i % 4];
    };
    add_products(weights, operands_of(tiles.own.first), other.first);
    add_products(of_scores, operands_of(tiles.own.second), other.second);
#pragma unroll
    for (int i = 0; i < 4 * strips * blocks; ++i) element(of_scores, i) -= statistics(i).mean;
    take_steps<Tiling, ByKey, FirstSlope>(weights, of_scores, tiles.arrays[buffer], sizes, active);
    Reach<ByKey>{sizes}.template hide<Tiling>(
        weights, of_scores, [&](int row) { return first_own + row; }, first_other);
#pragma unroll
    for (int i = 0; i < 4 * strips * blocks; ++i) {
      float& weight = element(weights, i);
      weight = quick_exp2(math::fma(weight - statistics(i).peak, log2_e, -statistics(i).rest));
      element(of_scores, i) *= weight;
    }
  }
};

template <typename Form, typename Tiling, bool ByKey>
FERRULE_FUNCTION void flash_gradients(Context context, BackwardTiles<Form, Tiling, ByKey>& tiles,
                                      const BackwardInputs<Form>& inputs, const float* surveyed,
                                      typename Form::T* out) {
  constexpr int key_share = Tiling::key_features / Tiling::feature_warps;
  constexpr int value_share = Tiling::value_features / Tiling::feature_warps;
  const AttentionParameters& sizes = inputs.sizes;
  const FlashParameters& flash = inputs.flash;
  // Under a causal mask the first keys take longest, and the last queries.
  const int heads = ByKey ? sizes.sharing : 1;
  const FlashPlace place(sizes, flash.section, heads, !ByKey);
  const int first = place.block * Tiling::rows;
  const int count = min((ByKey ? sizes.keys : sizes.queries) - first, Tiling::rows);
  const Reach<ByKey> reach = {sizes};
  const int end = reach.end(first + count - 1);
  const int first_tile = reach.first(first) / Tiling::tile;
  const int tiles_of_head = max((end + Tiling::tile - 1) / Tiling::tile - first_tile, 0);
  const auto head_of = [&](int turn) { return place.head + (ByKey ? turn / tiles_of_head : 0); };
  const auto start_of = [&](int turn) {
    return (first_tile + (ByKey ? turn % tiles_of_head : turn)) * Tiling::tile;
  };
  if constexpr (ByKey) {
    inputs.fetch_keys(tiles.own, place.item, place.head, first, sizes.keys);
  } else {
    inputs.fetch_queries(tiles.own, inputs.queries(place.item, place.head, first));
  }

  const Survey<Form> survey(context, surveyed, sizes, flash.survey);
  const auto judge = [&](int turn, uint32& active) {
    const int start = start_of(turn);
    const int last = min(start + Tiling::tile, end) - 1;
    const Verdict verdict =
        ByKey ? survey.of_tile(place.item, head_of(turn), start, last, first, first + count - 1)
              : survey.of_tile(place.item, place.head, first, first + count - 1, start, last);
    active = verdict.active;
    return !(verdict.ceiling < survey.lowest_peak - flash.survey.negligible_gap);
  };
  TileWalk<(Form::arrays > 0)> walk = {0, heads * tiles_of_head, 1};
  float of_first[Tiling::strips][key_share / 8][4] = {};
  float of_values[Tiling::strips][value_share / 8][4] = {};
  // The first turn only fetches.
#pragma unroll 1
  for (int turn = -1, buffer = 0;; buffer ^= 1) {
    const uint32 active = walk.active;
    const int next = walk.next(context, judge);
    if (turn >= 0) finish_copies(context);
    if (next >= 0) {
      const QueryRows rows =
          inputs.queries(place.item, head_of(next), ByKey ? start_of(next) : first);
      if constexpr (ByKey) {
        inputs.fetch_queries(tiles.other[buffer ^ 1], rows);
      } else {
        inputs.fetch_keys(tiles.other[buffer ^ 1], place.item, place.head, start_of(next), end);
      }
      stage_arrays(tiles.arrays[buffer ^ 1], inputs.forward, sizes, rows,
                   ByKey ? first : start_of(next), walk.active);
    }
    if (turn >= 0 && Tiling::first_row() < count) {
      TileGradients<Tiling> tile;
      tile.template find<0>(tiles, buffer, sizes, first, start_of(turn), active);
      add_weighted_rows(of_first, tile.of_scores, tiles.other[buffer].first,
                        Tiling::share() * key_share);
      if constexpr (ByKey)
        add_weighted_rows(of_values, tile.weights, tiles.other[buffer].second,
                          Tiling::share() * value_share);
    }
    if ((turn = next) < 0) break;
  }
  finish_own_copies();

  const auto store = [&](int operand, const auto& sums, int share, int size, float factor) {
#pragma unroll
    for (int r = 0; r < 2 * Tiling::strips; ++r) {
      const int64 row = place.item * flash.packed_size + flash.first[operand] +
                        (first + Tiling::row(r)) * flash.position_step[operand] +
                        int64(place.head / heads) * size;
      const int feature = Tiling::share() * share;
      store_row<Form::is_aligned>(out + row + feature, sums[r / 2], r % 2, factor,
                                  Tiling::row(r) < count ? size - feature : 0);
    }
  };
  store(ByKey ? 1 : 0, of_first, key_share, sizes.key_size, sizes.scale);
  if constexpr (ByKey) store(2, of_values, value_share, sizes.value_size, 1);
}

/// The grid's x is over the tiles of the result, and its y takes the items that share one in turns.
/// With several such parts, each has a float32 result in `partials`.
template <int Step, typename Form, typename Tiling>
FERRULE_FUNCTION void flash_bias_gradient(Context context,
                                          BackwardTiles<Form, Tiling, false>& tiles,
                                          const BackwardInputs<Form>& inputs, uint8* out,
                                          float* partials) {
  const AttentionParameters& sizes = inputs.sizes;
  const int items = sizes.arrays[arrays_before(Form::steps, Step)].items;
  const int key_tiles = (sizes.keys + Tiling::tile - 1) / Tiling::tile;
  const int query_tiles = (sizes.queries + Tiling::rows - 1) / Tiling::rows;
  const int first_key = blockIdx.x % key_tiles * Tiling::tile;
  const int first_query = blockIdx.x / key_tiles % query_tiles * Tiling::rows;
  const int matrix = blockIdx.x / key_tiles / query_tiles;
  const int head = matrix % sizes.heads;
  float sums[Tiling::strips][Tiling::tile / 8][4] = {};
#pragma unroll 1
  for (int item = matrix / sizes.heads + blockIdx.y * items; item < sizes.batch;
       item += gridDim.y * items) {
    const QueryRows rows = inputs.queries(item, head, first_query);
    context.barrier();
    inputs.fetch_queries(tiles.own, rows);
    inputs.fetch_keys(tiles.other[0], item, head, first_key, sizes.keys);
    stage_arrays(tiles.arrays[0], inputs.forward, sizes, rows, first_key, ~0U);
    finish_copies(context);
    TileGradients<Tiling> tile;
    tile.template find<Step + 1>(tiles, 0, sizes, first_query, first_key, ~0U);
#pragma unroll
    for (int i = 0; i < Tiling::strips * Tiling::tile / 2; ++i) {
      constexpr int each = Tiling::tile / 2;
      sums[i / each][i % each / 4][i % 4] += tile.of_scores[i / each][i % each / 4][i % 4];
    }
  }
#pragma unroll
  for (int r = 0; r < 2 * Tiling::strips; ++r) {
    const int query = first_query + Tiling::row(r);
    if (query >= sizes.queries || Tiling::share() != 0) continue;
    const int64 place =
        ((int64(blockIdx.y) * items * sizes.heads + matrix) * sizes.queries + query) * sizes.keys +
        first_key;
    using Bias = ArrayElement<Form, step_kind(Form::steps, Step)>;
    if (gridDim.y > 1) {
      store_row<false>(partials + place, sums[r / 2], r % 2, 1, sizes.keys - first_key);
    } else {
      store_row<false>(reinterpret_cast<Bias*>(out) + place, sums[r / 2], r % 2, 1,
                       sizes.keys - first_key);
    }
  }
}

template <typename T>
FERRULE_FUNCTION void sum_parts(NothingShared&, const float* partials, T* out, PartSizes sizes) {
  const int64 place = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (place >= sizes.elements) return;
  float sum = 0;
#pragma unroll 16
  for (int part = 0; part < sizes.parts; ++part) sum += partials[part * sizes.elements + place];
  out[place] = narrow<T>(sum);
}

}  // namespace ferrule::shader
