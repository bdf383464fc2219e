// FlashAttention on the tensor cores. A warp keeps the online softmax of its queries in registers,
// while its threadgroup brings the keys and values past in tiles. Where that would leave the device
// idle, the grid's y takes the tiles in turns, and a second kernel merges the parts.
#pragma once

#include "ferrule/gpu/flash_scores.h"

namespace ferrule::shader {

/// A threadgroup's way through the keys: first the tiles that a survey does not hide, and then, if
/// some row needs them, the others.
template <typename Form, typename Tiling>
struct ForwardPass {
  const AttentionInputs<Form>& inputs;
  const AttentionParameters& sizes;
  const FlashParameters& flash;
  QueryRows rows;
  StoredRows<Form> k;
  StoredRows<Form> v;
  Survey<Form> survey;
  int end;
  TileWalk<(Form::arrays > 0)> walk = {};
  bool takes_skipped = false;
  float skipped = lowest<float>();  ///< The highest score that such a tile may have.

  FERRULE_FUNCTION void begin() {
    walk = {Reach<false>{sizes}.first(rows.query(0)) / Tiling::tile + int(blockIdx.y),
            (end + Tiling::tile - 1) / Tiling::tile, flash.parts};
  }

  /// -1 after the last.
  FERRULE_FUNCTION int next(Context context) {
    return walk.next(context, [&](int tile, uint32& active) {
      const Verdict verdict =
          survey.of_tile(rows.item, rows.first_head, rows.query(0), rows.last_query(Tiling::rows),
                         tile * Tiling::tile, min((tile + 1) * Tiling::tile, end) - 1);
      active = verdict.active;
      if (!(verdict.ceiling < flash.survey.hidden_score)) return !takes_skipped;
      skipped = fmaxf(skipped, verdict.ceiling);
      return takes_skipped && verdict.ceiling != lowest<float>();
    });
  }

  /// For the tile that `next` gave last.
  template <typename Arrays>
  FERRULE_FUNCTION void stage(Arrays& arrays, int tile) const {
    if (tile >= 0) stage_arrays(arrays, inputs, sizes, rows, tile * Tiling::tile, walk.active);
  }

  template <typename Arrays, int Blocks>
  FERRULE_FUNCTION void finish_scores(float (&scores)[Tiling::strips][Blocks][4], Arrays& arrays,
                                      int tile, uint32 active) const {
    float unwanted[Tiling::strips][Blocks][4] = {};
    take_steps<Tiling, false, 8>(scores, unwanted, arrays, sizes, active);
    Reach<false>{sizes}.template hide<Tiling>(
        scores, unwanted, [&](int row) { return rows.query(row); }, tile * Tiling::tile);
  }
};

template <typename Form, typename Tiling>
struct ForwardTiles {
  FlashTile<typename Form::T, Tiling::rows, Tiling::key_features> q;
  FlashTile<typename Form::T, Tiling::tile, Tiling::key_features> k;
  FlashTile<typename Form::T, Tiling::tile, Tiling::value_features> v;
  ArrayTiles<Form, Tiling::rows, Tiling::tile> arrays;

  template <typename Row>
  FERRULE_FUNCTION void fetch_queries(const Row& row, int count, int size) {
    q.template fetch<Form::is_aligned>(row, count, size);
  }

  /// Adds each tile of the pass to the online softmax. The first turn only fetches.
  template <typename Online>
  FERRULE_FUNCTION void visit(Context context, ForwardPass<Form, Tiling>& pass, Online& online) {
    constexpr int features = Tiling::value_features / Tiling::feature_warps;
    const bool is_idle = Tiling::first_row() >= pass.rows.count;
#pragma unroll 1
    for (int tile = -1;;) {
      float scores[Tiling::strips][Tiling::tile / 8][4] = {};
      if (tile >= 0) {
        finish_copies(context);
        v.fetch(pass.v, tile * Tiling::tile, pass.end);
      }
      if (tile >= 0 && !is_idle) {
        add_products(
            scores,
            [&](int s, int column) { return q.left_operand(Tiling::first_row() + 16 * s, column); },
            k);
        pass.finish_scores(scores, arrays, tile, pass.walk.active);
      }
      const int next = pass.next(context);
      if (tile >= 0) finish_copies(context);
      if (next >= 0) k.fetch(pass.k, next * Tiling::tile, pass.end);
      pass.stage(arrays, next);
      if (tile >= 0 && !is_idle) {
        online.weigh(context, scores);
        add_weighted_rows(online.sums, scores, v, Tiling::share() * features);
      }
      if ((tile = next) < 0) break;
    }
  }
};

/// A thread's part of its rows.
template <int Strips, int Features>
struct OnlineRows {
  float peaks[2 * Strips];
  float weights[2 * Strips];  ///< Of this thread's keys alone.
  float sums[Strips][Features][4];

  /// Turns the scores into weights.
  template <int Blocks>
  FERRULE_FUNCTION void weigh(Context context, float (&all)[Strips][Blocks][4]) {
#pragma unroll
    for (int r = 0; r < 2 * Strips; ++r) {
      auto& scores = all[r / 2];
      const int first = r % 2 * 2;
      float peak = peaks[r];
#pragma unroll
      for (int b = 0; b < Blocks; ++b)
        peak = fmaxf(peak, fmaxf(scores[b][first], scores[b][first + 1]));
      peak = fmaxf(peak, context.shuffle_xor(peak, 1));
      peak = fmaxf(peak, context.shuffle_xor(peak, 2));
      const float level = peak == lowest<float>() ? 0.0F : peak;
      const float factor = quick_exp2((peaks[r] - level) * log2_e);
      peaks[r] = peak;
      weights[r] *= factor;
#pragma unroll
      for (int i = first; i < first + 2; ++i) {
#pragma unroll
        for (int b = 0; b < Features; ++b) sums[r / 2][b][i] *= factor;
#pragma unroll
        for (int b = 0; b < Blocks; ++b)
          weights[r] += scores[b][i] = quick_exp2((scores[b][i] - level) * log2_e);
      }
    }
  }
};

/// What a row's sums are multiplied by.
template <bool IsLiteral>
FERRULE_FUNCTION float normalizer(float total) {
  return !IsLiteral && total == 0 ? 0.0F : 1 / total;
}

/// `row` counts (batch, heads, queries).
FERRULE_FUNCTION void store_logsumexp(float* logsumexp, int terms, int64 row, float peak,
                                      float total) {
  const float rest = total == 0 ? 0.0F : math::log(total);
  if (terms == 1) logsumexp[row] = peak + rest;
  if (terms == 2) store_vector(logsumexp + 2 * row, Vector<float, 2>{peak, rest});
}

/// For each row and part, `partials` has the sums, padded to an even number, the peak and the
/// weight.
FERRULE_FUNCTION int partial_floats(const AttentionParameters& sizes) {
  return (sizes.value_size + 1) / 2 * 2 + 2;
}

template <typename Form, typename Tiling, typename Online>
FERRULE_FUNCTION void store_rows(Context context, const Online& online, QueryRows rows,
                                 typename Form::T* out, float* logsumexp, float* partials,
                                 const AttentionParameters& sizes, const FlashParameters& flash) {
  const int feature = Tiling::share() * Tiling::value_features / Tiling::feature_warps;
  const bool leads = feature == 0 && flash_lane() % 4 == 0;
#pragma unroll
  for (int r = 0; r < 2 * Tiling::strips; ++r) {
    float total = online.weights[r] + context.shuffle_xor(online.weights[r], 1);
    total += context.shuffle_xor(total, 2);
    if (Tiling::row(r) >= rows.count) continue;
    const int head = rows.head(Tiling::row(r));
    const int query = rows.query(Tiling::row(r));
    const int64 row = (int64(rows.item) * sizes.heads + head) * sizes.queries + query;
    if (flash.parts > 1) {
      float* const own = partials + (row * flash.parts + blockIdx.y) * partial_floats(sizes);
      store_row<true>(own + feature, online.sums[r / 2], r % 2, 1, sizes.value_size - feature);
      if (leads)
        store_vector(own + partial_floats(sizes) - 2, Vector<float, 2>{online.peaks[r], total});
      continue;
    }
    if (leads)
      store_logsumexp(logsumexp, flash.survey.logsumexp_terms, row, online.peaks[r], total);
    const int64 place = (int64(rows.item) * sizes.queries + query) * sizes.heads + head;
    store_row<Form::is_aligned>(out + place * sizes.value_size + feature, online.sums[r / 2], r % 2,
                                normalizer<Form::is_literal>(total),
                                flash.has_result ? sizes.value_size - feature : 0);
  }
}

template <typename Form, typename Tiling, typename Tiles>
FERRULE_FUNCTION void flash_attention(Context context, Tiles& tiles,
                                      const AttentionInputs<Form>& inputs, const float* surveyed,
                                      typename Form::T* out, float* logsumexp, float* partials,
                                      const AttentionParameters& sizes,
                                      const FlashParameters& flash) {
  constexpr int strips = Tiling::strips;

  constexpr int features = Tiling::value_features / Tiling::feature_warps;
  const int heads = Tiling::packs ? flash.packed_heads : 1;
  // The last queries go first: under a causal mask they take longest.
  const FlashPlace place(sizes, flash.section, heads, true);
  const int first_row = place.block * Tiling::rows;
  const QueryRows rows = {place.item, place.head, heads, first_row,
                          sizes.queries * heads - first_row};
  tiles.fetch_queries(
      [&](int i) { return inputs.q + offset_of(sizes.q, rows.item, rows.head(i), rows.query(i)); },
      rows.count, sizes.key_size);

  OnlineRows<strips, features / 8> online = {};
#pragma unroll
  for (int r = 0; r < 2 * strips; ++r) {
    const bool has_sink = sizes.has_sinks && blockIdx.y == 0;
    online.peaks[r] = has_sink ? inputs.sinks[rows.head(Tiling::row(r))] : lowest<float>();
    online.weights[r] = online.peaks[r] != lowest<float>() && flash_lane() % 4 == 0 ? 1 : 0;
  }

  ForwardPass<Form, Tiling> pass = {
      inputs,
      sizes,
      flash,
      rows,
      stored_rows<false>(inputs, sizes, rows.item, place.head / sizes.sharing),
      stored_rows<true>(inputs, sizes, rows.item, place.head / sizes.sharing),
      Survey<Form>(context, surveyed, sizes, flash.survey),
      Reach<false>{sizes}.end(rows.last_query(Tiling::rows))};
#pragma unroll 1
  for (;; pass.takes_skipped = true) {
    pass.begin();
    tiles.visit(context, pass, online);
    if (Form::arrays == 0 || pass.takes_skipped) break;
    const float skipped = warp_maximum(context, pass.skipped);
    bool needs_them = false;
#pragma unroll
    for (int r = 0; r < 2 * strips; ++r) {
      needs_them |=
          Tiling::row(r) < rows.count && !(online.peaks[r] > skipped + flash.survey.negligible_gap);
    }
    if (skipped == lowest<float>() || !__syncthreads_or(needs_them)) break;
  }
  finish_own_copies();
  store_rows<Form, Tiling>(context, online, rows, out, logsumexp, partials, sizes, flash);
}

using PartSums = float[2 * warp_size / parts_for_thread][flash_threads];

/// A threadgroup takes some features of a row, and its y is over the parts.
template <typename T, bool IsLiteral>
FERRULE_FUNCTION void merge_parts(Context context, PartSums& sums, const float* partials, T* out,
                                  float* logsumexp, const AttentionParameters& sizes,
                                  const FlashParameters& flash) {
  const int row = blockIdx.x;
  const int feature = blockIdx.y * flash_threads + threadIdx.x;
  const int first = threadIdx.y * parts_for_thread;
  const int floats = partial_floats(sizes);
  partials += int64(row) * flash.parts * floats;
  float terms[parts_for_thread];
#pragma unroll
  for (int i = 0; i < parts_for_thread; ++i) {
    const bool exists = first + i < flash.parts && feature < sizes.value_size;
    terms[i] = exists ? partials[(first + i) * floats + feature] : 0.0F;
  }
  // Each lane has the peak and the weight of two parts.
  Vector<float, 2> parts[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int part = i * warp_size + flash_lane();
    parts[i] = part < flash.parts ? load_vector<2>(partials + (part + 1) * floats - 2)
                                  : Vector<float, 2>{lowest<float>(), 0};
  }
  const float peak = warp_maximum(context, fmaxf(parts[0].lanes[0], parts[1].lanes[0]));
  const float level = peak == lowest<float>() ? 0.0F : peak;
  const float factors[] = {math::exp(parts[0].lanes[0] - level),
                           math::exp(parts[1].lanes[0] - level)};
  float total = factors[0] * parts[0].lanes[1] + factors[1] * parts[1].lanes[1];
  for (int mask = 1; mask < warp_size; mask *= 2) total += context.shuffle_xor(total, mask);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < parts_for_thread; ++i) {
    const float factor = first < warp_size ? factors[0] : factors[1];
    sum = math::fma(__shfl_sync(0xffffffff, factor, (first + i) % warp_size), terms[i], sum);
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  context.barrier();
  if (threadIdx.y != 0) return;
  for (int other = 1; other < blockDim.y; ++other) sum += sums[other][threadIdx.x];
  if (feature == 0) store_logsumexp(logsumexp, flash.survey.logsumexp_terms, row, peak, total);
  const int head = row / sizes.queries;
  const int64 place =
      (int64(head / sizes.heads) * sizes.queries + row % sizes.queries) * sizes.heads +
      head % sizes.heads;
  if (flash.has_result && feature < sizes.value_size)
    out[place * sizes.value_size + feature] = narrow<T>(sum * normalizer<IsLiteral>(total));
}

}  // namespace ferrule::shader
