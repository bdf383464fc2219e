"""What the commands share."""

import argparse
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import ferrule
import ferrule.core as mx
from ferrule import memory

SIZE_HELP = "such as 8GiB, 1.5G or 80%%"


def complain(message: str) -> None:
    with contextlib.suppress(OSError):  # Standard error may be the pipe that was closed.
        print("ferrule:", " ".join(message.split()), file=sys.stderr, flush=True)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see `{self.prog} --help`)")
        self.exit(2)


def read_size(flag: str, text: str, device: mx.Device) -> int:
    try:
        return memory.parse_size(text, device)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{flag}: {error}") from error


def add_spill_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--spill", action="store_true", help="at the limit, make room on the host and on disk")
    add("--spill-dir", metavar="FOLDER", help="spill, with the file in this folder")


def set_spill(options: argparse.Namespace) -> None:
    # Asking first reports a bad FERRULE_SPILL before any work is done.
    if (not memory.is_spilling() and options.spill) or options.spill_dir is not None:
        memory.set_spill(True, options.spill_dir)


def add_memory_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory-limit", metavar="SIZE", help=f"the default device's hard limit, {SIZE_HELP}")
    add("--host-memory-limit", metavar="SIZE", help="the CPU's hard limit")
    add_spill_arguments(parser)


def _set_limits(options: argparse.Namespace) -> None:
    """As variables, which the runtime takes as ceilings, and which child processes inherit."""
    flags = {"--memory-limit": options.memory_limit}
    flags["--host-memory-limit"] = options.host_memory_limit
    given = {flag: text for flag, text in flags.items() if text is not None}
    variables = {flag: "FERRULE" + flag[1:].replace("-", "_").upper() for flag in given}
    os.environ.update({variables[flag]: text for flag, text in given.items()})
    try:
        # A device reads its variables as it starts, which must be before the program can.
        for device in (mx.default_device(), mx.cpu):
            memory.stats(device)
    except (ValueError, OverflowError) as error:
        message = str(error)
        for flag, variable in variables.items():
            message = message.replace(variable, flag)
        raise ValueError(message) from error
    for flag, text in given.items():
        read_size(flag, text, mx.Device(mx.cpu))  # An empty variable counts as unset.


def set_memory(options: argparse.Namespace) -> None:
    """By the flags of `add_memory_arguments`, here and in child processes."""
    _set_limits(options)
    set_spill(options)
    if options.spill_dir is not None:
        os.environ["FERRULE_SPILL"] = os.path.abspath(options.spill_dir)
    elif options.spill and not os.path.isdir(os.environ.get("FERRULE_SPILL", "")):
        os.environ["FERRULE_SPILL"] = "1"


def exit_when_a_thread_runs_out(finish: Callable[[], None]) -> None:
    """A server whose worker has died would stay up and answer nothing."""
    show = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        show(failure)
        error = failure.exc_value
        while error is not None and not isinstance(error, ferrule.OutOfMemory):
            error = error.__cause__
        if error is None:
            return
        try:
            complain(f"stopping, as a thread has died: {error}")
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            finish()
        finally:
            os._exit(1)

    threading.excepthook = hook
