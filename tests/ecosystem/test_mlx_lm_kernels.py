"""mlx-lm's own Metal kernels and the models that need them, beside their plain forms.

MLX cannot run these off a Mac, so the plain forms are mlx-lm's or NumPy's.
"""

import importlib
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm import kernels
from mlx_lm.models import bitlinear_layers, bitnet, muse_spark
from mlx_lm.models.cache import make_prompt_cache


@pytest.fixture(autouse=True, params=[kind for kind in (mx.cpu, mx.gpu) if mx.is_available(kind)])
def device(request):
    mx.random.seed(0)
    with mx.stream(request.param):
        yield


def as_on_a_mac():
    """mlx-lm makes and calls most of its kernels only there."""
    return (
        mock.patch.object(mx.metal, "is_available", lambda: True),
        mock.patch.object(mx, "default_device", lambda: mx.gpu),
    )


def with_kernels(name):
    spec = importlib.util.find_spec(f"mlx_lm.{name}")
    module = importlib.util.module_from_spec(spec)
    available, on_gpu = as_on_a_mac()
    with available, on_gpu:
        spec.loader.exec_module(module)
    return module


def normal(*shape):
    return mx.random.normal(shape)


def rms(x, weight=1):
    return x * mx.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def assert_close(got, want, tolerance=2e-5):
    for ours, plain in zip(got, want, strict=True):
        ours, plain = (np.array(array.astype(mx.float32)) for array in (ours, plain))
        np.testing.assert_allclose(ours, plain, 0, tolerance * np.abs(plain).max(), strict=True)


@pytest.mark.parametrize("variant", ["", "_unpacked", "_xtree", "masked", "gates", "both"])
def test_gated_delta(variant):
    module = with_kernels("models.gated_delta")
    q, k = normal(2, 5, 2, 128), normal(2, 5, 2, 128) / 11
    g = mx.sigmoid(normal(2, 5, 4, 128) if variant in ("gates", "both") else normal(2, 5, 4))
    mask = mx.arange(5) < mx.array([[5], [3]]) if variant in ("masked", "both") else None
    operands = (
        q,
        k,
        normal(2, 5, 4, 64),
        g,
        mx.sigmoid(normal(2, 5, 4)),
        normal(2, 4, 64, 128),
        mask,
    )
    kernel = getattr(module, "gated_delta_kernel" + variant * variant.startswith("_"))
    (y, state), (plain_y, plain_state) = kernel(*operands), module.gated_delta_ops(*operands)
    kept = 1 if mask is None else mask[..., None, None]
    assert_close([y * kept, state], [plain_y * kept, plain_state])


def test_ssm():
    module = with_kernels("models.ssm")
    shapes = [(2, 1, 4, 24), (4,), (2, 1, 2, 64), (2, 1, 2, 64), (4,), (2, 1, 4), (4,)]
    operands = [*(normal(*shape) for shape in shapes), normal(2, 4, 24, 64), (0.001, 100.0)]
    assert_close(module.ssm_update_kernel(*operands), module.ssm_attn(*operands))


def test_wkv7():
    module = with_kernels("models.rwkv7")
    operands, state = [normal(2, 3, 2, 64) / 4 for _ in range(6)], normal(2, 2, 64, 64)
    got, ys = module.wkv7_kernel(*operands, state), []
    for turn in range(3):
        y, state = module._wkv7_step_ops(*(x[:, turn] for x in operands), state)
        ys.append(y[..., 0])
    assert_close(got, [mx.stack(ys, 1), state])


def test_attention_residuals_and_sinkhorn():
    kimi, deepseek = with_kernels("models.kimi_k3"), with_kernels("models.deepseek_v41")
    blocks = SimpleNamespace(raw=normal(3, 2, 5, 300), inv_rms=mx.sigmoid(normal(3, 2, 5)))
    operands, matrices = (
        (blocks, normal(2, 5, 300), normal(300) / 17, 1e-5),
        normal(300, 4, 4).exp(),
    )

    def results():
        balanced = deepseek._sinkhorn(matrices, iters=5, eps=mx.array([1e-6]))
        return kimi._attn_res_mix(*operands), balanced

    with as_on_a_mac()[1]:
        got = results()
    kimi._attn_res_kernel = deepseek._sinkhorn_kernel = None
    assert_close(got, results())


@pytest.mark.parametrize("name", ["kl", "js"])
def test_divergences(name):
    module = with_kernels("tuner.losses")
    loss, q, p = getattr(module, f"{name}_div_loss"), normal(3, 9001), normal(3, 9001)
    results = []
    for has_metal in (True, False):
        module.can_run_metal = lambda answer=has_metal: answer
        results.append([loss(q, p), mx.grad(lambda x: loss(x, p).sum())(q)])
    assert_close(*results, 1e-4)


def plain_routing(logits, bias, *, top_k, multiplier, score_eps, route_scale):
    scores = mx.sigmoid(logits * multiplier)
    picks = mx.argsort(-(scores + bias))[..., :top_k]
    weights = mx.take_along_axis(scores, picks, -1)
    return picks, weights / (weights.sum(-1, keepdims=True) + score_eps) * route_scale


def test_the_kernels_of_muse_spark():
    routing = {"top_k": 4, "multiplier": 0.5, "score_eps": 1e-6, "route_scale": 2.0}
    logits, bias = normal(2, 9, 70), normal(70) / 9
    assert_close(
        kernels.expert_routing(logits, bias, **routing), plain_routing(logits, bias, **routing)
    )

    norm = nn.RMSNorm(1500)
    branch, stream = normal(2, 3, 1500), normal(2, 3, 1500)
    alpha, beta, post, norm.weight = normal(4, 1500)
    gates = {"alpha": alpha, "beta": beta, "post_weight": post, "post_eps": 1e-5}
    summed = alpha * stream + beta * rms(branch * post)
    got = kernels.norm_add_norm(branch, stream, **gates, next_norm=norm)
    assert_close(got, [summed, norm(summed)])
    assert_close(kernels.norm_add_norm(branch, stream, **gates, next_norm=None)[:1], [summed])
    assert_close([kernels.pre_norm(stream, norm, dtype=mx.float32)], [norm(stream)])

    weights = normal(2, 3)
    got = kernels.post_expert_norm_combine(branch, weights, norm_weight=post, eps=1e-5)
    assert_close([got], [(rms(branch * post) * weights[..., None]).sum(-2)])

    heads = {"n_heads": 4, "n_kv_heads": 2, "head_dim": 48, "eps": 1e-5, "query_scale": 3.0}
    joined = normal(2, 5, 12, 48)
    q, k, flat = 3 * rms(joined[:, :, :4]), rms(joined[:, :, 4:6]), joined.flatten(2)
    assert_close(kernels.qk_norm(flat, **heads), [q, k])
    rope = nn.RoPE(48, traditional=True, base=500)
    turned = [rope(x.swapaxes(1, 2), offset=7).swapaxes(1, 2) for x in (q, k)]
    assert_close(kernels.qk_norm_rope(flat, **heads, rope_base=500, offset=7), turned)

    gate = normal(2, 5, 4 * 48)
    got = kernels.rms_norm_sigmoid_gate(q.swapaxes(1, 2), gate, eps=1e-5)
    assert_close([got], [rms(q).flatten(2) * mx.sigmoid(gate)])


def logits_in_steps(model, tokens):
    cache = make_prompt_cache(model)
    parts = tokens[:, :-2], tokens[:, -2:-1], tokens[:, -1:]
    return mx.concatenate([model(part, cache=cache) for part in parts], 1)


SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 2, "vocab_size": 99, "rms_norm_eps": 1e-5}


def test_bitnet():
    model = bitnet.Model(bitnet.ModelArgs("bitnet", intermediate_size=256, **SIZES))
    for layer in model.modules():
        if isinstance(layer, bitlinear_layers.BitLinear):
            codes = mx.random.randint(0, 3, (4, *layer.weight.shape))
            layer.weight = sum(codes[i] << 2 * i for i in range(4)).astype(mx.uint8)
            layer.weight_scale, layer._plain = mx.array([0.1]), 0.1 * (codes.flatten(0, 1) - 1)
    tokens = mx.random.randint(0, 99, (2, 9))
    got = logits_in_steps(model, tokens)
    with mock.patch.object(bitlinear_layers.BitLinear, "__call__", lambda own, x: x @ own._plain.T):
        assert_close([got], [model(tokens)], 1e-4)


def test_muse_spark():
    text = SIZES | {
        "head_dim": 32,
        "post_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 1e4},
        "layer_rope_theta": [1e4, 0],
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 4,
        "final_logit_softcapping": 20.0,
        "output_multiplier": 1.0,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "moe_hidden_size": 64,
        "moe_intermediate_size": 64,
    }
    model = muse_spark.Model(muse_spark.ModelArgs("muse_spark", text))
    tokens = mx.random.randint(0, 99, (2, 9))
    got = logits_in_steps(model, tokens)
    with mx.stream(mx.cpu):
        assert_close([got], [model(tokens)], 1e-4)
