// What a thread keeps for each kind of reduction while it goes along a row. Each has an op by which
// two totals merge, a function that adds a chunk, and one that gives the instruction's value.
//
// Along rows a total has one lane, and takes all the lanes of a chunk that exist. Down columns each
// lane has its own.
#pragma once

#include "ferrule/gpu/arg_reduce.h"
#include "ferrule/gpu/ops.h"

namespace ferrule::shader {

template <typename Op, typename T, int RowLanes, int Lanes>
FERRULE_FUNCTION void accumulate(FERRULE_THREAD Vector<Wide<T>, RowLanes>& total,
                                 Vector<T, Lanes> values, int count) {
  if constexpr (RowLanes == Lanes) {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) total.lanes[i] = Op::apply(total.lanes[i], values.wide(i));
  } else {
    Wide<T> own = values.wide(0);
#pragma unroll
    for (int i = 1; i < Lanes; ++i) {
      if (i < count) own = Op::apply(own, values.wide(i));
    }
    total.lanes[0] = Op::apply(total.lanes[0], own);
  }
}

// ArgReduce.

template <bool Smallest, typename Rank, int RowLanes, typename T, int Lanes, typename Place>
FERRULE_FUNCTION void compete(FERRULE_THREAD Vector<Candidate<Rank>, RowLanes>& best,
                              Vector<T, Lanes> values, Place place,
                              FERRULE_CONSTANT Chunking& chunking) {
  if constexpr (RowLanes == Lanes) {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      const Candidate<Rank> own = {rank_of(values.wide(i), Smallest), Rank(place.index)};
      best.lanes[i] = Winner::apply(best.lanes[i], own);
    }
  } else {
    Rank top = rank_of(values.wide(0), Smallest);
    int lane = 0;
#pragma unroll
    for (int i = 1; i < Lanes; ++i) {
      const Rank rank = rank_of(values.wide(i), Smallest);
      if (i < place.lanes && rank > top) top = rank, lane = i;
    }
    const Candidate<Rank> own = {top, Rank(place.position_of(lane, chunking))};
    best.lanes[0] = Winner::apply(best.lanes[0], own);
  }
}

template <typename Rank, int Lanes>
FERRULE_FUNCTION Vector<uint32, Lanes> winners(Vector<Candidate<Rank>, Lanes> best) {
  Vector<uint32, Lanes> result;
#pragma unroll
  for (int i = 0; i < Lanes; ++i) result.lanes[i] = uint32(best.lanes[i].index);
  return result;
}

// The sums of Note [Online reductions].

template <typename T>
FERRULE_FUNCTION bool is_finite(T x) {
  return math::fabs(x) < highest<T>();
}

template <typename T>
FERRULE_FUNCTION T finite_or_zero(T x) {
  return is_finite(x) ? x : T(0);
}

/// `sum` is that of exp(x - max), or of exp(x) while `max` is not finite.
template <typename T>
struct Exponentials {
  T max;
  T sum;

  static FERRULE_FUNCTION Exponentials none() { return {lowest<T>(), 0}; }

  FERRULE_FUNCTION T about(T centre) const { return sum * math::exp(max - centre); }

  FERRULE_FUNCTION Exponentials merged(Exponentials other) const {
    const T top = op::Maximum::apply(max, other.max);
    return {top, about(finite_or_zero(top)) + other.about(finite_or_zero(top))};
  }

  /// Either the old sum or the new term needs no exponential.
  FERRULE_FUNCTION void add(T x) {
    const bool rises = x > max;
    const T lesser = rises ? max : x;
    max = op::Maximum::apply(max, x);
    const T factor = math::exp(lesser - finite_or_zero(max));
    sum = rises ? math::fma(sum, factor, T(1)) : sum + factor;
  }

  template <int Lanes>
  FERRULE_FUNCTION void add(Vector<T, Lanes> values, int lanes) {
    Vector<T, 1> top = {{max}};
    accumulate<op::Maximum>(top, values, lanes);
    const T centre = finite_or_zero(top.lanes[0]);
    sum = about(centre);
    max = top.lanes[0];
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      const T term = math::exp(values.lanes[i] - centre);
      if (i < lanes) sum += term;
    }
  }
};

/// The sums of x - pivot and of its square. The pivot is finite, and moves to the mean whenever the
/// count has doubled, so little cancels later. With `sum` it need not be the mean exactly, which
/// makes this as exact as two passes are where the mean dwarfs the spread.
template <typename T>
struct Moments {
  T count;
  T pivot;
  T sum;
  T squares;

  static FERRULE_FUNCTION Moments none() { return {0, 0, 0, 0}; }

  FERRULE_FUNCTION T about(T centre) const {
    if (!is_finite(squares))
      return is_finite(centre) ? squares : squares + (sum - centre) * (sum - centre);
    const T shift = pivot - centre;
    const T result = math::fma(shift, math::fma(count, shift, 2 * sum), squares);
    return result < 0 ? T(0) : result;
  }

  FERRULE_FUNCTION Moments moved_to(T centre) const {
    if (!is_finite(centre)) return *this;
    return {count, centre, math::fma(count, pivot - centre, sum), about(centre)};
  }

  /// The new pivot is the same whichever comes first, and is theirs if they agree.
  FERRULE_FUNCTION Moments merged(Moments other) const {
    if (count == 0) return other;
    if (other.count == 0) return *this;
    const T total = count + other.count;
    const T half_gap = pivot / 2 - other.pivot / 2;
    const T centre = pivot / 2 + other.pivot / 2 + half_gap * ((count - other.count) / total);
    const Moments a = moved_to(centre);
    const Moments b = other.moved_to(centre);
    return {total, centre, a.sum + b.sum, a.squares + b.squares};
  }

  /// Whether so many more terms are the first, or about double the count. The first few do not.
  FERRULE_FUNCTION bool doubles_with(int terms) const {
    constexpr int fraction_bits = sizeof(T) == 8 ? 52 : 23;
    const Word<T> change = bit_cast<Word<T>>(count + 8) ^ bit_cast<Word<T>>(count + T(8 + terms));
    return count == 0 || change >> fraction_bits != 0;
  }

  FERRULE_FUNCTION void recentre(T next) {
    if (count == 0) {
      pivot = finite_or_zero(next);
    } else {
      *this = moved_to(pivot + sum / count);
    }
  }

  FERRULE_FUNCTION void add_term(T x) {
    sum += x - pivot;
    squares = math::fma(x - pivot, x - pivot, squares);
  }
};

struct MergeOnline {
  template <typename Total>
  static FERRULE_FUNCTION Total identity() {
    return Total::none();
  }
  template <typename Total>
  static FERRULE_FUNCTION Total apply(Total a, Total b) {
    return a.merged(b);
  }
};

template <typename T, int RowLanes, int Lanes>
FERRULE_FUNCTION void add_online(FERRULE_THREAD Vector<Exponentials<T>, RowLanes>& total,
                                 Vector<T, Lanes> values, int count) {
  if constexpr (RowLanes == Lanes) {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) total.lanes[i].add(values.lanes[i]);
  } else {
    total.lanes[0].add(values, count);
  }
}

template <typename T, int RowLanes, int Lanes>
FERRULE_FUNCTION void add_online(FERRULE_THREAD Vector<Moments<T>, RowLanes>& total,
                                 Vector<T, Lanes> values, int count) {
  const int terms = RowLanes == Lanes ? 1 : count;
  const T after = total.lanes[0].count + T(terms);
  if (total.lanes[0].doubles_with(terms)) {
#pragma unroll
    for (int i = 0; i < RowLanes; ++i) total.lanes[i].recentre(values.lanes[i]);
  }
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    if (RowLanes == Lanes || i < count) total.lanes[i % RowLanes].add_term(values.lanes[i]);
    total.lanes[i % RowLanes].count = after;
  }
}

template <typename Total, typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> sum_about(Vector<Total, Lanes> total, Vector<T, Lanes> centre) {
#pragma unroll
  for (int i = 0; i < Lanes; ++i) centre.lanes[i] = total.lanes[i].about(centre.lanes[i]);
  return centre;
}

}  // namespace ferrule::shader
