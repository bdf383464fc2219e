"""Linear layers of which each process of a group holds a part."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar

import ferrule.core as mx
from ferrule.nn.layers.base import Module
from ferrule.nn.layers.fully_sharded import FullyShardedModule as FullyShardedModule
from ferrule.nn.layers.fully_sharded import fully_shard as fully_shard
from ferrule.nn.layers.linear import Linear
from ferrule.nn.layers.quantized import QQLinear, QuantizedLinear, _Quantized
from ferrule.utils import tree_map_with_path

if TYPE_CHECKING:
    from typing_extensions import Self

Group = mx.distributed.Group | None
# How many equal segments an axis has, or where they start: as indices, or as fractions of it.
Segments = int | Sequence[int | float | Fraction]
Sharding = Callable[[str, mx.array], int | tuple[int, Segments] | None]

_ALL_TO_SHARDED = "all-to-sharded"
_SHARDED_TO_ALL = "sharded-to-all"


def _edges(length: int, segments: Segments) -> list[Fraction]:
    if isinstance(segments, int):
        if segments < 1:
            raise ValueError(f"segments is {segments}, but must be positive.")
        return [Fraction(length * i, segments) for i in range(segments + 1)]

    def index_of(start: int | float | Fraction) -> int | Fraction:
        if isinstance(start, float):
            return round(start * length)
        return start * length if isinstance(start, Fraction) else start

    return [Fraction(edge) for edge in (0, *map(index_of, segments), length)]


def _own_part(
    path: str, x: mx.array, axis: int, segments: Segments, group: mx.distributed.Group
) -> mx.array:
    """This member's part of each segment."""
    if not -x.ndim <= axis < x.ndim:
        raise mx.AxisError(f"Cannot shard {path}: its shape {x.shape} has no axis {axis}.")
    ranges = []
    for start, end in itertools.pairwise(_edges(x.shape[axis], segments)):
        length = (end - start) / group.size()
        if length < 0 or length.denominator != 1:
            raise ValueError(
                f"Cannot shard {path} of shape {x.shape}: indices {start} to {end} of axis {axis} "
                f"do not divide among {group.size()} processes."
            )
        first = int(start + group.rank() * length)
        ranges.append(mx.arange(first, first + int(length)))
    # A slice would keep the whole array alive.
    return x if group.size() == 1 else mx.take(x, mx.concatenate(ranges), axis)


def _named_sharding(name: str, segments: Segments) -> Sharding:
    def of_outputs(path: str, x: mx.array) -> tuple[int, Segments]:
        return -1 if path.endswith("bias") else max(x.ndim - 2, 0), segments

    def of_inputs(path: str, x: mx.array) -> tuple[int, Segments] | None:
        return None if path.endswith("bias") else (-1, segments)

    if name not in (_ALL_TO_SHARDED, _SHARDED_TO_ALL):
        raise ValueError(
            f"sharding is {name!r}, but must be {_ALL_TO_SHARDED!r} or {_SHARDED_TO_ALL!r}."
        )
    return of_outputs if name == _ALL_TO_SHARDED else of_inputs


def _own_parameters(module: Module, sharding: Sharding, group: mx.distributed.Group) -> Any:
    def cut(path: str, x: mx.array) -> mx.array:
        choice = sharding(path, x)
        if choice is None:
            return x
        axis, segments = (choice, 1) if isinstance(choice, int) else choice
        return _own_part(path, x, axis, segments, group)

    return tree_map_with_path(cut, module.parameters())


def sum_gradients(group: Group) -> Callable[[mx.array], mx.array]:
    """The identity, with a gradient that is summed over the group."""
    return functools.partial(mx.distributed._sum_gradients, group=group)


class _Sharded(Module):
    """These derive from no ordinary layer, since what replaces those would lose the transfers."""

    _sharding: ClassVar[str]

    def _become_part_of(self, whole: Module, segments: Segments, group: Group) -> Self:
        self.group = group or mx.distributed.init()
        sharding = _named_sharding(self._sharding, segments)
        for name, value in _own_parameters(whole, sharding, self.group).items():
            self[name] = value
        self._no_grad = whole._no_grad.copy()
        self._training = whole.training
        return self

    def _sizes(self) -> tuple[int, int]:
        rows, columns = self.weight.shape
        return rows, columns

    def _matmul(self, x: mx.array) -> mx.array:
        return mx.matmul(x, self["weight"].T)

    def _extra_repr(self) -> str:
        outputs, inputs = self._sizes()
        if self._sharding == _ALL_TO_SHARDED:
            outputs *= self.group.size()
        else:
            inputs *= self.group.size()
        return f"input_dims={inputs}, output_dims={outputs}, bias={'bias' in self}"

    def __call__(self, x: mx.array) -> mx.array:
        if self._sharding == _ALL_TO_SHARDED:
            y = self._matmul(mx.distributed._sum_gradients(x, group=self.group))
        else:
            y = mx.distributed.all_sum(self._matmul(x), group=self.group)
        return mx.add(y, self["bias"]) if "bias" in self else y


class _ShardedLinear(_Sharded):
    def __init__(
        self, input_dims: int, output_dims: int, bias: bool = True, group: Group = None
    ) -> None:
        super().__init__()
        # Cut from a whole one, so that processes with one seed do not start with equal parts.
        whole = Linear(input_dims, output_dims, bias)
        if bias and self._sharding == _SHARDED_TO_ALL:
            whole.bias = mx.zeros((output_dims,))  # The same on all, whatever their seeds.
        self._become_part_of(whole, 1, group)

    @classmethod
    def from_linear(
        cls, linear_layer: Module, *, segments: Segments = 1, group: Group = None
    ) -> Self:
        """This process's part of that layer."""
        is_dense = isinstance(linear_layer.get("weight"), mx.array) and "scales" not in linear_layer
        if not is_dense or isinstance(linear_layer, QQLinear | _Sharded):
            raise ValueError(f"{cls.__name__} cannot be made of a {type(linear_layer).__name__}.")
        layer = cls.__new__(cls)
        Module.__init__(layer)
        return layer._become_part_of(linear_layer, segments, group)


class _ShardedQuantizedLinear(_Quantized, _Sharded):
    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        group: Group = None,
    ) -> None:
        super().__init__(group_size, bits, mode)
        whole = QuantizedLinear(input_dims, output_dims, bias, group_size, bits, mode)
        self._become_part_of(whole, 1, group)

    @classmethod
    def from_quantized_linear(
        cls, quantized_linear_layer: Module, *, segments: Segments = 1, group: Group = None
    ) -> Self:
        """This process's part of that layer. It must be whole groups of weights."""
        whole = quantized_linear_layer
        if "scales" not in whole or isinstance(whole, QQLinear | _Sharded):
            raise ValueError(f"{cls.__name__} cannot be made of a {type(whole).__name__}.")
        if cls._sharding == _SHARDED_TO_ALL and not isinstance(segments, int):
            # The codes and the scales each have a length of their own.
            inputs = whole.scales.shape[-1] * whole.group_size
            segments = [edge / inputs for edge in _edges(inputs, segments)[1:-1]]
        layer = cls.__new__(cls)
        _Quantized.__init__(layer, whole.group_size, whole.bits, whole.mode)
        return layer._become_part_of(whole, segments, group).freeze()

    def _extra_repr(self) -> str:
        return f"{super()._extra_repr()}, {self._format_repr()}"


class AllToShardedLinear(_ShardedLinear):
    """`Linear` of an input that all processes share. Each gives its part of the outputs."""

    _sharding = _ALL_TO_SHARDED


class ShardedToAllLinear(_ShardedLinear):
    """`Linear` of each process's part of the inputs. All get the whole output."""

    _sharding = _SHARDED_TO_ALL


class QuantizedAllToShardedLinear(_ShardedQuantizedLinear):
    """`AllToShardedLinear` with a quantized weight. It starts frozen."""

    _sharding = _ALL_TO_SHARDED


class QuantizedShardedToAllLinear(_ShardedQuantizedLinear):
    """`ShardedToAllLinear` with a quantized weight. It starts frozen."""

    _sharding = _SHARDED_TO_ALL


def shard_linear(
    module: Module, sharding: str, *, segments: Segments = 1, group: Group = None
) -> Module:
    """A new layer that is this process's part of a linear one, which may be quantized.

    `sharding` is "all-to-sharded" or "sharded-to-all". A weight that joins several matrices is cut
    in each of its `segments`: a count of equal ones, or the indices or fractions where they start.
    """
    _named_sharding(sharding, segments)
    to_all = sharding == _SHARDED_TO_ALL
    if "scales" in module:
        kind = QuantizedShardedToAllLinear if to_all else QuantizedAllToShardedLinear
        return kind.from_quantized_linear(module, segments=segments, group=group)
    dense = ShardedToAllLinear if to_all else AllToShardedLinear
    return dense.from_linear(module, segments=segments, group=group)


def shard_inplace(
    module: Module, sharding: str | Sharding, *, segments: Segments = 1, group: Group = None
) -> None:
    """Cuts the module's parameters down to this process's part. It adds no transfers.

    `sharding` is as for `shard_linear`, or a function of a parameter's path and value that gives
    its axis, its axis and segments, or None to keep it whole. If one fails, none is cut.
    """
    rule = sharding if callable(sharding) else _named_sharding(sharding, segments)
    module.update(_own_parameters(module, rule, group or mx.distributed.init()))
