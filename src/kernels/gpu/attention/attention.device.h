// Attention with a threadgroup for each query, which suits a few queries and any number of keys.
//
// The `Width` threads along x share a key, each with 8 of its features. Those along y take
// different keys and keep an online softmax each, and are combined at the end.
#pragma once

#include "ferrule/gpu/ops.h"
#include "ferrule/gpu/team.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// The walk is over (head of its group, key head, query, batch), as the output is.
struct AttentionLaunch {
  enum : int { q, k, v, mask, query, operands };

  AttentionParameters sizes;
  Walk<int64, operands, 4> queries;
};

using QueryPlace = Offsets<int64, AttentionLaunch::operands>;

FERRULE_FUNCTION QueryPlace place_of_query(Context context,
                                           FERRULE_CONSTANT AttentionLaunch& launch) {
  QueryPlace at = {};
  launch.queries.move(at, context.group_index().x);
  return at;
}

FERRULE_CONSTANT constexpr int attention_lanes = 8;

/// A weighted sum of values, with weights of exp(score - peak).
struct OnlineSoftmax {
  float peak;
  float weight;
  Vector<float, attention_lanes> sum;

  /// exp(score - peak), and 0 for a key that is masked even while every key so far is.
  FERRULE_FUNCTION float weigh(float score) const {
    return math::exp(score == lowest<float>() ? score : score - peak);
  }

  /// `higher` is not below the peak.
  FERRULE_FUNCTION void raise(float higher) {
    const float before = peak;
    peak = higher;
    const float factor = weigh(before);
    weight *= factor;
#pragma unroll
    for (int i = 0; i < attention_lanes; ++i) sum.lanes[i] *= factor;
  }

  /// Adds `count` keys of that score, whose values add up to `values`.
  template <typename T>
  FERRULE_FUNCTION void add(float score, float count, Vector<T, attention_lanes> values) {
    const float factor = weigh(score);
    weight = math::fma(factor, count, weight);
#pragma unroll
    for (int i = 0; i < attention_lanes; ++i) {
      sum.lanes[i] = math::fma(factor, values.wide(i), sum.lanes[i]);
    }
  }
};

/// Gives the threads of a warp that have the same features the sum of their softmaxes.
template <int Width>
FERRULE_FUNCTION void combine_in_warp(Context context, FERRULE_THREAD OnlineSoftmax& softmax) {
  if constexpr (Width < warp_size) {
    float peak = softmax.peak;
#pragma unroll
    for (int mask = Width; mask < warp_size; mask *= 2)
      peak = op::Maximum::apply(peak, context.shuffle_xor(peak, mask));
    softmax.raise(peak);
#pragma unroll
    for (int mask = Width; mask < warp_size; mask *= 2) {
      softmax.weight += context.shuffle_xor(softmax.weight, mask);
      softmax.sum =
          Team<Along::Y>::merge<op::Add>(softmax.sum, context.shuffle_xor(softmax.sum, mask));
    }
  }
}

/// The same for the threadgroup, to its first warp alone.
template <int Width, typename Shared>
FERRULE_FUNCTION void combine_in_group(Context context, FERRULE_SHARED Shared& memory,
                                       FERRULE_THREAD OnlineSoftmax& softmax) {
  combine_in_warp<Width>(context, softmax);
  const int flat = context.thread_index().y * Width + context.thread_index().x;
  const int count = context.group_size().y * Width / warp_size * Width;
  if (count == Width) return;
  auto slots = reinterpret_cast<FERRULE_SHARED OnlineSoftmax*>(memory.bytes);
  if (flat % warp_size < Width) slots[flat / warp_size * Width + flat % Width] = softmax;
  context.barrier();
  if (flat >= warp_size) return;
  softmax = {lowest<float>(), 0, {}};
#pragma unroll 4
  for (int i = flat; i < count; i += warp_size)
    softmax.peak = op::Maximum::apply(softmax.peak, float(slots[i].peak));
#pragma unroll 4
  for (int i = flat; i < count; i += warp_size) {
    const OnlineSoftmax part = slots[i];
    softmax.add(part.peak, part.weight, part.sum);
  }
  combine_in_warp<Width>(context, softmax);
}

/// The thread's features of a row, of which `count` exist.
template <bool Aligned, typename T>
FERRULE_FUNCTION Vector<T, attention_lanes> load_features(FERRULE_DEVICE const T* first,
                                                          int count) {
  if constexpr (Aligned) {
    if (count <= 0) return {};
    return load_vector<attention_lanes>(first);
  } else {
    return load_lanes<attention_lanes>(first, 0, 1, count);
  }
}

/// What the mask adds to a score.
template <typename T>
FERRULE_FUNCTION float load_bias(FERRULE_DEVICE const uint8* mask, int64 offset, Masking masking) {
  if (masking == Masking::Boolean) return mask[offset] != 0 ? 0.0F : lowest<float>();
  if (masking != Masking::Additive) return 0;
  return widen(reinterpret_cast<FERRULE_DEVICE const T*>(mask)[offset]);
}

template <typename T, int Width, bool Aligned>
FERRULE_FUNCTION void attend_to_keys(Team<Along::Y> team, FERRULE_THREAD OnlineSoftmax& softmax,
                                     FERRULE_DEVICE const T* q, FERRULE_DEVICE const T* k,
                                     FERRULE_DEVICE const T* v, FERRULE_DEVICE const uint8* mask,
                                     FERRULE_CONSTANT AttentionLaunch& launch, QueryPlace at) {
  constexpr int unroll = sizeof(T) == 2 ? 4 : 2;
  FERRULE_CONSTANT AttentionParameters& sizes = launch.sizes;
  const int64 hidden = sizes.masking == Masking::Causal
                           ? sizes.hidden_from_first - at.of[AttentionLaunch::query]
                           : 0;
  const Range<int64> range = range_of<int64>(team.context, sizes.split, sizes.keys - hidden);

  const int feature = team.index() * attention_lanes;
  const int key_features = sizes.key_size - feature;
  const int value_features = sizes.value_size - feature;
  const auto query = load_features<Aligned>(q + at.of[AttentionLaunch::q] + feature, key_features);
  const int64 own = range.begin + team.member();
  k += at.of[AttentionLaunch::k] + feature + own * sizes.key_stride;
  v += at.of[AttentionLaunch::v] + feature + own * sizes.value_stride;
  const int64 key_step = team.size() * sizes.key_stride;
  const int64 value_step = team.size() * sizes.value_stride;

  // The whole group goes round together, because the shuffles need whole warps.
#pragma unroll 1
  for (int64 first = range.begin; first < range.end; first += unroll * team.size()) {
    Vector<T, attention_lanes> keys[unroll];
    Vector<T, attention_lanes> values[unroll];
    float scores[unroll];
    const int left = int(smaller<int64>(range.end - first, unroll * team.size())) - team.member();
#pragma unroll
    for (int u = 0; u < unroll; ++u, k += key_step, v += value_step) {
      const bool exists = u * team.size() < left;
      keys[u] = load_features<Aligned>(k, exists ? key_features : 0);
      values[u] = load_features<Aligned>(v, exists ? value_features : 0);
      scores[u] = exists ? 0.0F : lowest<float>();
    }
    if (sizes.masking == Masking::Boolean || sizes.masking == Masking::Additive) {
#pragma unroll
      for (int u = 0; u < unroll; ++u) {
        const int64 key = first + u * team.size() + team.member();
        const int64 in_mask = at.of[AttentionLaunch::mask] + key * sizes.mask_stride;
        if (u * team.size() < left) scores[u] = load_bias<T>(mask, in_mask, sizes.masking);
        if (scores[u] == lowest<float>()) values[u] = {};  // 0 times a NaN would be NaN.
      }
    }
    float peak = softmax.peak;
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      const float bias = scores[u];
      float dot = 0;
#pragma unroll
      for (int i = 0; i < attention_lanes; ++i)
        dot = math::fma(query.wide(i), keys[u].wide(i), dot);
#pragma unroll
      for (int step = 1; step < Width; step *= 2) dot += team.context.shuffle_xor(dot, step);
      scores[u] = bias == lowest<float>() ? bias : math::fma(dot, sizes.scale, bias);
      peak = op::Maximum::apply(peak, scores[u]);
    }
    softmax.raise(peak);
#pragma unroll
    for (int u = 0; u < unroll; ++u) softmax.add(scores[u], 1, values[u]);
  }
}

/// The first keys and values of a query, which a decoder finds in no cache.
template <typename T>
FERRULE_FUNCTION void prefetch_keys(Context context, FERRULE_DEVICE const T* k,
                                    FERRULE_DEVICE const T* v,
                                    FERRULE_CONSTANT AttentionParameters& sizes, QueryPlace at) {
  if (context.thread_index().x != 0 || context.thread_index().y != 0 ||
      sizes.split.phase == Phase::Merge || sizes.key_stride != sizes.key_size ||
      sizes.value_stride != sizes.value_size)
    return;
  const Range<int64> range = range_of<int64>(context, sizes.split, sizes.keys);
  const uint32 bytes = uint32(smaller<int64>(range.end - range.begin, 512) * sizeof(T));
  prefetch_range(k + at.of[AttentionLaunch::k] + range.begin * sizes.key_size,
                 bytes * sizes.key_size);
  prefetch_range(v + at.of[AttentionLaunch::v] + range.begin * sizes.value_size,
                 bytes * sizes.value_size);
}

/// Adds the sink, normalizes, and stores a thread's features of the row.
template <bool Aligned, typename T>
FERRULE_FUNCTION void store_result(OnlineSoftmax softmax, FERRULE_DEVICE const float* sinks,
                                   FERRULE_DEVICE T* out, int64 row, int thread_in_row,
                                   FERRULE_CONSTANT AttentionLaunch& launch) {
  if (launch.sizes.heads_with_sinks > 0) {
    const float sink = sinks[row % launch.sizes.heads_with_sinks];
    softmax.raise(op::Maximum::apply(softmax.peak, sink));
    softmax.weight += softmax.weigh(sink);
  }
  const float factor = 1 / softmax.weight;
#pragma unroll
  for (int i = 0; i < attention_lanes; ++i)
    softmax.sum.lanes[i] = softmax.weight == 0 ? 0.0F : softmax.sum.lanes[i] * factor;
  const int feature = thread_in_row * attention_lanes;
  const int value_size = launch.sizes.value_size;
  if constexpr (Aligned) {
    if (feature < value_size)
      store_vector(out + row * value_size + feature, narrow<T>(softmax.sum));
  } else {
    store_lanes(out + row * value_size, feature, 1, value_size - feature, narrow<T>(softmax.sum));
  }
}

/// `partials` has a OnlineSoftmax for each query, part and thread along x.
template <typename T, int Width, bool Aligned, typename Shared>
FERRULE_FUNCTION void attention(Context context, FERRULE_SHARED Shared& memory,
                                FERRULE_DEVICE const T* q, FERRULE_DEVICE const T* k,
                                FERRULE_DEVICE const T* v, FERRULE_DEVICE const uint8* mask,
                                FERRULE_DEVICE const float* sinks, FERRULE_DEVICE T* out,
                                FERRULE_DEVICE OnlineSoftmax* partials,
                                FERRULE_CONSTANT AttentionLaunch& launch, QueryPlace at) {
  const Team<Along::Y> team = {context};
  const Split split = launch.sizes.split;
  const int64 row = context.group_index().x;
  partials += row * split.parts * Width + team.index();

  OnlineSoftmax softmax = {lowest<float>(), 0, {}};
  if (split.phase == Phase::Merge) {
#pragma unroll 1
    for (int i = team.member(); i < split.parts; i += team.size()) {
      const OnlineSoftmax part = partials[i * Width];
      softmax.raise(op::Maximum::apply(softmax.peak, part.peak));
      softmax.add(part.peak, part.weight, part.sum);
    }
  } else {
    attend_to_keys<T, Width, Aligned>(team, softmax, q, k, v, mask, launch, at);
  }
  combine_in_group<Width>(context, memory, softmax);
  if (team.member() != 0) return;
  if (split.phase == Phase::Parts) {
    partials[context.group_index().y * Width] = softmax;
    return;
  }
  store_result<Aligned>(softmax, sinks, out, row, team.index(), launch);
}

// Note [Hidden keys]
// Nothing of a key that the mask hides from a query reaches its result. But a GEMM multiplies the
// key's values by a weight of 0, which turns a NaN or an infinity among them into a NaN. To test
// for that in the inner loop would cost every call. So the rare results that hold a NaN are
// computed again, by a kernel that passes over hidden keys.

/// A threadgroup is one warp, and looks through `attention_repair_size` elements of the result.
template <typename T>
FERRULE_FUNCTION void repair_attention(Context context, FERRULE_SHARED NothingShared&,
                                       FERRULE_DEVICE const T* q, FERRULE_DEVICE const T* k,
                                       FERRULE_DEVICE const T* v, FERRULE_DEVICE const uint8* mask,
                                       FERRULE_DEVICE const float* sinks, FERRULE_DEVICE T* out,
                                       FERRULE_CONSTANT AttentionLaunch& launch) {
  constexpr int round_size = warp_size * attention_lanes;
  const int lane = context.thread_index().x;
  const int64 first = int64(context.group_index().x) * attention_repair_size;
  const int64 end =
      smaller(first + attention_repair_size, int64(launch.queries.count) * launch.sizes.value_size);
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < attention_repair_size; i += round_size) {
    const int64 own = first + i + lane * attention_lanes;
    const auto values = load_features<true>(out + own, int(end - own));
#pragma unroll
    for (int f = 0; f < attention_lanes; ++f) has_nan |= values.wide(f) != values.wide(f);
  }
  if (context.ballot(has_nan) == 0) return;
#pragma unroll 1
  for (int64 row = first / launch.sizes.value_size; row * launch.sizes.value_size < end; ++row) {
    QueryPlace at = {};
    launch.queries.move(at, row);
    OnlineSoftmax softmax = {lowest<float>(), 0, {}};
    attend_to_keys<T, warp_size, true>({context}, softmax, q, k, v, mask, launch, at);
    // Neighbouring warps share rows, but no elements.
    const int64 own = row * launch.sizes.value_size + lane * attention_lanes;
    if (own >= first && own < end) store_result<true>(softmax, sinks, out, row, lane, launch);
  }
}

}  // namespace ferrule::shader
