// Arithmetic on single elements of any dtype. 16-bit floats come as float.
#pragma once

#include <cmath>
#include <complex>
#include <cstdint>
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

/// The ops that reductions, scans and scatters combine with.
template <MapOp op, typename T>
T apply(T a, T b) {
  if constexpr (op == MapOp::Add) return static_cast<T>(wrapping(a) + wrapping(b));
  if constexpr (op == MapOp::Multiply) return multiply(a, b);
  // In two steps, the comparison needs no branch.
  if constexpr (op == MapOp::Maximum || op == MapOp::Minimum) {
    if (is_nan(a)) [[unlikely]]
      return a;
    return (op == MapOp::Maximum ? a > b : a < b) ? a : b;
  }
}

}  // namespace ferrule::detail::cpu::scalar
