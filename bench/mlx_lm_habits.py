"""Measures what mlx-lm's habits cost: starting up, long generations, and clearing the cache.

    mlx_lm_habits.py --device cpu|gpu [--model NAME_OR_FOLDER]

With a model, it times a process from its start to its first token, on ferrule and on MLX, which
runs with MLX_DISABLE_COMPILE=1.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import ferrule
import ferrule.core as mx
from generation_cases import SHAPES
from models import best_seconds


def start_up(model: str) -> None:
    generate = ["-m", "mlx_lm", "generate", "--model", model, "--prompt", "Hello", "-m", "1"]
    environment = os.environ | {"MLX_DISABLE_COMPILE": "1", "HF_HUB_OFFLINE": "1"}

    def seconds(*runner: str) -> float:
        command = [sys.executable, *runner, *generate]
        return best_seconds(lambda: subprocess.check_output(command, env=environment), 3)

    print(
        f"to the first token: {seconds('-m', 'ferrule', 'run'):.2f} s, and {seconds():.2f} s on MLX"
    )


def long_generation() -> None:
    ferrule.stand_in_for_mlx()
    llama = importlib.import_module("mlx_lm.models.llama")
    generate_step = importlib.import_module("mlx_lm.generate").generate_step
    config = SHAPES["smollm2-shape"] | {"num_hidden_layers": 2, "vocab_size": 1024}
    model = llama.Model(llama.ModelArgs.from_dict(config))
    most_cached = 0
    for count, _ in enumerate(generate_step(mx.arange(8), model, max_tokens=10_000), start=1):
        most_cached = max(most_cached, mx.get_cache_memory())
        if count % 2000 == 0:
            plans = ferrule.counters().plans_built
            print(
                f"token {count}: {plans} plans so far, at most {most_cached / 2**20:.1f} MiB cached"
            )
            most_cached = 0


def clearing() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples/gpt"))
    import gpt

    settings = (
        gpt.Settings() if mx.default_device() == mx.cpu else gpt.Settings(12, 768, 12, 512, 8)
    )
    model = gpt.Gpt(settings)
    step = gpt.stepper(model, gpt.optimizer_for(model, settings))
    tokens = mx.random.randint(0, gpt.VOCABULARY, (settings.batch, settings.context + 1))
    times: dict[bool, list[float]] = {False: [], True: []}
    for clears in 2 * (6 * [False] + 16 * [True]):
        start = time.perf_counter()
        step(tokens)
        if clears and mx.get_cache_memory() > 0:
            mx.clear_cache()
        times[clears].append(time.perf_counter() - start)
    plain, cleared = (1e3 * statistics.median(each) for each in times.values())
    print(f"a training step: {plain:.1f} ms, and {cleared:.1f} ms with clear_cache")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--model")
    options = parser.parse_args()
    mx.set_default_device(getattr(mx, options.device))
    if options.model:
        start_up(options.model)
    long_generation()
    clearing()


if __name__ == "__main__":
    main()
