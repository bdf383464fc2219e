"""The programs of programs.py, in suites of up to ten. Each is written once, against a `Kit`."""

import importlib
from collections.abc import Callable

from suites.kit import Kit, Ways

NAMES = ("field", "science", "learning", "everyday", "practice", "loops", "iterations")
Program = Callable[[Kit], Ways]


def programs_of(suite: str) -> dict[str, Program]:
    module = importlib.import_module(f"suites.{suite}")
    return {
        name: value
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    }
