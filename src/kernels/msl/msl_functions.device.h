// Metal's functions of scalars and vectors. See Note [Metal elsewhere].
#pragma once

#include "ferrule/gpu/msl_vectors.h"

namespace ferrule::msl {

/// The result of a function of floats.
template <typename A, typename B = A, typename C = A, typename T = Common<Common<A, B>, C>>
using Real = conditional_t<is_floating_point_v<ElementOf<T>>, T, Like<T, float>>;

template <typename T>
constexpr T larger(T a, T b) {
  if constexpr (is_floating_point_v<T>) {
    if (!__builtin_is_constant_evaluated()) return target::maximum(a, b);
  }
  return a < b ? b : a;
}

template <typename T>
constexpr T smaller(T a, T b) {
  if constexpr (is_floating_point_v<T>) {
    if (!__builtin_is_constant_evaluated()) return target::minimum(a, b);
  }
  return b < a ? b : a;
}

template <typename T>
constexpr int bits_in = 8 * sizeof(T);
/// The bits of an integer, with no copies of its sign.
template <typename T>
constexpr ulong raw(T x) {
  return make_unsigned_t<T>(x);
}
constexpr ulong low_bits(uint count) { return count < 64 ? (1UL << count) - 1 : ULONG_MAX; }

template <typename T>
constexpr T high_product(T a, T b) {
  if constexpr (sizeof(T) < 8) {
    return conditional_t<is_signed_v<T>, long, ulong>(a) * b >> bits_in<T>;
  } else {
    const ulong a0 = uint(a), a1 = ulong(a) >> 32, b0 = uint(b), b1 = ulong(b) >> 32;
    const ulong middle = a1 * b0 + (a0 * b0 >> 32);
    const ulong high = a1 * b1 + (middle >> 32) + ((a0 * b1 + uint(middle)) >> 32);
    return high - (a < 0 ? b : 0) - (b < 0 ? a : 0);
  }
}

constexpr ulong reversed(ulong x) {
  for (ulong mask = ULONG_MAX, step = 32; step > 0; step /= 2) {
    mask ^= mask << step;
    x = (x >> step & mask) | (x & mask) << step;
  }
  return x;
}

/// sin(pi * (x + quarters / 2)). Taking whole quarters of a turn from x is exact.
inline float sine_of_turns(float x, int quarters) {
  const float rest = FERRULE_LIBM(fmod)(x, 2.0f);
  const float nearest = FERRULE_LIBM(rint)(2 * rest);
  const float angle = M_PI_F * (rest - nearest / 2);
  const int quadrant = quarters + (nearest == nearest ? int(nearest) : 0);
  const float size = quadrant & 1 ? FERRULE_LIBM(cos)(angle) : FERRULE_LIBM(sin)(angle);
  return quadrant & 2 ? -size : size;
}

namespace program::metal {

// Every function is the precise one.
namespace fast {
using namespace metal;
}
namespace precise {
using namespace metal;
}

// Each of these defines a function by its `formula` for one part, of x, y and z. Those have the
// type E, which is float for 16-bit floats. The result has as many parts, each of the type `Part`.
#define FERRULE_UNARY(name, Kind, Part, formula)                         \
  template <typename A, typename V = Kind<A>, typename T = ElementOf<V>> \
  constexpr Like<V, Part> name(A a) {                                    \
    using E = Wide<T>;                                                   \
    return map<Like<V, Part>>([](E x) { return formula; }, a);           \
  }
#define FERRULE_BINARY(name, Kind, Part, formula)                                       \
  template <typename A, typename B, typename V = Kind<A, B>, typename T = ElementOf<V>> \
  constexpr Like<V, Part> name(A a, B b) {                                              \
    using E = Wide<T>;                                                                  \
    return map<Like<V, Part>>([](E x, E y) { return formula; }, a, b);                  \
  }
#define FERRULE_TERNARY(name, Kind, formula)                                        \
  template <typename A, typename B, typename C, typename V = Kind<Common<A, B>, C>> \
  constexpr V name(A a, B b, C c) {                                                 \
    using E = Wide<ElementOf<V>>;                                                   \
    return map<V>([](E x, E y, E z) { return formula; }, a, b, c);                  \
  }
#define FERRULE_FROM_LIBM(name) FERRULE_UNARY(name, Real, T, FERRULE_LIBM(name)(x))

FERRULE_FROM_LIBM(acos)
FERRULE_FROM_LIBM(acosh)
FERRULE_FROM_LIBM(asin)
FERRULE_FROM_LIBM(asinh)
FERRULE_FROM_LIBM(atan)
FERRULE_FROM_LIBM(atanh)
FERRULE_FROM_LIBM(ceil)
FERRULE_FROM_LIBM(cos)
FERRULE_FROM_LIBM(cosh)
FERRULE_FROM_LIBM(exp)
FERRULE_FROM_LIBM(exp2)
FERRULE_FROM_LIBM(fabs)
FERRULE_FROM_LIBM(floor)
FERRULE_FROM_LIBM(log)
FERRULE_FROM_LIBM(log10)
FERRULE_FROM_LIBM(log2)
FERRULE_FROM_LIBM(rint)
FERRULE_FROM_LIBM(round)
FERRULE_FROM_LIBM(sin)
FERRULE_FROM_LIBM(sinh)
FERRULE_FROM_LIBM(sqrt)
FERRULE_FROM_LIBM(tan)
FERRULE_FROM_LIBM(tanh)
FERRULE_FROM_LIBM(trunc)
FERRULE_UNARY(ilogb, Real, int, FERRULE_LIBM(ilogb)(x))
FERRULE_BINARY(atan2, Real, T, FERRULE_LIBM(atan2)(x, y))
FERRULE_BINARY(copysign, Real, T, FERRULE_LIBM(copysign)(x, y))
FERRULE_BINARY(fdim, Real, T, FERRULE_LIBM(fdim)(x, y))
FERRULE_BINARY(fmod, Real, T, FERRULE_LIBM(fmod)(x, y))
FERRULE_BINARY(pow, Real, T, FERRULE_LIBM(pow)(x, y))
FERRULE_TERNARY(fma, Real, FERRULE_LIBM(fma)(x, y, z))

FERRULE_UNARY(exp10, Real, T, pow(10, x))
FERRULE_UNARY(rsqrt, Real, T, 1 / sqrt(x))
FERRULE_UNARY(fract, Real, T, smaller(x - floor(x), 1 - numeric_limits<T>::epsilon() * 0.5f))
FERRULE_UNARY(sinpi, Real, T, sine_of_turns(x, 0))
FERRULE_UNARY(cospi, Real, T, sine_of_turns(x, 1))
FERRULE_UNARY(tanpi, Real, T, sinpi(x) / cospi(x))
FERRULE_BINARY(powr, Real, T, pow(x, y))
FERRULE_BINARY(divide, Real, T, x / y)

FERRULE_UNARY(isnan, Real, bool, x != x)
FERRULE_UNARY(isinf, Real, bool, fabs(x) == INFINITY)
FERRULE_UNARY(isfinite, Real, bool, fabs(x) < INFINITY)
FERRULE_UNARY(isnormal, Real, bool, isfinite(x) && fabs(x) >= numeric_limits<T>::min())
FERRULE_UNARY(signbit, Real, bool, as_type<int>(x) < 0)
FERRULE_BINARY(isordered, Real, bool, x == x && y == y)
FERRULE_BINARY(isunordered, Real, bool, x != x || y != y)

FERRULE_BINARY(max, Common, T, larger(x, y))
FERRULE_BINARY(min, Common, T, smaller(x, y))
FERRULE_BINARY(fmax, Real, T, larger(x, y))
FERRULE_BINARY(fmin, Real, T, smaller(x, y))
FERRULE_TERNARY(max3, Common, larger(larger(x, y), z))
FERRULE_TERNARY(min3, Common, smaller(smaller(x, y), z))
FERRULE_TERNARY(median3, Common, larger(smaller(x, y), smaller(larger(x, y), z)))
FERRULE_TERNARY(fmax3, Real, max3(x, y, z))
FERRULE_TERNARY(fmin3, Real, min3(x, y, z))
FERRULE_TERNARY(fmedian3, Real, median3(x, y, z))
FERRULE_TERNARY(clamp, Common, smaller(larger(x, y), z))
FERRULE_UNARY(abs, Common, T, is_floating_point_v<E> ? E(fabs(x)) : E(x < 0 ? -x : x))
FERRULE_UNARY(saturate, Real, T, clamp(x, 0, 1))
FERRULE_UNARY(sign, Common, T, x > 0 ? E(1) : x < 0 ? E(-1) : x == 0 ? x : E(0))
FERRULE_BINARY(step, Real, T, y < x ? 0 : 1)
FERRULE_TERNARY(mix, Real, x + (y - x) * z)
FERRULE_TERNARY(smoothstep, Real,
                [](float t) { return t * t * (3 - 2 * t); }(saturate((z - x) / (y - x))))

FERRULE_UNARY(popcount, Common, T, target::count_ones(raw(x)))
FERRULE_UNARY(clz, Common, T, target::leading_zeros(raw(x)) - 64 + bits_in<E>)
FERRULE_UNARY(ctz, Common, T, popcount(E(~x&(x - 1))))
FERRULE_UNARY(reverse_bits, Common, T, reversed(raw(x)) >> (64 - bits_in<E>))
FERRULE_BINARY(rotate, Common, T,
               raw(x) << (y & (bits_in<E> - 1)) | raw(x) >> (-y & (bits_in<E> - 1)))
FERRULE_BINARY(absdiff, Common, make_unsigned_t<T>, raw(larger(x, y)) - raw(smaller(x, y)))
FERRULE_BINARY(hadd, Common, T, (x >> 1) + (y >> 1) + (x & y & 1))
FERRULE_BINARY(rhadd, Common, T, (x >> 1) + (y >> 1) + ((x | y) & 1))
FERRULE_BINARY(addsat, Common, T,
               y + (y < 0 ? larger(x, E(numeric_limits<E>::min() - y))
                          : smaller(x, E(numeric_limits<E>::max() - y))))
FERRULE_BINARY(subsat, Common, T,
               (y < 0 ? smaller(x, E(numeric_limits<E>::max() + y))
                      : larger(x, E(numeric_limits<E>::min() + y))) -
                   y)
FERRULE_BINARY(mulhi, Common, T, high_product(x, y))
FERRULE_BINARY(mul24, Common, T, (x * y))
FERRULE_TERNARY(madhi, Common, high_product(x, y) + z)
FERRULE_TERNARY(mad24, Common, (x * y + z))

template <typename A, typename V = Common<A>>
constexpr V extract_bits(A a, uint offset, uint count) {
  using T = ElementOf<V>;
  const auto field = [=](T x) {
    const ulong bits = raw(x) >> (offset & 63) & low_bits(count);
    const ulong sign = is_signed_v<T> && count != 0 ? 1UL << (count - 1) : 0;
    return (bits ^ sign) - sign;
  };
  return map<V>(field, a);
}

template <typename A, typename B, typename V = Common<A, B>>
constexpr V insert_bits(A base, B inserted, uint offset, uint count) {
  const ulong mask = low_bits(count) << (offset & 63);
  return map<V>([=](ulong x, ulong y) { return (x & ~mask) | (y << (offset & 63) & mask); }, base,
                inserted);
}

template <typename A, typename B, typename C, typename V = Common<A, B>,
          typename Result = conditional_t<is_vector<V>, V, Like<C, V>>>
constexpr Result select(A if_false, B if_true, C condition) {
  using T = ElementOf<V>;
  return map<Result>([](T x, T y, bool z) { return z ? y : x; }, if_false, if_true, condition);
}

template <typename A, typename B, typename V = Real<A>>
V ldexp(A a, B exponent) {
  return map<V>([](float x, int y) { return FERRULE_LIBM(ldexp)(x, y); }, a, exponent);
}

template <typename A, typename V = Real<A>>
V frexp(A a, Like<V, int>& exponent) {
  exponent = map<Like<V, int>>([](float x) { return x != 0 && isfinite(x) ? ilogb(x) + 1 : 0; }, a);
  return ldexp(a, -exponent);
}

template <typename A, typename V = Real<A>>
V modf(A a, Given<V>& whole) {
  whole = trunc(a);
  return copysign(select(V(a - whole), V(0), isinf(a)), a);
}

template <typename A, typename V = Real<A>>
V sincos(A a, Given<V>& cosine) {
  cosine = cos(a);
  return sin(a);
}

template <typename A, typename B, typename V = Real<A, B>>
V nextafter(A from, B towards) {
  using T = ElementOf<V>;
  using Bits = make_unsigned_t<T>;
  const auto next = [](T x, T y) -> T {
    if (x == y || isunordered(x, y)) return x == y ? y : x + y;
    if (x == 0) return copysign(numeric_limits<T>::denorm_min(), y);
    return as_type<T>(Bits(as_type<Bits>(x) + ((x < y) == (x > 0) ? 1 : -1)));
  };
  return map<V>(next, from, towards);
}

template <typename A, typename = Common<A>>
constexpr bool any(A a) {
  bool found = false;
  for (int i = 0; i < width<A>; ++i) found |= bool(part_at(a, i));
  return found;
}

template <typename A, typename = Common<A>>
constexpr bool all(A a) {
  return !any(!a);
}

template <typename A, typename B, typename V = Common<A, B>, Requires<is_vector<V>> = 0>
constexpr ElementOf<V> dot(A a, B b) {
  using Sums = Like<V, Wide<ElementOf<V>>>;
  const Sums products = Sums(a) * Sums(b);
  auto sum = products[0];
  for (int i = 1; i < width<V>; ++i) sum += products[i];
  return sum;
}

template <typename A, typename B, typename V = Real<A, B>, Requires<width<V> == 3> = 0>
constexpr V cross(A a, B b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

#define FERRULE_GEOMETRIC(name, Result, parameters, formula)                     \
  template <typename A, typename B = A, typename C = A, typename V = Real<A, B>, \
            typename T = ElementOf<V>, Requires<is_vector<V>> = 0>               \
  Result name parameters {                                                       \
    return formula;                                                              \
  }
FERRULE_GEOMETRIC(length_squared, T, (A a), dot(a, a))
FERRULE_GEOMETRIC(length, T, (A a), sqrt(length_squared(Like<V, float>(a))))
FERRULE_GEOMETRIC(distance_squared, T, (A a, B b), length_squared(a - b))
FERRULE_GEOMETRIC(distance, T, (A a, B b), length(a - b))
FERRULE_GEOMETRIC(normalize, V, (A a), a / length(a))
FERRULE_GEOMETRIC(reflect, V, (A incident, B normal), incident - 2 * dot(normal, incident) * normal)
FERRULE_GEOMETRIC(faceforward, V, (A normal, B incident, C reference),
                  dot(reference, incident) < 0 ? normal : -normal)

template <typename A, typename B, typename V = Real<A, B>>
V refract(A incident, B normal, float ratio) {
  const float cosine = dot(normal, incident);
  const float square = 1 - ratio * ratio * (1 - cosine * cosine);
  return square < 0 ? V(0) : ratio * incident - (ratio * cosine + sqrt(square)) * normal;
}

// Floats from 0 or -1 to 1, as the integers in a word.
#define FERRULE_PACKING(format, Integers, lowest, scale, Floats, name)                      \
  template <typename V = Floats>                                                            \
  uint pack_##name##_to_##format(Given<V> values) {                                         \
    return as_type<uint>(Integers(rint(clamp(Like<V, float>(values), lowest, 1) * scale))); \
  }                                                                                         \
  template <typename V = Floats>                                                            \
  V unpack_##format##_to_##name(uint word) {                                                \
    return V(max(Like<V, float>(as_type<Integers>(word)) / scale, lowest));                 \
  }
#define FERRULE_PACKINGS(name)                                 \
  FERRULE_PACKING(unorm4x8, uchar4, 0, 255, name##4, name)     \
  FERRULE_PACKING(snorm4x8, char4, -1, 127, name##4, name)     \
  FERRULE_PACKING(unorm2x16, ushort2, 0, 65535, name##2, name) \
  FERRULE_PACKING(snorm2x16, short2, -1, 32767, name##2, name)
FERRULE_PACKINGS(float)
FERRULE_PACKINGS(half)

}  // namespace program::metal
}  // namespace ferrule::msl
