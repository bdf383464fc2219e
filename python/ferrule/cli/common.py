"""What the commands share."""

import argparse
import contextlib
import sys
from typing import Any, NoReturn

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
