// The loops that reduce float32 and int32.
#include <bit>

#include "base/sizes.h"
#include "kernels/cpu/elementwise/loops.h"
#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/reduce/reduce_loops.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/elementwise/ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

template <MapOp op, typename T>
constexpr T identity() {
  using Limits = std::numeric_limits<T>;
  constexpr T highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  constexpr T lowest = Limits::has_infinity ? -highest : Limits::min();
  return op == MapOp::Add ? 0 : op == MapOp::Multiply ? 1 : op == MapOp::Maximum ? lowest : highest;
}

/// Memory serves one thread faster if it reads several runs at once: by 1.3 times on Zen 3.
constexpr int runs_at_once = 4;
/// In elements. Shorter runs are over before the processor sees that they are runs.
constexpr std::int64_t shortest_run = 1024;

template <MapOp op, typename V>
HWY_INLINE V reduce_four(const V (&v)[4]) {
  return on_vectors<op>(on_vectors<op>(v[0], v[1]), on_vectors<op>(v[2], v[3]));
}

/// Reduces each run to one vector. A lane adds at most 64 terms, and then the sums of such blocks.
template <MapOp op, bool Squares, int Runs, typename T>
HWY_INLINE void reduce_with_care(Rows<const T> in, std::int64_t count, Vector<T> (&totals)[Runs]) {
  constexpr std::int64_t step = 4 * lanes<T>;
  const Vector<T> neutral = splat(identity<op, T>());
  const auto term = [](Vector<T> v) FERRULE_INLINE_LAMBDA { return Squares ? hn::Mul(v, v) : v; };
  FERRULE_UNROLL
  for (Vector<T>& total : totals) total = neutral;
  std::int64_t i = 0;
  while (i + step <= count) {
    Vector<T> sums[Runs];
    FERRULE_UNROLL
    for (Vector<T>& sum : sums) sum = neutral;
    for (const std::int64_t end = std::min(count, i + 16 * step); i + step <= end; i += step) {
      FERRULE_UNROLL
      for (int run = 0; run < Runs; ++run) {
        Vector<T> terms[4];
        FERRULE_UNROLL
        for (int j = 0; j < 4; ++j) terms[j] = term(load(in[run] + i + j * lanes<T>));
        sums[run] = on_vectors<op>(sums[run], reduce_four<op>(terms));
      }
    }
    FERRULE_UNROLL
    for (int run = 0; run < Runs; ++run) totals[run] = on_vectors<op>(totals[run], sums[run]);
  }
  for (; i < count; i += lanes<T>) {
    const auto inside = hn::FirstN(Tag<T>(), std::min(count - i, lanes<T>));
    FERRULE_UNROLL
    for (int run = 0; run < Runs; ++run) {
      const Vector<T> rest = term(load_up_to(in[run] + i, count - i));
      totals[run] = on_vectors<op>(totals[run], hn::IfThenElse(inside, rest, neutral));
    }
  }
}

/// The same for the largest or smallest float, by the processor's own instruction. That may drop a
/// NaN, so a sum runs beside it, and if that is NaN this returns false.
template <MapOp op, int Runs>
HWY_INLINE bool find_extremes(Rows<const float> in, std::int64_t count, Floats (&best)[Runs]) {
  constexpr std::int64_t width = lanes<float>;
  const auto pick = [](Floats a, Floats b) FERRULE_INLINE_LAMBDA {
    return op == MapOp::Maximum ? hn::Max(a, b) : hn::Min(a, b);
  };
  FERRULE_UNROLL
  for (int run = 0; run < Runs; ++run) best[run] = load(in[run]);
  Floats sum = splat(0.0F);
  for (std::int64_t i = 0; i < count; i += 4 * width) {
    FERRULE_UNROLL
    for (int run = 0; run < Runs; ++run) {
      const float* from = in[run] + std::min(i, count - 4 * width);
      const Floats v[] = {load(from), load(from + width), load(from + 2 * width),
                          load(from + 3 * width)};
      best[run] = pick(best[run], pick(pick(v[0], v[1]), pick(v[2], v[3])));
      sum = hn::Add(sum, reduce_four<MapOp::Add>(v));
    }
  }
  return hn::AllFalse(float_tag, hn::IsNaN(sum));
}

/// A run's result does not depend on how many are reduced with it.
template <MapOp op, bool Squares, int Runs, typename T>
HWY_INLINE void reduce_runs(Rows<const T> in, std::int64_t count, Vector<T> (&totals)[Runs]) {
  if constexpr (std::is_same_v<T, float> && (op == MapOp::Maximum || op == MapOp::Minimum)) {
    if (count >= 4 * lanes<T> && find_extremes<op>(in, count, totals)) return;
  }
  reduce_with_care<op, Squares>(in, count, totals);
}

template <MapOp op, bool Squares, typename T>
HWY_INLINE Vector<T> reduce_run(const T* in, std::int64_t count) {
  Vector<T> total[1];
  reduce_runs<op, Squares>(Rows<const T>{in, 0}, count, total);
  return total[0];
}

/// The same, with its parts as the runs.
template <MapOp op, bool Squares, typename T>
HWY_INLINE Vector<T> reduce_long_run(const T* in, std::int64_t count) {
  const std::int64_t part = round_down(count / runs_at_once, granule);
  const std::int64_t done = runs_at_once * part;
  Vector<T> totals[runs_at_once];
  reduce_runs<op, Squares>(Rows<const T>{in, part}, part, totals);
  return on_vectors<op>(reduce_four<op>(totals), reduce_run<op, Squares>(in + done, count - done));
}

/// Reduces each row to one vector.
template <MapOp op, bool Squares, typename T>
HWY_INLINE void reduce_rows(Rows<const T> in, std::int64_t rows, Vector<T>* reduced) {
  const std::int64_t columns = in.stride;
  if (columns >= 2 * runs_at_once * shortest_run) {
    for (std::int64_t i = 0; i < rows; ++i)
      reduced[i] = reduce_long_run<op, Squares>(in[i], columns);
    return;
  }
  // Each row of a group is followed in memory by one of the next group.
  const std::int64_t groups = columns >= shortest_run ? rows / runs_at_once : 0;
  for (std::int64_t i = 0; i < groups; ++i) {
    Vector<T> totals[runs_at_once];
    reduce_runs<op, Squares>(Rows<const T>{in[i], groups * columns}, columns, totals);
    for (int run = 0; run < runs_at_once; ++run) reduced[i + run * groups] = totals[run];
  }
  for (std::int64_t i = groups * runs_at_once; i < rows; ++i)
    reduced[i] = reduce_run<op, Squares>(in[i], columns);
}

/// Reduces neighbouring lanes: those of `a` go to the lower half, and those of `b` to the upper.
template <MapOp op, typename V>
HWY_INLINE V reduce_pairs(V a, V b) {
  const hn::DFromV<V> tag;
  return on_vectors<op>(hn::ConcatEven(tag, b, a), hn::ConcatOdd(tag, b, a));
}

/// Lays out rows of at most a vector with `width` lanes for each. Gives the number of vectors.
template <MapOp op, bool Squares, typename T>
HWY_INLINE std::int64_t pad_short_rows(const T* in, std::int64_t rows, std::int64_t columns,
                                       std::int64_t width, Vector<T>* padded) {
  const Ints lane = hn::Iota(int_tag, 0);
  const Ints column = hn::And(lane, splat(static_cast<std::int32_t>(width - 1)));
  const Ints length = splat(static_cast<std::int32_t>(columns));
  const int shift = std::countr_zero(static_cast<std::uint64_t>(width));
  const auto order = hn::IndicesFromVec(
      Tag<T>(), hn::Add(hn::Mul(hn::ShiftRightSame(lane, shift), length), column));
  const auto is_inside = hn::RebindMask(Tag<T>(), hn::Lt(column, length));
  const std::int64_t step = (lanes<T> >> shift) * columns;
  std::int64_t count = 0;
  for (std::int64_t left = rows * columns; left > 0; left -= step, in += step) {
    const Vector<T> v = hn::TableLookupLanes(load_up_to(in, left), order);
    padded[count++] =
        hn::IfThenElse(is_inside, Squares ? hn::Mul(v, v) : v, splat(identity<op, T>()));
  }
  return count;
}

/// Takes many rows at a time, as they can share the work across lanes.
template <MapOp op, typename T, bool Squares = false>
void reduce_loop(std::byte* out, const std::byte* in, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t most_vectors = 64;
  const auto* from = reinterpret_cast<const T*>(in);
  const auto width =
      static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::min(columns, lanes<T>)));
  const std::int64_t block = columns >= shortest_run ? lanes<T> : most_vectors * lanes<T> / width;
  for (std::int64_t row = 0; row < rows; row += block) {
    const std::int64_t taken = std::min(block, rows - row);
    Vector<T> reduced[most_vectors];
    std::int64_t live = taken;
    if (columns <= lanes<T>) {
      live = pad_short_rows<op, Squares>(from + row * columns, taken, columns, width, reduced);
    } else {
      reduce_rows<op, Squares>(Rows<const T>{from + row * columns, columns}, taken, reduced);
    }
    for (std::int64_t left = width; left > 1; left /= 2, live = (live + 1) / 2) {
      for (std::int64_t i = 0; i < live / 2; ++i)
        reduced[i] = reduce_pairs<op>(reduced[2 * i], reduced[2 * i + 1]);
      if (live % 2 != 0) reduced[live / 2] = reduce_pairs<op>(reduced[live - 1], reduced[live - 1]);
    }
    for (std::int64_t i = 0; i < live; ++i) {
      // A sum starts from 0, whatever the length of its row.
      const Vector<T> total = op == MapOp::Add ? hn::Add(reduced[i], splat(T{0})) : reduced[i];
      store_up_to(total, reinterpret_cast<T*>(out) + row + i * lanes<T>, taken - i * lanes<T>);
    }
  }
}

template <MapOp op, bool Squares, typename T>
HWY_NOINLINE void reduce_down(T* to, Rows<const T> from, std::int64_t rows, std::int64_t columns) {
  constexpr int line = line_bytes / sizeof(Vector<T>);
  const Vector<T> neutral = splat(identity<op, T>());
  const auto term = [](Vector<T> v) FERRULE_INLINE_LAMBDA { return Squares ? hn::Mul(v, v) : v; };
  std::int64_t column = 0;
  for (; column + line * lanes<T> <= columns; column += line * lanes<T>) {
    Vector<T> totals[line];
    for (std::int64_t first = 0; first < rows; first += rows_in_place) {
      Vector<T> parts[line];
      FERRULE_UNROLL
      for (int j = 0; j < line; ++j) parts[j] = neutral;
      // With a load of its own, each row looks like a plain run to the processor's prefetcher.
      FERRULE_UNROLL
      for (int row = 0; row < rows_in_place; ++row) {
        if (first + row >= rows) break;
        const T* const at = from[first + row] + column;
        FERRULE_UNROLL
        for (int j = 0; j < line; ++j)
          parts[j] = on_vectors<op>(parts[j], term(load(at + j * lanes<T>)));
      }
      FERRULE_UNROLL
      for (int j = 0; j < line; ++j)
        totals[j] = first == 0 ? parts[j] : on_vectors<op>(totals[j], parts[j]);
    }
    FERRULE_UNROLL
    for (int j = 0; j < line; ++j) store(totals[j], to + column + j * lanes<T>);
  }
  for (; column < columns; column += lanes<T>) {
    Vector<T> total = neutral;
    for (std::int64_t row = 0; row < rows; ++row)
      total = on_vectors<op>(total, term(load_up_to(from[row] + column, columns - column)));
    store_up_to(total, to + column, columns - column);
  }
}

/// Many narrow rows are first taken as fewer wide ones, which fill their vectors.
template <MapOp op, typename T, bool Squares = false>
void reduce_columns(std::byte* out, const std::byte* in, std::int64_t rows, std::int64_t stride,
                    std::int64_t columns) {
  constexpr std::int64_t joined = granule;
  constexpr std::int64_t widest = 4 * granule;
  const Rows<const T> from{reinterpret_cast<const T*>(in), stride};
  auto* const to = reinterpret_cast<T*>(out);
  if (columns >= widest || stride != columns || rows < 4 * joined)
    return reduce_down<op, Squares>(to, from, rows, columns);
  T totals[(joined + 1) * widest];
  const std::int64_t wide = joined * columns;
  const std::int64_t rest = rows % joined;
  reduce_down<op, Squares>(totals, Rows<const T>{from.data, wide}, rows / joined, wide);
  if (rest > 0) reduce_down<op, Squares>(totals + wide, from.from(rows - rest), rest, columns);
  reduce_down<op, false>(to, Rows<const T>{totals, columns}, joined + (rest > 0 ? 1 : 0), columns);
}

template <MapOp op>
ReduceLoops loops_of(Dtype dtype) {
  if (dtype == Dtype::Int32)
    return {&reduce_loop<op, std::int32_t>, &reduce_columns<op, std::int32_t>};
  if (dtype != Dtype::Float32) return {};
  if (op != MapOp::Add) return {&reduce_loop<op, float>, &reduce_columns<op, float>};
  return {&reduce_loop<op, float>, &reduce_columns<op, float>,
          &reduce_loop<MapOp::Add, float, true>, &reduce_columns<MapOp::Add, float, true>};
}

}  // namespace

ReduceLoops vector_reduce_loops(ReduceOp op, Dtype dtype) {
  using enum MapOp;
  constexpr std::array by_op{loops_of<Add>, loops_of<Multiply>, loops_of<Maximum>,
                             loops_of<Minimum>};
  return by_op[static_cast<std::size_t>(op)](dtype);
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(vector_reduce_loops);
#endif
