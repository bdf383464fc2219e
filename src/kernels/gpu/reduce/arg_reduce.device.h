// The order in which values win an arg-reduction.
#pragma once

#include "ferrule/gpu/team.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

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

}  // namespace ferrule::shader
