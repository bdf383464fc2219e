"""Programs over pairs of points, stencils' gradients, and sums of scatters."""

import numpy as np
import pytest

import ferrule.core as mx
from pressure import counting, peak_of, unit

pytestmark = pytest.mark.usefixtures("device")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def evaluated(*values):
    arrays = [mx.array(each) for each in values]
    mx.eval(arrays)
    return arrays


def forces(xp, a, b):
    apart = b - a[:, None]
    return (apart / ((apart * apart).sum(-1, keepdims=True) + 1)).sum(1)


OVER_PAIRS = {
    "nearest": lambda xp, a, b: ((a[:, None] - b) ** 2).sum(-1).min(1),
    "chebyshev": lambda xp, a, b: xp.abs(a[:, None] - b).max(-1).sum(0),
    "coordinates first": lambda xp, a, b: xp.tanh(a.T[:, :, None] * b.T[:, None]).prod(0).sum(1),
    "two axes at once": lambda xp, a, b: xp.abs(a[:, None] - b).sum((1, 2)),
    "dominated": lambda xp, a, b: (a[:, None] < b).all(-1).sum(1),
    "forces": forces,
}


@pytest.mark.parametrize("function", OVER_PAIRS.values(), ids=OVER_PAIRS)
def test_pairs_with_a_short_axis(function):
    a, b = normal(130, 3), normal(171, 3)
    expected = function(np, a.astype(np.float64), b.astype(np.float64))
    np.testing.assert_allclose(function(mx, *evaluated(a, b)), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize("function", OVER_PAIRS.values(), ids=OVER_PAIRS)
def test_nothing_is_stored_for_each_pair(function, no_garbage):
    a, b = evaluated(normal(2000 * unit(), 3), normal(2500, 3))
    assert peak_of(function(mx, a, b)) < len(a) * len(b) / 2


def test_a_short_axis_keeps_nan_and_sums_in_float32():
    a, b = np.ones((200, 1, 4), np.float32), np.ones((100, 4), np.float32)
    a[:, 0, 0], a[5, 0, 2] = 256, np.nan
    x, y = (each.astype(mx.bfloat16) for each in evaluated(a, b))
    mx.eval(x, y)
    np.testing.assert_array_equal((x * y).max(-1).astype(mx.float32), (a * b).max(-1))
    np.testing.assert_array_equal((x * y).sum(-1).astype(mx.float32), (a * b).sum(-1) + 1)


@pytest.mark.heavy
@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_a_computed_matrix_times_a_few_columns(columns, dtype):
    a, b = np.round(normal(3, 700, 501) * 2), np.round(normal(501, columns))
    x, y = mx.array(a, dtype), mx.array(b, dtype)
    np.testing.assert_allclose((abs(x) @ y).astype(mx.float32), abs(a) @ b, rtol=2**-8)


@pytest.mark.parametrize("weight", [2.0, np.inf])
def test_the_gradient_of_a_stencil(weight):
    terms = [
        (np.s_[:-2, 1:-1], 1),
        (np.s_[2:, 1:-1], -1),
        (np.s_[1:-1, :-2], weight),
        (np.s_[1:-1, 2:], 0.5),
    ]
    cotangent = abs(normal(258, 255)) + 1
    expected = np.ones((260, 257))
    for place, factor in terms:
        expected[place] += factor * cotangent

    def loss(x):
        up, down, left, right = (x[place] for place, _ in terms)
        return ((up - down + weight * left + right * 0.5) * mx.array(cotangent)).sum() + x.sum()

    np.testing.assert_allclose(mx.grad(loss)(mx.zeros((260, 257))), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_the_gradients_of_many_gathers_share_one_table(dtype):
    picks = np.random.default_rng(0).integers(0, 50, (12, 7))
    table, *rows = evaluated(np.zeros((50, 16), np.float32), *picks)
    table = table.astype(dtype)
    mx.eval(table)
    gradient = mx.grad(lambda t: sum(t[each].sum() * (i + 1) for i, each in enumerate(rows)))(table)
    with counting() as rises:
        mx.eval(gradient)
    expected = np.zeros((50, 16))
    np.add.at(expected, picks, np.arange(1, 13)[:, None, None])
    np.testing.assert_array_equal(gradient.astype(mx.float32), expected)
    assert rises["dispatches"] <= len(rows) + 4


def test_scatters_that_are_held_or_start_from_other_numbers_stay_apart():
    (places,) = evaluated(np.array([0, 2, 2]))
    held = mx.zeros(4).at[places].add(1)
    total = held + mx.zeros(4).at[places].add(2) + mx.ones(4).at[places].add(4)
    assert (total.tolist(), held.tolist()) == ([8, 1, 15, 1], [1, 0, 2, 0])


def test_equal_coordinates_are_common_subexpressions():
    values = normal(40, 3)
    (x,) = evaluated(values)
    for i, j in [(0, 0), (0, 1), (2, 2), (2, 1)]:
        found = mx.exp(x[:, i]) - mx.exp(x[:, j])
        np.testing.assert_allclose(found, np.exp(values[:, i]) - np.exp(values[:, j]), atol=1e-5)


@pytest.mark.heavy
def test_many_columns_are_stacked():
    image = normal(400, 350)
    windows = [np.s_[i : i + 398, j : j + 348] for i in range(3) for j in range(3)]
    (x,) = evaluated(image)
    stacked = mx.stack([x[each] for each in windows], -1)
    np.testing.assert_array_equal(stacked, np.stack([image[each] for each in windows], -1))
