"""Checking for NaN and bad indices, and injected faults."""

import inspect
import os
import subprocess
import sys

import pytest

import ferrule
import ferrule.core as mx
from ferrule import faults


@pytest.fixture
def checking(device):
    previous = ferrule.set_checking(True)
    yield
    ferrule.set_checking(previous)


def this_line():
    return f"test_faults.py:{inspect.currentframe().f_back.f_lineno}"


def test_the_op_that_makes_the_first_nan_is_named_with_its_line(checking):
    x = mx.array([4.0, -1.0]) * 2
    root, line = mx.sqrt(x), this_line()
    with pytest.raises(RuntimeError, match=f"^sqrt at .*{line}: .* NaN"):
        mx.eval(mx.exp(root).sum())


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_named_with_its_line(checking, index):
    x = mx.arange(3)
    read, line = x[mx.array([0, index])], this_line()
    with pytest.raises(RuntimeError, match=f"^gather at .*{line}: index {index} .* \\(3,\\)"):
        mx.eval(read)
    x[mx.array([index, 1])] = 0
    with pytest.raises(RuntimeError, match=f"^scatter .* index {index}"):
        mx.eval(x)


def test_sound_work_and_the_users_own_nan_pass(checking):
    x = mx.array([[1.0, float("-inf")], [float("-inf"), float("-inf")]])
    assert mx.softmax(x[0]).tolist() == [1, 0]
    assert mx.logsumexp(x, axis=1).tolist() == [1, float("-inf")]
    assert mx.isnan(mx.where(x > 0, x, float("nan")) + 1).sum().item() == 3
    assert mx.arange(3)[mx.array([-3, 2])].tolist() == [0, 2]


@pytest.mark.parametrize(("value", "message"), [("1", "log at <string>:1"), ("x", "FERRULE_CHECK")])
def test_the_environment_turns_checking_on(value, message):
    program = "import ferrule.core as mx; mx.eval(mx.log(mx.array([-1.0, 1.0])))"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"FERRULE_CHECK": value},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1
    assert message in done.stderr


def test_an_injected_fault_happens_once(device):
    x = mx.arange(100) + 1
    faults.inject("command_buffer")
    with pytest.raises(RuntimeError, match="injected"):
        mx.eval(x)
    assert faults.injected("command_buffer") == 1
    assert (mx.arange(100) + 1).sum().item() == 5050
    with pytest.raises(ValueError, match="allocation"):
        faults.inject("disk")
