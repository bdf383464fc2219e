"""Composed functions over all of float32. tests/cpp/kernels/map_ops_test.cpp has the basic ones."""

import numpy as np
import pytest

import ferrule.core as mx
import references
from arrays import assert_matches

pytestmark = pytest.mark.usefixtures("device")

INF, NAN = np.inf, np.nan


def everywhere():
    """Bit patterns from the whole range, and the floats around the zeros of lgamma and digamma."""
    spread = np.arange(0, 2**32, 536_867, dtype=np.uint64).astype(np.uint32).view(np.float32)
    zeros = np.float32([1, 2, 1.4616321, -2.4570247, -2.7476826, -3.143581, -0.504083, -1.5734985])
    near = (zeros.view(np.int32)[:, None] + np.arange(-9, 10, dtype=np.int32)).view(np.float32)
    x = np.concatenate([spread, near.ravel(), np.linspace(-12, 12, 3001, dtype=np.float32)])
    # Metal may flush subnormals.
    return x[~np.isnan(x) & (abs(x) > 1e-35)]


@pytest.mark.parametrize("name", ["lgamma", "digamma", "degrees", "radians", "reciprocal"])
def test_float32_is_within_4_ulp(name):
    x = everywhere()
    x = x[abs(x) < 1e37] if name == "reciprocal" else x
    got = np.array(getattr(mx, name)(mx.array(x)))
    with np.errstate(all="ignore"):
        want = (getattr(references, name, None) or getattr(np, name))(x.astype(np.float64))
        nearest = want.astype(np.float32)
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(got[~finite], nearest[~finite])
    assert np.max(abs(got[finite] - want[finite]) / np.spacing(abs(nearest[finite]))) <= 4


def test_the_gamma_functions_at_their_poles_and_in_float64():
    x = mx.array([0.0, -0.0, -3.0, INF, -INF, NAN, 1.0, 2.0])
    assert_matches(mx.lgamma(x), [INF, INF, INF, INF, INF, NAN, 0, 0])
    assert_matches(mx.digamma(x[:6]), [-INF, INF, NAN, INF, NAN, NAN])
    values = np.linspace(-7.3, 30, 201)
    for name in ("lgamma", "digamma"):
        got = getattr(mx, name)(mx.array(values, mx.float64))
        assert_matches(got, getattr(references, name)(values), mx.float64, 64, 1)


COMPLEX_FUNCTIONS = "sqrt log log1p arcsin arccos arctan arcsinh arccosh arctanh tanh tan"


@pytest.mark.parametrize("name", COMPLEX_FUNCTIONS.split())
def test_complex_functions_far_out_near_zero_and_on_both_sides_of_their_cuts(name):
    sizes = np.array([0, 1e-20, 0.5, 2] + [30] * ("tan" in name) + [1e25] * (name[:3] != "tan"))
    parts = np.concatenate([sizes, -sizes])
    z = np.empty((len(parts), len(parts)), np.complex64)
    z.real, z.imag = parts[:, None], parts
    with np.errstate(all="ignore"):
        want = getattr(np, name)(z.astype(np.complex128))
    if name == "log1p":
        want = np.where(abs(z) < 1e-9, z, want)
    assert_matches(getattr(mx, name)(mx.array(z)), want, mx.complex64, 8)


def test_complex_numbers_in_log_space():
    z = np.array([[300 + 1j, 301 - 0.5j, 299 + 0.25j], [0.5j, -1, 2 - 1j]])
    a = mx.array(z)
    totals = np.log(np.cumsum(np.exp(z), 1))
    assert_matches(mx.logcumsumexp(a, 1), totals, mx.complex64, 8, 1)
    backward = mx.logcumsumexp(a[:, ::-1], 1, reverse=True, inclusive=False)
    assert_matches(backward[:, 1::-1], totals[:, :2], mx.complex64, 8, 1)
    assert_matches(mx.logsumexp(a, 1), totals[:, -1], mx.complex64, 8, 1)
    assert_matches(mx.logaddexp(a[:, 0], a[:, 1]), totals[:, 1], mx.complex64, 8, 1)


def test_a_complex_nan_wins_an_ordering():
    a = mx.array([1 + 1j, complex(0, NAN), 2])
    assert mx.isnan(mx.stack([a.max(), a.min(), mx.sort(a)[-1], mx.cummin(a)[-1]])).all()
    assert (a.argmax().item(), a.argmin().item()) == (1, 1)
    assert mx.cummax(a[::2], inclusive=False).tolist() == [-INF, 1 + 1j]
