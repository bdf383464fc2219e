"""Losses. Each gives one loss for each example, or by `reduction` their "mean" or "sum".

16-bit floats are computed in float32 and rounded once, after the reduction. Integers give float32.
"""

import math

import ferrule.core as mx
from ferrule.nn._precision import inexact, rematerialized, rounded_like, widened
from ferrule.nn.layers.activations import log_softmax

_IGNORED_LABEL = -100


def _reduce(losses: mx.array, reduction: str) -> mx.array:
    if reduction == "none":
        return losses
    if reduction == "mean":
        return mx.mean(losses)
    if reduction == "sum":
        return mx.sum(losses)
    raise ValueError(f'reduction is {reduction!r}, but must be "none", "mean" or "sum".')


def _require_one_shape(loss: str, **arrays: mx.array) -> None:
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = " and ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"{loss}: the shapes of {shapes} must be the same.")


def _times(weights: mx.array, values: mx.array) -> mx.array:
    """Their product, in which a weight of zero cancels an infinite value."""
    return weights * mx.where((weights == 0) & mx.isinf(values), 0, values)


def _weighted(loss: str, losses: mx.array, weights: mx.array | None) -> mx.array:
    if weights is None:
        return losses
    _require_one_shape(loss, weights=weights, losses=losses)
    return _times(weights, losses)


class _Labels:
    """Class numbers, for scores that have the classes along `axis`."""

    def __init__(self, loss: str, labels: mx.array, scores: mx.array, axis: int) -> None:
        if not -scores.ndim <= axis < scores.ndim:
            raise mx.AxisError(f"{loss}: scores of shape {scores.shape} have no axis {axis}.")
        expected = list(scores.shape)
        self.class_count = expected.pop(axis)
        if labels.shape != tuple(expected):
            raise ValueError(
                f"{loss}: targets have shape {labels.shape}, but scores of shape {scores.shape} "
                f"need {tuple(expected)}."
            )
        if not mx.issubdtype(labels.dtype, mx.integer):
            raise ValueError(f"{loss}: class numbers must be integers, but are {labels.dtype}.")
        wide = labels.astype(mx.int64)  # Their own dtype may hold neither -100 nor the count.
        self.is_ignored = (wide == _IGNORED_LABEL) & (labels < 0)
        self.is_valid = (wide >= 0) & (wide < self.class_count)
        self.indices = mx.expand_dims(mx.where(self.is_ignored, 0, labels), axis)

    def reduce(self, losses: mx.array, reduction: str) -> mx.array:
        """An ignored label has no loss and is not counted. Any other out of range has NaN."""
        losses = mx.where(self.is_valid, losses, mx.where(self.is_ignored, 0.0, math.nan))
        if reduction == "mean":
            return mx.sum(losses) / mx.maximum(mx.sum(~self.is_ignored), 1)
        return _reduce(losses, reduction)


@rematerialized
def _of_probabilities(
    logits: mx.array,
    targets: mx.array,
    weights: mx.array | None,
    axis: int,
    smoothing: float,
    reduction: str,
) -> mx.array:
    _require_one_shape("cross_entropy", logits=logits, targets=targets)
    logs = log_softmax(logits, axis)
    if smoothing:
        targets = (1 - smoothing) * targets + smoothing / logits.shape[axis]
    losses = -mx.sum(_times(targets, logs), axis)
    return _reduce(_weighted("cross_entropy", losses, weights), reduction)


def _of_labels(
    logits: mx.array,
    targets: mx.array,
    weights: mx.array | None,
    axis: int,
    smoothing: float,
    reduction: str,
) -> mx.array:
    labels = _Labels("cross_entropy", targets, logits, axis)
    scores = mx.moveaxis(widened(logits) if smoothing else logits, axis, -1)
    # A class out of range has no gradient, even if its row holds NaN.
    classes = mx.where(labels.is_valid, targets.astype(mx.int32), labels.class_count)
    losses = mx.where(labels.is_valid, mx.fast.cross_entropy(scores, classes), 0)
    if smoothing:
        logs = log_softmax(mx.where(labels.is_valid[..., None], scores, 0))
        losses = (1 - smoothing) * losses - mx.sum(logs * (smoothing / labels.class_count), -1)
    total = labels.reduce(_weighted("cross_entropy", losses, widened(weights)), reduction)
    return rounded_like(total, logits, weights)


def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: str = "none",
) -> mx.array:
    """-log softmax(logits) at the targets: class numbers, or probabilities shaped as the logits.

    `weights` has one for each example. `label_smoothing` spreads that share of each target evenly.
    The class number -100 is ignored: it has no loss and no gradient, and the mean does not count
    it. Any other that is out of range gives NaN.
    """
    if not 0 <= label_smoothing < 1:
        raise ValueError(
            f"cross_entropy: label_smoothing is {label_smoothing}, but must be in [0, 1)."
        )
    loss = _of_probabilities if targets.ndim == logits.ndim else _of_labels
    return loss(logits, targets, weights, axis, label_smoothing, reduction)


@rematerialized
def binary_cross_entropy(
    inputs: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    with_logits: bool = True,
    reduction: str = "mean",
) -> mx.array:
    """The inputs are logits or, without `with_logits`, probabilities, whose logs stop at -100."""
    _require_one_shape("binary_cross_entropy", inputs=inputs, targets=targets)
    inputs, targets = inexact(inputs), inexact(targets)
    if with_logits:
        # Each side is the whole function, so all derivatives at 0 are true; `abs` is flat there.
        is_positive = inputs > 0
        size = mx.where(is_positive, inputs, -inputs)
        wrong = mx.where(is_positive, 1 - targets, targets)
        losses = _times(wrong, size) + mx.log1p(mx.exp(-size))
    else:
        # A probability of 0 is kept from the logarithm, whose slope would make the gradient NaN.
        is_zero, is_one = inputs == 0, inputs == 1
        log_yes = mx.where(is_zero, -100, mx.maximum(-100, mx.log(mx.where(is_zero, 1, inputs))))
        log_no = mx.where(is_one, -100, mx.log1p(-mx.where(is_one, 0, inputs)))
        losses = -(targets * log_yes + (1 - targets) * log_no)
    return _reduce(_weighted("binary_cross_entropy", losses, weights), reduction)


@rematerialized
def l1_loss(predictions: mx.array, targets: mx.array, reduction: str = "mean") -> mx.array:
    """The absolute error."""
    _require_one_shape("l1_loss", predictions=predictions, targets=targets)
    return _reduce(mx.abs(inexact(predictions) - targets), reduction)


@rematerialized
def mse_loss(predictions: mx.array, targets: mx.array, reduction: str = "mean") -> mx.array:
    """The squared error."""
    _require_one_shape("mse_loss", predictions=predictions, targets=targets)
    return _reduce(mx.square(inexact(predictions) - targets), reduction)


@rematerialized
def smooth_l1_loss(
    predictions: mx.array, targets: mx.array, beta: float = 1.0, reduction: str = "mean"
) -> mx.array:
    """`huber_loss` divided by `beta`: its slope is 1 for errors beyond `beta`."""
    _require_one_shape("smooth_l1_loss", predictions=predictions, targets=targets)
    if beta == 0:
        return l1_loss(predictions, targets, reduction)
    return _reduce(huber_loss(predictions, targets, beta) / beta, reduction)


@rematerialized
def huber_loss(
    inputs: mx.array, targets: mx.array, delta: float = 1.0, reduction: str = "none"
) -> mx.array:
    """Half the squared error up to an error of `delta`, and a straight line from there."""
    error = inexact(inputs) - targets
    near = mx.clip(error, -delta, delta)
    return _reduce(near * (error - 0.5 * near), reduction)


@rematerialized
def log_cosh_loss(inputs: mx.array, targets: mx.array, reduction: str = "none") -> mx.array:
    """log cosh of the error."""
    error = inexact(inputs) - targets
    size = mx.abs(error)
    is_far = size > 20  # From here on it is a straight line, to the last bit of a float64.
    near = mx.log1p(2 * mx.square(mx.sinh(0.5 * mx.where(is_far, 0, error))))
    return _reduce(mx.where(is_far, size - math.log(2), near), reduction)


def nll_loss(
    inputs: mx.array, targets: mx.array, axis: int = -1, reduction: str = "none"
) -> mx.array:
    """Minus the log-probabilities `inputs` at the class numbers `targets`.

    As in `cross_entropy`, -100 is ignored, and any other that is out of range gives NaN.
    """
    labels = _Labels("nll_loss", targets, inputs, axis)
    picked = mx.take_along_axis(inexact(inputs), labels.indices, axis).squeeze(axis)
    return rounded_like(labels.reduce(-widened(picked), reduction), inputs)


@rematerialized
def gaussian_nll_loss(
    inputs: mx.array,
    targets: mx.array,
    vars: mx.array,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> mx.array:
    """Minus the log-density of the targets, for these means and variances of at least `eps`.

    Only with `full` does it include the constant term.
    """
    _require_one_shape("gaussian_nll_loss", inputs=inputs, targets=targets, vars=vars)
    variance, error = mx.maximum(vars, eps), inexact(inputs) - targets
    losses = 0.5 * mx.log(variance) + 0.5 * error * (error / variance)
    return _reduce(losses + 0.5 * math.log(math.tau) if full else losses, reduction)


@rematerialized
def kl_div_loss(
    inputs: mx.array, targets: mx.array, axis: int = -1, reduction: str = "none"
) -> mx.array:
    """The Kullback-Leibler divergence of `targets` from `inputs`, both log-probabilities."""
    gap = mx.where(mx.isneginf(targets), 0, targets - inputs)  # 0 log 0 is 0.
    return _reduce(mx.sum(_times(mx.exp(targets), gap), axis), reduction)


@rematerialized
def hinge_loss(inputs: mx.array, targets: mx.array, reduction: str = "none") -> mx.array:
    """max(1 - inputs * targets, 0), for targets of -1 or 1."""
    return _reduce(mx.maximum(1 - inexact(inputs) * targets, 0), reduction)


@rematerialized
def margin_ranking_loss(
    inputs1: mx.array,
    inputs2: mx.array,
    targets: mx.array,
    margin: float = 0.0,
    reduction: str = "none",
) -> mx.array:
    """max(margin - targets * (inputs1 - inputs2), 0): a target of 1 ranks the first higher."""
    _require_one_shape("margin_ranking_loss", inputs1=inputs1, inputs2=inputs2, targets=targets)
    return _reduce(mx.maximum(0, margin - targets * (inexact(inputs1) - inputs2)), reduction)


@rematerialized
def triplet_loss(
    anchors: mx.array,
    positives: mx.array,
    negatives: mx.array,
    axis: int = -1,
    p: int = 2,
    margin: float = 1.0,
    eps: float = 1e-6,
    reduction: str = "none",
) -> mx.array:
    """By how much the negative fails to be `margin` further from the anchor than the positive.

    Distances are p-norms, with `eps` added under the root.
    """

    def distance(other: mx.array) -> mx.array:
        gaps = inexact(anchors) - other
        # In units of the largest gap, no power overflows.
        largest = mx.max(mx.abs(mx.stop_gradient(gaps)), axis, keepdims=True)
        unit = mx.where((largest > 1) & mx.isfinite(largest), largest, 1)
        # An even power is smooth at 0, which `abs` would hide from the second derivative.
        scaled = (mx.abs(gaps) if p % 2 else gaps) / unit
        total = mx.sum(scaled**p, axis, keepdims=True) + eps / unit**p
        is_zero = total == 0
        return (unit * mx.where(is_zero, 0, mx.where(is_zero, 1, total) ** (1 / p))).squeeze(axis)

    return _reduce(mx.maximum(distance(positives) - distance(negatives) + margin, 0), reduction)


@rematerialized
def cosine_similarity_loss(
    x1: mx.array, x2: mx.array, axis: int = 1, eps: float = 1e-8, reduction: str = "none"
) -> mx.array:
    """The cosine between the vectors along the axis. The product of their lengths is at least
    `eps`. With a vector of zeros, it and its gradient are 0."""

    def direction(x: mx.array) -> tuple[mx.array, mx.array]:
        length = mx.linalg.norm(x, axis=axis, keepdims=True)
        return x / mx.where(length == 0, math.inf, length), length

    (a, length_a), (b, length_b) = direction(inexact(x1)), direction(inexact(x2))
    cosine = mx.sum(a * b, axis, keepdims=True)
    if eps:
        cosine = cosine * mx.minimum(length_a * length_b / eps, 1)
    return _reduce(cosine.squeeze(axis), reduction)
