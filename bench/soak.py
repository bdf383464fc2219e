"""Threads that check their results, on changing shapes, under a tight limit and injected faults.

    python bench/soak.py [--device gpu] [--seconds 300]

It fails on a wrong result, an error that no fault explains, memory past the limit, or growth.
"""

import argparse
import collections
import ctypes
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
import ferrule.core as mx
from ferrule import faults, memory

MIB = 1 << 20
SITES: tuple[faults.Site, ...] = ("allocation", "compile", "command_buffer")
# Of the process, from the middle of the run to its end. The bounded caches fill before that.
MOST_GROWTH = 0.1

Numbers = np.ndarray[Any, Any]
Job = Callable[[Numbers, Path], tuple[mx.array, Numbers]]


def product(a: Numbers, _: Path) -> tuple[mx.array, Numbers]:
    x = mx.array(a[:256])
    return mx.maximum(x @ x.T, 0).max(axis=0), np.maximum(a[:256] @ a[:256].T, 0).max(axis=0)


def gradient(a: Numbers, _: Path) -> tuple[mx.array, Numbers]:
    return mx.grad(lambda x: (x * x * x).sum())(mx.array(a)), 3 * a * a


def batched_sort(a: Numbers, _: Path) -> tuple[mx.array, Numbers]:
    return mx.vmap(lambda row: mx.sort(row).cumsum())(mx.array(a)), np.sort(a).cumsum(axis=1)


def compiled(a: Numbers, _: Path) -> tuple[mx.array, Numbers]:
    return mx.compile(lambda x: abs(x.T) * 2 + 1)(mx.array(a)), abs(a.T) * 2 + 1


def updates(a: Numbers, _: Path) -> tuple[mx.array, Numbers]:
    x, want = mx.array(a), a.copy()
    for row in range(min(len(a), 12)):
        x[row] = x[-1] + row
        want[row] = want[-1] + row
        mx.async_eval(x)
    return x, want


def distances(a: Numbers, _: Path) -> tuple[mx.array, Numbers]:
    x, part = mx.array(a[:, :8]), a[:, :8]
    squares = (part * part).sum(axis=1)
    want = (squares[:, None] + squares - 2 * part @ part.T).max(axis=1)
    return ((x[:, None] - x) ** 2).sum(axis=-1).max(axis=1), want


def checkpoint(a: Numbers, folder: Path) -> tuple[mx.array, Numbers]:
    path = folder / "shared.safetensors"  # All threads replace it.
    mx.save_safetensors(path, {"a": mx.array(a), "negated": -mx.array(a)})
    loaded: Any = mx.load(path)
    return abs(loaded["a"] + loaded["negated"]).max(), np.zeros((), np.float32)


JOBS: tuple[Job, ...] = (product, gradient, batched_sort, compiled, updates, distances, checkpoint)


def work(seed: int, folder: Path, stop: threading.Event) -> collections.Counter[str]:
    """The values are small whole numbers, so every result is exact."""
    draw, tally = np.random.default_rng(seed), collections.Counter[str]()
    try:
        while not stop.is_set():
            job = JOBS[draw.integers(len(JOBS))]
            rows, columns = (int(2 ** draw.uniform(0, 11)) for _ in range(2))
            a = draw.integers(-9, 10, (rows, columns), np.int8).astype(np.float32)
            try:
                got, want = job(a, folder)
                try:
                    mx.eval(got)
                except ferrule.OutOfMemory:
                    tally["tried again"] += 1
                    mx.eval(got)
                np.testing.assert_array_equal(np.array(got), want, f"{job.__name__} of {a.shape}")
                tally["right"] += 1
            except ferrule.OutOfMemory:
                tally["out of memory"] += 1
            except RuntimeError as error:
                if "injected" not in str(error):
                    raise
                tally["failed by a fault"] += 1
    finally:
        stop.set()
    return tally


def return_freed_blocks() -> None:
    """Or glibc keeps some 200 MiB of what NumPy has freed, in which a leak could hide."""
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 128 * 1024)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def disturb(seconds: float, stop: threading.Event) -> tuple[int, list[int]]:
    """Gives the most that the device held, and readings of the process's own memory."""
    draw, most, readings = random.Random(0), 0, []
    end = time.monotonic() + seconds
    while time.monotonic() < end and not stop.wait(0.05):
        faults.inject(draw.choice(SITES), draw.randint(1, 20), draw.randint(1, 3))
        if draw.random() < 0.02:
            memory.clear_cache()
        stats = memory.stats()
        most = max(most, stats.active_with_mapped + stats.cache + stats.fragmented)
        readings.append(resident_bytes())
    return most, readings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--limit", default="32MiB")
    parser.add_argument("--spill", action="store_true")
    options = parser.parse_args()
    mx.set_default_device(getattr(mx, options.device))
    limit = memory.parse_size(options.limit)
    memory.set_memory_limit(limit)
    memory.set_spill(options.spill)

    return_freed_blocks()
    stop = threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.threads) as pool:
        workers = [pool.submit(work, seed, Path(folder), stop) for seed in range(options.threads)]
        try:
            most, readings = disturb(options.seconds, stop)
        finally:
            stop.set()
        tally = sum((worker.result() for worker in workers), collections.Counter[str]())
    faults.clear()
    memory.clear_cache()

    fifths = [float(np.median(part)) / MIB for part in np.array_split(readings, 5)]
    left = memory.active_memory()
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    print(f"held at most {most / MIB:.1f} of {limit / MIB:.1f} MiB, and {left} bytes at the end")
    print("the process, in each fifth of the run:", *(f"{each:.0f}" for each in fifths), "MiB")
    is_flat = fifths[-1] <= fifths[2] * (1 + MOST_GROWTH)
    return int(not (tally["right"] and most <= limit and left == 0 and is_flat))


if __name__ == "__main__":
    sys.exit(main())
