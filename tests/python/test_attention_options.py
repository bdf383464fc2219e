"""Windows, large heads and `force_fused` in attention, and offsets that come from arrays."""

import numpy as np
import pytest

import ferrule.core as mx
import references
from test_written_attention import as_numpy, assert_close, assert_fused, draw, kernels_of

pytestmark = pytest.mark.usefixtures("device")

attend = mx.fast.scaled_dot_product_attention
heavy = pytest.mark.heavy


def in_window(queries, keys, size, is_causal):
    far = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (far < size) & (far > (-1 if is_causal else -size))


def expected(arrays, keeps, sinks=None):
    q, k, v = map(as_numpy, arrays)
    sinks = None if sinks is None else as_numpy(sinks)
    return references.masked_attention(q, k, v, 0.25, keeps, sinks)


@heavy
@pytest.mark.parametrize("mask", [None, "causal", "array"])
@pytest.mark.parametrize(
    ("queries", "keys", "size", "dtype"),
    [
        (1, 40, 7, mx.float32),
        (20, 9, 3, mx.float32),
        (21, 40, 1, mx.float16),
        (200, 330, 70, mx.bfloat16),
        (4, 3000, 1500, mx.bfloat16),
    ],
    ids=str,
)
def test_window(queries, keys, size, dtype, mask, fusion):
    *arrays, cotangent = draw(
        [
            (2, 4, n, 16) if i % 3 == 0 else (2, 2, n, 16)
            for i, n in enumerate([queries, keys, keys, queries])
        ],
        dtype,
    )
    (sinks,) = draw([(4,)], dtype, 1)
    keeps = in_window(queries, keys, size, mask == "causal")
    if mask == "array":
        mask = mx.arange(keys) % 3 != 0
        keeps = keeps & np.array(mask)

    def windowed(q, k, v, sinks):
        return attend(q, k, v, scale=0.25, window_size=size, mask=mask, sinks=sinks)

    (result,), gradients = mx.vjp(windowed, [*arrays, sinks], [cotangent])
    assert_close(result, expected(arrays, keeps, sinks), dtype)
    with mx.stream(mx.cpu):
        doubles = [x.astype(mx.float64) for x in [*arrays, sinks, cotangent]]
        _, wanted = mx.vjp(
            lambda q, k, v, sinks: attend(q, k, v, scale=0.25, mask=mx.array(keeps), sinks=sinks),
            doubles[:-1],
            doubles[-1:],
        )
    for found, want in zip(gradients, wanted, strict=True):
        assert_close(found, np.array(want), dtype)


def test_window_agrees_with_mlx(mlx):
    arrays = draw([(1, 2, 5, 8), (1, 2, 9, 8), (1, 2, 9, 8)], mx.float32)
    for mask in (None, "causal"):
        options = {"scale": 0.25, "window_size": 3, "mask": mask}
        theirs = mlx.fast.scaled_dot_product_attention(
            *(mlx.array(np.array(x)) for x in arrays), **options
        )
        assert_close(attend(*arrays, **options), np.array(theirs))


@pytest.mark.parametrize("queries", [1, 20])
def test_nothing_outside_a_window_reaches_the_result(queries):
    q, k, v = draw([(1, 1, queries, 8), (1, 1, 40, 8), (1, 1, 40, 8)], mx.float32)
    wanted = expected([q, k, v], in_window(queries, 40, 5, True))
    k[:, :, 20] = v[:, :, 20] = np.nan
    found = attend(q, k, v, scale=0.25, mask="causal", window_size=5)
    assert_close(found[:, :, -15:], wanted[:, :, -15:])


@pytest.mark.parametrize("size", [0, -2])
def test_a_bad_window_is_refused(size):
    with pytest.raises(ValueError, match="window_size must be positive"):
        attend(*draw(3 * [(1, 1, 2, 4)], mx.float32), scale=1, window_size=size)


@heavy
@pytest.mark.parametrize(
    ("queries", "keys", "key_size", "value_size", "dtype"),
    [
        (1, 9, 576, 512, mx.bfloat16),
        (2, 9, 300, 21, mx.float32),
        (1, 2500, 576, 512, mx.bfloat16),
        (40, 70, 512, 512, mx.float16),
        (70, 70, 192, 128, mx.bfloat16),
        (70, 70, 256, 256, mx.bfloat16),
    ],
    ids=str,
)
def test_latent_head_sizes(queries, keys, key_size, value_size, dtype):
    shapes = [(1, 16, queries, key_size), (1, 1, keys, key_size), (1, 1, keys, value_size)]
    *arrays, bias = draw([*shapes, (1, 16, queries, keys)], dtype)
    result = attend(*arrays, scale=0.25, mask=bias, force_fused=True)
    assert_fused(result)
    assert_close(result, expected(arrays, as_numpy(bias)), dtype)


@pytest.mark.parametrize(("size", "dtype"), [(600, mx.float32), (8, mx.float64)], ids=str)
def test_force_fused_raises_where_there_is_no_kernel(size, dtype):
    q = mx.zeros((1, 1, 2, size), dtype)
    with pytest.raises(ValueError, match="no fused kernel"):
        attend(q, q, q, scale=1, force_fused=True)


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), pytest.param(2, 5000, marks=heavy)])
def test_key_lengths_from_an_array(queries, keys):
    q, k, v = draw([(3, 8, queries, 16), (3, 2, keys, 16), (3, 2, keys, 16)], mx.bfloat16)
    keeps = mx.arange(keys) < mx.array([keys, 7, keys // 3])[:, None, None, None]
    wanted = expected([q, k, v], np.array(keeps))
    k, v = (mx.where(keeps.swapaxes(2, 3), x, np.nan) for x in (k, v))
    assert_close(attend(q, k, v, scale=0.25, mask=keeps), wanted, mx.bfloat16)


def rope(x, offset, **options):
    options = options or {"base": 100.0}
    return mx.fast.rope(
        x, 8, traditional=False, scale=0.5, offset=offset, **{"base": None, **options}
    )


@pytest.mark.parametrize("dtype", [mx.int32, mx.int64], ids=str)
@pytest.mark.parametrize("offsets", [7, [3, 0, 11]], ids=str)
@pytest.mark.parametrize("has_frequencies", [False, True])
def test_rope_with_offsets_from_an_array_is_one_launch(offsets, dtype, has_frequencies):
    (x,) = draw([(3, 2, 5, 10)], mx.float32)
    frequencies = 100.0 ** (np.arange(4) / 4)
    options = {"freqs": mx.array(frequencies.astype(np.float32))} if has_frequencies else {}
    given = mx.array(offsets, dtype)
    mx.eval(given)
    result = rope(x, given, **options)
    assert all(name.startswith(("rope", "copy")) for name in kernels_of(result).split())
    assert_close(
        result, references.rotated(as_numpy(x), 8, False, frequencies, 0.5, np.array(offsets))
    )


def test_rope_with_offsets_under_transforms():
    x, cotangent = draw(2 * [(4, 3, 2, 5, 8)], mx.float32)
    offsets = mx.arange(12).reshape(4, 3)
    each = lambda x, offset: mx.stack([rope(x[i][None], offset[i].item())[0] for i in range(3)])  # noqa: E731
    wanted = np.stack([as_numpy(each(x[i], offsets[i])) for i in range(4)])
    assert_close(mx.vmap(rope)(x, offsets), wanted)
    assert_close(mx.vmap(rope, (0, None))(x, offsets[0])[0], wanted[0])
    assert_close(mx.vmap(rope, (None, 0))(x[0], mx.array([0, 5]))[1], as_numpy(rope(x[0], 5)))
    # A rotation's transpose undoes it.
    _, (gradient,) = mx.vjp(lambda x: rope(x, offsets[1]), [x[1]], [rope(cotangent[1], offsets[1])])
    assert_close(gradient, as_numpy(cotangent[1]))
