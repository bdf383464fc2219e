"""Layers that bring features, which lie along the last axis, to a standard size."""

from collections.abc import Iterable

import ferrule.core as mx
from ferrule.nn.layers.base import Module


def _wide(x: mx.array) -> mx.array:
    """Variances overflow float16 and lose their digits in bfloat16."""
    return x.astype(mx.float32) if x.dtype in (mx.float16, mx.bfloat16) else x


def _moments(x: mx.array, axes: Iterable[int]) -> tuple[mx.array, mx.array]:
    """The variance is taken about a constant, so that its gradient needs no sum of its own."""
    over = tuple(axes)
    wide = _wide(x)
    mean = mx.mean(wide, over, keepdims=True)
    centre = mx.stop_gradient(mean)
    return mean, mx.mean(mx.square(wide - centre), over, keepdims=True) - mx.square(mean - centre)


def _standardize(x: mx.array, mean: mx.array, variance: mx.array, eps: float) -> mx.array:
    y = (_wide(x) - mean) * mx.rsqrt(variance + eps)
    return y.astype(x.dtype) if mx.issubdtype(x.dtype, mx.floating) else y


def _scale_and_shift(layer: Module, x: mx.array) -> mx.array:
    return x * layer.weight + layer.bias if "weight" in layer else x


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
        mean, variance = _moments(x, range(1, x.ndim - 1))
        return _scale_and_shift(self, _standardize(x, mean, variance, self.eps))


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
        width = x.shape[-1] // groups if self.pytorch_compatible else 1
        grouped = x.reshape(x.shape[0], -1, groups, width)
        y = _standardize(grouped, *_moments(grouped, (1, 3)), self.eps)
        return _scale_and_shift(self, y.reshape(x.shape))


class BatchNorm(Module):
    """Standardises each channel of (N, ..., C) over all other axes.

    In training it also moves `running_mean` and `running_var` by `momentum` towards the batch's
    mean and unbiased variance. Out of training it uses those.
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
        moved = (1 - self.momentum) * _wide(running) + self.momentum * factor * seen
        return mx.stop_gradient(moved.astype(running.dtype))

    def __call__(self, x: mx.array) -> mx.array:
        if x.ndim < 2 or x.shape[-1] != self.num_features:
            raise ValueError(
                f"BatchNorm: x has shape {x.shape}, but needs a batch, and {self.num_features} "
                "features along its last axis."
            )
        # What float32 loses to cancellation is far below the rounding of such an input.
        is_coarse = x.dtype == mx.bfloat16
        wide = _wide(x)
        if self.track_running_stats and not self.training:
            mean, variance = _wide(self.running_mean), _wide(self.running_var)
        else:
            count = x.size // self.num_features
            if self.training and count < 2:
                raise ValueError(
                    f"BatchNorm: x has shape {x.shape}, but training needs more than one value "
                    "for each feature."
                )
            over = tuple(range(x.ndim - 1))
            if is_coarse:
                mean = mx.mean(wide, over)
                variance = mx.maximum(mx.mean(mx.square(wide), over) - mx.square(mean), 0)
            else:
                mean, variance = (moment.flatten() for moment in _moments(wide, over))
            if self.track_running_stats:
                self.running_mean = self._moved(self.running_mean, mean)
                self.running_var = self._moved(self.running_var, variance, count / (count - 1))
        if "weight" not in self or not mx.issubdtype(x.dtype, mx.floating):
            return _scale_and_shift(self, _standardize(x, mean, variance, self.eps))
        # In this form all gradients come from two sums, neither of which waits for the other.
        weight, bias = self.weight, self.bias
        scale = weight * mx.rsqrt(variance + self.eps)
        if not is_coarse:
            centre = mx.stop_gradient(mean)
            wide, mean = wide - centre, mean - centre
        return (wide * scale + (bias - mean * scale)).astype(mx.result_type(x, weight, bias))
