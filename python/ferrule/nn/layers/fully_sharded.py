"""Modules of which each process stores and trains a part, and which are whole only in a call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import ferrule.core as mx
from ferrule.nn._precision import widened
from ferrule.nn.layers.base import Filter, Module
from ferrule.nn.utils import _summable
from ferrule.utils import tree_flatten, tree_unflatten


def _own_parameters(module: Module, keeps: Filter) -> dict[str, mx.array]:
    """By their paths, and without those that are sharded already."""
    tree = module.filter_and_map(
        lambda owner, key, value: (
            keeps(owner, key, value) and not isinstance(value, FullyShardedModule)
        )
    )
    return dict(tree_flatten(tree))


class FullyShardedModule(Module):
    """Holds this process's rows of each parameter of `module`, and gathers them for each call.

    The gradient of a part is the mean over the group, so it needs no `average_gradients`. With
    `compute_dtype`, floats are cast to that before they travel. `module` itself is changed.
    """

    def __init__(
        self,
        module: Module,
        group: mx.distributed.Group | None = None,
        compute_dtype: mx.Dtype | None = None,
    ) -> None:
        super().__init__()
        self.group = group or mx.distributed.init()
        self.compute_dtype = compute_dtype
        whole = _own_parameters(module, Module.valid_parameter_filter)
        for path, x in whole.items():
            if x.ndim == 0 or x.shape[0] % self.group.size() != 0:
                raise ValueError(
                    f"Cannot shard {path} of shape {x.shape}: its first axis must divide among "
                    f"{self.group.size()} processes."
                )
        self.module = module
        self._place({path: self._own_rows(x) for path, x in whole.items()})

    def _place(self, parameters: dict[str, mx.array]) -> None:
        self.module.update(tree_unflatten(parameters))

    def _own_rows(self, x: mx.array) -> mx.array:
        count = x.shape[0] // self.group.size()
        # A slice would keep the whole array alive.
        return mx.take(x, mx.arange(count) + self.group.rank() * count, 0)

    def _gather(self, parts: Sequence[mx.array]) -> list[mx.array]:
        """Parts of one dtype, in one transfer each way."""
        size, stored = self.group.size(), parts[0].dtype
        travelling = (
            (self.compute_dtype or stored) if mx.issubdtype(stored, mx.floating) else stored
        )

        @mx.custom_function
        def gather(row: mx.array) -> mx.array:
            return mx.distributed.all_gather(row.astype(travelling), group=self.group)

        @gather.vjp
        def scatter(row: mx.array, cotangent: mx.array, rows: mx.array) -> mx.array:
            # Each process has a loss of its own here, unlike in the gradient of `all_gather`.
            total = mx.distributed.sum_scatter(_summable(cotangent), group=self.group)
            return (widened(total) / size).astype(stored)

        rows: Any = gather(mx.concatenate([part.reshape(1, part.size) for part in parts], 1))
        ends = itertools.accumulate(part.size for part in parts)
        return [
            rows[:, end - part.size : end].reshape(size * part.shape[0], *part.shape[1:])
            for part, end in zip(parts, ends, strict=True)
        ]

    def _call_whole(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parts = _own_parameters(self.module, Module.valid_parameter_filter)
        trainable = _own_parameters(self.module, Module.trainable_parameter_filter)
        alike: dict[tuple[mx.Dtype, bool], list[str]] = {}
        for path, part in parts.items():
            alike.setdefault((part.dtype, path in trainable), []).append(path)
        whole: dict[str, mx.array] = {}
        for paths in alike.values():
            whole.update(zip(paths, self._gather([parts[path] for path in paths]), strict=True))
        self._place(whole)
        try:
            result = function(*args, **kwargs)
            # Such as running statistics.
            for path, x in _own_parameters(self.module, Module.valid_parameter_filter).items():
                if path in whole and x is not whole[path]:
                    parts[path] = self._own_rows(x).astype(mx.result_type(x, parts[path]))
            return result
        finally:
            self._place(parts)

    def _extra_repr(self) -> str:
        count = len(_own_parameters(self.module, Module.valid_parameter_filter))
        return f"num_sharded_params={count}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_whole(self.module, *args, **kwargs)

    def as_linear(self, *args: Any, **kwargs: Any) -> Any:
        """That of an embedding, for a model whose output shares the table."""
        return self._call_whole(self.module.as_linear, *args, **kwargs)


def fully_shard(
    module: Module,
    *,
    group: mx.distributed.Group | None = None,
    compute_dtype: mx.Dtype | None = None,
) -> Module:
    """The module in a `FullyShardedModule`, or itself if there is nothing to shard.

    Wrap the blocks of a model before the model, and only one block at a time is gathered.
    """
    group = group or mx.distributed.init()
    is_done = group.size() == 1 or isinstance(module, FullyShardedModule)
    if is_done or not _own_parameters(module, Module.valid_parameter_filter):
        return module
    return FullyShardedModule(module, group, compute_dtype)
