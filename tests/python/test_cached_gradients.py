"""A gradient that comes again is one call, with the values of a sweep."""

import numpy as np
import pytest

import ferrule.core as mx

pytestmark = pytest.mark.usefixtures("device")


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def nodes_in(array, tmp_path):
    path = tmp_path / "graph.dot"
    mx.export_to_dot(str(path), array)
    return path.read_text()


def test_what_the_function_captures_may_change(tmp_path):
    for seed in range(4):
        w, x, scale = normal(seed, 3, 5), normal(seed + 9, 5, 7), 0.5 + seed
        data = mx.array(x) if seed < 3 else mx.array(x.T.copy()).T
        gradient = mx.grad(lambda w, x=data, s=scale: mx.sin(s * (w @ x)).sum())(mx.array(w))
        assert ("compiled_call" in nodes_in(gradient, tmp_path)) == (seed in (1, 2))
        np.testing.assert_allclose(gradient, scale * np.cos(scale * (w @ x)) @ x.T, 1e-3, 1e-4)


def test_graphs_that_differ_only_in_an_offset_or_an_edge_are_told_apart():
    x = normal(0, 4)
    y = np.exp(x)
    cases = [
        (lambda x: (mx.exp(x)[:2] * x[:2]).sum(), np.exp(x) * (1 + x) * [1, 1, 0, 0]),
        (lambda x: (mx.exp(x)[2:] * x[2:]).sum(), np.exp(x) * (1 + x) * [0, 0, 1, 1]),
        (lambda x: ((y := mx.exp(x)) * mx.sin(y)).sum(), y * (np.sin(y) + y * np.cos(y))),
        (lambda x: (mx.exp(x) * mx.sin(x)).sum(), np.exp(x) * (np.sin(x) + np.cos(x))),
    ]
    for function, want in cases:
        for _ in range(3):
            np.testing.assert_allclose(mx.grad(function)(mx.array(x)), want, 1e-5, 1e-6)


@pytest.mark.heavy
def test_a_long_graph_with_several_gradients():
    def loss(w, b, unused):
        h = mx.ones((2, 4))
        for _ in range(20):
            h = mx.tanh(h @ w.T + b)
        return (h * h).sum()

    def by_hand(w, b):
        states = [np.ones((2, 4))]
        for _ in range(20):
            states.append(np.tanh(states[-1] @ w.T + b))
        back, dw, db = 2 * states[-1], 0, 0
        for before, after in zip(states[-2::-1], states[:0:-1], strict=True):
            back = back * (1 - after**2)
            dw, db, back = dw + back.T @ before, db + back.sum(0), back @ w
        return (states[-1] ** 2).sum(), dw, db, np.zeros(3)

    differentiate = mx.value_and_grad(loss, (0, 1, 2))
    for seed in range(5):
        w, b = normal(seed, 4, 4) / 3, normal(seed + 9, 4) / 3
        value, gradients = differentiate(mx.array(w), mx.array(b), mx.ones(3))
        for found, want in zip((value, *gradients), by_hand(w, b), strict=True):
            np.testing.assert_allclose(found, want, 1e-3, 1e-5)


def test_it_still_has_a_derivative():
    slope = mx.grad(lambda x: (mx.sin(x) * x).sum())
    x = normal(0, 3)
    for _ in range(3):
        slope(mx.array(x))
        bend = mx.grad(lambda x: slope(x).sum())(mx.array(x))
        np.testing.assert_allclose(bend, 2 * np.cos(x) - x * np.sin(x), 1e-5, 1e-6)
