"""Writes the type stubs of the extension `ferrule.core`. The build runs it."""

import argparse
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from nanobind.stubgen import StubGen  # type: ignore[import-untyped]


def load_extension(path: Path) -> ModuleType:
    """By its path and under an empty package, so that no installed ferrule is imported instead."""
    sys.modules["ferrule"] = ModuleType("ferrule")
    spec = importlib.util.spec_from_file_location("ferrule.core", path)
    if spec is None or spec.loader is None:
        sys.exit(f"{path} is not an extension for this Python")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extension", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()

    core = load_extension(options.extension)
    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.folder / "__init__.pyi"
    # The private submodule too: the rest of the package is written on it.
    stubs = StubGen(core, recursive=True, include_private=True, output_file=path)
    stubs.put(core)
    # StubGen leaves the version out, and knows no types for `savez`, which is not nanobind's.
    typed = "(file: object, *args: object, **kwargs: object) -> None:"
    text = stubs.get().replace("(file, *args, **kwargs):", typed)
    path.write_text(text + "\n__version__: str\n", encoding="utf-8")


if __name__ == "__main__":
    main()
