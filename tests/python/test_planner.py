"""What `eval` fuses, remembers, overwrites and holds."""

import contextlib
import gc

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from arrays import assert_matches
from ferrule import memory

MIB = 1 << 20


def evaluated(*shape, seed=0):
    array = mx.array(np.random.default_rng(seed).standard_normal(shape, np.float32))
    mx.eval(array)
    return array


def count(name, *arrays):
    """How much a counter rises while the arrays are evaluated."""
    before = getattr(ferrule.counters(), name)
    mx.eval(arrays)
    return getattr(ferrule.counters(), name) - before


@contextlib.contextmanager
def peak_within(size_bytes):
    gc.collect()
    mx.synchronize()
    memory.reset_peak_memory()
    before = memory.active_memory()
    yield
    assert memory.peak_memory() - before <= size_bytes


def softmax(xp, x):
    e = xp.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(xp, x):
    d = x - x.mean(axis=-1, keepdims=True)
    return d / xp.sqrt((d * d).mean(axis=-1, keepdims=True) + 1e-5) * x[0, 0] + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: 0.5 * x * (1 + xp.tanh(0.79788456 * (x + 0.044715 * x * x * x))),
        softmax,
        layer_norm,
        lambda xp, x: xp.sqrt((x * x).sum(axis=(1, 2))) + 1,
        lambda xp, x: xp.abs(x).max(axis=0) * x.sum(axis=0),
        lambda xp, x: (x + x[0]).transpose(2, 0, 1)[::-1] * 2,
        lambda xp, x: xp.exp(x).reshape(24, 4, 8) + 1,
        lambda xp, x: xp.where(xp.arange(32)[None] <= xp.arange(6)[:, None], x[0], -1),
    ],
    ids=["gelu", "softmax", "layer_norm", "norm", "columns", "views", "reshape", "mask"],
)
def test_one_kernel_is_enough(device, function):
    x = evaluated(4, 6, 32)
    result = function(mx, x)
    assert count("dispatches", result) == 1
    expected = function(np, np.array(x).astype(np.float64))
    np.testing.assert_allclose(np.array(result), expected, rtol=1e-4, atol=1e-5)


def test_a_held_value_is_one_more_output_and_is_not_computed_again(device):
    x = evaluated(8, 64)
    held = mx.exp(x)
    assert count("dispatches", held / held.sum(axis=-1, keepdims=True)) == 1
    assert count("dispatches", held) == 0
    np.testing.assert_allclose(np.array(held), np.exp(np.array(x)), rtol=1e-6)


@pytest.mark.parametrize("order", [1, -1])
def test_outputs_that_share_a_value_share_a_kernel_and_do_not_store_it(device, order):
    """An optimizer's step, with a narrow state."""
    p, g, m, v = (evaluated(256, 1024, seed=seed).astype(mx.float16) for seed in range(4))
    mx.eval(p, g, m, v)

    def step(xp, p, g, m, v):
        p, g, m, v = (x.astype(xp.float32) for x in (p, g, m, v))
        m, v = 0.5 * m + g, 0.5 * xp.abs(v) + g * g
        return [x.astype(xp.float16) for x in (p - m / (v + 1), m, v)][::order]

    results = step(mx, p, g, m, v)
    with peak_within(3 * p.nbytes):
        assert count("dispatches", results) == 1
    for ours, theirs in zip(results, step(np, *map(np.array, (p, g, m, v))), strict=True):
        np.testing.assert_allclose(np.array(ours), theirs, rtol=2e-3)


def test_many_outputs_of_shared_values_are_right(device):
    rng = np.random.default_rng(0)
    moves = [
        lambda xp, a, b: a + b,
        lambda xp, a, b: a * 3 - b,
        lambda xp, a, b: xp.maximum(a, b.T),
        lambda xp, a, b: a - b[:1],
        lambda xp, a, b: a.astype(xp.int16).astype(xp.int32),
        lambda xp, a, b: a - b.max(axis=1, keepdims=True),
        lambda xp, a, b: xp.sort(a, axis=0),
    ]
    for _ in range(300 if device == mx.cpu else 1):
        theirs = list(rng.integers(-9, 9, (2, 6, 6), np.int32))
        ours = [mx.array(x) for x in theirs]
        for _ in range(rng.integers(4, 24)):
            move = moves[rng.choice(len(moves), p=[0.3, 0.3, 0.1, 0.1, 0.1, 0.05, 0.05])]
            i, j = np.minimum(rng.integers(0, len(ours), 2), rng.integers(0, len(ours), 2))
            ours.append(move(mx, ours[i], ours[j]))
            theirs.append(move(np, theirs[i], theirs[j]))
        wanted = rng.permutation(len(ours))[: len(ours) // 2]
        ours = [ours[i] for i in wanted]
        mx.eval(ours)
        assert [x.tolist() for x in ours] == [theirs[i].tolist() for i in wanted]


def test_equal_subexpressions_are_computed_once_but_equal_values_are_not_assumed(device):
    x = evaluated(8, 8)
    assert count("dispatches", x @ x.T, x @ x.T) == 1
    for a, b in [(2, 2), (2, 3)]:
        np.testing.assert_array_equal(np.array(x * a + x * b), np.array(x) * a + np.array(x) * b)


def test_sizes_offsets_and_scalars_do_not_make_a_new_plan(device):
    x = evaluated(64, 64)

    def step(i):
        return softmax(mx, x[i : 2 * i + 2, : 5 + i] * (0.1 * i)) @ x[: 5 + i]

    mx.eval(step(1))
    assert [count("plans_built", step(i)) for i in range(2, 20)] == [0] * 18


def test_a_failed_guard_selects_another_variant(device):
    def step(columns):
        x = evaluated(3, 8)
        result = x.astype(mx.int16) - evaluated(3, columns).astype(mx.int16).max(1, keepdims=True)
        return count("plans_built", result)

    assert [step(columns) for columns in (8, 9, 8, 10)] == [1, 1, 0, 0]


def test_an_input_that_nothing_else_holds_is_overwritten(device):
    x = evaluated(MIB)
    expected = np.array(x[:5]) * 2 + 1
    with peak_within(0):
        x = x * 2 + 1
        mx.eval(x)
    np.testing.assert_array_equal(np.array(x[:5]), expected)


@pytest.mark.parametrize("hold", [lambda x: x[...], lambda x: x[::-1], lambda x: x + 0])
@pytest.mark.parametrize("early", [False, True])
def test_an_input_that_something_holds_is_not(device, hold, early):
    x = mx.arange(1000) * 2
    mx.eval(x)
    holder = hold(x)
    if early:
        mx.eval(holder)
    x[:500] = 0
    mx.eval(x)
    assert (holder.sum().item(), x.sum().item()) == (999_000, 749_500)


def test_updates_run_in_place_with_the_last_one_still_in_flight(device):
    cache = mx.zeros((4, 1024, 256))
    mx.eval(cache)
    copies = ferrule.counters().update_copies
    with peak_within(MIB):
        for i in range(1, 50):
            cache[:, i] = cache[:, i - 1].max() + 1
            cache[0, i] += 0
            cache[:, 60] = cache[:, 61]
            cache[mx.array([1, 2]), mx.array([0, 0])] = 0
            mx.async_eval(cache[:, : i + 1].sum())
    assert ferrule.counters().update_copies == copies
    assert cache[3, :51, 7].tolist() == [*range(50), 0]


@pytest.mark.heavy
def test_a_long_chain_holds_two_arrays_at_a_time(device):
    x, w = evaluated(16384, 128), mx.eye(128)
    with peak_within(2 * x.nbytes + 5 * MIB):
        y = x
        for _ in range(12):
            y = mx.maximum(y @ w, -10)
        mx.eval(y)
    assert mx.array_equal(x, y).item()


@pytest.mark.heavy
def test_fusion_does_not_hold_every_term_of_a_sum(device):
    x = evaluated(16384, 128)
    with peak_within(6 * x.nbytes + 5 * MIB):
        total = x
        for i in range(20):
            total = x @ (mx.eye(128) * i) + total
        mx.eval(total)
    assert mx.allclose(total, x * 191, atol=1e-4).item()


def test_stages_get_shorter_under_pressure(device):
    arrays = [evaluated(MIB // 4, seed=seed) for seed in range(8)]
    expected = [np.array(array[-3:])[::-1] for array in arrays]
    mx.eval(mx.contiguous(arrays[0][::-1]))
    arrays = [mx.contiguous(array[::-1]) for array in arrays]
    memory.clear_cache()
    stats = memory.stats()
    with memory.limit(stats.active_with_mapped + stats.fragmented + 2 * MIB):
        mx.eval(arrays)
    np.testing.assert_array_equal([np.array(array[:3]) for array in arrays], expected)


@pytest.mark.heavy
def test_growing_buffers_keep_the_cache_small(device):
    gc.collect()
    memory.clear_cache()
    memory.reset_peak_memory()
    idle = memory.active_memory()
    piece = mx.ones((1, 16384))
    buffers, most = [piece] * 8, 0
    for _ in range(300):
        for i in range(8):
            buffers[i] = mx.concatenate([buffers[i], piece * i])
            mx.eval(buffers[i])
            stats = memory.stats()
            most = max(most, stats.active + stats.cache + stats.fragmented - idle)
    assert most <= 1.25 * (memory.peak_memory() - idle)
    assert buffers[7].sum().item() == pytest.approx(16384 * 2101)


def test_deep_graphs_need_no_deep_stack(device):
    def chain(x, depth):
        for _ in range(depth):
            x = x + 1
        return x

    start = mx.array([0.0, 5.0])
    chain(start, 200_000)
    assert chain(start, 100_000).tolist() == [100_000, 100_005]


def test_long_chains_of_views_stay_apart(device):
    rest, total = mx.abs(mx.array(np.arange(41))), 0
    for _ in range(40):
        total, rest = total + rest[0] * rest[1], rest[1:]
    assert total.item() == sum(i * (i + 1) for i in range(40))


def test_ops_of_two_devices_mix_in_one_graph(device):
    x = evaluated(64, 64)
    result = mx.exp(mx.matmul(x + 1, x, stream=mx.cpu) / 64).sum(stream=mx.cpu) * 2
    host = np.array(x).astype(np.float64)
    assert result.item() == pytest.approx(2 * np.exp((host + 1) @ host / 64).sum(), rel=1e-4)


def test_the_same_pending_array_may_be_asked_for_twice(device):
    x = evaluated(10) + 1
    assert count("dispatches", x, x, x[2:], x) == 1


def test_a_value_that_is_the_same_along_a_row_reaches_every_lane(device):
    rows, divisors = np.arange(600.0).reshape(2, 300), np.array([[3], [7]], np.int32)
    assert_matches(mx.array(rows) // mx.array(divisors), rows // divisors)
