"""Reading and assigning by index, against NumPy."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ferrule
import ferrule.core as mx
from arrays import assert_matches

pytestmark = pytest.mark.usefixtures("device")

seeded = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def counting(*shape):
    values = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
    return mx.array(values), values


@st.composite
def subscripts(draw):
    """A shape, and a subscript that is valid for it."""
    shape = draw(st.lists(st.sampled_from([3, 2, 4, 1, 5, 0]), max_size=4))
    bound = st.none() | st.integers(-6, 6)
    slices = st.builds(slice, bound, bound, st.sampled_from([None, 2, -1, -3]))
    count = draw(st.integers(1, 3))
    key = []
    for size in shape:
        if size == 0:
            key.append(draw(slices))
            continue
        place = st.integers(-size, size - 1)
        places = st.lists(place, min_size=count, max_size=count)
        columns = st.lists(place, min_size=2, max_size=2).map(lambda p: np.array(p)[:, None])
        key.append(draw(slices | place | places | places.map(np.array) | columns))
    first = draw(st.integers(0, len(key)))
    ending = draw(st.sampled_from(["all", "ellipsis", "short"]))
    if ending == "ellipsis":
        key[first : draw(st.integers(first, len(key)))] = [...]
    elif ending == "short":
        del key[first:]
    for _ in range(draw(st.integers(0, 2))):
        key.insert(draw(st.integers(0, len(key))), None)
    return shape, tuple(key)


def own(key):
    return tuple(mx.array(k) if isinstance(k, np.ndarray) else k for k in key)


@seeded
@given(subscripts())
def test_reading(subscript):
    shape, key = subscript
    a, values = counting(*shape)
    assert_matches(a[own(key)], values[key], mx.int32)


@seeded
@given(subscripts(), st.booleans())
def test_assigning(subscript, broadcast):
    shape, key = subscript
    a, values = counting(*shape)
    before, old_values = a[...], values.copy()
    # Repeated indices then write equal values, so it does not matter which wins.
    update = np.full(np.shape(values[key])[-1:], -7) if broadcast else -1 - values[key]
    a[own(key)] = mx.array(update)
    values[key] = update
    assert_matches(a, values, mx.int32)
    assert_matches(before, old_values)


def test_a_value_may_have_leading_axes_of_size_one_and_any_dtype():
    a, values = counting(3, 4)
    for key in (1, [2], (None, 0, slice(None))):
        a[key] = mx.full((1, 1, 1, 4), 2.9)
        values[key] = 2
    a[0, :2] = [8, 9]
    values[0, :2] = [8, 9]
    assert_matches(a, values, mx.int32)


def test_boolean_masks():
    a, values = counting(3, 4, 2)
    mask = values[:, :, 0] % 3 == 0
    for key in [(mask,), (values > 9,), (values < 0,), (slice(1, None), mask[0], 1), (mask, [0])]:
        assert_matches(a[own(key)], values[key])
        for update in (-1, -values[key]):
            changed, want = a[...], values.copy()
            changed[own(key)] = update
            want[key] = update
            assert_matches(changed, want)
    assert_matches(a[[True, False, True]], values[::2])
    assert_matches(a[mask], values[mask])


@pytest.mark.parametrize("key", [3, -4, (0, 4), 2**70, np.int64(3), [0, 3]], ids=str)
def test_integers_out_of_range_are_refused(key):
    a = mx.zeros((3, 4))
    with pytest.raises(IndexError, match="out of bounds"):
        a[key]
    with pytest.raises(IndexError, match="out of bounds"):
        a[key] = 1


def test_huge_slice_bounds_clamp():
    a, values = counting(5)
    for key in (np.s_[-(2**70) : 2**70], np.s_[:: 2**70], np.s_[:: -(2**70)], np.s_[2**63 :: -2]):
        assert a[key].tolist() == values.tolist()[key]


def test_put_along_axis():
    a, values = counting(3, 4)
    indices = np.array([[3, 0], [1, 2], [-1, 1]])
    got = mx.put_along_axis(a, mx.array(indices), mx.array([-1, -2]), axis=1)
    assert_matches(a, values)
    np.put_along_axis(values, indices, [-1, -2], axis=1)
    assert_matches(got, values)
    values.flat[[0, 7]] = 9
    assert_matches(mx.put_along_axis(got, mx.array([0, 7]), mx.array(9)), values)


def test_slices_that_start_where_an_array_says():
    a, values = counting(4, 3, 5)
    starts = mx.array([2, 1])
    assert_matches(mx.slice(a, starts, (2, 0), (2, 3, 3)), values[1:3, :, 2:5])
    assert_matches(mx.slice(a, starts[:1], (1,), (4, 1, 2)), values[:, 2:, :2])
    values[1, :, 2:4] = [-1, -2]
    assert_matches(mx.slice_update(a, mx.array([-1, -2]), starts, (2, 0)), values)


def test_an_update_changes_only_its_own_handle():
    a = mx.arange(4)
    mx.eval(a)
    alias, view, pending = a, a[1:], a + 1
    a[1] = 9
    a += 10
    assert alias.tolist() == [10, 19, 12, 13]
    assert view.tolist() == [1, 2, 3]
    assert pending.tolist() == [1, 2, 3, 4]


def test_an_update_that_reads_the_array_itself():
    a, values = counting(3000)
    mx.eval(a)
    a[1:] = a[:-1]
    values[1:] = values[:-1].copy()
    assert_matches(a, values)
    a[:] = a[::-1]
    assert_matches(a, values[::-1])


@pytest.mark.parametrize(
    "key",
    [lambda i: np.s_[..., i : i + 1, :], lambda i: np.s_[:, mx.array([i])]],
    ids=["slice", "array"],
)
def test_updating_an_array_that_nothing_else_holds_copies_nothing(key):
    cache = mx.zeros((2, 64, 32))
    mx.eval(cache)
    cache[key(0)] = 0.0
    mx.eval(cache)
    copies = ferrule.counters().update_copies
    for i in range(8):
        cache[key(i)] = mx.full((2, 1, 32), i + 1.0)
        mx.eval(cache)
    assert ferrule.counters().update_copies == copies
    assert cache[1, :9, 5].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 0]


def test_new_axes_line_shapes_up():
    column = mx.ones(3)[:, mx.newaxis]
    assert mx.broadcast_shapes(column.shape, (2, 1, 4), ()) == (2, 3, 4)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "window", [np.s_[1:, 2:-3, :-1], np.s_[:, :, 5:], np.s_[2:3], np.s_[:, 1::2], np.s_[::-1, 1:]]
)
def test_what_lies_around_a_large_update(device, window):
    shape = (3, 2051, 2053)
    source = np.arange(np.prod(shape), dtype=np.int32).reshape(shape[::-1])
    kept = mx.array(source)
    for x, want in ((kept.T, source.T.copy()), (mx.full(shape, 7), np.full(shape, 7, np.int32))):
        want[window] = -source.T[window]
        x[window] = -kept.T[window]
        assert np.array_equal(x, want)
    assert np.array_equal(kept, source)
