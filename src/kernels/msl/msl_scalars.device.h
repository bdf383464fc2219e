// Metal's scalar types, their traits and their limits. See Note [Metal elsewhere].
// The primitives of one target must come first.
#pragma once

#define __METAL_VERSION__ 320
#define __METAL__ 1
#define __HAVE_BFLOAT__ 1
#define METAL_FUNC inline
#define coherent(scope) volatile
#undef assert
#define assert(...) void()

#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#define HUGE_VALF INFINITY
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define MAXFLOAT FLT_MAX
#define HUGE_VALH half(INFINITY)
#define HALF_MAX half(65504)
#define HALF_MIN half(0x1p-14f)
#define HALF_EPSILON half(0x1p-10f)
#define MAXHALF HALF_MAX
#define HUGE_VALBF bfloat(INFINITY)
#define BFLT_MAX bfloat(0x1.fep127f)
#define BFLT_MIN bfloat(FLT_MIN)
#define BFLT_EPSILON bfloat(0x1p-7f)
#define MAXBFLOAT BFLT_MAX
#define CHAR_BIT 8
#define CHAR_MAX 127
#define CHAR_MIN (-128)
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffffU
#define LONG_MAX 0x7fffffffffffffffL
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 0xffffffffffffffffUL
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX

// The user's code lies in `program`, as it does at the top level on Metal. Its names hide ours and
// CUDA's, and overload those of `metal`. The namespace `types` has no functions but operators, so
// that argument-dependent lookup finds no others.
namespace ferrule::msl {

namespace program {
namespace metal {}
using namespace metal;
}  // namespace program
namespace metal = program::metal;
using namespace metal;

namespace types {
template <int ExponentBits>
struct Narrow;
}  // namespace types

namespace program::metal {

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;
using intptr_t = long;
using uintptr_t = ulong;
using half = types::Narrow<5>;
using bfloat = types::Narrow<8>;

template <typename T, T Value>
struct integral_constant {
  using value_type = T;
  using type = integral_constant;
  static constexpr T value = Value;
  constexpr operator T() const { return Value; }
  constexpr T operator()() const { return Value; }
};
template <bool Value>
using bool_constant = integral_constant<bool, Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool Condition, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> {
  using type = T;
};
template <bool Condition, typename T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool Condition, typename IfTrue, typename IfFalse>
struct conditional : enable_if<true, IfTrue> {};
template <typename IfTrue, typename IfFalse>
struct conditional<false, IfTrue, IfFalse> : enable_if<true, IfFalse> {};
template <bool Condition, typename IfTrue, typename IfFalse>
using conditional_t = typename conditional<Condition, IfTrue, IfFalse>::type;

template <typename...>
using void_t = void;

#define FERRULE_REMOVER(name, pattern)          \
  template <typename T>                         \
  struct name : enable_if<true, T> {};          \
  template <typename T>                         \
  struct name<pattern> : enable_if<true, T> {}; \
  template <typename T>                         \
  using name##_t = typename name<T>::type;
FERRULE_REMOVER(remove_const, const T)
FERRULE_REMOVER(remove_cv, const T)
FERRULE_REMOVER(remove_reference, T&)
FERRULE_REMOVER(remove_pointer, T*)
template <typename T>
using remove_addrspace_t = T;
template <typename T>
using decay_t = remove_cv_t<remove_reference_t<T>>;

template <typename A, typename B>
constexpr bool is_same_v = false;
template <typename T>
constexpr bool is_same_v<T, T> = true;
template <typename A, typename B>
struct is_same : bool_constant<is_same_v<A, B>> {};

}  // namespace program::metal

template <typename T, typename... Others>
constexpr bool is_among = (is_same_v<remove_cv_t<T>, Others> || ...);
template <typename T>
constexpr bool is_narrow = is_among<T, half, bfloat>;
template <bool Condition>
using Requires = enable_if_t<Condition, int>;
/// Keeps a parameter out of deduction.
template <typename T>
using Given = enable_if_t<true, T>;
template <typename T>
T&& instance();

namespace program::metal {

#define FERRULE_PREDICATE(name, ...)     \
  template <typename T>                  \
  constexpr bool name##_v = __VA_ARGS__; \
  template <typename T>                  \
  struct name : bool_constant<name##_v<T>> {};
FERRULE_PREDICATE(is_floating_point, is_among<T, float, half, bfloat>)
FERRULE_PREDICATE(is_unsigned, is_among<T, bool, uchar, ushort, uint, ulong, unsigned long long>)
FERRULE_PREDICATE(is_signed,
                  is_among<T, char, int8_t, short, int, long, long long, float, half, bfloat>)
FERRULE_PREDICATE(is_arithmetic, is_signed_v<T> || is_unsigned_v<T>)
FERRULE_PREDICATE(is_integral, is_arithmetic_v<T> && !is_floating_point_v<T>)
FERRULE_PREDICATE(is_scalar, is_arithmetic_v<T>)
FERRULE_PREDICATE(is_pointer, !is_same_v<remove_pointer_t<remove_cv_t<T>>, remove_cv_t<T>>)

template <typename T>
using make_unsigned_t = conditional_t<sizeof(T) <= 2, conditional_t<sizeof(T) == 1, uchar, ushort>,
                                      conditional_t<sizeof(T) == 4, uint, ulong>>;

template <typename To, typename From>
constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of one size");
  return __builtin_bit_cast(To, value);
}

}  // namespace program::metal

template <typename T, typename = void>
constexpr bool is_number = false;
template <typename T>
constexpr bool is_number<T, decltype(void(static_cast<float>(instance<T>())))> = true;

constexpr float half_value(ushort bits) {
  if (target::converts_half && !__builtin_is_constant_evaluated()) return target::from_half(bits);
  const uint size = bits & 0x7fff;
  const uint normal = (size << 13) + (size >= 0x7c00 ? 224U << 23 : 112U << 23);
  const uint word = size < 0x400 ? as_type<uint>(int(size) * 0x1p-24f) : normal;
  return as_type<float>(word | uint(bits & 0x8000) << 16);
}

constexpr ushort half_bits(float value) {
  if (target::converts_half && !__builtin_is_constant_evaluated()) return target::to_half(value);
  const uint size = as_type<uint>(value) & 0x7fffffff;
  // Adding a half rounds a subnormal at just its last bit.
  const uint bits = size >= 0x47800000  ? (size > 0x7f800000 ? 0x7e00 : 0x7c00)
                    : size < 0x38800000 ? as_type<uint>(as_type<float>(size) + 0.5f) - 0x3f000000
                                        : (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  return bits | (as_type<uint>(value) >> 16 & 0x8000);
}

constexpr ushort bfloat_bits(float value) {
  if (target::converts_bfloat && !__builtin_is_constant_evaluated())
    return target::to_bfloat(value);
  const uint word = as_type<uint>(value);
  return ((word & 0x7fffffff) > 0x7f800000 ? 0x7fff0000 : word + 0x7fff + (word >> 16 & 1)) >> 16;
}

namespace types {

/// A float of 16 bits. With a float it computes as one, and otherwise it rounds each result.
template <int ExponentBits>
struct Narrow {
  ushort bits;

  Narrow() = default;
  template <typename T, Requires<is_number<T>> = 0>
  constexpr Narrow(T value)
      : bits(ExponentBits == 5 ? half_bits(float(value)) : bfloat_bits(float(value))) {}
  constexpr operator float() const {
    return ExponentBits == 5 ? half_value(bits) : as_type<float>(uint(bits) << 16);
  }

  operator float() const volatile { return as_type<Narrow>(ushort(bits)); }
  template <typename = void>  // As a template, it leaves the plain assignment trivial.
  void operator=(Narrow value) volatile {
    bits = value.bits;
  }

  constexpr Narrow operator+() const { return *this; }
  constexpr Narrow operator-() const { return as_type<Narrow>(ushort(bits ^ 0x8000)); }
  constexpr Narrow& operator++() { return *this = *this + 1; }
  constexpr Narrow& operator--() { return *this = *this - 1; }
  constexpr Narrow operator++(int) {
    const Narrow before = *this;
    return ++*this, before;
  }
  constexpr Narrow operator--(int) {
    const Narrow before = *this;
    return --*this, before;
  }
};

template <typename A, typename B>
using NarrowResult = enable_if_t<is_narrow<A> ? is_same_v<A, B> || is_integral_v<B>
                                              : is_narrow<B> && is_integral_v<A>,
                                 conditional_t<is_narrow<A>, A, B>>;

#define FERRULE_NARROW_OPERATOR(op)                              \
  template <typename A, typename B>                              \
  constexpr NarrowResult<A, B> operator op(A a, B b) {           \
    return float(a) op float(b);                                 \
  }                                                              \
  template <int Bits, typename B>                                \
  constexpr Narrow<Bits>& operator op##=(Narrow<Bits>& a, B b) { \
    return a = float(a) op float(b);                             \
  }
FERRULE_NARROW_OPERATOR(+)
FERRULE_NARROW_OPERATOR(-)
FERRULE_NARROW_OPERATOR(*)
FERRULE_NARROW_OPERATOR(/)

}  // namespace types

/// The type that arithmetic on T is done in.
template <typename T>
using Wide = conditional_t<is_narrow<T>, float, T>;

/// `c ? a : b` is ambiguous between types that convert both ways, as Narrow and float do. So each
/// arm is assigned to one of these, which needs no parentheses around it.
struct ferrule_Arm {
  template <typename T, Requires<!__is_class(T) || is_narrow<T>> = 0>
  constexpr Wide<T> operator=(T value) const {
    return value;
  }
  template <typename T, Requires<__is_class(decay_t<T>) && !is_narrow<decay_t<T>>> = 0>
  constexpr T operator=(T&& value) const {
    return static_cast<T&&>(value);
  }
};

template <typename T, int Digits, int MaxExponent>
struct FloatLimits {
  static constexpr bool is_signed = true, is_integer = false;
  static constexpr bool has_infinity = true, has_quiet_NaN = true;
  static constexpr int digits = Digits, max_exponent = MaxExponent, min_exponent = 3 - MaxExponent;

  static constexpr T epsilon() { return power(1 - Digits); }
  static constexpr T min() { return power(2 - MaxExponent); }
  static constexpr T denorm_min() { return power(2 - MaxExponent) * power(1 - Digits); }
  static constexpr T max() { return power(MaxExponent - 1) * (2 - power(1 - Digits)); }
  static constexpr T lowest() { return -max(); }
  static constexpr T infinity() { return INFINITY; }
  static constexpr T quiet_NaN() { return NAN; }

 private:
  static constexpr float power(int exponent) { return as_type<float>((exponent + 127) << 23); }
};

namespace program::metal {

template <typename T>
struct numeric_limits {
  static constexpr bool is_signed = is_signed_v<T>, is_integer = true;
  static constexpr bool has_infinity = false, has_quiet_NaN = false;
  static constexpr int digits = is_same_v<T, bool> ? 1 : 8 * sizeof(T) - is_signed;

  static constexpr T max() { return T(ULONG_MAX >> (64 - digits)); }
  static constexpr T min() { return is_signed ? T(-max() - 1) : T(); }
  static constexpr T lowest() { return min(); }
  static constexpr T epsilon() { return T(); }
  static constexpr T infinity() { return T(); }
  static constexpr T quiet_NaN() { return T(); }
};
template <typename T>
struct numeric_limits<const T> : numeric_limits<T> {};
template <>
struct numeric_limits<float> : FloatLimits<float, 24, 128> {};
template <>
struct numeric_limits<half> : FloatLimits<half, 11, 16> {};
template <>
struct numeric_limits<bfloat> : FloatLimits<bfloat, 8, 128> {};

template <typename T, size_t Count>
struct array {
  T elements[Count];

  constexpr T& operator[](size_t index) { return elements[index]; }
  constexpr const T& operator[](size_t index) const { return elements[index]; }
  constexpr T* data() { return elements; }
  constexpr const T* data() const { return elements; }
  constexpr T* begin() { return elements; }
  constexpr const T* begin() const { return elements; }
  constexpr T* end() { return elements + Count; }
  constexpr const T* end() const { return elements + Count; }
  static constexpr size_t size() { return Count; }
};

}  // namespace program::metal

#define FERRULE_CONSTANT_OF_MATHS(name, value) \
  constexpr float name##_F = value;            \
  constexpr half name##_H = value;             \
  constexpr bfloat name##_BF = value;
FERRULE_CONSTANT_OF_MATHS(M_E, 2.718281828459045f)
FERRULE_CONSTANT_OF_MATHS(M_LOG2E, 1.442695040888963f)
FERRULE_CONSTANT_OF_MATHS(M_LOG10E, 0.434294481903252f)
FERRULE_CONSTANT_OF_MATHS(M_LN2, 0.693147180559945f)
FERRULE_CONSTANT_OF_MATHS(M_LN10, 2.302585092994046f)
FERRULE_CONSTANT_OF_MATHS(M_PI, 3.141592653589793f)
FERRULE_CONSTANT_OF_MATHS(M_PI_2, 1.570796326794897f)
FERRULE_CONSTANT_OF_MATHS(M_PI_4, 0.785398163397448f)
FERRULE_CONSTANT_OF_MATHS(M_1_PI, 0.318309886183791f)
FERRULE_CONSTANT_OF_MATHS(M_2_PI, 0.636619772367581f)
FERRULE_CONSTANT_OF_MATHS(M_2_SQRTPI, 1.128379167095513f)
FERRULE_CONSTANT_OF_MATHS(M_SQRT2, 1.414213562373095f)
FERRULE_CONSTANT_OF_MATHS(M_SQRT1_2, 0.707106781186548f)

}  // namespace ferrule::msl
