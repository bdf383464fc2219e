"""Convolutions. Channels come last, and a weight is (outputs, *kernel, inputs / groups)."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import ferrule.core as mx
from ferrule.nn.layers._arguments import Sizes, per_axis, uniform_weights
from ferrule.nn.layers.base import Module


class _Filters(Module):
    """The parameters of a convolution, plain or transposed."""

    _rank: ClassVar[int]
    _convolve: ClassVar[Callable[..., mx.array]]
    _options: ClassVar[tuple[str, ...]]

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, bias: bool, groups: int = 1
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{type(self).__name__}: {in_channels} input and {out_channels} output channels "
                f"do not both divide into {groups} groups."
            )
        kernel = per_axis(kernel_size, self._rank, self, "kernel_size")
        shape = (out_channels, *kernel, in_channels // groups)
        self.weight = uniform_weights(shape, math.prod(shape[1:]))
        if bias:
            self.bias = mx.zeros((out_channels,))
        self.groups = groups

    def _spread(self, sizes: Sizes, name: str) -> Any:
        spread = per_axis(sizes, self._rank, self, name)
        return spread[0] if self._rank == 1 else spread

    def _extra_repr(self) -> str:
        outputs, *kernel, inputs = self.weight.shape
        options = "".join(f"{name}={getattr(self, name)}, " for name in self._options)
        return (
            f"{inputs * self.groups}, {outputs}, kernel_size={self._spread(kernel, 'kernel_size')}"
            f", {options}bias={'bias' in self}"
        )

    def __call__(self, x: mx.array) -> mx.array:
        options = {name: getattr(self, name) for name in self._options}
        y = type(self)._convolve(x, self.weight, **options)
        return y + self.bias if "bias" in self else y


class _Convolution(_Filters):
    _options = ("stride", "padding", "dilation", "groups")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias, groups)
        self.stride = self._spread(stride, "stride")
        self.padding = self._spread(padding, "padding")
        self.dilation = dilation


class Conv1d(_Convolution):
    """Convolves sequences of shape (N, L, C)."""

    _rank = 1
    _convolve = mx.conv1d


class Conv2d(_Convolution):
    """Convolves images of shape (N, H, W, C)."""

    _rank = 2
    _convolve = mx.conv2d


class Conv3d(_Convolution):
    """Convolves volumes of shape (N, D, H, W, C)."""

    _rank = 3
    _convolve = mx.conv3d

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        bias: bool = True,
        groups: int = 1,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
