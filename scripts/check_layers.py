"""Checks the layers of the C++ files, as docs/architecture.md has them.

No file may include one from a layer above its own, none may include itself by way of others, and no
folder may grow too large to read through.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from includes import ROOT, included_files, includes, project_files

MOST_FILES_IN_A_FOLDER = 40

# What the passes share: the headers that lie directly in src/plan. Its sources run the passes.
PLAN_HEADERS = "src/plan/*.h"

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
    PLAN_HEADERS: ["src/ops", "src/kernels"],
    "src/plan/rewrite": [PLAN_HEADERS],
    "src/plan/fusion": [PLAN_HEADERS],
    "src/plan/schedule": ["src/plan/fusion"],
    "src/plan/offload": ["src/plan/rewrite"],
    "src/plan/execute": ["src/plan/schedule", "src/plan/offload"],
    "src/plan/loops": ["src/plan/execute", "src/transforms"],
    "src/plan/fit": ["src/plan/loops"],
    "src/plan/executable": ["src/plan/fit"],
    "src/plan": ["src/plan/executable"],
    "src/transforms": ["src/ops"],
    "src/custom": ["src/transforms", "src/kernels/gpu", "src/runtime/cuda"],
    "src/distributed": ["src/ops", "src/runtime/cuda"],
    "src/io": ["src/plan", "src/linalg", "src/custom", "src/distributed"],
}

# The folders that are parts of a layer, and may include one another.
_FAMILIES = "attention conv copy elementwise fft gemm linalg quantized recurrence reduce sort"
PARTS = {
    "src/runtime": "compile memory process profile queue",
    "src/kernels": "control hybrid launches linalg msl",
    "src/kernels/cpu": f"{_FAMILIES} elementwise/assembly loops simd",
    "src/kernels/gpu/cuda": "gemm recurrence solver",
    "src/kernels/gpu": f"{_FAMILIES} codegen loops",
    "src/custom": "host msl",
    "src/ops": (
        "attention control conv elementwise fft indexing matmul quantized recurrence reduce shape"
    ),
}
LAYER_OF_FOLDER = {layer: layer for layer in LAYERS} | {
    f"{layer}/{part}": layer for layer, parts in PARTS.items() for part in parts.split()
}

# A public header belongs to the layer that implements it. Those not named here declare ops.
PUBLIC_HEADERS = {
    "src/base": "device_id dtype error half scalar shape small_vector version",
    "src/runtime": (
        "buffer command_buffer cuda device faults memory metal metal_import pipeline profile "
        "stream timeline"
    ),
    "src/selftest": "selftest",
    "src/graph": "array check copies custom_op function",
    "src/linalg": "linalg",
    "src/custom": "custom_kernel",
    "src/distributed": "distributed",
    PLAN_HEADERS: "eval",
    "src/transforms": "transforms",
    "src/io": "io export ferrule primitives printing",
}


def layer_of(path: Path) -> str | None:
    relative = path.relative_to(ROOT)
    if relative.parts[0] == "include":
        owners = (layer for layer, names in PUBLIC_HEADERS.items() if path.stem in names.split())
        return next(owners, "src/ops")
    if relative.match(PLAN_HEADERS):
        return PLAN_HEADERS
    if relative.match("src/plan/rewrite/rules.cpp"):  # The table names the rules of every pass.
        return "src/plan"
    return LAYER_OF_FOLDER.get(str(relative.parent))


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


def faults_of_the_tree(files: list[Path]) -> Iterator[str]:
    folders = Counter(path.parent.relative_to(ROOT) for path in files)
    for folder, count in folders.items():
        if count > MOST_FILES_IN_A_FOLDER and folder.parts[0] in ("src", "python"):
            yield f"{folder} holds {count} files; split it by job"
    try:
        TopologicalSorter({path: included_files(path) for path in files}).prepare()
    except CycleError as error:
        yield "these include each other: " + ", ".join(path.name for path in error.args[1])


def main() -> int:
    files = project_files()
    found = [f"{path.relative_to(ROOT)} {fault}" for path in files for fault in faults(path)]
    found += faults_of_the_tree(files)
    for line in found:
        print(line, file=sys.stderr)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
