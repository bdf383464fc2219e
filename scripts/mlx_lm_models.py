"""Checks the architectures of mlx-lm on ferrule against the real MLX.

    mlx_lm_models.py [--device cpu|gpu] [NAME...]

Each is made small by mlx_lm_sizes.toml, with seeded weights. MLX, on the CPU, runs a prompt and
then two steps with a cache; ferrule must give the same logits from the same weights.
"""

import argparse
import copy
import dataclasses
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tomllib

SIZES = tomllib.loads(Path(__file__).with_name("mlx_lm_sizes.toml").read_text())
TOKENS = [[3, 14, 15, 92, 65, 35, 89, 79, 32, 38, 46], [26, 43, 38, 32, 79, 50, 28, 84, 19, 71, 69]]
TOLERANCE = 2e-4
LEAST_SHARE = 0.95


def with_nulls(value: Any) -> Any:
    """TOML has no null, so the file says "none"."""
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    return None if value == "none" else value


def module_of(name: str) -> Any:
    return importlib.import_module(f"mlx_lm.models.{name}")


def config_of(name: str) -> dict[str, Any]:
    own = SIZES.get(name, {})
    required = {
        field.name
        for kind in vars(module_of(name)).values()
        if dataclasses.is_dataclass(kind)
        for field in dataclasses.fields(kind)
        if field.default is field.default_factory is dataclasses.MISSING
    }
    needed = {key: value for key, value in SIZES["if_required"].items() if key in required}
    config: dict[str, Any] = with_nulls(SIZES["all"] | needed | {"model_type": name} | own)
    if "text_config" in module_of(name).ModelArgs.__dataclass_fields__:
        config["text_config"] = config_of(own["wraps"]) if "wraps" in own else dict(config)
    return config


def build(name: str) -> Any:
    module, config = module_of(name), config_of(name)
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
    model.eval()
    return model


def logits_of(model: Any) -> Any:
    mx = importlib.import_module("mlx.core")
    cache = importlib.import_module("mlx_lm.models.cache").make_prompt_cache(model)
    tokens = mx.array(TOKENS)
    parts = [
        model(part, cache=cache) for part in (tokens[:, :-2], tokens[:, -2:-1], tokens[:, -1:])
    ]
    return np.array(mx.concatenate(parts, axis=1).astype(mx.float32))


def record(name: str, folder: Path) -> str:
    mx, utils = map(importlib.import_module, ("mlx.core", "mlx.utils"))
    mx.random.seed(0)
    model = build(name)

    def stirred(x: Any) -> Any:
        """Routers and gates often start as zeros, which would test nothing and make ties."""
        return x + 0.05 * mx.random.normal(x.shape) if x.dtype == mx.float32 else x

    model.update(utils.tree_map(stirred, model.parameters()))
    logits = logits_of(model)
    if not np.isfinite(logits).all():
        raise ValueError("the logits are not finite")
    np.save(folder / f"{name}.npy", logits)
    model.save_weights(str(folder / f"{name}.safetensors"))
    return "ok"


def compare(name: str, folder: Path) -> str:
    expected = np.load(folder / f"{name}.npy")
    got = logits_of(build(name).load_weights(str(folder / f"{name}.safetensors")))
    gap = np.abs(got - expected).max() / np.abs(expected).max()
    return "ok" if gap <= TOLERANCE else f"the logits differ by {gap:.1e} of the largest"


def architectures() -> list[str]:
    files = importlib.metadata.files("mlx-lm") or []
    modules = (file for file in files if file.match("mlx_lm/models/*.py"))
    return sorted(file.stem for file in modules if "class Model(" in file.read_text())


def run_child(options: argparse.Namespace) -> None:
    """Prints a line for each name."""
    if options.child == "ferrule":
        importlib.import_module("ferrule").stand_in_for_mlx()
    mx = importlib.import_module("mlx.core")
    mx.set_default_device(getattr(mx, options.device if options.child == "ferrule" else "cpu"))
    for name in options.names:
        try:
            outcome = (compare if options.child == "ferrule" else record)(name, options.folder)
        except (Exception, SystemExit) as error:
            outcome = f"{error!r:.200}"
        print(f"= {name} {outcome}", flush=True)


def outcomes(child: str, names: list[str], device: str, folder: str) -> dict[str, str]:
    command = [sys.executable, __file__, "--child", child, "--folder", folder, "--device", device]
    environment = os.environ | {"MLX_DISABLE_COMPILE": "1"}
    found: dict[str, str] = {}
    while rest := names[len(found) :]:
        run = subprocess.run(command + rest, stdout=subprocess.PIPE, text=True, env=environment)
        lines = (line[2:].partition(" ") for line in run.stdout.splitlines() if line[:2] == "= ")
        found |= {name: outcome for name, _, outcome in lines}
        if len(found) < len(names):
            found[names[len(found)]] = f"the process ended with {run.returncode}"
    return found


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_child(options)
        return None
    with tempfile.TemporaryDirectory() as folder:
        theirs = outcomes("mlx", options.names or architectures(), options.device, folder)
        runnable = [name for name, outcome in theirs.items() if outcome == "ok"]
        ours = outcomes("ferrule", runnable, options.device, folder)
    for who, found in (("MLX", theirs), ("ferrule", ours)):
        for name, outcome in found.items():
            if outcome != "ok":
                print(f"{name}, on {who}: {outcome}")
    agreeing = sum(outcome == "ok" for outcome in ours.values())
    print(
        f"{len(theirs)} architectures: {len(runnable)} run on MLX, and {agreeing} agree on ferrule."
    )
    return None if runnable and agreeing >= LEAST_SHARE * len(runnable) else "too few agree"


if __name__ == "__main__":
    sys.exit(main())
