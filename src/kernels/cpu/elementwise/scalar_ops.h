// Every Map op on single elements, as base/map_ops.h defines it. 16-bit floats come as float.
#pragma once

#include <cmath>
#include <complex>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

#include "base/convert.h"
#include "base/map_ops.h"

namespace ferrule::detail::cpu::scalar {

/// Integer arithmetic is done in an unsigned type that is not promoted to int, so that it wraps.
template <typename T>
constexpr auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>>(value);
  } else {
    return value;
  }
}

template <typename T>
constexpr bool is_negative(T value) {
  if constexpr (std::is_signed_v<T>) return value < 0;
  return false;
}

template <typename T>
constexpr bool is_nan(T value) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(value);
  return false;
}

template <typename T>
T multiply(T a, T b) {
  if constexpr (std::is_same_v<T, bool>) {
    return a && b;
  } else if constexpr (is_complex_type<T>) {
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  } else {
    return static_cast<T>(wrapping(a) * wrapping(b));
  }
}

template <typename T>
T remainder(T a, T b) {
  T rest;
  if constexpr (std::is_integral_v<T>) {
    if (b == 0 || (is_negative(b) && b == T(-1))) return 0;
    rest = a % b;
  } else {
    rest = std::fmod(a, b);
    if (rest == 0) return std::copysign(T{0}, b);
  }
  return rest != 0 && is_negative(rest) != is_negative(b) ? rest + b : rest;
}

template <typename T>
T floor_divide(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0) return 0;
    if (is_negative(b) && b == T(-1)) return static_cast<T>(-wrapping(a));
    return a / b - (a % b != 0 && is_negative(a) != is_negative(b) ? 1 : 0);
  } else {
    if (b == 0) return a / b;
    // Flooring a / b would be wrong where that rounds up to a whole number.
    const T rest = std::fmod(a, b);
    const T nearly_whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
    if (nearly_whole == 0) return std::copysign(T{0}, a / b);
    const T below = std::floor(nearly_whole);
    return nearly_whole - below > T{0.5} ? below + 1 : below;
  }
}

template <typename T>
T power(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (is_negative(exponent) && base != 1 && base != T(-1)) return 0;
    T result = 1;
    for (auto bits = wrapping(exponent); bits != 0; bits >>= 1, base = multiply(base, base)) {
      if ((bits & 1) != 0) result = multiply(result, base);
    }
    return result;
  } else {
    return std::pow(base, exponent);
  }
}

/// Newton's method, from a guess that is right for small x and in the limit of 1.
template <typename T>
T erfinv(T x) {
  const double size = std::abs(x);
  if (!(size < 1))
    return size == 1 ? x * std::numeric_limits<T>::infinity() : std::numeric_limits<T>::quiet_NaN();
  const double half_root_pi = 0.5 / std::numbers::inv_sqrtpi;
  double y = size < 0.5 ? half_root_pi * size : std::sqrt(-std::log(1 - size * size));
  for (int step = 0; step < 6; ++step) {
    // Near 1 it solves for the logarithm of erfc, which is almost a parabola.
    const double rest = std::erfc(y);
    const double excess = size < 0.5 ? std::erf(y) - size : rest * std::log((1 - size) / rest);
    y -= excess * half_root_pi * std::exp(y * y);
  }
  return std::copysign(static_cast<T>(y), x);
}

template <MapOp op, typename T>
auto apply(T a) {
  if constexpr (op == MapOp::Abs) {
    if constexpr (std::is_integral_v<T>) {
      return is_negative(a) ? static_cast<T>(-wrapping(a)) : a;
    } else {
      return std::abs(a);
    }
  }
  if constexpr (op == MapOp::Negative) return static_cast<T>(-wrapping(a));
  if constexpr (op == MapOp::Sign) return is_nan(a) ? a : T(is_negative(a) ? -1 : a != 0);
  if constexpr (op == MapOp::Floor) return std::floor(a);
  if constexpr (op == MapOp::Ceil) return std::ceil(a);
  if constexpr (op == MapOp::Round) return std::nearbyint(a);
  if constexpr (op == MapOp::Sqrt) return std::sqrt(a);
  if constexpr (op == MapOp::Rsqrt) return 1 / std::sqrt(a);
  if constexpr (op == MapOp::Exp) return std::exp(a);
  if constexpr (op == MapOp::Expm1) return std::expm1(a);
  if constexpr (op == MapOp::Log) return std::log(a);
  if constexpr (op == MapOp::Log1p) return std::log1p(a);
  if constexpr (op == MapOp::Sin) return std::sin(a);
  if constexpr (op == MapOp::Cos) return std::cos(a);
  if constexpr (op == MapOp::Tanh) return std::tanh(a);
  if constexpr (op == MapOp::Erf) return std::erf(a);
  if constexpr (op == MapOp::Log2) return std::log2(a);
  if constexpr (op == MapOp::Log10) return std::log10(a);
  if constexpr (op == MapOp::Tan) return std::tan(a);
  if constexpr (op == MapOp::Arcsin) return std::asin(a);
  if constexpr (op == MapOp::Arccos) return std::acos(a);
  if constexpr (op == MapOp::Arctan) return std::atan(a);
  if constexpr (op == MapOp::Sinh) return std::sinh(a);
  if constexpr (op == MapOp::Cosh) return std::cosh(a);
  if constexpr (op == MapOp::Arcsinh) return std::asinh(a);
  if constexpr (op == MapOp::Arccosh) return std::acosh(a);
  if constexpr (op == MapOp::Arctanh) return std::atanh(a);
  if constexpr (op == MapOp::Erfinv) return erfinv(a);
  if constexpr (op == MapOp::Sigmoid) {
    const T small = std::exp(-std::abs(a));
    return (a < 0 ? small : 1) / (1 + small);
  }
  if constexpr (op == MapOp::BitwiseNot) {
    return static_cast<T>(std::is_same_v<T, bool> ? a == 0 : ~wrapping(a));
  }
  if constexpr (op == MapOp::Imag) return a.imag();
}

template <MapOp op, typename T>
auto apply(T a, T b) {
  if constexpr (op == MapOp::Add) return static_cast<T>(wrapping(a) + wrapping(b));
  if constexpr (op == MapOp::Subtract) return static_cast<T>(wrapping(a) - wrapping(b));
  if constexpr (op == MapOp::Multiply) return multiply(a, b);
  if constexpr (op == MapOp::Divide) return a / b;
  if constexpr (op == MapOp::FloorDivide) return floor_divide(a, b);
  if constexpr (op == MapOp::Remainder) return remainder(a, b);
  if constexpr (op == MapOp::Power) return power(a, b);
  if constexpr (op == MapOp::Arctan2) return std::atan2(a, b);
  if constexpr (op == MapOp::Maximum) return a > b || is_nan(a) ? a : b;
  if constexpr (op == MapOp::Minimum) return a < b || is_nan(a) ? a : b;
  if constexpr (op == MapOp::Equal) return a == b;
  if constexpr (op == MapOp::NotEqual) return a != b;
  if constexpr (op == MapOp::Less) return a < b;
  if constexpr (op == MapOp::LessEqual) return a <= b;
  if constexpr (op == MapOp::BitwiseAnd) return static_cast<T>(a & b);
  if constexpr (op == MapOp::BitwiseOr) return static_cast<T>(a | b);
  if constexpr (op == MapOp::BitwiseXor) return static_cast<T>(a ^ b);
  if constexpr (op == MapOp::LeftShift) {
    return static_cast<T>(wrapping(b) < 8 * sizeof(T) ? wrapping(a) << b : 0);
  }
  if constexpr (op == MapOp::RightShift) {
    return wrapping(b) < 8 * sizeof(T) ? static_cast<T>(a >> b) : T(is_negative(a) ? -1 : 0);
  }
  if constexpr (op == MapOp::MakeComplex) return std::complex<float>(a, b);
}

}  // namespace ferrule::detail::cpu::scalar
