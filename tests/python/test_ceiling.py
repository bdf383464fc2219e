"""A limit from the command line or the environment is a ceiling that a program cannot lift."""

import pytest

import ferrule.core as mx
from command_line import ferrule

PROGRAM = """
import ferrule.core as mx
from ferrule import memory

ceiling, device = 64 << 20, mx.default_device()

def is_refused(size_bytes):
    try:
        mx.eval(mx.arange(size_bytes // 4) + 1)
    except MemoryError as error:
        assert "--memory-limit" in str(error)
        return True
    return False

assert mx.device_info()["max_recommended_working_set_size"] == ceiling
assert mx.device_info().get("free_memory", 0) <= ceiling
mx.set_wired_limit(ceiling)
mx.set_wired_limit(2 * ceiling)
for relaxed in (False, True):
    for lift in (mx.set_memory_limit, mx.metal.set_memory_limit, memory.set_memory_limit):
        assert lift(8 << 30, relaxed) == ceiling
        assert is_refused(2 * ceiling)
    with memory.limit("8GiB", relaxed):
        assert is_refused(2 * ceiling)
        assert not memory.predict(mx.arange(ceiling) + 1).fits
with memory.limit("1MiB", relaxed=True):
    assert memory.stats().memory_limit == 1 << 20
    assert not is_refused(ceiling // 4)
    assert is_refused(2 * ceiling)
assert mx.get_peak_memory() <= ceiling
"""


@pytest.mark.parametrize("way", ["variable", "flag", "host variable", "host flag"])
def test_a_program_cannot_lift_the_users_limit(device, tmp_path, way):
    is_host = way.startswith("host")
    variable = "FERRULE_HOST_MEMORY_LIMIT" if is_host else "FERRULE_MEMORY_LIMIT"
    flags = ["--host-memory-limit" if is_host else "--memory-limit", "64MiB"]
    is_apart = is_host and not mx.metal.is_available()
    program = "import ferrule.core as mx\nmx.set_default_device(mx.cpu)\n" * is_apart + PROGRAM
    (tmp_path / "main.py").write_text(program)
    # A flag takes the place of its variable.
    env = {"FERRULE_DEVICE": device.type.name, variable: "1MiB" if "flag" in way else "64MiB"}
    result = ferrule("run", *flags * ("flag" in way), "main.py", cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr


def test_child_processes_inherit_the_flag(tmp_path):
    child = "import ferrule; print(ferrule.memory.stats().memory_limit)"
    program = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}])"
    (tmp_path / "main.py").write_text(program)
    result = ferrule("run", "--memory-limit", "64MiB", "main.py", cwd=tmp_path)
    assert result.stdout.split() == [str(64 << 20)]
