#include "ops/elementwise/primitives.h"

#include <cmath>
#include <numbers>

#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "ops/elementwise/maps.h"

namespace ferrule {

using detail::apply_map;
using detail::MapOp;

Array sqrt(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Sqrt, a, where); }
Array rsqrt(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Rsqrt, a, where); }
Array exp(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Exp, a, where); }
Array expm1(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Expm1, a, where); }
Array log(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Log, a, where); }
Array log1p(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Log1p, a, where); }
Array sin(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Sin, a, where); }
Array cos(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Cos, a, where); }
Array tanh(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Tanh, a, where); }
Array erf(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Erf, a, where); }
Array log2(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Log2, a, where); }
Array log10(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Log10, a, where); }
Array tan(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Tan, a, where); }
Array arcsin(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Arcsin, a, where); }
Array arccos(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Arccos, a, where); }
Array arctan(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Arctan, a, where); }
Array sinh(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Sinh, a, where); }
Array cosh(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Cosh, a, where); }
Array arcsinh(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Arcsinh, a, where); }
Array arccosh(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Arccosh, a, where); }
Array arctanh(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Arctanh, a, where); }
Array erfinv(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Erfinv, a, where); }
Array sigmoid(const Array& a, StreamOrDevice where) { return apply_map(MapOp::Sigmoid, a, where); }

Array add(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::Add, a, b, where);
}
Array subtract(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::Subtract, a, b, where);
}
Array multiply(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::Multiply, a, b, where);
}
Array divide(ArrayOrScalar a, ArrayOrScalar b, StreamOrDevice where) {
  return apply_map(MapOp::Divide, a, b, where);
}
Array arctan2(ArrayOrScalar y, ArrayOrScalar x, StreamOrDevice where) {
  return apply_map(MapOp::Arctan2, y, x, where);
}

}  // namespace ferrule

namespace ferrule::detail {
namespace {

using std::numbers::inv_sqrtpi;

/// sqrt(1 + x^2), where the square may overflow.
Array hypotenuse(const Array& x) {
  if (x.dtype() == Dtype::Complex64) return sqrt(1 + square(x));
  const Array larger = stop_gradient(maximum(abs(x), 1));
  return larger * sqrt(square(x / larger) + square(1 / larger));
}

Array power_slope(std::size_t index, const Array& base, const Array& exponent, const Array& y) {
  // The guards are inside, so that higher derivatives meet no infinity either.
  if (index == 0) return exponent * power(base, where(exponent == 0 && base == 0, 1, exponent - 1));
  return y * log(where(base == 0, 1, base));
}

/// It is 0 at the origin, as the slope of a length is.
Array angle_slope(std::size_t index, const Array& y, const Array& x) {
  const Array larger = stop_gradient(maximum(abs(x), abs(y)));
  const Array scale = where(larger == 0, INFINITY, larger);
  // The sum is at least 1, except at the origin.
  return (index == 0 ? x : -y) / scale / maximum(square(x / scale) + square(y / scale), 0.5) /
         scale;
}

/// Whether the product with its slope is one operation, and so is rounded once in any dtype.
bool rounds_once(MapOp op, std::size_t index) {
  using enum MapOp;
  return op == Add || op == Subtract || op == Multiply || op == Negative || op == Abs ||
         op == Maximum || op == Minimum || op == Select || op == Log ||
         ((op == Divide || op == Remainder) && index == 0);
}

/// For 16-bit floats. The result is computed again, as its rounding would cancel or overflow.
std::optional<Array> times_slope_in_float32(MapOp op, std::size_t index,
                                            std::span<const Array> operands, const Array& y,
                                            const Array& t) {
  SmallVector<Array, 2> x;
  for (const Array& operand : operands) x.push_back(astype(operand, Dtype::Float32));
  const Array wide = astype(t, Dtype::Float32);
  if (op == MapOp::Tanh) {
    // Even in float32, tanh is 1 long before its slope underflows. Unlike `abs`, the minimum takes
    // one side at 0, so the higher derivatives hold there.
    const Array decay = exp(minimum(x[0], -x[0]) * 2);
    return astype(wide * (decay * 4 / square(decay + 1)), y.dtype());
  }
  const std::optional<Array> product =
      times_slope(op, index, x, make_map(op, Dtype::Float32, y.shape(), x, default_device()), wide);
  return product ? std::optional(astype(*product, y.dtype())) : std::nullopt;
}

}  // namespace

std::optional<Array> times_slope(MapOp op, std::size_t index, std::span<const Array> operands,
                                 const Array& y, const Array& t) {
  if (is_half(y.dtype()) && !rounds_once(op, index))
    return times_slope_in_float32(op, index, operands, y, t);
  using enum MapOp;
  const Array& x = operands.front();
  const Array& last = operands.back();
  const bool is_first = index == 0;
  switch (op) {
    case Abs: return t * sign(x);
    case Negative: return -t;
    case Sqrt: return t * 0.5 / y;
    case Rsqrt: return t * -0.5 * y / x;
    case Exp: return t * y;
    case Expm1: return t * exp(x);
    case Log: return t / x;
    case Log1p: return t / (1 + x);
    case Log2: return t / x * std::numbers::log2e;
    case Log10: return t / x * std::numbers::log10e;
    case Sin: return t * cos(x);
    case Cos: return -t * sin(x);
    case Tan: return t * (1 + square(y));
    case Sinh: return t * cosh(x);
    case Cosh: return t * sinh(x);
    // Factored, as 1 - x * x cancels near 1.
    case Tanh: return t * ((1 - y) * (1 + y));
    case Arcsin: return t * rsqrt((1 - x) * (1 + x));
    case Arccos: return -t * rsqrt((1 - x) * (1 + x));
    case Arctanh: return t / ((1 - x) * (1 + x));
    case Arctan: return t / (1 + square(x));
    case Arcsinh: return t / hypotenuse(x);
    case Arccosh: return t * rsqrt(x - 1) * rsqrt(x + 1);
    case Erf: return t * exp(-square(x)) * (2 * inv_sqrtpi);
    case Erfinv: return t * exp(square(y)) * (0.5 / inv_sqrtpi);
    case Sigmoid: return t * (y * sigmoid(-x));
    case Add: return t;
    case Subtract: return is_first ? t : -t;
    case Multiply: return t * (is_first ? last : x);
    case Divide: return is_first ? t / last : -t * y / last;
    case Remainder: return is_first ? t : -t * floor_divide(x, last);
    case Power: return t * power_slope(index, x, last, y);
    case Arctan2: return t * angle_slope(index, x, last);
    // A tie goes to the second, so that maximum(x, 0) is flat at 0.
    case Maximum: return is_first ? where(x > last, t, 0) : where(x > last, 0, t);
    case Minimum: return is_first ? where(x < last, t, 0) : where(x < last, 0, t);
    case Select: return index == 1 ? where(x, t, 0) : where(x, 0, t);
    case Cast:
    case Imag:
    case MakeComplex:
    case Sign:
    case Floor:
    case Ceil:
    case Round:
    case FloorDivide:
    case Equal:
    case NotEqual:
    case Less:
    case LessEqual:
    case BitwiseNot:
    case BitwiseAnd:
    case BitwiseOr:
    case BitwiseXor:
    case LeftShift:
    case RightShift:
    case RandomWord: break;
  }
  return std::nullopt;
}

}  // namespace ferrule::detail
