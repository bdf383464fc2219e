// Attention with a threadgroup for each query, which suits a few queries and any number of keys.
//
// The `Width` threads along x share a key, each with `Chunks` times 8 of its features. Those along
// y take different keys and keep an online softmax each, and are combined at the end.
#pragma once

#include "ferrule/gpu/scores.h"
#include "ferrule/gpu/team.h"

namespace ferrule::shader {

struct AttentionLaunch {
  Split split;  ///< The parts take turns at the keys, so it has no use for a span.
  AttentionParameters sizes;
};

/// A row of the result.
struct QueryPlace {
  int row;
  int item;
  int head;
  int key_head;
  int query;
  int first_key;
  int end_key;
  int64 arrays[4];
};

template <typename Form>
FERRULE_FUNCTION QueryPlace place_of_query(int row, FERRULE_CONSTANT AttentionParameters& sizes) {
  QueryPlace at = {row, row / sizes.heads / sizes.queries, row % sizes.heads};
  at.key_head = at.head / sizes.sharing;
  at.query = row / sizes.heads % sizes.queries;
  const int own_key = at.query + sizes.keys - sizes.queries;
  at.first_key = own_key > sizes.behind ? own_key - sizes.behind : 0;
  at.end_key = smaller(own_key + sizes.ahead + 1, int(sizes.keys));
#pragma unroll
  for (int i = 0; i < Form::arrays; ++i)
    at.arrays[i] = offset_of(sizes.arrays[i], at.item, at.head, at.query);
  return at;
}

/// A weighted sum of values, with weights of exp(score - peak).
template <int Chunks>
struct OnlineSoftmax {
  float peak;
  float weight;
  Vector<float, attention_lanes> sums[Chunks];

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
    for (int i = 0; i < Chunks * attention_lanes; ++i)
      sums[i / attention_lanes].lanes[i % attention_lanes] *= factor;
  }

  /// Adds `count` keys of that score, whose values add up to `values`.
  template <typename T>
  FERRULE_FUNCTION void add(float score, float count,
                            FERRULE_THREAD const Vector<T, attention_lanes>* values) {
    const float factor = weigh(score);
    weight = math::fma(factor, count, weight);
#pragma unroll
    for (int c = 0; c < Chunks; ++c) {
#pragma unroll
      for (int i = 0; i < attention_lanes; ++i)
        sums[c].lanes[i] = math::fma(factor, values[c].wide(i), sums[c].lanes[i]);
    }
  }
};

/// Gives the threads of a warp that have the same features the sum of their softmaxes.
template <int Width, int Chunks>
FERRULE_FUNCTION void combine_in_warp(Context context,
                                      FERRULE_THREAD OnlineSoftmax<Chunks>& softmax) {
  if constexpr (Width < warp_size) {
    static_assert(Chunks == 1, "only a whole warp has more");
    float peak = softmax.peak;
#pragma unroll
    for (int mask = Width; mask < warp_size; mask *= 2)
      peak = op::Maximum::apply(peak, context.shuffle_xor(peak, mask));
    softmax.raise(peak);
#pragma unroll
    for (int mask = Width; mask < warp_size; mask *= 2) {
      softmax.weight += context.shuffle_xor(softmax.weight, mask);
      softmax.sums[0] = Team<Along::Y>::merge<op::Add>(softmax.sums[0],
                                                       context.shuffle_xor(softmax.sums[0], mask));
    }
  }
}

/// The same for the threadgroup, to its first warp alone.
template <int Width, int Chunks, typename Shared>
FERRULE_FUNCTION void combine_in_group(Context context, FERRULE_SHARED Shared& memory,
                                       FERRULE_THREAD OnlineSoftmax<Chunks>& softmax) {
  combine_in_warp<Width>(context, softmax);
  const int flat = context.thread_index().y * Width + context.thread_index().x;
  const int count = context.group_size().y * Width / warp_size * Width;
  if (count == Width) return;
  auto slots = reinterpret_cast<FERRULE_SHARED OnlineSoftmax<Chunks>*>(memory.bytes);
  if (flat % warp_size < Width) slots[flat / warp_size * Width + flat % Width] = softmax;
  context.barrier();
  if (flat >= warp_size) return;
  softmax = {lowest<float>(), 0, {}};
#pragma unroll 4
  for (int i = flat; i < count; i += warp_size)
    softmax.peak = op::Maximum::apply(softmax.peak, float(slots[i].peak));
#pragma unroll 4
  for (int i = flat; i < count; i += warp_size) {
    const OnlineSoftmax<Chunks> part = slots[i];
    softmax.add(part.peak, part.weight, part.sums);
  }
  combine_in_warp<Width>(context, softmax);
}

/// What the score arrays have for one query and one key.
template <typename Form>
struct ScoreOperands {
  float of[4];

  template <int Step = 0>
  FERRULE_FUNCTION void load(AttentionInputs<Form> inputs,
                             FERRULE_CONSTANT AttentionParameters& sizes, QueryPlace at, int key) {
    constexpr StepKind kind = step_kind(Form::steps, Step);
    if constexpr (has_array(kind)) {
      constexpr int i = arrays_before(Form::steps, Step);
      using Element = ArrayElement<Form, kind>;
      const auto elements = reinterpret_cast<FERRULE_DEVICE const Element*>(inputs.arrays[i]);
      of[i] = widen(Element(elements[at.arrays[i] + key * sizes.arrays[i].strides[3]]));
    }
    if constexpr (kind != StepKind::None) load<Step + 1>(inputs, sizes, at, key);
  }

  template <int Step = 0>
  FERRULE_FUNCTION float take_steps(float score,
                                    FERRULE_CONSTANT AttentionParameters& sizes) const {
    constexpr StepKind kind = step_kind(Form::steps, Step);
    if constexpr (kind == StepKind::None) {
      return score;
    } else {
      constexpr int i = has_array(kind) ? arrays_before(Form::steps, Step) : 0;
      float slope = 0;
      take_step<kind, Form::is_literal>(score, slope, of[i], sizes.values[Step]);
      return take_steps<Step + 1>(score, sizes);
    }
  }
};

/// How many keys a thread has in flight.
template <typename T, int Chunks>
FERRULE_CONSTANT constexpr int keys_in_flight = Chunks > 1       ? 1
                                                : sizeof(T) == 2 ? 4
                                                                 : 2;

template <int Width, typename Form, int Chunks>
FERRULE_FUNCTION void attend_to_keys(Team<Along::Y> team,
                                     FERRULE_THREAD OnlineSoftmax<Chunks>& softmax,
                                     AttentionInputs<Form> inputs,
                                     FERRULE_CONSTANT AttentionLaunch& launch, QueryPlace at) {
  using Features = Vector<typename Form::T, attention_lanes>;
  constexpr int unroll = keys_in_flight<typename Form::T, Chunks>;
  constexpr int chunk = Width * attention_lanes;
  FERRULE_CONSTANT AttentionParameters& sizes = launch.sizes;
  const int feature = team.index() * attention_lanes;
  const StoredRows<Form> k = stored_rows<false>(inputs, sizes, at.item, at.key_head);
  const StoredRows<Form> v = stored_rows<true>(inputs, sizes, at.item, at.key_head);
  Features query[Chunks];
#pragma unroll
  for (int c = 0; c < Chunks; ++c) {
    query[c] = load_features<Form::is_aligned>(
        inputs.q + offset_of(sizes.q, at.item, at.head, at.query) + c * chunk + feature,
        sizes.key_size - c * chunk - feature);
  }

  // A whole warp goes round together, because the shuffles need it.
  const int round = unroll * team.size();
#pragma unroll 1
  for (int first = at.first_key + team.context.group_index().y * round; first < at.end_key;
       first += launch.split.parts * round) {
    ScoreOperands<Form> operands[unroll] = {};
    bool is_seen[unroll];
    bool sees_any = false;
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      const int key = first + u * team.size() + team.member();
      if (key < at.end_key) operands[u].load(inputs, sizes, at, key);
    }
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      is_seen[u] = first + u * team.size() + team.member() < at.end_key &&
                   (Form::is_literal || operands[u].take_steps(0, sizes) != lowest<float>());
      sees_any |= is_seen[u];
    }
    if (Form::arrays > 0 && !Form::is_literal && team.context.ballot(sees_any) == 0) continue;
    Features keys[unroll][Chunks];
    Features values[unroll][Chunks];
#pragma unroll
    for (int i = 0; i < unroll * Chunks; ++i) {
      const int u = i / Chunks;
      const int key = first + u * team.size() + team.member();
      keys[u][i % Chunks] = k.load(key, i % Chunks * chunk + feature, is_seen[u]);
      values[u][i % Chunks] = v.load(key, i % Chunks * chunk + feature, is_seen[u]);
    }
    float scores[unroll];
    float peak = softmax.peak;
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < Chunks * attention_lanes; ++i) {
        const int c = i / attention_lanes;
        dot = math::fma(query[c].wide(i % attention_lanes), keys[u][c].wide(i % attention_lanes),
                        dot);
      }
#pragma unroll
      for (int step = 1; step < Width; step *= 2) dot += team.context.shuffle_xor(dot, step);
      scores[u] = is_seen[u] ? operands[u].take_steps(dot * sizes.scale, sizes) : lowest<float>();
      peak = op::Maximum::apply(peak, scores[u]);
    }
    softmax.raise(peak);
#pragma unroll
    for (int u = 0; u < unroll; ++u) softmax.add(scores[u], 1, values[u]);
  }
}

/// The first keys and values of a query, which a decoder finds in no cache.
template <int Chunks, typename Form>
FERRULE_FUNCTION void prefetch_keys(Context context, AttentionInputs<Form> inputs,
                                    FERRULE_CONSTANT AttentionLaunch& launch, QueryPlace at) {
  FERRULE_CONSTANT AttentionParameters& sizes = launch.sizes;
  const int round = keys_in_flight<typename Form::T, Chunks> * context.group_size().y;
  const int turn = context.thread_index().y;
  const int first = at.first_key + (turn * launch.split.parts + context.group_index().y) * round;
  if (Form::bits != 0 || context.thread_index().x != 0 || turn * round >= 512 ||
      first >= at.end_key || launch.split.phase == Phase::Merge || sizes.k[2] != sizes.key_size ||
      sizes.v[2] != sizes.value_size)
    return;
  const uint32 bytes = smaller(at.end_key - first, round) * sizeof(typename Form::T);
  prefetch_range(inputs.k + offset_of(sizes.k, at.item, at.key_head, first),
                 bytes * sizes.key_size);
  prefetch_range(inputs.v + offset_of(sizes.v, at.item, at.key_head, first),
                 bytes * sizes.value_size);
}

/// Adds the sink, normalizes, and stores a thread's features of the row.
template <int Width, typename Form, int Chunks>
FERRULE_FUNCTION void store_result(OnlineSoftmax<Chunks> softmax, AttentionInputs<Form> inputs,
                                   FERRULE_DEVICE typename Form::T* out, QueryPlace at,
                                   int thread_in_row, FERRULE_CONSTANT AttentionParameters& sizes) {
  using T = typename Form::T;
  if (sizes.has_sinks) {
    const float sink = inputs.sinks[at.head];
    softmax.raise(op::Maximum::apply(softmax.peak, sink));
    softmax.weight += softmax.weigh(sink);
  }
  const bool is_empty = !Form::is_literal && softmax.weight == 0;
  const float factor = 1 / softmax.weight;
  out += int64(at.row) * sizes.value_size;
#pragma unroll
  for (int c = 0; c < Chunks; ++c) {
    Vector<float, attention_lanes> mean;
#pragma unroll
    for (int i = 0; i < attention_lanes; ++i)
      mean.lanes[i] = is_empty ? 0.0F : softmax.sums[c].lanes[i] * factor;
    const int feature = (c * Width + thread_in_row) * attention_lanes;
    if constexpr (Form::is_aligned) {
      if (feature < sizes.value_size) store_vector(out + feature, narrow<T>(mean));
    } else {
      store_lanes(out, feature, 1, sizes.value_size - feature, narrow<T>(mean));
    }
  }
}

/// `partials` has an OnlineSoftmax for each query, part and thread along x.
template <int Width, typename Form, int Chunks, typename Shared>
FERRULE_FUNCTION void attention(Context context, FERRULE_SHARED Shared& memory,
                                AttentionInputs<Form> inputs, FERRULE_DEVICE typename Form::T* out,
                                FERRULE_DEVICE OnlineSoftmax<Chunks>* partials,
                                FERRULE_CONSTANT AttentionLaunch& launch, QueryPlace at) {
  const Team<Along::Y> team = {context};
  const Split split = launch.split;
  partials += int64(at.row) * split.parts * Width + team.index();

  OnlineSoftmax<Chunks> softmax = {lowest<float>(), 0, {}};
  if (split.phase == Phase::Merge) {
#pragma unroll 1
    for (int i = team.member(); i < split.parts; i += team.size()) {
      const OnlineSoftmax<Chunks> part = partials[i * Width];
      softmax.raise(op::Maximum::apply(softmax.peak, part.peak));
      softmax.add(part.peak, part.weight, part.sums);
    }
  } else {
    attend_to_keys<Width>(team, softmax, inputs, launch, at);
  }
  combine_in_group<Width>(context, memory, softmax);
  if (team.member() != 0) return;
  if (split.phase == Phase::Parts) {
    partials[context.group_index().y * Width] = softmax;
    return;
  }
  store_result<Width>(softmax, inputs, out, at, team.index(), launch.sizes);
}

// Note [Hidden keys]
// Nothing of a key that the mask hides from a query reaches its result. But a GEMM multiplies the
// key's values by a weight of 0, which turns a NaN or an infinity among them into a NaN. To test
// for that in the inner loop would cost every call. So the rare results that hold a NaN are
// computed again, by a kernel that passes over hidden keys.

/// A threadgroup is one warp, and looks through as many rows of the result as the span says.
template <int Chunks, typename Form>
FERRULE_FUNCTION void repair_attention(Context context, FERRULE_SHARED NothingShared&,
                                       AttentionInputs<Form> inputs,
                                       FERRULE_DEVICE typename Form::T* out,
                                       FERRULE_CONSTANT AttentionLaunch& launch) {
  FERRULE_CONSTANT AttentionParameters& sizes = launch.sizes;
  const int lane = context.thread_index().x;
  const int first = context.group_index().x * int(launch.split.span);
  const int rows =
      smaller(int(launch.split.span), sizes.batch * sizes.heads * sizes.queries - first);
  const int count = rows * sizes.value_size;
  bool has_nan = false;
#pragma unroll 8
  for (int own = lane * attention_lanes; own < count; own += warp_size * attention_lanes) {
    const auto values =
        load_features<Form::is_aligned>(out + int64(first) * sizes.value_size + own, count - own);
#pragma unroll
    for (int f = 0; f < attention_lanes; ++f) has_nan |= values.wide(f) != values.wide(f);
  }
  if (context.ballot(has_nan) == 0) return;
#pragma unroll 1
  for (int row = first; row < first + rows; ++row) {
    const QueryPlace at = place_of_query<Form>(row, sizes);
    OnlineSoftmax<Chunks> softmax = {lowest<float>(), 0, {}};
    attend_to_keys<warp_size>({context}, softmax, inputs, launch, at);
    store_result<warp_size>(softmax, inputs, out, at, lane, sizes);
  }
}

}  // namespace ferrule::shader
