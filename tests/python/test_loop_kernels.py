"""The ways in which a device runs a loop, in few enough kernels for the stand-in for Metal."""

import numpy as np
import pytest

import ferrule.core as mx
from loop_bodies import BODIES, assert_close, in_python, normal

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("name", ["regression", "agents", "diffusion"])
def test_a_scan_in_one_kernel(name):
    first, sequence, step = BODIES[name](mx, 3, 4)
    assert_close(mx.scan(step, first, sequence), in_python(np, *BODIES[name](np, 3, 4)))


def test_a_body_with_many_constants():
    def run(xp, loop):
        weights = normal(xp, 0, 40, 3) / 8
        parts = [weights[i, ::-1] for i in range(40)]
        step = lambda x, y: (xp.sin(sum(x * part for part in parts) + y), x)  # noqa: E731
        return loop(step, normal(xp, 1, 2, 3), normal(xp, 2, 5))

    assert_close(run(mx, mx.scan), run(np, lambda step, x, ys: in_python(np, x, ys, step)))


def test_loops_of_launches():
    x = mx.array([3, 1, 2])
    assert mx.while_loop(lambda y: y[0] < 5, lambda y: mx.sort(y) + 1, x).tolist() == [5, 6, 7]
    assert mx.scan(lambda y, _: (mx.sort(y) + 1, y[0]), x, length=3)[1].tolist() == [3, 2, 3]
