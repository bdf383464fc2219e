"""The `ferrule` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import ferrule
from ferrule.cli import generate, info, mlx_lm, provide, run, selftest
from ferrule.cli.common import Parser, complain


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="ferrule", description="Run models under a hard memory limit.")
    parser.add_argument("--version", action="version", version=f"ferrule {ferrule.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    known: dict[str, Any] = {
        "provide-mlx": provide,
        "run": run,
        "generate": generate,
        "chat": mlx_lm.chat,
        "serve": mlx_lm.serve,
        "info": info,
        "selftest": selftest,
    }
    for name, command in known.items():
        summary = getattr(command, "summary", command.__doc__)
        own = commands.add_parser(name, help=summary, description=summary)
        command.add_arguments(own)
        own.set_defaults(main=command.main)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. A fault that the user can mend is one line on standard error."""
    parser = _parser()
    options, others = parser.parse_known_args(arguments)
    if others and "others" not in options:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.others = others
    if "main" not in options:
        parser.print_help(sys.stderr)
        return 2
    if getattr(options, "memory_limit", None) is not None:
        os.environ.pop("FERRULE_MEMORY_LIMIT", None)  # Or it would be a ceiling for the flag.
    try:
        status: int = options.main(options)
    except KeyboardInterrupt:
        complain("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        complain("standard output was closed")
        return 128 + signal.SIGPIPE
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        if isinstance(error, OSError):
            _discard_output()
        complain(str(error) or type(error).__name__)
        return 1
    return status


def _discard_output() -> None:
    """Python flushes standard output as it exits, which would fail again and print a warning."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
