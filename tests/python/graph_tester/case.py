"""A graph at given sizes and data: NumPy's values, ferrule's arrays, and their comparison."""

import collections
import math

import numpy as np

import ferrule.core as mx
from graph_tester.bounds import error_bound
from graph_tester.expressions import (
    HELPERS,
    PRECISION,
    compiled,
    dtype_name,
    rounded,
    to_ferrule,
    to_numpy,
)

# What has been run and compared, which shows that a run was not empty.
counts = collections.Counter()


class MismatchError(AssertionError):
    pass


class Case:
    """`data` has values for some sources; the others are drawn from `seed`."""

    def __init__(self, graph, numbers, seed, data=None):
        self.graph, self.numbers = graph, numbers
        self.rng = np.random.default_rng(seed)
        self.values, self.errors = [], []
        for i, step in enumerate(graph.steps):
            if i in graph.sources:
                value, error = data[i] if data and i in data else self.draw(step), 0.0
            else:
                value, error = self.compute(step)
            if value.shape != numbers[f"S{i}"]:
                raise MismatchError(f"v{i} has shape {numbers[f'S{i}']}, not {value.shape}")
            self.values.append(value)
            self.errors.append(error)

    def draw(self, step):
        shape, indices = eval(compiled(step.text), dict(self.numbers))
        if indices is None and self.graph.differentiable and step.dtype == "float32":
            return rounded(self.rng.uniform(-1, 1, shape), "float32")
        if indices is None:
            low = 0 if step.dtype[0] in "ub" and step.dtype != "bfloat16" else -3
            data = np.array(rounded(self.rng.integers(low, 4, shape), step.dtype))
            if step.dtype in PRECISION and data.size and self.rng.random() < 0.04:
                places = self.rng.integers(data.size, size=self.rng.integers(1, 3))
                data.flat[places] = self.rng.choice([np.nan, np.inf, -np.inf], places.size)
            return data
        bound, kind = indices
        if kind == "distinct":
            return self.rng.permutation(bound).astype(np.int32)
        return self.rng.integers(-bound, bound, shape).astype(np.int32)

    def compute(self, step):
        """NumPy's value of a step, and the bound on ferrule's error."""

        def evaluate(operands):
            names = {f"v{x}": value for x, value in zip(step.inputs, operands, strict=True)}
            return np.asarray(
                eval(compiled(step.text), {"xp": np, **HELPERS, **self.numbers, **names})
            )

        operands, errors = ([part[x] for x in step.inputs] for part in (self.values, self.errors))
        if self.graph.differentiable:
            # Rounding decides which side of a jump a value is on: tanh(16) is 1 in float32.
            if step.rule == "jump":
                operands = [rounded(x, "float32") if x.dtype.kind == "f" else x for x in operands]
            result = evaluate(operands)
            return result.astype(np.float64) if step.dtype in PRECISION else result, 0.0
        for n, x in enumerate(step.inputs):
            if x in step.promotes:
                operands[n] = rounded(operands[n], step.operand_dtype)
        result = evaluate(operands)
        if step.dtype != "float64" and result.dtype.kind == "f":
            result = result.astype(np.float32)
        result = rounded(result, step.dtype)
        return result, error_bound(step, operands, errors, result, evaluate)

    def inputs(self):
        return {
            i: to_ferrule(self.values[i], self.graph.steps[i].dtype) for i in self.graph.sources
        }

    def build(self, inputs, evaluate=None):
        """The held arrays. All others, `inputs` too, are let go after their last use."""
        graph, names = self.graph, {"xp": mx, **HELPERS, **self.numbers}
        for i, step in enumerate(graph.steps):
            names[f"v{i}"] = (
                inputs.pop(i) if i in graph.sources else eval(compiled(step.text), names)
            )
            for x in set(step.inputs):
                if graph.last_use[x] == i and not graph.steps[x].is_held:
                    del names[f"v{x}"]
            if evaluate and step.evaluates:
                evaluate([names[f"v{x}"] for x in step.evaluates])
        return {i: names.pop(f"v{i}") for i in graph.held}

    def check(self, arrays):
        """Compares ferrule's arrays, by their steps' numbers, with NumPy's values."""
        for i, array in arrays.items():
            got, wanted, bound = to_numpy(array), self.values[i], self.errors[i]
            if (got.shape, dtype_name(array)) != (wanted.shape, self.graph.steps[i].dtype):
                raise MismatchError(f"v{i} is {dtype_name(array)} of shape {got.shape}")
            counts["unchecked" if math.isinf(bound) else "bounded" if bound else "exact"] += 1
            if 0 < bound < math.inf:
                wrong = ~(np.abs(got - wanted) <= bound)
            else:
                wrong = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
            if not math.isinf(bound) and wrong.any():
                place = tuple(int(n) for n in np.argwhere(wrong)[0])
                raise MismatchError(
                    f"v{i}{list(place)} is {got[place]}, not {wanted[place]} within {bound:.3g}; "
                    f"{wrong.sum()} of {wrong.size} are wrong"
                )
