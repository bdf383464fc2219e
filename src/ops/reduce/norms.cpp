// The norms. They need no kernel of their own: the planner fuses each into one.
#include "ops/reduce/norms.h"

#include <cmath>

#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "graph/trace.h"
#include "ops/checks.h"

namespace ferrule::detail {

Array root_sum_of_squares(const Array& x, const Axes& axes, Dtype source, double divisor) {
  const auto total_of = [&](const auto& scaled) {
    const Array squares = square(scaled(real(x)));
    return sum(x.dtype() == Dtype::Complex64 ? squares + square(scaled(imag(x))) : squares, axes,
               true);
  };
  const auto root = [&](const Array& total) {
    return sqrt(divisor == 1 ? total : total / divisor);
  };
  Array result = total_of([](const Array& part) { return part; });
  if (needs_scaling(source)) {
    // Blue (1978): one pass takes the sum at three scales, and one of them is in range. The offset
    // is lost in a sum that overflowed, and keeps slow subnormal numbers out of the others.
    const bool is_double = x.dtype() == Dtype::Float64;
    const double scale = is_double ? 0x1p600 : 0x1p80;
    const double offset = is_double ? 0x1p100 : 0x1p20;
    const Array is_small = result < (is_double ? 0x1p-900 : 0x1p-70);
    const Array is_large = result == INFINITY;
    const Array raised = total_of([&](const Array& part) { return part * scale; });
    const Array lowered =
        total_of([&](const Array& part) { return (part + offset) * (1 / scale); });
    const Array length = root(where(is_small, raised, where(is_large, lowered, result)));
    result = where(is_small, length / scale, where(is_large, length * scale, length));
  } else {
    result = root(result);
  }

  const auto slopes = [divisor](const Array& at, const Array& length) {
    const Array unit = at / where(length == 0, INFINITY, length);
    return divisor == 1 ? unit : unit / divisor;
  };
  const auto backward = [=](const Arrays& in, const Arrays& cotangents, const Arrays& lengths) {
    return Arrays{cotangents[0] * slopes(in[0], lengths[0])};
  };
  const auto forward = [=](const Arrays& in, const Arrays& tangents) {
    const Array unit = slopes(in[0], root_sum_of_squares(in[0], axes, source, divisor));
    return Arrays{sum(real(conjugate(unit) * tangents[0]), axes, true)};
  };
  return with_rules({x}, {std::move(result)}, {backward, forward}).front();
}

}  // namespace ferrule::detail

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
