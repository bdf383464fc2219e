"""Quantizing, and products with quantized or picked matrices."""

import importlib
import io

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, name_of, sample, to_numpy
from ferrule import nn
from ferrule.utils import tree_flatten

pytestmark = pytest.mark.usefixtures("device")

FORMATS = [
    *[
        {"bits": bits, "group_size": size}
        for bits, size in [(2, 64), (3, 32), (5, 128), (6, 64), (8, 64)]
    ],
    *[{"bits": 4, "group_size": size} for size in (32, 64, 128)],
    *[{"mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4")],
]
FLOATS = (mx.float32, mx.bfloat16, mx.float16)


def label(form):
    return "-".join(map(str, form.values()))


every_format = pytest.mark.parametrize("form", FORMATS, ids=label)
some_formats = pytest.mark.parametrize(
    "form", [{"bits": 4}, {"bits": 3}, {"mode": "mxfp4"}], ids=label
)


def packed(shape, form, dtype=mx.float32):
    """The parts, and their exact values, which test_packed_numbers checks `dequantize` for."""
    parts = mx.quantize(sample(shape, dtype, -1, 1, 5)[0], **form)
    return parts, np.array(mx.dequantize(*parts, **form, dtype=mx.float32), np.float64)


@pytest.mark.heavy
@every_format
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_quantize_gives_the_bytes_of_mlx(mlx, form, dtype):
    values = np.random.default_rng(0).normal(size=(2, 7, 256)).astype(np.float32)
    values[0, 0], values[0, 1], values[0, 2] = 0, 3, abs(values[0, 2]) + 5
    values[1] *= np.logspace(-3, 3, 7)[:, None]
    got = mx.quantize(mx.array(values).astype(dtype), **form)
    want = mlx.quantize(mlx.array(values).astype(getattr(mlx, name_of(dtype))), **form)
    for own, theirs in zip(got, want, strict=True):
        assert (name_of(own.dtype), own.shape) == (name_of(theirs.dtype), theirs.shape)
        np.testing.assert_array_equal(own.view(mx.uint8), np.array(theirs.view(mlx.uint8)))


def check_product(form, dtype, rows, columns, depth):
    parts, w = packed((columns, depth), form, dtype)
    a, x = sample((rows, depth), dtype, -1, 1)
    assert_matches(mx.quantized_matmul(a, *parts, **form), x @ w.T, dtype, 16, depth**0.5)


@some_formats
def test_a_small_product(form):
    check_product(form, mx.bfloat16, 1, 9, 192)
    check_product(form, mx.float32, 5, 9, 64)


@pytest.mark.heavy
@every_format
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_products_of_any_size(form, dtype):
    size = form.get("group_size", 32)
    for rows, columns, groups in [
        (1, 1, 1),
        (1, 203, 35),
        (1, 40, 130),
        (2, 17, 3),
        (2, 33, 75),
        (7, 70, 9),
        (9, 65, 1),
        (40, 130, 13),
        (530, 5, 2),
    ]:
        check_product(form, dtype, rows, columns, groups * size)


@pytest.mark.heavy
@some_formats
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(
    ("left", "right"), [((), ()), ((2, 3), ()), ((2, 1, 3), (4,)), ((0,), ()), ((3,), (2, 1))]
)
def test_batches_broadcast(fusion, form, transpose, left, right):
    parts, w = packed((*right, 64, 128), form)
    w = w.mT if transpose else w
    a, x = sample((*left, w.shape[-2]))
    got = mx.quantized_matmul(a, *parts, transpose=transpose, **form)
    assert_matches(got, x @ w, mx.float32, 16, 32)


@pytest.mark.heavy
@pytest.mark.parametrize("form", [None, {"bits": 4}, {"bits": 5}, {"mode": "nvfp4"}], ids=str)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=name_of)
@pytest.mark.parametrize(
    ("tokens", "rows", "is_sorted"), [(3, 1, False), (70, 1, True), (9, 11, True)]
)
def test_experts_are_picked(fusion, form, dtype, tokens, rows, is_sorted):
    rng = np.random.default_rng(0)
    chosen = np.sort(rng.integers(0, 4, tokens)) if is_sorted else rng.integers(-4, 4, (tokens, 2))
    a, x = sample((tokens, rows, 448) if is_sorted else (tokens, 1, rows, 448), dtype, -1, 1)
    if form:
        parts, w = packed((4, 70, 448), form, dtype)
        got = mx.gather_qmm(
            a, *parts, rhs_indices=mx.array(chosen), sorted_indices=is_sorted, **form
        )
    else:
        weights, w = sample((4, 70, 448), dtype, -1, 1, 1)
        got = mx.gather_mm(a, weights.swapaxes(1, 2), rhs_indices=mx.array(chosen))
    assert_matches(got, x @ w[chosen].mT, dtype, 16, 24)


@pytest.mark.heavy
@pytest.mark.parametrize("tokens", [1, 64])
def test_picking_experts_copies_none(tokens):
    parts = mx.quantize(sample((8, 1024, 512))[0])
    x, chosen = sample((tokens, 1, 1, 512))[0], mx.random.randint(0, 8, (tokens, 4))
    mx.eval(parts, x, chosen)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    y = mx.gather_qmm(x, *parts, rhs_indices=chosen)
    mx.eval(y)
    assert mx.get_peak_memory() - before - y.nbytes < tokens * 4 * parts[0].nbytes / 8 / 2


@pytest.mark.heavy
@some_formats
@pytest.mark.parametrize("picks", [False, True])
def test_transforms_of_products(form, picks):
    parts, _ = packed((3, 32, 64) if picks else (32, 64), form)
    indices = (
        {"lhs_indices": mx.array([1, 1, 0]), "rhs_indices": mx.array([2, 0, 2])} if picks else {}
    )
    inputs = [sample((2, 5, 64))[0], *(parts[1:] if "bits" in form else [])]

    def fast(x, *factors):
        return mx.gather_qmm(x, parts[0], *(factors or parts[1:]), **indices, **form)

    def plain(x, *factors):
        weights = mx.dequantize(parts[0], *(factors or parts[1:]), **form, dtype=mx.float32)
        return (
            x[indices["lhs_indices"]] @ weights[indices["rhs_indices"]].swapaxes(1, 2)
            if picks
            else x @ weights.T
        )

    def results(f):
        file = io.BytesIO()
        mx.export_function(file, f, *inputs)
        file.seek(0)
        return [
            *mx.vjp(f, inputs, [sample(f(*inputs).shape)[0]])[1],
            *mx.jvp(f, inputs, [mx.cos(each) for each in inputs])[1],
            mx.vmap(f)(mx.stack([inputs[0], -inputs[0]])),
            *mx.import_function(file)(*inputs),
        ]

    for got, want in zip(results(fast), results(plain), strict=True):
        assert_matches(got, np.array(want), mx.float32, 64, np.abs(want).max())


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["nvfp4", "mxfp4", "mxfp8"])
def test_both_operands_quantized(mode):
    (x, _), (w, _) = sample((3, 64)), sample((2, 5, 64), seed=1)
    scales = [mx.abs(a).max() if mode == "nvfp4" else None for a in (x, w)]
    parts = [mx.quantize(a, mode=mode, global_scale=g) for a, g in zip((x, w), scales, strict=True)]
    x0, w0 = (
        np.array(mx.dequantize(*p, mode=mode, global_scale=g, dtype=mx.float32), np.float64)
        for p, g in zip(parts, scales, strict=True)
    )
    assert np.abs(x0 - np.array(x)).mean() < 0.3
    options = {"mode": mode, "global_scale_x": scales[0], "global_scale_w": scales[1]}
    for weights in ([w], parts[1]):
        assert_matches(mx.qqmm(x, *weights, **options), x0 @ w0.mT, mx.float32, 16, 64)
        picked = mx.gather_qqmm(x, *weights, rhs_indices=mx.array([1]), **options)
        assert_matches(picked, x0 @ w0[1:].mT, mx.float32, 16, 64)
    gradients = mx.grad(lambda a, b: mx.qqmm(a, b, **options).sum(), (0, 1))(x, w)
    assert_matches(gradients[0], np.broadcast_to(w0.sum((0, 1)), x.shape), mx.float32, 16, 16)
    assert_matches(gradients[1], np.broadcast_to(x0.sum(0), w.shape), mx.float32, 16, 16)


@pytest.mark.heavy
@some_formats
def test_quantized_layers_agree_with_mlx(mlx, form):
    def run(core, layers):
        core.random.seed(0)
        model = layers.Sequential(
            layers.Embedding(7, 64), layers.Linear(64, 64), layers.RMSNorm(64)
        )
        layers.quantize(model, **form)
        table = model.layers[0]
        assert isinstance(table, layers.QuantizedEmbedding)
        assert isinstance(model.layers[1], layers.layers.quantized.QuantizedLinear)
        y = table.as_linear(model(core.array([[1, 6]])))
        trained = [path for path, _ in tree_flatten(model.trainable_parameters())]
        return np.array(y.astype(core.float32)), repr(model), trained

    (got, *own), (want, *theirs) = run(mx, nn), run(mlx, importlib.import_module("mlx.nn"))
    assert own == theirs
    np.testing.assert_allclose(got, want, atol=0.05 if "mode" in form else 1e-5)


@pytest.mark.heavy
def test_a_layer_that_quantizes_its_input_packs_its_weight_for_evaluation():
    model, x = nn.Sequential(nn.Linear(32, 4, bias=False)), sample((2, 32))[0]
    nn.quantize(model, mode="nvfp4", quantize_input=True)
    layer, trained = model.layers[0], model(x)
    assert isinstance(layer, nn.QQLinear) and layer.weight.shape == (4, 32)
    assert_matches(model.eval()(x), to_numpy(trained), mx.float32, 16, 4)
    assert layer.weight.shape == (4, 4) and list(layer.train()) == ["weight"]


def bad_layer():
    nn.quantize(nn.Sequential(nn.Linear(64, 2), nn.Linear(65, 2)))


REFUSED = {
    "group size 64": lambda w, parts: mx.quantize(w[:, :96]),
    "two axes": lambda w, parts: mx.quantize(w[0]),
    "'fp3'": lambda w, parts: mx.quantize(w, mode="fp3"),
    "not 64 and 7": lambda w, parts: mx.quantize(w, bits=7),
    "scales of shape": lambda w, parts: mx.quantized_matmul(w, *parts, group_size=32),
    "last axis of 128": lambda w, parts: mx.quantized_matmul(w.T, *parts),
    "biases": lambda w, parts: mx.quantized_matmul(w, *parts[:2]),
    "integers": lambda w, parts: mx.gather_qmm(w, *parts, rhs_indices=w),
    "needs its scales": lambda w, parts: mx.qqmm(w, parts[0]),
    "layers.1": lambda w, parts: bad_layer(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_calls_are_refused(cause):
    w = mx.ones((2, 128))
    with pytest.raises(ValueError, match=cause):
        REFUSED[cause](w, mx.quantize(w))


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
def test_a_nan_among_the_weights_never_passes_for_a_number(mode, dtype, rows):
    w = mx.ones((2, 64), dtype)
    w[0, 3] = float("nan")
    y = mx.quantized_matmul(mx.ones((rows, 64), dtype), *mx.quantize(w, mode=mode), mode=mode)
    assert mx.isfinite(y).tolist() == [[False, True]] * rows
