"""Partitions, top-k and medians against a stable sort, at sizes that reach each kernel."""

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from arrays import DTYPES, FLOATS, assert_matches, name_of, sample, to_numpy

pytestmark = pytest.mark.usefixtures("device")


def stable_partition(values, kth):
    places = values.argsort(stable=True).argsort(stable=True)
    return np.sign(places - kth).argsort(stable=True)


def check_selections(a, values, places):
    order, length = values.argsort(stable=True), values.shape[-1]
    for kth in sorted({place % length for place in places}):
        assert_matches(mx.argpartition(a, kth), stable_partition(values, kth), mx.uint32)
        assert_matches(mx.argsort(a)[..., kth], order[..., kth], mx.uint32)
        part = slice(kth + 1) if 2 * kth < length else slice(kth, None)
        assert_matches(mx.argsort(a)[..., part], order[..., part], mx.uint32)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_every_dtype_is_selected_as_it_is_sorted(dtype):
    for shape in ((3, 70), (1, 1100)):
        _, values = sample(shape, dtype, -100, 100)
        if dtype in FLOATS:
            values[:, :12] = [np.nan, 0.0, -0.0, np.inf, -np.nan, 0.0, -np.inf, 1, 1, -0.0, 1, -1]
        check_selections(mx.array(values, dtype), values, (3, -2))


@pytest.mark.parametrize(
    "shape",
    [
        *[(5, 1), (300, 3), (40, 8), (9, 33), (3, 128), (2, 1000), (1, 2500)],
        *[
            pytest.param(s, marks=pytest.mark.heavy)
            for s in ((1, 17_000), (3, 150_001), (300, 17_000))
        ],
    ],
    ids=str,
)
def test_rows_of_each_length(shape):
    rng = np.random.default_rng(0)
    places = (0, 7, shape[1] // 2, -40, -300) if shape[0] * shape[1] < 10**6 else (7,)
    for values in (rng.standard_normal(shape, np.float32), rng.integers(-2, 3, shape, np.int32)):
        check_selections(mx.array(values), values, places)


@pytest.mark.heavy
def test_rows_that_follow_a_pattern():
    rising = np.arange(20_003, dtype=np.int32)
    least, most = np.iinfo(np.int32).min, np.iinfo(np.int32).max
    rows = [rising, -rising, abs(rising - 10_000), rising % 391, rising * (rising % 97 == 0)]
    rows += [np.full_like(rising, least), np.full_like(rising, most), rising % 2 + most - 1]
    values = np.stack(rows)
    check_selections(mx.array(values), values, (0, 5, 200, 10_001, -200, -5, -1))


@pytest.mark.parametrize(
    "part",
    [np.s_[:5], np.s_[-5:], np.s_[:-6:-1], np.s_[2:9:3], np.s_[40], np.s_[30:50], np.s_[:0]],
    ids=str,
)
def test_a_slice_of_a_sort(part, fusion):
    a, values = sample((90, 4), mx.int32)
    assert_matches(mx.sort(a, 0)[part], np.sort(values, 0)[part])
    assert_matches(mx.argsort(a, 0)[::-1][part] + 1, values.argsort(0, stable=True)[::-1][part] + 1)
    assert_matches(mx.sort(a.T)[1:, part].T, np.sort(values.T)[1:, part].T)


def test_a_slice_follows_its_bounds_from_eval_to_eval():
    a, values = sample((3, 200), mx.float32)
    for first, end in [(0, 5), (0, 5), (0, 5), (0, 9), (3, 12), (191, 200), (100, 109)]:
        assert_matches(mx.argsort(a)[:, first:end] + 1, values.argsort()[:, first:end] + 1)


def kernels_of(make):
    ferrule.profile.enable()
    try:
        ferrule.profile.reset()
        mx.eval(make())
        return ferrule.profile.table()
    finally:
        ferrule.profile.enable(False)


def test_only_a_sort_that_is_wanted_whole_runs():
    a, _ = sample((4, 256), mx.float32)
    for make in (
        lambda: mx.argsort(-a)[:, :8],
        lambda: mx.sort(a)[:, -8:],
        lambda: mx.argpartition(a, -8)[:, -8:],
        lambda: mx.topk(a, 8),
        lambda: mx.median(a, 1),
    ):
        assert "sort" not in kernels_of(make)
    assert "select" not in kernels_of(lambda: (order := mx.argsort(a), order[:, :8]))


@pytest.mark.parametrize("length", [5, 64, 301])
def test_medians_and_their_gradients(length):
    a, values = sample((3, length), mx.float32)
    assert_matches(mx.median(a, 1), np.median(values, 1), ulps=1)
    places = values.argsort().argsort()
    want = (places == length // 2) / 2 + (places == (length - 1) // 2) / 2
    assert_matches(mx.grad(lambda x: mx.median(x, 1).sum())(a), want)
    a[1, 2] = np.nan
    assert np.isnan(to_numpy(mx.median(a, 1))).tolist() == [False, True, False]
