"""Exports that take other sizes, and exports to a callback."""

import io

import numpy as np
import pytest

import ferrule.core as mx
from ferrule import nn

pytestmark = pytest.mark.heavy


def through_a_file(function, *shapes):
    file = io.BytesIO()
    mx.export_function(file, function, *map(mx.ones, shapes), shapeless=True)
    return mx.import_function(io.BytesIO(file.getvalue()))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2)
    return lambda x: layer(x, nn.MultiHeadAttention.create_additive_causal_mask(x.shape[1]))


def attend(x):
    heads = nn.RoPE(4)(x.reshape(*x.shape[:2], 2, 4).swapaxes(1, 2))
    return mx.fast.scaled_dot_product_attention(heads, heads, heads, scale=0.5, mask="causal")


LENGTHS = [[(5, 13, 8)], [(1, 3, 8)], [(3, 3, 8)]]
SHAPELESS = {
    "linear": (lambda: nn.Linear(8, 3), [(2, 7, 8)], LENGTHS),
    "from sizes of one": (lambda: nn.Linear(8, 3), [(1, 1, 8)], LENGTHS),
    "quantized": (lambda: nn.QuantizedLinear(64, 32), [(2, 7, 64)], [[(3, 1, 64)]]),
    "transformer": (transformer, [(2, 7, 8)], LENGTHS),
    "attention": (lambda: attend, [(2, 7, 8)], LENGTHS),
    "mean of the last": (lambda: lambda x: x[:, 1:].mean(1) + x[:, -1], [(2, 7, 8)], LENGTHS),
    "strided": (
        lambda: nn.Conv1d(2, 3, 20, stride=16),
        [(1, 60, 2)],
        [[(2, length, 2)] for length in (20, 35, 36, 51, 52, 531, 532)],
    ),
    "images": (
        lambda: nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.MaxPool2d(2), lambda x: x.flatten(1)),
        [(1, 8, 8, 1)],
        [[(2, 12, 20, 1)]],
    ),
    "tied inputs": (
        lambda: lambda x, y: mx.concatenate([x, y], 1).cumsum(1),
        [(2, 2), (2, 2)],
        [[(5, 3), (5, 4)]],
    ),
    "recurrent": (lambda: nn.GRU(8, 3), [(2, 7, 8)], LENGTHS[:1]),
    "whole groups": (lambda: lambda x: x.reshape(-1, 4).sum(1), [(8,)], [[(4,)], [(44,)]]),
}


@pytest.mark.parametrize("name", SHAPELESS)
def test_a_shapeless_export_takes_other_sizes(name):
    make, example, others = SHAPELESS[name]
    function = make()
    imported = through_a_file(function, *example)
    for shapes in [example, *others]:
        inputs = [mx.random.normal(shape) for shape in shapes]
        np.testing.assert_allclose(imported(*inputs)[0], function(*inputs), 1e-5, 1e-5, strict=True)


def test_sizes_that_the_function_refuses_are_refused():
    imported = through_a_file(nn.Conv1d(2, 3, 5), (1, 9, 2))
    for shape in [(1, 9, 3), (1, 4, 2), (9, 2)]:
        with pytest.raises(ValueError, match="no trace takes"):
            imported(mx.ones(shape))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x),
        lambda x: x.sum() if len(x) < 20 else x.max(),
        lambda x: x.sum() * len(x) ** -0.5,
        lambda x: x + mx.array(list(range(len(x)))),
    ],
)
def test_what_cannot_follow_the_sizes_is_refused_when_it_is_exported(function):
    with pytest.raises(ValueError, match="cannot be shapeless"):
        through_a_file(function, (4,))


def gather(table, *indices, axes, sizes):
    moved = np.moveaxis(table, axes, range(len(axes)))[indices]
    return moved.reshape(*indices[0].shape, *sizes)


MEANINGS = {
    "Add": np.add,
    "Multiply": np.multiply,
    "Matmul": np.matmul,
    "Exp": np.exp,
    "Arange": np.arange,
    "Broadcast": np.broadcast_to,
    "Reshape": np.reshape,
    "Transpose": np.transpose,
    "AsType": lambda x, dtype: x.astype(str(dtype).rpartition(".")[2]),
    "Reduce": lambda x, code, axes: {2: np.sum, 5: np.max}[code](x, tuple(axes), keepdims=True),
    "Slice": lambda x, *bounds: x[tuple(map(slice, *bounds))],
    "Gather": lambda *given: gather(*given[:-2], axes=given[-2], sizes=given[-1]),
}


def test_a_callback_gets_primitives_that_compute_the_function():
    weights = mx.random.normal((3, 4))

    def function(x, picks):
        y = mx.exp(x @ weights)[::-1, 1:] * 2 + mx.arange(3)
        return y.T[picks].sum(0), mx.take_along_axis(y, picks[:, None], 1).max()

    x, picks = mx.random.normal((2, 3)), mx.array([2, 0])
    events = []
    mx.export_function(events.append, function, x, picks=picks)
    inputs, keywords, outputs, constants, *primitives = events
    assert keywords == {"type": "keyword_inputs", "keywords": [("picks", inputs["inputs"][1][0])]}
    named = [*zip([name for name, *_ in inputs["inputs"]], (x, picks), strict=True)]
    values = {name: np.array(a) for name, a in named + constants["constants"]}
    for primitive in primitives:
        ((name, shape, dtype),) = primitive["outputs"]
        operands = [values[name] for name, *_ in primitive["inputs"]]
        result = MEANINGS[primitive["name"]](*operands, *primitive["arguments"])
        values[name] = MEANINGS["AsType"](np.asarray(result), dtype)
        assert result.shape == shape
    for (name, *_), expected in zip(outputs["outputs"], function(x, picks), strict=True):
        np.testing.assert_allclose(values[name], expected, 1e-5)


@pytest.mark.parametrize(
    "op",
    [
        lambda m, x: m.arcsinh(m.rsqrt(m.log2(x))) // m.erfinv(x),
        lambda m, x: m.cummax(m.cumsum(x, 1, reverse=True), 0).min(0, True).argmax(1, True),
        lambda m, x: m.conv2d(x, x, (2, 1), 1),
        lambda m, x: (y := x * x, y.__setitem__(slice(1, None), x[:1]))[0],
    ],
)
def test_the_primitives_are_those_of_mlx(mlx, op):
    def primitives(m):
        events = []
        m.export_function(events.append, lambda x: op(m, x), m.ones((2, 3, 3, 2)))
        return [(e["name"], e["arguments"]) for e in events[4:] if e["name"] != "Reshape"]

    assert primitives(mx) == primitives(mlx)


def test_composites_reach_a_callback_as_simpler_ops():
    events = []
    mx.export_function(events.append, attend, mx.ones((1, 3, 8)))
    assert {"Matmul", "Exp", "Cos"} <= {event.get("name") for event in events}
    with pytest.raises(ValueError, match="metadata"):
        mx.export_function(events.append, mx.exp, mx.ones(1), metadata="text")
