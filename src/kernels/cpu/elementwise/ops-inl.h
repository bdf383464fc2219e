// Each element-wise op on the CPU, as base/map_ops.h defines it.
//
// Every op has a line in `on_elements`, from which the plain loops are made. One that needs speed
// also has a *formula* in `on_vectors` or `on_doubles`, from which the vector loops are made, and
// the assembled ones too unless it is for real vectors alone. See Note [Traced formulas].
#ifndef FERRULE_CPU_OPS_ON_ELEMENTS
#define FERRULE_CPU_OPS_ON_ELEMENTS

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
#endif

#if defined(FERRULE_CPU_OPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_OPS_INL_H
#undef FERRULE_CPU_OPS_INL_H
#else
#define FERRULE_CPU_OPS_INL_H
#endif

#include "kernels/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace math {

/// Least-squares fits of erfinv(x) / x at Chebyshev points, in w = -log(1 - x^2) up to 4 and in its
/// root from there on. No float below 1 has a w above 16.
HWY_INLINE Doubles erfinv(Doubles x) {
  const Doubles w = hn::Abs(log(hn::NegMulAdd(x, x, splat(1.0))));
  const Doubles middle = polynomial(
      hn::Sub(w, splat(2.0)), 1.377215218e+00, 2.497681592e-01, -1.968191205e-03, -1.692457181e-03,
      2.159896639e-04, 7.868276597e-06, -4.889455578e-06, 2.161542977e-07, 6.900174400e-08);
  const Doubles tail =
      polynomial(hn::Sub(hn::Sqrt(w), splat(3.0)), 2.832976803e+00, 1.001674882e+00,
                 9.445444532e-03, -7.636365133e-03, 5.683905446e-03, -3.598494072e-03,
                 1.496826567e-03, -6.230347607e-05, -3.215439271e-04, 1.246459232e-04);
  return hn::Mul(x, hn::IfThenElse(hn::Lt(w, splat(4.0)), middle, tail));
}

/// The rarer functions of float32. In double the plain formulas serve, and are within an ulp.
template <MapOp op>
HWY_INLINE auto on_doubles(Doubles x) {
  using enum MapOp;
  [[maybe_unused]] const Doubles one = splat(1.0);
  const Doubles size = hn::Abs(x);
  // Below this an odd function that starts with slope 1 is x, to a float's precision.
  [[maybe_unused]] const auto odd = [&](Doubles result) FERRULE_INLINE_LAMBDA HWY_ATTR {
    return hn::IfThenElse(hn::Lt(size, splat(0x1p-13)), x, result);
  };
  if constexpr (op == Log2) return hn::Mul(log(x), splat(std::numbers::log2e));
  if constexpr (op == Log10) return hn::Mul(log(x), splat(std::numbers::log10e));
  if constexpr (op == Tan) return odd(tan(x));
  if constexpr (op == Arcsin) return arctan2(x, hn::Sqrt(hn::NegMulAdd(x, x, one)));
  if constexpr (op == Arccos) return arctan2(hn::Sqrt(hn::NegMulAdd(x, x, one)), x);
  if constexpr (op == Arctan) return arctan2(x, one);
  if constexpr (op == Sinh || op == Cosh) {
    const Doubles grown = exp(size);
    const Doubles shrunk = hn::Div(one, grown);
    if constexpr (op == Cosh) return hn::Mul(hn::Add(grown, shrunk), splat(0.5));
    if constexpr (op == Sinh)
      return odd(hn::CopySign(hn::Mul(hn::Sub(grown, shrunk), splat(0.5)), x));
  }
  if constexpr (op == Arcsinh)
    return odd(hn::CopySign(log(hn::Add(size, hn::Sqrt(hn::MulAdd(x, x, one)))), x));
  if constexpr (op == Arccosh)
    return log(hn::MulAdd(hn::Sqrt(hn::Sub(x, one)), hn::Sqrt(hn::Add(x, one)), x));
  if constexpr (op == Arctanh)
    return odd(hn::Mul(log(hn::Div(hn::Add(one, x), hn::Sub(one, x))), splat(0.5)));
  if constexpr (op == Erfinv) return erfinv(x);
}

template <MapOp op>
HWY_INLINE auto on_doubles([[maybe_unused]] Doubles a, [[maybe_unused]] Doubles b) {
  if constexpr (op == MapOp::Arctan2) return arctan2(a, b);
}

/// `on_doubles` for float32, if it has the op.
template <MapOp op, typename... V>
HWY_INLINE auto by_doubles([[maybe_unused]] V... x) {
  if constexpr (!std::is_void_v<decltype(on_doubles<op>(lower_doubles(x)...))>)
    return to_floats(on_doubles<op>(lower_doubles(x)...), on_doubles<op>(upper_doubles(x)...));
}

}  // namespace math

template <MapOp op, typename V>
HWY_INLINE auto on_vectors([[maybe_unused]] V a) {
  if constexpr (op == MapOp::Abs && !holds<V, std::uint32_t>) return Abs(a);
  if constexpr (op == MapOp::Negative && !holds<V, std::uint32_t>) return Neg(a);
  if constexpr (op == MapOp::Sign && holds<V, float>) {
    const V size = Abs(a);
    return IfThenElse(Gt(size, like(a, 0.0F)), CopySignToAbs(like(a, 1.0F), a), size);
  }
  if constexpr (op == MapOp::Sqrt) return Sqrt(a);
  if constexpr (op == MapOp::Rsqrt) return like(a, 1.0F) / Sqrt(a);
  if constexpr (op == MapOp::Exp) return math::exp(a);
  if constexpr (op == MapOp::Expm1) return math::expm1(a);
  if constexpr (op == MapOp::Tanh) return math::tanh(a);
  if constexpr (op == MapOp::Erf) return math::erf(a);
  if constexpr (op == MapOp::Sigmoid) return math::sigmoid(a);
  if constexpr (std::is_same_v<V, Floats>) {
    if constexpr (op == MapOp::Floor) return hn::Floor(a);
    if constexpr (op == MapOp::Ceil) return hn::Ceil(a);
    if constexpr (op == MapOp::Round) return hn::Round(a);
    if constexpr (op == MapOp::Log) return math::log(a);
    if constexpr (op == MapOp::Log1p) return math::log1p(a);
    if constexpr (op == MapOp::Sin) return math::sin(a);
    if constexpr (op == MapOp::Cos) return math::cos(a);
    if constexpr (op == MapOp::Tan) {
      return math::with_huge_angles(a, math::by_doubles<op>(a), std::tan);
    } else if constexpr (!std::is_void_v<decltype(math::by_doubles<op>(a))>) {
      return math::by_doubles<op>(a);
    }
  }
}

template <MapOp op, typename V>
HWY_INLINE auto on_vectors([[maybe_unused]] V a, [[maybe_unused]] V b) {
  if constexpr (op == MapOp::Add) return a + b;
  if constexpr (op == MapOp::Subtract) return a - b;
  if constexpr (op == MapOp::Multiply) return a * b;
  if constexpr (op == MapOp::Divide) return a / b;
  if constexpr (op == MapOp::Equal) return Eq(a, b);
  if constexpr (op == MapOp::NotEqual) return Not(Eq(a, b));
  if constexpr (op == MapOp::Less) return Lt(a, b);
  if constexpr (op == MapOp::BitwiseAnd) return And(a, b);
  if constexpr (op == MapOp::BitwiseOr) return Or(a, b);
  if constexpr (op == MapOp::BitwiseXor) return Xor(a, b);
  if constexpr (holds<V, float>) {
    if constexpr (op == MapOp::Maximum) return IfThenElse(IsNaN(a), a, math::larger(a, b));
    if constexpr (op == MapOp::Minimum) return IfThenElse(IsNaN(a), a, math::smaller(a, b));
    if constexpr (op == MapOp::LessEqual) return Le(a, b);
  } else {
    if constexpr (op == MapOp::Maximum) return Max(a, b);
    if constexpr (op == MapOp::Minimum) return Min(a, b);
    if constexpr (op == MapOp::LessEqual) return Not(Gt(a, b));
  }
  if constexpr (std::is_same_v<V, Words>) {
    if constexpr (op == MapOp::LeftShift) return IfThenElseZero(Lt(b, splat(32U)), a << b);
    if constexpr (op == MapOp::RightShift) return IfThenElseZero(Lt(b, splat(32U)), a >> b);
  }
  if constexpr (std::is_same_v<V, Floats>) {
    if constexpr (op == MapOp::Power) return math::pow(a, b);
    if constexpr (!std::is_void_v<decltype(math::by_doubles<op>(a, b))>)
      return math::by_doubles<op>(a, b);
  }
}

/// Whether `on_vectors` has the op for vectors V, whose lanes are T.
template <MapOp op, typename T, typename V>
constexpr bool has_formula() {
  if constexpr (accepts(op, dtype_of<T>()) && row_of(op).arity == 1)
    return !std::is_void_v<decltype(on_vectors<op>(std::declval<V>()))>;
  if constexpr (accepts(op, dtype_of<T>()) && row_of(op).arity == 2)
    return !std::is_void_v<decltype(on_vectors<op>(std::declval<V>(), std::declval<V>()))>;
  return false;
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
