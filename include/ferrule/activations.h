// The common activations. 16-bit floats are computed in float32 and rounded once, and so are their
// gradients. `sigmoid`, `tanh` and `softmax` are among the ops.
#pragma once

#include "ferrule/ops/arguments.h"

namespace ferrule::nn {

/// max(x, 0).
Array relu(const Array& x, StreamOrDevice where = {});
/// The square of that.
Array relu2(const Array& x, StreamOrDevice where = {});
/// `relu`, capped at 6.
Array relu6(const Array& x, StreamOrDevice where = {});
/// x where it is positive, else `slope` times x.
Array leaky_relu(const Array& x, ArrayOrScalar slope = 0.01, StreamOrDevice where = {});
/// x where it is positive, else alpha (exp(x) - 1).
Array elu(const Array& x, ArrayOrScalar alpha = 1.0, StreamOrDevice where = {});
/// log(1 + exp(x)).
Array softplus(const Array& x, StreamOrDevice where = {});
/// log(sigmoid(x)).
Array log_sigmoid(const Array& x, StreamOrDevice where = {});
/// x relu6(x + 3) / 6.
Array hardswish(const Array& x, StreamOrDevice where = {});
/// x sigmoid(x). In 16 bits the gate is rounded too, as in MLX.
Array silu(const Array& x, StreamOrDevice where = {});
/// x tanh(softplus(x)).
Array mish(const Array& x, StreamOrDevice where = {});
/// x times the normal distribution function at x.
Array gelu(const Array& x, StreamOrDevice where = {});
/// `gelu` by way of tanh, within 0.0005.
Array gelu_approx(const Array& x, StreamOrDevice where = {});
/// x sigmoid(1.702 x), which is within 0.021 of `gelu`.
Array gelu_fast_approx(const Array& x, StreamOrDevice where = {});
/// The logarithm of `softmax`, as exact as its own size allows.
Array log_softmax(const Array& x, int axis = -1, StreamOrDevice where = {});

}  // namespace ferrule::nn
