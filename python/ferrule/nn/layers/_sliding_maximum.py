"""The maxima of windows that overlap, and their derivatives, with no window ever laid out.

Each is one element-wise formula of shifted views. Equal maxima share a window's gradient, as in
`mx.max`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import ferrule.core as mx
from ferrule.nn._precision import widened


@dataclass
class _Axis:
    """The padded axis is a row of cells, each `stride` long. Window i starts at cell i."""

    size: int
    kernel: int
    stride: int
    padding: int

    def __post_init__(self) -> None:
        self.windows = (self.size + 2 * self.padding - self.kernel) // self.stride + 1
        self.reach = math.ceil(self.kernel / self.stride)
        filled = math.ceil((self.padding + self.size) / self.stride)
        self.cells = max(filled, self.windows + self.reach - 1)

    def under_tap(self, tap: int) -> slice:
        return slice(tap, tap + self.windows * self.stride, self.stride)


def _total(terms: Iterable[mx.array]) -> mx.array:
    return functools.reduce(operator.add, map(widened, terms))


def _pad(x: mx.array, widths: Iterable[tuple[int, int]], filler: float) -> mx.array:
    return mx.pad(x, [(0, 0), *widths, (0, 0)], constant_values=filler)


def _taps(x: mx.array, axes: Sequence[_Axis]) -> list[mx.array]:
    """For each place in a window, that element of every window."""
    slices = (map(axis.under_tap, range(axis.kernel)) for axis in axes)
    return [x[(slice(None), *each)] for each in itertools.product(*slices)]


def _share(amount: mx.array, x: mx.array, maxima: mx.array, axes: Sequence[_Axis]) -> mx.array:
    winners = _total((tap == maxima).astype(mx.float32) for tap in _taps(x, axes))
    return (amount / mx.maximum(winners, 1)).astype(x.dtype)


def _vjp(x: mx.array, cotangent: mx.array, maxima: mx.array, axes: Sequence[_Axis]) -> mx.array:
    """Each cell collects from the windows that start in it, and in the few cells before it."""
    widths = [(axis.reach - 1, axis.cells - axis.windows) for axis in axes]
    shares = _pad(_share(cotangent, x, maxima, axes), widths, 0)
    maxima = _pad(maxima, widths, 0)
    sizes = [size for axis in axes for size in (axis.cells, axis.stride)]
    cells = x.reshape(x.shape[0], *sizes, x.shape[-1])

    def collect(distances: Sequence[int]) -> mx.array:
        index: list[slice | None] = [slice(None)]
        for axis, distance in zip(axes, distances, strict=True):
            first = axis.reach - 1 - distance
            index += [slice(first, first + axis.cells), None]
        term = mx.where(cells == maxima[tuple(index)], shares[tuple(index)], 0)
        for i, (axis, distance) in enumerate(zip(axes, distances, strict=True)):
            if (covered := axis.kernel - distance * axis.stride) < axis.stride:
                places = mx.arange(axis.stride).reshape(-1, *[1] * (2 * (len(axes) - i) - 1))
                term = mx.where(places < covered, term, 0)
        return term

    terms = map(collect, itertools.product(*(range(axis.reach) for axis in axes)))
    # Behind a plain reshape, eval would store each term, and add them up in the next kernel.
    return mx.as_strided(_total(terms).astype(x.dtype), x.shape)


def sliding_maximum(
    x: mx.array, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> mx.array:
    """For floats of shape (N, ..., C)."""
    axes = list(map(_Axis, x.shape[1:-1], kernel, stride, padding))

    def maxima_of(padded: mx.array) -> mx.array:
        return functools.reduce(mx.maximum, _taps(padded, axes))

    def jvp(padded: mx.array, tangent: mx.array) -> mx.array:
        maxima = maxima_of(padded)
        pairs = zip(_taps(padded, axes), _taps(tangent, axes), strict=True)
        won = _total(mx.where(tap == maxima, slope, 0) for tap, slope in pairs)
        return _share(won, padded, maxima, axes)

    function = mx.custom_function(maxima_of, only_refine=True)
    function.jvp(jvp)
    function.vjp(functools.partial(_vjp, axes=axes))
    widths = [(axis.padding, axis.cells * axis.stride - axis.padding - axis.size) for axis in axes]
    return cast(mx.array, function(_pad(x, widths, -math.inf)))
