"""NaN, infinities, empty axes, the ends of integer ranges, and long 16-bit sums."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, name_of

pytestmark = pytest.mark.usefixtures("device", "fusion")

NAN, INF = float("nan"), float("inf")
SPECIAL = np.array([NAN, -INF, -3e38, -2.5, -0.0, 0.0, 1e-30, 0.5, 1.0, 3e38, INF], np.float32)


@pytest.mark.parametrize(
    "name",
    [
        "isnan",
        "isinf",
        "isposinf",
        "isneginf",
        "isfinite",
        "nan_to_num",
        "sign",
        "trunc",
        "round",
        "exp",
        "log",
        "sqrt",
        "tanh",
    ],
)
def test_unary_ops_on_special_values(name):
    with np.errstate(all="ignore"):
        want = getattr(np, name)(SPECIAL)
    assert_matches(getattr(mx, name)(mx.array(SPECIAL)), want, ulps=4)


@pytest.mark.parametrize(
    "name", ["maximum", "minimum", "logaddexp", "isclose", "less_equal", "greater"]
)
def test_binary_ops_on_every_pair_of_special_values(name):
    a = mx.array(SPECIAL)
    with np.errstate(all="ignore"):
        want = getattr(np, name)(SPECIAL[:, None].astype(np.float64), SPECIAL)
    assert_matches(getattr(mx, name)(a[:, None], a), want, ulps=4)


def test_the_magnitude_of_a_complex_number_neither_overflows_nor_underflows():
    z = np.array([3e30 + 4e30j, 3e-30 - 4e-30j, 0, complex(INF, NAN), complex(NAN, 0)])
    assert_matches(mx.abs(mx.array(z)), abs(z), mx.float32, ulps=4)


def test_nan_wins_an_ordering():
    values = np.array([[4, -2, NAN, 9, NAN, -7], [1, 5, 5, -3, -3, 0]])
    for name in ("max", "min", "argmax", "argmin"):
        assert_matches(getattr(mx, name)(mx.array(values), 1), getattr(np, name)(values, 1))


def test_equality_with_nan():
    a = mx.array([1.0, NAN])
    assert not mx.array_equal(a, a)
    assert not mx.allclose(a, a)
    assert mx.array_equal(a, a, equal_nan=True)
    assert mx.allclose(a, a, equal_nan=True)
    assert not mx.array_equal(a[:1], a[None, :1])


def test_large_integers_are_compared_exactly():
    a, b = mx.array([2**40, 2**40, -(2**63)]), mx.array([2**40 + 1, 2**40 - 2, 2**63 - 1])
    assert mx.isclose(a, b, rtol=0, atol=1).tolist() == [True, False, False]


def test_log_space_ops_take_infinities_to_their_limits():
    a = mx.array([[-INF, -INF, -INF], [-INF, 0.0, 0.0], [1.0, INF, 2.0], [1e4, 1e4, 0]])
    assert_matches(mx.logsumexp(a, axis=1), [-INF, np.log(2), INF, 1e4 + np.log(2)], ulps=4)
    assert_matches(mx.softmax(a[1::2], axis=1), [[0, 0.5, 0.5], [0.5, 0.5, 0]])


def test_rounding_keeps_values_that_have_no_such_digits():
    a = mx.array([3e38, -INF, 0.0, 1.25])
    assert_matches(mx.round(a, 50), [3e38, -INF, 0.0, 1.25])
    assert_matches(mx.round(mx.array([1.5, -7e30]), -50), [0, 0])
    assert_matches(mx.round(mx.array([2**60 + 9, -25, -35]), -1), [2**60 + 4, -20, -40])


def test_reductions_over_an_empty_axis():
    a = mx.zeros((0, 2))
    for name, value in [("sum", 0), ("prod", 1), ("all", True), ("any", False), ("mean", NAN)]:
        assert_matches(getattr(mx, name)(a, axis=0), [value, value])
    assert_matches(mx.logsumexp(a, axis=0), [-INF, -INF])
    for name in ("max", "argmin", "var", "logsumexp"):
        assert_matches(getattr(mx, name)(a, axis=1), np.zeros(0))
    assert_matches(mx.softmax(a, axis=0), np.zeros((0, 2)))
    assert_matches(mx.addmm(mx.ones((2, 2)), a.T, a, beta=2.0), np.full((2, 2), 2))


@pytest.mark.parametrize("dtype", [mx.int8, mx.int32, mx.int64], ids=name_of)
def test_integer_division_rounds_down_and_never_traps(dtype):
    lowest = mx.iinfo(dtype).min
    a = np.array([-9, 9, -9, 9, -8, 0, 5, lowest], name_of(dtype))
    b = np.array([4, -4, -4, 4, 4, -5, 0, -1], name_of(dtype))
    with np.errstate(all="ignore"):
        want = np.divmod(a, b)
    assert_matches(mx.stack(mx.divmod(mx.array(a), mx.array(b))), want, dtype)


def test_floats_saturate_when_cast_to_integers():
    values = [NAN, -INF, -300.0, -1.9, 1.9, 300.0]
    assert_matches(mx.array(values).astype(mx.int8), [0, -128, -128, -1, 1, 127])
    assert_matches(mx.array(values, mx.uint8), [0, 0, 0, 0, 1, 255])


def test_16_bit_floats_are_reduced_in_float32():
    assert_matches(mx.full((6000,), 0.75, mx.bfloat16).sum(), 4500, mx.bfloat16)
    large = mx.array(np.tile([100, 500], 1500), mx.float16)
    assert_matches(large.mean(), 300, mx.float16)
    assert_matches(large.std(), 200, mx.float16)
    assert_matches(mx.logsumexp(mx.zeros(70000, mx.float16)), np.log(70000), mx.float16)
