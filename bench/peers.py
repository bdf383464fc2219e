"""How the benchmarks start the process of each framework."""

import os
import sys

# Without these, the peers' times on the CPU would mostly be page faults.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def interpreter(framework: str) -> str:
    """PEER_PYTHON names another one for every framework but ferrule."""
    if framework.startswith("ferrule"):
        return sys.executable
    return os.environ.get("PEER_PYTHON") or sys.executable


def environment(framework: str) -> dict[str, str]:
    return {**({} if framework.startswith("ferrule") else _KEEP_FREED_MEMORY), **os.environ}
