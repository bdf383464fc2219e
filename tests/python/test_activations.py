"""Activations against float64 NumPy: values and derivatives, in 16 bits and at their extremes."""

import math

import numpy as np
import pytest

import ferrule.core as mx
from arrays import rounded, to_numpy
from ferrule import nn

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softplus(x):
    return np.logaddexp(0, x)


def normal(x):
    return np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def elu(x, alpha=1.0, width=1.0):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0) / width))


CUBIC = 2 * math.sqrt(2 / math.pi)
SMOOTH = {
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "softplus": softplus,
    "log_sigmoid": lambda x: -softplus(-x),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(softplus(x)),
    "gelu": lambda x: x * normal(x),
    "gelu_approx": lambda x: x * sigmoid(CUBIC * (x + 0.044715 * x**3)),
    "gelu_fast_approx": lambda x: x * sigmoid(1.702 * x),
}
FORMULAS = SMOOTH | {
    "elu": elu,
    "celu": lambda x: elu(x, 0.3, 0.3),
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.where(x > 0, x, 0.3 * x),
    "softsign": lambda x: x / (1 + abs(x)),
    "softshrink": lambda x: x - np.clip(x, -0.3, 0.3),
    "hard_shrink": lambda x: np.where(abs(x) > 0.3, x, 0),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}
TAKES_A_NUMBER = ("celu", "leaky_relu", "softshrink", "hard_shrink")
KINKS = [0, 1, 3, 6]


def activation(name):
    function = getattr(nn, name)
    return (lambda x: function(x, 0.3)) if name in TAKES_A_NUMBER else function


def slope_of(function):
    return mx.grad(lambda x: function(x).astype(mx.result_type(x, mx.float32)).sum())


def assert_rounded_once(got, want, dtype, floor):
    """Within half a step of the dtype, and `floor` for float32's own error."""
    assert got.dtype == dtype
    limits, got = mx.finfo(dtype), to_numpy(got)
    fits = abs(want) <= limits.max
    tolerance = floor + limits.eps * limits.smallest_normal
    np.testing.assert_allclose(got[fits], want[fits], rtol=0.51 * limits.eps, atol=tolerance)


def every_finite_value(dtype):
    values = to_numpy(mx.arange(1 << 16).astype(mx.uint16).view(dtype))
    return values[np.isfinite(values)].astype(np.float64)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_silu_rounds_its_gate_unless_that_would_underflow(dtype):
    values, limits = every_finite_value(dtype), mx.finfo(dtype)
    values = values[abs(values) > 1e-30]
    x, gates = mx.array(values, dtype), sigmoid(values)
    is_normal = gates >= limits.smallest_normal
    got, plain = nn.silu(x), to_numpy(x * mx.sigmoid(x))
    np.testing.assert_array_equal(to_numpy(got)[is_normal], plain[is_normal])
    np.testing.assert_allclose(to_numpy(got), values * gates, rtol=limits.eps, atol=6e-8)
    slopes = gates * (1 + values * sigmoid(-values))
    assert_rounded_once(slope_of(nn.silu)(x), slopes, dtype, limits.eps / 4)


@pytest.mark.parametrize("name", [name for name in FORMULAS if name != "silu"])
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_every_16_bit_value_and_its_slope(name, dtype):
    values = every_finite_value(dtype)
    values = values[(abs(values) > 1e-30) & ~np.isin(abs(values), KINKS)]
    x, function, formula = mx.array(values, dtype), activation(name), FORMULAS[name]
    step = 1e-6 * np.maximum(abs(values), 1)
    is_clear = abs(values) > 2e-6  # Of the kink at 0.
    with np.errstate(all="ignore"):
        want, slopes = formula(values), (formula(values + step) - formula(values - step)) / 2 / step
    assert_rounded_once(function(x), want, dtype, 1e-6 if name == "gelu" else 3e-8)
    got = slope_of(function)(x)
    assert name == "relu2" or mx.isfinite(got).all()
    assert_rounded_once(got[mx.array(is_clear)], slopes[is_clear], dtype, 3e-6)


@pytest.mark.parametrize("name", FORMULAS)
def test_infinities_give_the_limits_and_nan_stays(name):
    x, function = mx.array([-np.inf, np.inf]), activation(name)
    with np.errstate(all="ignore"):
        far = FORMULAS[name](np.array([-1e60, 1e60])).astype(np.float32)
    np.testing.assert_allclose(function(x), far, rtol=1e-6)
    assert not mx.isnan(slope_of(function)(x)).any()
    assert mx.isnan(function(mx.array(np.nan))) or name in ("softshrink", "hard_shrink")


@pytest.mark.parametrize("name", [*SMOOTH, "softsign"])
def test_higher_derivatives_where_a_formula_may_change_branch(name):
    points = np.array([-20, -1, 0, 1, 20.0] if name in SMOOTH else [-1, 1.0])
    f, h = FORMULAS[name], 1e-3
    second = (f(points + h) - 2 * f(points) + f(points - h)) / h**2
    third = (f(points + 2 * h) - 2 * f(points + h) + 2 * f(points - h) - f(points - 2 * h)) / 2
    curvature = slope_of(slope_of(activation(name)))
    np.testing.assert_allclose(curvature(mx.array(points)), second, atol=1e-4)
    np.testing.assert_allclose(slope_of(curvature)(mx.array(points)), third / h**3, atol=1e-3)


def test_slopes_at_zero_are_those_of_one_side():
    zero = mx.array(0.0)
    assert mx.grad(nn.elu)(zero) == mx.grad(nn.celu)(zero) == mx.grad(nn.softsign)(zero) == 1
    assert mx.grad(lambda x: nn.prelu(x, mx.array(0.25)))(zero) == 0.25


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize("offset", [0, 40, -120])
def test_log_softmax_and_softmin_depend_only_on_gaps(dtype, offset):
    gaps = np.array([[0, -3, -4, -np.inf], [-1, 0, 0, -8]])
    logs = gaps - np.logaddexp.reduce(gaps, axis=1, keepdims=True)
    x = mx.array(gaps + offset * (1e5 if dtype == mx.float32 else 1), dtype)
    tolerance = {"rtol": 0.51 * mx.finfo(dtype).eps, "atol": 1e-6}
    np.testing.assert_allclose(to_numpy(nn.log_softmax(x.T, axis=0)).T, logs, **tolerance)
    np.testing.assert_allclose(to_numpy(nn.softmin(-x)), np.exp(logs), **tolerance)
    slopes = slope_of(lambda x: nn.log_softmax(x)[:, 0])(x)
    np.testing.assert_allclose(to_numpy(slopes), np.eye(4)[0] - np.exp(logs), **tolerance)


def test_log_softmax_of_no_possible_class_and_of_integers():
    x = mx.full((2,), -np.inf)
    assert nn.log_softmax(x).tolist() == [-np.inf] * 2
    assert mx.isfinite(slope_of(nn.log_softmax)(x)).all()
    assert nn.log_softmax(mx.zeros((2, 0))).shape == (2, 0)
    small = mx.array([0, 1], mx.uint8)
    np.testing.assert_allclose(nn.softmin(small), sigmoid(np.array([1, -1])), rtol=1e-6)


def test_a_gate_that_is_too_small_for_float16():
    x = mx.array([60000, -18], mx.float16)
    assert nn.glu(x).item() == rounded(60000 * sigmoid(-18.0), mx.float16)
