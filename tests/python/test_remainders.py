"""Each variant of each kernel, at every remainder that its sizes can leave.

Operands are cut from the middle of NaNs, so a kernel that uses anything beyond them shows.
"""

import itertools

import numpy as np
import pytest

import ferrule.core as mx
import references
from arrays import assert_matches, name_of, sample

pytestmark = pytest.mark.usefixtures("device")


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


def fenced(a, offset=0):
    """`a`, dense, and `offset` elements past an aligned address. 0x7f is NaN as an 8-bit float."""
    filler = mx.nan if mx.issubdtype(a.dtype, mx.floating) else 0x7F
    fence = mx.full(64 + offset, filler, a.dtype)
    stored = mx.concatenate([fence, a.flatten(), fence])
    mx.eval(stored)
    return stored[fence.size : fence.size + a.size].reshape(a.shape)


def whole(shape, dtype, seed=0, offset=0):
    """Small whole numbers, whose sums are exact in any order."""
    values = np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)
    return fenced(mx.array(values, dtype), offset), values.astype(np.float64)


def drawn(shape, dtype, seed=0, offset=0):
    a, values = sample(shape, dtype, -1, 1, seed)
    return fenced(a, offset), values


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


def quantized(shape, form, dtype):
    parts = mx.quantize(sample(shape, dtype, -1, 1, 5)[0], **form)
    weights = np.array(mx.dequantize(*parts, **form, dtype=mx.float32), np.float64)
    return [fenced(part) for part in parts], weights


def check_quantized(form, dtype, m, n, k, offset=0):
    (a, x), (parts, w) = drawn((2, m, k), dtype, 0, offset), quantized((2, n, k), form, dtype)
    got = mx.quantized_matmul(a[1], *(part[1] for part in parts), **form)
    assert_matches(got, x[1] @ w[1].T, dtype, 16, k**0.5)
    got = mx.gather_qmm(a, *parts, rhs_indices=mx.array([1, 0]), **form)
    assert_matches(got, x @ w[::-1].mT, dtype, 16, k**0.5)


@pytest.mark.parametrize("m", [1, 3])
def test_nvfp4_rows_that_end_in_half_a_unit(m):
    for k in (16, 48, 80):
        check_quantized({"mode": "nvfp4"}, mx.float32, m, 5, k)


FORMATS = [
    *[{"bits": 4, "group_size": size} for size in (32, 64, 128)],
    *[{"bits": bits, "group_size": 32} for bits in (2, 3, 5, 6, 8)],
    *[{"mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4")],
]


@pytest.mark.heavy
@pytest.mark.parametrize("form", FORMATS, ids=lambda form: "-".join(map(str, form.values())))
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=name_of)
def test_quantized_matmul(form, dtype):
    """Each number of rows takes another kernel. The longest step along k is 4096."""
    size = form.get("group_size", 16 if form.get("mode") == "nvfp4" else 32)
    depths = [*range(size, 513, size), *(k + step for k in (1024, 4096) for step in (-size, size))]
    for m in (1, 2, 3, 9, 17, 65):
        for k, n in zip(depths, itertools.cycle([1, 2, 3, 4, 15, 16, 17, 33]), strict=False):
            check_quantized(form, dtype, m, n, k)
        check_quantized(form, dtype, m, 5, 3 * size, offset=1)
    for m, n in zip([*range(4, 18), *around(32, 64, 128)], itertools.count(5), strict=False):
        check_quantized(form, dtype, m, n, 3 * size)


@pytest.mark.parametrize("dtype", [heavy(mx.float32), mx.bfloat16], ids=name_of)
def test_gather_mm(dtype):
    for k, m in zip(range(1, 18), itertools.cycle([1, 2, 5]), strict=False):
        (a, x), (b, w) = whole((2, m, k), dtype), whole((3, k % 5 + 1, k), dtype, 1)
        got = mx.gather_mm(a, b.swapaxes(1, 2), rhs_indices=mx.array([2, 0]))
        assert_matches(got, x @ w[[2, 0]].mT)


@pytest.mark.parametrize(("m", "k", "n"), [(40, 1, 3), (200, 1, 1), (40, 3, 1)])
def test_gather_mm_of_many_rows_and_one_column(m, k, n):
    (a, x), (b, w) = whole((2, m, k), mx.bfloat16), whole((3, k, n), mx.bfloat16, 1)
    assert_matches(mx.gather_mm(a, b, rhs_indices=mx.array([2, 0])), x @ w[[2, 0]])


# Sizes as (m, k, n). Each goes with both layouts of the right operand.
MATMULS = {
    "one vector": [(1, k, k % 9 + 1) for k in range(1, 18)],
    "few vectors": [(m, 64 + k, k + 7) for m, k in zip(itertools.cycle([2, 4, 5]), range(1, 10))],
    "a short depth": [(3, k, n) for k, n in zip(around(2, 32, 63), itertools.cycle(around(32)))],
    "a thin right operand": [(16 + n, 70 + n, n) for n in range(1, 5)],
    "a decoder's": [(1, k, 256 + k // 8 % 5) for k in (*range(256, 801, 40), 4104, 8184, 8200)],
    "a long depth": [(m, k, 9) for m in (1, 3, 40) for k in (*around(1024, 16384), 1032, 16392)],
    "tiles": [(m, 65 + m % 17, 190 - m) for m in (*range(56, 73), *around(32, 128))],
    "a library's": [(200 + i, 264 + 3 * i, 136 + 5 * i) for i in range(9)],
}


@pytest.mark.parametrize("name", [*list(MATMULS)[:4], *map(heavy, list(MATMULS)[4:])])
@pytest.mark.parametrize("dtype", [heavy(mx.float32), mx.bfloat16], ids=name_of)
def test_matmul(name, dtype):
    for m, k, n in MATMULS[name]:
        (a, x), (b, y) = whole((m, k), dtype), whole((k, n), dtype, 1)
        for right in (b, fenced(b.T).T):
            assert_matches(a @ right, x @ y)
            assert_matches(a.astype(mx.float32) @ right.astype(mx.float32), x @ y)


# Sizes as (queries, keys, features of a key, features of a value).
ATTENTIONS = {
    "few keys": [(1, keys, 8, 8) for keys in range(1, 10)],
    "features": [(2, 5, size, 18 - size) for size in range(1, 18)],
    "wide heads": [(1, 19, size, size) for size in (*around(32, 64, 128), 248, 255, 256)],
    "split keys": [(2, keys, 64, 64) for keys in (*around(64, 256, 1536, 2048), 3001)],
    "tiles of keys": [(17, keys, 32, 32) for keys in (*range(17, 34), *around(64, 128))],
    "tiles of queries": [(queries, 70, 16, 16) for queries in (*range(17, 34), *around(64, 128))],
    "tiles of features": [(18, 35, size, 264 - size) for size in range(8, 257, 8)],
}


@pytest.mark.parametrize("name", [*list(ATTENTIONS)[:2], *map(heavy, list(ATTENTIONS)[2:])])
@pytest.mark.parametrize("dtype", [heavy(mx.float32), mx.bfloat16], ids=name_of)
def test_attention(name, dtype):
    for queries, keys, key_size, value_size in ATTENTIONS[name]:
        shapes = [(1, 2, queries, key_size), (1, 1, keys, key_size), (1, 1, keys, value_size)]
        own, values = zip(*map(drawn, shapes, [dtype] * 3, range(3)), strict=True)
        for mask in (None, "causal", sample(keys, mx.bool_)[1] > 0):
            given = mx.array(mask) if isinstance(mask, np.ndarray) else mask
            got = mx.fast.scaled_dot_product_attention(*own, scale=0.25, mask=given)
            assert_matches(got, references.masked_attention(*values, 0.25, mask), dtype, 32, 1)


@pytest.mark.parametrize("traditional", [False, True])
def test_rope(traditional):
    for dims, spare in zip(range(2, 35, 2), itertools.cycle(range(4))):
        a, x = drawn((1, spare + 1, 3, dims + spare), mx.float32)
        got = mx.fast.rope(a, dims, traditional=traditional, base=50.0, scale=1.0, offset=2)
        want = references.rope(x, dims, traditional, 50.0, None, 1, 2)
        assert_matches(got, want, mx.float32, 16, 4)


@pytest.mark.parametrize("channels", [2, 3, 4, heavy(5), heavy(8), heavy(17)])
def test_depthwise_convolution(channels):
    for width, stride in itertools.product(range(1, 10), (1, 2)):
        a, x = whole((2, 2, width, channels), mx.float32)
        b, w = whole((channels, 2, 3, 1), mx.float32, 1)
        options = {"stride": stride, "padding": 1, "groups": channels}
        assert_matches(mx.conv2d(a, b, **options), references.conv_general(x, w, **options))


LENGTHS = {
    "short": range(1, 18),
    "a threadgroup's": around(32, 256, 512, 1024, 2048, 4096),
    "split": [*range(16384, 16393), *around(65536)],
}
by_length = pytest.mark.parametrize(
    "lengths", [LENGTHS["short"], *map(heavy, list(LENGTHS.values())[1:])], ids=list(LENGTHS)
)


@by_length
@pytest.mark.parametrize("axis", [0, 1])
def test_scans_and_reductions(lengths, axis):
    for length in lengths:
        a, x = whole((length, length % 9 + 1)[:: 1 - 2 * axis], mx.float32)
        assert_matches(mx.cumsum(a, axis), x.cumsum(axis))
        backward = mx.cumsum(a, axis, reverse=True, inclusive=False)
        assert_matches(backward, x.sum(axis, keepdims=True) - x.cumsum(axis))
        assert_matches(a.sum(axis), x.sum(axis))
        assert_matches(a - (a - 3).max(axis, keepdims=True), x - (x - 3).max(axis, keepdims=True))
        assert_matches(a.argmax(axis), x.argmax(axis))


@pytest.mark.heavy
def test_scans_by_decoupled_look_back():
    for spare in (0, 1, 7, 2049, 4095):
        a, x = whole(2**22 + spare, mx.float32)
        assert_matches(mx.cumsum(a), x.cumsum())
        assert_matches(mx.cumsum(a, reverse=True), x[::-1].cumsum()[::-1])


@by_length
@pytest.mark.parametrize("dtype", [mx.float32, heavy(mx.bfloat16), heavy(mx.int64)], ids=name_of)
def test_sorts(lengths, dtype):
    for length in lengths:
        a, x = sample((3, length), dtype, -100, 100)
        assert_matches(mx.argsort(fenced(a)), np.argsort(x, kind="stable"))
        assert_matches(mx.sort(fenced(a)), np.sort(x))
