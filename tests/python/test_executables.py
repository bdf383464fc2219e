"""An eval that comes again runs the launches of an earlier one, with the same results."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from ferrule import faults, memory, nn, optimizers

pytestmark = pytest.mark.usefixtures("device")
WARM_UP = 6


class Counting:
    """How the counters rise within a `with`."""

    def __enter__(self):
        self.before = ferrule.counters()
        return self

    def __exit__(self, *_):
        after = ferrule.counters()
        self.hits = after.executable_hits - self.before.executable_hits
        self.bound = after.steps_bound - self.before.steps_bound
        self.copies = after.update_copies - self.before.update_copies


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def evaluated(values):
    array = mx.array(values)
    mx.eval(array)
    return array


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def test_a_steady_eval_binds_nothing():
    w = evaluated(normal(0, 8, 8))

    def check(seed):
        x = normal(seed, 4, 8)
        y = mx.softmax(mx.fast.rms_norm(evaluated(x), None, 1e-5) @ w, -1)
        expected = np.exp(rms_norm(x) @ normal(0, 8, 8))
        np.testing.assert_allclose(y, expected / expected.sum(-1, keepdims=True), 1e-4, 1e-6)

    for seed in range(WARM_UP):
        check(seed)
    with Counting() as counts:
        for seed in range(3):
            check(seed)
    assert (counts.hits, counts.bound) == (3, 0)


def test_a_growing_context_binds_only_what_changed_and_only_in_one_layer():
    layers, width = 6, 8
    weights = [evaluated(normal(i, width, width) / 3) for i in range(layers)]
    caches = [evaluated(np.zeros((32, width), np.float32)) for _ in range(layers)]
    rows = np.zeros((layers, 32, width), np.float32)

    def step(position):
        expected = normal(position, 1, width)
        x = evaluated(expected)
        for i in range(layers):
            caches[i][position : position + 1] = mx.fast.rms_norm(x, None, 1e-5) @ weights[i]
            x = x + mx.cumsum(caches[i][: position + 1].max(0, keepdims=True) @ weights[i], 1) / 4
            w = normal(i, width, width) / 3
            rows[i, position] = rms_norm(expected) @ w
            expected = (
                expected + np.cumsum(rows[i, : position + 1].max(0, keepdims=True) @ w, 1) / 4
            )
        np.testing.assert_allclose(x, expected, 1e-3, 1e-4)

    for position in range(10):
        step(position)
    with Counting() as counts:
        for position in range(10, 20):
            step(position)
    assert (counts.hits, counts.copies) == (10, 0)
    assert 10 <= counts.bound <= 10 * layers


@pytest.mark.parametrize("compiled", [False, True])
def test_scalars_sizes_and_layouts_may_change(compiled):
    def function(x, scale):
        return mx.tanh(x * scale) + x * x

    function = mx.compile(function, shapeless=True) if compiled else function
    for turn in range(40):
        values = normal(turn, 6, 9)
        part = np.s_[turn // 10 :, turn // 20 :: 1 + turn // 30]
        result = function(evaluated(values)[part], mx.array(turn / 7)) + turn % 3
        expected = np.tanh(values[part] * turn / 7) + values[part] ** 2 + turn % 3
        np.testing.assert_allclose(result, expected, 1e-5, 1e-6)


def test_a_scalar_that_a_formula_folds_is_not_reused():
    for turn in range(20):
        eps = 1e-5 if turn < 10 else 3.0
        result = mx.fast.rms_norm(mx.full((4,), 1.0 + turn // 5, mx.float16), None, eps)
        value = 1.0 + turn // 5
        np.testing.assert_allclose(result, value / np.sqrt(value**2 + eps), 1e-3)


def test_an_input_is_overwritten_only_while_nothing_else_has_it():
    for turn in range(16):
        x = evaluated(np.arange(5000.0, dtype=np.float32))
        kept = x if turn % 5 == 4 else None
        y = mx.abs(x) * 3 - 1
        del x
        np.testing.assert_array_equal(y, np.arange(5000) * 3 - 1)
        assert kept is None or np.array_equal(kept, np.arange(5000))


def chain(xp, x):
    """Several stages, which overwrite the input and leave a value on the way."""
    for turn in range(40):
        x = xp.cumsum(x * 3 + turn) % 11
        if turn == 5:
            early = x
    return early, x


@pytest.mark.parametrize("nth", [1, 2, 3, 4])
def test_a_refused_eval_can_be_tried_again(nth):
    start = np.arange(600, dtype=np.int32)
    for _ in range(2 * WARM_UP):
        mx.eval(chain(mx, evaluated(start)))
    results = chain(mx, evaluated(start))
    faults.inject("allocation", nth, 1000)
    with Counting() as counts, contextlib.suppress(ferrule.OutOfMemory):
        mx.eval(results)
    faults.clear()
    assert counts.hits == 1
    np.testing.assert_array_equal(results, chain(np, start))


@pytest.mark.heavy
@pytest.mark.usefixtures("no_garbage")
def test_it_keeps_no_memory_and_has_the_predicted_peak():
    mx.synchronize()
    baseline = memory.active_memory()
    for _ in range(2 * WARM_UP):
        x = evaluated(normal(0, 64, 1024))
        for _ in range(12):
            x = mx.cumsum(mx.fast.layer_norm(x, None, None, 1e-5), 0)
        mx.synchronize()
        predicted = memory.predict(x).peak
        memory.reset_peak_memory()
        with Counting() as counts:
            mx.eval(x)
        assert memory.peak_memory() == predicted
        del x
        assert memory.active_memory() == baseline
    assert counts.hits == 1


@pytest.mark.usefixtures("no_garbage")
def test_it_runs_under_a_limit_that_its_plan_just_fits():
    mx.synchronize()
    start = np.arange(600, dtype=np.int32)
    with memory.limit(memory.active_memory() + (40 << 20)):
        for _ in range(2 * WARM_UP):
            with Counting() as counts:
                result = chain(mx, evaluated(start) + 1)[1]
                np.testing.assert_array_equal(result, chain(np, start + 1)[1])
    assert counts.hits == 1


@pytest.mark.parametrize("thickness", [1, 3])
def test_an_update_at_an_offset_in_an_array_is_one_launch(thickness):
    cache, expected = evaluated(np.zeros((2, 8, 4), np.float32)), np.zeros((2, 8, 4))
    for position in [0, 3, -thickness]:
        row, start = evaluated(normal(7, 2, thickness, 4)), evaluated(np.array([position, 0]))[:1]
        mx.synchronize()
        before = ferrule.counters().dispatches
        mx.eval(cache := mx.slice_update(cache, row, start, [1]))
        mx.synchronize()
        launches = ferrule.counters().dispatches - before
        expected[:, position + np.arange(thickness)] = normal(7, 2, thickness, 4)
        np.testing.assert_array_equal(cache.tolist(), expected)
    assert launches == 1


def test_a_bad_index_is_still_found():
    table = evaluated(np.arange(10, dtype=np.int32))
    for turn in range(2 * WARM_UP):
        result = table[evaluated(np.array([1, turn % 10, 3 if turn != 9 else 77]))] + 1
        if turn == 9:
            with pytest.raises(IndexError, match="77"):
                mx.eval(result)
        else:
            assert result.tolist() == [2, turn % 10 + 1, 4]


def test_threads_with_one_graph_get_their_own_results(device):
    def work(seed):
        with mx.stream(device):
            for turn in range(10):
                x = normal(seed * 10 + turn, 3, 5)
                result = mx.fast.rms_norm(mx.array(x), None, 1e-5) * seed
                np.testing.assert_allclose(result, rms_norm(x) * seed, 1e-5)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@pytest.mark.heavy
def test_an_optimizer_follows_its_rate_and_its_settings():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(5)))
    optimizer = optimizers.SGD(0.1, momentum=0.5)
    expected, velocity = np.array(model.layers[4].weight), 0
    for turn in range(14):
        optimizer.learning_rate = rate = 0.1 + turn / 100
        optimizer.momentum = momentum = 0.5 if turn < 10 else 0.25
        optimizer.update(model, model.parameters())
        mx.eval(model.parameters(), optimizer.state)
        velocity = momentum * velocity + expected
        expected = expected - rate * velocity
        np.testing.assert_allclose(model.layers[4].weight, expected, 1e-4, 1e-7)


@pytest.mark.heavy
def test_an_expected_graph_may_be_joined_or_held_otherwise():
    a, b = evaluated(normal(0, 4, 4)), evaluated(normal(1, 4, 4))
    x, y = normal(0, 4, 4), normal(1, 4, 4)

    def usual():
        mx.eval((mx.exp(a) - mx.exp(b)).T.sum(0))

    def held():
        first = mx.exp(a)
        mx.eval((first - mx.exp(b)).T.sum(0))
        return first

    def shared():
        both = mx.exp(a)
        result = (both - both).T.sum(0)
        del both
        return result

    others = [
        (held, np.exp(x)),
        (shared, np.zeros(4)),
        (lambda: (mx.exp(a) - mx.exp(a)).T.sum(0), np.zeros(4)),
        (lambda: (mx.exp(b) - mx.exp(a)).T.sum(0), (np.exp(y) - np.exp(x)).sum(1)),
        (lambda: (mx.exp(a) - mx.exp(b)).T.sum(1), (np.exp(x) - np.exp(y)).sum(0)),
        (lambda: (mx.exp(a) - mx.exp(b[:1])).T.sum(0), (np.exp(x) - np.exp(y[:1])).sum(1)),
    ]
    for other, expected in others:
        for _ in range(WARM_UP):
            usual()
        np.testing.assert_allclose(other(), expected, 1e-5, 1e-5)


@pytest.mark.heavy
def test_sizes_that_change_under_a_formula_still_get_an_executable():
    w = evaluated(normal(0, 8, 8))

    def check(rows):
        x = normal(rows, rows, 8)
        y = mx.fast.rms_norm(evaluated(x), None, 1e-5).sum(0, keepdims=True) @ w
        y = mx.cumsum(mx.cumsum(y, 1) @ w, 1)
        expected = np.cumsum(rms_norm(x).sum(0) @ normal(0, 8, 8)) @ normal(0, 8, 8)
        np.testing.assert_allclose(y[0], np.cumsum(expected), 1e-3, 1e-3)

    for rows in range(3, 3 + 2 * WARM_UP):
        check(rows)
    with Counting() as counts:
        for rows in range(20, 23):
            check(rows)
    assert counts.hits == 3
