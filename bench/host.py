"""Times the host's own work: nodes, decode steps, compiled calls, optimizers and the import.

    host.py [nodes] [decoding] [calls] [training]

Nodes and the import are timed beside MLX, and a node's time includes freeing it. The rest runs on
the default device, with arrays so small that it has next to nothing to do. Decoding goes through
mlx-lm, with the real models' numbers of layers. Each figure is the least of several tries.
"""

import importlib
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import ferrule
import ferrule.core as mx
from ferrule import nn, optimizers
from ferrule.utils import tree_flatten

MODULES = ("ferrule.core", "mlx.core")
CALLS = ("x + x", "x * 2.0", "mx.exp(x)", "x @ x", "x.sum(-1)", "x.reshape(64)", "x.T", "x[2:5]")
COUNT = 5_000
NARROW = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 1024,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 4096,
}
EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
# Each with its kind, its layers, whether it has 4 bits, and the rest of its configuration.
MODELS: dict[str, tuple[str, int, bool, dict[str, Any]]] = {
    "qwen3-0.6b": ("qwen3", 28, False, NARROW),
    "llama-8b-4bit": ("llama", 32, True, NARROW),
    "qwen3_moe-4bit": ("qwen3_moe", 48, True, NARROW | EXPERTS),
}


def node_nanoseconds(call: str) -> list[float]:
    timers = []
    for package in map(importlib.import_module, MODULES):
        x = package.ones((8, 8))
        package.eval(x)
        timers.append(timeit.Timer(call, globals={"mx": package, "x": x}))
    tries = [[timer.timeit(COUNT) for timer in timers] for _ in range(20)]
    return [min(seconds) / COUNT * 1e9 for seconds in zip(*tries, strict=True)]


def import_milliseconds(module: str) -> float:
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return 1e3 * min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def time_nodes() -> None:
    print(f"{'':28}{'ferrule':>10}{'mlx':>10}{'ratio':>10}")
    rows = {f"{call}, ns": node_nanoseconds(call) for call in CALLS}
    rows["import, ms"] = [import_milliseconds(each) for each in MODULES]
    for name, (ours, theirs) in rows.items():
        print(f"{name:28}{ours:10.0f}{theirs:10.0f}{ours / theirs:10.2f}")


def report(name: str, build: Callable[[], Any], evaluate: Callable[[Any], None] = mx.eval) -> None:
    building, evaluating = [], []
    for _ in range(60):
        start = time.perf_counter()
        arrays = build()
        built = time.perf_counter()
        evaluate(arrays)
        evaluating.append(time.perf_counter() - built)
        building.append(built - start)
        mx.synchronize()
    print(f"{name:28}{1e6 * min(building):10.1f}{1e6 * min(evaluating):10.1f}", flush=True)


def decoder(kind: str, layers: int, is_quantized: bool, sizes: dict[str, Any]) -> Callable[[], Any]:
    module = importlib.import_module(f"mlx_lm.models.{kind}")
    configuration = {"model_type": kind, "num_hidden_layers": layers, **sizes}
    model = module.Model(module.ModelArgs.from_dict(configuration))
    model.set_dtype(mx.bfloat16)
    if is_quantized:
        nn.quantize(model, bits=4)
    model.eval()
    mx.eval(model.parameters())
    cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)
    tokens = mx.array([[1, 2, 3]])

    def step() -> mx.array:
        nonlocal tokens
        logits: mx.array = model(tokens, cache=cache)
        tokens = logits[:, -1].argmax(-1)[:, None]
        return tokens

    return step


def time_decoding() -> None:
    ferrule.stand_in_for_mlx()
    print(f"{'a decode step, us':28}{'building':>10}{'async':>10}")
    for name, model in MODELS.items():
        report(name, decoder(*model), mx.async_eval)


def chain(x: mx.array) -> mx.array:
    for _ in range(500):
        x = mx.tanh(x * 1.01) + x
    return x


def report_transforms(name: str, function: Callable[[mx.array], mx.array], x: mx.array) -> None:
    gradient = mx.grad(lambda x: function(x).sum())
    report(name, lambda: function(x))
    report(f"{name}, under grad", lambda: gradient(x))
    report(f"{name}, under vmap", lambda: mx.vmap(function)(x))


def time_calls() -> None:
    x = mx.linspace(0, 1, 8)
    mx.eval(x)
    print(f"{'1,500 tiny ops, us':28}{'building':>10}{'eval':>10}")
    for name, function in {"plain": chain, "compiled": mx.compile(chain)}.items():
        report_transforms(name, function, x)


def time_training() -> None:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(100)))
    x = mx.ones((2, 4))
    mx.eval(model.parameters(), x)
    differentiate = nn.value_and_grad(model, lambda: model(x).sum())
    gradients = differentiate()[1]
    mx.eval(gradients)
    optimizer = optimizers.AdamW(1e-3)

    def update() -> Any:
        optimizer.update(model, gradients)
        return model.state, optimizer.state

    print(f"{'200 parameters, us':28}{'building':>10}{'eval':>10}")
    report("value_and_grad", differentiate)
    report("AdamW", update)
    report("tree_flatten", lambda: tree_flatten(gradients))


def main() -> None:
    parts = {
        "nodes": time_nodes,
        "calls": time_calls,
        "training": time_training,
        "decoding": time_decoding,
    }
    for name in sys.argv[1:] or parts:
        if name == "decoding" and "mlx.core" in sys.modules:  # ferrule could not stand in for it.
            subprocess.run([sys.executable, __file__, name], check=True)
        else:
            parts[name]()


if __name__ == "__main__":
    main()
