"""Transposed convolutions. Channels come last, and a weight is (outputs, *kernel, inputs)."""

import ferrule.core as mx
from ferrule.nn.layers._arguments import Sizes
from ferrule.nn.layers.convolution import _Filters


class _TransposedConvolution(_Filters):
    _options = ("stride", "padding", "dilation", "output_padding")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        output_padding: Sizes = 0,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias)
        self.stride = self._spread(stride, "stride")
        self.padding = self._spread(padding, "padding")
        self.dilation = dilation
        self.output_padding = self._spread(output_padding, "output_padding")


class ConvTranspose1d(_TransposedConvolution):
    """The transpose of `Conv1d`, for sequences of shape (N, L, C)."""

    _rank = 1
    _convolve = mx.conv_transpose1d


class ConvTranspose2d(_TransposedConvolution):
    """The transpose of `Conv2d`, for images of shape (N, H, W, C)."""

    _rank = 2
    _convolve = mx.conv_transpose2d


class ConvTranspose3d(_TransposedConvolution):
    """The transpose of `Conv3d`, for volumes of shape (N, D, H, W, C)."""

    _rank = 3
    _convolve = mx.conv_transpose3d
