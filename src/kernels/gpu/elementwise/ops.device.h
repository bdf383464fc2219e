// The element-wise ops, on single values. 16-bit floats come here as float.
//
// Each MapOp has a struct of its name, or the build fails.
#pragma once

#include "ferrule/gpu/backend.h"

namespace ferrule::shader {

template <typename T>
FERRULE_FUNCTION T highest() {
  if constexpr (is_float<T>) {
    return T(bit_cast<float>(0x7f800000));
  } else {
    return T(~Word<T>(0) >> (8 * (sizeof(Word<T>) - sizeof(T)) + is_signed<T>));
  }
}

template <typename T>
FERRULE_FUNCTION T lowest() {
  if constexpr (is_float<T>) {
    return -highest<T>();
  } else {
    return is_signed<T> ? T(-highest<T>() - 1) : T(0);
  }
}

template <typename T>
FERRULE_FUNCTION bool is_negative(T x) {
  if constexpr (is_signed<T> || is_float<T>) {
    return x < 0;
  } else {
    return false;
  }
}

namespace math {

#ifdef __CUDA_ARCH__
FERRULE_FUNCTION float erfinv(float x) { return erfinvf(x); }
FERRULE_FUNCTION double erfinv(double x) { return ::erfinv(x); }
#else
/// Metal lacks it. These are the CPU's fits.
FERRULE_FUNCTION float erfinv(float x) {
  const float w = -log(fma(-x, x, 1));
  if (w < 4) {
    return x * polynomial(w - 2, 1.377215218e+00F, 2.497681592e-01F, -1.968191205e-03F,
                          -1.692457181e-03F, 2.159896639e-04F, 7.868276597e-06F, -4.889455578e-06F,
                          2.161542977e-07F, 6.900174400e-08F);
  }
  return x * polynomial(sqrt(w) - 3, 2.832976803e+00F, 1.001674882e+00F, 9.445444532e-03F,
                        -7.636365133e-03F, 5.683905446e-03F, -3.598494072e-03F, 1.496826567e-03F,
                        -6.230347607e-05F, -3.215439271e-04F, 1.246459232e-04F);
}
#endif

}  // namespace math

// Ops that are one expression for every type that they take. A macro, as a member template cannot
// be named by a template argument.
#define FERRULE_UNARY_OP(Name, expression)    \
  struct Name {                               \
    template <typename T>                     \
    static FERRULE_FUNCTION auto apply(T x) { \
      return expression;                      \
    }                                         \
  }
#define FERRULE_BINARY_OP(Name, expression)        \
  struct Name {                                    \
    template <typename T>                          \
    static FERRULE_FUNCTION auto apply(T a, T b) { \
      return expression;                           \
    }                                              \
  }

namespace op {

FERRULE_UNARY_OP(Floor, math::floor(x));
FERRULE_UNARY_OP(Ceil, math::ceil(x));
FERRULE_UNARY_OP(Round, math::rint(x));
FERRULE_UNARY_OP(Sqrt, math::sqrt(x));
FERRULE_UNARY_OP(Rsqrt, math::rsqrt(x));
FERRULE_UNARY_OP(Exp, math::exp(x));
FERRULE_UNARY_OP(Expm1, math::expm1(x));
FERRULE_UNARY_OP(Log, math::log(x));
FERRULE_UNARY_OP(Log1p, math::log1p(x));
FERRULE_UNARY_OP(Sin, math::sin(x));
FERRULE_UNARY_OP(Cos, math::cos(x));
FERRULE_UNARY_OP(Tanh, math::tanh(x));
FERRULE_UNARY_OP(Erf, math::erf(x));
FERRULE_UNARY_OP(Log2, math::log2(x));
FERRULE_UNARY_OP(Log10, math::log10(x));
FERRULE_UNARY_OP(Tan, math::tan(x));
FERRULE_UNARY_OP(Arcsin, math::asin(x));
FERRULE_UNARY_OP(Arccos, math::acos(x));
FERRULE_UNARY_OP(Arctan, math::atan(x));
FERRULE_UNARY_OP(Sinh, math::sinh(x));
FERRULE_UNARY_OP(Cosh, math::cosh(x));
FERRULE_UNARY_OP(Arcsinh, math::asinh(x));
FERRULE_UNARY_OP(Arccosh, math::acosh(x));
FERRULE_UNARY_OP(Arctanh, math::atanh(x));
FERRULE_UNARY_OP(Erfinv, math::erfinv(x));
FERRULE_UNARY_OP(Imag, x.imag);
FERRULE_UNARY_OP(Sign, (x != x ? x : T(int(x > 0) - int(is_negative(x)))));
FERRULE_UNARY_OP(BitwiseNot, (is_bool<T> ? T(!x) : T(~Word<T>(x))));

FERRULE_BINARY_OP(Arctan2, math::atan2(a, b));
FERRULE_BINARY_OP(Less, a < b);
FERRULE_BINARY_OP(LessEqual, a <= b);
FERRULE_BINARY_OP(BitwiseAnd, (T(a & b)));
FERRULE_BINARY_OP(BitwiseOr, T(a | b));
FERRULE_BINARY_OP(BitwiseXor, T(a ^ b));
FERRULE_BINARY_OP(MakeComplex, (Complex64{float(a), float(b)}));
// A negative count is a huge one as a Word.
FERRULE_BINARY_OP(LeftShift, (Word<T>(b) < 8 * sizeof(T) ? T(Word<T>(a) << b) : T(0)));
FERRULE_BINARY_OP(RightShift, (Word<T>(b) < 8 * sizeof(T) ? T(a >> b) : T(-int(is_negative(a)))));

template <typename To>
struct Cast {
  template <typename From>
  static FERRULE_FUNCTION To apply(From x) {
    if constexpr (is_same<To, From>) {
      return x;
    } else if constexpr (is_complex<From>) {
      return is_bool<To> ? To(x.real != 0 || x.imag != 0) : apply(x.real);
    } else if constexpr (is_complex<To>) {
      return {float(x), 0};
    } else if constexpr (is_integer<To> && is_float<From>) {
      if (x >= From(highest<To>())) return highest<To>();
      if (x > From(lowest<To>())) return To(x);
      return x < 0 ? lowest<To>() : To(0);  // NaN fails every comparison.
    } else {
      return To(x);
    }
  }
};

struct Negative {
  template <typename T>
  static FERRULE_FUNCTION T apply(T x) {
    if constexpr (is_complex<T>) {
      return {-x.real, -x.imag};
    } else if constexpr (is_float<T>) {
      return -x;
    } else {
      return T(Word<T>(0) - Word<T>(x));
    }
  }
};

struct Abs {
  template <typename T>
  static FERRULE_FUNCTION T apply(T x) {
    if constexpr (is_float<T>) {
      return math::fabs(x);
    } else {
      return is_negative(x) ? Negative::apply(x) : x;
    }
  }
};

struct Sigmoid {
  template <typename T>
  static FERRULE_FUNCTION T apply(T x) {
    const T small = math::exp(-math::fabs(x));  // Never overflows.
    return (x < 0 ? small : T(1)) / (1 + small);
  }
};

struct Add {
  template <typename T>
  static FERRULE_FUNCTION T identity() {
    return T();
  }
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    if constexpr (is_complex<T>) {
      return {a.real + b.real, a.imag + b.imag};
    } else if constexpr (is_float<T>) {
      return a + b;
    } else {
      return T(Word<T>(a) + Word<T>(b));
    }
  }
};

struct Subtract {
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    if constexpr (is_complex<T>) {
      return {a.real - b.real, a.imag - b.imag};
    } else if constexpr (is_float<T>) {
      return a - b;
    } else {
      return T(Word<T>(a) - Word<T>(b));
    }
  }
};

struct Multiply {
  template <typename T>
  static FERRULE_FUNCTION T identity() {
    return Cast<T>::apply(1);
  }
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    if constexpr (is_complex<T>) {
      return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
    } else if constexpr (is_float<T>) {
      return a * b;
    } else {
      return T(Word<T>(a) * Word<T>(b));
    }
  }
};

struct Divide {
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    return a / b;
  }
  // Smith's method, which does not overflow where the quotient does not.
  static FERRULE_FUNCTION Complex64 apply(Complex64 a, Complex64 b) {
    if (b.real == 0 && b.imag == 0) return {a.real / 0.0F, a.imag / 0.0F};
    if (math::fabs(b.real) < math::fabs(b.imag)) {
      a = {a.imag, -a.real};
      b = {b.imag, -b.real};
    }
    const float ratio = b.imag / b.real;
    // Near the largest floats the sums below need room.
    const float total = math::fabs(a.real) + math::fabs(a.imag) + math::fabs(b.real);
    const float scale = total > 1e38F ? 0.5F : 1.0F;
    const float turn = ratio * scale;
    const float divisor = b.real * scale + b.imag * turn;
    return {(a.real * scale + a.imag * turn) / divisor, (a.imag * scale - a.real * turn) / divisor};
  }
};

struct Remainder {
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    if constexpr (is_float<T>) {
      const T rest = math::fmod(a, b);
      if (rest == 0) return math::copysign(T(0), b);
      return (rest < 0) != (b < 0) ? rest + b : rest;
    } else {
      if (b == 0 || (is_signed<T> && b == T(-1))) return 0;
      const T rest = a % b;
      return rest != 0 && is_negative(rest) != is_negative(b) ? T(rest + b) : rest;
    }
  }
};

struct FloorDivide {
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    if constexpr (is_float<T>) {
      if (b == 0) return a / b;
      // Flooring a / b would be wrong where that quotient rounds up to a whole number.
      const T rest = math::fmod(a, b);
      const T nearly = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
      if (nearly == 0) return math::copysign(T(0), a / b);
      const T below = math::floor(nearly);
      return nearly - below > T(0.5F) ? below + 1 : below;
    } else {
      if (b == 0) return 0;
      if (is_signed<T> && b == T(-1)) return Negative::apply(a);
      return T(a / b - T(a % b != 0 && is_negative(a) != is_negative(b)));
    }
  }
};

struct Power {
  template <typename T>
  static FERRULE_FUNCTION T apply(T base, T exponent) {
    if constexpr (is_float<T>) {
      return math::pow(base, exponent);
    } else {
      if (is_negative(exponent) && base != 1 && base != T(-1)) return 0;
      if (is_negative(exponent)) return (exponent & 1) != 0 ? base : T(1);
      Word<T> result = 1;
      Word<T> square = base;
      for (Word<T> bits = exponent; bits != 0; bits >>= 1) {
        if ((bits & 1) != 0) result *= square;
        square *= square;
      }
      return T(result);
    }
  }
};

struct Maximum {
  template <typename T>
  static FERRULE_FUNCTION T identity() {
    return lowest<T>();
  }
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    return a > b || a != a ? a : b;
  }
  static FERRULE_FUNCTION float apply(float a, float b) { return math::maximum_or_nan(a, b); }
};

struct Minimum {
  template <typename T>
  static FERRULE_FUNCTION T identity() {
    return highest<T>();
  }
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    return a < b || a != a ? a : b;
  }
  static FERRULE_FUNCTION float apply(float a, float b) { return math::minimum_or_nan(a, b); }
};

struct Equal {
  template <typename T>
  static FERRULE_FUNCTION bool apply(T a, T b) {
    return a == b;
  }
  static FERRULE_FUNCTION bool apply(Complex64 a, Complex64 b) {
    return a.real == b.real && a.imag == b.imag;
  }
};

FERRULE_BINARY_OP(NotEqual, !Equal::apply(a, b));

/// The twin of the host's `random_word`.
struct RandomWord {
  static FERRULE_FUNCTION uint32 apply(uint64 key, uint32 index, uint32 count) {
    const int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32 keys[] = {uint32(key >> 32), uint32(key), uint32(key >> 32 ^ key) ^ 0x1BD11BDA};
    const uint32 middle = count - count / 2;
    const uint32 first = index < middle ? index : index - middle;
    uint32 x = first + keys[0];
    uint32 y = (first < count / 2 ? first + middle : 0) + keys[1];
#pragma unroll
    for (int round = 0; round < 20; ++round) {
      x += y;
      y = (y << rotations[round % 8] | y >> (32 - rotations[round % 8])) ^ x;
      if (round % 4 != 3) continue;
      const int block = round / 4 + 1;
      x += keys[block % 3];
      y += keys[(block + 1) % 3] + block;
    }
    return index < middle ? x : y;
  }
};

struct Select {
  template <typename T>
  static FERRULE_FUNCTION T apply(bool condition, T if_true, T if_false) {
    return condition ? if_true : if_false;
  }
};

}  // namespace op

#undef FERRULE_UNARY_OP
#undef FERRULE_BINARY_OP

}  // namespace ferrule::shader
