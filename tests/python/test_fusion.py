"""Fusion through each kind of node: the values, the launches, and what never takes memory."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches
from pressure import counting, peak_of, unit

pytestmark = pytest.mark.usefixtures("device")


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def evaluated(*arrays):
    arrays = [mx.array(each) for each in arrays]
    mx.eval(arrays)
    return arrays


def add_rows(xp, count, rows, items):
    table = xp.zeros((count, items.shape[1]), items.dtype)
    if xp is mx:
        return table.at[rows].add(items)
    np.add.at(table, rows, items)
    return table


def group_norm(xp, x):
    y = x.reshape(x.shape[0], -1, 4, x.shape[-1] // 4)
    y = y - y.mean(axis=(1, 3), keepdims=True)
    y = y / xp.sqrt((y * y).mean(axis=(1, 3), keepdims=True) + 1e-5)
    return xp.tanh(y.reshape(x.shape))


def log_softmax(xp, x, axis):
    y = x - x.max(axis=axis, keepdims=True)
    return y - xp.log(xp.exp(y).sum(axis=axis, keepdims=True))


def neighbours(xp, x):
    return sum(xp.roll(xp.roll(x, i, 0), j, 1) for i in (-1, 0, 1) for j in (-1, 0, 1))


def laplacian(xp, x):
    p = xp.pad(x, 1)
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * x


def gates(xp, x):
    shared = xp.tanh(x)
    return xp.concatenate([shared * x, shared + 1, xp.exp(shared), x * x], axis=1)


ONE_LAUNCH = {
    "gather": lambda xp, x, i: xp.tanh(x[i] * 2),
    "gather along rows": lambda xp, x, i: x[:, i].sum(axis=1),
    "computed indices": lambda xp, x, i: x[0][(i * 3 + 1) % 24] + 1,
    "two gathers": lambda xp, x, i: (x[i] * x[i[::-1]]).sum(axis=1),
    "two indices": lambda xp, x, i: xp.exp(x[i, i[::-1]]),
    "argmin": lambda xp, x, i: (x[0] - 2 * x).argmin(axis=1) + 1,
    "argmax down columns": lambda xp, x, i: xp.abs(x).argmax(axis=0),
    "parts of one shape": lambda xp, x, i: gates(xp, x),
    "stacked parts": lambda xp, x, i: xp.stack([x * 2, x + 1], axis=-1),
    "split axis": lambda xp, x, i: (x.reshape(24, 4, 8) * x[0, :4, None]).reshape(24, 32) + x,
    "norm of heads": lambda xp, x, i: log_softmax(xp, x.reshape(24, 4, 8), -1).reshape(24, 32) * x,
    "differences": lambda xp, x, i: xp.diff(x * 2 + 1, axis=1),
}


@pytest.mark.parametrize("function", ONE_LAUNCH.values(), ids=ONE_LAUNCH)
def test_it_takes_one_launch(function):
    inputs = values(24, 32), np.arange(24, dtype=np.int32) * 5 % 24
    result = function(mx, *evaluated(*inputs))
    with counting() as rises:
        mx.eval(result)
    assert rises["dispatches"] == 1
    np.testing.assert_allclose(result, function(np, *inputs), rtol=1e-5, atol=1e-5)


NO_TEMPORARIES = {
    "messages": lambda xp, x, i: add_rows(xp, 16, i % 16, x[i] * x[:, :1]),
    "rolls": lambda xp, x, i: neighbours(xp, x),
    "padding": lambda xp, x, i: laplacian(xp, x),
    "joined operand": lambda xp, x, i: xp.concatenate([x[:, 9:], x[:, :9]], axis=1) * x,
    "scan": lambda xp, x, i: xp.cumsum(xp.tanh(x) * 0.01, axis=1),
    "group norm": lambda xp, x, i: group_norm(xp, x.reshape(2, -1, 40)),
    "long softmax": lambda xp, x, i: log_softmax(xp, x.reshape(1, -1), 1),
    "softmax down columns": lambda xp, x, i: log_softmax(xp, x, 0),
    "variance": lambda xp, x, i: x.var() + x.var(axis=0),
    "parts of two shapes": lambda xp, x, i: xp.concatenate([xp.exp(x), x[:, 1:] * 2], axis=1),
}


@pytest.mark.heavy
@pytest.mark.parametrize("function", NO_TEMPORARIES.values(), ids=NO_TEMPORARIES)
def test_only_the_result_takes_memory(function, no_garbage):
    rows = 1024 * unit()
    inputs = values(rows, 640), np.arange(rows, dtype=np.int32) * 5 % rows
    arrays = evaluated(*inputs)
    result = function(mx, *arrays)
    assert peak_of(result) < result.nbytes + arrays[0].nbytes // 2
    expected = function(np, inputs[0].astype(np.float64), inputs[1])
    np.testing.assert_allclose(result, expected, rtol=2e-4, atol=2e-3)


@pytest.mark.parametrize("shape", [(2, 2), (3, 5), (9, 2), (2, 70), (33, 17)])
@pytest.mark.parametrize("function", [neighbours, laplacian])
def test_pieces_meet_at_every_size(function, shape):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) ** 2
    assert_matches(function(mx, *evaluated(x)), function(np, x))
    assert_matches(function(mx, *evaluated(x)).T[::-1, ::2] * 3, function(np, x).T[::-1, ::2] * 3)


@pytest.mark.parametrize("groups, columns", [(4, 6), (4, 8), (6, 4), (3, 8)])
def test_a_plan_serves_only_reshapes_that_nest(groups, columns):
    def function(xp, x):
        scaled = x.reshape(groups, -1) * xp.arange(groups)[:, None]
        return scaled.reshape(-1, columns) + x[:columns]

    x = np.arange(24, dtype=np.int32)
    assert_matches(function(mx, *evaluated(x)), function(np, x).astype(np.int32))


def test_siblings_read_their_operand_once():
    x, y = values(64, 48), values(64, 48, seed=1)
    a, b = evaluated(x, y)
    results = [(a * b).sum(axis=0), a.sum(axis=0), a.max(axis=0), mx.exp(a)]
    with counting() as rises:
        mx.eval(results)
    assert rises["dispatches"] == 1
    for found, expected in zip(
        results, [(x * y).sum(0), x.sum(0), x.max(0), np.exp(x)], strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_online_sums_keep_special_values(special):
    x = values(3, 300_000)
    x[0, 7], x[1] = special, special
    (array,) = evaluated(x)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        np.testing.assert_allclose(log_softmax(mx, array, 1), log_softmax(np, wide, 1), atol=1e-4)
        np.testing.assert_allclose(array.var(axis=1), wide.var(axis=1), rtol=1e-5)


@pytest.mark.heavy
def test_an_online_variance_is_right_far_from_zero():
    x = values(2, 300_000) + np.float32(1e4)
    np.testing.assert_allclose(evaluated(x)[0].var(axis=1), x.astype(np.float64).var(1), rtol=1e-4)


def test_a_fused_gather_of_integers_raises_for_a_bad_index():
    table, rows = evaluated(np.arange(12, dtype=np.int32), np.array([1, 12], np.int32))
    good, bad = table[rows % 12] + 1, table[rows] + 1
    with pytest.raises(IndexError, match="index 12"):
        mx.eval(good, bad)
    assert good.tolist() == [2, 1]


@pytest.mark.heavy
def test_a_window_is_updated_from_itself_in_place(no_garbage):
    x = values(1024 * unit(), 512)
    (array,) = evaluated(x)
    array[1:-1] = mx.tanh(array[1:-1] * 2) + 1
    assert peak_of(array) < array.nbytes // 2
    x[1:-1] = np.tanh(x[1:-1] * 2) + 1
    np.testing.assert_allclose(array, x, atol=1e-6)


def test_a_stencil_reads_the_array_as_it_was():
    x = values(40, 30)
    (array,) = evaluated(x)
    for each in (array, x):
        each[1:-1] = each[2:] + each[:-2] - each[1:-1]
    np.testing.assert_array_equal(array, x)
