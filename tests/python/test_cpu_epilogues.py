"""The programs that the CPU runs on each tile of a product, while that is in the cache."""

import numpy as np
import pytest

import ferrule.core as mx
from pressure import counting


@pytest.fixture(autouse=True)
def on_cpu():
    with mx.stream(mx.cpu):
        yield


def whole_numbers(seed, *shape):
    """Their products are exact in any order."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def placed(*values, dtype=mx.float32):
    arrays = [mx.array(value).astype(dtype) for value in values]
    mx.eval(arrays)
    return arrays


def in_one_dispatch(result):
    with counting() as rises:
        mx.eval(result)
    # On macOS, large products go to Accelerate, which has no epilogue.
    assert rises["dispatches"] == 1 or mx.metal.is_available()
    return np.array(result.astype(mx.float32))


# Each kernel, with its transpose, several tiles, several matrices to a tile, and a cut depth.
SIZES = [
    ((), 1, 70, 300),
    ((), 300, 70, 2),
    ((), 3, 40, 500),
    ((), 700, 5, 33),
    ((), 50, 9, 1100),
    ((), 600, 40, 270),
    ((3,), 67, 50, 70),
    ((2, 300), 3, 5, 3),
    ((), 20, 6000, 20),
    ((5,), 16, 70, 300),
    ((40,), 16, 40, 50),
]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["nn", "nt"])
@pytest.mark.parametrize(("batch", "m", "k", "n"), SIZES)
def test_maps_run_on_each_tile(batch, m, k, n, transposed, dtype):
    a, b = whole_numbers(0, *batch, m, k), whole_numbers(1, *batch, k, n)
    bias, floor = whole_numbers(2, n), whole_numbers(3, m, 1)
    x, w, shift, least = placed(
        a, b.swapaxes(-1, -2) if transposed else b, bias, floor, dtype=dtype
    )
    product = x @ (w.swapaxes(-1, -2) if transposed else w)
    result = mx.maximum(product.astype(mx.float32) + shift, least)
    del product
    rounded = np.array(mx.array(a @ b).astype(dtype).astype(mx.float32))
    np.testing.assert_array_equal(in_one_dispatch(result), np.maximum(rounded + bias, floor))


def test_tiny_matrices_meet_transposed_and_shared_ones():
    a, b, c, d = (
        whole_numbers(0, 900, 3, 6),
        whole_numbers(1, 900, 6, 5),
        whole_numbers(2, 900, 5, 3),
        whole_numbers(3, 3, 5),
    )
    x, w, y, z = placed(a, b, c, d)
    np.testing.assert_array_equal(
        in_one_dispatch(x @ w + y.swapaxes(1, 2) * z), a @ b + c.swapaxes(1, 2) * d
    )


def test_a_product_that_is_held_is_stored_too():
    a, b = whole_numbers(0, 300, 40), whole_numbers(1, 40, 200)
    x, w = placed(a, b)
    product = x @ w
    doubled = product * 2
    mx.eval(product, doubled)
    np.testing.assert_array_equal(product, a @ b)
    np.testing.assert_array_equal(doubled, a @ b * 2)


@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [
        ((), 900, 16, 64),
        ((), 500, 70, 3),
        ((2,), 100, 40, 100),
        ((), 110, 8, 12_001),
        ((2,), 60, 70, 9001),
    ],
)
def test_rows_are_reduced_with_no_product_in_memory(batch, m, k, n):
    a, b, bias = whole_numbers(0, *batch, m, k), whole_numbers(1, *batch, k, n), whole_numbers(2, n)
    x, w, shift = placed(a, b, bias)
    scores = (a @ b + bias).astype(np.float64)
    np.testing.assert_array_equal(in_one_dispatch((x @ w + shift).max(-1)), scores.max(-1))
    np.testing.assert_array_equal((x @ w + shift).argmin(-1), scores.argmin(-1))
    expected = np.log(np.exp(scores).sum(-1))
    np.testing.assert_allclose(mx.logsumexp(x @ w + shift, axis=-1), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("rows", [1, 5, 40])
def test_quantized_weights_have_epilogues(rows):
    x, w, residual = placed(
        whole_numbers(0, rows, 128), whole_numbers(1, 200, 128), whole_numbers(2, rows, 200)
    )
    parts = mx.quantize(w)
    product = mx.quantized_matmul(x, *parts)
    mx.eval(product)
    result = mx.maximum(mx.quantized_matmul(x, *parts), 0) + residual
    np.testing.assert_array_equal(
        in_one_dispatch(result), np.maximum(product, 0) + np.array(residual)
    )
