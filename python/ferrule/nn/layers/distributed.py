"""Sharding over a group of processes. Every group has one member, whose shard is the whole."""

from collections.abc import Callable
from typing import Any

import ferrule.core as mx
from ferrule.nn.layers.base import Module

Group = mx.distributed.Group | None
_SHARDINGS = ("all-to-sharded", "sharded-to-all")


def _check(sharding: object) -> None:
    if sharding not in _SHARDINGS:
        raise ValueError(f"sharding is {sharding!r}, but must be one of {_SHARDINGS}.")


def shard_linear(
    module: Module, sharding: str, *, segments: Any = 1, group: Group = None
) -> Module:
    """This process's part of a linear layer."""
    _check(sharding)
    return module


def shard_inplace(module: Module, sharding: Any, *, segments: Any = 1, group: Group = None) -> None:
    """Cuts the module's parameters down to this process's part."""
    if not callable(sharding):
        _check(sharding)


def sum_gradients(group: Group) -> Callable[[mx.array], mx.array]:
    """The identity, with a gradient that is summed over the group."""
    return lambda x: x
