"""Matmuls of awkward shapes, and the programs that run inside their kernels."""

import numpy as np
import pytest

import ferrule.core as mx
import ferrule.nn as nn
from pressure import MIB, counting, peak_of

pytestmark = pytest.mark.usefixtures("device")

on_cuda = pytest.mark.skipif(not mx.cuda.is_available(), reason="it takes CUDA")
TOLERANCE = {mx.float32: 2e-5, mx.float16: 3e-3, mx.bfloat16: 2e-2}


def normal(seed, *shape, dtype=mx.float32, turned=False):
    """With `turned`, its matrices lie by columns."""
    stored = (*shape[:-2], shape[-1], shape[-2]) if turned else shape
    values = np.random.default_rng(seed).standard_normal(stored, np.float32)
    array = mx.array(values).astype(dtype)
    mx.eval(array)
    return array.swapaxes(-1, -2) if turned else array


def wide(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


def assert_close(result, expected, dtype):
    scale = np.abs(expected).max()
    np.testing.assert_allclose(wide(result), expected, atol=TOLERANCE[dtype] * scale, rtol=0)


def logsumexp(x):
    return np.logaddexp.reduce(x, axis=-1)


def softmax(x):
    return np.exp(x - logsumexp(x)[..., None])


# Each is given the product, a bias and a matrix of the product's shape: for ferrule, then NumPy.
EPILOGUES = {
    "gate": (lambda p, b, r: mx.tanh(p + b) * r, lambda p, b, r: np.tanh(p + b) * r),
    "kept": (lambda p, b, r: (p, mx.maximum(p, 0)), lambda p, b, r: (p, np.maximum(p, 0))),
    "logsumexp": (lambda p, b, r: mx.logsumexp(p + b, -1), lambda p, b, r: logsumexp(p + b)),
    "softmax": (lambda p, b, r: mx.softmax(p + r, -1), lambda p, b, r: softmax(p + r)),
    "columns": 2 * (lambda p, b, r: (p * r).sum(tuple(range(p.ndim - 1))) + b,),
    "total": 2 * (lambda p, b, r: ((p - r) * (p - r)).mean(),),
}


def check_epilogue(name, left, n, dtype, turned=(False, False)):
    ours, theirs = EPILOGUES[name]
    a = normal(0, *left, dtype=dtype, turned=turned[0])
    b = normal(1, left[-1], n, dtype=dtype, turned=turned[1]) * left[-1] ** -0.5
    bias, other = normal(2, n, dtype=dtype), normal(3, *left[:-1], n, dtype=dtype)
    mx.eval(a, b)
    results = ours(a @ b, bias, other)
    mx.eval(results)
    expected = theirs(wide(a) @ wide(b), wide(bias), wide(other))
    if not isinstance(results, tuple):
        results, expected = [results], [expected]
    for result, values in zip(results, expected, strict=True):
        assert_close(result, values, dtype)


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize(
    ("left", "n"), [((2, 70, 12), 264), pytest.param((1500, 24), 32, marks=pytest.mark.heavy)]
)
def test_an_epilogue(name, left, n):
    check_epilogue(name, left, n, mx.float32)


@on_cuda
@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize(
    ("left", "n", "dtype", "turned"),
    [
        ((3000, 520), 2056, mx.bfloat16, (False, True)),
        ((3, 1000, 264), 1001, mx.float16, (True, False)),
        ((5000, 77), 197, mx.bfloat16, (False, False)),
    ],
)
def test_an_epilogue_on_the_tensor_cores(name, left, n, dtype, turned):
    check_epilogue(name, left, n, dtype, turned)


@pytest.mark.parametrize("n", [37, 300])
def test_the_first_best_column_of_each_row(n):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-2, 3, (400, 12)), rng.integers(-2, 3, (12, n))
    bias = rng.integers(-2, 3, (400, n)).astype(np.float32)
    bias[3, [n - 2, n - 1]], bias[4], bias[5] = np.nan, np.inf, -np.inf
    x, w, c = (mx.array(values, mx.float32) for values in (a, b, bias))
    np.testing.assert_array_equal((c - x @ w).argmin(1), (bias - a @ b).argmin(1))


def test_a_logsumexp_over_tiles_keeps_infinities():
    a, b = normal(0, 400, 12), normal(1, 12, 300)
    bias = np.zeros((400, 300), np.float32)
    bias[0], bias[1, :290], bias[2, 7], bias[3, 299] = -np.inf, -np.inf, np.inf, np.nan
    bias[4, :290], bias[4, 290:] = -np.inf, -1000
    with np.errstate(invalid="ignore"):
        expected = logsumexp(wide(a) @ wide(b) + bias)
    np.testing.assert_allclose(mx.logsumexp(a @ b + mx.array(bias), -1), expected, rtol=1e-5)


@pytest.mark.parametrize("turned", [False, True])
def test_prologues(turned):
    a, b, scale = normal(0, 2, 301, 22), normal(1, 2, 22, 40), normal(2, 22)
    expected = np.cos(wide(a) * wide(scale)) @ np.exp(wide(b))
    if turned:
        mx.eval(a := mx.contiguous(a.swapaxes(1, 2)))
        made = mx.cos(a * scale[:, None]).swapaxes(1, 2)
    else:
        made = mx.cos(a * scale)
    result = made @ mx.exp(b)
    del made
    assert_close(result, expected, mx.float32)


def test_sibling_products_with_one_epilogue_share_a_launch():
    x, weights = normal(0, 40, 96), [normal(seed, 96, 48) for seed in (1, 2, 3)]
    results = [mx.tanh(x @ w) for w in weights]
    with counting() as rises:
        mx.eval(results)
    for result, w in zip(results, weights, strict=True):
        assert_close(result, np.tanh(wide(x) @ wide(w)), mx.float32)
    assert rises["dispatches"] == 1 or mx.default_device() == mx.cpu or not mx.cuda.is_available()


def test_an_epilogue_that_permutes_the_rows():
    a, b, shift = normal(0, 3, 4, 50, 9), normal(1, 3, 4, 9, 40), normal(2, 3, 1, 4, 1)
    expected = (wide(a) @ wide(b)).swapaxes(1, 2) + wide(shift)
    assert_close((a @ b).swapaxes(1, 2) + shift, expected, mx.float32)


@pytest.mark.parametrize("dtype", [mx.float32, pytest.param(mx.bfloat16, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((33, 9001), (9001, 5)),
        ((300, 3, 5), (300, 5, 2)),
        ((2, 1, 3, 40, 17), (4, 3, 17, 30)),
    ],
)
def test_awkward_shapes(left, right, dtype):
    a, b = normal(0, *left, dtype=dtype, turned=True), normal(1, *right, dtype=dtype)
    expected = wide(a) @ wide(b)
    assert_close(a @ b, expected, dtype)
    assert_close(mx.abs(a @ b) + 1, np.abs(expected) + 1, dtype)


@pytest.mark.heavy
@pytest.mark.parametrize("turned", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("m", "k", "n"), [(30, 20, 3), (3, 20, 30), (9, 2, 11)])
def test_complex_products(m, k, n, turned):
    def drawn(seed, rows, columns, turn):
        shape = (columns, rows) if turn else (rows, columns)
        values = np.random.default_rng(seed).standard_normal((2, *shape, 2), np.float32)
        array = mx.array(values.view(np.complex64)[..., 0])
        return array.swapaxes(1, 2) if turn else array

    a, b = drawn(0, m, k, turned[0]), drawn(1, k, n, turned[1])
    np.testing.assert_allclose(a @ b[0], np.array(a) @ np.array(b[0]), atol=2e-5)


@pytest.mark.parametrize("rows", [1, 5])
def test_an_epilogue_of_a_quantized_product(rows):
    x, other = normal(0, rows, 128), normal(1, rows, 70)
    parts = mx.quantize(normal(2, 70, 128))
    expected = np.tanh(wide(x) @ wide(mx.dequantize(*parts)).T / 8) + wide(other)
    with counting() as rises:
        mx.eval(result := mx.tanh(mx.quantized_matmul(x, *parts) / 8) + other)
    assert_close(result, expected, mx.float32)
    assert rises["dispatches"] == 1 or mx.default_device() == mx.cpu


@on_cuda
@pytest.mark.parametrize("turned", [False, True])
def test_a_large_unaligned_operand_is_multiplied_in_bands(turned):
    a = normal(0, 6001, 4099, dtype=mx.bfloat16, turned=turned)
    b = normal(1, 4099, 512, dtype=mx.bfloat16)
    expected = wide(a[::97]) @ wide(b)
    by_rows, by_columns = a @ b, b.T @ a.T
    mx.eval(by_rows, by_columns)
    assert_close(by_rows[::97], expected, mx.bfloat16)
    assert_close(by_columns.T[::97], expected, mx.bfloat16)


@on_cuda
@pytest.mark.parametrize("rows", [20, 70, 300])
@pytest.mark.parametrize(("mode", "bits"), [("affine", 4), ("affine", 6), ("mxfp4", 4)])
def test_a_quantized_product_of_many_rows(rows, mode, bits):
    x, w = normal(0, rows, 1024, dtype=mx.bfloat16), normal(1, 2001, 1024, dtype=mx.bfloat16)
    parts = mx.quantize(w, mode=mode, bits=bits)
    expected = wide(x) @ wide(mx.dequantize(*parts, mode=mode, bits=bits, dtype=x.dtype)).T
    assert_close(mx.quantized_matmul(x, *parts, mode=mode, bits=bits), expected, x.dtype)


@on_cuda
@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(
    ("tokens", "rows", "is_sorted"), [(3000, 1, True), (900, 1, False), (40, 7, False)]
)
def test_experts(tokens, rows, is_sorted, is_quantized):
    x = normal(0, tokens, rows, 256, dtype=mx.float16)
    parts = mx.quantize(normal(1, 9, 392, 256, dtype=mx.float16))
    w = mx.dequantize(*parts)
    rng = np.random.default_rng(0)
    left, right = rng.integers(0, tokens, tokens + 5), rng.choice([0, 1, 1, 2, 5, 8], tokens + 5)
    if is_sorted:
        right.sort()
    indices = {"lhs_indices": mx.array(left), "rhs_indices": mx.array(right)}
    if is_quantized:
        result = mx.gather_qmm(x, *parts, **indices)
    else:
        result = mx.gather_mm(x, w.swapaxes(1, 2), **indices)
    expected = np.zeros(result.shape)
    for expert, matrix in enumerate(wide(w)):
        expected[right == expert] = wide(x)[left[right == expert]] @ matrix.T
    assert_close(result, expected, x.dtype)


@pytest.mark.heavy
@pytest.mark.usefixtures("no_garbage")
def test_a_fused_product_takes_no_memory():
    x, w = normal(0, 32768, 16), normal(1, 16, 256)
    narrowed, largest = mx.tanh(x @ w).astype(mx.bfloat16), (x @ w).max(1)
    assert peak_of(narrowed) < 20 * MIB
    assert peak_of(largest) < 8 * MIB


@pytest.mark.heavy
@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("is_written_out", [False, True])
def test_a_cross_entropy_stores_no_float32_logits(is_written_out):
    x, w = normal(0, 2048, 16, dtype=mx.bfloat16), normal(1, 8192, 16, dtype=mx.bfloat16)
    targets = mx.arange(2048) * 3
    mx.eval(targets)

    def loss(x, w):
        logits = (x @ w.T).astype(mx.float32)
        if is_written_out:
            picked = mx.take_along_axis(logits, targets[:, None], -1)
            return (mx.logsumexp(logits, -1, keepdims=True) - picked).mean()
        return nn.losses.cross_entropy(logits, targets, reduction="mean")

    narrow_logits = 2 * 2048 * 8192
    alone, with_gradients = loss(x, w), mx.value_and_grad(loss, (0, 1))(x, w)
    assert peak_of(alone) < 1.5 * narrow_logits
    assert peak_of(with_gradients) < 1.75 * narrow_logits


@on_cuda
@pytest.mark.parametrize(("m", "k", "n"), [(2048, 2048, 1024), (9000, 29, 2050), (131, 70_001, 97)])
@pytest.mark.parametrize("turned", [False, True])
def test_float32_keeps_its_precision_and_infinities_on_the_tensor_cores(m, k, n, turned):
    a, b = abs(wide(normal(0, m, k))), abs(wide(normal(1, k, n))) / 8
    a[0, 0], a[1, 1], a[2], b[0, 0], b[2, 1], b[0, 2] = np.inf, np.nan, 0, 0, -np.inf, np.inf
    a[2, 3] = np.finfo(np.float32).max
    x, y = (mx.array(v.T, mx.float32).T if turned else mx.array(v, mx.float32) for v in (a, b))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(x @ y, a @ b, rtol=1e-6 * max(1, k / 4096))


@pytest.mark.heavy
def test_one_long_segment_among_many_short_ones():
    a, b = normal(0, 512, 1000), normal(1, 1000, 512)
    ends = np.array([[0, 900], *([900 + 2 * i, 902 + 2 * i] for i in range(39))], np.uint32)
    expected = np.stack([wide(a)[:, start:end] @ wide(b)[start:end] for start, end in ends])
    assert_close(mx.segmented_mm(a, b, mx.array(ends)), expected, mx.float32)
