// The gamma function's logarithm and its derivative, by Stirling's series and Euler's reflection.
// Both cancel near their zeros, so they work in float64.
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/elementwise/maps.h"
#include "ops/elementwise/slopes.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;
using std::numbers::pi;

namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// From here on, the series below are good to float64. Smaller arguments move up by as much.
constexpr int shift = 10;
/// B(2), B(4), ...
constexpr std::array bernoulli{1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                               5.0 / 66, -691.0 / 2730, 7.0 / 6};
/// Euler's constant, then zeta(2), zeta(3), ...
constexpr std::array zeta{std::numbers::egamma, 1.6449340668482264, 1.2020569031595943,
                          1.0823232337111382,   1.0369277551433699, 1.0173430619844491,
                          1.0083492773819228,   1.0040773561979443, 1.0020083928260822};

/// The sum of numbers[k - 1] / divisor(k) * x^(k - 1).
Array series(const Array& x, std::span<const double> numbers, int (*divisor)(int)) {
  auto k = static_cast<int>(numbers.size());
  Array total(numbers.back() / divisor(k));
  while (--k > 0) total = total * x + numbers[k - 1] / divisor(k);
  return total;
}

Array log_gamma_of_positive(const Array& x) {
  const Array is_small = x < shift;
  const Array z = where(is_small, x + shift, x);
  // The factors x + i and x + shift - 1 - i go in pairs.
  const Array pair = x * (x + (shift - 1));
  Array passed = pair;
  for (int i = 1; i < shift / 2; ++i) passed *= pair + i * (shift - 1 - i);
  // Both terms are divided by (z / e)^shift, so that less cancels, unless that could underflow.
  static_assert(shift == 10);
  const Array is_scaled = is_small && x > 1e-300;
  passed *= where(is_scaled, std::exp(shift) / square(z * square(square(z))), 1);
  const Array stirling =
      (where(is_scaled, x, z) - 0.5) * (log(z) - 1) + (std::log(2 * pi) - 1) / 2 +
      series(1 / square(z), bernoulli, [](int k) { return 2 * k * (2 * k - 1); }) / z;
  // Taylor's series keeps the digits around the zeros at 1 and 2.
  const Array is_second = x > 1.5;
  const Array t = x - where(is_second, 2, 1);
  const Array is_near = abs(t) < 1.0 / 64;
  const Array logarithm =
      log(where(is_near, where(is_second, x - 1, 1), where(is_small, passed, 1)));
  return where(is_near, logarithm - t * series(-t, zeta, [](int k) { return k; }),
               stirling - logarithm);
}

Array digamma_of_positive(const Array& x) {
  const Array is_small = x < shift;
  const Array z = where(is_small, x + shift, x);
  Array passed = 1 / x;
  for (int i = 1; i < shift; ++i) passed += 1 / (x + i);
  const Array w = 1 / square(z);
  return log(z) - 0.5 / z - w * series(w, bernoulli, [](int k) { return 2 * k; }) -
         where(is_small, passed, 0);
}

Array widened(std::string_view op, const Array& a) {
  if (a.dtype() == Dtype::Complex64) refuse_dtype(op, a.dtype());
  return astype(a, Dtype::Float64);
}

}  // namespace

Array lgamma(const Array& a, StreamOrDevice stream) {
  const DeviceScope scope(stream);
  const Array x = widened("lgamma", a);
  const Array right = log_gamma_of_positive(where(x < 0, 1 - x, x));
  const Array left = std::log(pi) - log(abs(sin((x - round(x)) * pi))) - right;
  const auto slopes = [](const Arrays& at) { return Arrays{digamma(at[0])}; };
  return astype(with_slopes({x}, where(isinf(x), infinity, where(x < 0, left, right)), slopes),
                inexact_dtype(a.dtype()));
}

Array digamma(const Array& a, StreamOrDevice stream) {
  const DeviceScope scope(stream);
  const Array x = widened("digamma", a);
  const Array right = digamma_of_positive(where(x < 0, 1 - x, x));
  const Array past_pole =
      where(x < 0, x - round(x), 0.25);  // The other branch needs a finite slope.
  const Array left = where(past_pole == 0, std::numeric_limits<double>::quiet_NaN(),
                           right - pi / tan(past_pole * pi));
  return astype(where(x < 0, left, right), inexact_dtype(a.dtype()));
}

}  // namespace ferrule
