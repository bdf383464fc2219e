"""Trains the GPT of examples/gpt in ferrule and in PyTorch, from the same weights and batches.

    training.py --device cpu|gpu [--steps 200] [TEXT]

It prints how far the loss curves part and the time of a step, and fails if they part by more than
1%. PEER_PYTHON names another interpreter for PyTorch.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import peers

ROOT = Path(__file__).parents[1]


def timed_curve(step: Callable[[Any], float], batches: Any) -> tuple[list[float], float]:
    """The losses, and the median milliseconds of a step."""
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(batch))
        times.append(time.perf_counter() - start)
    return losses, 1e3 * statistics.median(times)


def run_torch(start: Path, device: str) -> tuple[list[float], float]:
    import torch
    from torch.nn import functional

    arrays = dict(np.load(start))
    settings, batches = json.loads(str(arrays.pop("settings"))), arrays.pop("batches")
    w = {name: torch.tensor(x, device=device, requires_grad=True) for name, x in arrays.items()}
    optimizer = torch.optim.AdamW(
        w.values(), settings["learning_rate"], weight_decay=settings["decay"]
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min(i / settings["warm_up"], 1)
    )

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def block(x: Any, name: str) -> Any:
        y = norm(x, f"{name}.attention_norm")
        heads = [
            linear(y, f"{name}.attention.{part}_proj")
            .unflatten(-1, (settings["heads"], -1))
            .transpose(1, 2)
            for part in ("query", "key", "value")
        ]
        y = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + linear(y.transpose(1, 2).flatten(2), f"{name}.attention.out_proj")
        name += ".perceptron.layers"
        return x + linear(functional.gelu(linear(norm(x, f"{name}.0"), f"{name}.1")), f"{name}.3")

    def step(batch: Any) -> float:
        tokens = torch.tensor(batch, device=device, dtype=torch.int64)
        x = functional.embedding(tokens[:, :-1], w["tokens.weight"]) + w["positions.weight"]
        for layer in range(settings["layers"]):
            x = block(x, f"blocks.{layer}")
        logits = linear(norm(x, "norm"), "tokens")
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(w.values(), settings["norm"])
        optimizer.step()
        schedule.step()
        return float(loss.detach())

    return timed_curve(step, batches)


def run_ferrule(options: argparse.Namespace, start: Path) -> tuple[list[float], float]:
    """Writes to `start` what PyTorch needs to do the same."""
    sys.path.append(str(ROOT / "examples/gpt"))
    import ferrule.core as mx
    import gpt
    from ferrule.utils import tree_flatten

    mx.set_default_device(getattr(mx, options.device))
    settings, text = gpt.Settings(), options.text.read_bytes()
    model = gpt.Gpt(settings)
    batches = [gpt.batch_of(text, settings, step) for step in range(options.steps)]
    fixed = {
        "decay": gpt.WEIGHT_DECAY,
        "warm_up": gpt.WARM_UP_STEPS,
        "norm": gpt.MOST_GRADIENT_NORM,
    }
    weights = dict(tree_flatten(model.parameters()))
    np.savez(start, settings=json.dumps(asdict(settings) | fixed), batches=batches, **weights)
    del weights
    step = gpt.stepper(model, gpt.optimizer_for(model, settings))
    return timed_curve(lambda batch: step(mx.array(batch)), batches)


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, nargs="?", default=ROOT / "docs/architecture.md")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(run_torch(options.child, options.device.replace("gpu", "cuda"))))
        return None
    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder) / "start.npz"
        ours, our_ms = run_ferrule(options, start)
        command = [
            peers.interpreter("torch"),
            __file__,
            "--device",
            options.device,
            "--child",
            str(start),
        ]
        theirs, their_ms = json.loads(
            subprocess.check_output(command, env=peers.environment("torch"))
        )
    gap = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
    print(
        f"loss: {ours[0]:.4f} to {ours[-1]:.4f} in ferrule, "
        f"{theirs[0]:.4f} to {theirs[-1]:.4f} in PyTorch"
    )
    print(f"largest relative gap: {gap:.1e}")
    print(
        f"ms a step: {our_ms:.2f} in ferrule, {their_ms:.2f} in PyTorch, {their_ms / our_ms:.2f}x"
    )
    return None if gap <= 0.01 else "the curves part by more than 1%"


if __name__ == "__main__":
    sys.exit(main())
