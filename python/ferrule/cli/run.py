"""Run a Python program with ferrule in place of MLX."""

import argparse
import contextlib
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable
from types import TracebackType

import ferrule
import ferrule.core as mx
from ferrule import memory, profile
from ferrule.cli.common import SIZE_HELP, add_spill_arguments, complain, read_size, set_spill


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [arguments]"
    add = parser.add_argument
    add("--memory-limit", metavar="SIZE", help=f"the default device's hard limit, {SIZE_HELP}")
    add("--host-memory-limit", metavar="SIZE", help="the CPU's hard limit")
    add_spill_arguments(parser)
    add("--profile", action="store_true", help="time each kernel, and print a table at the end")
    add("--capture", metavar="FILE", help="write a .html report, or a .json trace for Perfetto")
    add("-m", dest="is_module", action="store_true", help="the program is a module")
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")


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


def _without_launcher(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return trace


def _execute(name: str, is_module: bool) -> int:
    """As `python` would run it. Its SystemExit passes through."""
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except (Exception, KeyboardInterrupt) as error:
        trace = _without_launcher(error.__traceback__)
        if trace is None and isinstance(error, ImportError | OSError):
            raise ValueError(f"cannot run {name}: {error}") from error
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _exit_when_a_thread_runs_out(finish: Callable[[], None]) -> None:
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


def main(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise ValueError("run needs a script, or -m and a module (see `ferrule run --help`)")
    name = program[0]
    if not options.is_module and not os.path.exists(name):
        raise ValueError(f"cannot run {name}: there is no such file")

    _set_limits(options)
    set_spill(options)
    ferrule.stand_in_for_mlx()
    sys.argv = program
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.getcwd() if options.is_module else os.path.dirname(os.path.realpath(name))
    # With FERRULE_PROFILE the runtime prints the table itself.
    prints_profile = options.profile and not profile.enabled()
    if options.profile:
        profile.enable()
    if options.capture is not None:
        ferrule.start_capture(os.path.abspath(options.capture))

    def finish() -> None:
        if options.capture is not None:
            ferrule.stop_capture()
        if prints_profile:
            print(profile.table().rstrip("\n"), file=sys.stderr)

    _exit_when_a_thread_runs_out(finish)
    try:
        return _execute(name, options.is_module)
    finally:
        finish()
