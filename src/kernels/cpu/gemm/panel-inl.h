// GEMM's micro-kernel: a few rows times a panel, with the sums held in registers.
#if defined(FERRULE_CPU_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_PANEL_INL_H
#undef FERRULE_CPU_PANEL_INL_H
#else
#define FERRULE_CPU_PANEL_INL_H
#endif

#include <array>
#include <utility>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

/// The sums take three quarters of the registers.
inline constexpr int strip_rows = 6;
inline constexpr int panel_vectors = vector_registers / 8;
template <typename T>
inline constexpr std::int64_t panel_width = panel_vectors* lanes<T>;

struct MultiplyAdd {
  template <typename V>
  static HWY_INLINE V add_product(V a, V b, V sum) {
    return hn::MulAdd(a, b, sum);
  }
};

/// out = a @ b, or out += a @ b. The rows of `b` and `out` are whole vectors.
template <typename T>
struct StripGemm {
  const T* a;  ///< Read an element at a time, so it needs no packing.
  TileStrides a_strides;
  Rows<const T> b;
  std::int64_t depth;
  Rows<T> out;
  bool accumulate;
};

/// One step along k. `element(i)` points to the factor of row i.
template <typename Arithmetic, typename V, int Height, int Vectors, typename T, typename Element>
HWY_INLINE void add_outer_product(V (&sums)[Height][Vectors], const T* b, const Element& element) {
  V row[Vectors];
  FERRULE_UNROLL
  for (int j = 0; j < Vectors; ++j) row[j] = load(b + j * lanes<T>);
  FERRULE_UNROLL
  for (int i = 0; i < Height; ++i) {
    T value;  // It may be a pair of bfloat16, of their alignment.
    std::memcpy(&value, static_cast<const void*>(element(i)), sizeof(T));
    const V factor = splat(value);
    FERRULE_UNROLL
    for (int j = 0; j < Vectors; ++j)
      sums[i][j] = Arithmetic::add_product(factor, row[j], sums[i][j]);
  }
}

/// `out(i)` points to row i of the result.
template <typename V, int Height, int Vectors, typename Out>
HWY_INLINE void store_strip(const V (&sums)[Height][Vectors], bool accumulate, const Out& out) {
  FERRULE_UNROLL
  for (int i = 0; i < Height; ++i) {
    auto* const row = out(i);
    FERRULE_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      auto* const to = row + j * lanes<hn::TFromV<V>>;
      store(accumulate ? hn::Add(load(to), sums[i][j]) : sums[i][j], to);
    }
  }
}

/// Steps along k between two requests to memory.
inline constexpr std::int64_t steps_in_turn = 16;

/// Given a prefetcher, for a whole strip and panel and a depth of many turns, it prefetches its
/// results and what is `upcoming` as it goes. On Ice Lake that is 1.04 times as fast.
template <typename Arithmetic, int Height, int Vectors, typename T, typename... Prefetcher>
HWY_NOINLINE void micro_kernel(const StripGemm<T>& strip, Prefetcher&... upcoming) {
  constexpr bool has_turns = sizeof...(upcoming) > 0;
  const Rows<T> out = strip.out;
  Vector<T> sums[Height][Vectors];
  FERRULE_UNROLL
  for (int i = 0; i < Height; ++i) {
    FERRULE_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      sums[i][j] = hn::Zero(Tag<T>());
      if constexpr (!has_turns) prefetch(out[i], j * lanes<T>);
    }
  }
  const T* a = strip.a;
  const T* b = strip.b.data;
  const TileStrides a_strides = strip.a_strides;
  const std::int64_t b_stride = strip.b.stride;
  for (std::int64_t turn = 0, left = strip.depth; left > 0; ++turn) {
    if (has_turns && turn < 2 * Height) {
      FERRULE_UNROLL
      for (int j = 0; j < Vectors / 2; ++j)
        prefetch(out[turn / 2], (turn % 2 * Vectors / 2 + j) * lanes<T>);
    }
    (upcoming.template advance<4>(), ...);
    std::int64_t steps = has_turns ? std::min(left, steps_in_turn) : left;
    for (left -= steps; steps > 0; --steps, a += a_strides.column, b += b_stride)
      add_outer_product<Arithmetic>(sums, b, [&](int i) { return a + i * a_strides.row; });
  }
  store_strip(sums, strip.accumulate, [&](int i) { return out[i]; });
}

/// The number of columns that `multiply_strip` computes to cover `columns` of a panel.
template <typename T>
constexpr std::int64_t covered_columns(std::int64_t columns) {
  return columns <= panel_width<T> / 2 ? panel_width<T> / 2 : panel_width<T>;
}

template <typename Arithmetic, typename T>
HWY_INLINE void multiply_strip(const StripGemm<T>& strip, std::int64_t rows, std::int64_t columns) {
  static constexpr auto by_size = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array<void (*)(const StripGemm<T>&), sizeof...(Index)>{
        &micro_kernel<Arithmetic, Index / 2 + 1, panel_vectors / (2 - Index % 2), T>...};
  }
  (std::make_integer_sequence<int, 2 * strip_rows>());
  by_size[2 * (rows - 1) + (columns > panel_width<T> / 2 ? 1 : 0)](strip);
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
