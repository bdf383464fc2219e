"""Threads, `fork` and exit, each in a process of its own."""

import subprocess
import sys

import pytest

import ferrule.core as mx
from command_line import environment

PRELUDE = """
import io, os, signal, sys, threading, time, traceback
import numpy as np
import ferrule, ferrule.core as mx

def in_child(check, meanwhile=lambda: None):
    waits, goes = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os.read(waits, 1)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    meanwhile()
    os.write(goes, b"!")
    assert os.waitpid(child, 0)[1] == 0

def keep_busy(work, count=2):
    began = threading.Semaphore(0)
    def loop():
        work()
        began.release()
        while True:
            work()
    for _ in range(count):
        threading.Thread(target=loop, daemon=True).start()
        began.acquire()
"""


def run(program, device="cpu", **variables):
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + program],
        env=environment(FERRULE_DEVICE=device, **variables),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_threads_share_graphs_that_they_evaluate_transform_and_drop(device):
    program = """
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
shared = [mx.arange(300.0)] * 4

def work(k):
    for i in range(150):
        x = shared[(i + k) % 4]
        shared[i % 4] = (x + 7) - 7 if i % 8 else mx.arange(300.0)
        if k == 0:
            mx.async_eval(x)
        elif k == 1:
            assert np.array_equal(mx.grad(lambda t: (t * x).sum())(mx.ones(300)), np.arange(300))
        elif k == 2:
            assert mx.vmap(lambda t: (t * x).sum())(mx.arange(2.0)).tolist() == [0, 44850]
        else:
            assert mx.compile(lambda t: t + x)(x).sum().item() == 89700

list(ThreadPoolExecutor(4).map(work, range(4)))
"""
    run(program, device.type.name)


def test_eval_lets_other_threads_run():
    run("""
sys.setswitchinterval(1000)  # So the GIL changes hands only when it is given up.
go, seen = threading.Event(), []
threading.Thread(target=lambda: (go.wait(), seen.append(1))).start()
go.set()
for _ in range(2000):
    if not seen:
        mx.eval(mx.ones((200, 200)) @ mx.ones((200, 200)))
assert seen
""")


def test_a_child_computes_whatever_the_parents_threads_were_doing():
    run("""
shared = [mx.ones((96, 96))]

def work():
    shared[0] = mx.ones((96, 96)) @ mx.ones((96, 96)) / 96
    mx.eval(shared[0])

def check():
    assert shared[0].sum().item() == 96 * 96

keep_busy(work)
for _ in range(30):
    in_child(check)
""")


@pytest.mark.heavy
def test_a_child_of_a_thread_that_is_stuck_gets_an_error():
    run("""
class Stuck(io.BytesIO):
    def write(self, data):
        began.set()
        ended.wait()

def check():
    try:
        mx.eval(mx.ones(3) + 1)
    except RuntimeError as error:
        assert "forked" in str(error)
    else:
        raise AssertionError

began, ended = threading.Event(), threading.Event()
threading.Thread(target=mx.save, args=(Stuck(), mx.ones(3))).start()
began.wait()
in_child(check, ended.set)
""")


def test_a_child_keeps_what_its_parent_had_spilled(tmp_path):
    program = """
def ramps(first):
    arrays = [mx.arange(1 << 18) + start for start in range(first, first + 16)]
    for array in arrays:
        mx.eval(array)
    return arrays

def check():
    assert [array[5].item() for array in kept] == list(range(5, 21))

def overwrite():
    kept.clear()
    kept.extend(ramps(100))

kept = ramps(0)
assert ferrule.counters().bytes_spilled > 0
in_child(check, overwrite)
assert [array[5].item() for array in kept] == list(range(105, 121))
"""
    run(program, FERRULE_MEMORY_LIMIT="6MiB", FERRULE_SPILL=str(tmp_path))


@pytest.mark.skipif(not mx.is_available(mx.gpu), reason="there is no GPU")
def test_a_child_is_refused_the_gpu_and_has_the_cpu():
    program = """
def check():
    try:
        mx.eval(x + 1)
    except RuntimeError as error:
        assert "forked" in str(error), error
    else:
        raise AssertionError
    mx.set_default_device(mx.cpu)
    assert mx.arange(1000).sum().item() == 499500

x = mx.arange(1000) * 2
mx.eval(x)
in_child(check)
assert x.sum().item() == 999000
"""
    run(program, "gpu")


@pytest.mark.parametrize(
    "work",
    [
        "(x @ x).sum().item()",
        "mx.async_eval(mx.sort(x @ x))",
        "mx.eval(mx.grad(lambda t: mx.tanh(t @ x).sum())(x))",
        "mx.vmap(mx.compile(lambda t: (time.sleep(0.001), t)[1]))(x)",
        "mx.savez_compressed(io.BytesIO(), x + 1)",
    ],
    ids=["eval", "async_eval", "grad", "compile", "save"],
)
def test_exit_is_clean_while_daemon_threads_work(device, work):
    for _ in range(2):
        run(f"x = mx.ones((48, 48))\nkeep_busy(lambda: {work})", device.type.name)


@pytest.mark.parametrize("trace", ["0", "1"])
@pytest.mark.heavy
def test_exit_is_clean_when_a_daemon_thread_calls_back_after_the_interpreter_is_gone(trace):
    program = """
y = x = mx.ones((1024, 1024))
for _ in range(8):
    y = y @ x
y = mx.fast.rms_norm(y, None, 1e-5)
threading.Thread(target=mx.save, args=(io.BytesIO(), y), daemon=True).start()
time.sleep(0.002)
"""
    run(program, FERRULE_TRACE_MEMORY=trace, FERRULE_THREADS="1")


def test_exit_is_clean_while_daemon_threads_are_in_the_users_objects():
    run("""
from ferrule.utils import tree_map

began = threading.Semaphore(0)

def linger(*args, **keywords):
    began.release()
    while True:
        time.sleep(1e-4)

def having(*methods):
    return type("Lingering", (), dict.fromkeys(methods, linger))()

class Row(tuple):
    def __init__(self, *items):
        if items:
            linger()

x = mx.ones(3)
for call, *arguments in [
    (mx.array, having("__array__")),
    (mx.array, having("__mlx_array__")),
    (mx.from_dlpack, having("__dlpack__", "__dlpack_device__")),
    (mx.load, having("__fspath__")),
    (mx.load, having("read", "seek", "seekable")),
    (mx.save, having("write"), x),
    (mx.export_to_dot, having("write"), x),
    (tree_map, abs, Row()),
]:
    threading.Thread(target=call, args=arguments, daemon=True).start()
    assert began.acquire(timeout=60), call
""")


def test_a_child_finishes_the_work_that_was_in_flight():
    run("""
def check():
    assert y[0, 0].item() == 400**3
    z = y + y
    mx.async_eval(z)
    assert z[0, 0].item() == 2 * 400**3

for _ in range(5):
    y = x = mx.ones((400, 400))
    for _ in range(3):
        y = y @ x
        mx.async_eval(y)
    in_child(check)
""")
