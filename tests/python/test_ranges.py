"""A result that its dtype can hold is not lost to an operand or a step that it cannot."""

import operator
from fractions import Fraction

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from arrays import assert_matches, name_of, rounded

pytestmark = pytest.mark.usefixtures("device")

EXTREMES = [
    (mx.float16, 1e4),
    (mx.float16, 1e-4),
    (mx.bfloat16, 1e30),
    (mx.float32, 3e37),
    (mx.float32, 1e-30),
    (mx.float32, 1e-21),
    (mx.float64, 1e300),
    (mx.float64, 1e-300),
    (mx.complex64, 1e30),
]


@pytest.mark.parametrize(("dtype", "scale"), EXTREMES)
def test_norms_and_deviations_of_extreme_numbers(dtype, scale):
    values = rounded(np.array([[3, -4, 1], [2, 2, 1]]) * scale, dtype)
    x, plain = mx.array(values, dtype), values / scale
    for order in (None, 2, 3, 40, -3):
        want = np.linalg.norm(plain, order, axis=1) * scale
        assert_matches(mx.linalg.norm(x, order, axis=1), want, ulps=8)
    assert_matches(mx.linalg.norm(x, "fro"), np.linalg.norm(plain) * scale, ulps=4)
    assert_matches(mx.std(x, axis=1, ddof=1), plain.std(axis=1, ddof=1) * scale, ulps=8)
    assert_matches(mx.grad(mx.linalg.norm)(x), plain / np.linalg.norm(plain), dtype, ulps=4)


def test_a_deviation_of_numbers_whose_sum_overflows():
    assert_matches(mx.array([3e38, 1e38] * 50).std(), 1e38, ulps=16)


def test_a_quotient_of_extreme_complex_numbers():
    a, b = np.array([[3e38 + 3e38j, 3e38 - 2e38j, 1e-30j], [2e38 + 3e38j, 1 + 1j, 2e-30 + 1e-30j]])
    assert_matches(mx.array(a) / mx.array(b), a / b, mx.complex64, ulps=8)


def test_a_norm_is_one_pass():
    def dispatches(reduce, x):
        before = ferrule.counters().dispatches
        mx.eval(reduce(x))
        return ferrule.counters().dispatches - before

    for shape in ((5, 40), (1, 70_000)):
        x = mx.array(np.ones(shape, np.float32))
        mx.eval(x)
        plain = dispatches(lambda x: mx.sqrt(mx.square(x).sum(axis=1)), x)
        assert dispatches(lambda x: mx.linalg.norm(x, axis=1), x) == plain


@pytest.mark.parametrize(("dtype", "scale"), [(mx.float32, 1e30), (mx.float64, 1e250)])
def test_determinants_of_badly_scaled_matrices(dtype, scale):
    plain = np.array([[1.0, 2, 0], [3, 4, 1], [0, 1, 5]])
    scales = np.array([scale, 1 / scale, 1])
    for values in (plain * scales, plain * scales[:, None]):
        assert_matches(mx.linalg.det(mx.array(values, dtype)), -11, dtype, ulps=16)
    sign, size = mx.linalg.slogdet(mx.array(plain * scale, dtype))
    assert_matches(mx.stack([sign, size]), [-1, np.log(11) + 3 * np.log(scale)], dtype, ulps=4)
    steps = mx.diag(mx.array([2.0**30] * 40 + [2.0**-30] * 40, dtype))
    assert_matches(mx.linalg.det(steps), 1, dtype)


NUMBERS = [
    (mx.float16, 65536.0, [0, 2**-10, 0.5, -60000, np.inf]),
    (mx.float16, -100_000, [0, 2**-10, 0.5, 60000, -np.inf]),
    (mx.float16, 1e-9, [0, 2**-20, 60000]),
    (mx.bfloat16, 1e45, [0, 1e-20, 1e30]),
    (mx.float32, 1e-50, [0, 1e-30, 1e30]),
    (mx.float32, 10**40, [0, 1e-30, 1e30]),
]
OPS = "add subtract multiply divide floor_divide remainder power arctan2 maximum logaddexp"
COMPARISONS = "equal not_equal less less_equal greater greater_equal"


@pytest.mark.heavy
@pytest.mark.parametrize(("dtype", "number", "elements"), NUMBERS)
def test_a_number_beyond_a_float_dtype(dtype, number, elements):
    values = rounded(elements, dtype)
    x = mx.array(values, dtype)
    for name in (OPS + " " + COMPARISONS).split():
        ours, theirs = getattr(mx, name), getattr(np, name)
        result = mx.bool_ if name in COMPARISONS.split() else dtype
        with np.errstate(all="ignore"):
            assert_matches(ours(x, number), theirs(values, float(number)), result, ulps=2)
            assert_matches(ours(number, x), theirs(float(number), values), result, ulps=2)


def test_numbers_beyond_other_dtypes():
    x = mx.array([0, 255], mx.uint8)
    for compare in (operator.lt, operator.ge, operator.eq, operator.ne):
        for number in (-1, 256, 2**63):
            assert compare(x, number).tolist() == [compare(0, number), compare(255, number)]
    assert_matches(x / 256, [0, 255 / 256], mx.float32)
    assert_matches(mx.array([1e-30 + 2e-30j]) * 1e40, [1e10 + 2e10j], mx.complex64, ulps=2)
    assert mx.isclose(mx.array(65504, mx.float16), 65600.0, rtol=0.01)
    assert not mx.array_equal(mx.array(np.inf, mx.float16), 1e5)


@pytest.mark.parametrize("dtype", [mx.int32, mx.int64], ids=name_of)
@pytest.mark.parametrize(
    ("start", "stop", "count"), [(0, 1000, 301), (2**31 - 1, 2**24, 50), (-77, 300, 88), (5, 5, 3)]
)
def test_linspace_in_integers_is_exact(dtype, start, stop, count):
    for endpoint in (True, False):
        step = Fraction(stop - start, count - endpoint)
        want = [int(start + i * step) for i in range(count)]
        assert mx.linspace(start, stop, count, endpoint, dtype).tolist() == want
    assert mx.linspace(2**24 + 0.5, 2**24 + 2.5, 3, dtype=dtype).tolist()[1] == 2**24 + 1


def test_a_formula_of_float64_constants_feeds_float32_work():
    x = mx.array([1.0, 2.0, 3.0])
    assert_matches(x + (mx.arange(3, dtype=mx.float64) * 0.5).astype(mx.float32), [1, 2.5, 4])


def test_billions_of_parts_are_refused_at_once():
    long = mx.broadcast_to(mx.zeros(1), (2_000_000_000,))
    for call in (
        lambda: mx.split(long, long.size),
        lambda: mx.split(mx.zeros(0), 2_000_000_000),
        lambda: mx.unstack(long),
    ):
        with pytest.raises(ValueError, match="parts are too many"):
            call()
