"""Scans, sorting and searching against NumPy, at sizes that reach each way of cutting them up."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import DTYPES, FLOATS, assert_matches, name_of, rounded, sample, to_numpy

pytestmark = pytest.mark.usefixtures("device")

SCANS = {
    "cumsum": np.add,
    "cumprod": np.multiply,
    "cummax": np.maximum,
    "cummin": np.minimum,
    "logcumsumexp": np.logaddexp,
}
LINES = [
    *[((5, length), 1) for length in (1, 7, 8, 72, 100, 777, 4104)],
    *[((2, length, width), 1) for length in (3, 50, 1500) for width in (2, 37)],
    ((20, 300), 0),
    ((70_001,), 0),
]


def scanned(ufunc, values, axis, reverse=False, first=None):
    values = np.moveaxis(values, axis, 0)[:: -1 if reverse else 1]
    totals = ufunc.accumulate(values)
    if first is not None:
        totals = np.concatenate([np.full_like(totals[:1], first), totals[:-1]])
    return np.moveaxis(totals[:: -1 if reverse else 1], 0, axis)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.int64], ids=name_of)
@pytest.mark.parametrize(("shape", "axis"), LINES, ids=str)
def test_sums_in_every_direction(shape, axis, dtype):
    whole, values = sample(shape, mx.int32)
    a = whole.astype(dtype)
    for reverse in (False, True):
        for inclusive in (True, False):
            want = scanned(np.add, values, axis, reverse, None if inclusive else 0)
            assert_matches(a.cumsum(axis, reverse=reverse, inclusive=inclusive), want, dtype)


@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(1_200_007,), (2, 600_000), (200_000, 5)], ids=str)
def test_long_axes_are_cut_into_parts(shape):
    a, values = sample(shape, mx.int32)
    axis = int(np.argmax(shape))
    assert_matches(mx.cumsum(a, axis), values.cumsum(axis))
    assert_matches(
        mx.cumsum(a, axis, reverse=True, inclusive=False), scanned(np.add, values, axis, True, 0)
    )
    assert_matches(mx.argsort(a, axis), values.argsort(axis, stable=True))
    tenths = mx.full(shape, 0.1).cumsum(axis)
    assert tenths.max().item() == pytest.approx(0.1 * max(shape), rel=1e-5)


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_each_scan_of_floats(name, dtype):
    a, values = sample((3, 41, 4), dtype, 0.8, 1.2)
    for axis in (1, -1):
        want = scanned(SCANS[name], values[:, ::-1], axis)
        assert_matches(getattr(mx, name)(a[:, ::-1], axis), want, dtype, ulps=16)


@pytest.mark.parametrize("name", SCANS)
def test_scans_of_special_values(name):
    values = np.array([[-np.inf, -np.inf, 2, np.inf, np.inf, 1], [1, 200, -3, np.nan, 4, 0]])
    with np.errstate(all="ignore"):
        want = scanned(SCANS[name], values, 1)
    assert_matches(getattr(mx, name)(mx.array(values), 1), want, ulps=4)
    assert getattr(mx, name)(mx.zeros((2, 0)), 1).shape == (2, 0)
    assert getattr(mx, name)(mx.array(3.0)).tolist() == pytest.approx([3])


@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(5_000_003,), (3, 2_200_000)])
def test_scans_of_very_long_lines(shape):
    values = np.random.default_rng(0).integers(-3, 4, shape, np.int32)
    a = mx.array(values)
    np.testing.assert_array_equal(mx.cumsum(a, -1), values.cumsum(-1))
    np.testing.assert_array_equal(mx.cumsum(a.astype(mx.float32), -1), values.cumsum(-1))
    np.testing.assert_array_equal(mx.cumsum(mx.array(values, mx.float32), -1), values.cumsum(-1))
    np.testing.assert_array_equal(
        mx.cumsum(a.astype(mx.float32), -1, reverse=True, inclusive=False),
        values[..., ::-1].cumsum(-1)[..., ::-1] - values,
    )
    thirds = a / 3
    assert mx.array_equal(mx.cumsum(thirds, -1), mx.cumsum(thirds, -1))


def test_scans_of_other_dtypes():
    a, values = sample((300,), mx.int8, -100, 100)
    assert_matches(mx.cumsum(a), values.cumsum(dtype=np.int8), mx.int8)
    assert_matches(mx.cumsum(a, dtype=mx.int32), values.cumsum(), mx.int32)
    assert_matches(mx.cumprod(a | 1), (values | 1).cumprod(dtype=np.int8), mx.int8)
    assert_matches(mx.cummax(a, inclusive=False), scanned(np.maximum, values, 0, first=-128))
    assert_matches(mx.cummin(a, inclusive=False), scanned(np.minimum, values, 0, first=127))
    flags = mx.array([False, True, False])
    assert_matches(mx.cumsum(flags), [0, 1, 1], mx.int32)
    assert_matches(mx.cummax(flags, inclusive=False), [False, False, True], mx.bool_)
    assert_matches(mx.cummin(~flags, inclusive=False), [True, True, False], mx.bool_)
    assert mx.cumprod(mx.array([1j, 1j, 2])).tolist() == [1j, -1, -2]
    assert mx.cummin(mx.array([5], mx.uint64), inclusive=False).item() == 2**64 - 1


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_sorting_is_stable_for_every_dtype(dtype):
    for shape in ((3, 20), (2, 2100)):
        _, values = sample(shape, dtype, -100, 100)
        if dtype in FLOATS:
            values[:, :12] = [np.nan, 0.0, -0.0, np.inf, -np.nan, 0.0, -np.inf, 1, 1, -0.0, 1, -1]
        if dtype == mx.complex64:
            values.real = values.real.round(-1)
        a = mx.array(values, dtype)
        assert_matches(mx.argsort(a), values.argsort(stable=True), mx.uint32)
        assert_matches(mx.sort(a), np.sort(values), dtype)


@pytest.mark.parametrize("dtype", [mx.int32, mx.uint32, mx.int64, mx.uint64], ids=name_of)
def test_sorting_uses_every_bit(dtype):
    limits = np.iinfo(name_of(dtype))
    values = np.random.default_rng(0).integers(limits.min, limits.max, 300, name_of(dtype))
    values[[3, 77, 200]] = limits.max, limits.min, limits.max
    assert_matches(mx.argsort(mx.array(values)), values.argsort(stable=True))
    for row in (values, np.full_like(values, limits.min), np.full_like(values, limits.max)):
        assert_matches(mx.sort(mx.array(row)), np.sort(row))


@pytest.mark.heavy
def test_sorting_rows_that_follow_a_pattern():
    rising = np.arange(100_003, dtype=np.int32)
    for row in (rising, -rising, abs(rising - 50_000), rising % 391, rising * (rising % 97 == 0)):
        assert_matches(mx.sort(mx.array(row)), np.sort(row))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [*LINES[:-1], ((9001,), 0), ((3, 2048), 1), ((3, 4, 5), None), ((0, 3), 1)],
    ids=str,
)
def test_sorting_along_any_axis(shape, axis):
    a, values = sample(shape, mx.int32, -50, 50)
    assert_matches(mx.argsort(a[::-1], axis), values[::-1].argsort(axis, stable=True))


def test_selections():
    a, values = sample((6, 50))
    ordered = np.sort(values, 1)
    for kth in (0, 17, -1):
        for result in (mx.partition(a, kth), mx.take_along_axis(a, mx.argpartition(a, kth), -1)):
            got = to_numpy(result)
            np.testing.assert_array_equal(got[:, kth], ordered[:, kth])
            np.testing.assert_array_equal(np.sort(got[:, :kth]), ordered[:, :kth])
    for count in (0, 3, 50):
        assert_matches(mx.sort(mx.topk(a, count)), ordered[:, 50 - count :])
    assert mx.topk(a, 1, None).item() == values.max()


@pytest.mark.parametrize("axis", [None, 1, (0, 2), -1, ()])
def test_median(axis):
    a, values = sample((4, 5, 6), mx.int16, -99, 99)
    assert_matches(mx.median(a, axis, True), np.median(values, axis, keepdims=True), mx.float32)
    assert_matches(mx.median(a, axis), np.median(values, axis))


def test_the_median_of_special_values():
    rows = mx.array([[1, np.nan, 0, 2], [np.inf, np.inf, np.inf, 0], [3e38, 2e38, 3e38, 2e38]])
    assert_matches(mx.median(rows, 1), [np.nan, np.inf, 2.5e38], ulps=1)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("count", [0, 1, 2, 8, 77])
def test_searchsorted(side, count):
    ordered = np.sort(sample((count,), mx.int32, -9, 9)[1].astype(np.float32))
    ordered[8:][-2:] = np.nan
    values = rounded([[-np.inf, -9, -0.5, 0], [3, 9, np.inf, np.nan]], mx.float32)
    got = mx.searchsorted(mx.array(ordered), mx.array(values), side)
    assert_matches(got, ordered.searchsorted(values, side), mx.uint32)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (IndexError, "cumsum", lambda a: mx.cumsum(a, 2)),
        (IndexError, "sort", lambda a: mx.sort(a[0, 0])),
        (ValueError, "partition.*no element 3", lambda a: mx.partition(a, 3)),
        (ValueError, "topk.*4 of 3", lambda a: mx.topk(a, 4)),
        (ValueError, "median.*size 0", lambda a: mx.median(a[:0])),
        (ValueError, r"searchsorted.*\(2, 3\)", lambda a: mx.searchsorted(a, a)),
        (ValueError, "searchsorted.*'up'", lambda a: mx.searchsorted(a[0], a, "up")),
        (ValueError, "diff.*-1", lambda a: mx.diff(a, -1)),
    ],
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call(mx.ones((2, 3)))
