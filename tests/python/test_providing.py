"""Being MLX to installers, to child processes and to commands."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import ferrule as package
import ferrule.core as mx
from command_line import assert_one_line, ferrule
from launching import needs_mpi

pytestmark = pytest.mark.heavy
CHILDREN = Path(__file__).parent / "children.py"
WHO = "import sys, mlx.core as mx; print(mx.__name__, sys.argv[1:])"
SMALL = {"FERRULE_DEVICE": "cpu", "FERRULE_MEMORY_LIMIT": "1000000"}
FROM_CHILDREN = [
    f"{method} [0, 2, 4] ferrule.core 1000000"
    for method in ("fork", "spawn", "forkserver", "subprocess")
]


class Environment:
    """A virtual one with nothing in it but this ferrule."""

    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.root = root
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(root)}))
        (self.packages / "ferrule").symlink_to(Path(package.__file__).absolute().parent)

    def python(self, *arguments, **variables):
        command = [self.root / "bin" / "python", *arguments]
        variables = os.environ | {"PYTHONPATH": ""} | variables
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)

    def provide(self, *flags):
        return self.python("-m", "ferrule", "provide-mlx", *flags)

    def contents(self):
        return {
            (folder, name) for folder, below, files in os.walk(self.root) for name in below + files
        }

    def install(self, name, files):
        about = f"{name}-1.0.dist-info"
        files = files | {f"{about}/METADATA": f"Name: {name}\nVersion: 1.0\n"}
        files[f"{about}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{about}/RECORD"])
        for path, text in files.items():
            (self.packages / path).parent.mkdir(parents=True, exist_ok=True)
            (self.packages / path).write_text(text)


@pytest.fixture
def empty(tmp_path):
    return Environment(tmp_path / "an environment")


def test_providing_reaches_every_child_and_can_be_undone(empty):
    before = empty.contents()
    assert empty.provide().returncode == empty.provide("--version", "0.30.1").returncode == 0
    facts = "from importlib.metadata import *; print([d.version for d in distributions()])"
    assert empty.python("-c", facts).stdout == "['0.30.1']\n"
    assert empty.python(CHILDREN, **SMALL).stdout.splitlines() == FROM_CHILDREN
    assert b"--hostfile" in subprocess.check_output([empty.root / "bin" / "mlx.launch", "--help"])
    assert empty.provide("--undo").returncode == 0
    assert empty.contents() == before


def test_the_real_mlx_is_replaced_only_when_asked_and_other_parts_stay(empty):
    empty.install("mlx", {"mlx/core.py": "", "mlx/nn/__init__.py": ""})
    empty.install("mlx_data", {"mlx/data/__init__.py": "", "mlx/data/sets.py": "import mlx.nn"})
    before = empty.contents()
    assert_one_line(empty.provide(), "MLX 1.0 is installed", "--replace")
    assert empty.provide("--undo").returncode == 0
    assert empty.contents() == before
    assert empty.provide("--replace").returncode == 0
    assert not (empty.packages / "mlx" / "nn").exists()
    program = "import mlx.data.sets, mlx.core as mx; print(mlx.nn.__name__, mx.__version__)"
    assert empty.python("-c", program).stdout == f"ferrule.nn {mx.__version__}\n"


def test_an_environment_that_cannot_be_written_is_left_as_it_was(empty):
    empty.install("mlx", {"mlx_library/core.py": ""})
    (empty.packages / "mlx").write_text("a file in the way")
    before = empty.contents()
    assert_one_line(empty.provide("--replace"), "cannot change the environment", "ferrule run")
    assert empty.contents() == before
    assert_one_line(empty.provide("--version", "../1"), "not a version", status=2)


@pytest.mark.parametrize("command", ["chat", "serve", "generate"])
def test_a_missing_mlx_lm_is_one_line(empty, command, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    assert_one_line(empty.python("-m", "ferrule", command, tmp_path), "pip install mlx-lm")


def test_run_reaches_every_child():
    result = ferrule("run", "--memory-limit", 1000000, CHILDREN, env={"FERRULE_DEVICE": "cpu"})
    assert result.stdout.splitlines() == FROM_CHILDREN


def test_run_takes_code_and_standard_input():
    assert ferrule("run", "-c", WHO, "-x").stdout == "ferrule.core ['-x']\n"
    for arguments in (["-"], ["/dev/stdin"], []):
        assert ferrule("run", *arguments, stdin=WHO).stdout == "ferrule.core []\n"


def test_run_finds_commands_and_passes_its_flags_on(tmp_path):
    (tmp_path / "tool").write_text(f"#!{sys.executable}\n{WHO}")
    shell = f'#!/bin/sh\necho $FERRULE_SPILL $FERRULE_PROFILE; exec "{sys.executable}" -c "{WHO}"'
    (tmp_path / "wrapper").write_text(shell)
    for name in ("tool", "wrapper"):
        (tmp_path / name).chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    found = ferrule("run", "--capture", tmp_path / "trace.json", "tool", "a", env=path)
    assert found.stdout == "ferrule.core ['a']\n"
    found = ferrule("run", "--spill-dir", tmp_path, "--profile", "wrapper", env=path)
    assert found.stdout == f"{tmp_path} 1\nferrule.core []\n"
    assert_one_line(ferrule("run", "--capture", "t.json", "wrapper", env=path), "--capture")


@needs_mpi
def test_mlx_launch_starts_local_ranks(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, mlx.core as mx\n"
        "world = mx.distributed.init(backend='ring')\n"
        "total = mx.distributed.all_sum(world.rank() + 1, group=world).item()\n"
        "if world.rank() == 0: print(total, os.environ['WORD'])"
    )
    launch = ["run", "mlx.launch", "-n", 2, "--env", "WORD=a=b", "job.py"]
    assert ferrule(*launch, cwd=tmp_path, env={"FERRULE_DEVICE": "cpu"}).stdout == "3 a=b\n"
    assert_one_line(ferrule("run", "mlx.launch", "--hosts", "other.invalid", "true"), "only local")
