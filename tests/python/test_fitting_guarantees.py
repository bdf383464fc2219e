"""What fitting promises: any kind of node, every limit, true advice, and no second search."""

import re

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from ferrule import memory, utils
from large_graphs import refusal_of
from pressure import MIB, counting, peak_of, room, settle, unit
from trained_networks import Recurrent, Training, UNet, ViT

pytestmark = [pytest.mark.usefixtures("device", "no_garbage"), pytest.mark.heavy]


def normal(*shape):
    values = np.random.default_rng(shape[0]).standard_normal(shape, np.float32)
    array = mx.array(values)
    mx.eval(array)
    return values, array


def assert_close(found, expected):
    expected = np.array(expected)
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max() + 1e-6)


def refusal(*arrays):
    with pytest.raises(ferrule.OutOfMemory) as caught:
        mx.eval(arrays)
    return str(caught.value)


NETWORKS = {
    "one image": lambda: Training(lambda: UNet(4, 2, False), (1, 384 * unit(), 128, 3)),
    "BatchNorm": lambda: Training(lambda: UNet(8, 1, True), (16 * unit(), 64, 64, 3)),
    "LSTM": lambda: Training(lambda: Recurrent(16, 2), (16 * unit(), 384, 16)),
    "ViT": lambda: Training(lambda: ViT(32, 2, 64), (32 * unit(), 64, 64, 3)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_trains_down_to_a_quarter(name, device):
    training = NETWORKS[name]()
    free = training.gradients()
    peak = peak_of(free, training.model.state)
    for share in (0.97, 0.5, 0.25):
        if (name, share) == ("BatchNorm", 0.25) and device == mx.gpu:
            pytest.xfail("on CUDA the search finds a fit only down to a third")
        found = training.gradients()
        with room(peak * share):
            mx.eval(found, training.model.state)
        pairs = zip(utils.tree_flatten(found), utils.tree_flatten(free), strict=True)
        assert_close(*np.hstack([np.reshape([a, b], (2, -1)) for (_, a), (_, b) in pairs]))


@pytest.mark.parametrize("seed", range(2, 6))
def test_a_random_graph_runs_under_four_times_its_inputs_and_results(seed):
    assert refusal_of(seed) is None


ACROSS_THE_CHUNKS = {
    "cumsum": lambda xp, a: xp.abs(xp.cumsum(a)).max(),
    "argmin": lambda xp, a: xp.argmin(xp.cumsum(a > 0) % 1000),
    "smallest": lambda xp, a: xp.sort(a)[:5] + 0,
    "picks": lambda xp, a: xp.cumsum(a)[xp.array([-1, 0, 1_234_567])],
    "reversed": lambda xp, a: (a[::-1] * xp.cumsum(a > 0)).max(),
    "halves": lambda xp, a: xp.cumsum(a[: a.size // 2] > a[a.size // 2 :])[-1] + 0,
}


@pytest.mark.parametrize("function", ACROSS_THE_CHUNKS.values(), ids=ACROSS_THE_CHUNKS)
def test_an_op_goes_along_a_vector_that_never_exists(function):
    (a, x), (b, y) = normal(2000 * unit(), 4), normal(4, 1000)
    result = function(mx, (x @ y).reshape(-1))
    with room(2 * MIB * unit()):
        mx.eval(result)
    assert_close(result, function(np, (a.astype(np.float64) @ b).reshape(-1)))


def test_many_chunks_are_the_turns_of_a_loop(device):
    (a, x), (b, y) = normal(6001 * unit(), 4), normal(4, 2048)
    results = [mx.sort(x @ y, 1).max(axis) for axis in (0, 1)]
    steps = ferrule.counters().steps_bound
    with room(MIB * unit() ** 1.4):
        mx.eval(results)
    if device == mx.cpu:  # There are more chunks than that. A GPU's are cut in two rounds.
        assert ferrule.counters().steps_bound - steps < 48
    for axis, found in enumerate(results):
        assert_close(found, np.sort(a @ b, 1).max(axis))


def test_a_repeated_eval_gets_an_executable_and_gives_it_up_when_there_is_room():
    (a, x), (b, y) = normal(2048 * unit(), 4), normal(4, 1024)

    def run(start, scale):
        with counting() as rises:
            found = np.array(mx.cumsum(x[start : start + 2000 * unit()] @ y * scale, 1).max(1))
        assert_close(found, np.cumsum(a[start : start + 2000 * unit()] @ b * scale, 1).max(1))
        return rises["evals_fitted"]

    with room(3 * MIB * unit()):
        hits = ferrule.counters().executable_hits
        assert [run(0, 2.0) for _ in range(4)] == [1] * 4
        assert ferrule.counters().executable_hits > hits
        assert [run(start, start + 0.5) for start in (4, 8, 9)] == [1] * 3
    assert run(0, 2.0) == 0


@pytest.mark.parametrize("each_layer", [False, True])
def test_a_function_may_evaluate_inside_grad(each_layer):
    _, x = normal(4096 * unit(), 16)
    _, w = normal(16, 256)

    def loss(w):
        h = x
        for _ in range(6):
            h = h + mx.tanh(h @ w) @ w.T / 256
            if each_layer:
                mx.eval(h)
        value = (h * h).mean()
        assert value.item() > 0
        return value

    expected = np.array(mx.grad(loss)(w))
    with room(10 * MIB * unit()):
        assert_close(mx.grad(loss)(w), expected)


def test_success_is_monotonic_and_the_advice_is_near_the_least():
    _, x = normal(1024 * unit(), 8)
    spectrum = mx.fft.rfft(mx.tanh(x @ x[:128].T).reshape(-1))
    result = mx.cumsum(mx.abs(spectrum[:1024, None] * x[:1024, 0]), 1).sum(0)
    del spectrum
    used = settle()
    with room(0.1 * MIB):
        least = int(re.search(r"\((\d+) bytes\) on .* would do", refusal(result))[1])
    verdicts = []
    for limit in np.geomspace(least / 1.1, used + 8 * MIB * unit(), 12):
        with memory.limit(int(limit)):
            verdicts.append(memory.predict(result).fits)
    assert not verdicts[0]
    assert verdicts == sorted(verdicts)
    with memory.limit(least):
        mx.eval(result)


def test_a_refusal_names_its_cause_and_runs_nothing():
    _, x = normal(2048 * unit(), 1)
    wide = (x * x[:1024].T).reshape(-1)
    with room(5 * MIB * unit()), counting() as rises:
        assert re.search("its results take .* with spilling on", refusal(wide + 1))
        message = refusal(mx.abs(mx.fft.fft(wide)).max())
    assert re.search("fft giving .* cannot be cut into smaller chunks", message)
    assert "spill" not in message
    assert rises["stages"] == 0


LARGER_THAN_THE_LIMIT = {
    "a map": lambda xp, a: xp.tanh(a),
    "a transpose": lambda xp, a: a.T.reshape(-1),
    "sort": lambda xp, a: xp.sort(a.reshape(-1)),
    "argsort": lambda xp, a: xp.argsort(xp.round(a.reshape(-1)), **STABLE.get(xp, {})),
}
STABLE = {np: {"kind": "stable"}}


@pytest.mark.parametrize("function", LARGER_THAN_THE_LIMIT.values(), ids=LARGER_THAN_THE_LIMIT)
def test_with_spilling_an_array_may_be_larger_than_the_limit(function, tmp_path):
    values = np.random.default_rng(0).standard_normal((3000 * unit(), 500), np.float32)
    np.save(tmp_path / "a.npy", values)
    result = function(mx, mx.load(tmp_path / "a.npy"))
    previous = memory.set_spill(True)
    try:
        with room(4.5 * MIB * unit()):
            assert memory.predict(result).fits
            mx.eval(result)
    finally:
        memory.set_spill(previous)
    np.testing.assert_allclose(result, function(np, values), rtol=1e-6)
