"""The few calls that the yardstick's workloads are written against, for each framework."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any
Dtype = Any
Function = Callable[..., Any]
Shape = tuple[int, ...]
Axis = int | tuple[int, ...]

NAMES = ("ferrule", "ferrule-compile", "mlx", "torch", "torch-compile", "jax")
# Of a prime length, so that no two rows are alike.
_POOL = np.random.default_rng(0).standard_normal(1_048_573, np.float32)


class Framework(ABC):
    """The defaults are NumPy's spellings, on the module `xp`."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.float32, self.bfloat16 = xp.float32, xp.bfloat16
        self.drawn = 0

    @abstractmethod
    def finish(self, result: Any) -> None:
        """Returns once the result is computed."""

    @abstractmethod
    def grad(self, function: Function) -> Function:
        """Gives the value and the gradients with respect to the first argument, a list."""

    @abstractmethod
    def attention(self, q: Array, k: Array, v: Array, causal: bool) -> Array: ...

    @abstractmethod
    def conv(self, x: Array, w: Array) -> Array:
        """3 by 3 with padding, on operands from `image`. The result has its channels last."""

    def wrap(self, function: Function) -> Function:
        """Compiles it, in the frameworks that are measured compiled."""
        return function

    def take_peak_bytes(self) -> int | None:
        """The most that arrays have taken since the last call, if the framework can tell."""
        return None

    def floats(self, values: Any) -> Array:
        return self.xp.array(values)

    def ints(self, values: Any) -> Array:
        return self.xp.array(values.astype(np.int32))

    def cast(self, x: Array, dtype: Dtype) -> Array:
        return x.astype(dtype)

    def max(self, x: Array, axis: Axis) -> Array:
        return self.xp.max(x, axis=axis, keepdims=True)

    def sum(self, x: Array, axis: Axis) -> Array:
        return self.xp.sum(x, axis=axis, keepdims=True)

    def logsumexp(self, x: Array) -> Array:
        return self.xp.logsumexp(x, axis=-1, keepdims=True)

    def rsqrt(self, x: Array) -> Array:
        return self.xp.rsqrt(x)

    def sigmoid(self, x: Array) -> Array:
        return self.xp.sigmoid(x)

    def transposed(self, x: Array) -> Array:
        return self.xp.contiguous(x.T)

    def sort(self, x: Array) -> Array:
        return self.xp.sort(x)

    def pick(self, x: Array, indices: Array) -> Array:
        return self.xp.take_along_axis(x, indices, axis=-1)

    def randn(self, shape: Shape, dtype: Dtype, scale: float = 1.0) -> Array:
        """The same values in every framework."""
        self.drawn += 7919
        values = np.resize(np.roll(_POOL, self.drawn) * np.float32(scale), shape)
        x = self.cast(self.floats(values), dtype)
        self.finish(x)
        return x

    def image(self, shape: Shape, dtype: Dtype) -> Array:
        return self.randn(shape, dtype)

    def sample(self, result: Any) -> list[list[float]]:
        """A few hundred values from each of the first arrays of a result."""
        if isinstance(result, list | tuple):
            return [values for part in result[:2] for values in self.sample(part)]
        is_complex = "complex" in str(result.dtype)
        flat = self.cast(result.imag if is_complex else result, self.float32).reshape(-1)
        return [flat[:: flat.shape[0] // 256 | 1].tolist()]


class Mlx(Framework):
    """MLX's API: the real one or ferrule. No compile(): what a user gets without asking."""

    def __init__(self, package: str, device: str) -> None:
        super().__init__(importlib.import_module(f"{package}.core"))
        self.xp.set_default_device(getattr(self.xp, device))

    def finish(self, result: Any) -> None:
        self.xp.eval(result)

    def take_peak_bytes(self) -> int | None:
        peak: int = self.xp.get_peak_memory()
        self.xp.reset_peak_memory()
        return peak

    def grad(self, function: Function) -> Function:
        gradient: Function = self.xp.value_and_grad(function)
        return gradient

    def attention(self, q: Array, k: Array, v: Array, causal: bool) -> Array:
        return self.xp.fast.scaled_dot_product_attention(
            q, k, v, scale=q.shape[-1] ** -0.5, mask="causal" if causal else None
        )

    def conv(self, x: Array, w: Array) -> Array:
        return self.xp.conv2d(x, w, padding=1)


class CompiledMlx(Mlx):
    def wrap(self, function: Function) -> Function:
        compiled: Function = self.xp.compile(function)
        return compiled


class Torch(Framework):
    def __init__(self, device: str, compiled: bool) -> None:
        super().__init__(importlib.import_module("torch"))
        self._device = "cuda" if device == "gpu" else "cpu"
        self._compiled = compiled

    def finish(self, result: Any) -> None:
        if self._device == "cuda":
            self.xp.cuda.synchronize()

    def take_peak_bytes(self) -> int | None:
        if self._device != "cuda":
            return None
        peak: int = self.xp.cuda.max_memory_allocated()
        self.xp.cuda.reset_peak_memory_stats()
        return peak

    def wrap(self, function: Function) -> Function:
        return self.xp.compile(function, dynamic=False) if self._compiled else function

    def grad(self, function: Function) -> Function:
        forward = self.wrap(function)

        def run(parameters: list[Array], *rest: Array) -> Any:
            parameters = [parameter.detach().requires_grad_() for parameter in parameters]
            loss = forward(parameters, *rest)
            return loss, self.xp.autograd.grad(loss, parameters)

        return run

    def attention(self, q: Array, k: Array, v: Array, causal: bool) -> Array:
        return self.xp.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )

    def conv(self, x: Array, w: Array) -> Array:
        return self.xp.nn.functional.conv2d(x, w, padding=1).permute(0, 2, 3, 1)

    def floats(self, values: Any) -> Array:
        return self.xp.tensor(values, device=self._device)

    def ints(self, values: Any) -> Array:
        return self.xp.tensor(values, device=self._device, dtype=self.xp.int64)

    def cast(self, x: Array, dtype: Dtype) -> Array:
        return x.to(dtype)

    def max(self, x: Array, axis: Axis) -> Array:
        return x.amax(axis, keepdim=True)

    def sum(self, x: Array, axis: Axis) -> Array:
        return x.sum(axis, keepdim=True)

    def logsumexp(self, x: Array) -> Array:
        return x.logsumexp(-1, keepdim=True)

    def transposed(self, x: Array) -> Array:
        return x.T.contiguous()

    def sort(self, x: Array) -> Array:
        return x.sort().values

    def pick(self, x: Array, indices: Array) -> Array:
        return x.gather(-1, indices)

    def image(self, shape: Shape, dtype: Dtype) -> Array:
        return self.randn(shape, dtype).permute(0, 3, 1, 2)


class Jax(Framework):
    def __init__(self, device: str) -> None:
        self._jax = importlib.import_module("jax")
        self._jax.config.update("jax_default_matmul_precision", "highest")
        if device == "cpu":
            self._jax.config.update("jax_platforms", "cpu")
        super().__init__(importlib.import_module("jax.numpy"))
        self._attention = "cudnn" if device == "gpu" else None

    def finish(self, result: Any) -> None:
        self._jax.block_until_ready(result)

    def wrap(self, function: Function) -> Function:
        compiled: Function = self._jax.jit(function)
        return compiled

    def grad(self, function: Function) -> Function:
        return self.wrap(self._jax.value_and_grad(function))

    def attention(self, q: Array, k: Array, v: Array, causal: bool) -> Array:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        return self._jax.nn.dot_product_attention(
            q, k, v, is_causal=causal, implementation=self._attention
        ).swapaxes(1, 2)

    def conv(self, x: Array, w: Array) -> Array:
        return self._jax.lax.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "OHWI", "NHWC")
        )

    def logsumexp(self, x: Array) -> Array:
        return self._jax.nn.logsumexp(x, -1, keepdims=True)

    def rsqrt(self, x: Array) -> Array:
        return self._jax.lax.rsqrt(x)

    def sigmoid(self, x: Array) -> Array:
        return self._jax.nn.sigmoid(x)

    def transposed(self, x: Array) -> Array:
        return x.T


def open_framework(name: str, device: str) -> Framework:
    if name.startswith("torch"):
        return Torch(device, compiled=name == "torch-compile")
    if name == "ferrule-compile":
        return CompiledMlx("ferrule", device)
    return Jax(device) if name == "jax" else Mlx(name, device)
