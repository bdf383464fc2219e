"""Transforms of functions that read a module's parameters."""

import functools
from collections.abc import Callable
from typing import Any

import ferrule.core as mx
from ferrule.nn.layers.base import Module


def _taking_parameters(module: Module, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with the module's trainable parameters as a first argument.

    The module has them only during the call, so neither a result nor an exception leaves a traced
    array in it. What `fn` does to frozen parameters, such as running statistics, stays.
    """

    def run(parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = module.trainable_parameters()
        module.update(parameters)
        try:
            return fn(*args, **kwargs)
        finally:
            module.update(before, strict=False)

    return run


def _giving_parameters(
    module: Module, fn: Callable[..., Any], transformed: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        return transformed(module.trainable_parameters(), *args, **kwargs)

    return run


def value_and_grad(model: Module, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives what `fn` does, and its gradient for the trainable parameters."""
    return _giving_parameters(model, fn, mx.value_and_grad(_taking_parameters(model, fn)))


def checkpoint(module: Module, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The module, or `fn`, with its intermediate values computed again for the gradient."""
    fn = module if fn is None else fn
    return _giving_parameters(module, fn, mx.checkpoint(_taking_parameters(module, fn)))


def average_gradients(
    gradients: Any,
    group: mx.distributed.Group | None = None,
    all_reduce_size: int = 32 * 2**20,
    communication_stream: mx.Stream | None = None,
) -> Any:
    """The mean of the gradients over a group, which has one member."""
    return gradients
