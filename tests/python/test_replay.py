"""Work that repeats on CUDA runs as graphs, with the same results."""

import numpy as np
import pytest

import ferrule
import ferrule.core as mx

pytestmark = pytest.mark.skipif(not mx.cuda.is_available(), reason="there is no CUDA device")


def test_addresses_scalars_and_sizes_are_patched_while_earlier_launches_wait():
    def run(xp, x, step):
        for shift in range(12):
            x = xp.cumsum(x) % 1009 + (step + shift)
        return x

    before = ferrule.counters().graph_replays
    inputs = [np.arange(5 + step % 3 * 100, dtype=np.int32) * step for step in range(200)]
    results = []
    for step, x in enumerate(inputs):
        results.append(run(mx, mx.array(x), step))
        mx.async_eval(results[-1])
    for step, x in enumerate(inputs):
        np.testing.assert_array_equal(results[step], run(np, x, step))
    assert ferrule.counters().graph_replays - before > 150


def test_a_stage_with_library_calls_is_replayed_only_with_the_same_arguments():
    start = np.random.default_rng(0).integers(-9, 9, (256, 256)).astype(np.float32)
    shift = mx.array(np.roll(np.eye(256, dtype=np.float32), 1, 1))
    x, expected = mx.array(start), start
    before = ferrule.counters().graph_replays
    for step in range(60):
        bound = 50 + step // 20
        for _ in range(8):
            x = (x @ shift + 7) % bound
            expected = (np.roll(expected, 1, 1) + 7) % bound
        mx.eval(x)
    np.testing.assert_array_equal(x, expected)
    assert ferrule.counters().graph_replays - before > 30
