// Each element-wise op on single elements, as base/map_ops.h defines it. The plain loops are made
// from these.
#pragma once

#include <limits>
#include <numbers>

#include "kernels/cpu/elementwise/scalar_ops.h"

namespace ferrule::detail::cpu::scalar {

/// Halley's method, from three terms of the series, or from Winitzki's guess (2008).
template <typename T>
T erfinv(T x) {
  const double size = std::abs(x);
  if (!(size < 1))
    return size == 1 ? x * std::numeric_limits<T>::infinity() : std::numeric_limits<T>::quiet_NaN();
  const double half_root_pi = 0.5 / std::numbers::inv_sqrtpi;
  const double lead = half_root_pi * size;
  double y = lead * (1 + lead * lead * (1.0 / 3 + lead * lead * 7 / 30));
  if (size >= 0.5) {
    const double fall = std::log((1 - size) * (1 + size));
    const double middle = 2 / (std::numbers::pi * 0.147) + fall / 2;
    y = std::sqrt(std::sqrt(middle * middle - fall / 0.147) - middle);
  }
  for (int steps = size < 0.99 ? 2 : 3; steps > 0; --steps) {
    const double excess = size < 0.5 ? std::erf(y) - size : (1 - size) - std::erfc(y);
    const double step = excess * half_root_pi * std::exp(y * y);
    y -= step / (1 + y * step);
  }
  return std::copysign(static_cast<T>(y), x);
}

template <MapOp op, typename T>
auto on_elements(T a) {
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
auto on_elements(T a, T b) {
  if constexpr (op == MapOp::Add || op == MapOp::Multiply) return apply<op>(a, b);
  if constexpr (op == MapOp::Maximum || op == MapOp::Minimum) return apply<op>(a, b);
  if constexpr (op == MapOp::Subtract) return static_cast<T>(wrapping(a) - wrapping(b));
  if constexpr (op == MapOp::Divide) return a / b;
  if constexpr (op == MapOp::FloorDivide) return floor_divide(a, b);
  if constexpr (op == MapOp::Remainder) return remainder(a, b);
  if constexpr (op == MapOp::Power) return power(a, b);
  if constexpr (op == MapOp::Arctan2) return std::atan2(a, b);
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
