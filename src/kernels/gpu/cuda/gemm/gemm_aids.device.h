// The kernels that run before a GEMM: one aligns an operand for TMA, and one groups rows by matrix.
#pragma once

#include "ferrule/gpu/mma_gemm.h"

namespace ferrule::shader {

/// A point of `chunks` is 8 elements of the copy, and its axis 0 runs along a line.
template <int Axes>
struct PaddingLaunch {
  int64 length;
  Walk<int64, 1, Axes> chunks;
};

template <typename T, typename Launch>
FERRULE_FUNCTION void pad_lines(Context context, const T* from, T* to, const Launch& launch) {
  const int64 index = flat_thread_index<int64>(context);
  if (index >= launch.chunks.count) return;
  Offsets<int64, 1> at = {};
  const int count = smaller<int64>(8, launch.length - 8 * launch.chunks.move(at, index));
  const ShiftedSource<T> source = {from, 0};
  store_vector(to + 8 * index, source.finish(context, source.fetch(at.of[0], 0, 0, count), count));
}

struct GroupingMemory {
  uint32 counts[most_groups];
  uint32 totals[2][grouping_threads / warp_size];
};

/// Counts the pair in its group, and gives the count before it. Neighbours of one group, as sorted
/// indices have them, share an atomic. The whole warp calls it together.
FERRULE_FUNCTION uint32 count_pair(Context context, uint32* counts, uint32 group, bool exists) {
  const uint32 lane = context.thread_index().x % warp_size;
  const bool starts = __shfl_up_sync(0xffffffff, group, 1) != group || lane == 0 || !exists;
  const uint32 heads = context.ballot(starts);
  const uint32 head = 31 - __clz(heads << (31 - lane)) - (31 - lane);
  const uint32 length = __ffsll((uint64(1) << 32 | heads) >> lane >> 1);
  const uint32 before = starts && exists ? atomicAdd(counts + group, length) : 0;
  return __shfl_sync(0xffffffff, before, head) + lane - head;
}

/// With `Places`, the counts start where the groups do, and it fills in the sorted rows. Says
/// whether the pairs that this thread saw are in order.
template <bool Places>
FERRULE_FUNCTION bool count_pairs(Context context, uint32* counts, const uint32* left_indices,
                                  const uint32* right_indices, uint32* table,
                                  const GroupingParameters& sizes) {
  constexpr int unroll = 8;
  const uint32 thread = context.thread_index().x;
  uint32* const sources = table + 4 * (1 + sizes.row_tiles);
  uint32* const places = sources + sizes.pairs * sizes.m;
  bool is_in_order = true;
  for (uint32 first = thread; first - thread < sizes.pairs; first += unroll * grouping_threads) {
    uint32 lefts[unroll];
    uint32 rights[unroll];
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      const uint32 pair = min(first + u * grouping_threads, sizes.pairs - 1);
      lefts[u] = min(left_indices[pair], sizes.lefts - 1);
      rights[u] = min(right_indices[pair], sizes.rights - 1);
      is_in_order &= lefts[u] == pair && right_indices[pair - (pair != 0)] <= right_indices[pair];
    }
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      const uint32 pair = first + u * grouping_threads;
      const uint32 place = count_pair(context, counts, rights[u], pair < sizes.pairs);
#pragma unroll 1
      for (uint32 row = 0; Places && pair < sizes.pairs && row < sizes.m; ++row) {
        sources[place * sizes.m + row] = lefts[u] * sizes.m + row;
        places[place * sizes.m + row] = pair * sizes.m + row;
      }
    }
  }
  return is_in_order;
}

/// Of the values of the threads before this one.
FERRULE_FUNCTION uint32 sum_before(Context context, uint32* totals, uint32 value) {
  const uint32 thread = context.thread_index().x;
  uint32 sum = value;
#pragma unroll
  for (int step = 1; step < warp_size; step *= 2) {
    const uint32 other = __shfl_up_sync(0xffffffff, sum, step);
    if (thread % warp_size >= step) sum += other;
  }
  if (thread % warp_size == warp_size - 1) totals[thread / warp_size] = sum;
  context.barrier();
  for (uint32 warp = 0; warp < thread / warp_size; ++warp) sum += totals[warp];
  return sum - value;
}

/// One threadgroup fills the table of Note [Groups], by a counting sort. Where a row falls within
/// its group varies from run to run, but that changes no result.
FERRULE_FUNCTION void group_rows(Context context, GroupingMemory& memory,
                                 const uint32* left_indices, const uint32* right_indices,
                                 uint32* table, const GroupingParameters& sizes) {
  constexpr int share = most_groups / grouping_threads;
  const uint32 thread = context.thread_index().x;
  uint32* const own = memory.counts + thread * share;
  for (int i = 0; i < share; ++i) own[i] = 0;
  context.barrier();
  const bool is_in_order = __syncthreads_and(
      count_pairs<false>(context, memory.counts, left_indices, right_indices, table, sizes));
  uint32 pairs = 0;
  uint32 tiles = 0;
  for (int i = 0; i < share; ++i) {
    pairs += own[i];
    tiles += (own[i] * sizes.m + sizes.tile_rows - 1) / sizes.tile_rows;
  }
  pairs = sum_before(context, memory.totals[0], pairs);
  tiles = sum_before(context, memory.totals[1], tiles);
  for (int i = 0; i < share; ++i) {
    const uint32 rows = own[i] * sizes.m;
    for (uint32 row = 0; row < rows; row += sizes.tile_rows) {
      store_vector(table + 4 * ++tiles,
                   Vector<uint32, 4>{{thread * share + i, pairs * sizes.m + row,
                                      min(rows - row, sizes.tile_rows), 0}});
    }
    const uint32 count = own[i];
    own[i] = pairs;
    pairs += count;
  }
  if (thread == grouping_threads - 1) store_vector(table, Vector<uint32, 2>{{tiles, is_in_order}});
  if (is_in_order) return;
  context.barrier();
  count_pairs<true>(context, memory.counts, left_indices, right_indices, table, sizes);
}

}  // namespace ferrule::shader
