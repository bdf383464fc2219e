"""The project's C++ files, and what each includes."""

import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_FOLDERS = ("include", "src", "python/src", "tests", "examples", "bench")
_INCLUDE_PATH = ("include", "src", "python/src", "tests/cpp")
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def project_files() -> list[Path]:
    paths = (path for folder in _FOLDERS for path in (ROOT / folder).rglob("*"))
    return sorted(path for path in paths if path.suffix in (".h", ".cpp"))


@cache
def includes(path: Path) -> dict[str, Path | None]:
    """Each name that `path` includes, with the project's file of that name if there is one."""
    folders = [path.parent, *(ROOT / folder for folder in _INCLUDE_PATH)]
    return {
        name: next(((f / name).resolve() for f in folders if (f / name).is_file()), None)
        for name in _INCLUDE.findall(path.read_text(encoding="utf-8"))
    }


def included_files(path: Path) -> list[Path]:
    return [file for file in includes(path).values() if file is not None]
