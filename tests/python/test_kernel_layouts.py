"""Short rows, channels, strided rows and panels, which kernels lay out in ways of their own."""

from itertools import chain

import numpy as np
import pytest

import ferrule.core as mx

pytestmark = pytest.mark.heavy


def draw(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def same(actual, expected):
    np.testing.assert_array_equal(np.array(actual), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("channels", [2, 3, 4, 7])
def test_channels_are_split_and_joined(dtype, channels):
    for count in (16, 17, 531):
        x = draw(count, channels, dtype=dtype)
        a = mx.array(x)
        same(mx.contiguous(a.T), x.T)
        same(mx.contiguous(mx.array(x.T.copy()).T), x)
        same(a[:, 0] + a[:, -1], x[:, 0] + x[:, -1])
        same(a + a[:, 1:2], x + x[:, 1:2])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32, np.uint32])
@pytest.mark.parametrize(
    ("rows", "columns"), [(2, 9), (3, 200), (5, 16), (7, 33), (38, 64), (41, 97)]
)
def test_rows_are_read_and_written_where_they_lie(dtype, rows, columns):
    x = draw(3, rows + 2, columns + 3, dtype=dtype)
    column, row = draw(rows, 1, dtype=dtype, seed=1), draw(columns, dtype=dtype, seed=2)

    def run(xp, x, column, row):
        y = xp.where(x[:, 2:, 3:] > 50, x[:, :-2, :-3] + column, row)
        total = (y + x[:, 1:-1, 1:-2]).astype(xp.float32).sum()
        x = x + 1
        x[:, 1:-1, 2:-1] = x[:, 1:-1, 2:-1] * 2 - row
        return y, y > column, total, x

    results = run(mx, *map(mx.array, (x, column, row)))
    mx.eval(results)
    for actual, expected in zip(results, run(np, x, column, row), strict=True):
        same(actual, expected)


@pytest.mark.parametrize("length", [2, 3, 4, 5, 10, 16])
def test_short_rows_are_reduced_and_spread(length):
    x = draw(203, length)
    a = mx.array(x)
    same(
        a - a.max(1, keepdims=True) + a.sum(1, keepdims=True),
        x - x.max(1)[:, None] + x.sum(1)[:, None],
    )
    same(a.min(1) + a.argmin(1), x.min(1) + x.argmin(1))


def test_distances_between_all_pairs():
    x, y = draw(2, 70, 1, 5), draw(2, 1, 90, 5, seed=1)
    same(((mx.array(x) - mx.array(y)) ** 2).sum(-1), ((x - y) ** 2).sum(-1))


@pytest.mark.parametrize(("neighbours", "width"), [(5, 2), (9, 3), (48, 3), (4, 16)])
def test_short_rows_are_gathered_and_scattered_by_lists(neighbours, width):
    x, near = draw(700, width), draw(700, neighbours, dtype=np.int32)
    a, picks = mx.array(x), mx.array(near)
    apart = x[near] - x[:, None]
    same(a[picks] - a[:, None], apart)
    same((a[picks - 100] * a[:, None]).sum(1), (x[near - 100] * x[:, None]).sum(1))
    totals = x.copy()
    np.add.at(totals, near, apart)
    same(a.at[picks].add(a[picks] - a[:, None]), totals)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
@pytest.mark.parametrize("widths", [[(1, 1), (2, 0)], [(0, 4), (6, 6)], [(5, 11), (0, 7)]])
def test_borders_repeat_the_array(mode, widths):
    x = draw(5, 7)
    same(mx.pad(mx.array(x), widths, mode=mode) + 1, np.pad(x, widths, mode) + 1)


@pytest.mark.parametrize(("groups", "channels", "filters"), [(3, 1, 1), (3, 1, 2), (2, 11, 3)])
def test_few_groups_are_convolved_apart(groups, channels, filters):
    x = mx.array(draw(2, 11, 13, groups * channels) % 5)
    w = mx.array(draw(groups * filters, 3, 3, channels, seed=1) % 5)

    def apart(x, w):
        pairs = zip(mx.split(x, groups, -1), mx.split(w, groups), strict=True)
        return mx.concatenate([mx.conv2d(*pair, padding=1) for pair in pairs], -1)

    cotangent = mx.array(draw(2, 11, 13, groups * filters, seed=2) % 5)
    found = mx.vjp(lambda x, w: mx.conv2d(x, w, padding=1, groups=groups), [x, w], [cotangent])
    wanted = mx.vjp(apart, [x, w], [cotangent])
    for actual, expected in zip(chain(*found), chain(*wanted), strict=True):
        np.testing.assert_allclose(np.array(actual), np.array(expected), atol=0.01)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint32])
@pytest.mark.parametrize("length", [2, 9, 24, 48, 3000])
def test_rows_are_ordered_stably(dtype, length):
    x = draw(70 if length < 100 else 3, length, dtype=dtype)
    if dtype != np.uint32:
        x = np.where(x < 5, np.nan, np.where(x < 20, -0.0, x - 30)).astype(dtype)
    a, order = mx.array(x), np.argsort(x, kind="stable")
    same(mx.argsort(a), order)
    assert np.array(mx.sort(a)).tobytes() == np.take_along_axis(x, order, 1).tobytes()
    for count in {1, min(length - 1, 40)}:
        same(mx.argsort(a)[:, :count], order[:, :count])
        same(mx.argsort(a)[:, -count:], order[:, -count:])
    middle = length // 2
    parts = np.array(mx.argpartition(a, middle))
    same(parts[:, middle], order[:, middle])
    same(np.sort(parts[:, :middle]), np.sort(order[:, :middle]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_scans_in_every_direction(dtype, reverse, axis):
    x = draw(77, 141, dtype=dtype) % 8
    turned = (lambda y: np.flip(y, axis)) if reverse else (lambda y: y)
    sums = turned(turned(x).cumsum(axis))
    same(mx.cumsum(mx.array(x), axis, reverse=reverse), sums)
    same(mx.cumsum(mx.array(x), axis, reverse=reverse, inclusive=False), sums - x)
    x[30, 40] = np.nan
    extremes = turned(np.maximum.accumulate(turned(x), axis))
    same(mx.cummax(mx.array(x), axis, reverse=reverse), extremes)


@pytest.mark.parametrize("size", [13, 64, 65, 300])
def test_cholesky_across_panels(size):
    root = np.random.default_rng(size).standard_normal((size, size))
    a = root @ root.T / size + np.eye(size)
    lower = mx.linalg.cholesky(mx.array(np.tril(a), mx.float32))
    np.testing.assert_allclose(np.array(lower), np.linalg.cholesky(a), atol=1e-5)
    solved = mx.linalg.solve_triangular(lower, mx.array(a, mx.float32))
    np.testing.assert_allclose(np.array(solved), np.linalg.cholesky(a).T, atol=1e-4)
