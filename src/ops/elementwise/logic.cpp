// The element-wise ops that compare, choose, and work on bits.
#include <cmath>
#include <limits>

#include "ferrule/ops/elementwise.h"
#include "ferrule/ops/reductions.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/elementwise/maps.h"

namespace ferrule {

using namespace detail;

namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

Array everywhere(bool value, const Array& a, StreamOrDevice where) {
  return make_constant(value, a.shape(), where.device());
}

Array apply_logical(MapOp op, std::string_view name, const ArrayOrScalar& a, const ArrayOrScalar& b,
                    StreamOrDevice where) {
  const DeviceId device = where.device();
  return apply_map(op, operand_as(a, Dtype::Bool, device), operand_as(b, Dtype::Bool, device),
                   where, name);
}

Array apply_shift(MapOp op, const ArrayOrScalar& a, const ArrayOrScalar& b, StreamOrDevice where) {
  if (a.dtype() != Dtype::Bool || b.dtype() != Dtype::Bool) return apply_map(op, a, b, where);
  return apply_map(op, operand_as(a, Dtype::UInt8, where.device()), b, where);
}

Array is_infinity(const Array& a, double value, StreamOrDevice where) {
  return is_inexact(a.dtype()) ? equal(a, value, where) : everywhere(false, a, where);
}

/// |a - b|. Integers are subtracted exactly, because float32 cannot tell large neighbours apart.
Array distance(const Array& a, const Array& b, StreamOrDevice s) {
  const bool exact = !is_inexact(a.dtype());
  const Dtype dtype = exact ? Dtype::UInt64 : working_dtype(a.dtype());
  const Array first = astype(exact ? maximum(a, b, s) : a, dtype, s);
  const Array second = astype(exact ? minimum(a, b, s) : b, dtype, s);
  return abs(subtract(first, second, s), s);
}

Array or_both_nan(const Array& same, const Array& a, const Array& b, StreamOrDevice where) {
  return logical_or(same, logical_and(isnan(a, where), isnan(b, where), where), where);
}

}  // namespace

Array maximum(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::Maximum, a, b, where);
}
Array minimum(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::Minimum, a, b, where);
}

Array clip(const Array& a, std::optional<ArrayOrScalar> low, std::optional<ArrayOrScalar> high,
           StreamOrDevice where) {
  if (!low && !high) refuse("clip", "give a lower bound, an upper bound or both.");
  // A number is weak beside `a`, not beside the other bound.
  const auto bound = [&](const ArrayOrScalar& given) {
    return operand_as(given, common_dtype("clip", a, given), where.device());
  };
  const Array raised = low ? apply_map(MapOp::Maximum, a, bound(*low), where, "clip") : a;
  return high ? apply_map(MapOp::Minimum, raised, bound(*high), where, "clip") : raised;
}

Array where(ArrayOrScalar condition, ArrayOrScalar if_true, ArrayOrScalar if_false,
            StreamOrDevice stream) {
  const Dtype dtype = common_dtype("where", if_true, if_false);
  const Shape shape =
      common_shape("where", operand_shape(condition),
                   common_shape("where", operand_shape(if_true), operand_shape(if_false)));
  const DeviceId device = stream.device();
  const Array inputs[] = {operand_as(condition, Dtype::Bool, device),
                          operand_as(if_true, dtype, device), operand_as(if_false, dtype, device)};
  return make_map(MapOp::Select, dtype, shape, inputs, device);
}

Array nan_to_num(const Array& a, double nan, std::optional<double> positive_infinity,
                 std::optional<double> negative_infinity, StreamOrDevice s) {
  if (!is_inexact(a.dtype())) return a;
  const auto cleaned = [&](const Array& x) {
    const double largest = limits_of(x.dtype()).largest;
    Array result = where(isnan(x, s), nan, x, s);
    result = where(isposinf(x, s), positive_infinity.value_or(largest), result, s);
    return where(isneginf(x, s), negative_infinity.value_or(-largest), result, s);
  };
  if (is_floating(a.dtype())) return cleaned(a);
  return complex_from_parts(cleaned(real(a, s)), cleaned(imag(a, s)), s);
}

Array equal(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::Equal, a, b, where);
}
Array not_equal(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::NotEqual, a, b, where);
}
Array less(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::Less, a, b, where);
}
Array less_equal(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::LessEqual, a, b, where);
}
Array greater(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::Less, b, a, where, "greater");
}
Array greater_equal(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::LessEqual, b, a, where, "greater_equal");
}

Array isnan(const Array& a, StreamOrDevice where) {
  return is_inexact(a.dtype()) ? not_equal(a, a, where) : everywhere(false, a, where);
}
Array isposinf(const Array& a, StreamOrDevice where) { return is_infinity(a, infinity, where); }
Array isneginf(const Array& a, StreamOrDevice where) { return is_infinity(a, -infinity, where); }

Array isinf(const Array& a, StreamOrDevice s) {
  if (a.dtype() == Dtype::Complex64)
    return logical_or(isinf(real(a, s), s), isinf(imag(a, s), s), s);
  return is_floating(a.dtype()) ? equal(abs(a, s), infinity, s) : everywhere(false, a, s);
}

Array isfinite(const Array& a, StreamOrDevice s) {
  if (a.dtype() == Dtype::Complex64) {
    return logical_and(isfinite(real(a, s), s), isfinite(imag(a, s), s), s);
  }
  return is_floating(a.dtype()) ? less(abs(a, s), infinity, s) : everywhere(true, a, s);
}

Array isclose(ArrayOrScalar a, ArrayOrScalar b, double rtol, double atol, bool equal_nan,
              StreamOrDevice s) {
  Dtype dtype = common_dtype("isclose", a, b);
  // A number beyond a float's range may still be close to its largest values.
  const auto size_of_number = std::abs((a.array() == nullptr ? a : b).scalar().as<double>());
  if (is_floating(dtype) && size_of_number > limits_of(dtype).largest && size_of_number != infinity)
    dtype = Dtype::Float64;
  const Array x = operand_as(a, dtype, s.device());
  const Array y = operand_as(b, dtype, s.device());
  const Array same = apply_map(MapOp::Equal, x, y, s, "isclose");
  const Array size = abs(astype(y, working_dtype(dtype), s), s);
  const Array within = less_equal(distance(x, y, s), add(multiply(size, rtol, s), atol, s), s);
  const Array close = logical_or(logical_and(within, isfinite(y, s), s), same, s);
  return equal_nan ? or_both_nan(close, x, y, s) : close;
}

Array allclose(ArrayOrScalar a, ArrayOrScalar b, double rtol, double atol, bool equal_nan,
               StreamOrDevice where) {
  return all(isclose(a, b, rtol, atol, equal_nan, where), {}, false, where);
}

Array array_equal(ArrayOrScalar a, ArrayOrScalar b, bool equal_nan, StreamOrDevice where) {
  if (shape_of(a) != shape_of(b)) return make_constant(false, {}, where.device());
  const Dtype dtype = weak_common_dtype(a, b);
  const Array x = operand_as(a, dtype, where.device());
  const Array y = operand_as(b, dtype, where.device());
  const Array same = equal(a, b, where);
  return all(equal_nan ? or_both_nan(same, x, y, where) : same, {}, false, where);
}

Array logical_not(const Array& a, StreamOrDevice where) {
  return apply_map(MapOp::BitwiseNot, astype(a, Dtype::Bool, where), where);
}
Array logical_and(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_logical(MapOp::BitwiseAnd, "logical_and", a, b, where);
}
Array logical_or(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_logical(MapOp::BitwiseOr, "logical_or", a, b, where);
}
Array logical_xor(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_logical(MapOp::BitwiseXor, "logical_xor", a, b, where);
}

Array bitwise_invert(const Array& a, StreamOrDevice where) {
  return apply_map(MapOp::BitwiseNot, a, where);
}
Array bitwise_and(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::BitwiseAnd, a, b, where);
}
Array bitwise_or(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::BitwiseOr, a, b, where);
}
Array bitwise_xor(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::BitwiseXor, a, b, where);
}
Array left_shift(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_shift(MapOp::LeftShift, a, b, where);
}
Array right_shift(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_shift(MapOp::RightShift, a, b, where);
}

}  // namespace ferrule
