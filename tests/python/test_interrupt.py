"""Ctrl-C during an eval or a wait, and exit with work in flight."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import ferrule
import ferrule.core as mx

pytestmark = pytest.mark.heavy

SIDE = 1100


def rotations(count):
    """A chain of products, each a stage of its own, that rolls a matrix by `count` columns."""
    start = np.arange(SIDE * SIDE, dtype=np.float32).reshape(SIDE, SIDE)
    x, shift = mx.array(start), mx.array(np.roll(np.eye(SIDE, dtype=np.float32), 1, 1))
    for _ in range(count):
        x = mx.matmul(x, shift, stream=mx.cpu)
    return x, np.roll(start, count, 1)


def eval_under_signal(array, handler, evaluate=mx.eval):
    first = ferrule.counters().dispatches

    def press():
        while ferrule.counters().dispatches == first:
            time.sleep(0.001)
        time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, handler)
    thread = threading.Thread(target=press)
    thread.start()
    try:
        evaluate(array)
    finally:
        thread.join()
        signal.signal(signal.SIGINT, previous)


def test_it_stops_an_eval_that_would_take_minutes():
    x, _ = rotations(50_000)
    before = ferrule.counters().stages
    with pytest.raises(KeyboardInterrupt):
        eval_under_signal(x, signal.default_int_handler)
    assert ferrule.counters().stages - before < 50_000


def test_the_arrays_stay_valid():
    x, expected = rotations(30)
    with pytest.raises(KeyboardInterrupt):
        eval_under_signal(x, signal.default_int_handler)
    np.testing.assert_array_equal(x, expected)


def test_a_handler_may_evaluate_arrays_and_let_the_eval_go_on():
    x, expected = rotations(30)
    seen = []
    eval_under_signal(x, lambda *_: seen.append(mx.arange(5).sum().item()))
    assert seen == [10]
    np.testing.assert_array_equal(x, expected)


@pytest.fixture
def on_cpu():
    with mx.stream(mx.cpu):
        yield


def numbers(*shape):
    x = mx.random.normal(shape)
    mx.eval(x)
    return x


def distances(x):
    return mx.exp(-abs(x[:, None] - x[None])).sum()


def attention(q):
    return mx.fast.scaled_dot_product_attention(q, q, q, scale=1.0)


# Each is one kernel, which takes minutes or hours.
LONG_OPS = {
    "fused": lambda: distances(numbers(2_000_000)),
    "argmax": lambda: mx.broadcast_to(numbers(1, 1 << 22), (1 << 22, 1 << 22)).argmax(1),
    "scatter": lambda: (
        mx.zeros(4).at[mx.broadcast_to(mx.array([1, 2])[:, None], (1 << 12, 2, 1 << 30))].add(1)
    ),
    "convolution": lambda: mx.conv1d(numbers(1, 1 << 22, 1), numbers(2, 1 << 21, 1)),
    "attention": lambda: attention(numbers(1, 1, 1 << 20, 16)),
}


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("name", LONG_OPS)
def test_it_stops_one_long_op(name):
    with pytest.raises(KeyboardInterrupt):
        eval_under_signal(LONG_OPS[name](), signal.default_int_handler)
    assert mx.arange(5).sum().item() == 10


@pytest.mark.usefixtures("on_cpu")
def test_a_stopped_op_starts_again_and_its_neighbours_stay_whole():
    size = 50_000
    x, state = mx.zeros(size) + 0 * numbers(size), mx.arange(3.0) + 0 * numbers(3)
    mx.eval(x, state)
    state += distances(x)  # In place.
    with pytest.raises(KeyboardInterrupt):
        eval_under_signal(state, signal.default_int_handler, lambda a: a[0].item())
    np.testing.assert_allclose(state, [size * size] * 3, rtol=1e-5)


@pytest.mark.usefixtures("on_cpu")
def test_abandoned_work_makes_way_and_says_so():
    x = numbers(2_000_000)[:500_000] * 2
    total, after = distances(x), x + 1

    def start_and_wait(a):
        mx.async_eval(a, after)
        mx.synchronize()

    with pytest.raises(KeyboardInterrupt):
        eval_under_signal(total, signal.default_int_handler, start_and_wait)
    assert mx.array_equal(x + 1, after).item()
    for spoiled in (total, total + 1):
        with pytest.raises(RuntimeError, match="interrupted"):
            spoiled.item()
    mx.synchronize()


def test_exit_does_not_wait_for_it():
    code = """
import ferrule.core as mx
mx.set_default_device(mx.cpu)
x = mx.random.normal((2_000_000,))
mx.async_eval(mx.exp(-abs(x[:, None] - x[None])).sum())
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
