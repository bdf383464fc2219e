"""How time and memory grow with ten times the graph nodes, or the tensors in a file.

    python bench/scaling.py [CASE...]

Each size runs in a process of its own. Time is the processor's, and memory the rise of the peak.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ferrule.core as mx


def chain(x: mx.array, count: int) -> mx.array:
    for _ in range(count):
        x = -x
    return x


def dropped(count: int) -> None:
    chain(mx.ones(4), count)


def deep(count: int) -> None:
    assert chain(mx.ones(4), count).sum().item() == 4


def wide(count: int) -> None:
    x = mx.arange(count // 2)
    mx.eval(x)
    assert mx.stack([-x[i] for i in range(x.size)])[-1].item() == 1 - x.size


def kernels(count: int) -> None:
    """Nothing fuses with a product."""
    x, identity = mx.ones((2, 2)), mx.eye(2)
    for _ in range(count):
        x = x @ identity
    assert x.sum().item() == 4


def gradient(count: int) -> None:
    assert mx.grad(lambda x: chain(x, count // 2).sum())(mx.ones(4)).sum().item() == 4


def compiled(count: int) -> None:
    assert mx.compile(lambda x: chain(x, count))(mx.ones(4)).sum().item() == 4


def stored(suffix: str, count: int) -> None:
    arrays = {f"layer.{i}": mx.array([i, 1]) for i in range(count)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"many.{suffix}")
        if suffix == "npz":
            mx.savez(path, **arrays)
        else:
            getattr(mx, f"save_{suffix}")(path, arrays)
        loaded = mx.load(path)
        mx.eval(loaded)
    assert isinstance(loaded, dict) and loaded[f"layer.{count - 1}"].sum().item() == count


CASES: dict[str, tuple[Callable[[int], None], int]] = {
    **{
        case.__name__: (case, 100_000)
        for case in (dropped, deep, wide, kernels, gradient, compiled)
    },
    **{suffix: (partial(stored, suffix), 10_000) for suffix in ("safetensors", "npz", "gguf")},
}


def peak_mebibytes() -> float:
    unit = 1 << (20 if sys.platform == "darwin" else 10)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def measure(name: str, count: int) -> tuple[float, float]:
    mx.set_default_device(mx.cpu)
    case = CASES[name][0]
    case(100)
    start, before = time.process_time(), peak_mebibytes()
    case(count)
    return time.process_time() - start, peak_mebibytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    print("| Case | Count | Seconds | MiB | Ten times as many: seconds | MiB |")
    print("|---|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in parser.parse_args().cases or CASES:
            count = CASES[name][1]
            (seconds, size), (later, larger) = (
                pool.apply(measure, (name, n)) for n in (count, 10 * count)
            )
            print(
                f"| {name} | {count:,} | {seconds:.2f} | {size:.0f} "
                f"| {later:.2f} (x{later / seconds:.1f}) | {larger:.0f} (x{larger / size:.1f}) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
