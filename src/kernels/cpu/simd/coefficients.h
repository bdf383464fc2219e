// The numbers that the functions of math-inl.h share with their twins in assembly/formula.cpp.
//
// A polynomial starts with its constant term. Each is a minimax fit.
#pragma once

#include <array>
#include <numbers>

namespace ferrule::detail::cpu {

/// ln 2 in two parts. The first is short, so its product with an exponent is exact without FMA.
inline constexpr float ln2_high = 0x1.62e4p-1F;
inline constexpr auto ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
/// Adding this rounds to a whole number, and leaves that in the low bits of the sum.
inline constexpr float float_rounder = 0x1.8p23F;

inline constexpr float exp_vanishes_below = -104.0F;
inline constexpr float exp_overflows_at = 89.0F;
inline constexpr float tanh_is_one_at = 10.0F;
inline constexpr float erf_is_one_at = 4.0F;

/// (exp(r) - 1 - r) / r^2, fitted for the relative error of exp(r) - 1.
inline constexpr std::array exp_tail{0.49999997, 0.16666543, 0.0416672, 0.0083665205, 0.0013882521};
/// erf(x) / x - 1 below 1, in x^2.
inline constexpr std::array erf_ratio{0.12837917,   -0.37612626,  0.112835854,  -0.026853811,
                                      0.0051883264, -0.000801018, 7.8538105e-05};
/// log(erfc(x)) from 1 to 4, in x - 1.
inline constexpr std::array erf_log_rest{-1.8496056,   -2.6389585,  -0.84322697,
                                         -0.041025963, 0.009026053, -0.0011504357};

}  // namespace ferrule::detail::cpu
