// The norms. They need no kernel of their own: the planner fuses each into one.
#include "ferrule/fast.h"
#include "ferrule/ops/elementwise.h"
#include "graph/nodes.h"
#include "ops/checks.h"

namespace ferrule::fast {

using namespace detail;

namespace {

void check_parameter(std::string_view op, std::string_view name,
                     const std::optional<Array>& parameter, const Array& x) {
  if (x.ndim() == 0) refuse(op, "x needs at least 1 dimension.");
  if (parameter && (parameter->ndim() != 1 || parameter->size() != x.shape().back())) {
    refuse(op, "x has shape {}, so the {} must have shape ({},), not {}.", x.shape(), name,
           x.shape().back(), parameter->shape());
  }
}

void check_floating(std::string_view op, Dtype dtype) {
  if (!is_floating(dtype)) {
    refuse(op, "{} is not supported. Convert x to a floating type with astype.", name_of(dtype));
  }
}

Array row_mean(const Array& x, StreamOrDevice s) {
  return divide(make_reduce(ReduceOp::Sum, x, {x.ndim() - 1}, s.device()), x.shape().back(), s);
}

Array normalized(const Array& x, const std::optional<Array>& weight, double eps, StreamOrDevice s) {
  const Array unit = multiply(x, rsqrt(add(row_mean(square(x, s), s), eps, s), s), s);
  return weight ? multiply(unit, *weight, s) : unit;
}

}  // namespace

Array rms_norm(const Array& x, const std::optional<Array>& weight, double eps, StreamOrDevice s) {
  check_parameter("rms_norm", "weight", weight, x);
  const Dtype dtype = weight ? promote_types(x.dtype(), weight->dtype()) : x.dtype();
  check_floating("rms_norm", dtype);
  return astype(normalized(astype(x, working_dtype(dtype), s), weight, eps, s), dtype, s);
}

Array layer_norm(const Array& x, const std::optional<Array>& weight,
                 const std::optional<Array>& bias, double eps, StreamOrDevice s) {
  check_parameter("layer_norm", "weight", weight, x);
  check_parameter("layer_norm", "bias", bias, x);
  // As in MLX, a bias counts toward the dtype only beside a weight.
  Dtype dtype = weight ? promote_types(x.dtype(), weight->dtype()) : x.dtype();
  if (weight && bias) dtype = promote_types(dtype, bias->dtype());
  check_floating("layer_norm", dtype);
  const Array wide = astype(x, working_dtype(dtype), s);
  const Array result = normalized(subtract(wide, row_mean(wide, s), s), weight, eps, s);
  return astype(bias ? add(result, *bias, s) : result, dtype, s);
}

}  // namespace ferrule::fast
