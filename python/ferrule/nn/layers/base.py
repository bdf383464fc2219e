"""The class that layers and models derive from."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import ferrule.core as mx
from ferrule.core._runtime import parameters_of, replace_leaves, shorten_lookups
from ferrule.utils import tree_flatten, tree_unflatten

if TYPE_CHECKING:
    from typing_extensions import Self

Filter = Callable[["Module", str, Any], bool]
_ITEM_TYPES = (mx.array, dict, list, tuple)
_BRANCH_TYPES = (dict, list)
_MOST_NAMES_SHOWN = 20


def _is_float(dtype: mx.Dtype) -> bool:
    return mx.issubdtype(dtype, mx.floating)


def _listing(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_NAMES_SHOWN
    return ", ".join(ordered[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _is_or_holds_module(value: Any) -> bool:
    is_sequence = isinstance(value, (list, tuple))
    return any(map(_is_or_holds_module, value)) if is_sequence else isinstance(value, Module)


def _with_modules_in_lists(value: Any) -> Any:
    """No walk enters a tuple, so the layers in one would be neither trained nor saved."""
    if type(value) not in (list, tuple) or not _is_or_holds_module(value):
        return value
    items = value if isinstance(value, list) else list(value)
    items[:] = map(_with_modules_in_lists, items)
    return items


class Module(dict[str, Any]):
    """A tree of parameters and other modules, which a subclass makes callable.

    An attribute that holds an array, a dict (so a module), a list or a tuple is an item of the
    module. The arrays in it are parameters, unless they are in a tuple, or a name on the way to
    them starts with `_`. A tuple that holds modules becomes a list.
    """

    if TYPE_CHECKING:
        __call__: Callable[..., Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        shorten_lookups(cls, Module)

    def __init__(self) -> None:
        self._no_grad: set[str] = set()
        self._training = True

    def __getattr__(self, key: str) -> Any:
        if key in self:
            return self[key]
        # Asked again, a property raises its own AttributeError, which says what was missing.
        return super().__getattribute__(key)

    def __setattr__(self, key: str, value: Any) -> None:
        member = getattr(type(self), key, None)
        if isinstance(member, property) and member.fset is not None and key not in self:
            super().__setattr__(key, value)
        elif isinstance(value, _ITEM_TYPES):
            self.__dict__.pop(key, None)
            self[key] = _with_modules_in_lists(value)
        else:
            super().__setattr__(key, value)
            self.pop(key, None)

    def __delattr__(self, key: str) -> None:
        if key in self:
            del self[key]
        else:
            super().__delattr__(key)

    def _extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = [
            textwrap.indent(f"({path}): {child!r}", "  ") for path, child in self._named_children()
        ]
        body = "".join(f"\n{line}" for line in lines) + "\n" if lines else ""
        return f"{type(self).__name__}({self._extra_repr()}{body})"

    @property
    def training(self) -> bool:
        """Whether layers such as dropout and batch normalisation act as in training."""
        return self._training

    @property
    def state(self) -> Self:
        """Every item, not copied: what `compile` takes as `inputs` and `outputs`."""
        return self

    @staticmethod
    def is_module(value: Any) -> bool:
        """Whether the value is a module."""
        return isinstance(value, Module)

    @staticmethod
    def valid_child_filter(module: Module, key: str, value: Any) -> bool:
        """Keeps what is or may hold a module."""
        return isinstance(value, _BRANCH_TYPES)

    @staticmethod
    def valid_parameter_filter(module: Module, key: str, value: Any) -> bool:
        """Keeps what is or may hold a parameter."""
        return isinstance(value, (mx.array, dict, list)) and not key.startswith("_")

    @staticmethod
    def trainable_parameter_filter(module: Module, key: str, value: Any) -> bool:
        """Keeps what is or may hold a parameter that is not frozen."""
        return Module.valid_parameter_filter(module, key, value) and key not in module._no_grad

    def filter_and_map(
        self,
        filter_fn: Filter,
        map_fn: Callable[[Any], Any] | None = None,
        is_leaf_fn: Filter | None = None,
    ) -> dict[str, Any]:
        """A tree of what `map_fn` gives for the leaves that `filter_fn` keeps.

        The filters get the nearest module, the dotted path from it, and the value. An entry of a
        list or a plain dict that is dropped becomes `{}`, so that the others keep their places.
        """
        trainable = filter_fn is Module.trainable_parameter_filter
        is_usual = trainable or filter_fn is Module.valid_parameter_filter
        if is_usual and map_fn is None and is_leaf_fn is None:
            return parameters_of(self, Module, filter_fn, trainable)
        walk = _Walk(self, filter_fn, map_fn, is_leaf_fn)
        kept = ((key, item) for key, item in self.items() if filter_fn(self, key, item))
        return {key: walk.visit(key, item) for key, item in kept}

    def parameters(self) -> dict[str, Any]:
        """The parameters, here and in the modules below, as a tree of dicts and lists."""
        return self.filter_and_map(self.valid_parameter_filter)

    def trainable_parameters(self) -> dict[str, Any]:
        """The parameters that are not frozen."""
        return self.filter_and_map(self.trainable_parameter_filter)

    def children(self) -> dict[str, Any]:
        """The modules directly below this one, as a tree."""
        return self.filter_and_map(
            self.valid_child_filter, is_leaf_fn=lambda _, __, value: isinstance(value, Module)
        )

    def leaf_modules(self) -> dict[str, Any]:
        """The modules below this one that have no children, as a tree."""
        return self.filter_and_map(
            self.valid_child_filter,
            is_leaf_fn=lambda _, __, value: (
                isinstance(value, Module) and not value._named_children()
            ),
        )

    def _named_children(self) -> list[tuple[str, Module]]:
        children: list[tuple[str, Module]] = tree_flatten(self.children(), is_leaf=self.is_module)
        return children

    def _walk(self) -> Iterator[tuple[str, Module]]:
        pending: list[tuple[str, Module]] = [("", self)]
        while pending:
            path, module = pending.pop()
            yield path, module
            start = f"{path}." if path else ""
            pending.extend((start + name, child) for name, child in module._named_children())

    def apply_to_modules(self, apply_fn: Callable[[str, Module], Any]) -> Self:
        """Calls `apply_fn(path, module)` for this module and every one below, the last first."""
        for path, module in self._walk():
            apply_fn(path, module)
        return self

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module and every one below, each with its dotted path."""
        return list(self._walk())

    def modules(self) -> list[Module]:
        """This module and every one below."""
        return [module for _, module in self._walk()]

    def update(self, parameters: Any, strict: bool = True) -> Self:  # type: ignore[override]
        """Replaces the parameters that the tree has a place for.

        With `strict`, a place that is no parameter's is a ValueError, and nothing is replaced.
        """
        replace_leaves(self, parameters, mx.array, "parameter", bool(strict))
        return self

    def update_modules(self, modules: Any, strict: bool = True) -> Self:
        """As `update`, for the modules below this one."""
        replace_leaves(self, modules, Module, "module", bool(strict))
        return self

    def apply(
        self, map_fn: Callable[[mx.array], mx.array], filter_fn: Filter | None = None
    ) -> Self:
        """Replaces each parameter, or each that `filter_fn` keeps, by what `map_fn` makes of it."""
        return self.update(self.filter_and_map(filter_fn or self.valid_parameter_filter, map_fn))

    def set_dtype(
        self, dtype: mx.Dtype, predicate: Callable[[mx.Dtype], bool] | None = _is_float
    ) -> None:
        """Casts the parameters whose dtype `predicate` accepts: floats, or with None all."""
        self.apply(lambda x: x.astype(dtype) if predicate is None or predicate(x.dtype) else x)

    def load_weights(
        self,
        file_or_weights: str | os.PathLike[str] | Iterable[tuple[str, mx.array]],
        strict: bool = True,
    ) -> Self:
        """Takes parameters from an npz or safetensors file, or from pairs of path and array.

        With `strict` they must be this module's exactly, in names and shapes. If they are not,
        a ValueError names the differences and nothing is replaced.
        """
        source: Any = file_or_weights
        if isinstance(source, str | os.PathLike):
            source = mx.load(source)
            if not isinstance(source, Mapping):
                raise ValueError(f"load_weights: {file_or_weights} holds one array, with no name.")
        weights = dict(source)
        if strict:
            _check_weights(weights, dict(tree_flatten(self.parameters())))
        return self.update(tree_unflatten(weights), strict=False)

    def save_weights(self, file: str | os.PathLike[str]) -> None:
        """Saves the parameters by their paths. The name ends in .npz or .safetensors."""
        weights = dict(tree_flatten(self.parameters()))
        name = os.fspath(file)
        if name.endswith(".npz"):
            mx.savez(name, **weights)
        elif name.endswith(".safetensors"):
            mx.save_safetensors(name, weights)
        else:
            raise ValueError(f"save_weights: {name} must end in .npz or .safetensors.")

    def _own_parameter_paths(self) -> list[str]:
        own = self.filter_and_map(
            lambda module, path, value: (
                not isinstance(value, Module) and self.valid_parameter_filter(module, path, value)
            )
        )
        return [path for path, _ in tree_flatten(own)]

    def _keys_by_module(
        self, recurse: bool, keys: str | list[str] | None, strict: bool
    ) -> list[tuple[Module, list[str]]]:
        modules = self.modules() if recurse else [self]
        if keys is None:
            return [(module, module._own_parameter_paths()) for module in modules]
        names = [keys] if isinstance(keys, str) else list(keys)
        for name in names if strict else []:
            if not any(name in module for module in modules):
                raise KeyError(f"The module has nothing named {name}.")
        return [(module, names) for module in modules]

    def freeze(
        self, *, recurse: bool = True, keys: str | list[str] | None = None, strict: bool = False
    ) -> Self:
        """Takes parameters out of `trainable_parameters`: all, or those named `keys`.

        With `strict`, a key that names nothing is a KeyError.
        """
        for module, names in self._keys_by_module(recurse, keys, strict):
            module._no_grad.update(names)
        return self

    def unfreeze(
        self, *, recurse: bool = True, keys: str | list[str] | None = None, strict: bool = False
    ) -> Self:
        """Undoes `freeze`, but not for what a layer never trains, such as running statistics."""
        for module, names in self._keys_by_module(recurse, keys, strict):
            module._no_grad.difference_update(module._no_grad.copy() if keys is None else names)
            module._no_grad.update(module._never_trained())
        return self

    def _never_trained(self) -> Iterable[str]:
        return ()

    def _set_training_mode(self, mode: bool) -> None:
        self._training = mode

    def train(self, mode: bool = True) -> Self:
        """Sets `training`, here and in every module below."""
        return self.apply_to_modules(lambda _, module: module._set_training_mode(mode))

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)


class _Walk(NamedTuple):
    """Of `filter_and_map`. A closure that calls itself is a cycle, and would keep weights alive."""

    module: Module
    filter_fn: Filter
    map_fn: Callable[[Any], Any] | None
    is_leaf_fn: Filter | None

    def visit(self, path: str, value: Any) -> Any:
        module, filter_fn, map_fn, is_leaf_fn = self
        if is_leaf_fn(module, path, value) if is_leaf_fn else not isinstance(value, _BRANCH_TYPES):
            return map_fn(value) if map_fn else value
        if isinstance(value, Module):
            return value.filter_and_map(filter_fn, map_fn, is_leaf_fn)
        if isinstance(value, dict):
            return {key: self.visit_kept(f"{path}.{key}", item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.visit_kept(f"{path}.{place}", item) for place, item in enumerate(value)]
        raise ValueError(f"filter_and_map: {path} was kept, but is no leaf, list or dict.")

    def visit_kept(self, path: str, value: Any) -> Any:
        return self.visit(path, value) if self.filter_fn(self.module, path, value) else {}


def _check_weights(given: dict[str, Any], own: dict[str, mx.array]) -> None:
    # Libraries tell these two faults apart by the words "not in model" and "Missing".
    if extra := given.keys() - own.keys():
        raise ValueError(f"load_weights: Received parameters not in model: {_listing(extra)}.")
    if missing := own.keys() - given.keys():
        raise ValueError(f"load_weights: Missing parameters: {_listing(missing)}.")
    for path, weight in given.items():
        if not isinstance(weight, mx.array):
            raise ValueError(f"load_weights: {path} is a {type(weight).__name__}, not an array.")
        if weight.shape != own[path].shape:
            raise ValueError(
                f"load_weights: {path} has shape {own[path].shape}, but was given {weight.shape}."
            )
