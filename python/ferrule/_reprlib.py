"""Lets `reprlib`, and so pytest and debuggers, show arrays.

Older Pythons take any class that is named `array` for the standard library's, and then fail.
"""

import reprlib
from typing import Any

import ferrule.core as mx


def show_arrays() -> None:
    show_standard = reprlib.Repr.repr_array

    def show(self: reprlib.Repr, x: Any, level: int) -> str:
        is_ours = isinstance(x, mx.array)
        return self.repr_instance(x, level) if is_ours else show_standard(self, x, level)

    reprlib.Repr.repr_array = show  # type: ignore[method-assign]
