"""Trains a small GPT on a text file.

    python examples/gpt/train.py README.md --steps 500
    mpirun -np 4 --bind-to none python examples/gpt/train.py README.md --steps 500

Several processes share out each batch, so the curve is the same for any number of them.
It saves a checkpoint and a plot of the loss as it goes, and on Ctrl-C. Run it again with the same
--out and it goes on from there. It needs `pip install ferrule[examples]`.
"""

import argparse
import hashlib
import signal
import sys
import threading
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tqdm import tqdm

import ferrule.core as mx
import gpt
from ferrule.utils import tree_flatten, tree_unflatten


class Run:
    """A model in training. One file holds all of it, so a save is whole or does not happen."""

    def __init__(self, text: bytes, settings: gpt.Settings, folder: Path) -> None:
        self.model = gpt.Gpt(settings)
        self.optimizer = gpt.optimizer_for(self.model, settings)
        self.losses: list[float] = []
        self.checkpoint = folder / "checkpoint.safetensors"
        self.identity = {name: str(value) for name, value in asdict(settings).items()}
        self.identity["text"] = hashlib.sha256(text).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        if self.checkpoint.exists():
            self.resume()

    def resume(self) -> None:
        loaded: Any = mx.load(self.checkpoint, return_metadata=True)
        arrays, identity = loaded
        for name, value in self.identity.items():
            if identity.get(name) != value:
                raise ValueError(
                    f"{self.checkpoint} was made with {name} {identity.get(name)}, not {value}. "
                    "Give another --out to start again."
                )
        saved = tree_unflatten(arrays)
        self.model.load_weights(tree_flatten(saved["model"]))
        self.optimizer.state = saved["optimizer"]
        self.losses = saved["losses"].tolist()

    def save(self) -> None:
        if mx.distributed.init().rank() != 0:
            return
        whole = {
            "model": self.model.parameters(),
            "optimizer": self.optimizer.state,
            "losses": mx.array(self.losses),
        }
        mx.save_safetensors(self.checkpoint, dict(tree_flatten(whole)), self.identity)
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(range(1, len(self.losses) + 1), self.losses, linewidth=1)
        axes.set(xlabel="step", ylabel="loss, in nats for each byte")
        axes.grid(alpha=0.3)
        figure.savefig(self.checkpoint.with_name("loss.png"), dpi=120)


def in_any_process(flag: bool) -> bool:
    return bool(mx.distributed.all_max(flag, stream=mx.cpu))


def train(options: argparse.Namespace) -> None:
    settings = gpt.Settings(**{f.name: getattr(options, f.name) for f in fields(gpt.Settings)})
    text = options.text.read_bytes()
    if len(text) <= settings.context:
        raise ValueError(f"{options.text} has {len(text)} bytes, but needs more than --context.")
    world = mx.distributed.init()
    if settings.batch % world.size() != 0:
        raise ValueError(
            f"--batch {settings.batch} does not divide among {world.size()} processes."
        )
    run = Run(text, settings, options.out)
    if len(set(mx.distributed.all_gather(mx.array([len(run.losses)])).tolist())) != 1:
        raise ValueError(f"The processes see different checkpoints: they must share {options.out}.")
    step = gpt.stepper(run.model, run.optimizer)
    # Ctrl-C waits for the end of the step, so that what is saved belongs together.
    interrupted = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    is_silent = world.rank() != 0
    with tqdm(total=options.steps, initial=len(run.losses), unit="step", disable=is_silent) as bar:
        while len(run.losses) < options.steps and not in_any_process(interrupted.is_set()):
            run.losses.append(step(mx.array(gpt.batch_of(text, settings, len(run.losses)))))
            bar.set_postfix(loss=f"{run.losses[-1]:.3f}", refresh=False)
            bar.update()
            if len(run.losses) % options.save_every == 0:
                run.save()
    run.save()
    if is_silent:
        return
    print(f"Saved step {len(run.losses)} in {options.out}.")
    if not interrupted.is_set():
        written = gpt.sample(run.model, text[:16], options.sample, settings.context)
        print(
            "".join(
                c if c.isprintable() or c == "\n" else "?" for c in written.decode(errors="replace")
            )
        )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, default=Path("gpt-run"), help="default: gpt-run")
    parser.add_argument("--steps", type=positive, default=1000, help="in all; default: 1000")
    parser.add_argument("--save-every", type=positive, default=200, metavar="STEPS")
    parser.add_argument("--sample", type=int, default=200, help="bytes to write at the end")
    for name, default in asdict(gpt.Settings()).items():
        kind = type(default) if name in ("seed", "learning_rate") else positive
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=kind, default=default, help=f"default: {default}")
    try:
        train(parser.parse_args())
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        return str(error)
    return None


if __name__ == "__main__":
    sys.exit(main())
