"""Resizing of the spatial axes, one axis at a time."""

import math
from collections.abc import Callable, Sequence

import ferrule.core as mx
from ferrule.nn.layers.base import Module

Filter = Callable[[mx.array], mx.array]


def _triangle(distance: mx.array) -> mx.array:
    return mx.maximum(1 - distance, 0)


def _cubic(a: float) -> Filter:
    """The filter of Keys (1981)."""

    def weigh(distance: mx.array) -> mx.array:
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        return mx.where(distance <= 1, near, mx.where(distance < 2, far, 0))

    return weigh


class Upsample(Module):
    """Resizes the axes between the batch and the channels, each by its `scale_factor`.

    `mode` is "nearest", "linear" or "cubic". With `align_corners` the first and last samples keep
    their values. `antialias` widens the filter for a factor below 1, and takes the cubic filter's
    parameter as -0.5, not -0.75.
    """

    def __init__(
        self,
        scale_factor: float | Sequence[float],
        mode: str = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
    ) -> None:
        super().__init__()
        if mode not in ("nearest", "linear", "cubic"):
            raise ValueError(f"Upsample: mode is {mode!r}, not 'nearest', 'linear' or 'cubic'.")
        if antialias and (align_corners or mode == "nearest"):
            raise ValueError("Upsample: antialias goes with neither align_corners nor 'nearest'.")
        self.scale_factor = (
            tuple(map(float, scale_factor))
            if isinstance(scale_factor, Sequence)
            else float(scale_factor)
        )
        self.mode = mode
        self.align_corners = align_corners
        self.antialias = antialias

    def _extra_repr(self) -> str:
        return (
            f"scale_factor={self.scale_factor}, mode={self.mode!r}, "
            f"align_corners={self.align_corners}, antialias={self.antialias}"
        )

    def _positions(self, size: int, factor: float) -> mx.array:
        """Where in the input each sample of the output lies."""
        count = int(size * factor)
        places = mx.arange(count, dtype=mx.float32)
        if self.align_corners:
            return places * ((size - 1) / max(count - 1, 1))
        return (places - (count - 1) / 2) / factor + (size - 1) / 2

    def _nearest(self, x: mx.array, axis: int, factor: float) -> mx.array:
        if factor.is_integer():
            return mx.repeat(x, int(factor), axis)
        size = x.shape[axis]
        count = int(size * factor)
        places = mx.arange(count, dtype=mx.float32)
        step = size / max(count, 1)
        nearest = mx.round((places + 0.5) * step - 0.5) if count > size else places * step
        return mx.take(x, mx.minimum(nearest.astype(mx.int32), size - 1), axis)

    def _filtered(self, x: mx.array, axis: int, factor: float) -> mx.array:
        size = x.shape[axis]
        weigh: Filter = _triangle
        radius = 1
        if self.mode == "cubic":
            radius, weigh = (2, _cubic(-0.5 if self.antialias else -0.75))
        stretch = max(1 / factor, 1) if self.antialias else 1
        reach = math.ceil(radius * stretch)
        positions = self._positions(size, factor)
        taps = mx.floor(positions) + mx.arange(1 - reach, reach + 1)[:, None]
        weights = weigh(mx.abs(taps - positions) / stretch)
        if self.antialias:  # Taps beyond the edge are dropped; otherwise they repeat the edge.
            weights = mx.where((taps >= 0) & (taps < size), weights, 0)
            weights = weights / weights.sum(0)
        weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        indices = mx.clip(taps, 0, size - 1).astype(mx.int32)
        terms = [mx.take(x, indices[tap], axis) * weights[tap] for tap in range(2 * reach)]
        return sum(terms[1:], start=terms[0])

    def __call__(self, x: mx.array) -> mx.array:
        rank = x.ndim - 2
        factors = self.scale_factor
        factors = factors if isinstance(factors, tuple) else (factors,) * rank
        if rank < 1 or len(factors) != rank or min(factors) <= 0:
            raise ValueError(
                f"Upsample: x has shape {x.shape}, and needs a positive factor for each axis "
                f"between its first and its last, but scale_factor is {self.scale_factor}."
            )
        resize = self._nearest if self.mode == "nearest" else self._filtered
        y = x
        for axis, factor in enumerate(factors, start=1):
            y = resize(y, axis, factor)
        return y.astype(x.dtype) if mx.issubdtype(x.dtype, mx.floating) else y


def upsample_nearest(x: mx.array, scale_factor: Sequence[float]) -> mx.array:
    """`Upsample` in the mode "nearest", with a factor for each spatial axis."""
    return Upsample(scale_factor)(x)


def upsample_linear(
    x: mx.array, scale_factor: Sequence[float], align_corners: bool = False, antialias: bool = False
) -> mx.array:
    """`Upsample` in the mode "linear"."""
    return Upsample(scale_factor, "linear", align_corners, antialias)(x)


def upsample_cubic(
    x: mx.array, scale_factor: Sequence[float], align_corners: bool = False, antialias: bool = False
) -> mx.array:
    """`Upsample` in the mode "cubic"."""
    return Upsample(scale_factor, "cubic", align_corners, antialias)(x)
