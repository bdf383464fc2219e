"""Initialisers. Each gives a function that makes new values in the shape of an array.

For a whole model: `model.apply(nn.init.normal())`.
"""

import math
from collections.abc import Callable

import ferrule.core as mx

Initializer = Callable[..., mx.array]
Draw = Callable[[mx.array, float, mx.Dtype], mx.array]


def _matrix_shape(a: mx.array, name: str) -> tuple[int, int]:
    if a.ndim != 2:
        raise ValueError(f"init.{name}: the array has shape {a.shape}, but must be a matrix.")
    return a.shape[0], a.shape[1]


def _fans(a: mx.array) -> dict[str, int]:
    """How many inputs feed an output and the reverse, for a weight (outputs, *kernel, inputs)."""
    if a.ndim < 2:
        raise ValueError(f"init: a weight needs two axes to have fans, but has shape {a.shape}.")
    kernel = math.prod(a.shape[1:-1])
    return {"fan_in": a.shape[-1] * kernel, "fan_out": a.shape[0] * kernel}


def _normal(a: mx.array, deviation: float, dtype: mx.Dtype) -> mx.array:
    return mx.random.normal(a.shape, dtype, scale=deviation)


def _uniform(a: mx.array, deviation: float, dtype: mx.Dtype) -> mx.array:
    bound = math.sqrt(3) * deviation
    return mx.random.uniform(-bound, bound, a.shape, dtype)


def _glorot(draw: Draw, dtype: mx.Dtype) -> Initializer:
    def initialize(a: mx.array, gain: float = 1.0) -> mx.array:
        return draw(a, gain * math.sqrt(2 / sum(_fans(a).values())), dtype)

    return initialize


def _he(draw: Draw, dtype: mx.Dtype) -> Initializer:
    def initialize(a: mx.array, mode: str = "fan_in", gain: float = 1.0) -> mx.array:
        fans = _fans(a)
        if mode not in fans:
            raise ValueError(f"init: mode is {mode!r}, but must be one of {list(fans)}.")
        return draw(a, gain / math.sqrt(fans[mode]), dtype)

    return initialize


def constant(value: float, dtype: mx.Dtype = mx.float32) -> Initializer:
    """`value` everywhere."""
    return lambda a: mx.full(a.shape, value, dtype)


def normal(mean: float = 0.0, std: float = 1.0, dtype: mx.Dtype = mx.float32) -> Initializer:
    """Normal draws."""
    return lambda a: mx.random.normal(a.shape, dtype, loc=mean, scale=std)


def uniform(low: float = 0.0, high: float = 1.0, dtype: mx.Dtype = mx.float32) -> Initializer:
    """Even draws from [low, high)."""
    return lambda a: mx.random.uniform(low, high, a.shape, dtype)


def identity(dtype: mx.Dtype = mx.float32) -> Initializer:
    """The identity, for a square matrix."""

    def initialize(a: mx.array) -> mx.array:
        rows, columns = _matrix_shape(a, "identity")
        if rows != columns:
            raise ValueError(f"init.identity: the array has shape {a.shape}, but must be square.")
        return mx.eye(rows, dtype=dtype)

    return initialize


def glorot_normal(dtype: mx.Dtype = mx.float32) -> Initializer:
    """Normal draws of variance 2 / (fan_in + fan_out). The function also takes a `gain`."""
    return _glorot(_normal, dtype)


def glorot_uniform(dtype: mx.Dtype = mx.float32) -> Initializer:
    """Even draws of variance 2 / (fan_in + fan_out). The function also takes a `gain`."""
    return _glorot(_uniform, dtype)


def he_normal(dtype: mx.Dtype = mx.float32) -> Initializer:
    """Normal draws of variance 1 / fan. The function also takes a `mode`, "fan_in" or "fan_out",
    and a `gain`."""
    return _he(_normal, dtype)


def he_uniform(dtype: mx.Dtype = mx.float32) -> Initializer:
    """As `he_normal`, with even draws."""
    return _he(_uniform, dtype)


def sparse(
    sparsity: float, mean: float = 0.0, std: float = 1.0, dtype: mx.Dtype = mx.float32
) -> Initializer:
    """A matrix of normal draws, with at least that share of each row zero."""

    def initialize(a: mx.array) -> mx.array:
        zeros = math.ceil(sparsity * _matrix_shape(a, "sparse")[1])
        ranks = mx.argsort(mx.argsort(mx.random.uniform(shape=a.shape), axis=1), axis=1)
        return mx.where(ranks < zeros, 0, normal(mean, std, dtype)(a))

    return initialize


def orthogonal(gain: float = 1.0, dtype: mx.Dtype = mx.float32) -> Initializer:
    """A random matrix with orthonormal rows or columns, whichever are fewer, times `gain`."""

    def initialize(a: mx.array) -> mx.array:
        rows, columns = _matrix_shape(a, "orthogonal")
        size = max(rows, columns)
        q, r = mx.linalg.qr(mx.random.normal((size, size)), stream=mx.cpu)
        # Without these signs the draw would favour some rotations (Mezzadri, 2007).
        return (gain * (q * mx.sign(mx.diag(r)))[:rows, :columns]).astype(dtype)

    return initialize
