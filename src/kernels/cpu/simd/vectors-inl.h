// Vectors of each element type: loads that widen, stores that round, tails and transposes.
//
// Like every -inl.h here, it is included once for each SIMD target.
#if defined(FERRULE_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_VECTORS_INL_H
#undef FERRULE_CPU_VECTORS_INL_H
#else
#define FERRULE_CPU_VECTORS_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "base/convert.h"
#include "kernels/cpu/simd/prefetch.h"
#include "kernels/cpu/simd/targets.h"

#include <hwy/highway.h>

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#ifndef FERRULE_UNROLL
#define FERRULE_UNROLL _Pragma("GCC unroll 16")
#define FERRULE_INLINE_LAMBDA __attribute__((always_inline))
#endif

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// The type that T is computed in.
template <typename T>
using Wide = std::conditional_t<is_half_type<T>, float, T>;
template <typename T>
using Tag = hn::ScalableTag<Wide<T>>;
template <typename T>
using Vector = hn::Vec<Tag<T>>;
template <typename T>
inline constexpr std::int64_t lanes = HWY_LANES(Wide<T>);

using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;
using Words = Vector<std::uint32_t>;
inline constexpr Tag<float> float_tag;
inline constexpr Tag<std::int32_t> int_tag;
inline constexpr Tag<std::uint32_t> word_tag;
inline constexpr hn::Rebind<std::uint16_t, Tag<float>> half_tag;
using Halves = hn::Vec<hn::Rebind<std::uint16_t, Tag<float>>>;

inline constexpr int vector_registers = HWY_ARCH_ARM_A64 || HWY_TARGET <= HWY_AVX3 ? 32 : 16;
inline constexpr float infinity = std::numeric_limits<float>::infinity();

/// Rows of contiguous elements.
template <typename T>
struct Rows {
  T* data;
  std::int64_t stride;

  T* operator[](std::int64_t row) const { return data + row * stride; }
  [[nodiscard]] Rows from(std::int64_t row, std::int64_t column = 0) const {
    return {data + row * stride + column, stride};
  }
  // NOLINTNEXTLINE(google-explicit-constructor): as a pointer converts.
  operator Rows<const T>() const requires(!std::is_const_v<T>) { return {data, stride}; }
};

template <typename T>
HWY_INLINE Vector<T> splat(T value) {
  return hn::Set(Tag<T>(), value);
}
/// A constant for a formula on `V`, which may be traced.
template <typename V, typename T>
HWY_INLINE Vector<T> like(V /*other*/, T value) {
  return splat(value);
}
template <typename V, typename T>
inline constexpr bool holds = std::is_same_v<V, decltype(like(std::declval<V>(), T{}))>;
HWY_INLINE Floats as_floats(Words v) { return hn::BitCast(float_tag, v); }
HWY_INLINE Words as_words(Floats v) { return hn::BitCast(word_tag, v); }

/// Rounds to bfloat16, and leaves the low half of each word undefined. With `HasShortNans`, each
/// NaN is a bfloat16 already.
template <bool HasShortNans = false, typename V>
HWY_INLINE auto bfloat16_words(V v) {
  const auto word = as_words(v);
  const auto rounded = word + like(v, 0x7fffU) + And(ShiftRight<16>(word), like(v, 1U));
  if constexpr (HasShortNans) return rounded;
  return as_words(
      IfThenElse(IsNaN(v), as_floats(Or(word, like(v, 0x400000U))), as_floats(rounded)));
}

/// The bits of `v` as a 16-bit float, rounded to nearest.
template <typename T>
HWY_INLINE Halves narrow(Floats v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return hn::TruncateTo(half_tag, hn::ShiftRight<16>(bfloat16_words(v)));
  } else {
#if HWY_TARGET <= HWY_AVX2 || HWY_ARCH_ARM_A64
    return hn::BitCast(half_tag, hn::DemoteTo(hn::Rebind<hwy::float16_t, Tag<float>>(), v));
#else  // Highway's emulation truncates, and has no infinities.
    HWY_ALIGN float wide[lanes<float>];
    std::uint16_t bits[lanes<float>];
    hn::Store(v, float_tag, wide);
    for (int i = 0; i < lanes<float>; ++i) bits[i] = Float16(wide[i]).bits;
    return hn::LoadU(half_tag, bits);
#endif
  }
}

template <typename T>
HWY_INLINE Floats widen(Halves bits) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return as_floats(hn::ShiftLeft<16>(hn::PromoteTo(word_tag, bits)));
  } else {
#if HWY_TARGET <= HWY_AVX2 || HWY_ARCH_ARM_A64
    return hn::PromoteTo(float_tag, hn::BitCast(hn::Rebind<hwy::float16_t, Tag<float>>(), bits));
#else
    const Words word = hn::PromoteTo(word_tag, bits);
    const Words shifted = hn::ShiftLeft<13>(hn::And(word, splat(0x7fffU)));
    const Floats finite = hn::Mul(as_floats(shifted), splat(0x1p112F));
    const Floats magnitude =
        hn::IfThenElse(hn::Ge(finite, splat(0x1p16F)), hn::Or(finite, splat(infinity)), finite);
    return hn::CopySignToAbs(magnitude, as_floats(hn::ShiftLeft<16>(word)));
#endif
  }
}

/// To the precision of a 16-bit float.
template <typename T>
HWY_INLINE Floats round_to(Floats v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return as_floats(hn::And(bfloat16_words(v), splat(0xffff0000U)));
  } else {
    return widen<T>(narrow<T>(v));
  }
}

template <typename T>
HWY_INLINE Vector<T> load(const T* from) {
  if constexpr (is_half_type<T>) {
    return widen<T>(hn::LoadU(half_tag, reinterpret_cast<const std::uint16_t*>(from)));
  } else {
    return hn::LoadU(Tag<T>(), from);
  }
}

template <typename T>
HWY_INLINE void store(Vector<T> v, T* to) {
  if constexpr (is_half_type<T>) {
    hn::StoreU(narrow<T>(v), half_tag, reinterpret_cast<std::uint16_t*>(to));
  } else {
    hn::StoreU(v, Tag<T>(), to);
  }
}

/// Reads `count` lanes, or all if there are fewer than that, and gives zeros for the others.
template <typename D>
HWY_INLINE hn::Vec<D> load_lanes(D tag, const hn::TFromD<D>* from, std::int64_t count) {
  constexpr auto width = static_cast<std::int64_t>(hn::MaxLanes(D()));
  if (HWY_LIKELY(count >= width)) return hn::LoadU(tag, from);
  if (count <= 0) return hn::Zero(tag);
#if HWY_TARGET <= HWY_AVX3
  return hn::MaskedLoad(hn::FirstN(tag, count), tag, from);
#else
  hn::TFromD<D> padded[width] = {};
  std::memcpy(padded, static_cast<const void*>(from), count * sizeof(*from));
  return hn::LoadU(tag, padded);
#endif
}

template <typename D>
HWY_INLINE void store_lanes(hn::Vec<D> v, D tag, hn::TFromD<D>* to, std::int64_t count) {
  constexpr auto width = static_cast<std::int64_t>(hn::MaxLanes(D()));
  if (HWY_LIKELY(count >= width)) return hn::StoreU(v, tag, to);
  if (count <= 0) return;
#if HWY_TARGET <= HWY_AVX3
  hn::BlendedStore(v, hn::FirstN(tag, count), tag, to);
#else
  hn::TFromD<D> padded[width];
  hn::StoreU(v, tag, padded);
  std::memcpy(static_cast<void*>(to), padded, count * sizeof(*to));
#endif
}

/// As `load` and `store`, but they touch no more than `count` elements.
template <typename T>
HWY_INLINE Vector<T> load_up_to(const T* from, std::int64_t count) {
  if constexpr (is_half_type<T>) {
    return widen<T>(load_lanes(half_tag, reinterpret_cast<const std::uint16_t*>(from), count));
  } else {
    return load_lanes(Tag<T>(), from, count);
  }
}

template <typename T>
HWY_INLINE void store_up_to(Vector<T> v, T* to, std::int64_t count) {
  if constexpr (is_half_type<T>) {
    store_lanes(narrow<T>(v), half_tag, reinterpret_cast<std::uint16_t*>(to), count);
  } else {
    store_lanes(v, Tag<T>(), to, count);
  }
}

template <typename From, typename To>
HWY_INLINE void convert_run(const From* from, To* to, std::int64_t count) {
  std::int64_t i = 0;
  for (; i + lanes<To> <= count; i += lanes<To>) store(load(from + i), to + i);
  if (i < count) store_up_to(load_up_to(from + i, count - i), to + i, count - i);
}

template <typename V>
HWY_INLINE hn::TFromV<V> sum_of(V v) {
  return hn::GetLane(hn::SumOfLanes(hn::DFromV<V>(), v));
}

/// Moves the even lanes to the first half of the vectors, and the odd ones to the second.
template <typename V, std::size_t Count>
HWY_INLINE void unzip(V (&rows)[Count]) {
  const hn::DFromV<V> tag;
  V next[Count];
  FERRULE_UNROLL
  for (std::size_t i = 0; i < Count / 2; ++i) {
    next[i] = hn::ConcatEven(tag, rows[2 * i + 1], rows[2 * i]);
    next[i + Count / 2] = hn::ConcatOdd(tag, rows[2 * i + 1], rows[2 * i]);
  }
  FERRULE_UNROLL
  for (std::size_t i = 0; i < Count; ++i) rows[i] = next[i];
}

/// Transposes a square of vectors. Each round moves one bit of the lane's index to the vector's.
template <typename V, std::size_t Count>
HWY_INLINE void transpose(V (&rows)[Count]) {
  const hn::DFromV<V> tag;
  // AVX2 is quick only within the halves of a vector, so they are transposed apart and exchanged.
  constexpr std::size_t side = HWY_TARGET == HWY_AVX2 && sizeof(V) == 32 ? Count / 2 : Count;
  FERRULE_UNROLL
  for (std::size_t round = side; round > 1; round /= 2) {
    if constexpr (side < Count) {
      V next[Count];
      FERRULE_UNROLL
      for (std::size_t i = 0; i < Count / 2; ++i) {
        const std::size_t first = i + i / (side / 2) * (side / 2);
        next[2 * i] = hn::InterleaveLower(tag, rows[first], rows[first + side / 2]);
        next[2 * i + 1] = hn::InterleaveUpper(tag, rows[first], rows[first + side / 2]);
      }
      FERRULE_UNROLL
      for (std::size_t i = 0; i < Count; ++i) rows[i] = next[i];
    } else {
      unzip(rows);
    }
  }
  if constexpr (side < Count) {
    FERRULE_UNROLL
    for (std::size_t i = 0; i < side; ++i) {
      const V lower = hn::ConcatLowerLower(tag, rows[i + side], rows[i]);
      rows[i + side] = hn::ConcatUpperUpper(tag, rows[i + side], rows[i]);
      rows[i] = lower;
    }
  }
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
