"""`core.fast` against its formulas in float64. With fusion off, the decompositions run."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import FLOATS, assert_matches, name_of, sample
from references import attention, rotated

pytestmark = pytest.mark.usefixtures("device", "fusion")

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


@every_float
@pytest.mark.parametrize("width", [7, 1100])
def test_norms(dtype, width):
    # The squares are too large for float16.
    a, x = sample((2, 3, width), dtype, -300, 500)
    weight, w = sample((width,), dtype, seed=1)
    bias, b = sample((width,), dtype, seed=2)
    unit = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 0.5)
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.5)
    assert_matches(mx.fast.rms_norm(a, weight, 0.5), unit * w, dtype, 8)
    assert_matches(mx.fast.rms_norm(a, None, 0.5), unit, dtype, 8)
    assert_matches(mx.fast.layer_norm(a, weight, bias, 0.5), standard * w + b, dtype, 8, 4)
    assert_matches(mx.fast.layer_norm(a, None, None, 0.5), standard, dtype, 8, 1)


def test_a_norm_has_the_dtype_that_its_weight_promotes_to():
    a, weight = mx.ones((2, 4), mx.bfloat16), mx.ones(4)
    assert mx.fast.rms_norm(a, weight, 1e-5).dtype == mx.float32
    assert mx.fast.layer_norm(a, None, weight, 1e-5).dtype == mx.bfloat16


@every_float
@pytest.mark.parametrize("traditional", [False, True])
def test_rope(dtype, traditional):
    a, x = sample((2, 5, 3, 20), dtype)
    a, x = a.swapaxes(1, 2), x.swapaxes(1, 2)
    for dims in (20, 6):
        got = mx.fast.rope(a, dims, traditional=traditional, base=100.0, scale=0.5, offset=9)
        want = rotated(x, dims, traditional, 100 ** (np.arange(0, dims, 2) / dims), 0.5, 9)
        assert_matches(got, want, dtype, 16, 4)


@pytest.mark.parametrize("shape", [(2, 3, 8), (2, 2, 3, 1, 8), (2, 0, 8)], ids=str)
@pytest.mark.parametrize("offset", [4, [4], [4, 1]], ids=str)
def test_rope_with_frequencies_and_offsets(shape, offset):
    a, x = sample(shape)
    frequencies, f = sample((4,), low=1, high=9, seed=1)
    given = mx.array(offset) if isinstance(offset, list) else offset
    got = mx.fast.rope(a, 8, traditional=False, base=None, scale=1, offset=given, freqs=frequencies)
    assert_matches(got, rotated(x, 8, False, f, 1, offset), mx.float32, 16, 4)


def operands(dtype, heads, key_heads, queries, keys, key_size, value_size):
    """As a decoder has them: q transposed, and k and v the start of a longer cache."""
    q = [t.swapaxes(1, 2) for t in sample((2, queries, heads, key_size), dtype, -2, 2)]
    k = [t[:, :, :keys] for t in sample((2, key_heads, keys + 3, key_size), dtype, -2, 2, 1)]
    v = [t[:, :, :keys] for t in sample((2, key_heads, keys + 3, value_size), dtype, -2, 2, 2)]
    return zip(q, k, v, strict=True)


SIZES = {
    "decode": (6, 2, 1, 300, 64, 64),
    "prefill": (4, 2, 70, 70, 32, 32),
    "a prompt after a cache": (4, 2, 130, 203, 80, 48),
    "a prompt of wide heads": (2, 2, 100, 40, 256, 256),
    "odd sizes": (3, 3, 5, 9, 7, 10),
    "too wide for a kernel": (4, 2, 3, 9, 8, 1100),
    "more queries than keys": (2, 1, 6, 4, 16, 16),
}


@every_float
@pytest.mark.parametrize("sizes", SIZES)
def test_attention_with_and_without_a_causal_mask(dtype, sizes):
    own, values = operands(dtype, *SIZES[sizes])
    queries, keys = SIZES[sizes][2:4]
    causal = np.where(np.tri(queries, keys, keys - queries), 0, -np.inf)
    for mask, added in [(None, 0), ("causal", causal)]:
        got = mx.fast.scaled_dot_product_attention(*own, scale=0.125, mask=mask)
        assert_matches(got, attention(*values, 0.125, added), dtype, 32, 1)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=name_of)
@pytest.mark.parametrize("shape", [(9,), (5, 9), (2, 1, 5, 9), (4, 5, 1)], ids=str)
def test_attention_with_an_array_mask(dtype, shape):
    own, values = operands(dtype, 4, 2, 5, 9, 16, 16)
    keep = sample(shape, mx.bool_)[1]
    if keep.ndim > 1:
        keep[..., 2, :] = False
    bias = np.where(keep, sample(shape, dtype, -1, 1)[1], -np.inf)
    for mask, added in [
        (mx.array(keep), np.where(keep, 0, -np.inf)),
        (mx.array(bias, dtype), bias),
    ]:
        got = mx.fast.scaled_dot_product_attention(*own, scale=0.25, mask=mask)
        assert_matches(got, attention(*values, 0.25, added), dtype, 16, 1)


def test_attention_with_sinks():
    own, values = operands(mx.float32, 4, 2, 5, 9, 16, 8)
    sinks, s = sample((4,))
    got = mx.fast.scaled_dot_product_attention(*own, scale=0.25, sinks=sinks)
    assert_matches(got, attention(*values, 0.25, sinks=s), mx.float32, 16, 1)


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_attention_with_no_queries_or_keys(queries, keys):
    own, _ = operands(mx.float32, 2, 1, queries, keys, 8, 4)
    got = mx.fast.scaled_dot_product_attention(*own, scale=1.0, mask="causal")
    assert_matches(got, np.zeros((2, 2, queries, 4)))


def test_attention_scores_may_be_too_large_for_float16():
    q = mx.full((1, 1, 2, 64), 100, mx.float16)
    v = mx.broadcast_to(mx.array([[1], [3]], mx.float16), q.shape)
    assert_matches(mx.fast.scaled_dot_product_attention(q, q, v, scale=1.0), np.full(q.shape, 2))


@pytest.mark.heavy
@pytest.mark.parametrize("heads", [16, 6])
def test_rope_of_a_long_prompt(heads):
    a, x = sample((2, 3000, heads, 20))
    got = mx.fast.rope(a.swapaxes(1, 2), 16, traditional=False, base=100.0, scale=2**-9, offset=0)
    want = rotated(x.swapaxes(1, 2), 16, False, 100 ** (np.arange(0, 16, 2) / 16), 2**-9, 0)
    assert_matches(got, want, mx.float32, 16, 4)
