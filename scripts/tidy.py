"""Runs clang-tidy over the project's C++, and skips each file that passed as it now stands."""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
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

    def check(source: Path) -> bool:
        stamp = passed / fingerprint(source, settings + commands.get(source, ""))
        if stamp.exists():
            return True
        start = time.monotonic()
        # The flags are g++'s, and clang does not know them all.
        extra = ["--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Wno-error"]
        command = [TIDY, "--quiet", "-p", options.build, *extra, source]
        result = subprocess.run(command, capture_output=True, text=True)
        print(f"{time.monotonic() - start:5.1f} s  {source.relative_to(ROOT)}", flush=True)
        if result.returncode == 0:
            stamp.touch()
        else:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode == 0

    sources = [path for path in project_files() if path.suffix == ".cpp"]
    with ThreadPoolExecutor(options.jobs) as pool:
        failures = list(pool.map(check, sources)).count(False)
    if failures:
        print(f"clang-tidy: {failures} of {len(sources)} files failed", file=sys.stderr)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
