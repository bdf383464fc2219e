"""Making the runtime fail on purpose, to test what a program does then."""

from typing import Literal

from ferrule.core import _runtime

__all__ = ["Site", "clear", "inject", "injected"]

Site = Literal["allocation", "compile", "command_buffer"]


def inject(site: Site, nth: int = 1, count: int = 1) -> None:
    """Fails the `nth` event at `site` from now, and the `count - 1` events after it.

    Events are counted from 1, over all devices and threads. An allocation raises
    `ferrule.OutOfMemory`, unless `eval` gets by with a shorter stage; the others raise
    RuntimeError.
    """
    _runtime.inject_fault(site, nth, count)


def injected(site: Site) -> int:
    """How many events at `site` were failed since its last `inject`."""
    return _runtime.injected_faults(site)


def clear() -> None:
    """Cancels the faults that have not happened yet."""
    _runtime.clear_faults()
