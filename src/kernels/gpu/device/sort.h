// The order of each row. Tiles are sorted by a bitonic network in a threadgroup's memory, and then
// merged in pairs until one run is left. The index breaks ties, so the order is stable.
#pragma once

#include "ferrule/gpu/arg_reduce.h"

namespace ferrule::shader {

template <typename Rank>
struct alignas(2 * sizeof(Rank)) SortEntry {
  Rank rank;
  Rank index;
};

template <typename Rank>
FERRULE_FUNCTION bool precedes(SortEntry<Rank> a, SortEntry<Rank> b) {
  return a.rank < b.rank || (a.rank == b.rank && a.index < b.index);
}

template <typename Rank>
struct SortMemory {
  enum : int { size = sort_tile_bytes / (2 * sizeof(Rank)) };

  SortEntry<Rank> entries[size];
};

/// Sorts each stretch of `run` entries, a power of two.
template <typename Rank>
FERRULE_FUNCTION void sort_runs(Context context, FERRULE_SHARED SortMemory<Rank>& memory, int run) {
#pragma unroll 1
  for (int size = 2; size <= run; size *= 2) {
#pragma unroll 1
    for (int gap = size / 2; gap > 0; gap /= 2) {
      context.barrier();
#pragma unroll
      for (int round = 0; round < SortMemory<Rank>::size / 2 / sort_threads; ++round) {
        const int pair = round * sort_threads + context.thread_index().x;
        const int low = 2 * pair - (pair & (gap - 1));
        // The first step of each size mirrors, so that every comparison has one direction.
        const int high = low ^ (2 * gap == size ? size - 1 : gap);
        const SortEntry<Rank> a = memory.entries[low];
        const SortEntry<Rank> b = memory.entries[high];
        if (!precedes(b, a)) continue;
        memory.entries[low] = b;
        memory.entries[high] = a;
      }
    }
  }
  context.barrier();
}

/// Rows count as padded to a multiple of the run, and a threadgroup takes a tile of them all.
template <typename T>
FERRULE_FUNCTION void sort_tiles(Context context, FERRULE_SHARED SortMemory<Word<T>>& memory,
                                 FERRULE_DEVICE const T* input,
                                 FERRULE_DEVICE SortEntry<Word<T>>* runs,
                                 FERRULE_DEVICE uint32* out,
                                 FERRULE_CONSTANT SortParameters& sizes) {
  constexpr int tile = SortMemory<Word<T>>::size;
  const int run = int(sizes.run);
  const int64 padded = (sizes.length + run - 1) / run * run;
  const int64 start = int64(context.group_index().x) * tile;
  const int64 first_row = start / padded;
  const int64 first_column = start % padded;
#pragma unroll 1
  for (int i = context.thread_index().x; i < tile; i += sort_threads) {
    const int64 row = first_row + i / run;
    const int64 column = first_column + i % run;
    SortEntry<Word<T>> entry = {~Word<T>(0), ~Word<T>(0)};
    if (row < sizes.rows && column < sizes.length) {
      const T value = input[row * sizes.length + column];
      entry = {rank_of(widen(value), false), Word<T>(column)};
    }
    memory.entries[i] = entry;
  }
  sort_runs(context, memory, run);
#pragma unroll 1
  for (int i = context.thread_index().x; i < tile; i += sort_threads) {
    const int64 row = first_row + i / run;
    const int64 column = first_column + i % run;
    if (row >= sizes.rows || column >= sizes.length) continue;
    const SortEntry<Word<T>> entry = memory.entries[i];
    if (sizes.length > run) {
      runs[row * sizes.length + column] = entry;
    } else {
      out[row * sizes.length + column] = uint32(entry.index);
    }
  }
}

/// A thread finds where its `merge_lanes` results start in the two runs, and merges from there.
template <typename Rank>
FERRULE_FUNCTION void merge_runs(Context context, FERRULE_SHARED NothingShared&,
                                 FERRULE_DEVICE const SortEntry<Rank>* runs,
                                 FERRULE_DEVICE SortEntry<Rank>* merged, FERRULE_DEVICE uint32* out,
                                 FERRULE_CONSTANT SortParameters& sizes) {
  using Entry = SortEntry<Rank>;
  const int64 length = sizes.length;
  const int64 run = sizes.run;
  const int64 threads_per_row = (length + merge_lanes - 1) / merge_lanes;
  const int64 number = flat_thread_index<int64>(context);
  const int64 row = number / threads_per_row;
  if (row >= sizes.rows) return;
  const int64 column = (number - row * threads_per_row) * merge_lanes;
  const int64 done = column & (2 * run - 1);
  const int64 left_count = smaller(run, length - (column - done));
  const int64 right_count = smaller(run, length - (column - done) - left_count);
  FERRULE_DEVICE const Entry* left = runs + row * length + column - done;
  FERRULE_DEVICE const Entry* right = left + left_count;

  int64 taken = done > right_count ? done - right_count : 0;
  for (int64 most = smaller(done, left_count); taken < most;) {
    const int64 middle = (taken + most) / 2;
    if (precedes<Rank>(left[middle], right[done - 1 - middle])) {
      taken = middle + 1;
    } else {
      most = middle;
    }
  }
  const int count = int(smaller<int64>(merge_lanes, length - column));
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int64 other = done + i - taken;
    const bool from_left =
        other == right_count || (taken < left_count && precedes<Rank>(left[taken], right[other]));
    const Entry entry = *(from_left ? left + taken++ : right + other);
    if (2 * run < length) {
      merged[row * length + column + i] = entry;
    } else {
      out[row * length + column + i] = uint32(entry.index);
    }
  }
}

}  // namespace ferrule::shader
