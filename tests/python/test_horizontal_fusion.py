"""Steps that run together: small ones side by side, epilogues, and sorts of values."""

import numpy as np
import pytest

import ferrule.core as mx
from pressure import counting

pytestmark = pytest.mark.usefixtures("device")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def placed(*values, dtype=mx.float32):
    arrays = [mx.array(value).astype(dtype) for value in values]
    mx.eval(arrays)
    return arrays


def wide(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


def on_gpu():
    return mx.default_device() != mx.cpu


def on_cuda():
    return on_gpu() and not mx.metal.is_available()


@pytest.mark.parametrize("count", [2, 3, 5, 40])
@pytest.mark.parametrize("holds", [False, True], ids=["in place", "held"])
def test_many_small_updates_each_get_their_own_operands(count, holds):
    values = [normal(i, 1100 + 37 * i) for i in range(count)]
    slopes = [normal(100 + i, len(value)) for i, value in enumerate(values)]
    parameters, gradients = placed(*values), placed(*slopes)
    updated = [p - (i + 1) * g for i, (p, g) in enumerate(zip(parameters, gradients, strict=True))]
    if not holds:
        del parameters, gradients
    with counting() as rises:
        mx.eval(updated)
    for i, result in enumerate(updated):
        np.testing.assert_array_equal(result, values[i] - np.float32(i + 1) * slopes[i])
    if on_cuda():
        assert rises["dispatches"] <= (count + 7) // 8


def test_small_updates_share_a_stage_whatever_they_write():
    values = [normal(i, 1 << 17) for i in range(48)]
    parameters = placed(*values)
    updated = [p * 3 for p in parameters]
    with counting() as rises:
        mx.eval(updated)
    assert rises["stages"] == 1
    np.testing.assert_array_equal(mx.stack(updated), np.stack(values) * 3)


def test_small_steps_in_a_run_hold_little_that_could_be_freed():
    # Made on the device: a buffer that the host filled is held until the work on it is done.
    parameters = [mx.arange(1 << 17) + i for i in range(48)]
    mx.eval(parameters)
    turned = [p[::-1] * 3 for p in parameters]
    del parameters
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(turned)
    assert mx.get_peak_memory() - before <= 5 << 20


def test_a_step_does_not_overwrite_what_one_beside_it_reads():
    values = normal(0, 200_000)
    (x,) = placed(values)
    shared = mx.cumsum(x * 0 + 1)
    results = [shared * scale for scale in (2.0, 3.0, 4.0)]
    del shared
    mx.eval(results)
    for scale, result in zip((2, 3, 4), results, strict=True):
        np.testing.assert_array_equal(result, scale * np.arange(1, 200_001))


@pytest.mark.parametrize("bits", [None, 4])
def test_projections_of_one_vector(bits):
    x, *weights = placed(
        normal(0, 1, 256), *(normal(n, n, 256) / 16 for n in (96, 32, 48)), dtype=mx.float16
    )
    if bits:
        packed = [mx.quantize(w, bits=bits) for w in weights]
        weights = [mx.dequantize(*parts, bits=bits) for parts in packed]
        mx.eval(packed, weights)
        products = [mx.quantized_matmul(x, *parts, bits=bits) for parts in packed]
    else:
        products = [x @ w.T for w in weights]
    with counting() as rises:
        mx.eval(products)
    for product, w in zip(products, weights, strict=True):
        np.testing.assert_allclose(wide(product), wide(x) @ wide(w).T, atol=1e-2)
    if on_cuda():
        assert rises["dispatches"] == 1


@pytest.mark.parametrize(
    ("left", "right"),
    [((1, 70), (70, 33)), ((7, 32), (32, 32)), ((29, 20), (20, 3)), ((2, 3, 5, 24), (3, 24, 18))],
)
@pytest.mark.parametrize("turned", [False, True])
def test_an_epilogue_of_a_small_product(left, right, turned):
    a, b = normal(0, *left), normal(1, *right) / 8
    expected = a.astype(np.float64) @ b
    bias, other = normal(2, right[-1]), normal(3, *expected.shape[::-1])
    x, w, c, y = placed(a, b.swapaxes(-1, -2).copy() if turned else b, bias, other)
    inner = mx.tanh(x @ (w.swapaxes(-1, -2) if turned else w) + c)
    result = (inner * y.T).astype(mx.float16)
    with counting() as rises:
        mx.eval(inner, result)
    np.testing.assert_allclose(inner, np.tanh(expected + bias), atol=1e-5)
    np.testing.assert_allclose(result, np.tanh(expected + bias) * other.T, atol=4e-3)
    if on_gpu():
        assert rises["dispatches"] == 1


def test_an_epilogue_does_not_overwrite_an_operand_of_its_product():
    expected, weights = normal(0, 3, 700).astype(np.float64), normal(1, 700, 700) / 50
    x, w = placed(expected, weights)
    for _ in range(6):
        x = mx.tanh(x @ w) + x
        expected = np.tanh(expected @ weights) + expected
    np.testing.assert_allclose(x, expected, atol=1e-4)


def test_a_product_that_is_read_out_of_its_order():
    a, b = normal(0, 6, 6), normal(1, 6, 6)
    x, w = placed(a, b)
    np.testing.assert_allclose((x @ w).T + x, (a @ b).T + a, atol=1e-5)
    np.testing.assert_allclose((x @ w)[::-1] + x, (a @ b)[::-1] + a, atol=1e-5)
    np.testing.assert_allclose((x[:1] @ w) + x, (a[:1] @ b) + a, atol=1e-5)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("shape", [(136,), (2, 100, 136), (100, 1), (137,)])
def test_a_large_product_adds_a_bias_or_a_matrix(dtype, shape):
    x, w, c = placed(
        normal(0, 2, 100, 264), normal(1, 136, 264) / 16, normal(2, *shape), dtype=dtype
    )
    c = c[..., -136:]
    with counting() as rises:
        result = np.array((x @ w.T + c).astype(dtype).tolist())
    tolerance = 1e-5 if dtype == mx.float32 else 4e-2
    np.testing.assert_allclose(result, wide(x) @ wide(w).T + wide(c), atol=tolerance)
    if on_cuda() and shape[-1] == 136:
        assert rises["dispatches"] == 1


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32, np.int64, np.float16])
@pytest.mark.parametrize("shape", [(9001,), (3, 4500), (70, 55), (70_001,)])
def test_a_sort_keeps_every_bit(dtype, shape):
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8)
    values = bits.view(dtype)[..., 0].copy()
    values[..., 5:50:2], values[..., 6:50:2] = 0, np.array(-0.0).astype(dtype)
    expected = np.take_along_axis(values, np.argsort(values, kind="stable"), -1)
    assert np.array(mx.sort(mx.array(values))).tobytes() == expected.tobytes()


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("length", [32_768, 66_001, 300_007])
def test_a_long_row_is_sorted_however_its_values_lie(dtype, length):
    rng = np.random.default_rng(length)
    ramp = np.arange(length) - length // 3
    rare = np.where(rng.random(length) < 0.001, rng.integers(-99, 99, length), 7)
    for row in (ramp, ramp[::-1], ramp * 0, ramp % 2, ramp % 1031, np.abs(ramp), rare):
        values = row.astype(dtype)
        assert np.array_equal(np.array(mx.sort(mx.array(values))), np.sort(values))


def test_a_gather_by_an_order_is_not_always_a_sort():
    values = normal(0, 2, 5000)
    (x,) = placed(values)
    order = np.argsort(values, kind="stable")
    np.testing.assert_array_equal(
        mx.take_along_axis(x[::-1], mx.argsort(x), -1), np.take_along_axis(values[::-1], order, -1)
    )
    np.testing.assert_array_equal(x[0][mx.argsort(x)], values[0][order])


def test_small_steps_side_by_side_wait_for_the_ones_that_they_read():
    """Each is of a size that the CPU gives to one thread."""
    values = [np.round(4 * normal(i, 100, 100)) for i in range(9)]
    arrays, kept = placed(*values), []
    for _ in range(4):
        arrays = [a - b.T for a, b in zip(arrays, arrays[1:] + arrays[:1], strict=True)]
        values = [a - b.T for a, b in zip(values, values[1:] + values[:1], strict=True)]
        kept.append((arrays, values))
    mx.eval([arrays for arrays, _ in kept])
    for arrays, values in kept:
        np.testing.assert_array_equal(mx.stack(arrays), values)


@pytest.mark.parametrize("steps", [2, 3, 33, 150])
@pytest.mark.parametrize(("rows", "size"), [(1, 64), (8, 32), (5, 47), (16, 20), (40, 64)])
def test_a_recurrence_of_small_products(steps, rows, size):
    start, weights = normal(0, rows, size), normal(1, size, size) / size
    drive = normal(2, steps, rows, size)
    state, w, inputs = placed(start, weights, drive)
    expected, states = start.astype(np.float64), []
    for step in range(steps):
        state = mx.tanh(state @ w.T + inputs[step])
        expected = np.tanh(expected @ weights.T + drive[step])
        states.append((state, expected))
    with counting() as rises:
        mx.eval(state)
    for found, wanted in states:
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    if on_cuda() and rows <= 8:
        assert rises["dispatches"] <= 4 + steps // 16


@pytest.mark.parametrize("shape", [(1, 7), (3, 100), (2, 1000), (1, 3000)])
def test_small_steps_each_see_all_of_the_one_before(shape):
    expected = np.random.default_rng(0).integers(0, 1000, shape).astype(np.int32)
    (x,) = placed(expected, dtype=mx.int32)
    for _ in range(70):
        x = (x[:, ::-1] * 3 + x + x.max(axis=1, keepdims=True)) % 1009
        expected = (expected[:, ::-1] * 3 + expected + expected.max(axis=1, keepdims=True)) % 1009
    np.testing.assert_array_equal(x, expected)
