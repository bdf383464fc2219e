#include "ops/elementwise/maps.h"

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

}  // namespace

Array apply_map(MapOp op, const Array& a, StreamOrDevice where, std::string_view name) {
  const Dtype dtype = operand_dtype(row_of(op), a.dtype());
  const DeviceId device = where.device();
  if (!accepts(op, dtype)) return composed(op, name, device, a);
  if (dtype == a.dtype()) return make_map(op, dtype, a.shape(), {&a, 1}, device);
  const Array input = operand_as(a, dtype, device);
  return make_map(op, dtype, a.shape(), {&input, 1}, device);
}

Array apply_map(MapOp op, const ArrayOrScalar& a, const ArrayOrScalar& b, StreamOrDevice where,
                std::string_view name) {
  const MapRow& row = row_of(op);
  if (name.empty()) name = row.name;
  const Dtype dtype = operand_dtype(row, common_dtype(name, a, b));
  const Shape shape = common_shape(name, shape_of(a), shape_of(b));
  const DeviceId device = where.device();
  Array left = operand_as(a, dtype, device);
  Array right = operand_as(b, dtype, device);
  if (!accepts(op, dtype)) return composed(op, name, device, left, right);
  return make_map(op, row.dtype_rule == DtypeRule::Compare ? Dtype::Bool : dtype, shape,
                  std::move(left), std::move(right), device);
}

Array complex_from_parts(const Array& real, const Array& imaginary, StreamOrDevice where) {
  const Array inputs[] = {real, imaginary};
  return make_map(MapOp::MakeComplex, Dtype::Complex64,
                  common_shape("complex", real.shape(), imaginary.shape()), inputs, where.device());
}

void refuse_dtype(std::string_view op, Dtype dtype) {
  refuse(op, "{} is not supported. {}", name_of(dtype),
         dtype == Dtype::Complex64 ? "Use the real and imaginary parts."
                                   : "Convert the operands with astype.");
}

}  // namespace ferrule::detail
