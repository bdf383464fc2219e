// The element-wise ops that compute numbers, and take more than one plain Map: see primitives.cpp.
#include <cmath>
#include <limits>
#include <numbers>

#include "ferrule/ops/operators.h"
#include "graph/nodes.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "ops/elementwise/complex.h"
#include "ops/elementwise/maps.h"
#include "ops/elementwise/slopes.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

/// For an op that back ends lack for bool: computes it in uint8.
Array apply_through_bytes(MapOp op, const ArrayOrScalar& a, const ArrayOrScalar& b,
                          StreamOrDevice where) {
  if (a.dtype() != Dtype::Bool || b.dtype() != Dtype::Bool) return apply_map(op, a, b, where);
  const Array bytes = operand_as(a, Dtype::UInt8, where.device());
  return astype(apply_map(op, bytes, b, where), Dtype::Bool, where);
}

Array round_to_whole(MapOp op, const Array& a, StreamOrDevice where) {
  return is_inexact(a.dtype()) ? apply_map(op, a, where) : a;
}

/// To a multiple of 10^digits, in integers so that no digit is lost.
Array round_integers(const Array& a, std::int64_t digits, StreamOrDevice s) {
  if (digits > std::numeric_limits<std::int64_t>::digits10) {
    return make_constant(Scalar(0).cast(a.dtype()), a.shape(), s.device());
  }
  std::int64_t unit = 1;
  while (digits-- > 0) unit *= 10;
  const Array wide = a.dtype() == Dtype::UInt64 ? a : astype(a, Dtype::Int64, s);
  const auto [units, rest] = divmod(wide, unit, s);
  const Array up = greater(add(rest, bitwise_and(units, 1, s), s), unit / 2, s);
  return astype(multiply(add(units, up, s), unit, s), a.dtype(), s);
}

Array scaled(const Array& a, double factor, StreamOrDevice where) {
  const Array wide = astype(a, working_dtype(a.dtype()), where);
  return astype(multiply(wide, factor, where), inexact_dtype(a.dtype()), where);
}

}  // namespace

Array astype(const Array& a, Dtype dtype, StreamOrDevice where) {
  if (a.dtype() == dtype) return a;
  if (const std::optional<Scalar> value = constant_value(a)) {
    return make_constant(value->cast(dtype), a.shape(), where.device());
  }
  return make_map(MapOp::Cast, dtype, operand_shape(a), {&a, 1}, where.device());
}

Array stop_gradient(const Array& a, StreamOrDevice /*where*/) {
  return is_traced(*a.node()) ? make_mark(a, Mark::StopGradient) : a;
}
Array positive(const Array& a, StreamOrDevice /*where*/) { return a; }

Array floor_divide(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_through_bytes(MapOp::FloorDivide, a, b, where);
}
Array remainder(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_through_bytes(MapOp::Remainder, a, b, where);
}
std::pair<Array, Array> divmod(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return {floor_divide(a, b, where), remainder(a, b, where)};
}

namespace {

/// Most of the powers that models take are these, and their formulas are far cheaper.
std::optional<Array> common_power(const Array& x, double exponent) {
  if (exponent == 3) return square(x) * x;
  if (x.dtype() == Dtype::Complex64) return std::nullopt;
  if (exponent == 4) return square(square(x));
  if (exponent == -1) return 1 / x;
  if (exponent == -2) return square(1 / x);
  if (std::abs(exponent) != 0.5) return std::nullopt;
  // A power takes -0 as 0, and minus infinity as infinity.
  const Array size = where(x == -INFINITY, INFINITY, x + 0);
  return exponent > 0 ? sqrt(size) : rsqrt(size);
}

}  // namespace

Array power(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  if (a.array() != nullptr && is_inexact(a.dtype()) && b.array() == nullptr &&
      b.dtype() != Dtype::Complex64) {
    const auto exponent = b.scalar().as<double>();
    if (exponent == 2) return square(*a.array(), where);
    const DeviceScope scope(where);
    if (const auto result = common_power(astype(*a.array(), working_dtype(a.dtype())), exponent))
      return astype(*result, a.dtype());
  }
  return apply_through_bytes(MapOp::Power, a, b, where);
}

Array negative(const Array& a, StreamOrDevice where) {
  if (a.dtype() == Dtype::Bool) refuse("negative", "bool is not supported. Use logical_not.");
  return apply_map(MapOp::Negative, a, where);
}

Array abs(const Array& a, StreamOrDevice where) {
  if (a.dtype() == Dtype::Complex64) return complex_magnitude(a, where.device());
  return a.dtype() == Dtype::Bool ? a : apply_map(MapOp::Abs, a, where);
}

Array sign(const Array& a, StreamOrDevice s) {
  if (a.dtype() == Dtype::Bool) return a;
  if (a.dtype() != Dtype::Complex64) return apply_map(MapOp::Sign, a, s);
  const Array length = abs(a, s);
  const Array divisor = where(equal(length, 0, s), 1, length, s);
  return complex_from_parts(divide(real(a, s), divisor, s), divide(imag(a, s), divisor, s), s);
}

Array square(const Array& a, StreamOrDevice where) { return multiply(a, a, where); }
Array reciprocal(const Array& a, StreamOrDevice where) { return divide(1.0, a, where); }
Array degrees(const Array& a, StreamOrDevice where) {
  return scaled(a, 180 / std::numbers::pi, where);
}
Array radians(const Array& a, StreamOrDevice where) {
  return scaled(a, std::numbers::pi / 180, where);
}

Array floor(const Array& a, StreamOrDevice where) { return round_to_whole(MapOp::Floor, a, where); }
Array ceil(const Array& a, StreamOrDevice where) { return round_to_whole(MapOp::Ceil, a, where); }

Array trunc(const Array& a, StreamOrDevice s) {
  if (a.dtype() == Dtype::Complex64) refuse_dtype("trunc", a.dtype());
  return is_floating(a.dtype()) ? where(less(a, 0, s), ceil(a, s), floor(a, s), s) : a;
}

Array round(const Array& a, int decimals, StreamOrDevice s) {
  if (a.dtype() == Dtype::Complex64) {
    return complex_from_parts(round(real(a, s), decimals, s), round(imag(a, s), decimals, s), s);
  }
  if (!is_floating(a.dtype()))
    return decimals >= 0 ? a : round_integers(a, -std::int64_t{decimals}, s);
  if (decimals == 0) return apply_map(MapOp::Round, a, s);

  const Array x = astype(a, working_dtype(a.dtype()), s);
  const double unit = std::pow(10.0, std::abs(static_cast<double>(decimals)));
  if (decimals < 0) {
    const Array units = round(divide(x, unit, s), 0, s);
    return astype(where(equal(units, 0, s), units, multiply(units, unit, s), s), a.dtype(), s);
  }
  // A value that overflows when it is scaled has no digits that far down.
  const Array units = round(multiply(x, unit, s), 0, s);
  return astype(where(isfinite(units, s), divide(units, unit, s), x, s), a.dtype(), s);
}

Array logaddexp(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice stream) {
  const DeviceScope scope(stream);
  const Dtype dtype = inexact_dtype(weak_common_dtype(a, b));
  const Array x = operand_as(a, working_dtype(dtype), stream.device());
  const Array y = operand_as(b, working_dtype(dtype), stream.device());
  const Array larger = apply_map(MapOp::Maximum, x, y, {}, "logaddexp");
  // At a tie each of the two is one operand, so the formula's own derivatives hold there too.
  const Array gap = minimum(y, x) - finite_shift(larger);
  const auto slopes = [](const Arrays& ends) {
    const auto share = [](const Array& own, const Array& other) {
      // Equal infinities have no difference: those above share, and those below have no part.
      const Array lead = where(own == other && isinf(own), minimum(own, 0), own - other);
      return lead.dtype() == Dtype::Complex64 ? 1 / (1 + exp(-lead)) : sigmoid(lead);
    };
    return Arrays{share(ends[0], ends[1]), share(ends[1], ends[0])};
  };
  return astype(with_slopes({x, y}, larger + log1p(exp(gap)), slopes), dtype);
}

Array real(const Array& a, StreamOrDevice where) {
  return a.dtype() == Dtype::Complex64 ? astype(a, Dtype::Float32, where) : a;
}

Array imag(const Array& a, StreamOrDevice where) {
  if (a.dtype() != Dtype::Complex64) {
    return make_constant(Scalar(0).cast(a.dtype()), a.shape(), where.device());
  }
  return make_map(MapOp::Imag, Dtype::Float32, operand_shape(a), {&a, 1}, where.device());
}

Array conjugate(const Array& a, StreamOrDevice where) {
  if (a.dtype() != Dtype::Complex64) return a;
  return complex_from_parts(real(a, where), negative(imag(a, where), where), where);
}

}  // namespace ferrule
