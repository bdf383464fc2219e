// The norms. They need no kernel of their own: the planner fuses each into one.
#include "ops/reduce/norms.h"

#include <cmath>

#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "graph/formula.h"
#include "graph/nodes.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "runtime/device_traits.h"

namespace ferrule::detail {

Array root_sum_of_squares(const Array& x, const Axes& axes, Dtype source, double divisor) {
  const auto total_of = [&](const auto& scaled) {
    const Array total = sum(square(scaled(real(x))), axes, true);
    return x.dtype() == Dtype::Complex64 ? total + sum(square(scaled(imag(x))), axes, true) : total;
  };
  const auto root = [&](const Array& total) {
    return sqrt(divisor == 1 ? total : total / divisor);
  };
  Array result = total_of([](const Array& part) { return part; });
  if (needs_scaling(source) && x.dtype() != Dtype::Float64 &&
      traits_of(default_device()).sums_in_float64) {
    // That holds the square of any float32.
    const Array total = total_of([](const Array& part) { return astype(part, Dtype::Float64); });
    result = astype(root(total), Dtype::Float32);
  } else if (needs_scaling(source)) {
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

Dtype dtype_of_norm(const Array& x, const std::optional<Array>& weight,
                    const std::optional<Array>& bias) {
  // As in MLX, a bias counts toward the dtype only beside a weight.
  if (!weight) return x.dtype();
  const Dtype dtype = promote_types(x.dtype(), weight->dtype());
  return bias ? promote_types(dtype, bias->dtype()) : dtype;
}

/// The inputs are x, and then the weight and the bias where it has them.
template <bool Centers, bool HasWeight, bool HasBias>
Array expand_norm(std::span<const Array> inputs, const FormulaAttributes& norm, DeviceId s) {
  const std::optional<Array> weight = HasWeight ? std::optional(inputs[1]) : std::nullopt;
  const std::optional<Array> bias = HasBias ? std::optional(inputs.back()) : std::nullopt;
  const Dtype dtype = dtype_of_norm(inputs[0], weight, bias);
  const Array wide = astype(inputs[0], working_dtype(dtype), s);
  const Array result =
      normalized(Centers ? subtract(wide, row_mean(wide, s), s) : wide, weight, norm.number, s);
  return astype(bias ? add(result, *bias, s) : result, dtype, s);
}

// By whether they have a weight, and then a bias.
constexpr Formula rms_norms[] = {{"rms_norm", expand_norm<false, false, false>},
                                 {"rms_norm", expand_norm<false, true, false>}};
constexpr Formula layer_norms[] = {{"layer_norm", expand_norm<true, false, false>},
                                   {"layer_norm", expand_norm<true, true, false>},
                                   {"layer_norm", expand_norm<true, false, true>},
                                   {"layer_norm", expand_norm<true, true, true>}};

Array norm(std::span<const Formula> forms, const Array& x, const std::optional<Array>& weight,
           const std::optional<Array>& bias, double eps, StreamOrDevice s) {
  const Formula& formula = forms[(weight ? 1 : 0) + (bias ? 2 : 0)];
  check_parameter(formula.name, "weight", weight, x);
  check_parameter(formula.name, "bias", bias, x);
  const Dtype dtype = dtype_of_norm(x, weight, bias);
  check_floating(formula.name, dtype);
  SmallVector<Array, 3> inputs;
  inputs.push_back(x);
  if (weight) inputs.push_back(*weight);
  if (bias) inputs.push_back(*bias);
  return make_formula({&formula, eps}, inputs, dtype, x.shape(), s.device());
}

}  // namespace

Array rms_norm(const Array& x, const std::optional<Array>& weight, double eps, StreamOrDevice s) {
  return norm(rms_norms, x, weight, {}, eps, s);
}

Array layer_norm(const Array& x, const std::optional<Array>& weight,
                 const std::optional<Array>& bias, double eps, StreamOrDevice s) {
  return norm(layer_norms, x, weight, bias, eps, s);
}

}  // namespace ferrule::fast
