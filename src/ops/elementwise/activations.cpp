#include "ferrule/activations.h"

#include <cmath>
#include <numbers>

#include "ferrule/ops/operators.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"

namespace ferrule::nn {

using namespace detail;

namespace {

Array widened(const Array& x) { return is_half(x.dtype()) ? astype(x, Dtype::Float32) : x; }

template <typename Formula>
Array rounded_once(const Array& x, StreamOrDevice where, const Formula& formula) {
  const DeviceScope scope(where);
  return is_half(x.dtype()) ? astype(formula(widened(x)), x.dtype()) : formula(x);
}

template <typename Formula>
Array rounded_once(const Array& x, ArrayOrScalar parameter, StreamOrDevice where,
                   const Formula& formula) {
  if (parameter.array() == nullptr)
    return rounded_once(x, where, [&](const Array& y) { return formula(y, parameter); });
  const DeviceScope scope(where);
  const Dtype dtype = promote_types(x.dtype(), parameter.dtype());
  const Array result = formula(widened(x), widened(*parameter.array()));
  return is_half(dtype) ? astype(result, dtype) : result;
}

/// x gate(x). The bounds keep infinity times zero out of the value and its derivatives.
template <typename Gate>
Array gated(const Array& x, StreamOrDevice where, const Gate& gate) {
  static constexpr double saturated = 1000;  // Beyond this, every gate is 0 or 1, in float64 too.
  return rounded_once(x, where, [&](const Array& wide) {
    const Array bounded = maximum(-saturated, wide);
    return bounded * gate(minimum(saturated, bounded));
  });
}

}  // namespace

Array relu(const Array& x, StreamOrDevice where) { return maximum(x, 0, where); }
Array relu2(const Array& x, StreamOrDevice where) { return square(relu(x, where), where); }
Array relu6(const Array& x, StreamOrDevice where) { return minimum(relu(x, where), 6.0, where); }

Array leaky_relu(const Array& x, ArrayOrScalar slope, StreamOrDevice stream) {
  return rounded_once(x, slope, stream, [](const Array& y, ArrayOrScalar factor) {
    return where(y > 0, y, multiply(factor, y));
  });
}

Array elu(const Array& x, ArrayOrScalar alpha, StreamOrDevice stream) {
  return rounded_once(x, alpha, stream, [](const Array& y, ArrayOrScalar factor) {
    // The branch that is dropped must not overflow: zero times infinity would be the gradient.
    const Array is_positive = y > 0;
    return where(is_positive, y, multiply(factor, expm1(where(is_positive, 0, y))));
  });
}

Array softplus(const Array& x, StreamOrDevice where) {
  return rounded_once(x, where, [](const Array& y) { return logaddexp(y, 0); });
}

Array log_sigmoid(const Array& x, StreamOrDevice where) {
  const DeviceScope scope(where);
  return -softplus(-astype(x, inexact_dtype(x.dtype())));
}

Array hardswish(const Array& x, StreamOrDevice where) {
  return gated(x, where, [](const Array& y) { return relu6(y + 3) / 6; });
}

Array silu(const Array& x, StreamOrDevice stream) {
  return gated(x, stream, [dtype = x.dtype()](const Array& y) {
    Array exact = sigmoid(y);
    if (!is_half(dtype)) return exact;
    // It is rounded unless it would underflow: a model's tokens hang on its last bit.
    const Array is_normal = exact >= limits_of(dtype).smallest_normal;
    return exact + stop_gradient(where(is_normal, astype(exact, dtype) - exact, 0));
  });
}

Array mish(const Array& x, StreamOrDevice where) {
  return gated(x, where, [](const Array& y) {
    const Array power = exp(minimum(20.0, y));  // From there on the gate is 1, in float64 too.
    const Array rise = power * (power + 2);
    return rise / (rise + 2);
  });
}

Array gelu(const Array& x, StreamOrDevice where) {
  return gated(x, where, [](const Array& y) { return 0.5 + 0.5 * erf(y * std::sqrt(0.5)); });
}

Array gelu_approx(const Array& x, StreamOrDevice where) {
  // (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits where u is negative.
  return gated(x, where, [](const Array& y) {
    const double slope = 2 * std::sqrt(2 / std::numbers::pi);
    return sigmoid(y * (slope + 0.044715 * slope * square(y)));
  });
}

Array gelu_fast_approx(const Array& x, StreamOrDevice where) {
  return gated(x, where, [](const Array& y) { return sigmoid(1.702 * y); });
}

}  // namespace ferrule::nn
