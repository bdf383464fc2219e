"""The FERRULE_* variables, each in a process of its own, on each device."""

import subprocess
import sys
from pathlib import Path

import pytest

import ferrule
import ferrule.core as mx
from command_line import environment

WORK = "x = mx.array([1.0, 2.0]); print((mx.exp(x - x) * 3 + 1).sum().item())"


@pytest.fixture
def python(device):
    def run(program, status=0, **variables):
        done = subprocess.run(
            [sys.executable, "-c", f"import ferrule, ferrule.core as mx\n{program}"],
            env=environment(**{"FERRULE_DEVICE": device.type.name} | variables),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_the_device_and_the_limits(python, device):
    program = """
print(mx.default_device().type.name)
print(ferrule.memory.stats().memory_limit, ferrule.memory.stats(mx.cpu).memory_limit)
"""
    done = python(program, FERRULE_MEMORY_LIMIT="1.5G", FERRULE_HOST_MEMORY_LIMIT="2 gb")
    host = 3 << 29 if device == mx.cpu or mx.metal.is_available() else 2 * 10**9
    assert done.stdout.split() == [device.type.name, str(3 << 29), str(host)]


def test_a_percentage_is_of_the_devices_memory(python):
    program = "print(ferrule.memory.stats().memory_limit / mx.device_info()['memory_size'])"
    assert float(python(program, FERRULE_MEMORY_LIMIT="25%").stdout) == pytest.approx(0.25)


def test_fusion_can_be_turned_off(python):
    program = f"{WORK}; print(ferrule.counters().dispatches)"
    fused, unfused = (python(program, FERRULE_FUSION=on).stdout.split() for on in "10")
    assert fused[0] == unfused[0] == "8.0"
    assert int(unfused[1]) == int(fused[1]) + 4


ANONYMOUS_CODE = """
def mappings_of_code():
    return sum(line.split()[1:5:3] == ["r-xp", "0"] for line in open("/proc/self/maps"))
before = mappings_of_code()
x = mx.arange(1000.0)
mx.eval(x)
print((mx.abs(x - 500) * 2).sum().item(), mappings_of_code() - before)
"""
FORBID_NEW_CODE = """
import ctypes, sys
if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))) != 0:  # PR_SET_MDWE
    print("too old"), sys.exit()
"""


@pytest.mark.skipif(
    sys.platform != "linux" or "avx2" not in Path("/proc/cpuinfo").read_text(),
    reason="nothing is assembled here",
)
@pytest.mark.parametrize(
    ("start", "flag", "has_code"),
    [("", "1", True), ("", "0", False), (FORBID_NEW_CODE, "1", False)],
    ids=["on", "off", "forbidden"],
)
def test_the_cpu_works_with_or_without_code_of_its_own(python, start, flag, has_code):
    done = python(start + ANONYMOUS_CODE, FERRULE_ASSEMBLE=flag, FERRULE_DEVICE="cpu")
    if "too old" in done.stdout:
        pytest.skip("this kernel cannot forbid new code")
    total, mappings = done.stdout.split()
    assert float(total) == 2 * sum(abs(i - 500) for i in range(1000))
    assert (int(mappings) > 0) == has_code


def test_the_profile_is_printed_at_exit(python):
    assert "exp" in python(WORK, FERRULE_PROFILE="yes please").stderr
    assert python(WORK, FERRULE_PROFILE="0").stderr == ""


@pytest.mark.heavy
def test_debug_logs_large_allocations(python):
    program = "mx.eval(mx.zeros(1 << 20), mx.zeros((1 << 28) + 1))"
    lines = python(program, FERRULE_DEBUG="1").stderr.splitlines()
    (line,) = [line for line in lines if "allocating" in line]
    assert "1.00 GiB" in line


@pytest.mark.heavy
def test_the_number_of_threads_changes_no_result(python):
    program = """
print(ferrule.core._runtime.device_facts(mx.Device(mx.cpu)).compute_units)
x = mx.sin(mx.arange(3_000_000.0)).reshape(3000, 1000)
print(x.sum().item(), x.sum(axis=0)[7].item(), (x.T @ x)[3, 5].item())
"""
    one, five = (python(program, FERRULE_THREADS=n).stdout.splitlines() for n in "15")
    assert (one[0], five[0]) == ("1", "5")
    assert one[1] == five[1]


@pytest.mark.heavy
def test_attention_is_as_right_and_as_small_with_more_threads_than_heads(python, device):
    if device != mx.cpu:
        pytest.skip("the threads are the CPU's")
    tests = str(Path(__file__).with_name("test_transforms.py"))
    arguments = [tests, "-q", "-k", "cpu and (never_holds_all_scores or long_attention)"]
    done = python(f"import pytest; exit(pytest.main({arguments}))", FERRULE_THREADS="12")
    assert " passed" in done.stdout


@pytest.mark.parametrize("name", ["HOST_MEMORY_LIMIT", "FUSION", "DEBUG", "THREADS", "DEVICE"])
def test_a_value_that_cannot_be_read_is_a_value_error_that_names_it(python, name):
    done = python(WORK, status=1, **{f"FERRULE_{name}": "banana"})
    assert f"ValueError: FERRULE_{name}: 'banana'" in done.stderr


def test_a_process_may_end_with_work_in_flight_and_a_capture_running(python, tmp_path):
    program = f"""
ferrule.start_capture({str(tmp_path / "trace.json")!r})
x = mx.ones((256, 256))
mx.async_eval(x @ x @ x)
"""
    assert python(program).stderr == ""
    assert (tmp_path / "trace.json").read_text().endswith("]}\n")


def test_the_kernel_cache_saves_compiles_and_its_damage_costs_only_those(python, device, tmp_path):
    if device == mx.gpu and mx.metal.is_available():
        pytest.skip("Metal keeps its own cache")

    def compiles(folder, **variables):
        done = python(WORK, FERRULE_DEBUG="1", FERRULE_CACHE_DIR=str(folder), **variables)
        assert done.stdout == "8.0\n"
        return done.stderr.count("compiled")

    cache, needed = tmp_path / "cache", 0 if device == mx.cpu else 1
    assert [compiles(cache), compiles(cache)] == [needed, 0]
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cannot be made") == needed
    assert compiles(tmp_path / "empty", FERRULE_KERNEL_LIBRARY=str(cache)) == 0
    for entry in filter(lambda path: path.is_file(), cache.rglob("*")):
        entry.write_bytes(entry.read_bytes()[:-100])
    assert [compiles(cache), compiles(cache)] == [needed, 0]


def test_each_back_end_says_whether_it_is_there():
    assert ferrule.cuda.is_available() == (ferrule.cuda.unavailable_reason() == "")
    assert mx.metal.is_available() == (mx.metal.unavailable_reason() == "")


@pytest.mark.skipif(mx.metal.is_available(), reason="there is a Metal device")
def test_metal_answers_without_a_device():
    assert (mx.metal.device_info(), mx.metal.nax()) == ({}, "no device")
    with pytest.raises(RuntimeError, match="Metal device"):
        mx.metal.start_capture("trace.gputrace")
    mx.metal.stop_capture()
