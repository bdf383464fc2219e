// Transcendental functions of float32 vectors, within 4 ulp over the whole line.
//
// Each lane's result depends on that lane alone. A polynomial is a Taylor series, or says what it
// is a minimax fit of.
// The templates also serve the assembler: see Note [Traced formulas].
#if defined(FERRULE_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_MATH_INL_H
#undef FERRULE_CPU_MATH_INL_H
#else
#define FERRULE_CPU_MATH_INL_H
#endif

#include <cmath>
#include <numbers>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE::math {

using Doubles = Vector<double>;
inline constexpr Tag<double> double_tag;
inline constexpr Tag<std::uint64_t> bits_tag;
inline constexpr hn::Half<Tag<float>> half_of_floats;

/// ln 2 in two parts. The first is short, so its product with an exponent is exact without FMA.
inline constexpr float ln2_high = 0x1.62e4p-1F;
inline constexpr auto ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
/// Adding these rounds to a whole number, and leaves that in the low bits of the sum.
inline constexpr float float_rounder = 0x1.8p23F;
inline constexpr double double_rounder = 0x1.8p52;
inline constexpr float exp_overflows_at = 89.0F;

/// The coefficients start with the constant term.
template <typename V, typename... Higher>
HWY_INLINE V polynomial(V x, double first, Higher... higher) {
  const auto constant = static_cast<std::conditional_t<holds<V, float>, float, double>>(first);
  if constexpr (sizeof...(higher) == 0) {
    return like(x, constant);
  } else {
    const V rest = polynomial(x, higher...);
    return MulAdd(rest, x, like(x, constant));
  }
}

/// Unlike Min and Max, which differ between targets, these give `b` if either is NaN.
template <typename V>
HWY_INLINE V smaller(V a, V b) {
  return HWY_ARCH_X86 ? Min(a, b) : IfThenElse(Lt(a, b), a, b);
}
template <typename V>
HWY_INLINE V larger(V a, V b) {
  return HWY_ARCH_X86 ? Max(a, b) : IfThenElse(Gt(a, b), a, b);
}
template <typename V, typename T>
HWY_INLINE V at_most(V x, T limit) {
  return smaller(like(x, limit), x);
}
template <typename V, typename T>
HWY_INLINE V at_least(V x, T limit) {
  return larger(like(x, limit), x);
}

/// exp(x) = 2^exponent * (1 + r + r^2 * tail).
template <typename V>
struct Exponential {
  V exponent;
  V rounded;  ///< It has the exponent in its low bits.
  V r;
  V tail;
};

template <typename V>
HWY_INLINE Exponential<V> split_exponential(V x) {
  const V rounder = like(x, float_rounder);
  const V rounded = MulAdd(x, like(x, std::numbers::log2e_v<float>), rounder);
  const V n = rounded - rounder;
  const V coarse = NegMulAdd(n, like(x, ln2_high), x);
  const V r = NegMulAdd(n, like(x, ln2_low), coarse);
  // A fit, for the relative error of exp(r) - 1.
  return {n, rounded, r,
          polynomial(r, 0.49999997, 0.16666543, 0.0416672, 0.0083665205, 0.0013882521)};
}

/// For exponents from -126 to 127, in the low bits of a word.
template <typename W>
HWY_INLINE auto power_of_two(W exponent) {
  return as_floats(ShiftLeft<23>(exponent) + as_words(like(exponent, 1.0F)));
}

/// By two factors, as the result may be subnormal or overflow. AVX-512 has an instruction for it.
template <typename V>
HWY_INLINE V scaled(V mantissa, const Exponential<V>& e) {
  const auto half = ShiftRight<1>(as_words(e.rounded));
  const V partly = mantissa * power_of_two(half);
  return partly * power_of_two(as_words(e.rounded) - half);
}
#if HWY_TARGET <= HWY_AVX3
HWY_INLINE Floats scaled(Floats mantissa, const Exponential<Floats>& e) {
  // g++ 12 warns of the undefined operand in the form without a mask.
  return Floats{_mm512_maskz_scalef_ps(0xffff, mantissa.raw, e.exponent.raw)};
}
#endif

template <typename V>
HWY_INLINE V exp(V x) {
  // Lanes that vanish are computed from 0, as masked scores are common and underflow can be slow.
  const auto vanishes = Lt(x, like(x, -104.0F));
  const auto e = split_exponential(IfThenZeroElse(vanishes, at_most(x, exp_overflows_at)));
  const V one = like(x, 1.0F);
  return IfThenZeroElse(vanishes, scaled(MulAdd(MulAdd(e.tail, e.r, one), e.r, one), e));
}

/// scale * exp(e.r) - offset.
template <typename V>
HWY_INLINE V grown(const Exponential<V>& e, V scale, float offset) {
  return MulAdd(scale, MulAdd(e.r * e.r, e.tail, e.r), scale - like(scale, offset));
}

template <typename V>
HWY_INLINE V expm1(V x) {
  const auto e = split_exponential(at_least(at_most(x, exp_overflows_at), -20.0F));
  // Half the result, as 2^128 is not a float.
  const V half = grown(e, power_of_two(as_words(e.rounded) - like(x, 1U)), 0.5F);
  return IfThenElse(Lt(Abs(x), like(x, 0x1p-25F)), x, half + half);
}

template <typename V>
HWY_INLINE V tanh(V x) {
  const V magnitude = at_most(Abs(x), 10.0F);
  const auto e = split_exponential(magnitude + magnitude);
  const V excess = grown(e, power_of_two(as_words(e.rounded)), 1.0F);
  return CopySignToAbs(excess / (excess + like(x, 2.0F)), x);
}

template <typename V>
HWY_INLINE V sigmoid(V x) {
  const V small = exp(Or(x, like(x, -0.0F)));
  const V one = like(x, 1.0F);
  return IfThenElse(Lt(x, like(x, 0.0F)), small, one) / (one + small);
}

/// By fits of log(erfc(a)) from 1 to 4, and of erf(a) / a - 1 below 1.
template <typename V>
HWY_INLINE V erf(V x) {
  const V a = at_most(Abs(x), 4.0F);
  const V rest = exp(polynomial(a - like(x, 1.0F), -1.8496056, -2.6389585, -0.84322697,
                                -0.041025963, 0.009026053, -0.0011504357));
  const V ratio = polynomial(a * a, 0.12837917, -0.37612626, 0.112835854, -0.026853811,
                             0.0051883264, -0.000801018, 7.8538105e-05);
  const V one = like(x, 1.0F);
  return CopySignToAbs(IfThenElse(Lt(a, one), MulAdd(a, ratio, a), one - rest), x);
}

/// x = 2^exponent * (1 + excess), with the last factor between sqrt(1/2) and sqrt(2).
struct Binade {
  Floats exponent;
  Floats excess;
};

/// For positive finite x.
HWY_INLINE Binade split_binade(Floats x) {
  const auto subnormal = hn::Lt(x, splat(0x1p-126F));
  const Ints bits = hn::BitCast(int_tag, hn::IfThenElse(subnormal, hn::Mul(x, splat(0x1p24F)), x));
  const Ints root_of_half = hn::BitCast(int_tag, splat(std::numbers::sqrt2_v<float> / 2));
  const Ints exponent = hn::ShiftRight<23>(hn::Sub(bits, root_of_half));
  const Floats mantissa = hn::BitCast(float_tag, hn::Sub(bits, hn::ShiftLeft<23>(exponent)));
  return {hn::Sub(hn::ConvertTo(float_tag, exponent), hn::IfThenElseZero(subnormal, splat(24.0F))),
          hn::Sub(mantissa, splat(1.0F))};
}

HWY_INLINE Floats not_a_number() { return splat(std::numeric_limits<float>::quiet_NaN()); }

/// log(x) + `small`.
HWY_INLINE Floats log_plus(Floats x, Floats small) {
  const Binade binade = split_binade(x);
  const Floats f = binade.excess;
  // log(1 + f) = 2 atanh(s), and 2 s = f - s f.
  const Floats s = hn::Div(f, hn::Add(f, splat(2.0F)));
  const Floats s2 = hn::Mul(s, s);
  const Floats lost = hn::NegMulAdd(s2, polynomial(s2, 2. / 3, 2. / 5, 2. / 7, 2. / 9), f);
  const Floats low = hn::NegMulAdd(s, lost, hn::MulAdd(binade.exponent, splat(ln2_low), small));
  const Floats result = hn::MulAdd(binade.exponent, splat(ln2_high), hn::Add(f, low));
  const Floats zero = splat(0.0F);
  return hn::IfThenElse(hn::Gt(x, zero), hn::IfThenElse(hn::Eq(x, splat(infinity)), x, result),
                        hn::IfThenElse(hn::Eq(x, zero), splat(-infinity), not_a_number()));
}

HWY_INLINE Floats log(Floats x) { return log_plus(x, splat(0.0F)); }

HWY_INLINE Floats log1p(Floats x) {
  const Floats one = splat(1.0F);
  const Floats sum = hn::Add(x, one);
  const Floats rounded_away = hn::Sub(x, hn::Sub(sum, one));
  return hn::IfThenElse(hn::Eq(sum, one), x, log_plus(sum, hn::Div(rounded_away, sum)));
}

HWY_INLINE Doubles lower_doubles(Floats x) {
  return hn::PromoteTo(double_tag, hn::LowerHalf(half_of_floats, x));
}
HWY_INLINE Doubles upper_doubles(Floats x) {
  return hn::PromoteTo(double_tag, hn::UpperHalf(half_of_floats, x));
}
HWY_INLINE Floats to_floats(Doubles lower, Doubles upper) {
  return hn::Combine(float_tag, hn::DemoteTo(half_of_floats, upper),
                     hn::DemoteTo(half_of_floats, lower));
}

HWY_INLINE Doubles quarter_turns(Doubles x) {
  return hn::Round(hn::Mul(x, splat(2 / std::numbers::pi)));
}
/// The first part of pi / 2 has 33 bits, so its product is exact up to 2^20 turns.
HWY_INLINE Doubles without_turns(Doubles x, Doubles turns) {
  return hn::NegMulAdd(turns, splat(0x1.0b4611a626331p-34),
                       hn::NegMulAdd(turns, splat(0x1.921fb544p0), x));
}

inline constexpr float largest_reduced_angle = 0x1p20F;

/// `result`, with the C library's values where the angle is too large for `without_turns`.
HWY_NOINLINE inline Floats mend_huge_angles(Floats x, Floats result, double (*function)(double)) {
  HWY_ALIGN float angles[lanes<float>];
  HWY_ALIGN float results[lanes<float>];
  store(x, angles);
  store(result, results);
  for (int i = 0; i < lanes<float>; ++i) {
    const double angle = angles[i];
    if (std::abs(angle) > largest_reduced_angle) {
      results[i] = static_cast<float>(function(angle));
    }
  }
  return load(results);
}

HWY_INLINE Floats with_huge_angles(Floats x, Floats result, double (*function)(double)) {
  const auto huge = hn::Gt(hn::Abs(x), splat(largest_reduced_angle));
  return HWY_LIKELY(hn::AllFalse(float_tag, huge)) ? result : mend_huge_angles(x, result, function);
}

template <bool Cosine>
HWY_INLINE Floats sine_or_cosine(Floats x) {
#if HWY_NATIVE_FMA
  // With pi / 2 in three floats, of which the first leaves an exact rest.
  const Floats rounded = hn::MulAdd(x, splat(2 / std::numbers::pi_v<float>), splat(float_rounder));
  const Floats turns = hn::Sub(rounded, splat(float_rounder));
  Floats r = x;
  FERRULE_UNROLL
  for (const float part : {0x1.921fb6p0F, -0x1.777a5cp-25F, -0x1.ee59dap-50F})
    r = hn::NegMulAdd(turns, splat(part), r);
#else
  const Doubles lower_turns = quarter_turns(lower_doubles(x));
  const Doubles upper_turns = quarter_turns(upper_doubles(x));
  const Floats r = to_floats(without_turns(lower_doubles(x), lower_turns),
                             without_turns(upper_doubles(x), upper_turns));
  const Floats rounded = hn::Add(to_floats(lower_turns, upper_turns), splat(float_rounder));
#endif
  const Words quadrant = hn::Add(as_words(rounded), splat(Cosine ? 1U : 0U));
  const Floats r2 = hn::Mul(r, r);
  const Floats sine =
      hn::MulAdd(hn::Mul(r, r2), polynomial(r2, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880), r);
  const Floats cosine = polynomial(r2, 1., -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800);
  const auto odd = hn::RebindMask(float_tag, hn::TestBit(quadrant, splat(1U)));
  const Floats sign = as_floats(hn::ShiftLeft<31>(hn::ShiftRight<1>(quadrant)));
  Floats result = hn::Xor(hn::IfThenElse(odd, cosine, sine), sign);
  if constexpr (!Cosine) result = hn::IfThenElse(hn::Eq(x, splat(0.0F)), x, result);  // Keeps -0.

  if constexpr (Cosine) return with_huge_angles(x, result, std::cos);
  return with_huge_angles(x, result, std::sin);
}
HWY_INLINE Floats sin(Floats x) { return sine_or_cosine<false>(x); }
HWY_INLINE Floats cos(Floats x) { return sine_or_cosine<true>(x); }

/// To about 36 bits, wherever the result is near the range of a float.
HWY_INLINE Doubles exp(Doubles x) {
  const Doubles ln2 = splat(std::numbers::ln2);
  const Doubles t = at_least(at_most(x, 90.0), -110.0);

  const Doubles rounded = hn::MulAdd(t, splat(std::numbers::log2e), splat(double_rounder));
  const Doubles r = hn::NegMulAdd(hn::Sub(rounded, splat(double_rounder)), ln2, t);
  const Doubles mantissa = polynomial(r, 1., 1., 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720,
                                      1. / 5040, 1. / 40320, 1. / 362880);
  const auto scale =
      hn::Add(hn::ShiftLeft<52>(hn::BitCast(bits_tag, rounded)), hn::BitCast(bits_tag, splat(1.0)));
  return hn::Mul(mantissa, hn::BitCast(double_tag, scale));
}

/// (2^exponent * (1 + excess))^y to about 36 bits, so that a power which a float holds is exact.
HWY_INLINE Doubles raise(Doubles exponent, Doubles excess, Doubles y) {
  const Doubles ln2 = splat(std::numbers::ln2);
  const Doubles s = hn::Div(excess, hn::Add(excess, splat(2.0)));
  const Doubles series =
      polynomial(hn::Mul(s, s), 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15);
  const Doubles log_x = hn::MulAdd(exponent, ln2, hn::Mul(s, series));
  return exp(hn::Mul(y, log_x));
}

HWY_INLINE Floats pow(Floats x, Floats y) {
  const Floats zero = splat(0.0F);
  const Floats one = splat(1.0F);
  const auto squared = hn::Eq(y, splat(2.0F));
  if (hn::AllTrue(float_tag, squared)) return hn::Mul(x, x);

  const Floats magnitude = hn::Abs(x);
  const Binade binade = split_binade(magnitude);
  const auto finite = hn::Lt(magnitude, splat(infinity));
  // 0, infinity and NaN go through as the exponents -infinity, infinity and NaN.
  const Floats exponent = hn::IfThenElse(hn::Eq(x, zero), splat(-infinity),
                                         hn::IfThenElse(finite, binade.exponent, magnitude));
  Floats result =
      to_floats(raise(lower_doubles(exponent), lower_doubles(binade.excess), lower_doubles(y)),
                raise(upper_doubles(exponent), upper_doubles(binade.excess), upper_doubles(y)));

  const auto whole = hn::Eq(hn::Floor(y), y);
  const Floats half = hn::Mul(y, splat(0.5F));
  const auto odd = hn::And(whole, hn::Lt(hn::Floor(half), half));
  result = hn::IfThenElse(hn::Or(hn::Eq(y, zero), hn::Eq(magnitude, one)), one, result);
  result = hn::IfThenElse(odd, hn::CopySignToAbs(result, x), result);
  const auto undefined = hn::AndNot(whole, hn::And(finite, hn::Lt(x, zero)));
  return hn::IfThenElse(squared, hn::Mul(x, x), hn::IfThenElse(undefined, not_a_number(), result));
}

/// This and the next two are right to about 30 bits, for the rarer functions of float32.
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
