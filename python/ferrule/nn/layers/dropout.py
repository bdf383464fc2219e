"""Layers that zero a random part of their input in training."""

import ferrule.core as mx
from ferrule.nn._precision import rounded_like, widened
from ferrule.nn.layers.base import Module


class Dropout(Module):
    """Zeroes each element with probability `p`, and scales the rest so that the mean is kept."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"{type(self).__name__}: p is {p}, but must be in [0, 1).")
        self.p = p

    @property
    def _p_1(self) -> float:
        """MLX's private name for the share that is kept, which libraries read and set."""
        return 1 - self.p

    @_p_1.setter
    def _p_1(self, kept: float) -> None:
        self.p = 1 - kept

    def _extra_repr(self) -> str:
        return f"p={self.p}"

    def _mask_shape(self, x: mx.array) -> tuple[int, ...]:
        return x.shape

    def __call__(self, x: mx.array) -> mx.array:
        shape = self._mask_shape(x)
        if self.p == 0 or not self.training:
            return x
        kept = 1 - self.p
        y = mx.where(mx.random.bernoulli(kept, shape), widened(x), 0) * (1 / kept)
        return rounded_like(y, x)


def _one_for_each_channel(x: mx.array, spatial_axes: int) -> tuple[int, ...]:
    if x.ndim - spatial_axes not in (1, 2):
        raise ValueError(
            f"Dropout{spatial_axes}d: x has shape {x.shape}, but must have {spatial_axes} spatial "
            "axes and then channels, with or without a batch."
        )
    return (*x.shape[: -1 - spatial_axes], *[1] * spatial_axes, x.shape[-1])


class Dropout2d(Dropout):
    """Zeroes whole channels of images, which are (N, H, W, C) or (H, W, C)."""

    def _mask_shape(self, x: mx.array) -> tuple[int, ...]:
        return _one_for_each_channel(x, 2)


class Dropout3d(Dropout):
    """Zeroes whole channels of volumes, which are (N, D, H, W, C) or (D, H, W, C)."""

    def _mask_shape(self, x: mx.array) -> tuple[int, ...]:
        return _one_for_each_channel(x, 3)
