"""What whole programs need beyond a `Framework`, and the ways in which each framework runs them."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import frameworks
from frameworks import Array, Function, Shape

T = TypeVar("T")
Ways = dict[str, Callable[[], Any]]


def repeated(step: Function, count: int, state: Any, *args: Any) -> Any:
    for _ in range(count):
        state = step(state, *args)
    return state


class Kit:
    """The defaults are for MLX's API. `xp` has what all the frameworks spell as NumPy does."""

    def __init__(self, framework: frameworks.Framework, on_gpu: bool, is_large: bool) -> None:
        self.framework, self.xp, self.is_large = framework, framework.xp, is_large
        self.single = framework.float32
        self.half = framework.bfloat16 if on_gpu else framework.float32
        self.cast, self.sum, self.max = framework.cast, framework.sum, framework.max
        self.sigmoid, self.rsqrt, self.pick = framework.sigmoid, framework.rsqrt, framework.pick

    def size(self, large: T, small: T) -> T:
        return large if self.is_large else small

    def normal(self, *shape: int, scale: float = 1.0, dtype: Any = None) -> Array:
        return self.framework.randn(shape, dtype or self.single, scale)

    def floats(self, values: Any) -> Array:
        return self.framework.floats(np.asarray(values, np.float32))

    def uniform(self, *shape: int, seed: int = 0) -> Array:
        return self.floats(np.random.default_rng(seed).random(shape, np.float32))

    def integers(self, below: int, *shape: int, seed: int = 0) -> Array:
        return self.framework.ints(np.random.default_rng(seed).integers(0, below, shape))

    def once(self, function: Function, *args: Any) -> Ways:
        return {"": lambda: function(*args)}

    def repeat(self, step: Function, count: int, state: Any, *args: Any) -> Ways:
        return {"": lambda: repeated(step, count, state, *args)}

    def later_ways(self, ways: Ways) -> Ways:
        """Those that need the others to have run."""
        return {}

    def scan(self, step: Function, state: Any, xs: Array) -> tuple[Any, Array]:
        outputs = []
        for t in range(xs.shape[0]):
            state, output = step(state, xs[t])
            outputs.append(output)
        return state, self.xp.stack(outputs)

    def lstm(self, cell: Function, x: Array, wx: Array, wh: Array) -> Array:
        def step(state: tuple[Array, Array], gates: Array) -> tuple[Any, Array]:
            h, c = cell(gates + state[0] @ wh.T, state[1])
            return (h, c), h

        zeros = self.xp.zeros((x.shape[1], wh.shape[1]), x.dtype)
        return self.scan(step, (zeros, zeros), x @ wx.T)[1]

    def grad(self, function: Function, has_lstm: bool = False) -> Function:
        gradient: Function = self.xp.grad(function)
        return gradient

    def vmap(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        batched: Function = self.xp.vmap(function, axes)
        return batched

    def conv(self, x: Array, w: Array) -> Array:
        """3 by 3 with padding, and the channels last."""
        return self.framework.conv(x, w)

    def softmax(self, x: Array, axis: int = -1) -> Array:
        return self.xp.softmax(x, axis=axis)

    def logsumexp(self, x: Array, axis: int) -> Array:
        return self.xp.logsumexp(x, axis=axis, keepdims=True)

    def erf(self, x: Array) -> Array:
        return self.xp.erf(x)

    def indices(self, x: Array) -> Array:
        return x.astype(self.xp.int32)

    def transpose(self, x: Array, *order: int) -> Array:
        return self.xp.transpose(x, order)

    def pad(self, x: Array, widths: list[tuple[int, int]]) -> Array:
        return self.xp.pad(x, widths)

    def add_rows(self, count: int, rows: Array, x: Array) -> Array:
        return self.xp.zeros((count, *x.shape[1:]), x.dtype).at[rows].add(x)

    def smallest(self, x: Array, count: int) -> Array:
        """The indices of those in each row, in order."""
        return self.xp.argsort(x, axis=-1)[..., :count]

    def cholesky(self, a: Array) -> Array:
        return self.xp.linalg.cholesky(a)

    def solve_lower(self, a: Array, b: Array) -> Array:
        return self.xp.linalg.solve_triangular(a, b)

    def solve(self, a: Array, b: Array) -> Array:
        return self.xp.linalg.solve(a, b)

    def zeros(self, shape: Shape, like: Array) -> Array:
        return self.xp.zeros(shape, like.dtype)


class TorchKit(Kit):
    """It runs eagerly, compiled, and on a GPU as a CUDA graph of the compiled call."""

    compiles = True

    def _ways(self, make: Callable[[Function], Callable[[], Any]], function: Function) -> Ways:
        ways = {"eager": make(function)}
        if self.compiles:
            ways["compile"] = make(self.xp.compile(function, dynamic=False))
        return ways

    def once(self, function: Function, *args: Any) -> Ways:
        return self._ways(lambda f: functools.partial(f, *args), function)

    def repeat(self, step: Function, count: int, state: Any, *args: Any) -> Ways:
        return self._ways(lambda f: functools.partial(repeated, f, count, state, *args), step)

    def later_ways(self, ways: Ways) -> Ways:
        if self.half == self.single or not ways:
            return {}
        graph = self.xp.cuda.CUDAGraph()
        with self.xp.cuda.graph(graph):
            result = [*ways.values()][-1]()
        return {"graph": lambda: (graph.replay(), result)[1]}

    def lstm(self, cell: Function, x: Array, wx: Array, wh: Array) -> Array:
        zeros = x.new_zeros((1, x.shape[1], wh.shape[1]))
        return self.xp.lstm(x, (zeros, zeros), (wx, wh), False, 1, 0.0, True, False, False)[0]

    def grad(self, function: Function, has_lstm: bool = False) -> Function:
        if not has_lstm:
            gradient: Function = self.xp.func.grad(function)
            return gradient
        # Neither torch.func nor the compiler takes the fused layer.
        self.compiles = False
        return lambda *args: self.framework.grad(function)(*args)[1]

    def vmap(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        batched: Function = self.xp.func.vmap(function, axes)
        return batched

    def conv(self, x: Array, w: Array) -> Array:
        return self.framework.conv(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2))

    def logsumexp(self, x: Array, axis: int) -> Array:
        return x.logsumexp(axis, keepdim=True)

    def indices(self, x: Array) -> Array:
        return x.long()

    def transpose(self, x: Array, *order: int) -> Array:
        return x.permute(order)

    def pad(self, x: Array, widths: list[tuple[int, int]]) -> Array:
        return self.xp.nn.functional.pad(x, [side for pair in widths[::-1] for side in pair])

    def add_rows(self, count: int, rows: Array, x: Array) -> Array:
        return x.new_zeros((count, *x.shape[1:])).index_add(0, rows, x)

    def smallest(self, x: Array, count: int) -> Array:
        return x.topk(count, largest=False).indices

    def cholesky(self, a: Array) -> Array:
        return self.xp.linalg.cholesky_ex(a).L

    def solve_lower(self, a: Array, b: Array) -> Array:
        return self.xp.linalg.solve_triangular(a, b, upper=False)

    def solve(self, a: Array, b: Array) -> Array:
        return self.xp.linalg.solve_ex(a, b).result

    def zeros(self, shape: Shape, like: Array) -> Array:
        return like.new_zeros(shape)


class JaxKit(Kit):
    """It runs under jit, with JAX's own loops."""

    @property
    def _jax(self) -> Any:
        return importlib.import_module("jax")

    def once(self, function: Function, *args: Any) -> Ways:
        return super().once(self._jax.jit(function), *args)

    def repeat(self, step: Function, count: int, state: Any, *args: Any) -> Ways:
        def loop(state: Any, *args: Any) -> Any:
            return self._jax.lax.fori_loop(0, count, lambda _, now: step(now, *args), state)

        return self.once(loop, state, *args)

    def scan(self, step: Function, state: Any, xs: Array) -> tuple[Any, Array]:
        last, outputs = self._jax.lax.scan(step, state, xs)
        return last, outputs

    def grad(self, function: Function, has_lstm: bool = False) -> Function:
        gradient: Function = self._jax.grad(function)
        return gradient

    def vmap(self, function: Function, axes: tuple[int | None, ...]) -> Function:
        batched: Function = self._jax.vmap(function, axes)
        return batched

    def softmax(self, x: Array, axis: int = -1) -> Array:
        return self._jax.nn.softmax(x, axis)

    def logsumexp(self, x: Array, axis: int) -> Array:
        return self._jax.nn.logsumexp(x, axis, keepdims=True)

    def erf(self, x: Array) -> Array:
        return self._jax.lax.erf(x)

    def smallest(self, x: Array, count: int) -> Array:
        return self._jax.lax.top_k(-x, count)[1]

    def solve_lower(self, a: Array, b: Array) -> Array:
        return self._jax.scipy.linalg.solve_triangular(a, b, lower=True)


def open_kit(name: str, device: str, is_large: bool) -> Kit:
    kind = {"torch": TorchKit, "jax": JaxKit}.get(name, Kit)
    return kind(frameworks.open_framework(name, device), device == "gpu", is_large)
