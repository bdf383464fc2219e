"""Times mlx-lm, as it is, on ferrule and on a peer, with a real architecture and seeded weights.

    mlx_lm_speed.py --device cpu --peer mlx smollm2-shape
    mlx_lm_speed.py --device gpu --peer transformers --prompt 4096 llama-8b-shape

It prints tokens a second for a prompt and for decoding after a short one. For ferrule it adds how
fast decoding reads the weights, as a share of the bandwidth of a copy. MLX runs with
MLX_DISABLE_COMPILE=1. PEER_PYTHON names the interpreter that has transformers.
"""

import argparse
import importlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import peers
from generation_cases import SHAPES, tokens_per_second

SHORT_PROMPT = 16


def best_seconds(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def rates(
    arrivals: Callable[[int, int], list[float]], options: argparse.Namespace
) -> tuple[float, float]:
    """Of a prompt, up to its first token, and of decoding. `arrivals` takes both their lengths."""
    waits = []
    for _ in range(options.repeats + 1):
        start = time.perf_counter()
        waits.append(arrivals(options.prompt, 1)[0] - start)
    decode = tokens_per_second(lambda: arrivals(SHORT_PROMPT, options.tokens), options.repeats)
    return options.prompt / min(waits[1:]), decode


def copy_bandwidth(mx: Any, device: str) -> float:
    """Bytes read and written a second."""
    x = mx.ones(1 << (29 if device == "gpu" else 26))
    mx.eval(x)
    return float(2 * x.nbytes / best_seconds(lambda: mx.eval(-x), 5))


def run_mlx_lm(options: argparse.Namespace) -> None:
    if options.child == "ferrule":
        importlib.import_module("ferrule").stand_in_for_mlx()
    mx, nn, utils = map(importlib.import_module, ("mlx.core", "mlx.nn", "mlx.utils"))
    mx.set_default_device(getattr(mx, options.device))
    generate_step = importlib.import_module("mlx_lm.generate").generate_step
    config = {"rms_norm_eps": 1e-6} | SHAPES[options.shape]
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    bandwidth = copy_bandwidth(mx, options.device) if options.child == "ferrule" else None

    def measure(bits: int) -> list[Any]:
        model = module.Model(module.ModelArgs.from_dict(config))
        model.set_dtype(mx.bfloat16)
        if bits < 16:
            nn.quantize(model, bits=bits)
        weights = utils.tree_flatten(model.parameters())
        for _, weight in weights:
            mx.eval(weight)

        def arrivals(length: int, count: int) -> list[float]:
            steps = generate_step(mx.arange(length), model, max_tokens=count)
            return [time.perf_counter() for _ in steps]

        prompt, decode = rates(arrivals, options)
        # Of a table that is not also the head, a step reads one row.
        is_tied = config["tie_word_embeddings"]
        read = sum(w.nbytes for path, w in weights if is_tied or "embed_tokens" not in path)
        return [bits, prompt, decode, bandwidth and read * decode / bandwidth]

    for bits in options.bits:
        print(json.dumps(measure(bits)), flush=True)


def run_transformers(options: argparse.Namespace) -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**SHAPES[options.shape])
    with torch.device(options.device.replace("gpu", "cuda")), torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

        def arrivals(length: int, count: int) -> list[float]:
            tokens, cache, times = torch.arange(length)[None], None, []
            for _ in range(count):
                result = model(tokens, past_key_values=cache, logits_to_keep=1)
                tokens, cache = result.logits.argmax(-1), result.past_key_values
                tokens.item()
                times.append(time.perf_counter())
            return times

        prompt, decode = rates(arrivals, options)
    print(json.dumps([16, prompt, decode, None]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("shape", choices=[name for name in SHAPES if name != "gpt2-shape"])
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--peer", choices=["mlx", "transformers"])
    add("--bits", type=lambda text: list(map(int, text.split(","))), default=[16, 4], help="16,4")
    add("--prompt", type=int, default=128, help="tokens")
    add("--tokens", type=int, default=32, help="to decode")
    add("--repeats", type=int, default=3)
    add("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        (run_transformers if options.child == "transformers" else run_mlx_lm)(options)
        return
    print(f"{'tokens/s':14}{'bits':>5}{'prompt':>10}{'decode':>10}{'of a copy':>11}")
    for name in filter(None, ("ferrule", options.peer)):
        interpreter = peers.interpreter(name) if name == "transformers" else sys.executable
        printed = subprocess.check_output(
            [interpreter, __file__, *sys.argv[1:], "--child", name],
            env=peers.environment(name) | {"MLX_DISABLE_COMPILE": "1"},
        )
        for bits, prompt, decode, share in map(json.loads, printed.splitlines()):
            print(
                f"{name:14}{bits:5}{prompt:10.1f}{decode:10.2f}"
                + (f"{share:11.0%}" if share else "")
            )


if __name__ == "__main__":
    main()
