"""Layers in 16 bits against float64 NumPy, and what they must not lose."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, sample, to_numpy
from ferrule import nn
from ferrule.utils import tree_flatten

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]
narrow = pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)


@narrow
@pytest.mark.parametrize(
    ("make", "shape", "axes"),
    [
        (lambda: nn.BatchNorm(6), (3, 7, 6), (0, 1)),
        (lambda: nn.InstanceNorm(6, affine=True), (3, 7, 6), (1,)),
        (lambda: nn.GroupNorm(2, 6), (3, 7, 3, 2), (1, 2)),
        (lambda: nn.GroupNorm(2, 6, pytorch_compatible=True), (3, 7, 2, 3), (1, 3)),
    ],
)
def test_norms_are_rounded_once(make, shape, axes, dtype):
    (x, values), (weight, scales), (bias, shifts) = (
        sample((3, 7, 6), dtype, -500, 2000),
        sample(6, dtype, seed=1),
        sample(6, dtype, seed=2),
    )
    grouped = values.reshape(shape)
    centred = grouped - grouped.mean(axes, keepdims=True)
    want = (centred / grouped.std(axes, keepdims=True)).reshape(x.shape) * scales + shifts
    got = make().update({"weight": weight, "bias": bias})(x)
    assert got.dtype == dtype
    np.testing.assert_allclose(to_numpy(got), want, rtol=0.51 * mx.finfo(dtype).eps, atol=1e-5)


@narrow
def test_running_statistics_neither_stall_nor_overflow(dtype):
    layer = nn.BatchNorm(1, momentum=0.001)
    layer.set_dtype(dtype)
    layer.running_mean += 1000
    x = mx.array([[-8192], [10240]], dtype)
    for _ in range(50):
        layer(x)
    share = 1 - 0.999**50
    assert layer.running_mean.item() == pytest.approx(1000 + 24 * share, abs=0.01)
    assert layer.running_var.item() == pytest.approx(1 + (2 * 9216**2 - 1) * share, rel=1e-4)
    assert layer.eval()(x).dtype == dtype


@narrow
def test_dropout_scales_by_the_true_factor_and_drops_infinities(dtype):
    x, values = sample(500, dtype, 1, 2)
    y = nn.Dropout(0.1)(x)
    assert_matches(y, np.where(to_numpy(y) == 0, 0, values / 0.9), dtype)
    assert set(nn.Dropout(0.5)(mx.full(99, -np.inf, dtype)).tolist()) == {0, -np.inf}


def test_a_maximum_of_hundreds_of_windows_gets_all_their_gradients():
    x = mx.zeros((1, 35, 35, 1), mx.bfloat16)
    x[0, 17, 17] = 1
    assert mx.grad(lambda x: nn.MaxPool2d(18, 1)(x).sum())(x)[0, 17, 17].item() == 18 * 18


@narrow
def test_recurrent_states_that_change_slowly(dtype):
    x, one, kept = mx.zeros((100, 1), dtype), mx.ones(1, dtype), 1 / (1 + np.exp(-8.5))
    lstm, gru = (kind(1, 1).apply(lambda w: mx.zeros(w.shape, dtype)) for kind in (nn.LSTM, nn.GRU))
    lstm.bias[1] = gru.b[1] = 8.5
    for states in (lstm(x, one, one)[1], gru(x, one)):
        assert_matches(states[:, 0], kept ** np.arange(1, 101), dtype, ulps=1)


def test_alibi_takes_a_mask_of_bools():
    scores = nn.ALiBi()(mx.zeros((1, 1, 2, 2), mx.bfloat16), mask=mx.tri(2, dtype=mx.bool_))
    assert_matches(scores[0, 0], [[0, -np.inf], [-(2**-8), 0]], mx.bfloat16)


def test_a_layer_that_is_quantized_for_eval_trains_on_from_its_full_weight():
    layer, other = nn.QQLinear(32, 4), nn.QQLinear(32, 4).eval()
    full = to_numpy(layer.weight)
    assert list(layer.eval()) == ["weight", "scales"]
    assert_matches(layer.train().weight, full, mx.float32)
    loaded = mx.dequantize(other.weight, other.scales, mode="nvfp4")
    assert mx.array_equal(layer.eval().update(other.parameters()).train().weight, loaded)


def test_layers_in_tuples_are_trained_saved_and_set_to_eval():
    model = nn.Module()
    model.sizes = (1, 2)
    model.blocks = [(nn.Linear(1, 1, bias=False), nn.Dropout())]
    model.heads = (nn.Linear(1, 1, bias=False),)
    paths = [path for path, _ in tree_flatten(model.eval().trainable_parameters())]
    assert paths == ["blocks.0.0.weight", "heads.0.weight"]
    assert not model.blocks[0][1].training and model.sizes == (1, 2)
