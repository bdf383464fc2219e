"""Check every kind of kernel and every runtime feature on each device, against the CPU."""

import argparse
import contextlib
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import ferrule.core as mx
from ferrule.cli import info
from ferrule.core import _runtime
from ferrule.selftest import runner, worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="check only this one: cpu, gpu, cuda:1 or metal")
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="run only the checks whose names have this"
    )
    parser.add_argument(
        "--report", metavar="FILE", type=Path, help="also write the report to this new file"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=120,
        help="for each check (default: 120)",
    )


def _report(
    devices: list[mx.Device], names: list[str], timeout: float, tally: Counter[str]
) -> Iterator[str]:
    yield from info.report()
    for device in map(_runtime.device_name, devices):
        yield f"\nChecks of {device}"
        for result in runner.run(device, names, timeout):
            tally[result.outcome] += 1
            is_skipped = result.outcome == "skipped"
            yield f"  {result.outcome:<8}{result.name}" + (
                f": {result.detail}" if is_skipped else ""
            )
            if result.detail and not is_skipped:
                yield textwrap.indent(result.detail, " " * 12)
    yield f"\n{tally['ok']} passed, {tally['FAILED']} failed, {tally['skipped']} skipped"


def main(options: argparse.Namespace) -> int:
    if not 0 < options.timeout < 1e6:
        raise ValueError("--timeout: give a number of seconds above 0.")
    names = [name for name, _ in worker.checks(mx.Device(mx.cpu), "") if options.only in name]
    if not names:
        raise ValueError(f"--only: no check has '{options.only}' in its name.")
    devices = [_runtime.parse_device(options.device)] if options.device else _runtime.devices()
    tally: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        outputs = [sys.stdout]
        if options.report:
            outputs.append(stack.enter_context(options.report.open("x", encoding="utf-8")))
        for line in _report(devices, names, options.timeout, tally):
            for output in outputs:
                print(line, file=output, flush=True)
    return int(tally["FAILED"] > 0)
