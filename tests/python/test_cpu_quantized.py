"""The CPU's quantized matmuls: how far they round x for integer dot products, and their experts."""

import numpy as np
import pytest

import ferrule.core as mx

pytestmark = pytest.mark.heavy

FORMS = [{"bits": 4}, {"bits": 8, "group_size": 128}, {"bits": 3}, {"mode": "nvfp4"}]
DEPTH = 1152


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


def wide(a):
    return np.array(a.astype(mx.float32), np.float64)


def weights(form, dtype, shape=(70, DEPTH)):
    """Every 300th column is exactly zero, so that an outlier there hides no error."""
    w = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    w[..., ::300] = 0
    parts = mx.quantize(mx.array(w).astype(dtype), **form)
    if "bits" in form:  # With these, the code of a zero gives a zero.
        scales = 2 ** mx.round(mx.log2(mx.abs(parts[1]))) * mx.sign(parts[1])
        parts = parts[0], scales, mx.round(parts[2] / parts[1]) * scales
    return parts, wide(mx.dequantize(*parts, **form, dtype=mx.float32))


def activations(rows):
    rng = np.random.default_rng(1)
    normal = rng.normal(size=(rows, DEPTH))
    yield normal
    yield normal * rng.normal(size=normal.shape) ** 3
    yield normal * (rng.random(normal.shape) < 0.05)
    yield normal * np.repeat(2.0 ** rng.integers(-8, 4, DEPTH // 128), 128)
    for size in (100, 1000, 20000):
        for spoiled in (1, rows):
            x = normal.copy()
            x[:spoiled, 300] = size
            yield x


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 11])
def test_the_error_is_within_twice_that_of_rounding_x_to_bfloat16(form, rows):
    parts, w = weights(form, mx.float16)
    for values in activations(rows):
        x = mx.array(values.astype(np.float16))
        exact = wide(x) @ w.T
        got = wide(mx.quantized_matmul(x, *parts, **form))
        allowed = 2 * np.linalg.norm(wide(x.astype(mx.bfloat16)) @ w.T - exact, axis=1)
        # The result itself is rounded too, to float16.
        assert (np.linalg.norm(got - exact, axis=1) <= allowed).all()


@pytest.mark.parametrize("size", [2.0**-100, 2.0**-55, 2.0**-45, 2.0**45, 2.0**100])
def test_rows_of_any_size_keep_their_digits(size):
    parts, w = weights({"bits": 4}, mx.bfloat16)
    x = mx.array(next(activations(3)) * size).astype(mx.bfloat16)
    got = wide(mx.quantized_matmul(x, *parts))
    np.testing.assert_allclose(got / size, wide(x) @ w.T / size, rtol=2**-8, atol=0.01)


@pytest.mark.parametrize("rows", [1, 2, 20])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_only_its_own_row_sees_a_value_that_is_not_finite(rows, odd):
    parts, w = weights({"bits": 4}, mx.bfloat16)
    x = mx.array(next(activations(rows))).astype(mx.bfloat16)
    x[0, 7] = odd
    got = wide(mx.quantized_matmul(x, *parts))
    assert not np.isfinite(got[0]).any()
    np.testing.assert_allclose(got[1:], wide(x[1:]) @ w.T, rtol=2**-7, atol=0.3)


def test_float32_is_never_rounded():
    parts, w = weights({"bits": 4}, mx.float32)
    x = next(activations(2)).astype(np.float32)
    np.testing.assert_allclose(mx.quantized_matmul(mx.array(x), *parts), x @ w.T, atol=1e-4)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize(("tokens", "rows"), [(700, 1), (13, 3), (9, 70)])
def test_unsorted_experts_are_grouped(dtype, tokens, rows):
    parts, w = weights({"bits": 4}, dtype, (5, 70, 128))
    rng = np.random.default_rng(2)
    chosen = rng.choice(5, (tokens, 2), p=[0.8, 0.1, 0.08, 0.02, 0])
    x = mx.array(rng.normal(size=(tokens, 1, rows, 128))).astype(dtype)
    x[::50, :, 0, 0] = 1e4
    got = mx.gather_qmm(x, *parts, rhs_indices=mx.array(chosen)) + 1
    np.testing.assert_allclose(wide(got), wide(x) @ w[chosen].mT + 1, rtol=2**-6, atol=0.5)


@pytest.mark.parametrize("form", [None, *FORMS], ids=str)
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
@pytest.mark.parametrize("tokens", [1, 7, 40])
def test_experts_multiply_across_their_groups(form, dtype, tokens):
    parts, w = weights(form or {"bits": 4}, dtype, (3, 21, DEPTH))
    rng = np.random.default_rng(3)
    chosen = rng.integers(0, 3, (tokens, 2))
    x = mx.array(rng.normal(size=(tokens, 1, 1, 21))).astype(dtype)
    if form:
        got = mx.gather_qmm(x, *parts, rhs_indices=mx.array(chosen), transpose=False, **form)
    else:
        got = mx.gather_mm(x, mx.array(w).astype(dtype), rhs_indices=mx.array(chosen))
    tolerance = 1e-5 if dtype == mx.float32 else 0.02
    np.testing.assert_allclose(wide(got), wide(x) @ w[chosen], atol=tolerance)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("transpose", [True, False])
def test_deep_weights_are_dequantized_in_pieces(dtype, transpose):
    form = {"mode": "mxfp8"}
    parts, w = weights(form, dtype, (96, 8256) if transpose else (8251, 96))
    w = w.T if transpose else w
    x = mx.array(np.random.default_rng(4).normal(size=(11, len(w)))).astype(dtype)
    got = mx.quantized_matmul(x, *parts, transpose=transpose, **form)
    np.testing.assert_allclose(wide(got), wide(x) @ w, rtol=mx.finfo(dtype).eps, atol=2e-3)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 64, 64), (2, 0, 64), (2, 64, 0)])
@pytest.mark.parametrize("transpose", [True, False])
def test_empty_products(m, k, n, transpose):
    parts = mx.quantize(mx.ones((3, n, k) if transpose else (3, k, n), mx.float16))
    x, chosen = mx.ones((2, m, k), mx.float16), mx.array([2, 0])
    got = mx.gather_qmm(x, *parts, rhs_indices=chosen, transpose=transpose)
    np.testing.assert_array_equal(got, np.zeros((2, m, n)))
