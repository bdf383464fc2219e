// Functions of vectors of double, to about 30 bits, from which the rarer ones of float32 are made.
#if defined(FERRULE_CPU_WIDE_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_WIDE_MATH_INL_H
#undef FERRULE_CPU_WIDE_MATH_INL_H
#else
#define FERRULE_CPU_WIDE_MATH_INL_H
#endif

#include "kernels/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE::math {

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

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE::math
HWY_AFTER_NAMESPACE();

#endif
