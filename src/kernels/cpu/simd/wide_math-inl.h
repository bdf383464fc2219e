// The rarer functions of float32 vectors. They work in double to about 30 bits, so the plain
// formulas serve and the result is within an ulp.
#if defined(FERRULE_CPU_WIDE_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_WIDE_MATH_INL_H
#undef FERRULE_CPU_WIDE_MATH_INL_H
#else
#define FERRULE_CPU_WIDE_MATH_INL_H
#endif

#include "base/map_ops.h"
#include "kernels/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE::math {
namespace wide {

inline constexpr Tag<std::uint64_t> bits_tag;

HWY_INLINE Doubles log(Doubles x) {
  // The offset makes the exponent's field that of x / sqrt(1/2).
  const auto bits = hn::BitCast(bits_tag, x);
  const auto offset = hn::Sub(hn::BitCast(bits_tag, splat(1.0)),
                              hn::BitCast(bits_tag, splat(std::numbers::sqrt2 / 2)));
  const auto field = hn::ShiftRight<52>(hn::Add(bits, offset));
  const Doubles exponent =
      hn::Sub(hn::BitCast(double_tag, hn::Or(field, hn::BitCast(bits_tag, splat(0x1p52)))),
              splat(0x1p52 + 1023));
  const Doubles mantissa = hn::BitCast(double_tag, hn::Add(hn::Sub(bits, hn::ShiftLeft<52>(field)),
                                                           hn::BitCast(bits_tag, splat(1.0))));
  const Doubles s = hn::Div(hn::Sub(mantissa, splat(1.0)), hn::Add(mantissa, splat(1.0)));
  const Doubles series = polynomial(hn::Mul(s, s), 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11);
  const Doubles result = hn::MulAdd(exponent, splat(std::numbers::ln2), hn::Mul(s, series));
  const Doubles endless = splat(double{infinity});
  const Doubles zero = splat(0.0);
  return hn::IfThenElse(hn::Gt(x, zero), hn::IfThenElse(hn::Eq(x, endless), x, result),
                        hn::IfThenElse(hn::Eq(x, zero), hn::Neg(endless),
                                       splat(std::numeric_limits<double>::quiet_NaN())));
}

HWY_INLINE Doubles arctan2(Doubles y, Doubles x) {
  constexpr double pi = std::numbers::pi;
  const Doubles one = splat(1.0);
  const auto is_steep = hn::Gt(hn::Abs(y), hn::Abs(x));
  const Doubles rise = hn::Abs(hn::IfThenElse(is_steep, x, y));
  const Doubles run = hn::Abs(hn::IfThenElse(is_steep, y, x));
  // Two zeros have the slope 0, and two infinities 1.
  const Doubles slope = hn::IfThenElse(
      hn::Eq(rise, run), hn::IfThenZeroElse(hn::Eq(run, splat(0.0)), one), hn::Div(rise, run));
  const auto is_far = hn::Gt(slope, splat(std::numbers::sqrt2 - 1));
  const Doubles t =
      hn::IfThenElse(is_far, hn::Div(hn::Sub(slope, one), hn::Add(slope, one)), slope);
  const Doubles series = polynomial(hn::Mul(t, t), 1., -1. / 3, 1. / 5, -1. / 7, 1. / 9, -1. / 11,
                                    1. / 13, -1. / 15, 1. / 17, -1. / 19);
  Doubles angle = hn::MulAdd(t, series, hn::IfThenElseZero(is_far, splat(pi / 4)));
  angle = hn::IfThenElse(is_steep, hn::Sub(splat(pi / 2), angle), angle);
  angle = hn::IfThenElse(hn::Lt(hn::CopySignToAbs(one, x), splat(0.0)), hn::Sub(splat(pi), angle),
                         angle);
  return hn::CopySign(angle, y);
}

/// For angles up to `largest_reduced_angle`.
HWY_INLINE Doubles tan(Doubles x) {
  const Doubles turns = quarter_turns(x);
  const Doubles r = without_turns(x, turns);
  const Doubles r2 = hn::Mul(r, r);
  const Doubles sine = hn::Mul(r, polynomial(r2, 1., -1. / 6, 1. / 120, -1. / 5040, 1. / 362880));
  const Doubles cosine = polynomial(r2, 1., -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800);
  const Doubles half = hn::Mul(turns, splat(0.5));
  const auto even = hn::Eq(hn::Floor(half), half);
  return hn::Div(hn::IfThenElse(even, sine, hn::Neg(cosine)), hn::IfThenElse(even, cosine, sine));
}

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

template <MapOp op>
HWY_INLINE Doubles apply(Doubles x) {
  using enum MapOp;
  const Doubles one = splat(1.0);
  const Doubles size = hn::Abs(x);
  // Below this an odd function that starts with slope 1 is x, to a float's precision.
  const auto odd = [&](Doubles result) FERRULE_INLINE_LAMBDA HWY_ATTR {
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

}  // namespace wide

template <MapOp op>
HWY_INLINE Floats in_double(Floats x) {
  const Floats result =
      to_floats(wide::apply<op>(lower_doubles(x)), wide::apply<op>(upper_doubles(x)));
  if constexpr (op == MapOp::Tan) return with_huge_angles(x, result, std::tan);
  return result;
}

HWY_INLINE Floats arctan2(Floats y, Floats x) {
  return to_floats(wide::arctan2(lower_doubles(y), lower_doubles(x)),
                   wide::arctan2(upper_doubles(y), upper_doubles(x)));
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE::math
HWY_AFTER_NAMESPACE();

#endif
