"""The kernel profile. While it is on, each dispatch is timed alone on its device."""

from typing import NamedTuple

from ferrule.core import _runtime

__all__ = ["Entry", "enable", "enabled", "report", "reset", "table"]


class Entry(NamedTuple):
    """One kernel's totals."""

    kernel: str
    dispatches: int
    seconds: float


def enabled() -> bool:
    """Whether dispatches are being timed. FERRULE_PROFILE starts with it on."""
    return _runtime.profile_enabled()


def enable(on: bool = True) -> bool:
    """Starts or stops timing, and returns the previous setting. What was recorded stays."""
    return _runtime.profile_enable(on)


def report() -> list[Entry]:
    """Waits for work in flight, and gives the kernels that ran, the most expensive first."""
    return [Entry(*row) for row in _runtime.profile_report()]


def table() -> str:
    """The report as text, with GB/s, GFLOP/s and the share of the device's ceiling."""
    return _runtime.profile_table()


def reset() -> None:
    """Forgets what was recorded."""
    _runtime.profile_reset()
