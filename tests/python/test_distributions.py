"""Random numbers keep to their bounds, reach every value, and have their true tails."""

import math

import numpy as np
import pytest

import ferrule.core as mx
from arrays import FLOATS, assert_matches, name_of, to_numpy

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]

COUNT = 20_000
KEY = mx.random.key(5)


def assert_uniform(shares):
    """By Kolmogorov's distance, at a level of 1 in 10,000."""
    steps = (np.arange(len(shares)) + 0.5) / len(shares)
    assert abs(np.sort(shares) - steps).max() < 2.2 / math.sqrt(len(shares))


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 3 << 23, mx.int32),
        (-(2**31), 2**31, mx.int32),
        (0, 3 << 30, mx.uint32),
        (2**40, 2**40 + 1000, mx.int64),
        (-(2**63), 2**63, mx.int64),
        (7, 3 << 62, mx.uint64),
    ],
)
def test_randint_gives_each_integer_the_same_chance(low, high, dtype):
    values = mx.random.randint(low, high, (COUNT,), dtype, KEY)
    offsets = [value - low for value in values.tolist()]
    assert min(offsets) >= 0 and max(offsets) < high - low
    assert_uniform([offset / (high - low) for offset in offsets])
    for modulus in (2, 3, 5):
        shares = np.bincount([offset % modulus for offset in offsets]) / COUNT
        np.testing.assert_allclose(shares, 1 / modulus, atol=0.015)
    assert mx.array_equal(
        mx.random.randint(mx.array(low, dtype), high, (COUNT,), dtype, KEY), values
    )


def test_randint_at_the_ends_of_a_dtype():
    assert set(mx.random.randint(0, 256, (COUNT,), mx.uint8, KEY).tolist()) == set(range(256))
    assert mx.random.randint(2**40, 5, (2,), mx.int64).tolist() == [2**40] * 2
    for low, high in ((0, 257), (-1, 5)):
        with pytest.raises(ValueError, match="overflow"):
            mx.random.randint(low, high, dtype=mx.uint8)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_uniform_keeps_to_its_bounds(dtype):
    largest, step = mx.finfo(dtype).max, mx.finfo(dtype).eps
    for low, high in ((0, 1), (1, 1 + 4 * step), (-0.7, -0.1), (-2, 0), (-largest, largest)):
        for bounds in ((low, high), (mx.array(low, mx.float64), mx.array(high, mx.float64))):
            values = to_numpy(mx.random.uniform(*bounds, (COUNT,), dtype, KEY)).astype(np.float64)
            assert low <= values.min() < values.max() < high
            assert (values < low / 2 + high / 2).mean() == pytest.approx(0.45, abs=0.1)
    assert_matches(mx.random.uniform(3, 3, (2,), dtype), [3, 3])


SAMPLERS = {
    "uniform": lambda dtype: mx.random.uniform(-3, 5, (COUNT,), dtype, KEY),
    "normal": lambda dtype: mx.random.normal((COUNT,), dtype, 1, 0.3, KEY),
    "truncated": lambda dtype: mx.random.truncated_normal(-100, 100, (COUNT,), dtype, KEY),
    "gumbel": lambda dtype: mx.random.gumbel((COUNT,), dtype, KEY),
    "laplace": lambda dtype: mx.random.laplace((COUNT,), dtype, 1, 0.3, KEY),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_other_floats_are_the_float32_numbers_to_their_own_resolution(name):
    single = to_numpy(SAMPLERS[name](mx.float32))
    for dtype in (mx.float16, mx.bfloat16):
        assert_matches(SAMPLERS[name](dtype), single, dtype, ulps=name == "uniform")
    double = to_numpy(SAMPLERS[name](mx.float64))
    np.testing.assert_allclose(double, single, atol=2e-3)
    assert (double == double.astype(np.float32)).mean() < 0.001


def test_erfinv_holds_float64_out_to_the_last_sample():
    rests = np.geomspace(2.0**-53, 1, 300)
    for x in (rests[:-1], 1 - rests):
        y = mx.erfinv(mx.array(x, mx.float64)).tolist()
        np.testing.assert_allclose([math.erf(each) for each in y], x, rtol=1e-15)
        np.testing.assert_allclose([math.erfc(each) for each in y], 1 - x, rtol=5e-14)


def test_float64_has_53_random_bits():
    assert_uniform(to_numpy(mx.random.uniform(0, 1, (COUNT,), mx.float64, KEY)) * 2**40 % 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 2e-4), (mx.float64, 1e-9)])
@pytest.mark.parametrize(
    ("low", "high"), [(-1, 2), (2.5, 9), (3, 3.5), (5, math.inf), (8, 9), (-30, -25), (-99, -6)]
)
def test_truncated_normal_has_the_true_quantiles(low, high, dtype, tolerance):
    def tail(x):
        return math.erfc(math.copysign(1, high) * x / math.sqrt(2))

    shares = to_numpy(mx.random.uniform(0, 1, (500,), dtype, KEY))
    for bounds in ((low, high), (mx.array(low, dtype), mx.array(high, dtype))):
        values = mx.random.truncated_normal(*bounds, (500,), dtype, KEY).tolist()
        found = [(tail(low) - tail(x)) / (tail(low) - tail(high)) for x in values]
        np.testing.assert_allclose(found, shares, atol=tolerance)


def test_categorical_depends_only_on_gaps():
    for rows in (1, 2):
        samples = mx.random.categorical(mx.full((rows, 4), -1e9), num_samples=COUNT, key=KEY)
        np.testing.assert_allclose(np.bincount(to_numpy(samples)[0]) / COUNT, 0.25, atol=0.015)


def test_a_permutation_breaks_ties_at_random():
    count = 1 << 19
    words = to_numpy(mx.random.split(KEY, count // 2)).ravel()
    order = to_numpy(mx.random.permutation(count, key=KEY)).astype(np.int64)
    np.testing.assert_array_equal(words[order], np.sort(words))
    rises = np.diff(order)[np.diff(words[order]) == 0] > 0
    assert len(rises) > 15 and 0.2 < rises.mean() < 0.8
