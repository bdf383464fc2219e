"""Runs Python in a process that has the mock for NVIDIA's libraries, but for NVRTC."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILT = ROOT / "build/release/tests/cuda_mock"
sys.path.append(str(ROOT / "bench"))
# Those that it does not implement then lack their functions, and so count as not installed.
NAMES = ["cuda.so.1", "cudnn.so.9"] + [
    f"{name}.so.{major}"
    for name in ("cublas", "cublasLt", "cufft", "cusolver")
    for major in (11, 12, 13)
]


@pytest.fixture(scope="session")
def on_mock(tmp_path_factory):
    # ferrule looks for wheels' libraries along Python's path before it looks anywhere else.
    site = tmp_path_factory.mktemp("site")
    (site / "nvidia/mock/lib").mkdir(parents=True)
    for name in NAMES:
        (site / f"nvidia/mock/lib/lib{name}").symlink_to(BUILT / "libcuda_mock.so")

    def run(code, nvrtc12=False, **variables):
        path = [site, *filter(None, sys.path), *[ROOT / "build/nvrtc12"] * nvrtc12]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("FERRULE_")}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, path))
        environment["FERRULE_CACHE_DIR"] = str(BUILT / "kernels")
        environment |= {name: str(value) for name, value in variables.items()}
        command = [sys.executable, "-c", f"import ferrule.core as mx\n{code}"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "the mock refuses" not in done.stderr, done.stderr
        return done

    return run
