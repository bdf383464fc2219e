"""Runs checks in a worker process, and starts another when one crashes or hangs."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection

# Metal's capture layer slows all work, so only its own check has it.
_CAPTURE_CHECK = "Metal capture"
_OUTPUT_KEPT = 4000


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str  # "ok", "skipped" or "FAILED".
    detail: str = ""


def _receive(pipe: Connection, timeout: float) -> tuple[str, str] | None:
    """None if the worker has ended, and a TimeoutError if it says nothing."""
    if not pipe.poll(timeout):
        raise TimeoutError
    try:
        outcome, detail = json.loads(pipe.recv_bytes())
    except EOFError:
        return None
    return outcome, detail


def _cause_of_end(worker: subprocess.Popen[bytes]) -> str:
    status = worker.wait()
    return f"it crashed: {signal.strsignal(-status)}" if status < 0 else f"it exited with {status}"


def _run_worker(device: str, names: list[str], timeout: float) -> Iterator[Result]:
    """Gives a result for each of `names`, or stops after one that ended the worker."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if names == [_CAPTURE_CHECK]:
        environment["MTL_CAPTURE_ENABLED"] = "1"
    reading, writing = Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output, reading:
        arguments = [str(writing.fileno()), device, scratch, *names]
        with writing:
            worker = subprocess.Popen(
                [sys.executable, "-m", "ferrule.selftest.worker", *arguments],
                env=environment,
                pass_fds=[writing.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            for name in names:
                try:
                    if answer := _receive(reading, timeout):
                        yield Result(name, *answer)
                        continue
                    cause = _cause_of_end(worker)
                except TimeoutError:
                    cause = f"it gave no result in {timeout:g} s"
                output.seek(0)
                said = output.read()[-_OUTPUT_KEPT:].decode(errors="replace").strip()
                yield Result(name, "FAILED", f"{cause}\n{said}".strip())
                return
        finally:
            worker.kill()
            worker.wait()


def run(device: str, names: list[str], timeout: float) -> Iterator[Result]:
    usual = [name for name in names if name != _CAPTURE_CHECK]
    for remaining in (usual, [name for name in names if name == _CAPTURE_CHECK]):
        while remaining:
            for result in _run_worker(device, list(remaining), timeout):
                del remaining[0]
                yield result
