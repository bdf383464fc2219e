"""Loops that are written in Python, and rolled into a scan."""

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from loop_bodies import BODIES, assert_close, in_python, normal
from pressure import counting

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]

ROWS = 1027


def launches_for(results):
    with counting() as rises:
        mx.eval(results)
    return rises["dispatches"]


@pytest.mark.parametrize("name", BODIES)
def test_a_loop_gives_the_same_rolled(name):
    want = in_python(np, *BODIES[name](np, ROWS, 24))
    for _ in range(3):
        results = in_python(mx, *BODIES[name](mx, ROWS, 24))
        if name not in ("conjugate_gradients", "diffusion", "oscillators"):
            assert launches_for(results) < 48
        assert_close(results, want, 5e-3)


def walk(xp, turns, rate=lambda turn: 0.1, place=lambda turn: turn):
    x, pushes, path = normal(xp, 0, ROWS, 8), normal(xp, 1, 64, 8), []
    for turn in range(turns):
        x = x + rate(turn) * (pushes[place(turn)] - x / xp.abs(x).sum(1, keepdims=True))
        path.append(x)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"rate": lambda turn: 1 / (turn + 5)},
        {"place": lambda turn: 63 - turn},
        {"place": lambda turn: turn * turn % 61},
    ],
    ids=["scalars", "backwards", "scattered"],
)
def test_scalars_and_offsets_may_differ(options):
    last = walk(mx, 60, **options)[-1]
    assert launches_for(last) < 100
    assert_close(last, walk(np, 60, **options)[-1])


def test_the_same_structure_with_other_scalars():
    for scale in (0.1, 0.1, 0.1, 0.1, 0.2, 0.1):
        for rate in (lambda turn, s=scale: s, lambda turn, s=scale: s * (turn == 20)):
            assert_close(walk(mx, 40, rate)[-1], walk(np, 40, rate)[-1])


def test_every_turn_that_is_held_keeps_its_value():
    path, want = walk(mx, 40), walk(np, 40)
    assert launches_for(path[-1]) < 30
    assert_close(path, want)
    some = walk(mx, 40)[3::9]
    assert_close(some, want[3::9])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_loop_may_fill_an_array(axis):
    def run(xp):
        x, out = normal(xp, 0, ROWS, 8), xp.swapaxes(normal(xp, 1, 50, ROWS), 0, axis)
        for turn in range(3, 47):
            x = x - 0.1 * xp.sin(x.sum(1, keepdims=True))
            out[(slice(None),) * axis + (turn,)] = x[:, 2]
        return out

    out = run(mx)
    assert launches_for(out) < 20
    assert_close(out, run(np))


def test_a_loop_draws_the_same_numbers_rolled():
    def run():
        mx.random.seed(3)
        x = mx.zeros((ROWS, 4))
        for _ in range(40):
            x = x - 0.1 * x.mean(1, keepdims=True) + mx.random.normal(x.shape)
        return x

    rolled = run()
    assert launches_for(rolled) < 30
    previous = ferrule.set_fusion(False)
    try:
        assert_close(rolled, run())
    finally:
        ferrule.set_fusion(previous)


def test_the_gradient_of_a_loop():
    def loss(run, w, first, xs):
        def step(h, x):
            h = mx.tanh(h @ w + x)
            return h, h

        return mx.square(mx.array(run(step, first, xs)[1]).reshape(-1)).mean()

    def unrolled(step, first, xs):
        last, (rows,) = in_python(mx, first, xs, step)
        return last, rows

    arguments = normal(mx, 0, 8, 8) / 4, normal(mx, 1, ROWS, 8), normal(mx, 2, 80, ROWS, 8)
    got, want = (mx.grad(loss, (1, 2, 3))(run, *arguments) for run in (unrolled, mx.scan))
    assert launches_for(got) < 160
    assert_close([1e4 * part for part in got], [1e4 * part for part in want], 1e-3)


@pytest.mark.usefixtures("no_garbage")
def test_predict_foresees_a_rolled_loop():
    path = mx.stack(walk(mx, 60))
    ferrule.memory.reset_peak_memory()
    foreseen = ferrule.memory.predict(path).peak
    mx.eval(path)
    assert abs(ferrule.memory.peak_memory() - foreseen) <= 1 << 16


def test_scalars_that_change_from_eval_to_eval_keep_an_executable():
    start = mx.array(normal(np, 0, ROWS, 8))

    def anneal(xp, x, heat, push):
        for turn in range(40):
            x = x + heat / (turn + 5) * (push - x / xp.abs(x).sum(1, keepdims=True))
        return x

    for heat in range(1, 10):
        with counting() as rises:
            last = anneal(mx, start, heat / 10, heat / 7)
            mx.eval(last)
        assert_close(last, anneal(np, normal(np, 0, ROWS, 8), heat / 10, heat / 7))
    assert (rises["executable_hits"], rises["plans_built"]) == (1, 0)


def test_an_executable_of_a_loop_draws_new_numbers():
    def wander(seed, after_turn):
        mx.random.seed(seed)
        x = mx.ones((ROWS, 8))
        for _ in range(20):
            x = x / mx.abs(x).sum(1, keepdims=True) + 0.1 * mx.random.normal(x.shape)
            after_turn(x)
        mx.eval(x)
        return x

    for seed in range(5):
        with counting() as rises:
            last = wander(seed, id)
    assert rises["executable_hits"] == 1
    assert_close(last, np.array(wander(seed, mx.eval)))
