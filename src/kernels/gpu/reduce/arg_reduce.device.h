// The first index of a row's largest or smallest value.
#pragma once

#include "ferrule/gpu/team.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// The walk's operands are the input and the output.
template <int Axes>
struct ArgReduceLaunch {
  ArgReduceParameters axis;
  Walk<int64, 2, Axes> rows;
};

/// Greater for a value that should win, and greatest for NaN.
template <typename T>
FERRULE_FUNCTION Word<T> rank_of(T value, bool smallest) {
  constexpr Word<T> sign = Word<T>(1) << (8 * sizeof(Word<T>) - 1);
  Word<T> rank;
  if constexpr (is_float<T>) {
    // By its bits, since Metal may compare a subnormal number as zero.
    const Word<T> bits = bit_cast<Word<T>>(value);
    rank = bits > sign ? ~bits : bits | sign;
  } else {
    rank = Word<T>(value) ^ (is_signed<T> ? sign : 0);
  }
  return value != value ? ~Word<T>(0) : smallest ? ~rank : rank;
}

template <typename Rank>
struct Candidate {
  Rank rank;
  Rank index;
};

struct Winner {
  template <typename T>
  static FERRULE_FUNCTION T identity() {
    return {0, 0xffffffff};
  }
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    return a.rank > b.rank || (a.rank == b.rank && a.index < b.index) ? a : b;
  }
};

template <typename T, Along Direction, typename Shared, typename Launch>
FERRULE_FUNCTION void arg_reduce(Context context, FERRULE_SHARED Shared& memory,
                                 FERRULE_DEVICE const T* input, FERRULE_DEVICE uint32* out,
                                 FERRULE_DEVICE uint8* partials, FERRULE_CONSTANT Launch& launch) {
  using Entry = Candidate<Word<T>>;
  constexpr int unroll = 8;
  const Team<Direction> team = {context};
  const int64 row = team.template index_in_grid<int64>();
  const int64 rows = launch.rows.count;
  Offsets<int64, 2> at = {};
  launch.rows.move(at, row);
  const Range<int64> range =
      range_of<int64>(context, launch.axis.split, row < rows ? launch.axis.length : 0);

  Entry best = Winner::identity<Entry>();
#pragma unroll 1
  for (int64 first = range.begin + team.member(); first < range.end;
       first += unroll * team.size()) {
    // Past the end it reads the last element again, which changes nothing.
    int64 indices[unroll];
    T values[unroll];
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      indices[u] = smaller(first + u * team.size(), range.end - 1);
      values[u] = input[at.of[0] + indices[u] * launch.axis.stride];
    }
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      const Word<T> rank = rank_of(widen(values[u]), launch.axis.smallest != 0);
      best = Winner::apply(best, Entry{rank, Word<T>(indices[u])});
    }
  }
  best =
      settle<Winner>(team, repeat<1>(best), memory, launch.axis.split, partials, row, rows).get(0);
  if (row < rows && team.member() == 0 && launch.axis.split.phase != Phase::Parts) {
    out[at.of[1]] = uint32(best.index);
  }
}

}  // namespace ferrule::shader
