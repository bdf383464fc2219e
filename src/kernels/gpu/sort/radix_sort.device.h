// The order of longer rows, one digit at a time from the lowest. A row that fits a tile never
// leaves its threadgroup. For each digit of a longer one, every tile counts its digits, a scan of
// the counts says where they go, and every tile moves its own. No threadgroup waits for another.
#pragma once

#include "ferrule/gpu/scan.h"
#include "ferrule/gpu/sort.h"

namespace ferrule::shader {

template <typename Key>
struct RadixMemory {
  enum : int { size = sort_tile_bytes / sizeof(Key), warps = sort_threads / warp_size };
  Key keys[size];
  uint16 sources[size];  ///< Where in the tile each key was at first.
  uint16 counts[warps][sort_threads];
  uint32 offsets[sort_threads];
  TeamMemory<warps * sizeof(uint32)> team;
};

template <typename Key>
FERRULE_FUNCTION int digit_of(Key key, int shift) {
  return int(key >> shift) & (sort_threads - 1);
}

/// A thread's part of a tile. A warp has a stretch of it, and takes 32 neighbours in each round.
/// With `Value`, it holds the bits of such values in place of their keys, and keeps no sources.
template <typename Key, typename Value = void>
struct TilePart {
  enum : int { most_rounds = RadixMemory<Key>::size / sort_threads };

  Context context;
  int rounds;
  Key keys[most_rounds];
  uint32
      marks[most_rounds];  ///< The source in the high half; while ranking, a place in the low one.

  FERRULE_FUNCTION int position(int round) const {
    const int member = context.thread_index().x;
    return (member / warp_size * rounds + round) * warp_size + member % warp_size;
  }

  FERRULE_FUNCTION int digit_in(Key held, int shift) const {
    if constexpr (is_same<Value, void>) {
      return digit_of(held, shift);
    } else {
      return digit_of(sort_key(bit_cast<Value>(held)), shift);
    }
  }

  /// What lies past `count` sorts last.
  template <typename T>
  FERRULE_FUNCTION void load(FERRULE_DEVICE const T* input, int count) {
    rounds = (count + sort_threads - 1) / sort_threads;
    T values[most_rounds];  // All loads are in flight before any is looked at.
#pragma unroll
    for (int round = 0; round < most_rounds; ++round) {
      values[round] = T();
      if (round < rounds && position(round) < count) values[round] = input[position(round)];
    }
#pragma unroll
    for (int round = 0; round < most_rounds; ++round) {
      const bool exists = position(round) < count;
      if constexpr (is_same<Value, void>) {
        keys[round] = exists ? sort_key<T>(values[round]) : ~Key(0);
        marks[round] = uint32(position(round)) << 16;
      } else {
        keys[round] = exists        ? bit_cast<Key>(values[round])
                      : is_float<T> ? ~Key(0)
                                    : bit_cast<Key>(highest<T>());
        marks[round] = 0;
      }
    }
  }

  FERRULE_FUNCTION void load(FERRULE_SHARED RadixMemory<Key>& memory) {
#pragma unroll
    for (int round = 0; round < most_rounds; ++round) {
      if (round >= rounds) continue;
      keys[round] = memory.keys[position(round)];
      marks[round] = uint32(memory.sources[position(round)]) << 16;
    }
  }

  /// Leaves the tile in `memory`, in the stable order of one digit. Thread d gets where digit d
  /// starts.
  FERRULE_FUNCTION uint32 sort(FERRULE_SHARED RadixMemory<Key>& memory, int shift) {
    const int member = context.thread_index().x;
    const int warp = member / warp_size;
    const uint32 earlier_lanes = (1U << (member % warp_size)) - 1;
#pragma unroll
    for (int digit = member % warp_size; digit < sort_threads; digit += warp_size)
      memory.counts[warp][digit] = 0;
#pragma unroll
    for (int round = 0; round < most_rounds; ++round) {
      if (round >= rounds) continue;
      const int digit = digit_in(keys[round], shift);
      uint32 peers = ~0U;
#pragma unroll
      for (int bit = 0; bit < digit_bits; ++bit) {
        const bool is_set = (digit >> bit & 1) != 0;
        peers &= context.ballot(is_set) ^ (is_set ? 0 : ~0U);
      }
      context.warp_barrier();
      const uint32 before = memory.counts[warp][digit];
      context.warp_barrier();
      if ((peers & earlier_lanes) == 0)
        memory.counts[warp][digit] = uint16(before + math::count_bits(peers));
      marks[round] += before + math::count_bits(peers & earlier_lanes);
    }
    context.barrier();
    const uint32 start = spread_counts(memory);
    context.barrier();
#pragma unroll
    for (int round = 0; round < most_rounds; ++round) {
      if (round >= rounds) continue;
      const int place = (marks[round] & 0xffff) + memory.counts[warp][digit_in(keys[round], shift)];
      memory.keys[place] = keys[round];
      if constexpr (is_same<Value, void>) memory.sources[place] = uint16(marks[round] >> 16);
    }
    context.barrier();
    return start;
  }

  /// Turns each warp's count of this thread's digit into the place of its first.
  FERRULE_FUNCTION uint32 spread_counts(FERRULE_SHARED RadixMemory<Key>& memory) const {
    const int digit = context.thread_index().x;
    uint32 total = 0;
#pragma unroll
    for (int warp = 0; warp < RadixMemory<Key>::warps; ++warp) total += memory.counts[warp][digit];
    const uint32 start = scan_team<op::Add>(Team<Along::X>{context}, total, memory.team).before;
    uint32 next = start;
#pragma unroll
    for (int warp = 0; warp < RadixMemory<Key>::warps; ++warp) {
      const uint32 count = memory.counts[warp][digit];
      memory.counts[warp][digit] = uint16(next);
      next += count;
    }
    return start;
  }
};

template <typename T>
FERRULE_FUNCTION void sort_rows(Context context, FERRULE_SHARED RadixMemory<Word<T>>& memory,
                                FERRULE_DEVICE const T* input, FERRULE_DEVICE uint32* out,
                                FERRULE_CONSTANT SortParameters& sizes) {
  const int64 start = context.group_index().x * sizes.length;
  TilePart<Word<T>> part = {context};
  part.load(input + start, int(sizes.length));
#pragma unroll 1
  for (int shift = 0; shift < sizes.key_bits; shift += digit_bits) {
    if (shift > 0) part.load(memory);
    part.sort(memory, shift);
  }
  for (int i = context.thread_index().x; i < sizes.length; i += sort_threads)
    out[start + i] = memory.sources[i];
}

/// The tile of a long row that a threadgroup takes.
struct RowTile {
  int64 row_start;
  int64 column;
  int count;
  int64 own_count;  ///< Where its count of this thread's digit is, in (row, digit, tile).
};

template <typename Key>
FERRULE_FUNCTION RowTile row_tile(Context context, FERRULE_CONSTANT SortParameters& sizes) {
  const int64 row = context.group_index().x / uint32(sizes.tiles);
  const int64 tile = context.group_index().x % uint32(sizes.tiles);
  const int64 column = tile * RadixMemory<Key>::size;
  return {row * sizes.length, column,
          int(smaller<int64>(sizes.length - column, RadixMemory<Key>::size)),
          (row * sort_threads + context.thread_index().x) * sizes.tiles + tile};
}

struct DigitCounts {
  uint32 of[sort_threads];
};

template <typename T>
FERRULE_FUNCTION void count_digits(Context context, FERRULE_SHARED DigitCounts& memory,
                                   FERRULE_DEVICE const T* input, FERRULE_DEVICE uint32* counts,
                                   FERRULE_CONSTANT SortParameters& sizes) {
  const RowTile tile = row_tile<Word<T>>(context, sizes);
  TilePart<Word<T>> part = {context};
  part.load(input + tile.row_start + tile.column, tile.count);
  memory.of[context.thread_index().x] = 0;
  context.barrier();
#pragma unroll
  for (int round = 0; round < part.most_rounds; ++round) {
    if (round < part.rounds && part.position(round) < tile.count)
      count_atomically(&memory.of[digit_of(part.keys[round], sizes.shift)]);
  }
  context.barrier();
  counts[tile.own_count] = memory.of[context.thread_index().x];
}

/// The first pass reads no indices, and the last writes no keys.
template <typename T>
FERRULE_FUNCTION void move_by_digit(Context context, FERRULE_SHARED RadixMemory<Word<T>>& memory,
                                    FERRULE_DEVICE const T* input, FERRULE_DEVICE uint32* out,
                                    FERRULE_DEVICE const uint32* indices,
                                    FERRULE_DEVICE const uint32* starts,
                                    FERRULE_DEVICE Word<T>* keys,
                                    FERRULE_CONSTANT SortParameters& sizes) {
  const RowTile tile = row_tile<Word<T>>(context, sizes);
  const int64 first = tile.row_start + tile.column;
  const uint32 start_in_row = starts[tile.own_count];
  TilePart<Word<T>> part = {context};
  part.load(input + first, tile.count);
  memory.offsets[context.thread_index().x] = start_in_row - part.sort(memory, sizes.shift);
  context.barrier();
  // All loads come before the first store, which for all the compiler knows could change them.
#pragma unroll
  for (int round = 0; round < part.most_rounds; ++round) {
    const int i = round * sort_threads + context.thread_index().x;
    if (i >= tile.count) continue;
    part.marks[round] = uint32(tile.column) + memory.sources[i];
    if (sizes.shift > 0) part.marks[round] = indices[tile.row_start + part.marks[round]];
  }
#pragma unroll
  for (int round = 0; round < part.most_rounds; ++round) {
    const int i = round * sort_threads + context.thread_index().x;
    if (i >= tile.count) continue;
    const Word<T> key = memory.keys[i];
    const int64 place = tile.row_start + (memory.offsets[digit_of(key, sizes.shift)] + uint32(i));
    out[place] = part.marks[round];
    if (sizes.shift + digit_bits < sizes.key_bits) keys[place] = key;
  }
}

/// The same for values of 4 or 8 bytes, with no indices.
template <typename T>
FERRULE_FUNCTION void move_values(Context context, FERRULE_SHARED RadixMemory<Word<T>>& memory,
                                  FERRULE_DEVICE const T* input, FERRULE_DEVICE Word<T>* out,
                                  FERRULE_DEVICE const uint32* starts,
                                  FERRULE_CONSTANT SortParameters& sizes) {
  const RowTile tile = row_tile<Word<T>>(context, sizes);
  const uint32 start_in_row = starts[tile.own_count];
  TilePart<Word<T>, T> part = {context};
  part.load(input + tile.row_start + tile.column, tile.count);
  memory.offsets[context.thread_index().x] = start_in_row - part.sort(memory, sizes.shift);
  context.barrier();
  out += tile.row_start;
#pragma unroll
  for (int round = 0; round < part.most_rounds; ++round) {
    const int i = round * sort_threads + context.thread_index().x;
    if (i >= tile.count) continue;
    const Word<T> bits = memory.keys[i];
    out[memory.offsets[part.digit_in(bits, sizes.shift)] + uint32(i)] = bits;
  }
}

}  // namespace ferrule::shader
