"""`.at`, counting and aliases, where many threads or shared memory could go wrong."""

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from arrays import assert_matches, name_of, sample
from ferrule import memory

pytestmark = pytest.mark.usefixtures("device", "fusion")


@pytest.mark.parametrize(
    "dtype", [mx.int8, mx.int32, mx.int64, mx.bfloat16, mx.float32, mx.complex64], ids=name_of
)
def test_every_repeat_of_an_index_counts(dtype):
    places = np.random.default_rng(0).integers(0, 7, 6000)
    for row in ((), (33,)):
        a, values = sample((len(places), *row), mx.int8)
        for name in ("add", "maximum"):
            want = np.zeros((9, *row), np.int64)
            getattr(np, name).at(want, places, values)
            at = mx.zeros(want.shape, dtype).at[mx.array(places)]
            assert isinstance(at, mx.ArrayAt)
            assert_matches(getattr(at, name)(a.astype(dtype)), want, dtype)


def test_an_update_takes_negative_indices_and_masks():
    a = mx.arange(4)
    assert a.at[mx.array([-1, 3])].add(10).tolist() == [0, 1, 2, 23]
    assert a.at[a > 1].multiply(mx.array([2, 3])).tolist() == [0, 1, 4, 9]
    assert (a * 8).at[mx.array([3, 3])].divide(2).tolist() == [0, 8, 16, 6]
    assert a.tolist() == [0, 1, 2, 3]


def test_unique_with_a_size_evaluates_nothing():
    stages = ferrule.counters().stages
    a = mx.array([3, 1, 3, 2]) + 0
    padded, cut = mx.unique(a, 4, True, True, True), mx.unique(a, 2, False, True)
    assert ferrule.counters().stages == stages
    assert [part.tolist() for part in padded] == [
        [1, 2, 3, 1],
        [1, 3, 0, 1],
        [2, 0, 2, 1],
        [1, 1, 2, 0],
    ]
    assert [part.tolist() for part in cut] == [[1, 2], [1, 0, 1, 1]]
    assert mx.unique(a, 5, fill_value=-1).tolist() == [1, 2, 3, -1, -1]
    assert mx.bincount(a[:0], minlength=2).tolist() == [0, 0]


def test_an_alias_keeps_its_values_when_its_source_is_updated():
    a = mx.arange(64) + 0
    windows, halves = mx.as_strided(a, (3, 2), (-1, 8), 2), a[1:3].view(mx.int16)
    a[:] = a * 2
    a[1] = 7
    mx.eval(a)
    assert (windows.tolist(), halves.tolist()) == ([[2, 10], [1, 9], [0, 8]], [1, 0, 2, 0])
    assert mx.array([0, 2, 255], mx.uint8).view(mx.bool_).sum().item() == 2
    assert mx.full(2, 1.0).view(mx.uint32).tolist() == [0x3F800000] * 2


def test_an_update_may_read_an_alias_of_its_own_array():
    a = mx.arange(5000) + 0
    mx.eval(a)
    a = a + mx.as_strided(a, (5000,), (-1,), 4999)
    assert (a == 4999).all()


def test_many_elements_in_few_bins():
    (a, bins), (w, weights) = sample((50_001,), mx.uint8, 0, 6), sample((50_001,), mx.int8)
    assert_matches(mx.bincount(a), np.bincount(bins), mx.int32)
    assert_matches(
        mx.bincount(a, w.astype(mx.float16), 9), np.bincount(bins, weights, 9), mx.float16
    )


@pytest.mark.parametrize("unrelated", range(12, 18))
@pytest.mark.parametrize("update", ["slice", "scatter"])
@pytest.mark.parametrize("make", [lambda m: m.zeros(64), lambda m: 3 - m.arange(64) * 2])
def test_an_update_leaves_formulas_of_a_constant_alone(make, update, unrelated):
    """Unrelated steps go first, so that a stage ends between the constant and its update."""
    constant = make(mx)
    formula = 1 - constant
    total = (formula * mx.array(np.ones(64, np.int32))).sum()
    constant[0 if update == "slice" else mx.array([0, 1])] = 100
    mx.eval([mx.cumsum(mx.array([1, n])) for n in range(unrelated)], constant, total)
    np.testing.assert_array_equal(formula, 1 - make(np))
    assert total.item() == (1 - make(np)).sum()


def test_an_update_leaves_a_refused_eval_whole():
    a = mx.arange(48.0)[:, None]
    y = a + mx.zeros((48, 20000))
    a[2] = -7
    with memory.limit(memory.active_memory() + (100 << 10)), pytest.raises(MemoryError):
        mx.eval(a, y)
    np.testing.assert_array_equal(y[:, 0], np.arange(48))
