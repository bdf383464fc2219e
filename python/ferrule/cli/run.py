"""Run a Python program, and all that it starts, with ferrule in place of MLX."""

import argparse
import builtins
import os
import runpy
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType, TracebackType
from typing import NoReturn

import ferrule
from ferrule import profile
from ferrule._stand_in import pass_on_to_children
from ferrule.cli.common import add_memory_arguments, exit_when_a_thread_runs_out, set_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | command | -m module | -c code | -) [arguments]"
    add = parser.add_argument
    add_memory_arguments(parser)
    add("--profile", action="store_true", help="time each kernel, and print a table at the end")
    add("--capture", metavar="FILE", help="write a .html report, or a .json trace for Perfetto")
    add = parser.add_mutually_exclusive_group().add_argument
    add("-m", dest="is_module", action="store_true", help="the program is a module")
    add("-c", dest="is_code", action="store_true", help="the program is Python code")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="it, and its arguments")


@dataclass
class _Program:
    """What runs in this process, with the `sys.argv[0]` and `sys.path[0]` of `python`."""

    name: str
    folder: str
    run: Callable[[], object]


def _from_source(source: str | bytes, name: str, file: str) -> _Program:
    def run() -> None:
        module = sys.modules["__main__"] = ModuleType("__main__")
        vars(module)["__builtins__"] = builtins
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))

    return _Program(name, "", run)


def _from_module(name: str) -> _Program:
    return _Program(
        name, os.getcwd(), lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)
    )


def _is_for_this_python(path: str, is_command: bool) -> bool:
    """A command is if its `#!` line names an interpreter of this environment."""
    if not os.path.isfile(path) or not os.access(path, os.X_OK) or path.endswith(".py"):
        return True
    with open(path, "rb") as file:
        line = os.fsdecode(file.readline(4096))
    if not line.startswith("#!"):
        return "\0" not in line
    here = os.path.join(os.path.dirname(sys.executable), "python") if is_command else "python"
    return here in line


def _find(options: argparse.Namespace, name: str) -> _Program | str:
    """A string is the path of a command that must have a process of its own."""
    if options.is_code:
        return _from_source(name, "-c", "<string>")
    if options.is_module:
        return _from_module(name)
    if name == "-":
        return _from_source(sys.stdin.buffer.read() if sys.stdin else "", name, "<stdin>")
    if name == "mlx.launch":
        return _from_module("ferrule._distributed_utils.launch")
    is_here = os.path.exists(os.path.join(name, "__main__.py") if os.path.isdir(name) else name)
    path = name if is_here else shutil.which(name)
    if path is None:
        raise ValueError(f"cannot run {name}: there is no such file or command")
    if not os.path.isfile(path) and not os.path.isdir(path):
        with open(path, "rb") as pipe:  # runpy would read it twice.
            return _from_source(pipe.read(), path, path)
    if not _is_for_this_python(path, is_command=not is_here):
        return path
    folder = os.path.dirname(os.path.realpath(path))
    return _Program(path, folder, lambda: runpy.run_path(path, run_name="__main__"))


def _without_launcher(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return trace


def _execute(program: _Program) -> int:
    """As `python` would run it. Its SystemExit passes through."""
    try:
        program.run()
    except (Exception, KeyboardInterrupt) as error:
        trace = _without_launcher(error.__traceback__)
        if trace is None and isinstance(error, ImportError | OSError):
            raise ValueError(f"cannot run {program.name}: {error}") from error
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _become(path: str, arguments: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(path, [path, *arguments])


def main(options: argparse.Namespace) -> int:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    takes_input = not (options.is_module or options.is_code) and sys.stdin is not None
    if not words and takes_input and not sys.stdin.isatty() and (source := sys.stdin.buffer.read()):
        program: _Program | str = _from_source(source, "", "<stdin>")
    elif words:
        program = _find(options, words[0])
    else:
        raise ValueError("run needs a script, a command, -m or -c (see `ferrule run --help`)")
    if isinstance(program, str) and options.capture is not None:
        raise ValueError(f"--capture needs a Python program of this environment, not {program}")

    set_memory(options)
    pass_on_to_children()
    # With FERRULE_PROFILE the runtime prints the table itself.
    prints_profile = options.profile and not profile.enabled()
    if options.profile:
        os.environ["FERRULE_PROFILE"] = "1"
        profile.enable()
    if isinstance(program, str):
        _become(program, words[1:])
    ferrule.stand_in_for_mlx()
    sys.argv = [program.name, *words[1:]]
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = program.folder
    if options.capture is not None:
        ferrule.start_capture(os.path.abspath(options.capture))

    def finish() -> None:
        if options.capture is not None:
            ferrule.stop_capture()
        if prints_profile:
            print(profile.table().rstrip("\n"), file=sys.stderr)

    exit_when_a_thread_runs_out(finish)
    try:
        return _execute(program)
    finally:
        finish()
