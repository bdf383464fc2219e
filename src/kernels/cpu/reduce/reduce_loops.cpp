// The loops that reduce float32 and int32.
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

/// Reduces each of at most a vector's worth of rows to one vector.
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

/// For rows of a few elements: each lane takes one.
template <MapOp op, bool Squares, typename T>
void reduce_short_rows(T* out, const T* in, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; row += lanes<T>, in += lanes<T> * columns) {
    const auto last = static_cast<std::int32_t>(std::min(lanes<T>, rows - row) - 1);
    const Ints starts = hn::Mul(hn::Min(hn::Iota(int_tag, 0), splat(last)),
                                splat(static_cast<std::int32_t>(columns)));
    Vector<T> total = splat(identity<op, T>());
    for (std::int64_t column = 0; column < columns; ++column) {
      const Vector<T> term = hn::GatherIndex(Tag<T>(), in + column, starts);
      total = on_vectors<op>(total, Squares ? hn::Mul(term, term) : term);
    }
    store_up_to(total, out + row, rows - row);
  }
}

/// Takes a vector's worth of rows at a time, as they can share the work across lanes.
template <MapOp op, typename T, bool Squares = false>
void reduce_loop(std::byte* out, const std::byte* in, std::int64_t rows, std::int64_t columns) {
  const auto* from = reinterpret_cast<const T*>(in);
  if (columns < 8)
    return reduce_short_rows<op, Squares>(reinterpret_cast<T*>(out), from, rows, columns);
  for (std::int64_t row = 0; row < rows; row += lanes<T>) {
    const std::int64_t taken = std::min(lanes<T>, rows - row);
    Vector<T> reduced[lanes<T>];
    reduce_rows<op, Squares>(Rows<const T>{from + row * columns, columns}, taken, reduced);
    std::int64_t live = taken;
    for (std::int64_t width = lanes<T>; width > 1; width /= 2, live = (live + 1) / 2) {
      for (std::int64_t i = 0; i < live; i += 2) {
        reduced[i / 2] = reduce_pairs<op>(reduced[i], reduced[std::min(i + 1, live - 1)]);
      }
    }
    store_up_to(reduced[0], reinterpret_cast<T*>(out) + row, taken);
  }
}

template <MapOp op, typename T>
void reduce_columns(std::byte* out, const std::byte* in, std::int64_t rows, std::int64_t stride,
                    std::int64_t columns) {
  constexpr int line = line_bytes / sizeof(Vector<T>);
  const auto* from = reinterpret_cast<const T*>(in);
  auto* to = reinterpret_cast<T*>(out);
  std::int64_t column = 0;
  for (; column + line * lanes<T> <= columns; column += line * lanes<T>) {
    Vector<T> totals[line];
    FERRULE_UNROLL
    for (int j = 0; j < line; ++j) totals[j] = splat(identity<op, T>());
    // With a load of its own, each row looks like a plain run to the processor's prefetcher.
    FERRULE_UNROLL
    for (int row = 0; row < rows_in_place; ++row) {
      if (row >= rows) break;
      const T* const at = from + row * stride + column;
      FERRULE_UNROLL
      for (int j = 0; j < line; ++j) totals[j] = on_vectors<op>(totals[j], load(at + j * lanes<T>));
    }
    FERRULE_UNROLL
    for (int j = 0; j < line; ++j) store(totals[j], to + column + j * lanes<T>);
  }
  for (; column < columns; column += lanes<T>) {
    Vector<T> total = splat(identity<op, T>());
    for (std::int64_t row = 0; row < rows; ++row)
      total = on_vectors<op>(total, load_up_to(from + row * stride + column, columns - column));
    store_up_to(total, to + column, columns - column);
  }
}

template <MapOp op>
ReduceLoops loops_of(Dtype dtype) {
  if (dtype == Dtype::Int32)
    return {&reduce_loop<op, std::int32_t>, &reduce_columns<op, std::int32_t>};
  if (dtype != Dtype::Float32) return {};
  return {&reduce_loop<op, float>, &reduce_columns<op, float>,
          op == MapOp::Add ? &reduce_loop<MapOp::Add, float, true> : nullptr};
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
