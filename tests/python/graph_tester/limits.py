"""Memory limits that leave a graph too little room."""

import contextlib

import ferrule
import ferrule.core as mx
from ferrule import memory
from graph_tester.case import MismatchError, counts


@contextlib.contextmanager
def squeezed(arrays, rng, spill=False):
    """A limit between what is in use and what evaluating `arrays` would take."""
    mx.synchronize()
    used, peak = memory.active_memory(), memory.predict(arrays).peak
    floor = used // 3 if spill else used
    limit = int(floor + (peak - floor) * rng.uniform(0.3, 0.98))
    with memory.limit(limit):
        memory.reset_peak_memory()
        try:
            yield
            counts["fitted under a limit"] += 1
        except ferrule.OutOfMemory:
            counts["refused, and tried again"] += 1
        mx.synchronize()
        if memory.peak_memory() > max(limit, used):
            raise MismatchError(f"the peak was {memory.peak_memory()} under a limit of {limit}")


@contextlib.contextmanager
def spilling():
    previous = memory.set_spill(True)
    try:
        yield
    finally:
        memory.set_spill(previous)
