"""The ways to evaluate a case. Each raises if a value is wrong or a limit is passed."""

import contextlib
import functools
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ferrule
import ferrule.core as mx
from ferrule import faults
from graph_tester.case import Case, MismatchError, counts
from graph_tester.expressions import to_ferrule
from graph_tester.gradients import run_grad
from graph_tester.limits import spilling, squeezed


def run_plain(case, rng, evaluate=mx.eval):
    arrays = case.build(case.inputs(), evaluate)
    evaluate([arrays[i] for i in case.graph.targets])
    case.check(arrays)


def run_async(case, rng):
    run_plain(case, rng, mx.async_eval)


def run_unfused(case, rng):
    previous = ferrule.set_fusion(False)
    try:
        run_plain(case, rng)
    finally:
        ferrule.set_fusion(previous)


def run_stages(case, rng):
    """Unrelated steps go first, so that a stage ends at each place of the graph in turn."""

    def evaluate(count, arrays):
        mx.eval([mx.cumsum(mx.array([1, n])) for n in range(count)], arrays)

    for count in rng.sample(range(1, 16), 8):
        run_plain(case, rng, functools.partial(evaluate, count))


def run_limit(case, rng, spill=False, inputs=None):
    """What is refused under a limit is evaluated again, with none, by the check."""

    def evaluate(arrays):
        with squeezed(arrays, rng, spill):
            rng.choice([mx.eval, mx.async_eval])(arrays)

    arrays = case.build(inputs or case.inputs(), evaluate)
    evaluate([arrays[i] for i in case.graph.targets])
    case.check(arrays)


def run_fit(case, rng):
    """Only a count for each row is kept, which leaves room to chunk or rematerialize the rest."""

    def positives(x):
        return (x > 0).sum(tuple(range(1, x.ndim)))

    exact = [i for i in case.graph.held if not case.errors[i]]
    arrays = case.build(case.inputs())
    results = [positives(arrays[i]) for i in exact]
    del arrays
    with squeezed(results, rng):
        mx.eval(results)
    for i, result in zip(exact, results, strict=True):
        if not np.array_equal(result, positives(case.values[i])):
            raise MismatchError(f"the rows of v{i} have other numbers of positive values")


def run_spill(case, rng):
    """Under a limit below what is in use. Half the time, the inputs come from a file."""
    with tempfile.TemporaryDirectory() as folder, spilling():
        inputs = case.inputs()
        if inputs and rng.random() < 0.5:
            path = f"{folder}/inputs.safetensors"
            mx.save_safetensors(path, {str(i): x for i, x in inputs.items()})
            inputs = {int(i): x for i, x in mx.load(path).items()}
        run_limit(case, rng, True, inputs)


def as_function(case):
    def function(*arrays):
        return list(case.build(dict(zip(case.graph.sources, arrays, strict=True))).values())

    return function


def run_compile(case, rng):
    """The second call, with other data, replays the trace of the first."""
    function = mx.compile(as_function(case))
    for each in (case, Case(case.graph, case.numbers, rng.getrandbits(32))):
        outputs = function(*each.inputs().values())
        mx.eval(outputs)
        each.check(dict(zip(case.graph.held, outputs, strict=True)))


def run_vmap(case, rng):
    """Each source is shared, or batched along some axis."""
    graph = case.graph
    if not graph.sources:
        return
    axes = {i: rng.choice([None, 0, rng.randint(0, case.values[i].ndim)]) for i in graph.sources}
    axes[rng.choice(graph.sources)] = 0
    shared = {i: case.values[i] for i in graph.sources if axes[i] is None}
    cases = [case] + [
        Case(graph, case.numbers, rng.getrandbits(32), shared) for _ in range(rng.randint(0, 2))
    ]
    inputs = [
        to_ferrule(
            case.values[i] if axis is None else np.stack([c.values[i] for c in cases], axis),
            graph.steps[i].dtype,
        )
        for i, axis in axes.items()
    ]
    outputs = mx.vmap(as_function(case), in_axes=tuple(axes.values()))(*inputs)
    mx.eval(outputs)
    for n, each in enumerate(cases):
        each.check({i: output[n] for i, output in zip(graph.held, outputs, strict=True)})


def run_threads(case, rng):
    """Threads evaluate parts of one graph, and then each a graph of its own with the same plan."""
    arrays = case.build(case.inputs())

    def work(seed):
        own = random.Random(seed)
        with mx.stream(device):
            for i in own.sample(list(arrays), len(arrays)):
                own.choice([mx.eval, mx.async_eval])(arrays[i], arrays[own.choice(list(arrays))])
            case.check(arrays)
            run_plain(case, own)

    device = mx.default_device()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [rng.random() for _ in range(3)]))


def run_crowd(case, rng):
    """Threads compete for a limit, with spilling on."""
    graphs = [case.build(case.inputs()) for _ in range(2)]

    def work(seed):
        own = random.Random(seed)
        with mx.stream(device):
            for _ in range(2 * len(case.graph.held)):
                with contextlib.suppress(ferrule.OutOfMemory):
                    array = own.choice(graphs)[own.choice(case.graph.held)]
                    own.choice([mx.eval, mx.async_eval])(array)

    device = mx.default_device()
    with spilling(), squeezed(graphs, rng, spill=True), ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [rng.random() for _ in range(3)]))
    for arrays in graphs:
        case.check(arrays)


def run_faults(case, rng):
    """Allocations are refused at random. The arrays must stay valid."""

    def evaluate(arrays):
        for _ in range(3):
            faults.inject("allocation", rng.randint(1, 6), rng.choice([1, 3, 1000]))
            try:
                mx.eval(arrays)
            except ferrule.OutOfMemory:
                counts["refused, and tried again"] += 1
            finally:
                faults.clear()

    run_plain(case, rng, evaluate)


def run_repeat(case, rng):
    """An executable takes over, with other data, and then is refused memory in some stage."""
    other = Case(case.graph, case.numbers, rng.getrandbits(32))
    count = 9 + len(case.graph.steps) % 7

    def evaluate(turn, arrays):
        arrays = [mx.cumsum(mx.array([1, n])) for n in range(count)], arrays
        if turn >= 5:
            faults.inject("allocation", rng.randint(1, count + 4), rng.choice([1, 1000]))
        with contextlib.suppress(ferrule.OutOfMemory):
            mx.eval(arrays)
        faults.clear()

    for turn in range(7):
        run_plain(rng.choice([case, other]), rng, functools.partial(evaluate, turn))


MODES = {
    "plain": run_plain,
    "async": run_async,
    "unfused": run_unfused,
    "stages": run_stages,
    "limit": run_limit,
    "fit": run_fit,
    "spill": run_spill,
    "compile": run_compile,
    "vmap": run_vmap,
    "threads": run_threads,
    "crowd": run_crowd,
    "faults": run_faults,
    "repeat": run_repeat,
    "grad": run_grad,
}
# These get large arrays every time, as small ones leave nothing to fit.
LIMITED_MODES = ("limit", "fit", "spill", "crowd")
