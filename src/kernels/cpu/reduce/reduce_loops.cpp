// The loops that reduce float32, float64, int32 and bool, and that sum the other wide dtypes.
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

/// What a loop reduces: elements of type `In`, or their squares, as values of type `Total`.
template <MapOp Op, typename Element, bool Squares = false, typename Sum = Element>
struct Terms {
  static constexpr MapOp op = Op;
  using In = Element;
  using Total = Sum;
  using V = Vector<Total>;
  static constexpr std::int64_t width = lanes<Total>;

  static HWY_INLINE V neutral() { return splat(identity<op, Total>()); }
  /// The lanes past `count` are 0.
  static HWY_INLINE V at(const In* from, std::int64_t count = width) {
    const auto elements = load_lanes(hn::Rebind<In, Tag<Total>>(), from, count);
    V v;
    if constexpr (std::is_same_v<In, Total>) {
      v = elements;
    } else {
      v = hn::PromoteTo(Tag<Total>(), elements);
    }
    return Squares ? hn::Mul(v, v) : v;
  }
};

/// Reduces each run to one vector. A lane adds at most 64 terms, and then the sums of such blocks.
template <typename Of, int Runs>
HWY_INLINE void reduce_with_care(Rows<const typename Of::In> in, std::int64_t count,
                                 typename Of::V (&totals)[Runs]) {
  using V = typename Of::V;
  constexpr MapOp op = Of::op;
  constexpr std::int64_t step = 4 * Of::width;
  const V neutral = Of::neutral();
  FERRULE_UNROLL
  for (V& total : totals) total = neutral;
  std::int64_t i = 0;
  while (i + step <= count) {
    V sums[Runs];
    FERRULE_UNROLL
    for (V& sum : sums) sum = neutral;
    for (const std::int64_t end = std::min(count, i + 16 * step); i + step <= end; i += step) {
      FERRULE_UNROLL
      for (int run = 0; run < Runs; ++run) {
        V terms[4];
        FERRULE_UNROLL
        for (int j = 0; j < 4; ++j) terms[j] = Of::at(in[run] + i + j * Of::width);
        sums[run] = on_vectors<op>(sums[run], reduce_four<op>(terms));
      }
    }
    FERRULE_UNROLL
    for (int run = 0; run < Runs; ++run) totals[run] = on_vectors<op>(totals[run], sums[run]);
  }
  for (; i < count; i += Of::width) {
    const auto inside = hn::FirstN(hn::DFromV<V>(), std::min(count - i, Of::width));
    FERRULE_UNROLL
    for (int run = 0; run < Runs; ++run) {
      const V rest = Of::at(in[run] + i, count - i);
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
template <typename Of, int Runs>
HWY_INLINE void reduce_runs(Rows<const typename Of::In> in, std::int64_t count,
                            typename Of::V (&totals)[Runs]) {
  if constexpr (std::is_same_v<typename Of::In, float> &&
                (Of::op == MapOp::Maximum || Of::op == MapOp::Minimum)) {
    if (count >= 4 * Of::width && find_extremes<Of::op>(in, count, totals)) return;
  }
  reduce_with_care<Of>(in, count, totals);
}

template <typename Of>
HWY_INLINE auto reduce_run(const typename Of::In* in, std::int64_t count) {
  typename Of::V total[1];
  reduce_runs<Of>({in, 0}, count, total);
  return total[0];
}

/// The same, with its parts as the runs.
template <typename Of>
HWY_INLINE auto reduce_long_run(const typename Of::In* in, std::int64_t count) {
  const std::int64_t part = round_down(count / runs_at_once, granule);
  const std::int64_t done = runs_at_once * part;
  typename Of::V totals[runs_at_once];
  reduce_runs<Of>({in, part}, part, totals);
  return on_vectors<Of::op>(reduce_four<Of::op>(totals), reduce_run<Of>(in + done, count - done));
}

/// Reduces each row to one vector.
template <typename Of>
HWY_INLINE void reduce_rows(Rows<const typename Of::In> in, std::int64_t rows,
                            typename Of::V* reduced) {
  const std::int64_t columns = in.stride;
  if (columns >= 2 * runs_at_once * shortest_run) {
    for (std::int64_t i = 0; i < rows; ++i) reduced[i] = reduce_long_run<Of>(in[i], columns);
    return;
  }
  // Each row of a group is followed in memory by one of the next group.
  const std::int64_t groups = columns >= shortest_run ? rows / runs_at_once : 0;
  for (std::int64_t i = 0; i < groups; ++i) {
    typename Of::V totals[runs_at_once];
    reduce_runs<Of>({in[i], groups * columns}, columns, totals);
    for (int run = 0; run < runs_at_once; ++run) reduced[i + run * groups] = totals[run];
  }
  for (std::int64_t i = groups * runs_at_once; i < rows; ++i)
    reduced[i] = reduce_run<Of>(in[i], columns);
}

/// Reduces neighbouring lanes: those of `a` go to the lower half, and those of `b` to the upper.
template <MapOp op, typename V>
HWY_INLINE V reduce_pairs(V a, V b) {
  const hn::DFromV<V> tag;
  return on_vectors<op>(hn::ConcatEven(tag, b, a), hn::ConcatOdd(tag, b, a));
}

/// Lays out rows of at most a vector with `width` lanes for each. Gives the number of vectors.
template <typename Of>
HWY_INLINE std::int64_t pad_short_rows(const typename Of::In* in, std::int64_t rows,
                                       std::int64_t columns, std::int64_t width,
                                       typename Of::V* padded) {
  using Index = hwy::MakeSigned<typename Of::Total>;
  const Tag<typename Of::Total> tag;
  const int shift = std::countr_zero(static_cast<std::uint64_t>(width));
  const auto column = hn::And(hn::Iota(Tag<Index>(), 0), splat(static_cast<Index>(width - 1)));
  const auto row = hn::ShiftRightSame(hn::Iota(Tag<Index>(), 0), shift);
  const auto length = splat(static_cast<Index>(columns));
  // The high halves of 64-bit lanes are 0.
  const Ints start = hn::Mul(hn::BitCast(int_tag, row), hn::BitCast(int_tag, length));
  const auto order = hn::IndicesFromVec(tag, hn::Add(hn::BitCast(Tag<Index>(), start), column));
  const auto is_inside = hn::RebindMask(tag, hn::Lt(column, length));
  const std::int64_t step = (Of::width >> shift) * columns;
  std::int64_t count = 0;
  for (std::int64_t left = rows * columns; left > 0; left -= step, in += step)
    padded[count++] =
        hn::IfThenElse(is_inside, hn::TableLookupLanes(Of::at(in, left), order), Of::neutral());
  return count;
}

/// Takes many rows at a time, as they can share the work across lanes.
template <typename Of>
void reduce_loop(std::byte* out, const std::byte* in, std::int64_t rows, std::int64_t columns) {
  using T = typename Of::Total;
  constexpr MapOp op = Of::op;
  constexpr std::int64_t most_vectors = 64;
  const auto* from = reinterpret_cast<const typename Of::In*>(in);
  const auto width =
      static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::min(columns, lanes<T>)));
  const std::int64_t block = columns >= shortest_run ? lanes<T> : most_vectors * lanes<T> / width;
  for (std::int64_t row = 0; row < rows; row += block) {
    const std::int64_t taken = std::min(block, rows - row);
    Vector<T> reduced[most_vectors];
    std::int64_t live = taken;
    if (columns <= lanes<T>) {
      live = pad_short_rows<Of>(from + row * columns, taken, columns, width, reduced);
    } else {
      reduce_rows<Of>({from + row * columns, columns}, taken, reduced);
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

template <typename Of>
HWY_NOINLINE void reduce_down(typename Of::Total* to, bool adds, Rows<const typename Of::In> from,
                              std::int64_t rows, std::int64_t columns) {
  using T = typename Of::Total;
  constexpr MapOp op = Of::op;
  constexpr int line = line_bytes / (lanes<T> * sizeof(typename Of::In));
  const Vector<T> neutral = Of::neutral();
  std::int64_t column = 0;
  for (; column + line * lanes<T> <= columns; column += line * lanes<T>) {
    Vector<T> totals[line];
    FERRULE_UNROLL
    for (int j = 0; j < line; ++j) totals[j] = adds ? load(to + column + j * lanes<T>) : neutral;
    for (std::int64_t first = 0; first < rows; first += rows_in_place) {
      Vector<T> parts[line];
      FERRULE_UNROLL
      for (int j = 0; j < line; ++j) parts[j] = neutral;
      // With a load of its own, each row looks like a plain run to the processor's prefetcher.
      FERRULE_UNROLL
      for (int row = 0; row < rows_in_place; ++row) {
        if (first + row >= rows) break;
        const auto* const at = from[first + row] + column;
        FERRULE_UNROLL
        for (int j = 0; j < line; ++j)
          parts[j] = on_vectors<op>(parts[j], Of::at(at + j * lanes<T>));
      }
      FERRULE_UNROLL
      for (int j = 0; j < line; ++j) totals[j] = on_vectors<op>(totals[j], parts[j]);
    }
    FERRULE_UNROLL
    for (int j = 0; j < line; ++j) store(totals[j], to + column + j * lanes<T>);
  }
  for (; column < columns; column += lanes<T>) {
    Vector<T> total = adds ? load_up_to(to + column, columns - column) : neutral;
    for (std::int64_t row = 0; row < rows; ++row)
      total = on_vectors<op>(total, Of::at(from[row] + column, columns - column));
    store_up_to(total, to + column, columns - column);
  }
}

/// Many narrow rows are first taken as fewer wide ones, which fill their vectors.
template <typename Of>
void reduce_columns(std::byte* out, bool adds, const std::byte* in, std::int64_t rows,
                    std::int64_t stride, std::int64_t columns) {
  using T = typename Of::Total;
  using In = typename Of::In;
  constexpr std::int64_t joined = granule;
  constexpr std::int64_t widest = 4 * granule;
  const Rows<const In> from{reinterpret_cast<const In*>(in), stride};
  auto* const to = reinterpret_cast<T*>(out);
  if (columns >= widest || stride != columns || rows < 4 * joined)
    return reduce_down<Of>(to, adds, from, rows, columns);
  T totals[(joined + 1) * widest];
  const std::int64_t wide = joined * columns;
  const std::int64_t rest = rows % joined;
  reduce_down<Of>(totals, false, {from.data, wide}, rows / joined, wide);
  if (rest > 0) reduce_down<Of>(totals + wide, false, from.from(rows - rest), rest, columns);
  reduce_down<Terms<Of::op, T>>(to, adds, {totals, columns}, joined + (rest > 0 ? 1 : 0), columns);
}

// A complex number is two columns of floats.
void sum_complex_rows(std::byte* out, const std::byte* in, std::int64_t rows,
                      std::int64_t columns) {
  constexpr std::int64_t size = 2 * sizeof(float);
  for (std::int64_t row = 0; row < rows; ++row)
    reduce_columns<Terms<MapOp::Add, float>>(out + row * size, false, in + row * columns * size,
                                             columns, 2, 2);
}
void sum_complex_columns(std::byte* out, bool adds, const std::byte* in, std::int64_t rows,
                         std::int64_t stride, std::int64_t columns) {
  reduce_columns<Terms<MapOp::Add, float>>(out, adds, in, rows, 2 * stride, 2 * columns);
}

/// Whether all of each row is true, or any of it. A bool is any byte.
template <bool All>
void reduce_truths(std::byte* out, const std::byte* in, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t width = lanes<std::uint8_t>;
  const Tag<std::uint8_t> tag;
  const auto* from = reinterpret_cast<const std::uint8_t*>(in);
  for (std::int64_t row = 0; row < rows; ++row, from += columns) {
    // It is the last vector, which overlaps its neighbour.
    const std::int64_t last = std::max<std::int64_t>(columns - width, 0);
    auto found = hn::IfThenElse(hn::FirstN(tag, std::min(columns, width)),
                                load_up_to(from + last, columns), splat<std::uint8_t>(All ? 1 : 0));
    for (std::int64_t at = 0; at < last; at += width)
      found = All ? hn::Min(found, load(from + at)) : hn::Or(found, load(from + at));
    const auto is_false = hn::Eq(found, hn::Zero(tag));
    out[row] = std::byte{All ? hn::AllFalse(tag, is_false) : !hn::AllTrue(tag, is_false)};
  }
}

template <typename Of>
constexpr ReduceLoops loops_over{&reduce_loop<Of>, &reduce_columns<Of>};

template <MapOp op>
ReduceLoops loops_of(Dtype dtype) {
  const bool wraps = op == MapOp::Add || op == MapOp::Multiply;
  if (dtype == Dtype::Int32 || (dtype == Dtype::UInt32 && wraps))
    return loops_over<Terms<op, std::int32_t>>;
  if (dtype == Dtype::Float32) return loops_over<Terms<op, float>>;
  if constexpr (op != MapOp::Multiply) {
    if (dtype == Dtype::Float64) return loops_over<Terms<op, double>>;
  }
  if ((dtype == Dtype::Int64 || dtype == Dtype::UInt64) && op == MapOp::Add)
    return loops_over<Terms<MapOp::Add, std::int64_t>>;
  if (dtype == Dtype::Bool && (op == MapOp::Maximum || op == MapOp::Minimum))
    return {&reduce_truths<op == MapOp::Minimum>};
  if (dtype == Dtype::Complex64 && op == MapOp::Add)
    return {&sum_complex_rows, &sum_complex_columns};
  return {};
}

}  // namespace

ReduceLoops vector_reduce_loops(ReduceOp op, Dtype dtype) {
  using enum MapOp;
  constexpr std::array by_op{loops_of<Add>, loops_of<Multiply>, loops_of<Maximum>,
                             loops_of<Minimum>};
  return by_op[static_cast<std::size_t>(op)](dtype);
}

ReduceLoops loops_of_squares(Dtype sum) {
  return sum == Dtype::Float32 ? loops_over<Terms<MapOp::Add, float, true>>
                               : loops_over<Terms<MapOp::Add, float, true, double>>;
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(vector_reduce_loops);
FERRULE_DISPATCH(loops_of_squares);
#endif
