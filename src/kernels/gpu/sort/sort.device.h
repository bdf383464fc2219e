// The order of short rows, by a bitonic network in a threadgroup's memory.
#pragma once

#include "ferrule/gpu/arg_reduce.h"
#include "ferrule/gpu/ops.h"

namespace ferrule::shader {

/// Has as many bits as T, and the order of its values, with both zeros alike and NaN last.
template <typename T>
FERRULE_FUNCTION Word<T> sort_key(T value) {
  if constexpr (is_half<T>) {
    const float wide = widen(value);
    if (wide != wide) return 0xffff;
    return wide < 0 ? uint16(~value.bits) : value.bits | 0x8000;
  } else if constexpr (is_float<T>) {
    return rank_of(value, false);
  } else {
    return Word<T>(value) - Word<T>(lowest<T>());
  }
}

template <typename Key>
struct alignas(2 * sizeof(Key)) SortEntry {
  Key key;
  Key index;  ///< It breaks ties, so the order is stable.
};

template <typename Key>
struct BitonicMemory {
  SortEntry<Key> entries[2 * sort_threads];
};

/// Rows count as padded to the run, a power of two, and a threadgroup takes a few of them.
template <typename T>
FERRULE_FUNCTION void sort_short_rows(Context context,
                                      FERRULE_SHARED BitonicMemory<Word<T>>& memory,
                                      FERRULE_DEVICE const T* input, FERRULE_DEVICE uint32* out,
                                      FERRULE_CONSTANT SortParameters& sizes) {
  using Entry = SortEntry<Word<T>>;
  const int run = int(sizes.run);
  const int pair = context.thread_index().x;
  const int64 first_row = int64(context.group_index().x) * (2 * sort_threads / run);
#pragma unroll
  for (int i = pair; i < 2 * sort_threads; i += sort_threads) {
    const int64 row = first_row + i / run;
    const int column = i & (run - 1);
    Entry entry = {~Word<T>(0), ~Word<T>(0)};
    if (row < sizes.rows && column < sizes.length)
      entry = {sort_key<T>(input[row * sizes.length + column]), Word<T>(column)};
    memory.entries[i] = entry;
  }
  context.barrier();
#pragma unroll 1
  for (int size = 2; size <= run; size *= 2) {
#pragma unroll 1
    for (int gap = size / 2; gap > 0; gap /= 2) {
      const int low = 2 * pair - (pair & (gap - 1));
      // The first step of each size mirrors, so that every comparison has one direction.
      const int high = low ^ (2 * gap == size ? size - 1 : gap);
      const Entry a = memory.entries[low];
      const Entry b = memory.entries[high];
      if (b.key < a.key || (b.key == a.key && b.index < a.index)) {
        memory.entries[low] = b;
        memory.entries[high] = a;
      }
      context.barrier();
    }
  }
#pragma unroll
  for (int i = pair; i < 2 * sort_threads; i += sort_threads) {
    const int64 row = first_row + i / run;
    const int column = i & (run - 1);
    if (row < sizes.rows && column < sizes.length)
      out[row * sizes.length + column] = uint32(memory.entries[i].index);
  }
}

}  // namespace ferrule::shader
