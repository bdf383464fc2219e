// What all the kernels of attention share: their inputs, and the steps that scores take.
#pragma once

#include "ferrule/gpu/attention_parameters.h"
#include "ferrule/gpu/ops.h"
#include "ferrule/gpu/vector.h"

namespace ferrule::shader {

constexpr FERRULE_FUNCTION StepKind step_kind(uint32 steps, int step) {
  return StepKind(step < 8 ? steps >> 4 * step & 15 : 0);
}
constexpr FERRULE_FUNCTION bool has_array(StepKind kind) { return kind >= StepKind::Mask; }
constexpr FERRULE_FUNCTION int arrays_before(uint32 steps, int step) {
  return step == 0 ? 0
                   : arrays_before(steps, step - 1) + int(has_array(step_kind(steps, step - 1)));
}

/// What a kernel of attention is compiled for. Unless `Bits` is 0, k and v are affine codes.
template <typename Element, uint32 Steps, bool IsLiteral, int Bits, bool IsAligned>
struct AttentionForm {
  using T = Element;
  using Stored = typename Choice<Bits == 0, T, uint32>::Type;
  enum : uint32 { steps = Steps };
  enum : int { bits = Bits, arrays = arrays_before(Steps, 8) };
  /// Aligned rows start and end at multiples of 16 bytes.
  enum : bool { is_literal = IsLiteral, is_aligned = IsAligned };
};

template <typename Form, StepKind Kind>
using ArrayElement =
    typename Choice<Kind == StepKind::Mask, uint8,
                    typename Choice<Kind == StepKind::Bias, typename Form::T, float>::Type>::Type;

/// Those that a form has no use for are null.
template <typename Form>
struct AttentionInputs {
  FERRULE_DEVICE const typename Form::T* q;
  FERRULE_DEVICE const typename Form::Stored* k;
  FERRULE_DEVICE const typename Form::Stored* v;
  FERRULE_DEVICE const float* sinks;
  FERRULE_DEVICE const uint8* arrays[4];
  FERRULE_DEVICE const typename Form::T* scales[4];
};

FERRULE_FUNCTION int64 offset_of(FERRULE_CONSTANT long* strides, int item, int head,
                                 int position = 0) {
  return item * strides[0] + head * strides[1] + position * strides[2];
}

FERRULE_FUNCTION int64 offset_of(FERRULE_CONSTANT ScoreArrayParameters& array, int item, int head,
                                 int query = 0) {
  return offset_of(array.strides, item % array.items, head, query);
}

/// `slope` is multiplied by the step's derivative. `operand` is the element of its array.
template <StepKind Kind, bool IsLiteral>
FERRULE_FUNCTION void take_step(FERRULE_THREAD float& score, FERRULE_THREAD float& slope,
                                float operand, float value) {
  if constexpr (Kind == StepKind::Scale) {
    score *= value;
    slope *= value;
  } else if constexpr (Kind == StepKind::Tanh) {
    score = math::tanh(score);
    slope *= math::fma(-score, score, 1.0F);
  } else if constexpr (Kind == StepKind::Mask) {
    score = operand != 0 ? score : value;
    slope = operand != 0 ? slope : 0.0F;
  } else {
    score = !IsLiteral && operand == lowest<float>() ? operand : score + operand;
  }
}

/// How many features of a row a thread loads at once.
FERRULE_CONSTANT constexpr int attention_lanes = 8;

/// Some features of a row, of which `count` exist.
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

/// The keys or the values of one head.
template <typename Form>
struct StoredRows {
  using T = typename Form::T;

  FERRULE_DEVICE const typename Form::Stored* data;
  FERRULE_DEVICE const T* scales;
  FERRULE_DEVICE const T* biases;
  int64 stride;
  int64 scale_stride;
  int64 bias_stride;
  int size;
  int group_shift;

  /// Zeros where there are none.
  FERRULE_FUNCTION Vector<T, attention_lanes> load(int key, int feature, bool exists) const {
    if constexpr (Form::bits == 0) {
      return load_features<Form::is_aligned>(data + key * stride + feature,
                                             exists ? size - feature : 0);
    } else {
      // With no branch, the loads for several keys are in flight together.
      exists &= feature < size;
      key = exists ? key : 0;
      feature = exists ? feature : 0;
      // The lanes' codes begin at a whole byte, and lie in at most two words.
      const uint32 bit = feature * Form::bits;
      FERRULE_DEVICE const uint32* words = data + key * stride;
      uint64 codes = words[bit / 32];
      if (Form::bits != 2 && Form::bits != 4)
        codes |= uint64(words[(bit + 8 * Form::bits - 1) / 32]) << 32;
      if (Form::bits % 4 != 0) codes >>= bit % 32;
      const float stored_scale = widen(T(scales[key * scale_stride + (feature >> group_shift)]));
      const float stored_bias = widen(T(biases[key * bias_stride + (feature >> group_shift)]));
      const float scale = exists ? stored_scale : 0.0F;
      const float bias = exists ? stored_bias : 0.0F;
      Vector<float, attention_lanes> values;
#pragma unroll
      for (int i = 0; i < attention_lanes; ++i) {
        // Into the mantissa of 2^23, which is quicker than a conversion.
        const uint32 code = uint32(codes >> i * Form::bits) & ((1U << Form::bits) - 1);
        values.lanes[i] = math::fma(bit_cast<float>(code | 0x4b000000) - 8388608.0F, scale, bias);
      }
      return narrow<T>(values);
    }
  }
};

template <bool OfValues, typename Form>
FERRULE_FUNCTION StoredRows<Form> stored_rows(AttentionInputs<Form> inputs,
                                              FERRULE_CONSTANT AttentionParameters& sizes, int item,
                                              int key_head) {
  constexpr int first = OfValues ? 2 : 0;
  FERRULE_CONSTANT long* strides = OfValues ? sizes.v : sizes.k;
  return {(OfValues ? inputs.v : inputs.k) + offset_of(strides, item, key_head),
          inputs.scales[first] + offset_of(sizes.scales[first], item, key_head),
          inputs.scales[first + 1] + offset_of(sizes.scales[first + 1], item, key_head),
          strides[2],
          sizes.scales[first][2],
          sizes.scales[first + 1][2],
          OfValues ? sizes.value_size : sizes.key_size,
          sizes.group_shift};
}

}  // namespace ferrule::shader
