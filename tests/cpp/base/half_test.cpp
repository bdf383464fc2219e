// The 16-bit floats, against their definitions.
#include <doctest/doctest.h>

#include <cmath>
#include <limits>

#include "ferrule/scalar.h"

namespace ferrule {
namespace {

/// Checks every finite value, and the floats at and beside each midpoint between neighbours.
template <typename Half>
int count_wrong_conversions(int fraction_bits, int bias) {
  const auto exact = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits) + (exponent == 0 ? 0 : 1 << fraction_bits);
    return std::ldexp(static_cast<double>(fraction), std::max(exponent, 1) - bias - fraction_bits);
  };
  int wrong = 0;
  for (int bits = 0; bits < (2 * bias + 1) << fraction_bits; ++bits) {
    const auto value = static_cast<float>(exact(bits));
    const auto middle = static_cast<float>((exact(bits) + exact(bits + 1)) / 2);
    const bool right = Half(value).bits == bits && static_cast<float>(Half(-value)) == -value &&
                       Half(middle).bits == bits + bits % 2 &&
                       Half(std::nextafter(middle, 0.0F)).bits == bits &&
                       Half(std::nextafter(middle, INFINITY)).bits == bits + 1;
    wrong += right ? 0 : 1;
  }
  return wrong;
}

}  // namespace

TEST_CASE("16-bit floats round to nearest, ties to even") {
  CHECK(count_wrong_conversions<Float16>(10, 15) == 0);
  CHECK(count_wrong_conversions<BFloat16>(7, 127) == 0);
  const auto low_nan = std::bit_cast<float>(0x7f800001);
  CHECK(std::isnan(static_cast<float>(Float16(low_nan))));
  CHECK(std::isnan(static_cast<float>(BFloat16(low_nan))));
  CHECK(static_cast<float>(Float16(-1e30F)) == -INFINITY);
}

TEST_CASE("floats become integers by saturating") {
  CHECK(Scalar(-2.9).as<int>() == -2);
  CHECK(Scalar(1e30).as<std::int64_t>() == std::numeric_limits<std::int64_t>::max());
  CHECK(Scalar(-1.0F).as<std::uint8_t>() == 0);
  CHECK(Scalar(NAN).as<int>() == 0);
  CHECK(Scalar(NAN).as<bool>());
}

}  // namespace ferrule
