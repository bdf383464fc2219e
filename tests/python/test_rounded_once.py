"""A 16-bit matmul that is scaled, or added to, is rounded once and overflows only if it must."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, name_of, rounded

pytestmark = pytest.mark.usefixtures("device")

halves = pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=name_of)


def whole(shape, dtype, seed=0, low=0, high=64):
    """Sums of their products are exact in float32, and too large for float16."""
    values = np.random.default_rng(seed).integers(low, high, shape).astype(np.float32)
    return mx.array(values, dtype), values.astype(np.float64)


@halves
@pytest.mark.parametrize(
    "sizes", [(1, 256, 9), (3, 256, 70), pytest.param((130, 264, 200), marks=pytest.mark.heavy)]
)
def test_addmm(fusion, dtype, sizes):
    m, k, n = sizes
    (a, x), (b, y), (c, z) = whole((m, k), dtype), whole((k, n), dtype, 1), whole(n, dtype, 2)
    assert_matches(mx.addmm(c, a, b, 3 / 32, 5), 3 / 32 * x @ y + 5 * z, dtype)
    assert_matches(mx.addmm(c, a[0], b, 1 / 8), x[0] @ y / 8 + z, dtype)
    # The product alone is out of float16's range.
    (a, x), (c, z) = whole((m, k), dtype, high=20), whole((m, n), dtype, 2, -63, -50)
    assert_matches(mx.addmm(c * 1024, a, b), x @ y + z * 1024, dtype)


@halves
def test_the_gradients_of_addmm(dtype):
    (a, x), (b, y) = whole((3, 5), dtype), whole((5, 256), dtype, 1)
    cotangent, t = whole((3, 256), dtype, 2)
    _, found = mx.vjp(lambda a, b: mx.addmm(cotangent, a, b, 3 / 32), [a, b], [cotangent])
    assert_matches(found[0], 3 / 32 * t @ y.T, dtype)
    assert_matches(found[1], 3 / 32 * x.T @ t, dtype)


@halves
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk,k->i", [(2, 256), (256, 1), (1,)]),
        ("ij,ij,i->i", [(3, 256), (3, 256), (3,)]),
        ("ij,k->ik", [(2, 4000), (3,)]),
    ],
)
def test_einsum(dtype, subscripts, shapes):
    arrays, values = zip(*(whole(shape, dtype, i) for i, shape in enumerate(shapes)), strict=True)
    got = mx.einsum(subscripts, *arrays[:-1], arrays[-1] / 1024)
    assert_matches(got, np.einsum(subscripts, *values) / 1024, dtype)


@halves
def test_masks_that_scale_blocks(dtype):
    (a, x), (b, y) = whole((3, 256), dtype), whole((256, 5), dtype, 1)
    got = mx.block_masked_mm(a, b, 32, mx.full((1, 1), 3 / 256, dtype), mx.full((1, 8), 7, dtype))
    assert_matches(got, 21 / 256 * x @ y, dtype)


@pytest.mark.heavy
@halves
@pytest.mark.parametrize("rows", [1, 70])
def test_global_scales(dtype, rows):
    (x, _), (w, _) = whole((rows, 64), dtype), whole((2, 5, 64), dtype, 1)
    x, w = x / 8, w / 64
    scales = [a.max().astype(mx.float32) for a in (x, w)]
    parts = [
        mx.quantize(a, mode="nvfp4", global_scale=g) for a, g in zip((x, w), scales, strict=True)
    ]
    x0, w0 = (
        np.array(mx.dequantize(*p, mode="nvfp4", global_scale=g, dtype=mx.float32), np.float64)
        for p, g in zip(parts, scales, strict=True)
    )

    def assert_rounded_once(got, want):
        assert got.dtype == dtype
        error = np.abs(np.array(got.astype(mx.float32)) - want)
        assert np.all(error <= np.abs(rounded(want, dtype) - want) + 1e-5 * np.abs(want))

    got = mx.gather_qmm(x, *parts[1], mode="nvfp4", global_scale=scales[1])
    assert_rounded_once(got, np.array(x.astype(mx.float32)) @ w0.mT)
    for weights in ([w], parts[1]):
        got = mx.qqmm(x, *weights, global_scale_x=scales[0], global_scale_w=scales[1])
        assert_rounded_once(got, x0 @ w0.mT)


def test_the_scale_of_a_hadamard_transform():
    got = mx.hadamard_transform(mx.full(1024, 500, mx.float16))
    assert_matches(got, 16000 * (np.arange(1024) == 0), mx.float16)


@pytest.mark.parametrize("queries", [1, pytest.param(70, marks=pytest.mark.heavy)])
def test_the_scale_of_attention(fusion, queries):
    """The dot products are 2**18 and half that, and the scores 2 and 1."""
    q = mx.full((1, 1, queries, 16), 128, mx.float16)
    k = mx.broadcast_to(mx.array([[128], [64]], mx.float16), (1, 1, 2, 16))
    got = mx.fast.scaled_dot_product_attention(q, k, k, scale=2**-17)
    assert_matches(got, np.full(q.shape, (128 * np.e + 64) / (np.e + 1)), mx.float16, 1)
