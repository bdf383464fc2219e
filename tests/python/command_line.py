"""Runs the real `ferrule` command in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import ferrule as package


def command(*arguments):
    return [sys.executable, "-m", "ferrule", *map(str, arguments)]


def environment(**variables):
    """It finds this same package from any folder, and never goes to the network."""
    path = [str(Path(package.__file__).absolute().parents[1]), os.environ.get("PYTHONPATH", "")]
    fixed = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "HF_HUB_OFFLINE": "1"}
    return os.environ | fixed | {"PYTHONIOENCODING": "utf-8"} | variables


def ferrule(*arguments, env=None, stdin="", **options):
    result = subprocess.run(
        command(*arguments),
        env=environment(**env or {}),
        input=stdin.encode(),
        capture_output=True,
        timeout=120,
        **options,
    )
    # Text mode would change a model's carriage returns.
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


def assert_one_line(result, *parts, status=1):
    assert result.returncode == status, result.stderr
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("ferrule: ")
    for part in parts:
        assert part in line
