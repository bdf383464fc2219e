// GEMV's inner loops, for attention too: a few rows times a matrix that is read once and in place.
#if defined(FERRULE_CPU_GEMV_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_GEMV_INL_H
#undef FERRULE_CPU_GEMV_INL_H
#else
#define FERRULE_CPU_GEMV_INL_H
#endif

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

/// How many rows of the matrix `dot_rows` takes at once.
inline constexpr int dot_group = 4;

/// Stores the sum of the lanes of each of a group of vectors.
template <typename V>
HWY_INLINE void store_sums(const V* v, hn::TFromV<V>* to) {
  using T = hn::TFromV<V>;
  if constexpr (lanes<T> < dot_group) {
    FERRULE_UNROLL
    for (int i = 0; i < dot_group; ++i) to[i] = sum_of(v[i]);
  } else {
    const Tag<T> tag;
    const auto pairs = [&](V a, V b) HWY_ATTR {
      return hn::Add(hn::ConcatEven(tag, b, a), hn::ConcatOdd(tag, b, a));
    };
    V all = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
    FERRULE_UNROLL
    for (std::int64_t width = lanes<T>; width > dot_group; width /= 2) all = pairs(all, all);
    HWY_ALIGN T sums[lanes<T>];
    store(all, sums);
    std::memcpy(to, sums, dot_group * sizeof(T));
  }
}

/// out[i][j] = dot(x[i], w[j]) for `Count` rows of x and `taken` of w, at most `Width`, which is
/// whole groups. It writes that many columns.
template <bool Prefetches, int Count, int Width = dot_group, typename X, typename T>
HWY_INLINE void dot_rows(Rows<const X> x, Rows<const T> w, std::int64_t taken, std::int64_t depth,
                         Rows<Wide<T>> out) {
  const T* weights[Width];
  Vector<T> sums[Count][Width];
  FERRULE_UNROLL
  for (int j = 0; j < Width; ++j) {
    weights[j] = w[std::min<std::int64_t>(j, taken - 1)];
    FERRULE_UNROLL
    for (int i = 0; i < Count; ++i) sums[i][j] = hn::Zero(Tag<T>());
  }
  // The next group is prefetched in the order of memory, if it has no gaps. On Zen 4, that and
  // prefetching only into the second cache read a third faster.
  const TileStrides prefetched =
      w.stride == depth ? TileStrides{lanes<T>, Width} : TileStrides{w.stride, 1};
  const auto step = [&](std::int64_t at, std::int64_t count) HWY_ATTR FERRULE_INLINE_LAMBDA {
    Vector<T> inputs[Count];
    FERRULE_UNROLL
    for (int i = 0; i < Count; ++i) inputs[i] = load_up_to(x[i] + at, count);
    FERRULE_UNROLL
    for (int j = 0; j < Width; ++j) {
      if constexpr (Prefetches)
        prefetch<2>(w.data, Width * w.stride + j * prefetched.row + at * prefetched.column);
      const Vector<T> weight = load_up_to(weights[j] + at, count);
      FERRULE_UNROLL
      for (int i = 0; i < Count; ++i) sums[i][j] = hn::MulAdd(inputs[i], weight, sums[i][j]);
    }
  };
  std::int64_t at = 0;
  for (; at + lanes<T> <= depth; at += lanes<T>) step(at, lanes<T>);
  if (at < depth) step(at, depth - at);
  FERRULE_UNROLL
  for (int i = 0; i < Count; ++i) {
    FERRULE_UNROLL
    for (int j = 0; j < Width; j += dot_group) store_sums(sums[i] + j, out[i] + j);
  }
}

/// The same for any number of rows of x.
template <bool Prefetches, typename X, typename T>
HWY_INLINE void dot_rows(Rows<const X> x, std::int64_t count, Rows<const T> w, std::int64_t taken,
                         std::int64_t depth, Rows<Wide<T>> out) {
  constexpr int most = vector_registers == 32 ? 4 : 2;
  for (std::int64_t i = 0; i < count; i += most) {
    if (count - i == 1) {
      dot_rows<Prefetches, 1>(x.from(i), w, taken, depth, out.from(i));
    } else if (most == 2 || count - i == 2) {
      dot_rows<Prefetches, 2>(x.from(i), w, taken, depth, out.from(i));
    } else if constexpr (most == 4) {
      if (count - i == 3) return dot_rows<Prefetches, 3>(x.from(i), w, taken, depth, out.from(i));
      dot_rows<Prefetches, 4>(x.from(i), w, taken, depth, out.from(i));
    }
  }
}

/// sums += the `Count` rows of w, each times its factor. `sums` is padded to whole vectors.
template <bool Prefetches, int Count, typename X, typename T>
HWY_INLINE void add_rows(const X* factors, std::int64_t factor_stride, Rows<const T> w,
                         std::int64_t width, Wide<T>* sums) {
  Vector<T> scales[Count];
  FERRULE_UNROLL
  for (int i = 0; i < Count; ++i)
    scales[i] = splat(static_cast<Wide<T>>(factors[i * factor_stride]));
  const auto step = [&](std::int64_t at, std::int64_t count) HWY_ATTR FERRULE_INLINE_LAMBDA {
    Vector<T> sum = hn::Mul(scales[0], load_up_to(w[0] + at, count));
    if constexpr (Prefetches) prefetch<2>(w[0] + at, Count * w.stride);
    FERRULE_UNROLL
    for (int i = 1; i < Count; ++i) {
      if constexpr (Prefetches) prefetch<2>(w[i] + at, Count * w.stride);
      sum = hn::MulAdd(scales[i], load_up_to(w[i] + at, count), sum);
    }
    store(hn::Add(load(sums + at), sum), sums + at);
  };
  std::int64_t at = 0;
  for (; at + lanes<T> <= width; at += lanes<T>) step(at, lanes<T>);
  if (at < width) step(at, width - at);
}

/// sums[i] += x[i] @ w for `count` rows of x, whose elements are `x_step` apart.
template <bool Prefetches, typename X, typename T>
HWY_INLINE void add_gemv(Rows<const X> x, std::int64_t x_step, std::int64_t count, Rows<const T> w,
                         std::int64_t depth, std::int64_t width, Rows<Wide<T>> sums) {
  constexpr int group = 8;
  std::int64_t at = 0;
  for (; at + group <= depth; at += group) {
    for (std::int64_t i = 0; i < count; ++i) {
      add_rows<Prefetches, group>(x[i] + at * x_step, x_step, w.from(at), width, sums[i]);
    }
  }
  for (; at < depth; ++at) {
    for (std::int64_t i = 0; i < count; ++i) {
      add_rows<Prefetches, 1>(x[i] + at * x_step, x_step, w.from(at), width, sums[i]);
    }
  }
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
