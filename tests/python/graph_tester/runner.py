"""Runs seeds: one in one mode, or a share of a long run."""

import faulthandler
import gc
import random
import sys
import time
import warnings

import ferrule.core as mx
from ferrule import memory
from graph_tester.case import Case, MismatchError, counts
from graph_tester.graph import Graph, draw_numbers
from graph_tester.modes import LIMITED_MODES, MODES

TURNS = 4
MOST_ELEMENTS = 200_000
HANG_SECONDS = 300


def draw_cases(seed, mode, turns=TURNS, most_elements=MOST_ELEMENTS):
    """The seed's graph at several sizes, each with the generator that the mode draws from.

    The first has equal sizes, whose plan must not pass for that of the others. The last is large.
    """
    graph = Graph(seed, differentiable=mode == "grad")
    rng = random.Random(f"{seed} {mode}")
    for turn in range(turns):
        is_large = mode in LIMITED_MODES or turn == turns - 1
        most = most_elements if is_large else rng.choice([300, 5000, 40000])
        numbers = draw_numbers(graph, rng, most, are_equal=turn == 0)
        if numbers is None:
            continue
        try:
            case = Case(graph, numbers, rng.getrandbits(32))
        except (ValueError, IndexError):  # NumPy refuses some empty arrays.
            counts["refused by NumPy"] += 1
            continue
        yield case, rng


def check_seed(seed, mode, turns=TURNS, most_elements=MOST_ELEMENTS, show=False):
    """Raises a MismatchError, which lists the graph, unless it is right at every size."""
    listing = ""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about NaN and overflow.
            for case, rng in draw_cases(seed, mode, turns, most_elements):
                listing = case.graph.show(case)
                if show:
                    print(listing, flush=True)
                MODES[mode](case, rng)
                counts[mode] += 1
                listing = ""
    except Exception as error:
        summary = f"seed {seed}, {mode}: {type(error).__name__}: {error}"
        raise MismatchError(f"{summary}\n{listing}") from error


def leaked_bytes(baseline):
    mx.synchronize()
    if memory.active_memory() > baseline:
        gc.collect()
    return max(memory.active_memory() - baseline, 0)


def run_share(seeds, options, current_seed):
    """The work of one process. Its parent reads `current_seed` if it crashes or hangs."""
    faulthandler.enable()
    start, failures = time.monotonic(), 0

    def fail(message):
        nonlocal failures
        failures += 1
        print("FAIL", message.partition("\n")[0] if options.quiet else message, flush=True)

    for seed in seeds:
        if time.monotonic() - start > options.seconds:
            break
        current_seed.value, baseline = seed, memory.active_memory()
        counts["graphs"] += 1
        for mode in options.modes:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            try:
                check_seed(seed, mode, options.sizes, options.elements, options.show)
            except MismatchError as error:
                fail(str(error))
        if leaked := leaked_bytes(baseline):
            fail(f"seed {seed}: {leaked} bytes leaked")
    current_seed.value = -1
    print(f"{mx.default_device()}: {failures} failures; {dict(counts)}", flush=True)
    sys.exit(1 if failures else 0)
