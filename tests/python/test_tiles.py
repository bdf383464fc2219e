"""Fused kernels over arrays of many tiles, where the CPU carries work from one tile to the next."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, sample

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]


@pytest.mark.parametrize("shape", [(3, 2001, 48), (40, 70, 3), (2, 300, 1500)])
def test_statistics_of_each_image_and_channel(shape):
    (x, values), (w, weights) = sample(shape), sample((shape[0], 1, shape[2]), seed=1)

    def formula(xp, x, w):
        y = xp.tanh((x - w) * w + 0.5)
        centred = x - x.mean(1, keepdims=True)
        return y, (y * w).sum(1), (x * w - 1).max(1), (centred * w * centred).mean(1)

    for got, want in zip(formula(mx, x, w), formula(np, values, weights), strict=True):
        assert_matches(got, want, mx.float32, 16, np.abs(want).max())


@pytest.mark.parametrize("dtype", [mx.uint8, mx.bfloat16, mx.float32, mx.int64])
def test_a_large_transpose(dtype):
    x, values = sample((1031, 1100), dtype, 0, 100)
    assert_matches(mx.contiguous(x.T), values.T)


@pytest.mark.parametrize("dtype", [np.float16, np.int32, np.int64])
def test_large_transposes_of_views_and_into_windows(dtype):
    values = np.random.default_rng(0).integers(0, 256, (3, 1203, 1301)).astype(dtype)
    x = mx.array(values)
    for view in np.s_[:, ::-1], np.s_[::-1, ::2, 5:], np.s_[1:, 3:-2, 7:-1]:
        assert np.array_equal(mx.contiguous(x[view].swapaxes(1, 2)), values[view].swapaxes(1, 2))
    for window in np.s_[:, 2:1303, 3:1206], np.s_[:, 1300::-1, 1:1204]:
        got, want = mx.ones((3, 1305, 1211), x.dtype), np.ones((3, 1305, 1211), dtype)
        got[window], want[window] = x.swapaxes(1, 2), values.swapaxes(1, 2)
        assert np.array_equal(got, want)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int32, np.int64])
@pytest.mark.parametrize("rows", [4160, 4099])
def test_transposes_larger_than_the_caches(dtype, rows):
    columns = 4100 // np.dtype(dtype).itemsize
    values = np.random.default_rng(0).integers(0, 256, (rows, columns)).astype(dtype)
    assert np.array_equal(mx.contiguous(mx.array(values).T), values.T)
