"""Every public name and signature of the installed MLX is ferrule's, or docs/mlx.md lists it."""

import importlib
import inspect
import pkgutil
import re
from importlib import metadata
from pathlib import Path

import pytest

import ferrule.core as mx

PAGE = (Path(__file__).parents[2] / "docs" / "mlx.md").read_text()
LISTED = set(re.findall(r"`(mlx\.[\w.]+)`", PAGE.partition("## What is missing")[2].split("##")[0]))
Parameter = inspect.Parameter


def parsed(signature):
    """nanobind's text of a signature. Only defaults that are literals are read."""
    text = signature[signature.index("(") :].split(" -> ")[0]
    text = re.sub(r"=\s*(\[[^]]*])", lambda found: f"=({found[1][1:-1]})", text)
    while (shorter := re.sub(r"\[[^][]*]", "", text)) != text:
        text = shorter
    text = re.sub(r":[^=,)]*", "", text)
    text = re.sub(r"=\s*(\\=?\d+|(?!True|False|None)[A-Za-z_][\w.]*)", "=...", text)
    scope = {}
    exec(f"def f{text}: pass", scope)
    return inspect.signature(scope["f"])


def signatures(function):
    if hasattr(function, "__nb_signature__"):
        return [parsed(overload[0]) for overload in function.__nb_signature__]
    try:
        return [inspect.signature(function)]
    except ValueError:
        return []


def takes_all_calls(ours, theirs, has_self):
    """Whether each of their parameters can be passed as theirs can, and the rest left out."""
    mine, others = (list(s.parameters.values())[has_self:] for s in (ours, theirs))
    kinds, named = {p.kind for p in mine}, {p.name: p for p in mine}
    if {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD} <= {p.kind for p in others}:
        return kinds >= {Parameter.VAR_POSITIONAL} or all(p.default is not p.empty for p in mine)
    matched = set()
    for place, other in enumerate(others):
        if other.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            own = next((p for p in mine if p.kind == other.kind), None)
        elif other.kind == Parameter.KEYWORD_ONLY:
            own = named.get(other.name)
        else:
            own = mine[place] if place < len(mine) and mine[place].kind <= other.kind + 1 else None
            if own and other.kind != Parameter.POSITIONAL_ONLY and own.name != other.name:
                own = None
        if own is None or (other.default is not other.empty and own.default is own.empty):
            return False
        defaults = [list(d) if type(d) is tuple else d for d in (own.default, other.default)]
        are_plain = all(isinstance(d, int | float | str | list) for d in defaults)
        if are_plain and defaults[0] != defaults[1]:
            return False
        matched.add(own.name)
    return all(p.name in matched or p.default is not p.empty or p.kind in (2, 4) for p in mine)


def members(scope):
    """The public ones, less what a module has merely imported from outside its package."""
    if inspect.isclass(scope):
        own = [base for base in scope.__mro__ if base.__module__.startswith("mlx")]
        names = {name for base in own for name in vars(base)}
        names -= {"__module__", "__dict__", "__weakref__", "__new__", "__nb_enum__"}
        return {n: getattr(scope, n, None) for n in names if n[0] != "_" or n.endswith("__")}
    found = {}
    for name, member in vars(scope).items():
        home = member.__name__ if inspect.ismodule(member) else getattr(member, "__module__", None)
        is_own = home is None or home.startswith(scope.__name__)
        is_exported = home and home.startswith("mlx.") and scope.__name__.startswith("mlx.core")
        if (is_own or is_exported) and (name[0] != "_" or name.startswith("__array")):
            found[name] = member
    return found


def differences(path, theirs, ours, is_method=False):
    if inspect.ismodule(theirs) or inspect.isclass(theirs):
        for name, member in members(theirs).items():
            if not hasattr(ours, name):
                yield f"{path}.{name}"
            elif not inspect.ismodule(member) and not (
                inspect.isclass(theirs) and member is theirs
            ):
                is_bound = inspect.isclass(theirs) and not inspect.ismethod(member)
                yield from differences(f"{path}.{name}", member, getattr(ours, name), is_bound)
    elif path.endswith("__") and not path.endswith((".__init__", ".__call__")):
        return  # Python calls the other special methods by position.
    elif inspect.isroutine(theirs) or hasattr(theirs, "__nb_signature__"):
        own = signatures(ours)
        for other in signatures(theirs) if own else []:
            if not any(takes_all_calls(mine, other, is_method) for mine in own):
                yield f"{path}{other}"


def test_every_name_and_signature(mlx):
    package = importlib.import_module("mlx")
    names = [found.name for found in pkgutil.walk_packages(package.__path__, "mlx.")]
    names += [member.__name__ for member in vars(mlx).values() if inspect.ismodule(member)]
    found = []
    for name in [name for name in names if "._" not in name]:
        try:
            ours = importlib.import_module("ferrule" + name.removeprefix("mlx"))
        except ModuleNotFoundError:
            found.append(name)
        else:
            found += differences(name, importlib.import_module(name), ours)
    assert len(names) > 30
    found += {script.name for script in metadata.distribution("mlx").entry_points} - {"mlx.launch"}
    assert sorted(set(found) ^ LISTED) == []


def test_the_version_is_that_of_the_installed_mlx(mlx):
    assert mx.__version__.split(".")[:2] == mlx.__version__.split(".")[:2]


@pytest.mark.parametrize(
    "other", ["a, b=2", "a, c=1", "a, b=1, c=1", "a, *, c=1", "a=0, b=1", "*a", "b=1"]
)
def test_the_comparison_sees_a_difference(other):
    assert takes_all_calls(parsed("f(a, b=1, *, d=0)"), parsed("f(a, b=1)"), False)
    assert not takes_all_calls(parsed("f(a, b=1)"), parsed(f"f({other})"), False)
