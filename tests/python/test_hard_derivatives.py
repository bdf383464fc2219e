"""Derivatives at ties, at zeros, at -inf and in 16 bits."""

import functools
import itertools
import math

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, name_of, rounded, to_numpy

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]

INF = float("inf")
HALVES = pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=name_of)


def gradient(function, x):
    return mx.grad(lambda x: function(x).sum())(x)


def assert_near(got, want, tolerance=1e-5):
    np.testing.assert_allclose(to_numpy(got), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: mx.logaddexp(x[0], x[1]),
        mx.logsumexp,
        lambda x: mx.logcumsumexp(x)[1],
        lambda x: x[0] - mx.log(mx.softmax(x)[0]),
        lambda x: x[0] - mx.log(mx.sigmoid(x[0] - x[1])),
    ],
)
def test_higher_derivatives_of_a_smooth_maximum_at_a_tie(function):
    x = mx.array([1.5, 1.5])
    want = np.array([[1, -1], [-1, 1]]) / 4
    assert_near(mx.grad(function)(x), [0.5, 0.5])
    assert_near(mx.hessian(function)(x), want)
    assert_near(mx.jacrev(mx.grad(function))(x), want)
    along = lambda t: function(x + t * mx.array([1, 0]))  # noqa: E731
    assert_near(mx.grad(mx.grad(mx.grad(mx.grad(along))))(mx.array(0.0)), -1 / 8)


@HALVES
def test_the_third_derivative_of_tanh_at_zero(dtype):
    assert_matches(mx.grad(mx.grad(mx.grad(mx.tanh)))(mx.zeros((), dtype)), -2, dtype)


@pytest.mark.parametrize("values", [[0, 2, 3], [0, 0, 3], [0, 0, 0]])
def test_products_with_zeros_have_their_hessian(values):
    want = np.zeros((3, 3))
    for i, j, other in itertools.permutations(range(3)):
        want[i, j] = values[other]
    for product in (
        mx.prod,
        lambda x: mx.cumprod(x)[-1],
        lambda x: x[:1].at[mx.array([0, 0])].multiply(x[1:])[0],
    ):
        assert_near(mx.hessian(product)(mx.array(values, mx.float32)), want)


def test_smooth_functions_whose_formulas_branch():
    assert_near(mx.grad(mx.median)(mx.ones(2)), [0.5, 0.5])
    power = lambda a, b: mx.real((a + 0j) ** (b + 0j))  # noqa: E731
    assert_near(mx.grad(power, 1)(mx.array(2.0), mx.array(0.0)), math.log(2))
    assert_near(mx.grad(power)(mx.array(0.0), mx.array(1.0)), 1)


SLOPES = {
    "tanh": (lambda x: 1 / np.cosh(x) ** 2, [-7, -3.5, 0, 2.5, 4, 12]),
    "sigmoid": (lambda x: 0.25 / np.cosh(x / 2) ** 2, [-14, -3, 0, 7, 14]),
    "exp": (np.exp, [-18, -3, 1]),
    "expm1": (np.exp, [-18, -7, 1]),
    "tan": (lambda x: 1 / np.cos(x) ** 2, [0.3, 1.1, 1.4]),
    "arctan": (lambda x: 1 / (1 + x * x), [0.7, 300, -1000]),
    "arcsin": (lambda x: (1 - x * x) ** -0.5, [0.3, 0.99, -0.97]),
    "arctanh": (lambda x: 1 / (1 - x * x), [0.3, 0.99]),
    "arcsinh": (lambda x: (1 + x * x) ** -0.5, [0.3, 7, 50000]),
    "arccosh": (lambda x: (x * x - 1) ** -0.5, [1.02, 3, 50000]),
    "erf": (lambda x: 2 / np.pi**0.5 * np.exp(-x * x), [0.3, 2.9, 3.7]),
    "rsqrt": (lambda x: -0.5 * x**-1.5, [0.1, 7, 3000]),
    "reciprocal": (lambda x: -(x**-2), [0.1, 7, 3000]),
    "log1p": (lambda x: 1 / (1 + x), [-0.9, 0.003, 5]),
    "log10": (lambda x: 1 / (x * np.log(10)), [0.003, 5]),
}


@HALVES
@pytest.mark.parametrize("name", SLOPES)
def test_16_bit_derivatives_are_rounded_once(name, dtype):
    slope, places = SLOPES[name]
    x, t = mx.array(places, dtype), mx.full(len(places), 384, dtype)
    want = 384 * slope(rounded(places, dtype))
    for transform in (mx.vjp, mx.jvp):
        assert_matches(transform(getattr(mx, name), [x], [t])[1][0], want, dtype, ulps=1)


@HALVES
def test_16_bit_derivatives_of_two_operands(dtype):
    a, b = mx.array([300, 0.5], dtype), mx.array([400, 0.01], dtype)
    x, y = rounded([300, 0.5], dtype), rounded([400, 0.01], dtype)
    assert_matches(gradient(lambda b: a / b, b), -x / y**2, dtype, ulps=1)
    assert_matches(gradient(lambda a: mx.arctan2(a, b), a), y / (x**2 + y**2), dtype, ulps=1)
    assert_matches(gradient(lambda b: b ** b[1], b)[0], y[1] * y[0] ** (y[1] - 1), dtype, ulps=1)


def test_impossible_classes_bring_no_nan():
    x = mx.array([[-INF, -INF, -INF], [-INF, 1.0, 1.0]])
    shares = np.array([[0, 0, 0], [0, 0.5, 0.5]])
    # A row with no possible class has no distribution.
    np.testing.assert_array_equal(mx.softmax(x, axis=1), [[np.nan] * 3, shares[1]])
    for total in (
        lambda x: mx.logsumexp(x, axis=1),
        lambda x: mx.logcumsumexp(x, axis=1)[:, -1],
        lambda x: mx.logaddexp(mx.logaddexp(x[:, 0], x[:, 1]), x[:, 2]),
    ):
        assert_near(total(x), [-INF, 1 + math.log(2)])
        assert_near(gradient(total, x), shares)
        assert_near(mx.jvp(total, [x], [mx.ones_like(x)])[1][0], [0, 1])
        second = gradient(lambda x, total=total: gradient(total, x)[:, 1], x)
        assert_near(second, [[0, 0, 0], [0, 0.25, -0.25]])
    assert_near(gradient(lambda x: mx.softmax(x, axis=1)[:, 1], x[1:]), [[0, 0.25, -0.25]])


@pytest.mark.parametrize("order", [None, 1, 2, 3, 0.5, 1.5, -1, -2, INF])
def test_a_norm_of_zero_has_a_gradient_of_zero(order):
    x = mx.array([[0.0, 0.0], [0.0, -4.0]])
    norms = lambda x: mx.linalg.norm(x, order, axis=1)  # noqa: E731
    last = 0 if order is not None and order < 0 else -1
    assert_near(gradient(norms, x), [[0, 0], [0, last]])
    assert_near(mx.jvp(norms, [x], [mx.ones_like(x)])[1][0], [0, last])


def test_other_lengths_of_zero():
    zeros = mx.zeros((2, 3))
    for order in ("fro", "nuc", 2, 1):
        assert_near(gradient(lambda x, order=order: mx.linalg.norm(x, order), zeros), zeros)
    assert_near(gradient(lambda x: mx.linalg.norm(x * 1j), zeros), zeros)
    assert_near(gradient(lambda x: mx.arctan2(x, x), zeros), zeros)
    rows = mx.array([[2.0, 2.0], [1.0, 3.0]])
    assert_near(gradient(lambda x: x.std(axis=1), rows), [[0, 0], [-0.5, 0.5]])


@pytest.mark.heavy
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("inclusive", [False, True])
def test_the_jacobians_of_scans_that_are_not_linear(reverse, inclusive):
    x, t = np.random.default_rng(0).uniform(0.7, 1.3, (2, 21))
    x[[9, 14]] = 0
    places = np.arange(21)
    ahead = (places[:, None] - places) * (-1 if reverse else 1)
    reads = ahead >= (0 if inclusive else 1)
    others = np.where(reads[:, None] & (places[:, None] != places), x, 1).prod(-1)
    seen = np.where(reads, x, -np.inf)
    jacobians = {
        mx.cumprod: reads * others,
        mx.cummax: reads * (seen == seen.max(1, keepdims=True)),
        mx.logcumsumexp: np.exp(seen) / np.maximum(np.exp(seen).sum(1, keepdims=True), 1e-30),
    }
    for scan, jacobian in jacobians.items():
        function = functools.partial(scan, reverse=reverse, inclusive=inclusive)
        given = [mx.array(x, mx.float32)], [mx.array(t, mx.float32)]
        np.testing.assert_allclose(mx.jvp(function, *given)[1][0], jacobian @ t, rtol=1e-5)
        np.testing.assert_allclose(mx.vjp(function, *given)[1][0], t @ jacobian, rtol=1e-5)
