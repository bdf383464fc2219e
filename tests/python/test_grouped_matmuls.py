"""Matmuls by experts, by segments and by blocks, with their gradients."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, name_of, sample

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]

DTYPES = pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=name_of)


@DTYPES
@pytest.mark.parametrize("is_transposed", [False, True])
def test_segments(dtype, is_transposed):
    a, x = sample((450, 37) if is_transposed else (37, 450), dtype, -1, 1)
    b, y = sample((450, 136), dtype, -1, 1, 1)
    a, x = (a.T, x.T) if is_transposed else (a, x)
    bounds = [[3, 440], [7, 7], [9, 2], [-5, 21], [433, 999]]
    want = np.stack([x[:, max(i, 0) : j] @ y[max(i, 0) : j] for i, j in bounds])
    assert_matches(mx.segmented_mm(a, b, mx.array(bounds)), want, dtype, 16, 20)


def spread(mask, shape, size):
    return np.repeat(np.repeat(mask, size, -2), size, -1)[..., : shape[0], : shape[1]]


@pytest.mark.parametrize(("dtype", "size"), [(mx.float32, 32), (mx.bfloat16, 64), (mx.float16, 32)])
def test_blocks_and_their_gradients(dtype, size):
    m, k, n = size + 5, 3 * size + 9, 2 * size + 1
    (a, x), (b, y), (c, z) = (sample(s, dtype, -1, 1) for s in [(2, m, k), (k, n), (2, m, n)])
    masks = [
        np.array([[[1, 1, 0], [1, 1, 1]], [[0, 1, 1], [1, 1, 1]]], bool),
        np.array([[1, 0, 1, 1], [0, 1, 0, 1]], bool),
        np.array([[1, 1, 1], [1, 1, 0], [1, 1, 0], [1, 1, 0]], bool),
    ]
    out, left, right = map(spread, masks, [(m, n), (m, k), (k, n)], [size] * 3)

    def product(a, b):
        return mx.block_masked_mm(a, b, size, *map(mx.array, masks))

    (got,), (of_a, of_b) = mx.vjp(product, [a, b], [c])
    assert_matches(got, out * ((left * x) @ (right * y)), dtype, 16, 10)
    assert_matches(of_a, left * ((out * z) @ (right * y).T), dtype, 16, 10)
    assert_matches(of_b, right * ((left * x).mT @ (out * z)).sum(0), dtype, 16, 10)


def test_a_mask_of_zeros_has_a_gradient():
    (a, x), (b, y) = sample((32, 64), mx.float32), sample((64, 32), mx.float32)
    got = mx.grad(lambda mask: mx.block_masked_mm(a, b, 32, mask_lhs=mask).sum())(mx.eye(1, 2))
    want = [[(x[:, part] @ y[part]).sum() for part in (slice(32), slice(32, 64))]]
    assert_matches(got, want, mx.float32, 64, 100)


def expert_gradients(x, w, z, lefts, rights):
    """Of x[lefts] @ w[rights], for the cotangent z."""
    of_x, of_w = np.zeros(x.shape), np.zeros(w.shape)
    np.add.at(of_x, lefts, z @ w[rights].mT)
    np.add.at(of_w, rights, x[lefts].mT @ z)
    return of_x, of_w


@DTYPES
@pytest.mark.parametrize(("by_rows", "has_lefts"), [(False, False), (True, True)])
def test_gradients_of_dense_experts(dtype, by_rows, has_lefts):
    rng = np.random.default_rng(0)
    lefts, rights = rng.permutation(21) // 2 if has_lefts else np.arange(21), rng.integers(1, 5, 21)
    (a, x), (c, z) = sample((21, 2, 24), dtype, -1, 1), sample((21, 2, 40), dtype, -1, 1, 1)
    b, w = sample((6, 24, 40) if by_rows else (6, 40, 24), dtype, -1, 1, 2)

    def product(a, b):
        picks = mx.array(lefts) if has_lefts else None, mx.array(rights)
        return mx.gather_mm(a, b if by_rows else b.swapaxes(1, 2), *picks)

    (got,), (of_a, of_b) = mx.vjp(product, [a, b], [c])
    w = w if by_rows else w.mT
    want_a, want_b = expert_gradients(x, w, z, lefts, rights)
    assert_matches(got, x[lefts] @ w[rights], dtype, 16, 5)
    assert_matches(of_a, want_a, dtype, 16, 10)
    assert_matches(of_b, want_b if by_rows else want_b.mT, dtype, 16, 5)


@pytest.mark.parametrize("transpose", [True, False])
def test_gradients_of_quantized_experts(transpose):
    rights = np.random.default_rng(0).integers(0, 3, 20)
    (a, x), (c, z) = (sample((20, 1, 64), mx.float32, -1, 1, seed) for seed in (0, 1))
    codes, scales, biases = mx.quantize(sample((3, 64, 64), mx.float32, -1, 1, 2)[0], 32)
    w, levels = (
        np.array(mx.dequantize(codes, *parts, 32), np.float64)
        for parts in [(scales, biases), (mx.ones_like(scales), 0 * biases)]
    )

    def product(a, scales, biases):
        return mx.gather_qmm(
            a, codes, scales, biases, None, mx.array(rights), transpose, group_size=32
        )

    of_a, of_scales, of_biases = mx.vjp(product, [a, scales, biases], [c])[1]
    want_a, of_w = expert_gradients(x, w.mT if transpose else w, z, np.arange(20), rights)
    of_w = of_w.mT if transpose else of_w
    assert_matches(of_a, want_a, mx.float32, 64, 8)
    assert_matches(of_scales, (of_w * levels).reshape(3, 64, 2, 32).sum(-1), mx.float32, 64, 100)
    assert_matches(of_biases, of_w.reshape(3, 64, 2, 32).sum(-1), mx.float32, 64, 10)


def test_the_gradient_of_experts_copies_no_matrix_for_each_token():
    x, w = mx.ones((512, 1, 256)), mx.ones((4, 256, 256))
    picks = mx.arange(512) % 4
    mx.eval(x, w, picks)
    gradient = mx.grad(lambda w: mx.gather_mm(x, w.swapaxes(1, 2), rhs_indices=picks).sum())(w)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert gradient.min().item() == gradient.max().item() == 128
    assert mx.get_peak_memory() - before < 64 * w[0].nbytes
