"""A large compiled function is one node, and behaves as its ops would."""

import io

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from ferrule import memory

pytestmark = pytest.mark.usefixtures("device")
TURNS = 30
START = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


def chain(x, rate, xp=mx):
    for _ in range(TURNS):
        x = x + rate * xp.sin(x)
    return x


def slope(x, rate):
    total = np.ones_like(x)
    for _ in range(TURNS):
        total, x = total * (1 + rate * np.cos(x)), x + rate * np.sin(x)
    return total


def node_count(*arrays):
    text = io.StringIO()
    mx.export_to_dot(text, *arrays)
    return text.getvalue().count("label")


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


def test_it_is_one_node_whose_scalars_may_change():
    compiled = mx.compile(chain)
    before = ferrule.counters().executable_hits
    for turn in range(12):
        result = compiled(mx.array(START), mx.array(turn / 100))
        assert node_count(result) < 8
        close(result, chain(START, turn / 100, np))
    assert ferrule.counters().executable_hits - before >= 6


def test_results_may_be_views_constants_and_inputs_and_be_evaluated_in_any_order():
    captured = mx.array(START * 2)

    @mx.compile
    def several(x, step):
        y = chain(x, 0.05) + captured
        return y.T, x, mx.zeros(2), y, y.sum(), step + 1, captured[0]

    y = chain(START, 0.05, np) + START * 2
    for turn in range(21):
        results = list(several(mx.array(START), mx.array(turn)))
        expected = [y.T, START, [0, 0], y, y.sum(), turn + 1, START[0] * 2]
        for place in np.roll(range(7), turn // 7 * 3):
            close(results[place], expected[place])


def test_it_is_one_node_under_transforms():
    compiled = mx.compile(chain)
    x, rate = mx.array(START), mx.array(0.05)
    for _ in range(3):
        gradient = mx.grad(lambda x: compiled(x, rate).sum())(x)
        tangent = mx.jvp(lambda x: compiled(x, rate), [x], [x])[1][0]
        batch = mx.vmap(compiled, (1, None), 1)(x, rate)
        each = mx.vmap(mx.grad(lambda x: compiled(x, rate).sum()))(x)
        assert max(map(node_count, (gradient, tangent, batch, each))) < 20
        close(gradient, slope(START, 0.05))
        close(tangent, slope(START, 0.05) * START)
        close(batch, chain(START, 0.05, np))
        close(each, slope(START, 0.05))


def test_second_derivatives_and_values_read_during_a_gradient():
    compiled = mx.compile(chain)

    def loss(rate, x):
        y = compiled(x, rate)
        close(y, chain(START, 0.05, np))
        return y.sum()

    def total(rate):
        return chain(START.astype(np.float64), rate, np).sum() + 0.0

    x, step = mx.array(START), 1e-4
    bend = mx.grad(lambda rate: mx.grad(lambda r: (compiled(x, r) ** 2).sum())(rate))
    squares = [(chain(START.astype(np.float64), 0.05 + d, np) ** 2).sum() for d in (-step, 0, step)]
    np.testing.assert_allclose(bend(mx.array(0.05)), np.diff(squares, 2)[0] / step**2, 1e-2)
    by_rate = (total(0.05 + step) - total(0.05 - step)) / (2 * step)
    np.testing.assert_allclose(mx.grad(loss)(mx.array(0.05), x), by_rate, atol=1e-3)


@pytest.mark.heavy
def test_many_calls_in_one_eval_are_not_inlined():
    compiled = mx.compile(lambda x: chain(chain(x, 0.001), -0.001) + 0.001)
    x, expected = mx.array(START), START
    for _ in range(250):
        x = compiled(x)
        expected = chain(chain(expected, 0.001, np), -0.001, np) + 0.001
    np.testing.assert_allclose(x, expected, atol=1e-3)


@pytest.mark.heavy
@pytest.mark.usefixtures("no_garbage")
def test_it_is_foreseen_and_fitted():
    @mx.compile
    def total(a, b):
        return mx.cumsum(chain(a, 0.05)[:, None] * b, 1).sum(1)

    a, b = mx.linspace(0, 1, 4096), mx.ones(2048) / 2048
    mx.eval(a, b)
    mx.synchronize()
    result = total(a, b)
    predicted = memory.predict(result).peak
    memory.reset_peak_memory()
    mx.eval(result)
    assert memory.peak_memory() == predicted
    with memory.limit(memory.active_memory() + (20 << 20)):
        fitted = total(a, b)
        mx.eval(fitted)
    np.testing.assert_allclose(fitted, chain(np.array(a), 0.05, np) * 2049 / 2, 1e-3)


def test_it_exports(tmp_path):
    path, compiled = str(tmp_path / "chain.function"), mx.compile(chain)
    x = mx.array(START)
    mx.export_function(path, lambda x: compiled(x, 0.05), x)
    result = mx.import_function(path)(x)[0]
    assert node_count(result) < 8
    close(result, chain(START, 0.05, np))
