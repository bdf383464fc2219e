// The element-wise ops on vectors of 32-bit elements.
//
// Every op has a line in element_ops.h. One that needs speed also has a *formula* in `on_vectors`
// or `on_doubles`, from which the vector loops are made, and the assembled ones too unless it is
// for real vectors alone. See Note [Traced formulas].
#if defined(FERRULE_CPU_OPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_OPS_INL_H
#undef FERRULE_CPU_OPS_INL_H
#else
#define FERRULE_CPU_OPS_INL_H
#endif

#include <array>

#include "kernels/cpu/elementwise/element_ops.h"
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

/// `result`, with the op's value on single elements in the lanes that are not `covered`.
template <MapOp op, typename V, typename M, typename... Operands>
HWY_INLINE V or_on_elements(M covered, V result, Operands... operands) {
  using T = hn::TFromV<V>;
  if (HWY_LIKELY(hn::AllTrue(Tag<T>(), covered))) return result;
  std::array<std::array<T, lanes<T>>, 2 + sizeof...(Operands)> rows;
  std::size_t next = 0;
  for (const V row : {hn::IfThenElseZero(covered, splat(T{1})), result, operands...})
    store(row, rows[next++].data());
  for (int i = 0; i < lanes<T>; ++i) {
    if (rows[0][i] != 0) continue;
    if constexpr (sizeof...(Operands) == 1) rows[1][i] = scalar::on_elements<op>(rows[2][i]);
    if constexpr (sizeof...(Operands) == 2)
      rows[1][i] = scalar::on_elements<op>(rows[2][i], rows[3][i]);
  }
  return load(rows[1].data());
}

/// Remainder or FloorDivide, of floats or doubles. While the quotient is well within the whole
/// numbers that those hold it is at most one too large, and a fused product leaves the exact rest.
template <MapOp op, typename V>
HWY_INLINE V divide_whole(V a, V b) {
  using T = hn::TFromV<V>;
  const V zero = splat(T{0});
  const V quotient = hn::Floor(hn::Div(a, b));
  const V rest = hn::NegMulAdd(quotient, b, a);
  const auto is_over = hn::Lt(hn::Xor(rest, hn::And(b, splat(-T{0}))), zero);
  const V result = op == MapOp::Remainder
                       ? hn::CopySign(hn::IfThenElse(is_over, hn::Add(rest, b), rest), b)
                       : hn::IfThenElse(is_over, hn::Sub(quotient, splat(T{1})), quotient);
  const T limit = HWY_NATIVE_FMA ? 1 / (4 * std::numeric_limits<T>::epsilon()) : 0;
  return or_on_elements<op>(hn::And(hn::Lt(hn::Abs(quotient), splat(limit)), hn::IsFinite(rest)),
                            result, a, b);
}

/// The same for int32, whose quotients a double holds well enough to floor.
template <MapOp op>
HWY_INLINE Ints divide_whole(Ints a, Ints b) {
  constexpr hn::Half<Tag<std::int32_t>> half;
  const auto divide = [&](auto x, auto y) FERRULE_INLINE_LAMBDA HWY_ATTR {
    return hn::DemoteTo(
        half, hn::Floor(hn::Div(hn::PromoteTo(double_tag, x), hn::PromoteTo(double_tag, y))));
  };
  const Ints quotient = hn::Combine(int_tag, divide(hn::UpperHalf(half, a), hn::UpperHalf(half, b)),
                                    divide(hn::LowerHalf(half, a), hn::LowerHalf(half, b)));
  return or_on_elements<op>(hn::Or(hn::Gt(b, splat(0)), hn::Lt(b, splat(-1))),
                            op == MapOp::Remainder ? hn::Sub(a, hn::Mul(quotient, b)) : quotient, a,
                            b);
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
  if constexpr (op == MapOp::Floor) return Floor(a);
  if constexpr (op == MapOp::Ceil) return Ceil(a);
  if constexpr (op == MapOp::Round) return Round(a);
  if constexpr (std::is_same_v<V, Floats>) {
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
  if constexpr (holds<V, float> || std::is_same_v<V, math::Doubles>) {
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
  if constexpr (std::is_same_v<V, Ints>) {
    [[maybe_unused]] const Words count = hn::BitCast(word_tag, b);
    if constexpr (op == MapOp::LeftShift)
      return hn::BitCast(int_tag, on_vectors<op>(hn::BitCast(word_tag, a), count));
    if constexpr (op == MapOp::RightShift)
      return a >> hn::BitCast(int_tag, hn::Min(count, splat(31U)));
    if constexpr (op == MapOp::Remainder || op == MapOp::FloorDivide)
      return math::divide_whole<op>(a, b);
  }
  if constexpr (std::is_same_v<V, Floats>) {
    if constexpr (op == MapOp::Power) return math::pow(a, b);
    if constexpr (op == MapOp::Remainder || op == MapOp::FloorDivide)
      return math::divide_whole<op>(a, b);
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
