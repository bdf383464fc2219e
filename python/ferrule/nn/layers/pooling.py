"""The maximum or the mean of each window. Channels come last."""

import functools
import math
from typing import ClassVar

import ferrule.core as mx
from ferrule.nn._precision import widened
from ferrule.nn.layers._arguments import Sizes, per_axis
from ferrule.nn.layers._sliding_maximum import sliding_maximum
from ferrule.nn.layers.base import Module


class _Pool(Module):
    _rank: ClassVar[int]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__()
        self._kernel_size = per_axis(kernel_size, self._rank, self, "kernel_size")
        self._stride = per_axis(
            kernel_size if stride is None else stride, self._rank, self, "stride"
        )
        self._padding = per_axis(padding, self._rank, self, "padding")
        if min(self._kernel_size + self._stride) < 1 or min(self._padding) < 0:
            raise ValueError(
                f"{self!r}: kernel_size and stride must be positive, and padding not negative."
            )

    def _extra_repr(self) -> str:
        return f"kernel_size={self._kernel_size}, stride={self._stride}, padding={self._padding}"

    def _window_axes(self) -> tuple[int, ...]:
        return tuple(range(2, 2 * self._rank + 1, 2))

    def _check(self, x: mx.array) -> None:
        if x.ndim != self._rank + 2:
            raise ValueError(
                f"{type(self).__name__}: x has shape {x.shape}, but needs a batch, {self._rank} "
                "spatial axes and channels."
            )
        sizes = [size + 2 * width for size, width in zip(x.shape[1:-1], self._padding, strict=True)]
        if any(size < kernel for size, kernel in zip(sizes, self._kernel_size, strict=True)):
            padded = (x.shape[0], *sizes, x.shape[-1])
            raise ValueError(f"{self!r}: the kernel is larger than x, which is {padded} padded.")

    def _windows(self, x: mx.array, filler: float) -> mx.array:
        """Of shape (N, windows, kernel, ..., windows, kernel, C): a pair for each spatial axis."""
        if any(self._padding):
            widths = [(0, 0), *[(width, width) for width in self._padding], (0, 0)]
            x = mx.pad(x, widths, constant_values=filler)
        pairs = zip(self._window_axes(), self._kernel_size, self._stride, strict=True)
        return functools.reduce(lambda y, pair: _unfold(y, *pair), pairs, x)


def _unfold(x: mx.array, axis: int, kernel: int, stride: int) -> mx.array:
    """Makes the axis before `axis` into windows, with their elements along `axis`.

    Slices are used, not strides that overlap, so that the gradient needs no scatter.
    """
    before = (slice(None),) * (axis - 1)
    count = (x.shape[axis - 1] - kernel) // stride + 1
    if kernel == stride:
        return mx.unflatten(x[(*before, slice(count * kernel))], axis - 1, (count, kernel))
    reach = (count - 1) * stride + 1
    return mx.stack([x[(*before, slice(k, k + reach, stride))] for k in range(kernel)], axis)


class _MaxPool(_Pool):
    def __call__(self, x: mx.array) -> mx.array:
        self._check(x)
        if self._kernel_size != self._stride and mx.issubdtype(x.dtype, mx.floating):
            return sliding_maximum(x, self._kernel_size, self._stride, self._padding)
        lowest = mx.iinfo(x.dtype).min if mx.issubdtype(x.dtype, mx.integer) else -math.inf
        return mx.max(self._windows(x, lowest), self._window_axes())


class _AvgPool(_Pool):
    def __call__(self, x: mx.array) -> mx.array:
        self._check(x)
        is_tiling = self._kernel_size == self._stride and not any(self._padding)
        if is_tiling or x.size == 0 or not mx.issubdtype(x.dtype, mx.floating):
            return mx.mean(self._windows(x, 0), self._window_axes())
        # A depthwise convolution reads overlapping windows where they lie.
        wide = widened(x)
        ones = mx.ones((x.shape[-1], *self._kernel_size, 1), wide.dtype)
        sums = mx.conv_general(wide, ones, self._stride, self._padding, groups=x.shape[-1])
        return (sums / math.prod(self._kernel_size)).astype(x.dtype)


class MaxPool1d(_MaxPool):
    """The maximum of each window of (N, L, C)."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window of (N, H, W, C)."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The maximum of each window of (N, D, H, W, C)."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """The mean of each window of (N, L, C). Padding counts as zeros."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of (N, H, W, C). Padding counts as zeros."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window of (N, D, H, W, C). Padding counts as zeros."""

    _rank = 3
