"""Times mlx-lm, as it is, on language models with seeded weights, against the hardware's limit.

    models.py --device gpu llama-8b-4bit qwen3_moe-4bit
    models.py --package mlx --prompt 32 --context 32 smollm2

Each cell is tokens a second, and in brackets the share of the limit. A prompt's limit is the
arithmetic of its weights, without attention and the head, at the rate of a large matmul. A decode
step's limit is reading the weights that it uses and the KV cache, at the bandwidth of a copy.
MLX runs with MLX_DISABLE_COMPILE=1.
"""

import argparse
import copy
import importlib
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import peers
from model_cases import ARCHITECTURES, Architecture

BATCH = 16
SHORT_PROMPT = 32
PROMPT_CHUNK = 2048
WARM_STEPS = 10
TIMED_STEPS = 30


def best_seconds(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def ceilings(mx: Any, device: str) -> tuple[float, float]:
    """A copy's bytes a second, read and written, and a bfloat16 matmul's operations a second."""
    size, side = (1 << 29, 8192) if device == "gpu" else (1 << 26, 1024)
    x, a = mx.ones(size), mx.random.normal((side, side)).astype(mx.bfloat16)
    mx.eval(x, a)
    return (
        2 * x.nbytes / best_seconds(lambda: mx.eval(-x), 5),
        2 * side**3 / best_seconds(lambda: mx.eval(a @ a), 5),
    )


def is_expert(path: str) -> bool:
    return "switch_mlp" in path or ".experts." in path


def is_embedding(path: str) -> bool:
    return "embed_tokens" in path or "embeddings" in path


class LanguageModel:
    """A model of mlx-lm, and the least that its steps must read and compute."""

    def __init__(self, architecture: Architecture, layers: int | None) -> None:
        self.mx, nn, utils = map(importlib.import_module, ("mlx.core", "mlx.nn", "mlx.utils"))
        self.flatten = utils.tree_flatten
        config = copy.deepcopy(architecture.config)
        self.sizes = config.get("text_config", config)
        self.sizes["num_hidden_layers"] = layers or self.sizes["num_hidden_layers"]
        module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
        self.mx.random.seed(0)
        self.model = module.Model(module.ModelArgs.from_dict(config))
        self._seed_routers()
        self.model.set_dtype(self.mx.bfloat16)
        self.model.eval()
        self.counts = {path: w.size for path, w in self.flatten(self.model.parameters())}
        if architecture.bits < 16:
            size = 64 if architecture.mode == "affine" else 32
            nn.quantize(self.model, size, architecture.bits, mode=architecture.mode)
        self.weights = dict(self.flatten(self.model.parameters()))
        for weight in self.weights.values():
            self.mx.eval(weight)
        experts = max((len(w) for path, w in self.weights.items() if is_expert(path)), default=1)
        self.picked = self.sizes.get("num_experts_per_tok", 1) / experts

    def _seed_routers(self) -> None:
        """Some start as zeros, which would send every token to the same experts."""
        for path, module in self.model.named_modules():
            if path.endswith(".gate"):
                shape = module.weight.shape
                module.weight = self.mx.random.normal(shape) * shape[-1] ** -0.5

    def step_bytes(self, batch: int) -> float:
        """The tokens of a batch are taken to pick their experts evenly and independently."""
        has_head = any("lm_head" in path for path in self.weights)
        used = 1 - (1 - self.picked) ** batch
        return float(
            sum(
                w.nbytes * (used if is_expert(path) else 1)
                for path, w in self.weights.items()
                if not (has_head and is_embedding(path))
            )
        )

    def token_flops(self) -> float:
        return 2.0 * float(
            sum(
                count * (self.picked if is_expert(path) else 1)
                for path, count in self.counts.items()
                if not is_embedding(path) and "lm_head" not in path
            )
        )

    def read_prompt(self, batch: int, length: int) -> tuple[Any, Any]:
        """Gives the cache, and the last tokens."""
        cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(self.model)
        tokens = self.mx.random.randint(0, self.sizes["vocab_size"], (batch, length))
        for start in range(0, length, PROMPT_CHUNK):
            self.model(tokens[:, start : start + PROMPT_CHUNK], cache=cache)
            self.mx.eval([layer.state for layer in cache])
        return cache, tokens[:, -1:]

    def next_tokens(self, tokens: Any, cache: Any) -> Any:
        return self.model(tokens, cache=cache)[:, -1].argmax(-1)[:, None]

    def decode(self, batch: int, context: int) -> tuple[float, float]:
        """Gives a step's seconds, and the bytes that it must read."""
        cache, tokens = self.read_prompt(batch, context)
        states = self.flatten([layer.state for layer in cache])
        held = sum(state.nbytes for _, state in states if isinstance(state, self.mx.array))
        arrivals = []
        for _ in range(WARM_STEPS + TIMED_STEPS):
            tokens, last = self.next_tokens(tokens, cache), tokens
            self.mx.async_eval(tokens)
            self.mx.eval(last)
            arrivals.append(time.perf_counter())
        seconds = (arrivals[-1] - arrivals[WARM_STEPS - 1]) / TIMED_STEPS
        return seconds, self.step_bytes(batch) + held


def print_cell(tokens: int, seconds: float, least_seconds: float) -> None:
    print(f"{tokens / seconds:,.0f} ({least_seconds / seconds:.0%})".rjust(16), end="", flush=True)


def measure(options: argparse.Namespace) -> None:
    if options.package == "ferrule":
        importlib.import_module("ferrule").stand_in_for_mlx()
    mx = importlib.import_module("mlx.core")
    mx.set_default_device(getattr(mx, options.device))
    bandwidth, rate = ceilings(mx, options.device)
    model = LanguageModel(ARCHITECTURES[options.child], options.layers)
    for batch, context in ((1, SHORT_PROMPT), (BATCH, SHORT_PROMPT), (1, options.context)):
        seconds, size_bytes = model.decode(batch, context)
        print_cell(batch, seconds, size_bytes / bandwidth)
    seconds = best_seconds(partial(model.read_prompt, 1, options.prompt), 3)
    print_cell(options.prompt, seconds, options.prompt * model.token_flops() / rate)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"by default all: {', '.join(ARCHITECTURES)}")
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--package", choices=["ferrule", "mlx"], default="ferrule")
    add("--layers", type=int, help="fewer layers, for a small machine")
    add("--prompt", type=int, default=2048, help="tokens")
    add("--context", type=int, default=8192, help="tokens before the third column's steps")
    add("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        measure(options)
        return
    if unknown := set(options.models) - set(ARCHITECTURES):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    titles = ("decode", f"batch of {BATCH}", f"after {options.context:,}", "prompt")
    print(f"{options.package:20}" + "".join(title.rjust(16) for title in titles))
    for name in options.models or ARCHITECTURES:
        print(f"{name:20}", end="", flush=True)
        status = subprocess.call(
            [sys.executable, __file__, *sys.argv[1:], "--child", name],
            env=peers.environment(options.package) | {"MLX_DISABLE_COMPILE": "1"},
        )
        print("  failed" if status else "")


if __name__ == "__main__":
    main()
