"""Gradients of functions that read a module's parameters, in one process or several."""

import functools
from collections.abc import Callable
from typing import Any

import ferrule.core as mx
from ferrule.nn._precision import rounded_like, widened
from ferrule.nn.layers.base import Module
from ferrule.utils import tree_flatten, tree_map


def _over_parameters(
    transform: Callable[[Callable[..., Any]], Callable[..., Any]],
    module: Module,
    fn: Callable[..., Any],
) -> Callable[..., Any]:
    """The transform of `fn`, taken with the module's trainable parameters as a first argument.

    The module has them only during the call, so neither a result nor an exception leaves a traced
    array in it. What `fn` does to frozen parameters, such as running statistics, stays.
    """

    @functools.wraps(fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        before = module.trainable_parameters()

        def with_parameters(parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
            module.update(parameters)
            try:
                return fn(*args, **kwargs)
            finally:
                module.update(before, strict=False)

        return transform(with_parameters)(before, *args, **kwargs)

    return run


def value_and_grad(model: Module, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives what `fn` does, and its gradient for the trainable parameters."""
    return _over_parameters(mx.value_and_grad, model, fn)


def checkpoint(module: Module, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The module, or `fn`, with its intermediate values computed again for the gradient."""
    return _over_parameters(mx.checkpoint, module, module if fn is None else fn)


def _summable(gradient: mx.array) -> mx.array:
    """A sum of float16 over a group may overflow where the mean does not."""
    return gradient.astype(mx.float32) if gradient.dtype == mx.float16 else gradient


def average_gradients(
    gradients: Any,
    group: mx.distributed.Group | None = None,
    all_reduce_size: int = 32 * 2**20,
    communication_stream: mx.Stream | None = None,
) -> Any:
    """The mean over the group of a tree of gradients, which has one structure on all members.

    They travel in buckets of about `all_reduce_size` bytes, the last of the tree first, while the
    backward pass goes on. With 0 or less, each travels alone. float16 travels as float32.
    """
    group = group or mx.distributed.init()
    if group.size() == 1:
        return gradients
    leaves = [_summable(leaf) for _, leaf in tree_flatten(gradients)]
    sums = mx.distributed._all_sum_in_buckets(
        leaves[::-1], max(all_reduce_size, 0), group=group, stream=communication_stream
    )
    return tree_map(lambda leaf: rounded_like(sums.pop() / group.size(), leaf), gradients)


def _clip_by_norm(
    grads: Any, max_norm: float, total_of: Callable[[mx.array], mx.array]
) -> tuple[Any, mx.array]:
    """`total_of` gets sums of the squares of `grads`, and adds those that are elsewhere."""
    if max_norm < 0:
        raise ValueError(f"clip_grad_norm: max_norm is {max_norm}, but must not be negative.")
    # The second sum is in larger units, for exploding gradients whose squares overflow the first.
    plain, lowered, unit = mx.array(0.0), mx.array(0.0), 2.0**70
    for _, gradient in tree_flatten(grads):
        own = mx.linalg.norm(widened(gradient))
        plain, lowered = plain + mx.square(own), lowered + mx.square(own / unit)
    plain, lowered = mx.sqrt(total_of(plain)), mx.sqrt(total_of(lowered))
    norm = mx.where(mx.isinf(plain), lowered * unit, plain)
    scale = mx.minimum(max_norm / (norm + 1e-6), 1.0)
    return tree_map(lambda gradient: rounded_like(gradient * scale, gradient), grads), norm


def clip_grad_norm_sharded(
    gradients: Any, max_norm: float, group: mx.distributed.Group | None = None
) -> tuple[Any, mx.array]:
    """`optimizers.clip_grad_norm` for gradients of which each member has a part."""
    return _clip_by_norm(gradients, max_norm, lambda own: mx.distributed.all_sum(own, group=group))
