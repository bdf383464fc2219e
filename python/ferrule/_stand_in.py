"""Makes `import mlx...` give ferrule."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from ferrule._routing import Router

# It holds a package `mlx` that stands ferrule in when it is imported.
PROVIDED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_provided")


def _own_name(mlx_name: str) -> str:
    return "ferrule" + mlx_name.removeprefix("mlx")


class _StandIn:
    """The finder and loader of `mlx` and its submodules.

    Both names lead to one module object, so a class is the same class under either.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "mlx":
            return None
        # Only now, as this import comes through here too.
        from importlib.util import find_spec, spec_from_loader

        parent = name.rpartition(".")[0]
        if parent and not sys.modules[parent].__name__.startswith("ferrule"):
            return None
        own = find_spec(_own_name(name))
        if own is None:
            # Other distributions have parts of the namespace, such as `mlx.data`.
            folders = [os.path.join(entry, "mlx") for entry in sys.path]
            return PathFinder.find_spec(name, folders) if parent == "mlx" else None
        is_package = own.submodule_search_locations is not None
        # To the import system a loader is any object with these methods. Deriving from
        # importlib.abc.Loader would double the time that `import ferrule` takes.
        return spec_from_loader(name, self, origin=own.origin, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        name = placeholder.__name__
        own_name = _own_name(name)
        module = sys.modules[name] = importlib.import_module(own_name)
        if hasattr(module, "__path__"):
            return
        # An extension is no package, so no finder is ever asked for its submodules.
        for loaded_name, loaded in list(sys.modules.items()):
            if loaded_name.startswith(own_name + "."):
                sys.modules[name + loaded_name.removeprefix(own_name)] = loaded


_finder = _StandIn()


def stand_in_for_mlx() -> None:
    """Makes `import mlx`, `import mlx.core` and so on give ferrule, for the rest of the process.

    Call it before anything imports MLX. A second call does nothing.
    """
    if _finder in sys.meta_path:
        return
    if "mlx" in sys.modules:
        raise RuntimeError(
            "stand_in_for_mlx: MLX is imported already. Call this before the first `import mlx`, "
            "or start the program with `ferrule run`."
        )
    sys.meta_path[:0] = [_finder, Router()]


def pass_on_to_children() -> None:
    """Makes it so too in the Python processes that this one starts, and in theirs."""
    others = os.environ.get("PYTHONPATH")
    if not others or others.split(os.pathsep)[0] != PROVIDED:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PROVIDED, others]))
    # multiprocessing gives a child this process's path in place of its own.
    if PROVIDED not in sys.path:
        sys.path.insert(1, PROVIDED)
