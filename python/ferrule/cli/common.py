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
