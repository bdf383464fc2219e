"""Functions of float64, remainders and common powers, whose formulas have ranges and edges."""

import math

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, name_of

pytestmark = pytest.mark.usefixtures("device")

EDGES = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]
FUNCTIONS = """exp expm1 log log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh
arctanh erf sigmoid floor round"""
OTHERS = {
    "erf": np.vectorize(lambda x: math.erf(float(x))),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
}


def everywhere():
    rng = np.random.default_rng(0)
    sizes = np.concatenate([10 ** rng.uniform(-300, 300, 500), 10 ** rng.uniform(-17, 5, 3000)])
    near = np.concatenate([1 + sizes[500:], 1 - sizes[500:], np.arange(2000) * (np.pi / 2)])
    return np.concatenate([sizes, -sizes, near, -near, rng.uniform(-7, 7, 3000), EDGES])


def assert_within_ulp(got, want, most):
    got, nearest = np.array(got), want.astype(float)
    is_plain = np.isfinite(nearest) & (nearest != 0)
    np.testing.assert_array_equal(got[~is_plain], nearest[~is_plain])
    np.testing.assert_array_equal(np.signbit(got[nearest == 0]), np.signbit(nearest[nearest == 0]))
    assert np.max(abs(got - want)[is_plain] / np.spacing(abs(nearest[is_plain]))) <= most


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_float64_is_within_4_ulp(name):
    x = everywhere()
    with np.errstate(all="ignore"):
        want = (OTHERS.get(name) or getattr(np, name))(x.astype(np.longdouble))
        assert_within_ulp(getattr(mx, name)(mx.array(x, mx.float64)), want, 4)


def test_arctan2_and_erfinv_of_float64():
    x = everywhere()
    y = np.concatenate([np.random.default_rng(1).permutation(x), np.repeat(EDGES, len(EDGES))])
    x = np.concatenate([x, np.tile(EDGES, len(EDGES))])
    with np.errstate(all="ignore"):
        got = mx.arctan2(mx.array(y, mx.float64), mx.array(x, mx.float64))
        assert_within_ulp(got, np.arctan2(y.astype(np.longdouble), x), 4)
    x = x[(abs(x) < 1) & (abs(x) > 1e-300)]
    roots = np.array(mx.erfinv(mx.array(x, mx.float64)))
    rests = [
        math.erf(r) - v if abs(v) < 0.5 else 1 - abs(v) - math.erfc(abs(r))
        for r, v in zip(roots, x, strict=True)
    ]
    assert np.max(np.abs(rests) * np.exp(roots**2) / np.spacing(abs(roots))) <= 8


@pytest.mark.parametrize("dtype", [mx.float32, mx.float64], ids=name_of)
def test_remainders_are_exact(dtype):
    rng = np.random.default_rng(0)
    b = (rng.choice([-1, 1], 4000) * 10 ** rng.uniform(-3, 3, 4000)).astype(name_of(dtype))
    whole = (b * np.round(rng.standard_normal(4000) * 10 ** rng.uniform(-1, 5, 4000))).astype(
        b.dtype
    )
    for a in (whole, np.nextafter(whole + b / 8 * (whole == 0), 0), whole * 1e6, b[::-1] * 1e-20):
        x, y = mx.array(a, dtype), mx.array(b, dtype)
        assert np.array(x % y).tobytes() == (a % b).tobytes()
        assert np.array(x // y).tobytes() == (a // b).tobytes()


@pytest.mark.parametrize("exponent", [3, 4, -1, -2, 0.5, -0.5])
def test_common_powers(exponent):
    x = np.float32([*EDGES, 0.3, -7, 1e9, 1e-9])
    with np.errstate(all="ignore"):
        want = np.power(x.astype(float), np.full(x.shape, exponent))
    assert_matches(mx.array(x) ** exponent, want, mx.float32, 4)
    slope = mx.grad(lambda x: x**exponent)(mx.array(1.5)).item()
    assert slope == pytest.approx(exponent * 1.5 ** (exponent - 1), rel=1e-6)


def test_many_samples_of_many_classes():
    weights = np.random.default_rng(0).random((2, 45)) * (np.arange(45) % 4 != 0)
    with np.errstate(divide="ignore"):
        logits = mx.array(np.log(weights))
    key = mx.random.key(0)
    drawn = np.array(mx.random.categorical(logits.T, 0, num_samples=4000, key=key))
    for row, shares in zip(drawn, weights / weights.sum(1, keepdims=True), strict=True):
        assert np.all(
            abs(np.bincount(row, minlength=45) - 4000 * shares) <= 5 * np.sqrt(4000 * shares)
        )
    marks = np.array(mx.random.uniform(shape=(500,), key=key)) * weights[0].sum()
    one = mx.random.categorical(logits[0], num_samples=500, key=key)
    assert_matches(one, weights[0].cumsum().searchsorted(marks), mx.uint32)


def test_wide_keys_that_share_their_high_bits():
    rng = np.random.default_rng(0)
    values = (
        (rng.integers(0, 3, 3000) << 60)
        + (rng.integers(0, 200, 3000) << 30) * (np.arange(3000) % 2)
        + rng.integers(0, 999, 3000)
    )
    assert_matches(mx.argsort(mx.array(values)), values.argsort(stable=True))
