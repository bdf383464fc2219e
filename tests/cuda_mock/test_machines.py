"""Machines whose GPU shares the host's memory, lacks a feature, or cannot be used."""

import os
import subprocess
from pathlib import Path

import pytest

ON_THE_CPU = (
    "print(mx.default_device() == mx.cpu, (mx.arange(4) * 2).sum().item(), mx.ones(2).size)"
)
UPLOAD = """
import numpy as np
def uploaded(mebibytes):
    x = mx.array(np.ones(mebibytes << 18, np.float32))
    mx.eval(x[:1] + 1)
    return x
"""


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"MOCK_SM": 61}, ["Mock GPU is sm_61", "sm_70 or later"]),
        ({"MOCK_SM": 70}, ["Mock GPU is sm_70", "ferrule[cuda12]"]),
        ({"MOCK_DRIVER": 11080}, ["CUDA 11.8", "driver 525"]),
    ],
)
def test_what_is_too_old_is_named_once_and_the_cpu_goes_on(on_mock, machine, words):
    done = on_mock(ON_THE_CPU, **machine)
    assert done.stdout.split()[:2] == ["True", "12"]
    assert len(done.stderr.splitlines()) == 1
    assert all(word in done.stderr for word in words), done.stderr
    assert on_mock(ON_THE_CPU, FERRULE_DEVICE="cpu", **machine).stderr == ""


def test_volta_takes_nvrtc_12_although_13_is_there_too(on_mock):
    done = on_mock(
        "mx.eval(mx.ones(3) + 1); print(mx.default_device() == mx.gpu)", True, MOCK_SM=70
    )
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_an_old_card_is_passed_over_for_a_newer_one(on_mock):
    done = on_mock("mx.eval(mx.ones(3) + 1); print(mx.default_device().index)", MOCK_FIRST_SM=61)
    assert done.stdout == "1\n"
    assert "gpu:0 is not used: Mock GPU is sm_61" in done.stderr


def test_an_integrated_gpu_shares_the_account_of_the_host(on_mock):
    code = f"""{UPLOAD}
with mx.stream(mx.cpu):
    limit = mx.get_memory_limit()
    on_host = mx.arange(1 << 22) * 2
    mx.eval(on_host)
on_gpu = mx.arange(1 << 23) * 2
mx.eval(on_gpu)
print(mx.get_memory_limit() == limit, mx.get_active_memory() >> 20)
"""
    # Most of such a machine's memory is the page cache's, and so is not free.
    assert on_mock(code, MOCK_INTEGRATED=1, MOCK_FREE_MIB=100).stdout == "True 48\n"
    assert on_mock(code, MOCK_FREE_MIB=100).stdout == "False 32\n"


def test_one_ceiling_holds_for_an_integrated_gpu_and_its_host(on_mock):
    code = """
import pytest
held = mx.arange(12 << 20, stream=mx.cpu)
mx.eval(held)
with pytest.raises(MemoryError):
    mx.eval(mx.arange(8 << 20))
del held
mx.eval(mx.arange(8 << 20))
"""
    on_mock(code, MOCK_INTEGRATED=1, FERRULE_MEMORY_LIMIT="64MiB")


def test_an_integrated_gpu_spills_to_disk(on_mock, tmp_path):
    code = f"""{UPLOAD}
arrays = [uploaded(8) for _ in range(12)]
print(sum(float(np.array(x).mean()) for x in arrays), mx.get_peak_memory() <= 64 << 20)
"""
    done = on_mock(code, MOCK_INTEGRATED=1, FERRULE_MEMORY_LIMIT="64MiB", FERRULE_SPILL=tmp_path)
    assert done.stdout == "12.0 True\n"


def test_a_gpu_without_virtual_memory_keeps_its_limit(on_mock):
    code = """
import pytest
mx.set_memory_limit(64 << 20)
for count in (1, 1000, 3 << 20, 15 << 20, 7):
    mx.eval(mx.arange(count) * 2)
with pytest.raises(MemoryError):
    mx.eval(mx.arange(17 << 20))
mx.clear_cache()
print(mx.default_device() == mx.gpu, mx.get_peak_memory() >> 20, mx.get_cache_memory())
"""
    assert on_mock(code, MOCK_VIRTUAL_MEMORY=0).stdout == "True 60 0\n"


@pytest.mark.parametrize("flag", [0, 1])
def test_a_variable_turns_dependent_launch_off(on_mock, flag):
    code = """
x, w = mx.ones((1, 1024), mx.float16), mx.ones((1024, 1024), mx.float16)
mx.eval(x, w)
mx.eval(x @ w.T @ w.T)
"""
    done = on_mock(code, MOCK_SM=90, MOCK_TRACE=1, FERRULE_DEPENDENT_LAUNCH=flag)
    assert (", dependent" in done.stderr) == bool(flag)


@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        ("580.65.06, 8.9", "cuda"),
        ("575.57.08, 12.0", "cuda12"),
        ("580.65.06, 7.0", "cuda12"),
        ("590.44.01, 6.1\n590.44.01, 8.6", "cuda"),
    ],
)
def test_setup_picks_the_extra_that_the_driver_runs(tmp_path, cards, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    script = Path(__file__).parents[2] / "scripts/cuda-extra.sh"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output([script], env=environment, text=True) == f"{extra}\n"


def test_ranks_on_one_machine_share_out_the_memory_of_the_host(on_mock):
    code = (
        "print(mx.get_memory_limit()); mx.set_default_device(mx.cpu); print(mx.get_memory_limit())"
    )
    ranks = {"WORLD_SIZE": 8, "RANK": 1, "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": 1}
    gpu, host = map(int, on_mock(code).stdout.split())
    assert on_mock(code, **ranks).stdout.split() == [str(gpu), str(host // 4)]
