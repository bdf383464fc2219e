// FlashAttention on the SIMD groups' matrix instructions, computed in float.
//
// A threadgroup takes 32 queries of one head, and a SIMD group 8 of them. Blocks of the keys and of
// the values take turns in threadgroup memory. Scores pass through it too, so that four lanes can
// keep the softmax of each query.
#pragma once

#include <metal_simdgroup_matrix>

#include "ferrule/gpu/attention.h"

namespace ferrule::shader {

/// The sizes are multiples of 8, and no less than those of the heads.
template <int KeySize, int ValueSize>
struct MatrixAttention {
  using Matrix = metal::simdgroup_float8x8;
  enum : int {
    parts = matrix_attention_queries / 8,
    widest = KeySize > ValueSize ? KeySize : ValueSize,
    keys = widest > 128 ? 16 : 32,
    lead = widest + 4,
  };

  struct Part {
    float scores[8][keys + 4];
    float factors[8];
  };
  struct alignas(16) Memory {
    float block[keys][lead];
    Part of[parts];
  };

  /// Which two elements of a matrix a lane holds. Metal does not say, so it loads their numbers.
  struct Held {
    int rows[2];
    int columns[2];
  };
  static FERRULE_FUNCTION Held find_held(Context context, threadgroup Part& part, int lane) {
    part.scores[lane / 8][lane % 8] = lane;
    part.scores[lane / 8 + 4][lane % 8] = lane + warp_size;
    context.warp_barrier();
    Matrix numbers;
    metal::simdgroup_load(numbers, part.scores[0], keys + 4);
    const int first = int(numbers.thread_elements()[0]);
    const int second = int(numbers.thread_elements()[1]);
    return {{first / 8, second / 8}, {first % 8, second % 8}};
  }

  template <int Size, typename Form>
  static FERRULE_FUNCTION void stage(Context context, threadgroup Memory& memory,
                                     StoredRows<Form> rows, int first, int end) {
    constexpr int chunks = Size / attention_lanes;
    context.barrier();
    for (int i = context.thread_index().x; i < keys * chunks; i += parts * warp_size) {
      const int key = i / chunks;
      const int feature = i % chunks * attention_lanes;
      const auto loaded = rows.load(first + key, feature, first + key < end);
#pragma unroll
      for (int f = 0; f < attention_lanes; ++f) memory.block[key][feature + f] = loaded.wide(f);
    }
    context.barrier();
  }

  static FERRULE_FUNCTION void score(threadgroup Memory& memory, threadgroup Part& part,
                                     thread const Matrix* queries) {
#pragma unroll
    for (int key = 0; key < keys; key += 8) {
      Matrix sums = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0F);
#pragma unroll
      for (int i = 0; i < KeySize / 8; ++i) {
        Matrix k;
        metal::simdgroup_load(k, &memory.block[key][8 * i], lead, ulong2(0), true);
        metal::simdgroup_multiply_accumulate(sums, queries[i], k, sums);
      }
      metal::simdgroup_store(sums, &part.scores[0][key], keys + 4);
    }
  }

  /// Makes weights of a lane's share of the scores. Gives the factor of what was summed before.
  template <typename Form>
  static FERRULE_FUNCTION float weigh(Context context, threadgroup float* scores, int first,
                                      thread OnlineSoftmax<1>& softmax,
                                      AttentionInputs<Form> inputs,
                                      constant AttentionParameters& sizes, QueryPlace at) {
    float own[keys / 4];
    float peak = softmax.peak;
#pragma unroll
    for (int i = 0; i < keys / 4; ++i) {
      const int key = first + 4 * i;
      own[i] = lowest<float>();
      if (key < at.first_key || key >= at.end_key) continue;
      ScoreOperands<Form> operands = {};
      operands.load(inputs, sizes, at, key);
      if (Form::is_literal || operands.take_steps(0, sizes) != lowest<float>())
        own[i] = operands.take_steps(scores[4 * i] * sizes.scale, sizes);
      peak = op::Maximum::apply(peak, own[i]);
    }
    peak = op::Maximum::apply(peak, context.shuffle_xor(peak, 1));
    peak = op::Maximum::apply(peak, context.shuffle_xor(peak, 2));
    const float before = softmax.peak;
    softmax.raise(peak);
#pragma unroll
    for (int i = 0; i < keys / 4; ++i) {
      const float weight = softmax.weigh(own[i]);
      softmax.weight += weight;
      scores[4 * i] = weight;
    }
    return softmax.weigh(before);
  }

  static FERRULE_FUNCTION void accumulate(threadgroup Memory& memory, threadgroup Part& part,
                                          Held held, thread Matrix* sums) {
#pragma unroll
    for (int i = 0; i < ValueSize / 8; ++i) {
      sums[i].thread_elements()[0] *= part.factors[held.rows[0]];
      sums[i].thread_elements()[1] *= part.factors[held.rows[1]];
    }
#pragma unroll
    for (int key = 0; key < keys; key += 8) {
      Matrix weights;
      metal::simdgroup_load(weights, &part.scores[0][key], keys + 4);
#pragma unroll
      for (int i = 0; i < ValueSize / 8; ++i) {
        Matrix v;
        metal::simdgroup_load(v, &memory.block[key][8 * i], lead);
        metal::simdgroup_multiply_accumulate(sums[i], weights, v, sums[i]);
      }
    }
  }

  template <typename Form>
  static FERRULE_FUNCTION void run(Context context, threadgroup Memory& memory,
                                   AttentionInputs<Form> inputs, device typename Form::T* out,
                                   constant AttentionParameters& sizes) {
    using T = typename Form::T;
    const int lane = context.thread_index().x % warp_size;
    const int member = context.thread_index().x / warp_size;
    const int tiles = (sizes.queries + 8 * parts - 1) / (8 * parts);
    const int head = context.group_index().x % sizes.heads;
    const int item = context.group_index().x / sizes.heads / tiles;
    const int top = context.group_index().x / sizes.heads % tiles * 8 * parts;
    const int own_top = top + 8 * member;
    const QueryPlace at = place<Form>(sizes, item, head, own_top + lane / 4);
    threadgroup Part& part = memory.of[member];
    const Held held = find_held(context, part, lane);

    Matrix queries[KeySize / 8];
    Matrix sums[ValueSize / 8];
#pragma unroll
    for (int i = 0; i < KeySize / 4; ++i) {
      const int query = own_top + held.rows[i % 2];
      const int feature = i / 2 * 8 + held.columns[i % 2];
      float value = 0;
      if (query < sizes.queries && feature < sizes.key_size)
        value = widen(T(inputs.q[offset_of(sizes.q, item, head, query) + feature]));
      queries[i / 2].thread_elements()[i % 2] = value;
    }
#pragma unroll
    for (int i = 0; i < ValueSize / 8; ++i)
      sums[i] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0F);
    OnlineSoftmax<1> softmax = {lowest<float>(), 0, {}};
    if (sizes.has_sinks) softmax.peak = inputs.sinks[head];
    if (lane % 4 == 0) softmax.weight = softmax.weigh(softmax.peak);

    const StoredRows<Form> k = stored_rows<false>(inputs, sizes, item, at.key_head);
    const StoredRows<Form> v = stored_rows<true>(inputs, sizes, item, at.key_head);
    const int end = place<Form>(sizes, item, head, top + 8 * parts - 1).end_key;
    for (int first = place<Form>(sizes, item, head, top).first_key; first < end; first += keys) {
      stage<KeySize>(context, memory, k, first, end);
      score(memory, part, queries);
      context.warp_barrier();
      const float factor = weigh(context, &part.scores[lane / 4][lane % 4], first + lane % 4,
                                 softmax, inputs, sizes, at);
      if (lane % 4 == 0) part.factors[lane / 4] = factor;
      stage<ValueSize>(context, memory, v, first, end);
      accumulate(memory, part, held, sums);
    }

    float weight = softmax.weight + context.shuffle_xor(softmax.weight, 1);
    weight += context.shuffle_xor(weight, 2);
    context.warp_barrier();
    if (lane % 4 == 0) part.factors[lane / 4] = !Form::is_literal && weight == 0 ? 0 : 1 / weight;
    context.warp_barrier();
#pragma unroll
    for (int i = 0; i < ValueSize / 4; ++i) {
      const int query = own_top + held.rows[i % 2];
      const int feature = i / 2 * 8 + held.columns[i % 2];
      const int64 row = (int64(item) * sizes.queries + query) * sizes.heads + head;
      const float mean = sums[i / 2].thread_elements()[i % 2] * part.factors[held.rows[i % 2]];
      if (query < sizes.queries && feature < sizes.value_size)
        out[row * sizes.value_size + feature] = narrow<T>(mean);
    }
  }

  /// Past the last query, that one's.
  template <typename Form>
  static FERRULE_FUNCTION QueryPlace place(constant AttentionParameters& sizes, int item, int head,
                                           int query) {
    const int position = item * sizes.queries + smaller(query, sizes.queries - 1);
    return place_of_query<Form>(position * sizes.heads + head, sizes);
  }
};

}  // namespace ferrule::shader
