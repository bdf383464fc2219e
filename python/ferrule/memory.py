"""Memory statistics and limits.

Each function acts on the default device, or on `device`. Sizes are bytes, and may also be given as
text: "8GiB", "8 gb", "1.5G", or "80%" of the device's memory. Every setter returns the previous
value.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

from ferrule.core import Device, DeviceType, _runtime, default_device
from ferrule.core._runtime import MemoryStats, format_size, physical_memory

__all__ = [
    "MemoryStats",
    "active_memory",
    "cache_memory",
    "can_wire",
    "clear_cache",
    "format_size",
    "limit",
    "parse_size",
    "peak_memory",
    "physical_memory",
    "reset_peak_memory",
    "set_cache_limit",
    "set_memory_limit",
    "set_wired_limit",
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
    the limit. A limit below the current use frees the cache and refuses what is new.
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
