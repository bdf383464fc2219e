"""Activations, as functions and as layers. They are plain ops: every eval fuses them.

16-bit floats are computed in float32 and rounded once, and so are their gradients.
`silu` rounds its gate too.
"""

import ferrule.core as mx
from ferrule.core import _activations
from ferrule.nn._precision import inexact, rounded_like, rounded_once, widened
from ferrule.nn.layers.base import Module


@rounded_once
def sigmoid(x: mx.array) -> mx.array:
    """1 / (1 + exp(-x))."""
    return mx.sigmoid(x)


@rounded_once
def tanh(x: mx.array) -> mx.array:
    """The hyperbolic tangent."""
    return mx.tanh(x)


def relu(x: mx.array) -> mx.array:
    """max(x, 0)."""
    return _activations.relu(x)


def relu2(x: mx.array) -> mx.array:
    """The square of `relu`."""
    return _activations.relu2(x)


def relu6(x: mx.array) -> mx.array:
    """`relu`, capped at 6."""
    return _activations.relu6(x)


def leaky_relu(x: mx.array, negative_slope: float = 0.01) -> mx.array:
    """x where it is positive, else `negative_slope` times x."""
    return _activations.leaky_relu(x, negative_slope)


@rounded_once
def prelu(x: mx.array, alpha: mx.array) -> mx.array:
    """`leaky_relu` with an array of slopes."""
    return mx.where(x > 0, x, alpha * _zero_if_positive(x))


def _zero_if_positive(x: mx.array) -> mx.array:
    # The branch that `where` drops must not overflow: zero times infinity would be the gradient.
    return mx.where(x > 0, 0, x)


def elu(x: mx.array, alpha: float = 1.0) -> mx.array:
    """x where it is positive, else alpha (exp(x) - 1)."""
    return _activations.elu(x, alpha)


@rounded_once
def celu(x: mx.array, alpha: float = 1.0) -> mx.array:
    """x where it is positive, else alpha (exp(x / alpha) - 1)."""
    return mx.where(x > 0, x, alpha * mx.expm1(_zero_if_positive(x) / alpha))


@rounded_once
def selu(x: mx.array) -> mx.array:
    """`elu` with the constants of Klambauer et al. (2017)."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def softplus(x: mx.array) -> mx.array:
    """log(1 + exp(x))."""
    return _activations.softplus(x)


@rounded_once
def softsign(x: mx.array) -> mx.array:
    """x / (1 + |x|)."""
    size = mx.abs(x)
    rest = 1 / (1 + size)
    # For a large x, the slope of the plain quotient would be a difference that cancels.
    return mx.clip(x, -1, 1) * mx.where(size < 1, rest, 1 - rest)


@rounded_once
def softshrink(x: mx.array, lambd: float = 0.5) -> mx.array:
    """x moved towards 0 by `lambd`, and no further than 0."""
    return mx.where(mx.abs(x) > lambd, x - mx.sign(x) * lambd, 0)


@rounded_once
def hard_shrink(x: mx.array, lambd: float = 0.5) -> mx.array:
    """x where |x| exceeds `lambd`, else 0."""
    return mx.where(mx.abs(x) > lambd, x, 0)


@rounded_once
def hard_tanh(x: mx.array, min_val: float = -1.0, max_val: float = 1.0) -> mx.array:
    """x, kept within the two bounds."""
    return mx.minimum(mx.maximum(x, min_val), max_val)


def hardswish(x: mx.array) -> mx.array:
    """x relu6(x + 3) / 6."""
    return _activations.hardswish(x)


def silu(x: mx.array) -> mx.array:
    """x sigmoid(x), also called swish."""
    return _activations.silu(x)


def log_sigmoid(x: mx.array) -> mx.array:
    """log(sigmoid(x))."""
    return _activations.log_sigmoid(x)


def mish(x: mx.array) -> mx.array:
    """x tanh(softplus(x))."""
    return _activations.mish(x)


def gelu(x: mx.array) -> mx.array:
    """x times the normal distribution function at x."""
    return _activations.gelu(x)


def gelu_approx(x: mx.array) -> mx.array:
    """`gelu` by way of tanh, within 0.0005."""
    return _activations.gelu_approx(x)


def gelu_fast_approx(x: mx.array) -> mx.array:
    """x sigmoid(1.702 x), which is within 0.021 of `gelu`."""
    return _activations.gelu_fast_approx(x)


def step(x: mx.array, threshold: float = 0.0) -> mx.array:
    """1 where x has reached the threshold, else 0."""
    return mx.where(widened(x) >= threshold, 1, 0)


def softmax(x: mx.array, axis: int = -1) -> mx.array:
    """exp(x), scaled to sum to 1 along the axis."""
    return mx.softmax(x, axis=axis)


def softmin(x: mx.array, axis: int = -1) -> mx.array:
    """`softmax` of -x."""
    return mx.softmax(-inexact(x), axis=axis)


def log_softmax(x: mx.array, axis: int = -1) -> mx.array:
    """The logarithm of `softmax`."""
    return _activations.log_softmax(x, axis)


def glu(x: mx.array, axis: int = -1) -> mx.array:
    """The first half of x along the axis, times the sigmoid of the second."""
    values, gates = mx.split(x, 2, axis=axis)
    return rounded_like(widened(values) * mx.sigmoid(widened(gates)), x)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return sigmoid(x)


class Tanh(Module):
    """`tanh` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return tanh(x)


class ReLU(Module):
    """`relu` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return relu(x)


class ReLU2(Module):
    """`relu2` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return relu2(x)


class ReLU6(Module):
    """`relu6` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return relu6(x)


class SELU(Module):
    """`selu` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return selu(x)


class Softplus(Module):
    """`softplus` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return softplus(x)


class Softsign(Module):
    """`softsign` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return softsign(x)


class HardTanh(Module):
    """`hard_tanh` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return hard_tanh(x)


class Hardswish(Module):
    """`hardswish` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return hardswish(x)


class SiLU(Module):
    """`silu` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return silu(x)


class LogSigmoid(Module):
    """`log_sigmoid` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return log_sigmoid(x)


class Mish(Module):
    """`mish` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return mish(x)


class Softmax(Module):
    """`softmax` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return softmax(x)


class Softmin(Module):
    """`softmin` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return softmin(x)


class LogSoftmax(Module):
    """`log_softmax` as a layer."""

    def __call__(self, x: mx.array) -> mx.array:
        return log_softmax(x)


class LeakyReLU(Module):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        super().__init__()
        self.negative_slope = negative_slope

    def __call__(self, x: mx.array) -> mx.array:
        return leaky_relu(x, self.negative_slope)


class ELU(Module):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def __call__(self, x: mx.array) -> mx.array:
        return elu(x, self.alpha)


class CELU(Module):
    """`celu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def __call__(self, x: mx.array) -> mx.array:
        return celu(x, self.alpha)


class Softshrink(Module):
    """`softshrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def __call__(self, x: mx.array) -> mx.array:
        return softshrink(x, self.lambd)


class HardShrink(Module):
    """`hard_shrink` as a layer."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def __call__(self, x: mx.array) -> mx.array:
        return hard_shrink(x, self.lambd)


class Step(Module):
    """`step` as a layer."""

    def __init__(self, threshold: float = 0.0) -> None:
        super().__init__()
        self.threshold = threshold

    def __call__(self, x: mx.array) -> mx.array:
        return step(x, self.threshold)


class GLU(Module):
    """`glu` as a layer."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, x: mx.array) -> mx.array:
        return glu(x, self.axis)


class PReLU(Module):
    """`prelu` with slopes that are learned: one, or one for each feature."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        super().__init__()
        self.weight = mx.full((num_parameters,), init)

    def __call__(self, x: mx.array) -> mx.array:
        return prelu(x, self.weight)


_GELUS = {"none": gelu, "precise": gelu_approx, "tanh": gelu_approx, "fast": gelu_fast_approx}


class GELU(Module):
    """`gelu` as a layer; `gelu_approx` for "precise" or "tanh"; `gelu_fast_approx` for "fast"."""

    def __init__(self, approx: str = "none") -> None:
        super().__init__()
        if approx not in _GELUS:
            raise ValueError(f"GELU: approx is {approx!r}, but must be one of {list(_GELUS)}.")
        self.approx = approx

    def __call__(self, x: mx.array) -> mx.array:
        return _GELUS[self.approx](x)
