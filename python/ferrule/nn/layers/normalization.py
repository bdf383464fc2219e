"""Layers that bring features, which lie along the last axis, to a standard size."""

from collections.abc import Iterable

import ferrule.core as mx
from ferrule.nn._precision import rounded_like, widened
from ferrule.nn.layers.base import Module


def _moments(x: mx.array, axes: tuple[int, ...]) -> tuple[mx.array, mx.array]:
    """The variance is taken about a constant, so that its gradient needs no sum of its own."""
    mean = mx.mean(x, axes, keepdims=True)
    centre = mx.stop_gradient(mean)
    return mean, mx.mean(mx.square(x - centre), axes, keepdims=True) - mx.square(mean - centre)


def _normalized(
    layer: Module, x: mx.array, wide: mx.array, mean: mx.array, variance: mx.array
) -> mx.array:
    """`wide`, which is x widened, standardized and then scaled and shifted by the layer.

    In this form all gradients come from two sums, neither of which waits for the other.
    """
    weight, bias = layer.get("weight", 1), layer.get("bias", 0)
    scale = widened(weight) * mx.rsqrt(variance + layer.eps)
    centre = mx.stop_gradient(mean)
    y = (wide - centre) * scale + (widened(bias) - (mean - centre) * scale)
    return rounded_like(y, x, weight, bias)


class LayerNorm(Module):
    """Gives each vector of features mean 0 and variance 1, then a learned scale and shift."""

    def __init__(
        self, dims: int, eps: float = 1e-5, affine: bool = True, bias: bool = True
    ) -> None:
        super().__init__()
        if affine:
            self.weight = mx.ones((dims,))
            if bias:
                self.bias = mx.zeros((dims,))
        self.eps = eps
        self.dims = dims

    def _extra_repr(self) -> str:
        return f"{self.dims}, eps={self.eps}, affine={'weight' in self}"

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.layer_norm(x, self.get("weight"), self.get("bias"), self.eps)


class RMSNorm(Module):
    """Gives each vector of features a mean square of 1, then a learned scale."""

    def __init__(self, dims: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = mx.ones((dims,))
        self.eps = eps

    def _extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self["weight"], self.eps)


class InstanceNorm(Module):
    """Standardises each channel of each example (N, ..., C) over its spatial axes."""

    def __init__(self, dims: int, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__()
        if affine:
            self.weight = mx.ones((dims,))
            self.bias = mx.zeros((dims,))
        self.dims = dims
        self.eps = eps

    def _extra_repr(self) -> str:
        return f"{self.dims}, eps={self.eps}, affine={'weight' in self}"

    def __call__(self, x: mx.array) -> mx.array:
        if x.ndim < 3:
            raise ValueError(f"InstanceNorm: x has shape {x.shape}, and so no spatial axis.")
        wide = widened(x)
        return _normalized(self, x, wide, *_moments(wide, tuple(range(1, x.ndim - 1))))


class GroupNorm(Module):
    """Standardises each example (N, ..., C) over its spatial axes and a group of channels.

    Channel c is in group c % num_groups. With `pytorch_compatible`, a group's channels are
    neighbours.
    """

    def __init__(
        self,
        num_groups: int,
        dims: int,
        eps: float = 1e-5,
        affine: bool = True,
        pytorch_compatible: bool = False,
    ) -> None:
        super().__init__()
        if num_groups < 1 or dims % num_groups:
            raise ValueError(f"GroupNorm: {dims} features do not divide into {num_groups} groups.")
        if affine:
            self.bias = mx.zeros((dims,))
            self.weight = mx.ones((dims,))
        self.num_groups = num_groups
        self.dims = dims
        self.eps = eps
        self.pytorch_compatible = pytorch_compatible

    def _extra_repr(self) -> str:
        return (
            f"{self.num_groups}, {self.dims}, eps={self.eps}, affine={'weight' in self}, "
            f"pytorch_compatible={self.pytorch_compatible}"
        )

    def __call__(self, x: mx.array) -> mx.array:
        groups = self.num_groups
        if x.ndim < 2 or x.shape[-1] % groups:
            raise ValueError(
                f"GroupNorm: x has shape {x.shape}, but needs a batch, and features that divide "
                f"into {groups} groups."
            )
        batch, channels = x.shape[0], x.shape[-1]
        width = channels // groups if self.pytorch_compatible else 1

        def for_each_channel(moment: mx.array) -> mx.array:
            spread = mx.broadcast_to(moment, (batch, channels // (groups * width), groups, width))
            return spread.reshape(batch, *[1] * (x.ndim - 2), channels)

        wide = widened(x)
        moments = _moments(wide.reshape(batch, -1, groups, width), (1, 3))
        return _normalized(self, x, wide, *map(for_each_channel, moments))


class BatchNorm(Module):
    """Standardises each channel of (N, ..., C) over all other axes.

    In training it also moves `running_mean` and `running_var` by `momentum` towards the batch's
    mean and unbiased variance. Out of training it uses those. Training makes 16-bit ones float32,
    in which they do not stop moving.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.track_running_stats = track_running_stats
        if affine:
            self.weight = mx.ones((num_features,))
            self.bias = mx.zeros((num_features,))
        if track_running_stats:
            self.running_mean = mx.zeros((num_features,))
            self.running_var = mx.ones((num_features,))
            self._no_grad.update(self._never_trained())

    def _never_trained(self) -> Iterable[str]:
        return ("running_mean", "running_var") if self.track_running_stats else ()

    def _extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, "
            f"affine={'weight' in self}, track_running_stats={self.track_running_stats}"
        )

    def _moved(self, running: mx.array, seen: mx.array, factor: float = 1.0) -> mx.array:
        running = widened(running)
        moved = (1 - self.momentum) * running + self.momentum * factor * seen
        return mx.stop_gradient(moved.astype(running.dtype))

    def __call__(self, x: mx.array) -> mx.array:
        if x.ndim < 2 or x.shape[-1] != self.num_features:
            raise ValueError(
                f"BatchNorm: x has shape {x.shape}, but needs a batch, and {self.num_features} "
                "features along its last axis."
            )
        wide = widened(x)
        if self.track_running_stats and not self.training:
            mean, variance = widened(self.running_mean), widened(self.running_var)
        else:
            count = x.size // self.num_features
            if self.training and count < 2:
                raise ValueError(
                    f"BatchNorm: x has shape {x.shape}, but training needs more than one value "
                    "for each feature."
                )
            over = tuple(range(x.ndim - 1))
            if x.dtype == mx.bfloat16:
                # One pass: what float32 loses to cancellation is below such an input's rounding.
                mean = mx.mean(wide, over)
                variance = mx.maximum(mx.mean(mx.square(wide), over) - mx.square(mean), 0)
            else:
                mean, variance = (moment.flatten() for moment in _moments(wide, over))
            if self.track_running_stats:
                self.running_mean = self._moved(self.running_mean, mean)
                self.running_var = self._moved(self.running_var, variance, count / (count - 1))
        return _normalized(self, x, wide, mean, variance)
