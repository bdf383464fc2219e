"""Checks that no C++ file includes one from a layer above its own: see docs/architecture.md."""

import sys
from collections.abc import Iterator
from pathlib import Path

from includes import ROOT, includes, project_files

# Each layer, and those directly below it. A layer may include all that it reaches from there.
LAYERS = {
    "src/base": [],
    "src/runtime": ["src/base"],
    "src/runtime/cpu": ["src/runtime"],
    "src/runtime/cuda": ["src/runtime"],
    "src/runtime/metal": ["src/runtime"],
    "src/kernels": ["src/runtime"],
    "src/kernels/cpu": ["src/kernels", "src/runtime/cpu"],
    "src/kernels/gpu": ["src/kernels"],
    "src/kernels/gpu/cuda": ["src/kernels/gpu", "src/runtime/cuda"],
    "src/kernels/gpu/metal": ["src/kernels/gpu", "src/runtime/metal"],
    "src/selftest": ["src/runtime/metal"],
    "src/storage": ["src/runtime"],
    "src/graph": ["src/storage"],
    "src/ops": ["src/graph"],
    "src/linalg": ["src/transforms"],
    "src/plan": ["src/ops", "src/kernels"],
    "src/transforms": ["src/ops"],
    "src/custom": ["src/transforms", "src/kernels/gpu", "src/runtime/cuda"],
    "src/distributed": ["src/ops", "src/runtime/cuda"],
    "src/io": ["src/plan", "src/linalg", "src/custom", "src/distributed"],
}

# A public header belongs to the layer that implements it. Those not named here declare ops.
PUBLIC_HEADERS = {
    "src/base": "device_id dtype error half scalar shape small_vector",
    "src/runtime": (
        "buffer command_buffer cuda device faults memory metal pipeline profile stream timeline"
    ),
    "src/selftest": "selftest",
    "src/graph": "array check custom_op function",
    "src/linalg": "linalg",
    "src/custom": "custom_kernel",
    "src/distributed": "distributed",
    "src/plan": "eval",
    "src/transforms": "transforms",
    "src/io": "io export ferrule",
}


def layer_of(path: Path) -> str | None:
    relative = path.relative_to(ROOT)
    if relative.parts[0] == "include":
        owners = (layer for layer, names in PUBLIC_HEADERS.items() if path.stem in names.split())
        return next(owners, "src/ops")
    return next((str(folder) for folder in relative.parents if str(folder) in LAYERS), None)


def reach(layer: str) -> set[str]:
    return {layer}.union(*(reach(lower) for lower in LAYERS[layer]))


def faults(path: Path) -> Iterator[str]:
    top = path.relative_to(ROOT).parts[0]
    layer = layer_of(path)
    if top == "src" and layer is None:
        yield f"is in no layer; add its folder to {Path(__file__).name}"
    for name, target in includes(path).items():
        is_standard = "." not in name and "/" not in name
        is_public = target is not None and target.is_relative_to(ROOT / "include")
        if top == "include" and not (is_standard or is_public):
            yield f"is public, but includes {name}"
        elif target is None:
            continue
        elif top in ("python", "examples") and target.is_relative_to(ROOT / "src"):
            yield f"may use only public headers, but includes {name}"
        elif layer is not None and layer_of(target) not in reach(layer):
            yield f"is in {layer}, but includes {name} from {layer_of(target)}"


def main() -> int:
    found = [f"{p.relative_to(ROOT)} {fault}" for p in project_files() for fault in faults(p)]
    for line in found:
        print(line, file=sys.stderr)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
