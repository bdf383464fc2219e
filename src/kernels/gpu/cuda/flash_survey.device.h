// The pass that finds the bounds by which a FlashAttention skips tiles. See Note [Skipping blocks].
#pragma once

#include "ferrule/gpu/flash_scores.h"

namespace ferrule::shader {

/// A thread's part of the largest magnitude in q, k or v. NaN if any is not finite.
template <typename Form>
FERRULE_FUNCTION float largest_magnitude(Bound of, int thread, const AttentionInputs<Form>& inputs,
                                         const AttentionParameters& sizes) {
  constexpr int team = 8;  // So many threads share a row.
  const bool is_q = of == bound_of_q;
  const bool is_v = of == bound_of_v;
  const auto* const data = is_q ? inputs.q : is_v ? inputs.v : inputs.k;
  const long* const strides = is_q ? sizes.q : is_v ? sizes.v : sizes.k;
  const uint32 heads = is_q ? sizes.heads : sizes.heads / sizes.sharing;
  const uint32 positions = is_q ? sizes.queries : sizes.keys;
  const int size = is_v ? sizes.value_size : sizes.key_size;
  float largest = 0;
  for (int feature = thread % team * attention_lanes; feature < size;
       feature += team * attention_lanes) {
#pragma unroll 4
    for (uint32 row = thread / team; row < sizes.batch * heads * positions;
         row += survey_parts * survey_threads / team) {
      const int64 first =
          offset_of(strides, row / positions / heads, row / positions % heads, row % positions);
      const auto values = load_features<Form::is_aligned>(data + first + feature, size - feature);
#pragma unroll
      for (int i = 0; i < attention_lanes; ++i)
        largest = math::maximum_or_nan(largest, fabsf(values.wide(i)));
    }
  }
  return largest == highest<float>() ? not_a_number() : largest;
}

/// A thread's part of minus the lowest peak of any row. A literal row with no key makes it NaN.
template <bool IsLiteral>
FERRULE_FUNCTION float negated_lowest_peak(int thread, const float* logsumexp, int terms,
                                           int rows) {
  float largest = lowest<float>();
  for (int row = thread; row < rows; row += survey_parts * survey_threads) {
    const float peak = logsumexp[int64(row) * terms];
    const float if_empty = IsLiteral ? not_a_number() : largest;
    largest = math::maximum_or_nan(largest, peak == lowest<float>() ? if_empty : -peak);
  }
  return largest;
}

/// A lane's part of the extremes of a cell, which has so many queries and keys.
template <typename T>
FERRULE_FUNCTION Extremes extremes_of(const T* cell, int queries, int keys,
                                      const ScoreArrayParameters& array) {
  Extremes own = {highest<float>(), lowest<float>()};
  const auto include = [&](float value) {
    own = {fminf(own.lowest, value), math::maximum_or_nan(own.highest, value)};
  };
  const auto at = [&](int query, int key, int width = 1) {
    return cell + min(query, queries - 1) * array.strides[2] +
           min(key, keys - width) * array.strides[3];
  };
  if (array.staging == Staging::Pieces) {
    constexpr int pieces = survey_cell / piece<T>;
#pragma unroll 8
    for (int i = flash_lane(); i < survey_cell * pieces; i += warp_size) {
      const auto values = load_vector<piece<T>>(at(i / pieces, i % pieces * piece<T>, piece<T>));
#pragma unroll
      for (int j = 0; j < piece<T>; ++j) include(values.wide(j));
    }
  } else if (array.staging == Staging::Elements) {
#pragma unroll 16
    for (int i = flash_lane(); i < survey_cell * survey_cell; i += warp_size)
      include(widen(*at(i / survey_cell, i % survey_cell)));
  } else {
    // The first row and the first column meet every diagonal.
    for (int i = flash_lane(); i < survey_cell; i += warp_size) {
      include(widen(*at(0, i)));
      include(widen(*at(i, 0)));
    }
  }
  return own;
}

/// A warp takes a cell at a time.
template <typename T>
FERRULE_FUNCTION void survey_array(Context context, const T* elements, Extremes* found, int cells,
                                   const ScoreArrayParameters& array,
                                   const AttentionParameters& sizes) {
  constexpr int warps = survey_threads / warp_size;
  const int key_cells = (sizes.keys + survey_cell - 1) / survey_cell;
  const int query_cells =
      array.strides[2] == 0 ? 1 : (sizes.queries + survey_cell - 1) / survey_cell;
  const int heads = array.strides[1] == 0 ? 1 : sizes.heads;
  for (int cell = blockIdx.x * warps + threadIdx.x / warp_size; cell < cells;
       cell += gridDim.x * warps) {
    const int query = cell / key_cells % query_cells * survey_cell;
    const int key = cell % key_cells * survey_cell;
    const int head = cell / key_cells / query_cells;
    const Extremes own = extremes_of(
        elements + offset_of(array, head / heads, head % heads, query) + key * array.strides[3],
        sizes.queries - query, sizes.keys - key, array);
    found[cell] = {-warp_maximum(context, -own.lowest), warp_maximum(context, own.highest)};
  }
}

using MaximaOfWarps = float[survey_threads / warp_size];

/// The grid's y is over the bounds, and then the score arrays.
template <typename Form>
FERRULE_FUNCTION void survey_attention(Context context, MaximaOfWarps& maxima,
                                       const AttentionInputs<Form>& inputs, const float* logsumexp,
                                       float* found, const AttentionParameters& sizes,
                                       const SurveyParameters& survey) {
  for_each_step<Form>([&](auto step) {
    constexpr StepKind kind = step_kind(Form::steps, step.value);
    if constexpr (has_array(kind)) {
      constexpr int index = arrays_before(Form::steps, step.value);
      if (blockIdx.y != bound_count + index) return;
      survey_array(context, reinterpret_cast<const ArrayElement<Form, kind>*>(inputs.arrays[index]),
                   reinterpret_cast<Extremes*>(found + bound_count * survey_parts) +
                       sizes.arrays[index].first_cell,
                   survey.cells[index], sizes.arrays[index], sizes);
    }
  });
  if (blockIdx.y >= bound_count || blockIdx.x >= survey_parts || !survey.finds[blockIdx.y]) return;
  const int thread = blockIdx.x * survey_threads + threadIdx.x;
  float largest = 0;
  if (blockIdx.y == bound_of_peaks) {
    largest = negated_lowest_peak<Form::is_literal>(thread, logsumexp, survey.logsumexp_terms,
                                                    sizes.batch * sizes.heads * sizes.queries);
  } else if constexpr (Form::bits == 0) {
    largest = largest_magnitude(Bound(blockIdx.y), thread, inputs, sizes);
  }
  maxima[threadIdx.x / warp_size] = warp_maximum(context, largest);
  context.barrier();
  for (const float other : maxima) largest = math::maximum_or_nan(largest, other);
  if (threadIdx.x == 0) found[blockIdx.y * survey_parts + blockIdx.x] = largest;
}

}  // namespace ferrule::shader
