// A decoder's GEMV: one vector and one matrix, whose columns are contiguous and aligned.
//
// `gemv_along` needs so many instructions and registers for each load that it only just keeps up
// with memory. Here a threadgroup takes a few columns, which share the vector's loads and the sums
// across threads, and few enough registers that the next kernel can start beside it.
#pragma once

#include "ferrule/gpu/gemv.h"

namespace ferrule::shader {

/// A thread's weights for one round: `Chunks` loads from each of the columns.
template <typename T, int Columns, int Chunks>
struct WeightRound {
  enum : int { lanes = 16 / sizeof(T) };

  Vector<T, lanes> weights[Columns][Chunks];

  /// A group that is cut short repeats its last column.
  FERRULE_FUNCTION void load(Context context, FERRULE_DEVICE const T* right,
                             FERRULE_CONSTANT GemvParameters& sizes, int first) {
    const int step = context.group_size().x * lanes;
#pragma unroll
    for (int c = 0; c < Columns; ++c) {
      const int column =
          smaller<int>(context.group_index().x * Columns + c, int(sizes.columns) - 1);
      FERRULE_DEVICE const T* start = right + int64(column) * int(sizes.column_stride) + first;
#pragma unroll
      for (int u = 0; u < Chunks; ++u) {
        weights[c][u] = {};
        if (first + u * step < int(sizes.depth))
          weights[c][u] = load_weights<T, lanes>(start + u * step);
      }
    }
  }

  FERRULE_FUNCTION void load_early(Context context, FERRULE_DEVICE const T* right,
                                   FERRULE_CONSTANT GemvParameters& sizes) {
    if (sizes.loads_early) load(context, right, sizes, context.thread_index().x * lanes);
  }

  FERRULE_FUNCTION void add_to(FERRULE_THREAD Wide<T>* totals, Context context,
                               FERRULE_DEVICE const T* left, int depth, int first) const {
    const int step = context.group_size().x * lanes;
    Vector<T, lanes> values[Chunks] = {};
#pragma unroll
    for (int u = 0; u < Chunks; ++u) {
      if (first + u * step < depth) values[u] = load_vector<lanes>(left + first + u * step);
    }
#pragma unroll
    for (int u = 0; u < Chunks; ++u) {
#pragma unroll
      for (int c = 0; c < Columns; ++c) {
        Wide<T> sum = 0;
#pragma unroll
        for (int i = 0; i < lanes; ++i)
          sum = math::fma(weights[c][u].wide(i), values[u].wide(i), sum);
        totals[c] += sum;
      }
    }
  }
};

/// Gives each lane the warp's sum of `totals[lane % Columns]`. Each exchange halves what it holds.
template <int Columns, typename T>
FERRULE_FUNCTION T sum_in_warp(Context context, FERRULE_THREAD T* totals) {
#pragma unroll
  for (int half_count = Columns / 2; half_count > 0; half_count /= 2) {
    const bool is_upper = (context.thread_index().x & half_count) != 0;
#pragma unroll
    for (int c = 0; c < half_count; ++c) {
      const T lower = totals[c];
      const T upper = totals[c + half_count];
      totals[c] =
          (is_upper ? upper : lower) + context.shuffle_xor(is_upper ? lower : upper, half_count);
    }
  }
#pragma unroll
  for (int mask = Columns; mask < warp_size; mask *= 2)
    totals[0] += context.shuffle_xor(totals[0], mask);
  return totals[0];
}

template <typename T, int Columns, int Chunks, typename Shared, typename Launch, typename Result>
FERRULE_FUNCTION void gemv_single(Context context, FERRULE_SHARED Shared& memory,
                                  FERRULE_DEVICE const T* left, FERRULE_DEVICE const T* right,
                                  Result result, FERRULE_CONSTANT Launch& launch,
                                  FERRULE_THREAD WeightRound<T, Columns, Chunks>& held) {
  FERRULE_CONSTANT GemvParameters& sizes = launch.sizes;
  constexpr int lanes = 16 / sizeof(T);
  const int member = context.thread_index().x;
  const int members = context.group_size().x;
  int first = member * lanes;
  if (!sizes.loads_early) held.load(context, right, sizes, first);
  Wide<T> totals[Columns] = {};
#pragma unroll 1
  for (;; held.load(context, right, sizes, first)) {
    held.add_to(totals, context, left, int(sizes.depth), first);
    first += Chunks * members * lanes;
    if (first >= int(sizes.depth)) break;
  }

  auto slots = reinterpret_cast<FERRULE_SHARED Wide<T>*>(memory.bytes);
  Wide<T> total = sum_in_warp<Columns>(context, totals);
  if (member % warp_size < Columns) slots[member / warp_size * Columns + member % Columns] = total;
  context.barrier();
  const int column = context.group_index().x * Columns + member;
  if (member >= Columns || column >= int(sizes.columns)) return;
#pragma unroll 4
  for (int warp = 1; warp < members / warp_size; ++warp) total += slots[warp * Columns + member];
  put_sum(context, result, launch, {}, 0, column, total);
}

}  // namespace ferrule::shader
