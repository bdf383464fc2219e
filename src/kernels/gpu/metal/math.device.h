// The kernels' maths on Metal, which has no double and lacks some functions. It comes with
// "ferrule/gpu/backend.h".
#pragma once

/// The namespace of the back end's own functions, for those that `math` does not list.
#define FERRULE_LIBRARY metal::precise

namespace ferrule::shader::math {

FERRULE_FUNCTION float ceil(float x) { return metal::ceil(x); }
FERRULE_FUNCTION float fabs(float x) { return metal::fabs(x); }
FERRULE_FUNCTION float floor(float x) { return metal::floor(x); }
FERRULE_FUNCTION float rint(float x) { return metal::rint(x); }
FERRULE_FUNCTION float cos(float x) { return metal::precise::cos(x); }
FERRULE_FUNCTION float exp(float x) { return metal::precise::exp(x); }
FERRULE_FUNCTION float log(float x) { return metal::precise::log(x); }
FERRULE_FUNCTION float rsqrt(float x) { return metal::precise::rsqrt(x); }
FERRULE_FUNCTION float sin(float x) { return metal::precise::sin(x); }
FERRULE_FUNCTION float sqrt(float x) { return metal::precise::sqrt(x); }
FERRULE_FUNCTION float tanh(float x) { return metal::precise::tanh(x); }
FERRULE_FUNCTION float exp2(float x) { return metal::precise::exp2(x); }
FERRULE_FUNCTION float log2(float x) { return metal::precise::log2(x); }
FERRULE_FUNCTION float log10(float x) { return metal::precise::log10(x); }
FERRULE_FUNCTION float tan(float x) { return metal::precise::tan(x); }
FERRULE_FUNCTION float asin(float x) { return metal::precise::asin(x); }
FERRULE_FUNCTION float acos(float x) { return metal::precise::acos(x); }
FERRULE_FUNCTION float atan(float x) { return metal::precise::atan(x); }
FERRULE_FUNCTION float sinh(float x) { return metal::precise::sinh(x); }
FERRULE_FUNCTION float cosh(float x) { return metal::precise::cosh(x); }
FERRULE_FUNCTION float asinh(float x) { return metal::precise::asinh(x); }
FERRULE_FUNCTION float acosh(float x) { return metal::precise::acosh(x); }
FERRULE_FUNCTION float atanh(float x) { return metal::precise::atanh(x); }
FERRULE_FUNCTION float atan2(float y, float x) { return metal::precise::atan2(y, x); }
FERRULE_FUNCTION float copysign(float x, float y) { return metal::copysign(x, y); }
FERRULE_FUNCTION float fmod(float x, float y) { return metal::precise::fmod(x, y); }
FERRULE_FUNCTION float pow(float x, float y) { return metal::precise::pow(x, y); }
FERRULE_FUNCTION float fma(float a, float b, float c) { return metal::fma(a, b, c); }

/// The quotient makes up for the rounding of 1 + x.
FERRULE_FUNCTION float log1p(float x) {
  const float sum = 1 + x;
  if (sum == 1) return x;
  return sum == x || sum == 0 ? log(sum) : log(sum) * (x / (sum - 1));
}

/// Near 0, where exp(x) - 1 would cancel, it is the Taylor series.
FERRULE_FUNCTION float expm1(float x) {
  if (!(fabs(x) < 0.75F)) return exp(x) - 1;
  float sum = 1;
#pragma unroll
  for (int term = 10; term > 2; --term) sum = fma(sum, x * (1.0F / float(term)), 1);
  return x == 0 ? x : fma(x * sum, x / 2, x);
}

/// The coefficients start with the constant term.
FERRULE_FUNCTION float polynomial(float /*x*/, float first) { return first; }
template <typename... Higher>
FERRULE_FUNCTION float polynomial(float x, float first, Higher... higher) {
  return fma(polynomial(x, higher...), x, first);
}

/// Least-squares fits at Chebyshev points: of erf(x) / x - 1 in x^2 below 1, and of log(erfc(x)) in
/// x - 1 from there to 4, beyond which erf rounds to 1.
FERRULE_FUNCTION float erf(float x) {
  const float size = fabs(x);
  if (size >= 4) return copysign(1, x);
  if (size < 1) {
    const float excess =
        polynomial(x * x, 1.283791659e-01F, -3.761262690e-01F, 1.128359746e-01F, -2.685432880e-02F,
                   5.189311943e-03F, -8.018854993e-04F, 7.882497111e-05F);
    return fma(excess, x, x);
  }
  const float log_rest = polynomial(
      size - 1, -1.849605513e+00F, -2.638967445e+00F, -8.431064146e-01F, -4.157149267e-02F,
      1.007246125e-02F, -2.050620738e-03F, 3.188289061e-04F, -3.267812971e-05F, 1.614061610e-06F);
  return copysign(1 - exp(log_rest), x);
}

FERRULE_FUNCTION int leading_zeros(uint32 word) { return metal::clz(word); }
FERRULE_FUNCTION int count_bits(uint32 word) { return int(metal::popcount(word)); }
FERRULE_FUNCTION uint32 multiply_high(uint32 a, uint32 b) { return metal::mulhi(a, b); }
FERRULE_FUNCTION uint64 multiply_high(uint64 a, uint64 b) {
  constexpr uint64 low = 0xffffffff;
  const uint64 first = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32);
  const uint64 second = (a & low) * (b >> 32) + (first & low);
  return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32);
}

FERRULE_FUNCTION float maximum_or_nan(float a, float b) { return a > b || a != a ? a : b; }
FERRULE_FUNCTION float minimum_or_nan(float a, float b) { return a < b || a != a ? a : b; }

}  // namespace ferrule::shader::math
