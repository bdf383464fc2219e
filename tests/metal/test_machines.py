"""The stand-in poses as different Macs, each in a process of its own."""

import subprocess
import sys
import textwrap

import pytest

import ferrule.core as mx
from command_line import assert_one_line, environment, ferrule

PRELUDE = """
import ctypes
import ferrule
import ferrule.core as mx
stand_in = ctypes.CDLL(None)
def product():
    a = (mx.arange(130 * 130) % 3).reshape(130, 130).astype(mx.float16)
    mx.eval(a)
    c = a @ a.T
    mx.eval(c)  # With no prologue or epilogue.
    return c.astype(mx.int32).sum().item()
"""
PRODUCT = sum(sum((row * 130 + k) % 3 for row in range(130)) ** 2 for k in range(130))


def mac(macos="26.2", gpu="applegpu_g16s", **others):
    return {"STAND_IN_MACOS": macos, "STAND_IN_GPU": gpu, **others}


def printed(source, env):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(source)],
        env=environment(**env),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (mac("13.6"), "it takes macOS 14 or later, and this is 13.6"),
        (mac(gpu="none"), "Metal sees no GPU"),
        (mac(gpu="amd"), "it takes Apple silicon"),
    ],
)
def test_without_a_usable_gpu_the_cpu_works(machine, reason):
    source = "print(mx.metal.is_available(), mx.metal.nax(), mx.default_device(), product())"
    assert printed(source, machine) == f"False no device Device(cpu, 0) {PRODUCT}"
    assert f"off: {reason}" in ferrule("info", env=machine).stdout
    assert_one_line(ferrule("selftest", "--device", "metal", env=machine), reason)


@pytest.mark.parametrize(
    ("machine", "kernel", "can_wire"),
    [
        (mac("14.0", "applegpu_g13g"), "gemm_float16", False),
        (mac("15.4", "applegpu_g15d"), "gemm_float16", True),
        (mac("15.4", "virtual"), "tiled_gemm", False),
        (mac("26.2", "applegpu_g17s"), "gemm_nax_float16", True),
    ],
)
def test_each_mac_uses_what_it_has(machine, kernel, can_wire):
    source = """
        mx.set_wired_limit(1 << 26)
        ferrule.profile.enable()
        print(product(), ferrule.memory.can_wire(), ferrule.memory.stats().wired > 0)
        print(ferrule.profile.table())
    """
    first, table = printed(source, machine).split("\n", 1)
    assert first == f"{PRODUCT} {can_wire} {can_wire}"
    assert kernel in table


@pytest.mark.parametrize(
    ("machine", "status"),
    [
        (mac("26.2", "applegpu_g17s"), "on"),
        (mac("16.2", "applegpu_g17s"), "on"),
        (mac("27.0", "applegpu_g18p"), "on"),
        (mac("26.2", "applegpu_g17p"), "generation"),
        (mac("26.2", "virtual"), "generation"),
        (mac("26.2", "applegpu_g16s", FERRULE_NAX="on"), "on"),
        (mac("26.2", "applegpu_g17s", FERRULE_NAX="off"), "override"),
        (mac("26.1", "applegpu_g17s", FERRULE_NAX="on"), "os"),
    ],
)
def test_the_rule_for_the_neural_accelerators(machine, status):
    assert printed("print(mx.metal.nax())", machine) == status


@pytest.mark.parametrize("step", ["library", "pipeline"])
def test_the_ordinary_product_takes_over_if_the_accelerators_fail(step):
    source = f"""
        a = mx.ones((130, 130), mx.bfloat16)
        mx.eval(a)
        stand_in.stand_in_fail(b"{step}", ctypes.c_long(1))
        print((a @ a).tolist()[129][129], mx.metal.nax())
    """
    assert printed(source, mac(gpu="applegpu_g17s")) == "130.0 pipeline error"


def test_a_bad_override_is_named():
    result = ferrule("info", env={"FERRULE_NAX": "banana"})
    assert result.returncode == 1
    assert "FERRULE_NAX" in result.stderr


def test_a_capture_has_the_work_between_its_start_and_its_stop(tmp_path):
    path = tmp_path / "trace.gputrace"
    source = f"""
        x = mx.arange(9.0)
        mx.async_eval(mx.exp(x))
        mx.metal.start_capture({str(path)!r})
        mx.async_eval(mx.sin(x))
        mx.metal.stop_capture()
        mx.eval(mx.cos(x))
        try:
            ferrule.start_capture({str(path)!r})
        except RuntimeError as error:
            print(error)
    """
    assert "exists already" in printed(source, {"MTL_CAPTURE_ENABLED": "1"})
    (kernel,) = (path / "kernels").read_text().split()
    assert "sin" in kernel


def test_a_capture_that_was_not_enabled_says_how_to(tmp_path):
    with pytest.raises(RuntimeError, match="MTL_CAPTURE_ENABLED=1"):
        mx.metal.start_capture(tmp_path / "trace.gputrace")
    with pytest.raises(RuntimeError, match="Xcode"):
        mx.metal.start_capture()
    assert list(tmp_path.iterdir()) == []


def test_a_precompiled_library_is_used_and_a_bad_one_is_named(tmp_path):
    def outcome():
        env = {"FERRULE_KERNEL_LIBRARY": str(tmp_path)}
        return ferrule("selftest", "--device", "gpu", "--only", "constants", env=env).stdout

    path = tmp_path / "ferrule.metallib"
    assert "ferrule.metallib does not load: library not found" in outcome()
    path.write_text("damaged")
    assert "Invalid library file" in outcome()
    path.write_text("MTLB\n" + mx.metal.library_source())
    assert "1 passed" in outcome()
    path.write_text("MTLB\n" + mx.metal.library_source().replace("power = 1", "power = 2"))
    assert "1 failed" in outcome()


def test_the_selftest_outlives_a_check_that_crashes(tmp_path):
    unchecked = mx.metal.library_source().replace("out[i] = accumulates", "out[~0u] = accumulates")
    (tmp_path / "ferrule.metallib").write_text("MTLB\n" + unchecked)
    env = {"FERRULE_KERNEL_LIBRARY": str(tmp_path)}
    result = ferrule("selftest", "--device", "gpu", "--only", "function", env=env)
    assert result.returncode == 1
    assert "it crashed: Aborted" in result.stdout
    assert "scale_float32 writes 4 bytes outside" in result.stdout
    assert "1 passed, 1 failed" in result.stdout
