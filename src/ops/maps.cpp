#include "ops/maps.h"

#include "graph/nodes.h"
#include "ops/checks.h"

namespace ferrule::detail {
namespace {

Dtype operand_dtype(const MapRow& row, Dtype promoted, std::string_view name) {
  const Dtype dtype =
      row.dtype_rule == DtypeRule::PromoteToFloat ? inexact_dtype(promoted) : promoted;
  if (!accepts(row.op, dtype)) refuse_dtype(name, dtype);
  return dtype;
}

}  // namespace

Array apply_map(MapOp op, const Array& a, StreamOrDevice where, std::string_view name) {
  const MapRow& row = row_of(op);
  const Dtype dtype = operand_dtype(row, a.dtype(), name.empty() ? row.name : name);
  const DeviceId device = where.device();
  if (dtype == a.dtype()) return make_map(op, dtype, a.shape(), {&a, 1}, device);
  const Array input = operand_as(a, dtype, device);
  return make_map(op, dtype, a.shape(), {&input, 1}, device);
}

Array apply_map(MapOp op, const ArrayOrScalar& a, const ArrayOrScalar& b, StreamOrDevice where,
                std::string_view name) {
  const MapRow& row = row_of(op);
  if (name.empty()) name = row.name;
  const Dtype dtype = operand_dtype(row, common_dtype(name, a, b), name);
  const Shape shape = common_shape(name, shape_of(a), shape_of(b));
  const DeviceId device = where.device();
  const Array inputs[] = {operand_as(a, dtype, device), operand_as(b, dtype, device)};
  return make_map(op, row.dtype_rule == DtypeRule::Compare ? Dtype::Bool : dtype, shape, inputs,
                  device);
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
