"""Finds the libraries in NVIDIA's wheels, without importing the wheels or opening a library."""

import os
import sys

from ferrule.core import _runtime


def library_directories(search_path: list[str]) -> list[str]:
    """CUDA 13's wheels share `nvidia/cu13/lib`; older ones each have a `nvidia/NAME/lib`."""
    found: list[str] = []
    for entry in search_path:
        root = os.path.abspath(os.path.join(entry, "nvidia"))
        try:
            names = sorted(os.listdir(root))
        except OSError:
            continue
        found += filter(os.path.isdir, (os.path.join(root, name, "lib") for name in names))
    return found


def register_wheels() -> None:
    for directory in library_directories(sys.path):
        _runtime.add_cuda_library_directory(directory)
