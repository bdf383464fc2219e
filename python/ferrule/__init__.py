"""Lazy arrays with MLX's API, a hard memory limit, and fusion with no decorator.

The arrays are in `ferrule.core`. This module holds what MLX has no name for.
"""

from ferrule import _reprlib, _wheels, faults, memory, profile
from ferrule._stand_in import stand_in_for_mlx
from ferrule.core import AxisError, OutOfMemory, _runtime, cuda, metal
from ferrule.core._runtime import (
    Counters,
    counters,
    set_checking,
    set_fusion,
    start_capture,
    stop_capture,
)

__all__ = [
    "AxisError",
    "Counters",
    "OutOfMemory",
    "__version__",
    "counters",
    "cuda",
    "faults",
    "memory",
    "metal",
    "profile",
    "set_checking",
    "set_fusion",
    "stand_in_for_mlx",
    "start_capture",
    "stop_capture",
]

__version__ = _runtime.version()

_reprlib.show_arrays()
_wheels.register_wheels()
