"""Make ferrule this environment's MLX, for pip and for every Python program."""

import argparse
import base64
import contextlib
import csv
import hashlib
import io
import os
import re
import shlex
import shutil
import site
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

import ferrule
import ferrule.core as mx
from ferrule._stand_in import PROVIDED

_INSTALLER = "ferrule\n"
_EXTRAS = ("cpu", "cuda", "cuda12", "cuda13", "dev", "docs")
_LAUNCHER = "ferrule._distributed_utils.launch"


def _version(text: str) -> str:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)*((a|b|rc|\.post|\.dev)[0-9]+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version such as {mx.__version__}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    usual = mx.__version__
    add("--version", type=_version, default=usual, help=f"what pip sees, for a pin ({usual})")
    add("--replace", action="store_true", help="uninstall the real MLX, if it is there")
    add("--undo", action="store_true", help="remove what this command installed")


def _folders() -> tuple[Path, Path]:
    """Of packages and of commands: the user's own if ferrule is there, else the environment's."""
    is_users = Path(ferrule.__file__).is_relative_to(site.getusersitepackages())
    paths = sysconfig.get_paths(sysconfig.get_preferred_scheme("user" if is_users else "prefix"))
    return Path(paths["purelib"]), Path(paths["scripts"])


def _record(files: dict[Path, str], own_path: Path, packages: Path) -> str:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for path, content in files.items():
        data = os.fsencode(content)
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        rows.writerow([os.path.relpath(path, packages), f"sha256={digest}", len(data)])
    rows.writerow([os.path.relpath(own_path, packages), "", ""])
    return text.getvalue()


def _distribution(version: str, packages: Path, commands: Path) -> dict[Path, str]:
    """Its files, as an installer would write them, so that pip and uv can also remove them."""
    about = packages / f"mlx-{version}.dist-info"
    fields = [
        "Metadata-Version: 2.1",
        "Name: mlx",
        f"Version: {version}",
        "Summary: Stands for ferrule. Installed by `ferrule provide-mlx`.",
        *(f"Provides-Extra: {extra}" for extra in _EXTRAS),
    ]
    files = {
        packages / "mlx" / "__init__.py": Path(PROVIDED, "mlx", "__init__.py").read_text(),
        commands
        / "mlx.launch": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {_LAUNCHER} "$@"\n',
        about / "METADATA": "\n".join(fields) + "\n",
        about / "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        about / "INSTALLER": _INSTALLER,
        about / "REQUESTED": "",
        about / "entry_points.txt": f"[console_scripts]\nmlx.launch = {_LAUNCHER}:main\n",
    }
    return files | {about / "RECORD": _record(files, about / "RECORD", packages)}


def _is_ours(distribution: metadata.Distribution) -> bool:
    return distribution.read_text("INSTALLER") == _INSTALLER


def _files_of(distribution: metadata.Distribution, folders: tuple[Path, Path]) -> list[Path]:
    if distribution.files is None:
        raise ValueError(
            "the installed MLX has no list of its files; remove it as it was installed"
        )
    paths = [Path(os.path.normpath(str(file.locate()))) for file in distribution.files]
    paths = [path for path in paths if any(map(path.is_relative_to, folders))]
    for source in [path for path in paths if path.suffix == ".py"]:
        paths += source.parent.glob(f"__pycache__/{source.stem}.*.pyc")
    return paths


def _prune(paths: list[Path], folders: tuple[Path, Path]) -> None:
    """An empty folder `mlx` would still import."""
    for folder in sorted({parent for path in paths for parent in path.parents}, reverse=True):
        if folders[0] in folder.parents:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _exchange(old: list[Path], new: dict[Path, str], folders: tuple[Path, Path]) -> None:
    """All of it, or nothing."""
    try:
        with tempfile.TemporaryDirectory(dir=folders[0]) as aside, contextlib.ExitStack() as undo:
            for number, path in enumerate(filter(os.path.lexists, {*old, *new})):
                undo.callback(shutil.move, shutil.move(path, f"{aside}/{number}"), path)
            for path, content in new.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o777 if path.parent == folders[1] else 0o666)
                undo.callback(path.unlink)
                path.write_bytes(os.fsencode(content))
            undo.pop_all()
    except OSError as error:
        raise ValueError(
            f"cannot change the environment at {folders[0]}: {error.strerror}. Install ferrule in "
            "a virtual environment of your own, or start programs with `ferrule run`"
        ) from error
    finally:
        _prune([*old, *new], folders)


def main(options: argparse.Namespace) -> int:
    folders = _folders()
    here = list(metadata.distributions(name="mlx", path=[str(folders[0])]))
    if options.undo:
        ours = [path for found in filter(_is_ours, here) for path in _files_of(found, folders)]
        if ours:
            _exchange(ours, {}, folders)
        print(
            "ferrule no longer provides mlx here." if ours else "ferrule does not provide mlx here."
        )
        return 0
    for found in metadata.distributions(name="mlx"):
        if not _is_ours(found) and not options.replace:
            raise ValueError(
                f"MLX {found.version} is installed. Add --replace to uninstall it, or keep it and "
                "start programs with `ferrule run`"
            )
        break  # The first hides the others.
    old = [path for found in here for path in _files_of(found, folders)]
    _exchange(old, _distribution(options.version, *folders), folders)
    print(f"ferrule now provides mlx {options.version} in {folders[0]}.")
    return 0
