// The kernels' maths on Metal, which has no double and lacks some functions. It comes with
// "ferrule/gpu/backend.h".
#pragma once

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

/// Least-squares fits at Chebyshev points: of erf(x) / x - 1 in x^2 below 1, and of log(erfc(x)) in
/// x - 1 from there to 4, beyond which erf rounds to 1.
FERRULE_FUNCTION float erf(float x) {
  const float size = fabs(x);
  if (size >= 4) return copysign(1, x);
  if (size < 1) {
    const float square = x * x;
    float sum = 7.882497111e-05F;
    sum = fma(sum, square, -8.018854993e-04F);
    sum = fma(sum, square, 5.189311943e-03F);
    sum = fma(sum, square, -2.685432880e-02F);
    sum = fma(sum, square, 1.128359746e-01F);
    sum = fma(sum, square, -3.761262690e-01F);
    sum = fma(sum, square, 1.283791659e-01F);
    return fma(sum, x, x);
  }
  const float past = size - 1;
  float sum = 1.614061610e-06F;
  sum = fma(sum, past, -3.267812971e-05F);
  sum = fma(sum, past, 3.188289061e-04F);
  sum = fma(sum, past, -2.050620738e-03F);
  sum = fma(sum, past, 1.007246125e-02F);
  sum = fma(sum, past, -4.157149267e-02F);
  sum = fma(sum, past, -8.431064146e-01F);
  sum = fma(sum, past, -2.638967445e+00F);
  sum = fma(sum, past, -1.849605513e+00F);
  return copysign(1 - exp(sum), x);
}

/// The fits of the CPU's `erfinv`.
FERRULE_FUNCTION float erfinv(float x) {
  const float w = -log(fma(-x, x, 1));
  if (w < 4) {
    const float t = w - 2;
    float sum = 6.900174400e-08F;
    sum = fma(sum, t, 2.161542977e-07F);
    sum = fma(sum, t, -4.889455578e-06F);
    sum = fma(sum, t, 7.868276597e-06F);
    sum = fma(sum, t, 2.159896639e-04F);
    sum = fma(sum, t, -1.692457181e-03F);
    sum = fma(sum, t, -1.968191205e-03F);
    sum = fma(sum, t, 2.497681592e-01F);
    sum = fma(sum, t, 1.377215218e+00F);
    return x * sum;
  }
  const float t = sqrt(w) - 3;
  float sum = 1.246459232e-04F;
  sum = fma(sum, t, -3.215439271e-04F);
  sum = fma(sum, t, -6.230347607e-05F);
  sum = fma(sum, t, 1.496826567e-03F);
  sum = fma(sum, t, -3.598494072e-03F);
  sum = fma(sum, t, 5.683905446e-03F);
  sum = fma(sum, t, -7.636365133e-03F);
  sum = fma(sum, t, 9.445444532e-03F);
  sum = fma(sum, t, 1.001674882e+00F);
  sum = fma(sum, t, 2.832976803e+00F);
  return x * sum;
}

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
