// The inverse functions follow Kahan's "Branch cuts for complex elementary functions" (1987): the
// sign of a zero chooses the side of a cut.
#include "ops/elementwise/complex.h"

#include <limits>
#include <numbers>

#include "ferrule/ops.h"
#include "ops/elementwise/maps.h"
#include "ops/elementwise/primitives.h"
#include "ops/elementwise/slopes.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr std::uint32_t sign_bit = 1U << 31;

struct Parts {
  Array x;
  Array y;

  [[nodiscard]] Array joined() const { return complex_from_parts(x, y, {}); }
  /// Conjugating by this turns a hyperbolic function into its circular twin.
  [[nodiscard]] Parts swapped() const { return {y, x}; }
  [[nodiscard]] Parts times(double factor) const { return {x * factor, y * factor}; }
};

Parts parts_of(const Array& z) { return {real(z), imag(z)}; }

Array with_sign_of(const Array& size, const Array& sign) {
  return where(sign < 0 || reciprocal(sign) < 0, -size, size);
}

/// An exact zero stays one beside an infinity.
Array scaled(const Array& factor, const Array& large) {
  return where(factor == 0 && isinf(large), factor, factor * large);
}

/// |z| is larger * sqrt(1 + excess), in which no square overflows or underflows.
struct Length {
  Array larger;
  Array excess;
};

Length length_of(const Parts& z) {
  const Array x = abs(z.x);
  const Array y = abs(z.y);
  const Array is_endless = x == infinity || y == infinity;
  const Array larger = where(is_endless, infinity, maximum(x, y));
  return {larger, where(is_endless || larger == 0, 0, square(minimum(x, y) / larger))};
}

Parts exponential(const Parts& z) {
  const Array size = exp(z.x);
  return {size * cos(z.y), scaled(sin(z.y), size)};
}

Parts logarithm(const Parts& z) {
  const Length length = length_of(z);
  return {log(length.larger) + log1p(length.excess) * 0.5, arctan2(z.y, z.x)};
}

Parts logarithm_past_one(const Parts& z) {
  const Parts far = logarithm({z.x + 1, z.y});
  const Array near = log1p(z.x * (z.x + 2) + square(z.y)) * 0.5;
  return {where(abs(z.x) < 0.5 && abs(z.y) < 1, near, far.x), far.y};
}

Parts root(const Parts& z) {
  const Length length = length_of(z);
  const Array share = where(length.larger == 0, 0, abs(z.x) / length.larger);
  const Array major = where(length.larger == infinity, infinity,
                            sqrt(length.larger) * sqrt((share + sqrt(length.excess + 1)) * 0.5));
  const Array minor = where(z.y == 0 || isinf(z.y), abs(z.y), abs(z.y) / (major * 2));
  const Array is_left = z.x < 0;
  return {where(is_left, minor, major), with_sign_of(where(is_left, major, minor), z.y)};
}

Parts hyperbolic_sine(const Parts& z) {
  return {sinh(z.x) * cos(z.y), scaled(sin(z.y), cosh(z.x))};
}
Parts hyperbolic_cosine(const Parts& z) {
  return {cosh(z.x) * cos(z.y), scaled(sin(z.y), sinh(z.x))};
}

Parts hyperbolic_tangent(const Parts& z) {
  // Beyond the bound the result is 1 in float32, and the squares would overflow.
  const Array rise = sinh(clip(z.x, -20, 20));
  const Array slope = tan(z.y);
  const Array stretch = square(slope) + 1;
  const Array divisor = stretch * square(rise) + 1;
  return {stretch * sqrt(square(rise) + 1) * rise / divisor, slope / divisor};
}

Parts inverse_sine(const Parts& z) {
  const Parts a = root({1 - z.x, -z.y});
  const Parts b = root({1 + z.x, z.y});
  return {arctan2(z.x, a.x * b.x - a.y * b.y), arcsinh(a.x * b.y - a.y * b.x)};
}

Parts inverse_cosine(const Parts& z) {
  const Parts a = root({1 - z.x, -z.y});
  const Parts b = root({1 + z.x, z.y});
  return {arctan2(a.x, b.x) * 2, arcsinh(b.x * a.y - b.y * a.x)};
}

Parts inverse_hyperbolic_cosine(const Parts& z) {
  const Parts angle = inverse_cosine(z);
  return {abs(angle.y), with_sign_of(angle.x, z.y)};
}

Parts inverse_hyperbolic_tangent(const Parts& z) {
  const Array x = abs(z.x);
  const Length gap = length_of({1 - x, z.y});
  const Array size = log1p(x / gap.larger / gap.larger * 4 / (gap.excess + 1)) * 0.25;
  const Array angle = (arctan2(z.y, 1 + x) + arctan2(z.y, 1 - x)) * 0.5;
  return {with_sign_of(where(gap.larger == 0, infinity, size), z.x), angle};
}

std::optional<Parts> function_of(MapOp op, const Parts& z) {
  using enum MapOp;
  switch (op) {
    case Sqrt: return root(z);
    case Rsqrt: return parts_of(reciprocal(root(z).joined()));
    case Exp: return exponential(z);
    case Log: return logarithm(z);
    case Log2: return logarithm(z).times(std::numbers::log2e);
    case Log10: return logarithm(z).times(std::numbers::log10e);
    case Log1p: return logarithm_past_one(z);
    case Sinh: return hyperbolic_sine(z);
    case Cosh: return hyperbolic_cosine(z);
    case Tanh: return hyperbolic_tangent(z);
    case Sin: return hyperbolic_sine(z.swapped()).swapped();
    case Cos: return hyperbolic_cosine({-z.y, z.x});
    case Tan: return hyperbolic_tangent(z.swapped()).swapped();
    case Arcsin: return inverse_sine(z);
    case Arccos: return inverse_cosine(z);
    case Arctan: return inverse_hyperbolic_tangent(z.swapped()).swapped();
    case Arcsinh: return inverse_sine(z.swapped()).swapped();
    case Arccosh: return inverse_hyperbolic_cosine(z);
    case Arctanh: return inverse_hyperbolic_tangent(z);
    default: return std::nullopt;
  }
}

Array complex_power(const Array& base, const Array& exponent) {
  Array result =
      where(exponent == 0, 1, where(base == 0 && real(exponent) > 0, 0, exp(exponent * log(base))));
  return with_slopes({base, exponent}, std::move(result), [](const Arrays& x) {
    const Array y = power(x[0], x[1]);
    return Arrays{*times_slope(MapOp::Power, 0, x, y, Array(1.0F)),
                  *times_slope(MapOp::Power, 1, x, y, Array(1.0F))};
  });
}

Array precedes(const Array& a, const Array& b) {
  return (real(a) < real(b) && !isnan(a) && !isnan(b)) || (real(a) == real(b) && imag(a) < imag(b));
}

}  // namespace

std::optional<Array> complex_map(MapOp op, const Array& z, DeviceId device) {
  const DeviceScope scope(device);
  const std::optional<Parts> result = function_of(op, parts_of(z));
  if (!result) return std::nullopt;
  return with_slopes({z}, result->joined(), [op](const Arrays& x) {
    return Arrays{*times_slope(op, 0, x, apply_map(op, x[0], {}), Array(1.0F))};
  });
}

std::optional<Array> complex_map(MapOp op, const Array& a, const Array& b, DeviceId device) {
  const DeviceScope scope(device);
  switch (op) {
    case MapOp::Less: return precedes(a, b);
    case MapOp::LessEqual: return precedes(a, b) || a == b;
    case MapOp::Maximum: return where(precedes(b, a) || isnan(a), a, b);
    case MapOp::Minimum: return where(precedes(a, b) || isnan(a), a, b);
    case MapOp::Power: return complex_power(a, b);
    default: return std::nullopt;
  }
}

Array complex_magnitude(const Array& z, DeviceId device) {
  const DeviceScope scope(device);
  const Length length = length_of(parts_of(z));
  Array size = length.larger * sqrt(length.excess + 1);
  return with_slopes({z}, std::move(size),
                     [](const Arrays& x) { return Arrays{conjugate(sign(x[0]))}; });
}

Array order_keys(const Array& z, NanPlace nan, DeviceId device) {
  const DeviceScope scope(device);
  const auto key_of = [](const Array& part) {
    const Array bits = view(part, Dtype::UInt32);
    return astype(where(part < 0, ~bits, bits | sign_bit), Dtype::UInt64);
  };
  return where(isnan(z), nan == NanPlace::Last ? UINT64_MAX : 0,
               key_of(real(z)) << 32 | key_of(imag(z)));
}

Array from_order_keys(const Array& keys, const Arrays& sources, DeviceId device) {
  const DeviceScope scope(device);
  const auto part_of = [](const Array& wide) {
    const Array key = astype(wide, Dtype::UInt32);
    return view(where(key < sign_bit, ~key, key ^ sign_bit), Dtype::Float32);
  };
  return without_derivative("maximum", sources, Parts{part_of(keys >> 32), part_of(keys)}.joined());
}

}  // namespace ferrule::detail
