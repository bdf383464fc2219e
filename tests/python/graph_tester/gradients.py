"""The mode that differentiates a case, forwards and backwards."""

import contextlib
import math

import numpy as np

import ferrule.core as mx
from graph_tester.bounds import largest
from graph_tester.case import Case, MismatchError, counts
from graph_tester.expressions import to_ferrule, to_numpy
from graph_tester.limits import squeezed


def gradient_fault(case, rng):
    """Compares vjp and jvp along a random direction with NumPy's differences in float64."""
    graph, inputs = case.graph, case.inputs()
    free = [i for i in graph.sources if graph.steps[i].dtype == "float32"]
    outputs = [i for i in graph.held if graph.steps[i].dtype == "float32"]
    size = max((largest(value) for value in case.values if value.dtype.kind == "f"), default=0)
    pairs = list(zip(graph.steps, case.values, strict=True))
    has_ties = any("sort" in step.text and v.size > 2048 for step, v in pairs)
    if not free or not outputs or size > 1e3 or has_ties or not all(v.size for _, v in pairs):
        return None
    direction = {i: case.rng.choice([-1.0, 1.0], case.values[i].shape) for i in free}
    weights = [case.rng.choice([-1.0, 1.0], case.values[i].shape) for i in outputs]
    step, fixed = 1e-8, {i: case.values[i] for i in graph.sources}
    up, down = (
        Case(graph, case.numbers, 0, fixed | {i: fixed[i] + h * direction[i] for i in free})
        for h in (step, -step)
    )
    slopes = [(up.values[i] - down.values[i]) / (2 * step) for i in outputs]
    way = rng.choice(["plain", "checkpoint", "compile", "evaluating", "limit", "limit"])

    def function(*arrays):
        held = case.build(
            inputs | dict(zip(free, arrays, strict=True)), mx.eval if way == "evaluating" else None
        )
        return [held[i] for i in outputs]

    def loss(arrays):
        results = (mx.checkpoint(function) if way == "checkpoint" else function)(*arrays)
        pairs = zip(results, weights, strict=True)
        return sum((y * to_ferrule(w, "float32")).sum() for y, w in pairs)

    primals = [inputs[i] for i in free]
    gradients = (mx.compile(mx.grad(loss)) if way == "compile" else mx.grad(loss))(primals)
    with squeezed(gradients, rng) if way == "limit" else contextlib.nullcontext():
        mx.eval(gradients)
    gradients = [to_numpy(g).astype(np.float64) for g in gradients]
    _, tangents = mx.jvp(function, primals, [to_ferrule(direction[i], "float32") for i in free])
    counts["gradients"] += 1
    noise = 1e-4 * max(1, size)
    for i, tangent, slope in zip(outputs, tangents, slopes, strict=True):
        gap = np.linalg.norm(to_numpy(tangent) - slope)
        if not gap <= 2e-3 * np.linalg.norm(slope) + noise * math.sqrt(slope.size):
            return f"jvp of v{i} is off by {gap:.3g} in a norm of {np.linalg.norm(slope):.3g}"
    got = sum((g * direction[i]).sum() for g, i in zip(gradients, free, strict=True))
    wanted = sum((s * w).sum() for s, w in zip(slopes, weights, strict=True))
    scale = sum(np.linalg.norm(x) for x in gradients + slopes)
    if not abs(got - wanted) <= 2e-3 * scale + noise * math.sqrt(sum(s.size for s in slopes)):
        return f"the gradient ({way}) along a direction is {got:.6g}, not {wanted:.6g}"
    return None


def run_grad(case, rng):
    """float32 may take the other side of a kink, so a fault must show with four sets of data."""
    state = rng.getstate()
    for seed in range(4):
        rng.setstate(state)
        fault = gradient_fault(Case(case.graph, case.numbers, seed) if seed else case, rng)
        if fault is None:
            return
        counts["gradients drawn again"] += 1
    raise MismatchError(fault)
