"""Shapes, strides and alignments that reach each variant of the kernels, against NumPy.

Most inputs are small whole numbers, whose sums are exact in any order, so that one element dropped
or counted twice shows.
"""

import numpy as np
import pytest

import ferrule
import ferrule.core as mx

pytestmark = pytest.mark.usefixtures("device")

HALVES = [mx.float16, mx.bfloat16]
FLOATS = [mx.float32, *HALVES]
TOLERANCE = {mx.float32: 2e-5, mx.float16: 3e-3, mx.bfloat16: 2e-2}


def whole(shape, seed=0, top=3):
    return np.random.default_rng(seed).integers(-top, top + 1, shape).astype(np.float64)


def normal(shape, dtype, seed=0):
    """Values that `dtype` holds exactly."""
    return values(put(np.random.default_rng(seed).standard_normal(shape), dtype))


def put(source, dtype, offset=0):
    """An evaluated array that starts `offset` elements into its buffer."""
    flat = np.concatenate([np.full(offset, 99), np.ravel(source)]).astype(np.float32)
    stored = mx.array(flat).astype(dtype)
    mx.eval(stored)
    return stored[offset:].reshape(np.shape(source))


def values(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


def assert_exact(array, expected):
    """`expected` is rounded once, as the array was."""
    np.testing.assert_array_equal(values(array), values(put(expected, array.dtype)), strict=True)


def assert_close(array, expected):
    tolerance = TOLERANCE[array.dtype]
    assert array.shape == expected.shape
    np.testing.assert_allclose(values(array), expected, rtol=tolerance, atol=tolerance)


def softmax(x, axis, xp):
    powers = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return powers / xp.sum(powers, axis=axis, keepdims=True)


@pytest.mark.parametrize("dtype", [mx.int8, mx.bfloat16, mx.float32, mx.int64], ids=str)
class TestElements:
    def test_lengths_and_alignments(self, dtype):
        for length in (1, 2, 7, 8, 9, 255, 1024, 4099):
            a, b = whole(length), whole(length, 1)
            for offset in (0, 1, 4):
                assert_exact(put(a, dtype, offset) * put(b, dtype) + 1, a * b + 1)

    def test_enough_to_fill_a_device(self, dtype):
        a = whole(4_400_003)
        for offset in (0, 1):
            assert_exact(put(a, dtype, offset) * 2, a * 2)

    def test_broadcasts(self, dtype):
        for shape, other in [
            ((5, 16), (16,)),
            ((5, 17), (17,)),
            ((5, 16), (5, 1)),
            ((3, 1, 24), (4, 1)),
            ((2, 1, 3, 1, 2, 8), (3, 1, 2, 1, 8)),
        ]:
            a, b = whole(shape), whole(other, 1)
            assert_exact(put(a, dtype) - put(b, dtype), a - b)

    def test_views(self, dtype):
        a = whole((12, 48))
        for view in (np.s_[:, :19], np.s_[:, 8:], np.s_[::-1, ::-1], np.s_[1::2, ::3], np.s_[:, 5]):
            assert_exact(put(a, dtype)[view] + 1, a[view] + 1)

    def test_transposes(self, dtype):
        for shape in [(8, 8), (3, 100), (64, 128), (67, 131), (200, 9)]:
            a, b = whole(shape), whole(shape[::-1], 1)
            assert_exact(mx.contiguous(put(a, dtype, 1).T), a.T)
            x = put(a, dtype)
            mixed = x.T * x[::-1].T + put(b, dtype) + put(b[0], dtype)
            assert_exact(mixed, a.T * a[::-1].T + b + b[0])
        a = whole((3, 33, 2, 70))
        for order in [(0, 3, 2, 1), (3, 0, 2, 1), (2, 1, 0, 3)]:
            assert_exact(mx.contiguous(put(a, dtype).transpose(order)), a.transpose(order))

    def test_updates_of_slices(self, dtype):
        for view in (np.s_[2:5], np.s_[:, 3:20], np.s_[::2, ::-3], np.s_[:, 7]):
            a = whole((10, 32))
            x, update = put(a, dtype), whole(a[view].shape, 1)
            x[view], a[view] = put(update, dtype), update
            assert_exact(x, a)


def test_indices_are_made_in_the_kernel():
    for length in (5, 64, 1001):
        rows = mx.arange(3)[:, None] * 7 + mx.arange(length)
        expected = np.arange(3)[:, None] * 7 + np.arange(length)
        assert_exact(rows.sum(axis=0), expected.sum(axis=0))
        assert_exact(rows.sum(axis=1), expected.sum(axis=1))
        assert_exact(rows, expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_arithmetic_rounds_after_each_op(dtype):
    """Every bit pattern is an operand, subnormals, infinities and NaN among them."""
    bits = np.arange(1 << 16, dtype=np.uint32)
    if dtype == mx.float16:
        a = bits.astype(np.uint16).view(np.float16).astype(np.float32)
    else:
        a = (bits << 16).view(np.float32)
        if mx.metal.is_available():  # It may flush subnormal operands and results.
            a = a[~(np.abs(a) < 2.0**-50)]

    def rounded(x):
        if dtype == mx.float16:
            return x.astype(np.float16).astype(np.float32)
        word = x.view(np.uint32)
        nearest = (word + 0x7FFF + ((word >> 16) & 1)) & 0xFFFF0000
        return np.where(np.isnan(x), x, nearest.view(np.float32))

    with np.errstate(all="ignore"):
        for b in (np.random.default_rng(0).permutation(a), np.roll(a, 3)):
            expected = rounded(rounded(rounded(a * b) + a) - b)
            for offset in (0, 1):
                x, y = put(a, dtype, offset), put(b, dtype)
                np.testing.assert_array_equal(values(x * y + x - y), expected)


REDUCTIONS = [
    *[((7, length), 1) for length in (1, 3, 8, 33, 130, 1024, 5001)],
    *[((length, width), 0) for length in (2, 40, 3001) for width in (2, 8, 37, 264)],
    ((3000, 12), 1),
    ((300_001,), 0),
    ((3, 100_000), 1),
    ((50_000, 3), 0),
    ((5, 70, 24), 1),
    ((6, 5, 40), (0, 2)),
    ((300, 3, 200), (0, 2)),
    ((2, 3, 2, 3, 2, 3, 2, 3, 2, 3), (0, 2, 4, 6, 8)),
]


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32, mx.int64], ids=str)
def test_reductions(dtype):
    for shape, axis in REDUCTIONS:
        a = whole(shape)
        for offset in (0, 1):
            x = put(a, dtype, offset)
            assert_exact(x.sum(axis=axis), a.sum(axis=axis))
            # All below zero, so a lane that is not there must not count as one.
            both = (x - 5).max(axis=axis) + (x * x).sum(axis=axis).astype(dtype) * 0
            assert_exact(both, (a - 5).max(axis=axis))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
def test_several_folds_of_long_columns_meet_other_values(dtype):
    a, b = whole((2, 3001, 24)), whole((2, 24))
    x, y = put(a, dtype).astype(mx.float32), put(b, mx.float32)
    squares = (x * x).sum(1)
    result = squares - x.sum(1) * y + x.max(1) * mx.arange(24)
    mx.eval(result, squares)
    assert_exact(squares, (a * a).sum(1))
    assert_exact(result, (a * a).sum(1) - a.sum(1) * b + a.max(1) * np.arange(24))


def test_reductions_of_views():
    a = whole((90, 140))
    x = put(a, mx.float32)
    for view in (np.s_[:, :101], np.s_[::-1, ::-1], np.s_[::2, ::3]):
        for axis in (0, 1, None):
            assert_exact(x[view].sum(axis=axis), a[view].sum(axis=axis))
            assert_exact(x[view].T.min(axis=axis), a[view].T.min(axis=axis))


@pytest.mark.parametrize("dtype", [mx.float32, mx.int32], ids=str)
@pytest.mark.parametrize(
    "shape", [(3, 350, 200), (2, 23, 1030), (2, 9, 9001), (2, 2, 40_000)], ids=str
)
def test_long_rows_that_are_folded_where_they_lie(shape, dtype):
    a = whole(shape, top=9)
    x = put(a, dtype, 1)
    for view in (np.s_[:], np.s_[:, ::-1, 3:], np.s_[::2, 1:]):
        y, b = x[view], a[view]
        for axis in (2, (0, 2), None):
            assert_exact(y.sum(axis) - y.max(axis), b.sum(axis) - b.max(axis))
        assert_exact(y.sum(2) + y[..., 0], b.sum(2) + b[..., 0])


@pytest.mark.parametrize("length", [1030, 8192, 9001])
def test_rows_that_are_folded_side_by_side_stay_apart(length):
    a = whole((23, length))
    rows = np.arange(0, 23, 2)
    a[rows, np.linspace(0, length - 1, len(rows), dtype=int)] = [np.nan, 50, -50, np.inf] * 3
    x = put(a, mx.float32)
    for name in ("max", "min", "sum"):
        assert_exact(getattr(x, name)(1), getattr(a, name)(1))
    assert_exact((x * x).sum(1), (a * a).sum(1))

    alike = put(np.tile(normal(length, mx.float32), (23, 1)), mx.float32)
    assert len(set(alike.sum(1).tolist())) == 1


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_rows_of_several_passes(dtype):
    lengths = (1, 2, 5, 32, 100, 257, 2048, 8191, 40_003)
    shapes = [((3, length), 1) for length in lengths] + [((2000, 96), 1), ((4, 6, 20), (0, 2))]
    for shape, axis in [*shapes, ((9, 40), 0), ((700, 21), 0), ((3, 50, 64), 1)]:
        a = normal(shape, dtype)
        for offset in (0, 1):
            expected = softmax(a, axis, np)
            scale = 1 / expected.max()
            assert_close(softmax(put(a, dtype, offset), axis, mx) * scale, expected * scale)


@pytest.mark.heavy
@pytest.mark.parametrize("length", [6_000, 10_001, 16_384, 20_000, 33_000])
def test_many_long_rows_of_several_passes(length):
    a = whole((300, length)) + np.arange(300)[:, None]
    x = put(a, mx.float32)
    assert_exact(x - x.max(1, keepdims=True), a - a.max(1, keepdims=True))
    assert_exact((x - x.min(1, keepdims=True)).sum(1), (a - a.min(1, keepdims=True)).sum(1))


def test_a_row_that_overwrites_its_input():
    for length in (7, 768, 20_001):
        a, w = whole((4, length)), whole(length, 1)
        x = put(a, mx.float32) + 1
        mx.eval(x)
        total = x.sum(axis=1, keepdims=True)
        x = (x - total) * put(w, mx.float32) + x.max(axis=1, keepdims=True)
        mx.eval(x, total)
        a += 1
        assert_exact(total, a.sum(1, keepdims=True))
        assert_exact(x, (a - a.sum(1, keepdims=True)) * w + a.max(1, keepdims=True))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.uint8, mx.int64], ids=str)
def test_arg_reductions_take_the_first_of_equals(dtype):
    for shape, axis in REDUCTIONS:
        if isinstance(axis, int):
            a = whole(shape, top=50) + (50 if dtype == mx.uint8 else 0)
            x = put(a, dtype, 1)
            assert_exact(mx.argmax(x, axis=axis), a.argmax(axis=axis))
            assert_exact(mx.argmin(x, axis=axis), a.argmin(axis=axis))


def test_arg_reductions_find_a_late_extreme():
    for extreme in (9, np.nan):
        a = whole(128_256)
        a[[100_001, 128_255]] = extreme
        assert mx.argmax(put(a, mx.float32)).item() == 100_001
        assert mx.argmin(put(-a, mx.float32)).item() == 100_001


def operand(source, dtype, transposed, offset=0):
    if transposed:
        return put(np.swapaxes(source, -1, -2), dtype, offset).swapaxes(-1, -2)
    return put(source, dtype, offset)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
class TestProducts:
    def test_sizes(self, dtype, transposed):
        for m, k, n in [
            *[(1, 1, 1), (1, 8, 8), (1, 7, 5), (1, 768, 264), (1, 4104, 40), (1, 130, 1031)],
            *[(2, 64, 72), (3, 577, 33), (4, 512, 128), (300, 64, 1), (301, 65, 3), (9, 1, 9)],
            *[(6, 32, 32), (1, 200_000, 2), (130, 264, 200), (129, 257, 131)],
        ]:
            a, b = whole((m, k), top=2), whole((k, n), 1, top=2)
            for offset in (0, 1):
                x = operand(a, dtype, transposed[0], offset)
                assert_exact(x @ operand(b, dtype, transposed[1], offset), a @ b)

    @pytest.mark.heavy
    def test_batches(self, dtype, transposed):
        for m, k, n in [(1, 16, 24), (3, 9, 5), (72, 136, 88)]:
            for left, right in [((5,), (5,)), ((2, 3), (2, 1)), ((3, 1), (1, 4)), ((), (6,))]:
                a, b = whole((*left, m, k)), whole((*right, k, n), 1)
                x, y = operand(a, dtype, transposed[0]), operand(b, dtype, transposed[1])
                assert_exact(x @ y, a @ b)
                assert_exact(x @ y[::-1], a @ b[::-1])
                assert_exact(x[..., :-1] @ y[..., :-1, :], a[..., :-1] @ b[..., :-1, :])


@pytest.mark.heavy
def test_a_batch_longer_than_a_grid():
    a, b = whole((70_000, 5, 2)), whole((70_000, 2, 8), 1)
    assert_exact(put(a, mx.float32) @ put(b, mx.float32), a @ b)


@pytest.mark.parametrize("rows", [1, 256])
def test_float32_products_keep_every_bit(rows):
    a = normal((rows, 256), mx.float32)
    assert_exact(put(a, mx.float32) @ put(np.eye(256), mx.float32), a)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize(("k", "n"), [(256, 256), (584, 259), (4104, 257)])
def test_one_vector_times_weights_that_are_at_rest_or_just_made(dtype, k, n):
    rng = np.random.default_rng(k)
    x, w, c = (rng.integers(-1, 2, shape) for shape in [(1, k), (n, k + 8), (1, n)])
    vector, weights, addend = (put(a, dtype) for a in (x, w, c))
    mx.eval(vector, weights, addend)
    expected = x @ w[:, 8:].T
    assert_exact(vector @ weights[:, 8:].T, expected)
    assert_exact(vector @ (-weights)[::-1, 8:].T, -expected[:, ::-1])
    assert_exact(weights[:, 8:] @ vector.T, expected.T)
    assert_exact(mx.maximum(vector @ weights[:, 8:].T, addend), np.maximum(expected, c))


@pytest.mark.heavy
@pytest.mark.parametrize(("m", "k", "n"), [(64, 40000, 48), (300, 6000, 260)])
def test_a_product_whose_depth_is_split_is_accurate_and_repeats(m, k, n):
    a, b = normal((m, k), mx.float32), normal((k, n), mx.float32, seed=1)
    x, y = put(a, mx.float32), put(b, mx.float32)
    first = values(x @ y)
    np.testing.assert_allclose(first, a @ b, rtol=0, atol=TOLERANCE[mx.float32] * k**0.5)
    for _ in range(5):
        assert_exact(x @ y, first)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.complex64])
def test_transposes_that_outgrow_the_caches_keep_every_bit(dtype):
    size = np.dtype(dtype).itemsize
    noise = np.random.default_rng(0).bytes(3 * 2051 * 8200)
    a = np.frombuffer(noise, dtype).reshape(3, 8200 // size, 2051)
    x = mx.array(a)
    for view in (np.s_[:], np.s_[:, :1024, :2048], np.s_[::-1, ::-1, 3:], np.s_[:, 1::2]):
        result = np.array(mx.contiguous(x[view].transpose(0, 2, 1)))
        expected = np.ascontiguousarray(a[view].transpose(0, 2, 1))
        assert np.array_equal(result.view(np.uint8), expected.view(np.uint8))
    parts = [x[0].T, x[1].T, x[2].T]
    joined = np.ascontiguousarray(np.concatenate([a[0].T, a[1].T, a[2].T], axis=1))
    assert np.array_equal(np.array(mx.concatenate(parts, 1)).view(np.uint8), joined.view(np.uint8))


@pytest.mark.parametrize("dtype", [mx.int8, mx.bfloat16, mx.float32, mx.int64], ids=str)
def test_gathers_and_scatters(dtype):
    picks = np.array([4, 0, -1, 2])
    for width in (1, 3, 4, 6, 64):
        for offset in (0, 1):
            a = whole((7, width))
            x = put(a, dtype, offset)
            for index_dtype in (mx.int32, mx.int64):
                assert_exact(x[put(picks, index_dtype)], a[picks])
            assert_exact(x.T[:, put(picks % 7, mx.uint32)], a.T[:, picks])
            assert_exact(x[mx.array(picks), mx.array(picks % width)], a[picks, picks % width])
            update = whole((4, width), 1)
            x[mx.array(picks)], a[picks] = put(update, dtype), update
            assert_exact(x, a)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("traditional", [False, True])
def test_rope(dtype, traditional):
    for features, rotated in [(64, 64), (10, 6)]:
        a = normal((2, 5, 3, features), dtype).transpose(0, 2, 1, 3)
        pairs = np.arange(rotated // 2)
        periods = 500.0 ** (pairs / len(pairs))
        angles = (7 + np.arange(5))[:, None] * 0.5 / periods
        first, second = (2 * pairs, 2 * pairs + 1) if traditional else (pairs, pairs + len(pairs))
        expected = a.copy()
        expected[..., first] = a[..., first] * np.cos(angles) - a[..., second] * np.sin(angles)
        expected[..., second] = a[..., first] * np.sin(angles) + a[..., second] * np.cos(angles)
        x = put(a.transpose(0, 2, 1, 3), dtype).transpose(0, 2, 1, 3)
        for source in ({"base": 500.0}, {"base": None, "freqs": put(periods, mx.float32)}):
            turned = mx.fast.rope(
                x, rotated, traditional=traditional, scale=0.5, offset=7, **source
            )
            assert_close(turned, expected)


def attention(q, k, v, bias):
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = 0.25 * q @ k.swapaxes(-1, -2) + bias
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(softmax(scores, -1, np)) @ v


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", ["none", "causal", "boolean", "additive"])
def test_attention(dtype, kind):
    for queries, keys, key_size, value_size in [
        *[(1, 1, 64, 64), (1, 37, 64, 64), (5, 300, 64, 64), (2, 2100, 64, 64), (40, 40, 64, 64)],
        *[(1, 70, 80, 128), (3, 9, 5, 3), (1, 33, 256, 20)],
    ]:
        q = normal((2, 4, queries, key_size), dtype)
        k = normal((2, 2, keys + 3, key_size), dtype, 1)
        v = normal((2, 2, keys + 3, value_size), dtype, 2)
        mask, bias = None, np.zeros((queries, keys))
        if kind == "causal":
            mask, bias = "causal", np.where(np.tri(queries, keys, keys - queries), 0, -np.inf)
        elif kind == "boolean":
            kept = whole((2, 1, queries, keys)) > 0
            kept[0, 0, 0] = False
            mask, bias = mx.array(kept), np.where(kept, 0, -np.inf)
        elif kind == "additive":
            bias = whole((4, queries, keys))
            bias[..., : keys // 2] = -np.inf
            mask = put(bias, dtype)
        cached = (put(x, dtype)[:, :, :keys] for x in (k, v))
        result = mx.fast.scaled_dot_product_attention(put(q, dtype), *cached, scale=0.25, mask=mask)
        assert_close(result, attention(q, k[:, :, :keys], v[:, :, :keys], bias))


def test_a_growing_context_builds_no_kernel():
    q, cache = put(whole((1, 2, 1, 16)), mx.float32), put(whole((1, 2, 4100, 16)), mx.float32)

    def step(length):
        keys = cache[:, :, :length]
        turned = mx.fast.rope(q, 16, traditional=False, base=100.0, scale=1.0, offset=length)
        weights = softmax(turned @ keys.swapaxes(-1, -2) * 0.25, -1, mx)
        fast = mx.fast.scaled_dot_product_attention(turned, keys, keys, scale=0.25)
        mx.eval(weights @ keys + fast, mx.argmax(weights, axis=-1))

    for length in (2, 3, 4, 4097):  # CUDA has other kernels for rows of over 4,096.
        step(length)
    built = ferrule.counters().kernels_built
    for length in (5, 7, 8, 31, 32, 33, 256, 1023, 4096, 4099):
        step(length)
    assert ferrule.counters().kernels_built == built


def test_offsets_past_32_bits(device):
    if device != mx.gpu or ferrule.memory.stats().memory_limit < 16 << 30:
        pytest.skip("it takes a GPU with 16 GiB")
    rows, width = 66_000, 1 << 16
    line = put(whole(width), mx.int8)
    x = line + (mx.arange(rows) % 5).astype(mx.int8)[:, None]
    mx.eval(x)
    expected = whole(width)[None] + np.arange(rows - 20, rows)[:, None] % 5
    assert_exact(x[-20:], expected)
    assert_exact(x.max(axis=1)[-20:], expected.max(axis=1))
    assert_exact(x.min(axis=0), whole(width))
    assert_exact(mx.contiguous(x.T)[:, -20:], expected.T)
    assert_exact(x[mx.array([rows - 1])], expected[-1:])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("shape", [(300, 64), (5, 7, 24), (129, 13), (3, 4100)])
@pytest.mark.parametrize("offset", [0, 1])
def test_wide_operands_that_repeat_beside_narrow_ones(dtype, shape, offset):
    data, scale, shift = whole(shape), whole(shape[-1:], 1), whole((*shape[:-1], 1), 2)
    x = put(data, dtype)
    by_column, by_row = put(scale, mx.float32, offset), put(shift, mx.float32, offset)

    def formula():
        return x.astype(mx.float32) * by_column + by_row

    expected = data * scale + shift
    assert_exact(formula().astype(dtype), expected)
    for axes in (-1, tuple(range(len(shape) - 1))):
        assert_exact(formula().sum(axes), expected.sum(axes))
