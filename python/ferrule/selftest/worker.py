"""Runs the checks that it is given, and says on a pipe how each ends.

It is a process of its own, since a driver may crash or hang on hardware that nobody has tried.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection

import ferrule.core as mx
from ferrule.core import _runtime
from ferrule.selftest import kernels, speeds

# It raises if it fails, and otherwise gives its outcome and any detail.
Check = Callable[[], tuple[str, str]]


def _runtime_check(name: str, device: mx.Device, scratch: str) -> tuple[str, str]:
    reason = _runtime.run_check(name, device, tempfile.mkdtemp(dir=scratch))
    return ("skipped", reason) if reason else ("ok", "")


def _passed(run: Callable[[], str | None]) -> tuple[str, str]:
    return "ok", run() or ""


def checks(device: mx.Device, scratch: str) -> Iterator[tuple[str, Check]]:
    for name in _runtime.runtime_checks():
        yield name, partial(_runtime_check, name, device, scratch)
    for name, run in (*kernels.checks(device), *speeds.measurements(device)):
        yield name, partial(_passed, run)


def main(descriptor: str, device_name: str, scratch: str, *names: str) -> None:
    pipe = Connection(int(descriptor), readable=False)
    known = dict(checks(_runtime.parse_device(device_name), scratch))
    for name in names:
        try:
            outcome = known[name]()
        except Exception as error:
            outcome = ("FAILED", f"{type(error).__name__}: {error}")
        pipe.send_bytes(json.dumps(outcome).encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
