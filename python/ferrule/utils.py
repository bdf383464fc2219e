"""Trees: lists, tuples and dicts, nested to any depth, with anything else as their leaves."""

from collections.abc import Callable, Iterable, Mapping
from itertools import zip_longest
from typing import Any

from ferrule.core._runtime import flatten_tree, map_trees

__all__ = [
    "tree_flatten",
    "tree_map",
    "tree_map_with_path",
    "tree_merge",
    "tree_reduce",
    "tree_unflatten",
]

IsLeaf = Callable[[Any], bool] | None
_BRANCHES = (dict, list, tuple)


def _is_branch(tree: Any, is_leaf: IsLeaf) -> bool:
    return isinstance(tree, _BRANCHES) and not (is_leaf is not None and is_leaf(tree))


def _entries(branch: Any) -> Iterable[tuple[Any, Any]]:
    return branch.items() if isinstance(branch, dict) else enumerate(branch)


def _like(sequence: Any, items: list[Any]) -> Any:
    kind = type(sequence)
    return kind(*items) if hasattr(sequence, "_fields") else kind(items)


def tree_map(fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """A tree like `tree`, of what `fn` gives for each leaf.

    `fn` also gets what each of the other trees has in the same place. They may have more.
    """
    return map_trees(fn, tree, rest, is_leaf)


def tree_map_with_path(
    fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None, path: str | None = None
) -> Any:
    """As `tree_map`, but `fn` first gets the leaf's dotted path, which starts with `path`."""
    return map_trees(fn, tree, rest, is_leaf, with_path=True, path=path)


def tree_flatten(
    tree: Any,
    prefix: str = "",
    is_leaf: IsLeaf = None,
    destination: list[tuple[str, Any]] | dict[str, Any] | None = None,
) -> Any:
    """The leaves with their dotted paths: a list of pairs, or `destination` with them added.

    The paths start with `prefix`, less its first character.
    """
    leaves = flatten_tree(tree, prefix, is_leaf)
    if destination is None:
        return leaves
    if isinstance(destination, dict):
        destination.update(leaves)
    elif isinstance(destination, list):
        destination.extend(leaves)
    else:
        raise ValueError(
            f"tree_flatten: destination is a {type(destination).__name__}, not a list or a dict."
        )
    return destination


def tree_unflatten(tree: Iterable[tuple[str, Any]] | Mapping[str, Any]) -> Any:
    """The tree that has these leaves at these dotted paths.

    Where all keys of a branch are distinct numbers it is a list, with `{}` for those left out.
    """
    pairs = list(tree.items() if isinstance(tree, Mapping) else tree)
    if len(pairs) == 1 and pairs[0][0] == "":
        return pairs[0][1]
    groups: dict[str, list[tuple[str, Any]]] = {}
    for path, leaf in pairs:
        if not path:
            raise ValueError("tree_unflatten: a path is given twice, or is the start of another.")
        key, _, below = path.partition(".")
        groups.setdefault(key, []).append((below, leaf))
    children = {key: tree_unflatten(group) for key, group in groups.items()}
    if not children or not all(key.isdecimal() for key in children):
        return children
    by_place = {int(key): child for key, child in children.items()}
    if len(by_place) < len(children):
        return children
    return [by_place.get(place, {}) for place in range(max(by_place) + 1)]


def tree_reduce(
    fn: Callable[[Any, Any], Any], tree: Any, initializer: Any = None, is_leaf: IsLeaf = None
) -> Any:
    """Folds the leaves with `fn(so_far, leaf)`, starting from `initializer` or the first leaf."""
    if not _is_branch(tree, is_leaf):
        return tree if initializer is None else fn(initializer, tree)
    for _, child in _entries(tree):
        initializer = tree_reduce(fn, child, initializer, is_leaf)
    return initializer


def _is_absent(tree: Any) -> bool:
    return tree is None or (isinstance(tree, _BRANCHES) and not tree)


def tree_merge(tree_a: Any, tree_b: Any, merge_fn: Callable[[Any, Any], Any] | None = None) -> Any:
    """A tree with the leaves of both. `merge_fn` makes one of two that are in the same place."""
    are_branches = isinstance(tree_a, _BRANCHES) and isinstance(tree_b, _BRANCHES)
    # `{}` stands for any entry of a list that is left out, so only two empty ones can disagree.
    if (
        are_branches
        and not (tree_a or tree_b)
        and isinstance(tree_a, dict) != isinstance(tree_b, dict)
    ):
        raise ValueError("tree_merge: one tree has a dict where the other has a list.")
    if _is_absent(tree_b):
        return tree_b if tree_a is None else tree_a
    if _is_absent(tree_a):
        return tree_b
    if isinstance(tree_a, dict) and isinstance(tree_b, dict):
        keys = {**tree_a, **tree_b}
        return {key: tree_merge(tree_a.get(key), tree_b.get(key), merge_fn) for key in keys}
    if isinstance(tree_a, list | tuple) and isinstance(tree_b, list | tuple):
        return _like(tree_a, [tree_merge(a, b, merge_fn) for a, b in zip_longest(tree_a, tree_b)])
    if merge_fn is None:
        raise ValueError("tree_merge: both trees have a value in one place. Pass a merge_fn.")
    return merge_fn(tree_a, tree_b)
