"""Programs that between them make every kind of kernel. Their results are never read."""

import copy
import importlib
from functools import partial

import ferrule
import ferrule.core as mx
from ferrule import nn
from ferrule.selftest import kernels
from ferrule.utils import tree_map
from model_cases import ARCHITECTURES

FLOATS = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}


def stored(*shapes, dtype):
    arrays = [mx.zeros(shape, dtype) for shape in shapes]
    mx.eval(arrays)
    return arrays


def run_with_gradients(function, *operands):
    mx.eval(function(*operands))
    gradient = mx.grad(lambda *given: (function(*given) ** 2).sum(), range(len(operands)))
    mx.eval(gradient(*operands))


def op_table():
    for case in importlib.import_module("test_ops").CASES:
        mx.eval([case.run(mx, *stored(*case.shapes, dtype=dtype)) for dtype in case.dtypes])


def selftest(dtype):
    for case in kernels.CASES:
        if dtype in case.dtypes:
            mx.eval(case.function(*stored(*case.shapes, dtype=dtype)))


def products(dtype):
    for m, k, n in [(1, 4096, 4096), (2048, 1024, 4096), (64, 65536, 4), (4099, 77, 131)]:
        x, w, bias = stored((m, k), (n, k), (n,), dtype=dtype)
        run_with_gradients(lambda x, w, bias: nn.gelu(x @ w.T + bias), x, w, bias)
        mx.eval(mx.logsumexp(mx.tanh(x) @ w.T, axis=1))


def quantized(dtype, **form):
    parts = mx.quantize(*stored((8, 1024, 2048), dtype=dtype), **form)
    first = [part[0] for part in parts]
    mx.eval(parts, first)
    for rows in (1, 16, 1024):
        (x,), (experts,) = stored((rows, 2048), dtype=dtype), stored((rows, 2), dtype=mx.uint32)
        dense = partial(mx.quantized_matmul, **form)
        picked = partial(mx.gather_qmm, rhs_indices=experts, **form)
        mx.eval(dense(x, *first), picked(x[:, None, None], *parts))
    run_with_gradients(lambda x: dense(x, *first), x)
    run_with_gradients(lambda x: picked(x[:, None, None], *parts), x)


def attention(dtype, size):
    attend = partial(mx.fast.scaled_dot_product_attention, scale=0.1)
    shapes = (2, 32, 2048, size), (2, 8, 2048, size), (2, 8, 2048, size), (2048, 2048)
    q, k, v, bias = stored(*shapes, dtype=dtype)
    run_with_gradients(partial(attend, mask="causal"), q, k, v)
    mx.eval(
        attend(q, k, v, mask=bias), attend(q[:, :, :1], k, v), attend(q[:1, :8, :1], k[:1], v[:1])
    )


def model(name):
    """A prompt, and steps of one sequence and of a batch."""
    ferrule.stand_in_for_mlx()
    architecture = ARCHITECTURES[name]
    config = copy.deepcopy(architecture.config)
    text = config.get("text_config", config)
    text["num_hidden_layers"] = text.get(
        "full_attention_interval", text.get("sliding_window_pattern", 2)
    )
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    net = module.Model(module.ModelArgs.from_dict(config))
    net.set_dtype(mx.bfloat16)
    if architecture.bits < 16:
        nn.quantize(net, bits=architecture.bits, mode=architecture.mode)
    net.update(tree_map(mx.zeros_like, net.parameters()))
    mx.eval(net.eval().parameters())
    for batch, prompt in [(1, 1024), (16, 1)]:
        cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(net)
        for length in (prompt, 1):
            mx.eval(net(*stored((batch, length), dtype=mx.int32), cache=cache))


FORMS = {"4": {"bits": 4}, "6": {"bits": 6}, "8": {"bits": 8}, "mxfp4": {"mode": "mxfp4"}}
WORKLOADS = {"ops": op_table}
for label, kind in FLOATS.items():
    WORKLOADS[f"selftest-{label}"] = partial(selftest, kind)
    WORKLOADS[f"products-{label}"] = partial(products, kind)
    WORKLOADS |= {f"quantized-{n}-{label}": partial(quantized, kind, **f) for n, f in FORMS.items()}
    WORKLOADS |= {f"attention-{n}-{label}": partial(attention, kind, n) for n in (64, 128, 256)}
WORKLOADS |= {name: partial(model, name) for name in ARCHITECTURES}
