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
