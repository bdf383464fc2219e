"""Finds NVIDIA's libraries and LAPACK in their wheels, without importing or opening them."""

import os
import sys

from ferrule.core import _runtime

_LAPACK = "scipy_openblas32/lib"


def library_directories(search_path: list[str]) -> list[str]:
    """CUDA 13's wheels share `nvidia/cu13/lib`; older ones each have a `nvidia/NAME/lib`."""
    found: list[str] = []
    for entry in search_path:
        found += filter(os.path.isdir, [os.path.abspath(os.path.join(entry, _LAPACK))])
        root = os.path.abspath(os.path.join(entry, "nvidia"))
        try:
            names = sorted(os.listdir(root))
        except OSError:
            continue
        found += filter(os.path.isdir, (os.path.join(root, name, "lib") for name in names))
    return found


def register_wheels() -> None:
    for directory in library_directories(sys.path):
        _runtime.add_library_directory(directory)
