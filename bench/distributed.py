"""Times `all_sum` against the bare MPI call, and data-parallel training against one rank.

    mpirun -np 4 --bind-to none python bench/distributed.py [--only all_sum|training]

On Linux each rank takes an equal share of the processors. It works on the CPU, and needs mpi4py.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from mpi4py import MPI

ROOT = Path(__file__).parents[1]
WORLD = MPI.COMM_WORLD


def take_own_processors() -> None:
    """The threads of one core go to one rank, so that a rank that runs alone gains nothing."""

    def siblings(processor: int) -> int:
        listing = Path(f"/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list")
        return int(listing.read_text().replace("-", ",").split(",")[0]) if listing.exists() else 0

    machine = WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    processors = sorted(sorted(os.sched_getaffinity(0)), key=siblings)
    if share := len(processors) // machine.size:
        os.sched_setaffinity(0, processors[machine.rank * share :][:share])


def seconds(work: Callable[[], object], count: int = 1) -> float:
    """Of the slowest rank, for each of `count` calls. A rank that is done sleeps."""
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(count):
        work()
    elapsed = time.perf_counter() - start
    others = WORLD.Ibarrier()
    while not others.Test():
        time.sleep(0.002)
    return float(WORLD.allreduce(elapsed, MPI.MAX)) / count


def in_turn(works: list[Callable[[], object]], rounds: int, count: int = 1) -> list[float]:
    """The median seconds of each, after a round to warm up."""
    times = [[seconds(work, count) for work in works] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def say(text: str) -> None:
    if WORLD.rank == 0:
        print(text, flush=True)


def time_all_sum(size_bytes: int, count: int) -> None:
    import ferrule.core as mx

    source = np.full(size_bytes // 4, WORLD.rank, np.float32)
    result, x = np.empty_like(source), mx.array(source)
    works: list[Callable[[], object]] = [
        lambda: mx.eval(mx.distributed.all_sum(x)),
        lambda: WORLD.Allreduce(source, result),
    ]
    ours, bare = in_turn(works, 11, count)
    np.testing.assert_array_equal(mx.distributed.all_sum(x), result)
    say(
        f"all_sum of {size_bytes:,} bytes: {1e3 * ours:.3f} ms, MPI_Allreduce {1e3 * bare:.3f} ms, "
        f"ratio {ours / bare:.2f}"
    )


def time_training() -> None:
    sys.path.append(str(ROOT / "examples/gpt"))
    import ferrule.core as mx
    import gpt

    text, usual = (ROOT / "docs/architecture.md").read_bytes(), gpt.Settings()
    world = mx.distributed.init()
    alone = world.split(world.rank())

    def stepper(batch: int, group: mx.distributed.Group) -> Callable[[], object]:
        if group is alone and world.rank() != 0:
            return lambda: None
        settings = replace(usual, batch=batch)
        model = gpt.Gpt(settings)
        step = gpt.stepper(model, gpt.optimizer_for(model, settings), group)
        return lambda: step(mx.array(gpt.batch_of(text, settings, 0)))

    whole = usual.batch * world.size()
    works = [stepper(whole, world), stepper(whole, alone), stepper(usual.batch, alone)]
    together, same_batch, own_batch = in_turn(works, 7, 2)
    say(f"a step of the GPT, with {usual.batch} rows on each rank: {1e3 * together:.1f} ms")
    for rows, one in ((whole, same_batch), (usual.batch, own_batch)):
        ratio = whole / together / (rows / one)
        say(f"  one rank, {rows} rows: {1e3 * one:.1f} ms, speed-up for each row {ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["all_sum", "training"])
    only = parser.parse_args().only
    if sys.platform == "linux":
        take_own_processors()
    os.environ["FERRULE_DEVICE"] = "cpu"
    import ferrule.core as mx
    from ferrule.core import _runtime

    threads = _runtime.device_facts(mx.default_device()).compute_units
    say(f"{WORLD.size} ranks of {threads} threads, {mx.distributed._describe_backend('mpi')}")
    if only != "training":
        time_all_sum(64 * 2**20, 1)
        time_all_sum(1024, 200)
    if only != "all_sum":
        time_training()


if __name__ == "__main__":
    main()
