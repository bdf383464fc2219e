"""Times work that is fitted under a limit, beside the same work with none.

    fitting.py --device cpu|gpu unet unet_norm lstm vit file

A network takes steps of AdamW under shares of what a step adds to its state. `file` takes a mean
and `x.T @ x` of a file that is ten times the limit.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ferrule
import ferrule.core as mx
from ferrule import memory
from trained_networks import Recurrent, Training, UNet, ViT

ON_CPU = {
    "unet": lambda: Training(lambda: UNet(8, 4, False), (1, 384, 384, 3)),
    "unet_norm": lambda: Training(lambda: UNet(8, 3, True), (8, 96, 96, 3)),
    "lstm": lambda: Training(lambda: Recurrent(64, 2), (32, 256, 64)),
    "vit": lambda: Training(lambda: ViT(64, 4, 64), (32, 64, 64, 3)),
}
ON_GPU = {
    "unet": lambda: Training(lambda: UNet(32, 4, False), (1, 1024, 1024, 3), mx.bfloat16),
    "unet_norm": lambda: Training(lambda: UNet(32, 4, True), (16, 256, 256, 3), mx.bfloat16),
    "lstm": lambda: Training(lambda: Recurrent(512, 2), (128, 512, 512), mx.bfloat16),
    "vit": lambda: Training(lambda: ViT(384, 12, 196), (128, 112, 112, 3), mx.bfloat16),
}


def timed(make: Callable[[], Any], repeats: int) -> tuple[float, float]:
    """The seconds of the first eval, and the least of the later ones."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        mx.eval(make())
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:])


def train(training: Training, shares: list[float], repeats: int) -> None:
    state = memory.active_memory()
    memory.reset_peak_memory()
    _, free = timed(training.step, repeats)
    added = memory.peak_memory() - state
    print(f"  free: {free * 1e3:.1f} ms, adds {memory.format_size(added)}", flush=True)
    for share in shares:
        hits = ferrule.counters().executable_hits
        with memory.limit(state + int(added * share)):
            first, seconds = timed(training.step, repeats)
        print(
            f"  {share:.2f}: {seconds / free:.2f} times; the first step {first:.2f} s; "
            f"{ferrule.counters().executable_hits - hits} of {repeats + 1} by an executable",
            flush=True,
        )


def read_file(repeats: int) -> None:
    programs = {"mean": lambda x: x.mean(0), "x.T @ x": lambda x: x.T @ x}
    values = np.random.default_rng(0).random((5 << 18, 128), np.float32)
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, values)
        for name, program in programs.items():

            def run(program: Callable[[mx.array], mx.array] = program) -> mx.array:
                return program(mx.load(file.name))

            _, free = timed(run, repeats)
            with memory.limit(values.nbytes // 10):
                _, seconds = timed(run, repeats)
            print(f"  {name}: {seconds * 1e3:.0f} ms, {seconds / free:.2f} times", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=[*ON_CPU, "file"])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.97, 0.75, 0.5, 0.35, 0.25])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    mx.set_default_device(getattr(mx, options.device))
    networks = ON_GPU if options.device == "gpu" else ON_CPU
    for name in options.cases:
        print(name, flush=True)
        if name == "file":
            read_file(options.repeats)
        else:
            train(networks[name](), options.shares, options.repeats)


if __name__ == "__main__":
    main()
