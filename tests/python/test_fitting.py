"""Work that fits under the limit only once it is chunked or rematerialized."""

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
import ferrule.nn as nn
from ferrule import memory, utils
from pressure import MIB, Transformer, counting, peak_of, room, unit

pytestmark = [pytest.mark.usefixtures("device", "no_garbage"), pytest.mark.heavy]


def points(count, width, seed):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def assert_same_under_a_limit(make, share):
    """With `share` of the memory that it would take."""
    free = make()
    peak = peak_of(free)
    tight = make()
    with room(peak * share), counting() as rises:
        prediction = memory.predict(tight)
        mx.eval(tight)
        assert prediction.fits
        # Partly used pages can make a stage that is foreseen to fit run as two.
        assert 0.98 <= prediction.peak / memory.peak_memory() <= 1.1
    assert rises["evals_fitted"] == 1
    for (name, a), (_, b) in zip(utils.tree_flatten(tight), utils.tree_flatten(free), strict=True):
        np.testing.assert_allclose(
            a, b, atol=2e-5 * max(mx.abs(b).max().item(), 1e-3), err_msg=name
        )


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("holds", [False, True], ids=["dropped", "held"])
def test_a_matrix_of_distances_never_exists_whole(axis, holds):
    x, y = points(3001, 4, 0), points(2003 * unit(), 4, 1)
    distances = ((mx.array(x)[:, None] - mx.array(y)[None]) ** 2).sum(-1)
    nearest = distances.min(axis)
    if not holds:
        del distances
    with room(3 * MIB * unit() ** 1.3):
        mx.eval(nearest)
    expected = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x.astype(np.float64) @ y.T
    np.testing.assert_allclose(nearest, expected.min(axis), atol=1e-5)
    if holds:
        np.testing.assert_allclose(distances, expected, atol=1e-4)


def test_attention_written_by_hand():
    q, k, v = (mx.array(points(2048 * unit(), 16, seed)) for seed in range(3))
    assert_same_under_a_limit(lambda: [(mx.softmax(q @ k.T / 4, -1) ** 2) @ v], 0.2)


def test_fused_attention_with_a_bias_that_is_computed():
    q, k, v = (mx.array(points(2048 * unit(), 16, seed)) for seed in range(3))
    assert_same_under_a_limit(
        lambda: [mx.softmax(q @ k.T / 4 + mx.sin(q[:, :1] * k[:, 0]), -1) @ v], 0.2
    )


def test_a_chain_that_needs_the_whole_of_its_own_result_runs_twice():
    x, w = mx.array(points(4096 * unit(), 8, 0)), mx.array(points(8, 1024, 1))

    def make():
        wide = mx.cumsum(x @ w, 1)
        return [(mx.cumsum(wide / mx.abs(wide).max(), 1) ** 2).mean(1)]

    assert_same_under_a_limit(make, 0.2)


@pytest.mark.parametrize(
    ("layers", "vocabulary", "batch", "share"),
    [(1, 8192, 2, 0.35), (6, 256, 8, 0.4), (8, 256, 1, 0.45), (6, 4096, 1, 0.4), (6, 4096, 3, 0.3)],
    ids=["logits", "a batch", "one sequence", "both", "both in a batch"],
)
def test_a_training_step_gives_the_same_gradients(layers, vocabulary, batch, share):
    model = Transformer(layers, 32 * unit(), vocabulary * unit())
    assert_same_under_a_limit(lambda: model.step(batch, 1536 // batch), share)


@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 1e-4), (mx.bfloat16, 3e-2)])
def test_chunks_of_chunks_add_to_one_sum(dtype, tolerance):
    """Each of the two sequences is cut again. There is no room for a third copy of the gradient."""
    x = mx.array(points(2048, 256, 0).reshape(2, 1024, 256) / 16).astype(dtype)
    table = mx.array(points(4096 * unit(), 256, 1)).astype(dtype)
    mx.eval(x, table)
    gradient = mx.grad(lambda table: mx.logsumexp(x @ table.T, -1).sum())(table)
    with room(table.size * (4 + table.itemsize + 3.9)):
        mx.eval(gradient)
    rows, weights = np.array(x.astype(mx.float32)).reshape(-1, 256), table.astype(mx.float32)
    odds = np.exp(rows @ np.array(weights).T)
    expected = (odds / odds.sum(1, keepdims=True)).T @ rows
    np.testing.assert_allclose(
        gradient.astype(mx.float32), expected, atol=tolerance * expected.max()
    )


def test_convolutions():
    mx.random.seed(0)
    layers = [part for _ in range(6) for part in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh())]
    model, x = nn.Sequential(*layers), mx.random.normal((16 * unit(), 48, 48, 8))
    mx.eval(model.parameters(), x)
    assert_same_under_a_limit(nn.value_and_grad(model, lambda: (model(x) ** 2).mean()), 0.6)


def test_a_loop_plans_once_and_work_that_fits_is_left_alone():
    model = Transformer(4, 32 * unit(), 256)
    with counting() as rises:
        peak = peak_of(model.step(1, 1024))
    assert rises["evals_fitted"] == 0
    with room(peak * 0.6):
        for _ in range(3):
            with counting() as rises:
                mx.eval(model.step(1, 1024))
    assert (rises["evals_fitted"], rises["plans_built"]) == (1, 0)


def test_a_failure_leaves_a_rewritten_graph_whole():
    model = Transformer(4, 32, 2048 * unit())
    expected = model.step(2, 512)
    peak = peak_of(expected)
    for nth in (1, 20, 60):
        found = model.step(2, 512)
        with room(peak * 0.4), pytest.raises(ferrule.OutOfMemory, match="injected"):
            ferrule.faults.inject("allocation", nth=nth, count=10**6)
            try:
                mx.eval(found)
            finally:
                ferrule.faults.clear()
        tables = (result[1]["table"]["weight"] for result in (found, expected))
        np.testing.assert_allclose(*tables, atol=1e-6)
