#include "ops/elementwise/maps.h"

#include <cmath>

#include "ferrule/ops/elementwise.h"
#include "graph/node.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "ops/elementwise/complex.h"

namespace ferrule::detail {
namespace {

Dtype operand_dtype(const MapRow& row, Dtype promoted) {
  return row.dtype_rule == DtypeRule::PromoteToFloat ? inexact_dtype(promoted) : promoted;
}

/// For operands that the back ends do not take.
template <typename... Operands>
Array composed(MapOp op, std::string_view name, DeviceId device, const Array& first,
               const Operands&... rest) {
  std::optional<Array> result;
  if (first.dtype() == Dtype::Complex64) result = complex_map(op, first, rest..., device);
  if (!result) refuse_dtype(name.empty() ? row_of(op).name : name, first.dtype());
  return std::move(*result);
}

bool every_float_holds(double number) {
  return std::abs(number) >= 0x1p-14 && std::abs(number) <= 0x1p15;
}

/// Whether rounding a real number to the inexact `dtype` would change the op's result by more than
/// a rounding of its own.
bool is_spoiled(MapOp op, double number, Dtype dtype) {
  if (every_float_holds(number)) return false;
  const double size = std::abs(number);
  const FloatLimits limits = limits_of(dtype);
  if (size <= limits.largest && (size >= limits.smallest_normal || size == 0)) return false;
  if (!std::isfinite(size) || op == MapOp::Maximum || op == MapOp::Minimum) return false;
  if (size > 1) return true;
  if (op == MapOp::Add || op == MapOp::Subtract) return false;
  // A subnormal number compares as any other does: it equals the element that was made from it.
  const auto held = Scalar(number).cast(dtype).as<double>();
  return row_of(op).dtype_rule == DtypeRule::Compare ? held == 0 : held != number;
}

/// For an array and a real number that `dtype` cannot hold: the op is done in a dtype that can.
Array apply_widened(MapOp op, const ArrayOrScalar& a, const ArrayOrScalar& b, Dtype dtype,
                    DeviceId device, std::string_view name) {
  const bool is_first = a.array() == nullptr;
  const auto number = (is_first ? a : b).scalar().as<double>();
  const Array& array = *(is_first ? b : a).array();
  const auto apply = [&](const Array& x, Dtype wide, double value) {
    const Array left = astype(x, wide, device);
    const Array right = operand_as(value, wide, device);
    const Array result = is_first ? apply_map(op, right, left, device, name)
                                  : apply_map(op, left, right, device, name);
    return result.dtype() == Dtype::Bool ? result : astype(result, dtype, device);
  };
  // Every integer of the dtype compares with it as with an infinity.
  if (is_integer(dtype)) return apply(array, Dtype::Float32, number * INFINITY);
  if (dtype != Dtype::Complex64)
    return apply(array, is_spoiled(op, number, Dtype::Float32) ? Dtype::Float64 : Dtype::Float32,
                 number);
  return complex_from_parts(apply_map(op, real(array, device), number, device),
                            apply_map(op, imag(array, device), number, device), device);
}

/// Whether one operand is a number that `apply_widened` must see to.
bool needs_widening(MapOp op, const ArrayOrScalar& a, const ArrayOrScalar& b, Dtype dtype) {
  if ((a.array() == nullptr) == (b.array() == nullptr)) return false;
  const Scalar number = (a.array() == nullptr ? a : b).scalar();
  if (!is_inexact(dtype))
    return row_of(op).dtype_rule == DtypeRule::Compare && !fits(number, dtype);
  // complex64 has no wider dtype, but its parts can be scaled.
  const bool scales = op == MapOp::Multiply || (op == MapOp::Divide && a.array() != nullptr);
  return (is_floating(dtype) || (scales && number.dtype() != dtype)) &&
         is_spoiled(op, number.as<double>(), dtype);
}

/// The node whose dtype and shape both operands take as they are, if it is plain that there is one.
/// A loop of small steps spends most of its time on such calls.
const Node* common_float(const ArrayOrScalar& a, const ArrayOrScalar& b) {
  const bool is_first = a.array() != nullptr;
  const ArrayOrScalar& other = is_first ? b : a;
  if (!is_first && b.array() == nullptr) return nullptr;
  const Node& node = *(is_first ? a : b).array()->node();
  if (!is_floating(node.dtype)) return nullptr;
  if (const Array* array = other.array())
    return array->node()->dtype == node.dtype && array->node()->shape == node.shape ? &node
                                                                                    : nullptr;
  const Scalar number = other.scalar();
  return number.dtype() != Dtype::Complex64 && every_float_holds(number.as<double>()) ? &node
                                                                                      : nullptr;
}

}  // namespace

Array apply_map(MapOp op, const Array& a, StreamOrDevice where, std::string_view name) {
  const Dtype dtype = operand_dtype(row_of(op), a.dtype());
  const DeviceId device = where.device();
  if (!accepts(op, dtype)) return composed(op, name, device, a);
  if (dtype == a.dtype()) return make_map(op, dtype, a.node()->shape, {&a, 1}, device);
  const Array input = operand_as(a, dtype, device);
  return make_map(op, dtype, a.node()->shape, {&input, 1}, device);
}

Array apply_map(MapOp op, const ArrayOrScalar& a, const ArrayOrScalar& b, StreamOrDevice where,
                std::string_view name) {
  const MapRow& row = row_of(op);
  const DeviceId device = where.device();
  const auto result_dtype = [&](Dtype dtype) {
    return row.dtype_rule == DtypeRule::Compare ? Dtype::Bool : dtype;
  };
  if (const Node* like = common_float(a, b); like != nullptr && accepts(op, like->dtype)) {
    const auto operand = [&](const ArrayOrScalar& x) {
      return x.array() != nullptr ? x.array()->node()->share()
                                  : make_constant(x.scalar().cast(like->dtype), {}, device);
    };
    return make_map(op, result_dtype(like->dtype), like->shape, operand(a), operand(b), device);
  }
  if (name.empty()) name = row.name;
  const Dtype dtype = operand_dtype(row, weak_common_dtype(a, b));
  if (needs_widening(op, a, b, dtype)) return apply_widened(op, a, b, dtype, device, name);
  if (!is_inexact(dtype)) check_fits(name, a.array() == nullptr ? a : b, dtype);
  const Shape shape = common_shape(name, operand_shape(a), operand_shape(b));
  Array left = operand_as(a, dtype, device);
  Array right = operand_as(b, dtype, device);
  if (!accepts(op, dtype)) return composed(op, name, device, left, right);
  return make_map(op, result_dtype(dtype), shape, std::move(left), std::move(right), device);
}

const Shape& operand_shape(const ArrayOrScalar& operand) {
  return operand.array() != nullptr ? operand.array()->node()->shape : shape_of(operand);
}

Array finite_shift(const Array& largest) {
  if (largest.dtype() == Dtype::Complex64) return where(isinf(largest), 0, largest);
  const double limit = limits_of(largest.dtype()).largest;
  return clip(largest, -limit, limit);
}

Array complex_from_parts(const Array& real, const Array& imaginary, StreamOrDevice where) {
  const Array inputs[] = {real, imaginary};
  return make_map(MapOp::MakeComplex, Dtype::Complex64,
                  common_shape("complex", operand_shape(real), operand_shape(imaginary)), inputs,
                  where.device());
}

void refuse_dtype(std::string_view op, Dtype dtype) {
  refuse(op, "{} is not supported. {}", name_of(dtype),
         dtype == Dtype::Complex64 ? "Use the real and imaginary parts."
                                   : "Convert the operands with astype.");
}

}  // namespace ferrule::detail
