// GEMV: a few vectors times a matrix, which is read once at the speed of memory.
#pragma once

#include "ferrule/gpu/gemm_parameters.h"
#include "ferrule/gpu/matrix_programs.h"
#include "ferrule/gpu/team.h"

namespace ferrule::shader {

/// A threadgroup takes one point of `groups`: along axis 0 a block of columns, along axis 1 a block
/// of vectors, and then a matrix of the batch.
template <int Axes>
struct GemvLaunch {
  enum : int { left, right, first_row, first_column, first_vector, operands };

  GemvParameters sizes;
  Walk<int64, operands, Axes> groups;
};

using GemvPlace = Offsets<int64, GemvLaunch<1>::operands>;

template <typename Launch>
FERRULE_FUNCTION GemvPlace gemv_place(FERRULE_CONSTANT Launch& launch, int64 point) {
  GemvPlace at = {};
  launch.groups.move(at, point);
  return at;
}

/// Of the product.
FERRULE_FUNCTION int64 columns_of(FERRULE_CONSTANT GemvParameters& sizes) {
  return sizes.transposed ? sizes.vectors : sizes.columns;
}

/// For the vector `v` of the block, and the column `index`.
template <typename Result, typename Launch, typename Sum>
FERRULE_FUNCTION void put_sum(Context context, Result result, FERRULE_CONSTANT Launch& launch,
                              GemvPlace at, int v, int64 index, Sum sum) {
  const int64 vector = at.of[Launch::first_vector] + v;
  result.put(context, at.of[Launch::first_row] + (launch.sizes.transposed ? index : vector),
             launch.sizes.transposed ? vector : index, sum);
}

/// Loads that each thread has in flight.
FERRULE_CONSTANT constexpr int gemv_unroll = 4;

/// The block of `Count` vectors that a threadgroup multiplies. A block that is cut short repeats
/// its last vector, which is cheaper than a test in the loop.
template <typename T, int Count>
struct VectorBlock {
  FERRULE_DEVICE const T* starts[Count];
  int count;

  FERRULE_FUNCTION VectorBlock(FERRULE_DEVICE const T* first, int64 stride, int64 remaining)
      : count(smaller<int64>(Count, remaining)) {
#pragma unroll
    for (int v = 0; v < Count; ++v) starts[v] = first + smaller(v, count - 1) * stride;
  }
};

template <typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> load_weights(FERRULE_DEVICE const T* address) {
  return load_once(reinterpret_cast<FERRULE_DEVICE const Vector<T, Lanes>*>(address));
}

template <typename T, int Count>
FERRULE_FUNCTION Vector<Wide<T>, Count> dot_aligned(Team<Along::X> team,
                                                    VectorBlock<T, Count> vectors,
                                                    FERRULE_DEVICE const T* column, int64 depth) {
  constexpr int lanes = 16 / sizeof(T);
  const int stride = team.size() * lanes;
  Vector<Wide<T>, Count> totals = {};
#pragma unroll 1
  for (int64 first = team.member() * lanes; first < depth; first += gemv_unroll * stride) {
    const int remaining = smaller<int64>(depth - first, gemv_unroll * stride);
    Vector<T, lanes> weights[gemv_unroll] = {};
#pragma unroll
    for (int u = 0; u < gemv_unroll; ++u) {
      if (u * stride < remaining) weights[u] = load_weights<T, lanes>(column + first + u * stride);
    }
#pragma unroll
    for (int v = 0; v < Count; ++v) {
      Vector<T, lanes> values[gemv_unroll] = {};
#pragma unroll
      for (int u = 0; u < gemv_unroll; ++u) {
        if (u * stride < remaining) {
          values[u] = load_vector<lanes>(vectors.starts[v] + first + u * stride);
        }
      }
#pragma unroll
      for (int u = 0; u < gemv_unroll; ++u) {
        Wide<T> sum = 0;
#pragma unroll
        for (int i = 0; i < lanes; ++i) sum = math::fma(weights[u].wide(i), values[u].wide(i), sum);
        totals.lanes[v] += sum;
      }
    }
  }
  return totals;
}

template <typename T, int Count>
FERRULE_FUNCTION Vector<Wide<T>, Count> dot_strided(Team<Along::X> team,
                                                    VectorBlock<T, Count> vectors,
                                                    FERRULE_DEVICE const T* column, int64 depth,
                                                    FERRULE_CONSTANT GemvParameters& sizes) {
  Vector<Wide<T>, Count> totals = {};
  constexpr int loads = 2 * gemv_unroll;
  const int64 step = team.size();
#pragma unroll 1
  for (int64 first = team.member(); first < depth; first += loads * step) {
    const int count =
        (int(smaller<int64>(depth - first, loads * step)) + team.size() - 1) / team.size();
    const Vector<T, loads> weights = load_lanes<loads>(column, first * sizes.column_depth_stride,
                                                       step * sizes.column_depth_stride, count);
#pragma unroll
    for (int v = 0; v < Count; ++v) {
      const Vector<T, loads> values =
          load_lanes<loads>(vectors.starts[v], first * sizes.vector_depth_stride,
                            step * sizes.vector_depth_stride, count);
#pragma unroll
      for (int u = 0; u < loads; ++u)
        totals.lanes[v] = math::fma(weights.wide(u), values.wide(u), totals.lanes[v]);
    }
  }
  return totals;
}

/// The start of the column that a team of `gemv_along` takes.
template <typename T, typename Launch>
FERRULE_FUNCTION void prefetch_column(Context context, FERRULE_DEVICE const T* right,
                                      FERRULE_CONSTANT Launch& launch, GemvPlace at) {
  const Team<Along::X> team = {context};
  if (team.member() != 0 || !launch.sizes.aligned) return;
  const int64 index = at.of[Launch::first_column] + team.index();
  if (index >= launch.sizes.columns) return;
  prefetch_range(right + at.of[Launch::right] + index * launch.sizes.column_stride,
                 uint32(smaller<int64>(launch.sizes.depth * sizeof(T), 8192)));
}

/// For columns that are contiguous, as in x @ w.T: a team takes a column.
template <typename T, int Count, typename Shared, typename Launch, typename Result>
FERRULE_FUNCTION void gemv_along(Context context, FERRULE_SHARED Shared& memory,
                                 FERRULE_DEVICE const T* left, FERRULE_DEVICE const T* right,
                                 Result result, FERRULE_CONSTANT Launch& launch, GemvPlace at) {
  FERRULE_CONSTANT GemvParameters& sizes = launch.sizes;
  const Team<Along::X> team = {context};
  const VectorBlock<T, Count> vectors(left + at.of[Launch::left], sizes.vector_stride,
                                      sizes.vectors - at.of[Launch::first_vector]);
  const int64 index = at.of[Launch::first_column] + team.index();
  const int64 depth = index < sizes.columns ? sizes.depth : 0;
  FERRULE_DEVICE const T* column = right + at.of[Launch::right] + index * sizes.column_stride;

  Vector<Wide<T>, Count> totals = sizes.aligned ? dot_aligned(team, vectors, column, depth)
                                                : dot_strided(team, vectors, column, depth, sizes);
  totals = team.template combine<op::Add>(totals, memory);
  if (index >= sizes.columns) return;
#pragma unroll 1
  for (int v = team.member(); v < vectors.count; v += team.size())
    put_sum(context, result, launch, at, v, index, lane_of(totals, v));
}

template <bool Aligned, typename T, int Count, int Lanes>
FERRULE_FUNCTION void scale_lines(Team<Along::Y> team, VectorBlock<T, Count> vectors,
                                  FERRULE_DEVICE const T* columns, int64 lane_stride, int count,
                                  FERRULE_CONSTANT GemvParameters& sizes,
                                  FERRULE_THREAD Vector<Wide<T>, Lanes>* totals) {
  constexpr int unroll = Aligned ? gemv_unroll : 1;
#pragma unroll 1
  for (int64 first = team.member(); first < sizes.depth; first += unroll * team.size()) {
    Vector<T, Lanes> weights[unroll] = {};
    T values[unroll][Count] = {};
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      const int64 i = first + u * team.size();
      if (i >= sizes.depth) continue;
      FERRULE_DEVICE const T* line = columns + i * sizes.column_depth_stride;
      weights[u] = Aligned ? load_weights<T, Lanes>(line)
                           : load_lanes<Lanes>(line, int64(0), lane_stride, count);
#pragma unroll
      for (int v = 0; v < Count; ++v)
        values[u][v] = vectors.starts[v][i * sizes.vector_depth_stride];
    }
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
#pragma unroll
      for (int v = 0; v < Count; ++v) {
#pragma unroll
        for (int i = 0; i < Lanes; ++i) {
          totals[v].lanes[i] =
              math::fma(weights[u].wide(i), widen(values[u][v]), totals[v].lanes[i]);
        }
      }
    }
  }
}

/// For columns that lie side by side, as in x @ w: a team takes 16 bytes' worth of them.
template <typename T, int Count, typename Shared, typename Launch, typename Result>
FERRULE_FUNCTION void gemv_across(Context context, FERRULE_SHARED Shared& memory,
                                  FERRULE_DEVICE const T* left, FERRULE_DEVICE const T* right,
                                  Result result, FERRULE_CONSTANT Launch& launch, GemvPlace at) {
  constexpr int lanes = 16 / sizeof(T);
  FERRULE_CONSTANT GemvParameters& sizes = launch.sizes;
  const Team<Along::Y> team = {context};
  const VectorBlock<T, Count> vectors(left + at.of[Launch::left], sizes.vector_stride,
                                      sizes.vectors - at.of[Launch::first_vector]);
  // Lanes are spaced as in Note [Chunks], within the group's block.
  const int step = sizes.aligned ? 1 : team.count();
  const int64 index = at.of[Launch::first_column] + team.index() * (sizes.aligned ? lanes : 1);
  const int count = (int(smaller<int64>(sizes.columns - index, lanes * step)) + step - 1) / step;
  FERRULE_DEVICE const T* columns = right + at.of[Launch::right] + index * sizes.column_stride;

  Vector<Wide<T>, lanes> totals[Count] = {};
  if (count > 0 && sizes.aligned) {
    scale_lines<true>(team, vectors, columns, 1, lanes, sizes, totals);
  } else if (count > 0) {
    scale_lines<false>(team, vectors, columns, step * sizes.column_stride, count, sizes, totals);
  }
#pragma unroll
  for (int v = 0; v < Count; ++v) {
    if (v >= vectors.count) break;
    const auto sums = team.template combine<op::Add>(totals[v], memory);
#pragma unroll 1
    for (int i = team.member(); i < count; i += team.size())
      put_sum(context, result, launch, at, v, index + i * step, lane_of(sums, i));
  }
}

/// For a short depth and small matrices, where the time is all latency: a thread takes a point of
/// `groups`, which is one result, and has so many loads in flight together.
template <typename T, int Loads, typename Launch, typename Result>
FERRULE_FUNCTION void gemv_short(Context context, FERRULE_SHARED NothingShared&,
                                 FERRULE_DEVICE const T* left, FERRULE_DEVICE const T* right,
                                 Result result, FERRULE_CONSTANT Launch& launch, GemvPlace at) {
  constexpr int loads = Loads;
  FERRULE_CONSTANT GemvParameters& sizes = launch.sizes;
  const int64 index = at.of[Launch::first_column];
  if (flat_thread_index<int64>(context) >= launch.groups.count) return;
  left += at.of[Launch::left];
  right += at.of[Launch::right] + index * sizes.column_stride;
  const int left_step = sizes.vector_depth_stride;
  const int right_step = sizes.column_depth_stride;
  Vector<Wide<T>, 4> totals = {};
#pragma unroll 1
  for (int first = 0; first < int(sizes.depth); first += loads) {
    const int count = int(sizes.depth) - first;
    // With constants, the loads need no tests, and those of `left` no addresses of their own.
    const bool is_plain = count >= loads && left_step == 1;
    const auto values = is_plain ? load_lanes<loads>(left + first, 0, 1, loads)
                                 : load_lanes<loads>(left, first * left_step, left_step, count);
    const auto weights = is_plain ? load_lanes<loads>(right, first * right_step, right_step, loads)
                                  : load_lanes<loads>(right, first * right_step, right_step, count);
#pragma unroll
    for (int i = 0; i < loads; ++i)
      totals.lanes[i % 4] = math::fma(weights.wide(i), values.wide(i), totals.lanes[i % 4]);
  }
  put_sum(context, result, launch, at, 0, index,
          (totals.lanes[0] + totals.lanes[1]) + (totals.lanes[2] + totals.lanes[3]));
}

}  // namespace ferrule::shader
