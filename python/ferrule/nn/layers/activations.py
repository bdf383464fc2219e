"""Activations, as functions and as layers. They are plain ops: every eval fuses them.

16-bit floats are computed in float32 and rounded once, and so are their gradients.
`silu` rounds its gate too.
"""

import math
from collections.abc import Callable

import ferrule.core as mx
from ferrule.nn._precision import inexact, is_narrow, rounded_like, rounded_once, widened
from ferrule.nn.layers.base import Module

# Beyond this, every gate below is exactly 0 or 1, in float64 too.
_SATURATED = 1000.0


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
    return mx.maximum(x, 0)


def relu2(x: mx.array) -> mx.array:
    """The square of `relu`."""
    return mx.square(relu(x))


def relu6(x: mx.array) -> mx.array:
    """`relu`, capped at 6."""
    return mx.minimum(relu(x), 6.0)


@rounded_once
def leaky_relu(x: mx.array, negative_slope: float = 0.01) -> mx.array:
    """x where it is positive, else `negative_slope` times x."""
    return mx.where(x > 0, x, negative_slope * x)


@rounded_once
def prelu(x: mx.array, alpha: mx.array) -> mx.array:
    """`leaky_relu` with an array of slopes."""
    return mx.where(x > 0, x, alpha * _zero_if_positive(x))


def _zero_if_positive(x: mx.array) -> mx.array:
    # The branch that `where` drops must not overflow: zero times infinity would be the gradient.
    return mx.where(x > 0, 0, x)


@rounded_once
def elu(x: mx.array, alpha: float = 1.0) -> mx.array:
    """x where it is positive, else alpha (exp(x) - 1)."""
    return mx.where(x > 0, x, alpha * mx.expm1(_zero_if_positive(x)))


@rounded_once
def celu(x: mx.array, alpha: float = 1.0) -> mx.array:
    """x where it is positive, else alpha (exp(x / alpha) - 1)."""
    return mx.where(x > 0, x, alpha * mx.expm1(_zero_if_positive(x) / alpha))


@rounded_once
def selu(x: mx.array) -> mx.array:
    """`elu` with the constants of Klambauer et al. (2017)."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@rounded_once
def softplus(x: mx.array) -> mx.array:
    """log(1 + exp(x))."""
    return mx.logaddexp(x, 0)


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


def _gated(x: mx.array, gate: Callable[[mx.array], mx.array]) -> mx.array:
    """x gate(x). The bounds keep infinity times zero out of the value and its derivatives."""
    x = mx.maximum(-_SATURATED, x)
    return x * gate(mx.minimum(_SATURATED, x))


@rounded_once
def hardswish(x: mx.array) -> mx.array:
    """x relu6(x + 3) / 6."""
    return _gated(x, lambda y: relu6(y + 3) / 6)


def silu(x: mx.array) -> mx.array:
    """x sigmoid(x), also called swish."""
    if not is_narrow(x):
        return _gated(x, mx.sigmoid)

    def gate(y: mx.array) -> mx.array:
        # It is rounded as in MLX, unless it would underflow: a model's tokens hang on its last bit.
        exact = mx.sigmoid(y)
        is_normal = exact >= mx.finfo(x.dtype).smallest_normal
        return exact + mx.stop_gradient(mx.where(is_normal, exact.astype(x.dtype) - exact, 0))

    return _gated(widened(x), gate).astype(x.dtype)


def log_sigmoid(x: mx.array) -> mx.array:
    """log(sigmoid(x))."""
    return -softplus(-inexact(x))


@rounded_once
def mish(x: mx.array) -> mx.array:
    """x tanh(softplus(x))."""

    def gate(y: mx.array) -> mx.array:
        power = mx.exp(mx.minimum(20.0, y))  # From there on the gate is 1, in float64 too.
        rise = power * (power + 2)
        return rise / (rise + 2)

    return _gated(x, gate)


@rounded_once
def gelu(x: mx.array) -> mx.array:
    """x times the normal distribution function at x."""
    return _gated(x, lambda y: 0.5 + 0.5 * mx.erf(y * math.sqrt(0.5)))


@rounded_once
def gelu_approx(x: mx.array) -> mx.array:
    """`gelu` by way of tanh, within 0.0005."""
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits where u is negative.
    slope = 2 * math.sqrt(2 / math.pi)
    return _gated(x, lambda y: mx.sigmoid(y * (slope + 0.044715 * slope * mx.square(y))))


@rounded_once
def gelu_fast_approx(x: mx.array) -> mx.array:
    """x sigmoid(1.702 x), which is within 0.021 of `gelu`."""
    return _gated(x, lambda y: mx.sigmoid(1.702 * y))


def step(x: mx.array, threshold: float = 0.0) -> mx.array:
    """1 where x has reached the threshold, else 0."""
    return mx.where(widened(x) >= threshold, 1, 0)


def softmax(x: mx.array, axis: int = -1) -> mx.array:
    """exp(x), scaled to sum to 1 along the axis."""
    return mx.softmax(x, axis=axis)


def softmin(x: mx.array, axis: int = -1) -> mx.array:
    """`softmax` of -x."""
    return mx.softmax(-inexact(x), axis=axis)


def _log_normalizer(
    logits: mx.array, axis: int, is_counted: mx.array | None = None
) -> tuple[mx.array, mx.array]:
    """The logsumexp in two terms, as the first would round the second away: the largest logit, and
    the rest. Where all logits are -inf, both are 0.

    A row that is not counted has no gradient, even if it holds NaN.
    """
    if logits.size == 0:
        return (mx.sum(logits, axis, keepdims=True),) * 2
    largest = mx.max(mx.stop_gradient(logits), axis, keepdims=True)
    is_impossible = largest == -math.inf
    shift = mx.where(is_impossible, 0, largest)
    gaps = logits - shift if is_counted is None else mx.where(is_counted, logits - shift, 0)
    return shift, mx.log(mx.sum(mx.exp(gaps), axis, keepdims=True) + is_impossible)


@rounded_once
def log_softmax(x: mx.array, axis: int = -1) -> mx.array:
    """The logarithm of `softmax`."""
    x = inexact(x)
    shift, rest = _log_normalizer(x, axis)
    # If it shared `x - shift` with the sum, that would be stored wherever the two do not fuse.
    return (0 - rest) - (shift - x)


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
