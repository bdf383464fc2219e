"""A NaN or an infinity reaches only the results that depend on it."""

import numpy as np
import pytest

import ferrule.core as mx
import references
from arrays import assert_matches, name_of, sample, to_numpy

pytestmark = pytest.mark.usefixtures("device")


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


def spoiled(a, index, odd):
    a = mx.array(a)
    a[index] = odd
    return a


# The shapes of the input and the weights, and the options.
CONVOLUTIONS = {
    "small": ((1, 7, 8, 2), (4, 2, 3, 2), {"stride": 2, "padding": 1}),
    "a stem": ((6, 224, 224, 3), (2, 7, 7, 3), {"stride": 2, "padding": 3}),
    "one channel": ((2, 191, 181, 1), (8, 3, 5, 1), {"padding": 1}),
    "a small stem": ((2, 40, 40, 3), (64, 7, 7, 3), {"stride": 2, "padding": 3}),
    "patches with gaps": ((2, 33, 33, 3), (32, 2, 2, 3), {"stride": 3}),
    "3 by 3": ((4, 28, 28, 64), (64, 3, 3, 64), {"padding": 1}),
    "3 by 3, odd channels": ((2, 14, 14, 19), (21, 3, 3, 19), {"padding": 1}),
    "5 by 5": ((2, 32, 32, 16), (32, 5, 5, 16), {"padding": 2}),
    "strided": ((4, 28, 28, 32), (64, 3, 3, 32), {"stride": 2, "padding": 1}),
    "1 by 1, strided": ((4, 28, 28, 32), (64, 1, 1, 32), {"stride": 2}),
    "dilated": ((2, 28, 28, 16), (16, 3, 3, 16), {"kernel_dilation": 2, "padding": 2}),
    "transposed": ((2, 14, 14, 32), (16, 4, 4, 32), {"input_dilation": 2, "padding": 2}),
    "transposed to an image": ((2, 20, 20, 32), (3, 3, 3, 32), {"input_dilation": 2, "padding": 1}),
    "groups of 4": ((2, 28, 28, 128), (128, 3, 3, 4), {"groups": 32, "padding": 1}),
    "groups of 2, strided": ((3, 15, 13, 24), (36, 3, 2, 2), {"groups": 12, "stride": 2}),
    "groups of 8, dilated": ((2, 20, 20, 64), (64, 3, 3, 8), {"groups": 8, "kernel_dilation": 2}),
    "groups of 4, strided": (
        (2, 28, 28, 64),
        (64, 3, 3, 4),
        {"groups": 16, "stride": 2, "padding": 1},
    ),
    "groups of 16": ((2, 28, 28, 64), (64, 3, 3, 16), {"groups": 4, "padding": 1}),
    "depthwise": ((2, 28, 28, 32), (32, 3, 3, 1), {"groups": 32, "stride": 2, "padding": 1}),
    "a line": ((2, 500, 8), (8, 31, 8), {"stride": 2}),
    "a volume": ((1, 10, 10, 10, 8), (8, 3, 3, 3, 8), {"padding": 1}),
}


@pytest.mark.parametrize(
    ("name", "dtype", "place"),
    [
        (pytest.param if name == "small" else heavy)(name, dtype, "middle")
        for name in CONVOLUTIONS
        for dtype in (mx.float32, mx.bfloat16)
    ]
    + [
        heavy(name, dtype, "corner")  # It meets only some of the taps.
        for name in (
            "3 by 3",
            "3 by 3, odd channels",
            "5 by 5",
            "strided",
            "dilated",
            "groups of 16",
            "a volume",
        )
        for dtype in (mx.float32, mx.float16)
    ],
    ids=str,
)
def test_convolutions_keep_to_their_windows(name, dtype, place):
    """Where a lone 1 would reach, among weights of 1, is where a NaN may."""
    input_shape, weight_shape, options = CONVOLUTIONS[name]
    x, w = mx.full(input_shape, 1 / 64, dtype), mx.ones(weight_shape, dtype)
    y = mx.ones_like(mx.conv_general(x, w, **options))

    def gradients(x, y):
        return [*map(to_numpy, mx.vjp(lambda *xs: mx.conv_general(*xs, **options), [x, w], [y])[1])]

    def pixel_of(a):
        index = (
            0,
            *(size // 2 + 1 if place == "middle" else 0 for size in a.shape[1:-1]),
            a.shape[-1] - 1,
        )
        lone = np.zeros(a.shape)
        lone[index] = 1
        return index, lone

    ones = np.ones(weight_shape)
    (in_x, lone_x), (in_y, lone_y) = pixel_of(x), pixel_of(y)
    wanted = [
        references.conv_general(lone_x, ones, **options),
        references.conv_gradients(lone_x, ones, np.ones(y.shape), **options)[1],
        references.conv_gradients(lone_x, ones, lone_y, **options)[0],
    ]

    def passes(x, y):
        """With the pixel of x in the first two, and that of y in the last."""
        return [
            to_numpy(mx.conv_general(x, w, **options)),
            gradients(x, mx.ones_like(y))[1],
            gradients(mx.ones_like(x), y)[0],
        ]

    clean = passes(x, y)
    for odd in (np.nan, np.inf):
        found = passes(spoiled(x, in_x, odd), spoiled(y, in_y, odd))
        for got, usual, reach in zip(found, clean, wanted, strict=True):
            np.testing.assert_array_equal(got, np.where(reach != 0, odd, usual))


def attend(q, k, v, mask):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25, mask=mask)


def attention_operands(dtype, queries, keys, batch=2, size=16):
    shapes = [(batch, 4, queries, size), (batch, 2, keys, size), (batch, 2, keys, size)]
    return zip(*(sample(shape, dtype, -1, 1, i) for i, shape in enumerate(shapes)), strict=True)


def as_mask(kind, visible, dtype):
    if kind == "causal":
        return kind
    return mx.array(visible if kind == "boolean" else np.where(visible, 0, -np.inf), None).astype(
        mx.bool_ if kind == "boolean" else dtype
    )


@pytest.mark.parametrize("sizes", [(2, 9), heavy((3, 1700)), heavy((70, 90)), heavy((300, 300))])
@pytest.mark.parametrize("kind", ["causal", "boolean", "additive"])
@pytest.mark.parametrize("dtype", [heavy(mx.float32), mx.bfloat16], ids=name_of)
def test_a_hidden_key_reaches_no_query(fusion, sizes, kind, dtype):
    (q, k, v), values = attention_operands(dtype, *sizes)
    visible = np.tri(*sizes, sizes[1] - sizes[0], dtype=bool)
    mask, key = as_mask(kind, visible, dtype), sizes[1] - sizes[0] // 2
    want = references.masked_attention(*values, 0.25, visible)
    sees = visible[:, key]

    in_key = want.copy()
    in_key[1, :2, sees] = np.nan
    assert_matches(attend(q, spoiled(k, (1, 0, key), mx.nan), v, mask), in_key, dtype, 32, 1)
    for odd in (np.nan, np.inf):
        want[1, :2, sees, 3] = odd
        assert_matches(attend(q, k, spoiled(v, (1, 0, key, 3), odd), mask), want, dtype, 32, 1)


@pytest.mark.parametrize("length", [9, heavy(130)])
@pytest.mark.parametrize("kind", ["boolean", "additive"])
@pytest.mark.parametrize("dtype", [heavy(mx.float32), mx.bfloat16], ids=name_of)
def test_padding_reaches_no_gradient(length, kind, dtype):
    (q, k, v), _ = attention_operands(dtype, length, length)
    mask = as_mask(kind, np.arange(length) < np.reshape([length, 5], (2, 1, 1, 1)), dtype)

    def gradients(k, v):
        return mx.vjp(lambda *xs: attend(*xs, mask), [q, k, v], [q])[1]

    padded = (spoiled(x, np.s_[1, :, 5:], mx.nan) for x in (k, v))
    for got, want in zip(gradients(*padded), map(to_numpy, gradients(k, v)), strict=True):
        assert_matches(got, want, dtype, 32, np.abs(want).max())


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=name_of)
def test_a_row_of_very_low_mask_values_keeps_their_differences(dtype):
    """Forwards and backwards, also where cuDNN takes the gradient."""
    (q, k, v), values = attention_operands(dtype, 130, 130)
    is_higher = np.arange(130) % 3 == 0
    bias = np.where(is_higher, -40960.0, -49152.0)
    weights = references.masked_attention(
        *values[:2], np.eye(130)[None, None].repeat(2, 1), 0.25, is_higher
    )
    mask = mx.array(bias).astype(dtype)
    (result,), (of_v,) = mx.vjp(lambda v: attend(q, k, v, mask), [v], [q])
    want = (weights.mT @ values[0]).reshape(2, 2, 2, 130, 16).sum(2)
    np.testing.assert_allclose(to_numpy(of_v), want, atol=0.03)
    np.testing.assert_allclose(to_numpy(result), weights @ values[2].repeat(2, 1), atol=0.01)


@pytest.mark.parametrize("mask_dtype", [mx.bool_, mx.float32], ids=name_of)
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_blocks_that_are_masked_out_are_left_out(mask_dtype, odd):
    ones, first = mx.ones((40, 40)), mx.array([[1, 0], [1, 0]], mask_dtype)
    right = spoiled(ones, (35, 2), odd)
    want = np.full((40, 40), 32.0)
    # In a block that is left out, and in one that meets only such blocks.
    assert_matches(mx.block_masked_mm(ones, right, 32, mask_rhs=first.T), want)
    assert_matches(mx.block_masked_mm(ones, right, 32, mask_lhs=first), want)
    assert_matches(mx.block_masked_mm(right.T, ones, 32, mask_rhs=first.T), want)

    want[32:], want[32:, 2] = 40, odd
    lower = mx.array([[1, 0], [1, 1]], mask_dtype)
    assert_matches(mx.block_masked_mm(ones, right, 32, mask_lhs=lower), want)
    assert_matches(mx.block_masked_mm(ones, right, 32, mask_out=0 * first), 0 * np.ones((40, 40)))


def test_what_lies_outside_a_segment_is_left_out():
    a, b = spoiled(mx.ones((2, 6)), (0, 4), mx.nan), spoiled(mx.ones((6, 3)), (5, 1), mx.inf)
    segments = mx.array([[0, 4], [1, 1]])
    want = np.stack([np.full((2, 3), 4), np.zeros((2, 3))])
    assert_matches(mx.segmented_mm(a, b, segments), want)
    of_a = mx.grad(lambda a: mx.segmented_mm(a, b, segments).sum())(a)
    assert_matches(of_a, [[3, 3, 3, 3, 0, 0]] * 2)


@pytest.mark.heavy
@pytest.mark.parametrize("index_dtype", [mx.int32, mx.uint32], ids=name_of)
def test_a_matrix_that_does_not_exist_gives_nan(fusion, index_dtype):
    x, w = mx.ones((2, 1, 32)), mx.ones((3, 2, 32))
    indices = mx.array([2, 3], index_dtype)
    parts = mx.quantize(w, mode="mxfp4")
    calls = [
        lambda x: mx.gather_mm(x, w.swapaxes(1, 2), rhs_indices=indices),
        lambda x: mx.gather_qmm(x, *parts, rhs_indices=indices, mode="mxfp4"),
    ]
    for call in calls:
        assert_matches(call(x), [[[32, 32]], [[np.nan, np.nan]]])
        kept = mx.grad(lambda x, call=call: call(x)[0].sum())(x)
        assert_matches(kept, np.broadcast_to([[[2]], [[0]]], x.shape))
    got = mx.gather_mm(x, w[0].T, lhs_indices=mx.array([-2, -3]))
    assert_matches(got, [[[32, 32]], [[np.nan, np.nan]]])
