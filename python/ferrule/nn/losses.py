"""Losses. Each gives one loss for each example, or by `reduction` their "mean" or "sum"."""

import math

import ferrule.core as mx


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


def _weighted(loss: str, losses: mx.array, weights: mx.array | None) -> mx.array:
    if weights is None:
        return losses
    _require_one_shape(loss, weights=weights, losses=losses)
    return losses * weights


def _picked(loss: str, scores: mx.array, classes: mx.array, axis: int) -> mx.array:
    if not -scores.ndim <= axis < scores.ndim:
        raise ValueError(f"{loss}: scores of shape {scores.shape} have no axis {axis}.")
    expected = list(scores.shape)
    del expected[axis]
    if classes.shape != tuple(expected):
        raise ValueError(
            f"{loss}: targets have shape {classes.shape}, but scores of shape {scores.shape} "
            f"need {tuple(expected)}."
        )
    return mx.take_along_axis(scores, mx.expand_dims(classes, axis), axis).squeeze(axis)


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
    """
    if not 0 <= label_smoothing < 1:
        raise ValueError(
            f"cross_entropy: label_smoothing is {label_smoothing}, but must be in [0, 1)."
        )
    if targets.ndim == logits.ndim:
        _require_one_shape("cross_entropy", logits=logits, targets=targets)
        score = mx.sum(logits * targets, axis)
    else:
        score = _picked("cross_entropy", logits, targets, axis)
    if label_smoothing:
        score = (1 - label_smoothing) * score + label_smoothing * mx.mean(logits, axis)
    losses = mx.logsumexp(logits, axis) - score
    return _reduce(_weighted("cross_entropy", losses, weights), reduction)


def binary_cross_entropy(
    inputs: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    with_logits: bool = True,
    reduction: str = "mean",
) -> mx.array:
    """The inputs are logits or, without `with_logits`, probabilities, whose logs stop at -100."""
    _require_one_shape("binary_cross_entropy", inputs=inputs, targets=targets)
    if with_logits:
        losses = mx.logaddexp(0.0, inputs) - inputs * targets
    else:
        losses = -(targets * _floored_log(inputs) + (1 - targets) * _floored_log(1 - inputs))
    return _reduce(_weighted("binary_cross_entropy", losses, weights), reduction)


def _floored_log(x: mx.array) -> mx.array:
    is_zero = x == 0  # Kept from the logarithm, whose slope there would make the gradient NaN.
    return mx.where(is_zero, -100, mx.maximum(mx.log(mx.where(is_zero, 1, x)), -100))


def l1_loss(predictions: mx.array, targets: mx.array, reduction: str = "mean") -> mx.array:
    """The absolute error."""
    _require_one_shape("l1_loss", predictions=predictions, targets=targets)
    return _reduce(mx.abs(predictions - targets), reduction)


def mse_loss(predictions: mx.array, targets: mx.array, reduction: str = "mean") -> mx.array:
    """The squared error."""
    _require_one_shape("mse_loss", predictions=predictions, targets=targets)
    return _reduce(mx.square(predictions - targets), reduction)


def smooth_l1_loss(
    predictions: mx.array, targets: mx.array, beta: float = 1.0, reduction: str = "mean"
) -> mx.array:
    """`huber_loss` divided by `beta`: its slope is 1 for errors beyond `beta`."""
    _require_one_shape("smooth_l1_loss", predictions=predictions, targets=targets)
    if beta == 0:
        return l1_loss(predictions, targets, reduction)
    return _reduce(huber_loss(predictions, targets, beta) / beta, reduction)


def huber_loss(
    inputs: mx.array, targets: mx.array, delta: float = 1.0, reduction: str = "none"
) -> mx.array:
    """Half the squared error up to an error of `delta`, and a straight line from there."""
    error = mx.abs(inputs - targets)
    near = mx.minimum(error, delta)
    return _reduce(near * (error - 0.5 * near), reduction)


def log_cosh_loss(inputs: mx.array, targets: mx.array, reduction: str = "none") -> mx.array:
    """log cosh of the error."""
    error = inputs - targets
    return _reduce(mx.logaddexp(error, -error) - math.log(2), reduction)


def nll_loss(
    inputs: mx.array, targets: mx.array, axis: int = -1, reduction: str = "none"
) -> mx.array:
    """Minus the log-probabilities `inputs` at the class numbers `targets`."""
    return _reduce(-_picked("nll_loss", inputs, targets, axis), reduction)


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
    variance = mx.maximum(vars, eps)
    losses = 0.5 * (mx.log(variance) + mx.square(targets - inputs) / variance)
    return _reduce(losses + 0.5 * math.log(math.tau) if full else losses, reduction)


def kl_div_loss(
    inputs: mx.array, targets: mx.array, axis: int = -1, reduction: str = "none"
) -> mx.array:
    """The Kullback-Leibler divergence of `targets` from `inputs`, both log-probabilities."""
    gap = mx.where(mx.isneginf(targets), 0, targets - inputs)  # 0 log 0 is 0.
    return _reduce(mx.sum(mx.exp(targets) * gap, axis), reduction)


def hinge_loss(inputs: mx.array, targets: mx.array, reduction: str = "none") -> mx.array:
    """max(1 - inputs * targets, 0), for targets of -1 or 1."""
    return _reduce(mx.maximum(1 - inputs * targets, 0), reduction)


def margin_ranking_loss(
    inputs1: mx.array,
    inputs2: mx.array,
    targets: mx.array,
    margin: float = 0.0,
    reduction: str = "none",
) -> mx.array:
    """max(margin - targets * (inputs1 - inputs2), 0): a target of 1 ranks the first higher."""
    _require_one_shape("margin_ranking_loss", inputs1=inputs1, inputs2=inputs2, targets=targets)
    return _reduce(mx.maximum(0, margin - targets * (inputs1 - inputs2)), reduction)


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
        return (mx.sum(mx.abs(anchors - other) ** p, axis) + eps) ** (1 / p)

    return _reduce(mx.maximum(distance(positives) - distance(negatives) + margin, 0), reduction)


def cosine_similarity_loss(
    x1: mx.array, x2: mx.array, axis: int = 1, eps: float = 1e-8, reduction: str = "none"
) -> mx.array:
    """The cosine between the vectors along the axis. The product of their lengths is at least
    `eps`."""
    lengths = mx.linalg.norm(x1, axis=axis) * mx.linalg.norm(x2, axis=axis)
    return _reduce(mx.sum(x1 * x2, axis) / mx.maximum(lengths, eps), reduction)
