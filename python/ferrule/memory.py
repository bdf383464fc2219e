"""Memory statistics, limits, predictions and spilling.

Each function acts on the default device, or on `device`. Sizes are bytes, and may also be given as
text: "8GiB", "8 gb", "1.5G", or "80%" of the device's memory. Every setter returns the previous
value.
"""

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ferrule.core import Device, DeviceType, _runtime, default_device
from ferrule.core._runtime import BufferInfo, MemoryStats, format_size, physical_memory

__all__ = [
    "BufferInfo",
    "MemoryStats",
    "Prediction",
    "Snapshot",
    "active_memory",
    "cache_memory",
    "can_wire",
    "clear_cache",
    "format_size",
    "is_spilling",
    "limit",
    "parse_size",
    "peak_memory",
    "physical_memory",
    "predict",
    "reset_peak_memory",
    "set_cache_limit",
    "set_memory_limit",
    "set_spill",
    "set_wired_limit",
    "snapshot",
    "stats",
]

_Where = Device | DeviceType | None
_Size = int | float | str


def _device(device: _Where) -> Device:
    if device is None:
        return default_device()
    return Device(device) if isinstance(device, DeviceType) else device


def parse_size(size: _Size, device: _Where = None) -> int:
    """The bytes that a size stands for.

    "KB", "MB", "GB" and "TB" are powers of 1000; "KiB" and a bare "K" and so on are powers of 1024.
    """
    if isinstance(size, str):
        return _runtime.parse_size(size, _device(device))
    if not 0 <= size < 2**64:
        raise ValueError(f"a size must be at least 0 and below 2**64 bytes, but {size} was given")
    return int(size) if isinstance(size, float) else operator.index(size)


def stats(device: _Where = None) -> MemoryStats:
    """One consistent reading of every statistic."""
    return _runtime.memory_stats(_device(device))


def active_memory(device: _Where = None) -> int:
    """What live arrays and work in flight hold, mapped checkpoints included, the cache not."""
    return stats(device).active_with_mapped


def peak_memory(device: _Where = None) -> int:
    """The highest `active_memory` since the start or the last reset."""
    return stats(device).peak_with_mapped


def reset_peak_memory(device: _Where = None) -> None:
    """Sets the peak to the current use."""
    _runtime.reset_peak_memory(_device(device))


def cache_memory(device: _Where = None) -> int:
    """Freed memory that is kept for reuse."""
    return stats(device).cache


def clear_cache(device: _Where = None) -> None:
    """Gives the cache back to the system."""
    _runtime.clear_cache(_device(device))


def set_memory_limit(limit: _Size, relaxed: bool = False, device: _Where = None) -> int:
    """Active, mapped and cached memory together never pass `limit`.

    A request that cannot be made to fit raises `ferrule.OutOfMemory`, or with `relaxed` goes past
    the limit. A limit below the current use frees the cache and refuses what is new. Nothing lifts
    a limit that the command line or the environment has set.
    """
    return _runtime.set_memory_limit(parse_size(limit, device), relaxed, _device(device))


def set_cache_limit(limit: _Size, device: _Where = None) -> int:
    """Trims the cache to `limit` at once, and keeps it there; 0 turns caching off."""
    return _runtime.set_cache_limit(parse_size(limit, device), _device(device))


def set_wired_limit(limit: _Size, device: _Where = None) -> int:
    """Keeps up to `limit` bytes of buffers, mapped ones too, resident. Lowering it unwires."""
    return _runtime.set_wired_limit(parse_size(limit, device), _device(device))


def can_wire(device: _Where = None) -> bool:
    """Whether wiring works here. If not, a wired limit is recorded and nothing is wired."""
    return _runtime.can_wire(_device(device))


@contextmanager
def limit(limit: _Size, relaxed: bool = False, device: _Where = None) -> Iterator[None]:
    """Sets the memory limit for a `with` block, and then restores the one before it.

    Arrays are lazy: the limit applies to what is evaluated in the block, on any thread.
    """
    scope = _runtime.LimitScope(parse_size(limit, device), relaxed, _device(device))
    try:
        yield
    finally:
        scope.close()


class Snapshot(tuple[BufferInfo, ...]):
    """Buffers, the largest first. It prints as a table."""

    def table(self, rows: int = 30) -> str:
        """A row for each of the largest buffers, and one for all the rest."""
        return _runtime.buffer_table(self, rows).rstrip("\n")

    def __repr__(self) -> str:
        return self.table()


def snapshot(device: _Where = None) -> Snapshot:
    """Every live buffer. Under FERRULE_TRACE_MEMORY=1, each has the source line that made it."""
    return Snapshot(_runtime.snapshot(_device(device)))


class Prediction(NamedTuple):
    """What an eval would take."""

    peak: int
    """What `peak_memory()` would be after a reset and the eval."""
    host_peak: int
    """The same for the CPU."""
    fits: bool
    """Whether the eval stays under every limit, with a margin for partly used pages."""
    largest: Snapshot
    """Up to 100 of the buffers that are alive at the peak."""

    def __repr__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        return (
            f"A peak of {format_size(self.peak)} ({format_size(self.host_peak)} on the host), "
            f"which {verdict}. Its largest buffers:\n{self.largest.table(10)}"
        )


def predict(*arrays: object, device: _Where = None) -> Prediction:
    """What `eval(*arrays)` would take under the present limits, once work in flight has ended.

    It runs nothing and allocates no buffer, so it can size work far larger than the machine.
    """
    peak, host_peak, fits, largest = _runtime.predict(arrays, _device(device))
    return Prediction(peak, host_peak, fits, Snapshot(largest))


def set_spill(on: bool, directory: str | os.PathLike[str] | None = None) -> bool:
    """While spilling is on, a request at the limit makes room, on any device.

    Weights that came from a file are dropped. Other idle arrays move from a GPU to the host, and
    from the host to a private file in `directory`: by default TMPDIR, or else /var/tmp.
    """
    return _runtime.set_spill(on, directory)


def is_spilling() -> bool:
    """Whether spilling is on. FERRULE_SPILL starts with it on."""
    return _runtime.is_spilling()
