"""Ctrl-C during an eval."""

import os
import signal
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


def eval_under_signal(array, handler):
    first = ferrule.counters().stages

    def press():
        while ferrule.counters().stages == first:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, handler)
    thread = threading.Thread(target=press)
    thread.start()
    try:
        mx.eval(array)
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
