"""Runs clang-tidy over the project's C++, and skips each file that passed as it now stands."""

import argparse
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from includes import ROOT, included_files, project_files

# From version 22 on it skips the system's headers, which halves its time.
TIDY = shutil.which("clang-tidy-22") or "clang-tidy"


def fingerprint(source: Path, settings: str) -> str:
    """Covers the file, every project header that it reaches, and how it is checked."""
    reached, unread = {source}, [source]
    while unread:
        new = set(included_files(unread.pop())) - reached
        reached |= new
        unread += new
    digest = hashlib.sha256(settings.encode())
    for path in sorted(reached):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def clang_entry(entry: dict[str, str], folder: Path) -> dict[str, str]:
    """Swaps g++'s precompiled header, which clang cannot read, for one of clang's own."""
    command, count = re.subn(r" -Winvalid-pch -include \S+", "", entry["command"])
    command = re.sub(r" -fsched\S+", "", command)
    command += " -Wno-unknown-warning-option -Wno-error"  # clang does not know all of g++'s.
    compiler = Path(shutil.which(TIDY) or TIDY).resolve().with_name("clang++")
    if count and compiler.exists():
        flags = shlex.split(re.sub(r" -o \S+ -c \S+", "", command))[1:]
        header = folder / f"{hashlib.sha256(str(flags).encode()).hexdigest()}.pch"
        if not header.exists():
            source = ["-x", "c++-header", str(ROOT / "cmake/precompiled.h")]
            build = [str(compiler), *flags, "-fpch-instantiate-templates", *source, f"-o{header}"]
            subprocess.run(build, cwd=entry["directory"], check=True)
        command += f" -include-pch {shlex.quote(str(header))}"
    return entry | {"command": command}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()

    database = json.loads((options.build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in database}
    version = subprocess.check_output([TIDY, "--version"], text=True)
    settings = version + "".join((ROOT / top / ".clang-tidy").read_text() for top in ("", "tests"))
    passed = options.build / "tidy"
    passed.mkdir(exist_ok=True)
    scratch = tempfile.TemporaryDirectory()
    entries = [clang_entry(e, Path(scratch.name)) for e in database if "cmake_pch" not in e["file"]]
    Path(scratch.name, "compile_commands.json").write_text(json.dumps(entries))

    def check(source: Path) -> bool:
        stamp = passed / fingerprint(source, settings + commands.get(source, ""))
        if stamp.exists():
            return True
        start = time.monotonic()
        command = [TIDY, "--quiet", "-p", scratch.name, str(source)]
        result = subprocess.run(command, capture_output=True, text=True)
        print(f"{time.monotonic() - start:5.1f} s  {source.relative_to(ROOT)}", flush=True)
        if result.returncode == 0:
            stamp.touch()
        else:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode == 0

    sources = [path for path in project_files() if path.suffix == ".cpp"]
    with scratch, ThreadPoolExecutor(options.jobs) as pool:
        failures = list(pool.map(check, sources)).count(False)
    if failures:
        print(f"clang-tidy: {failures} of {len(sources)} files failed", file=sys.stderr)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
