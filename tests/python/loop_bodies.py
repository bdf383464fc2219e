"""Bodies of loops, written for both NumPy and ferrule, which come as `xp`.

Each gives its first state, its sequences and its step, for a number of rows and of turns.
"""

import numpy as np

import ferrule.core as mx
from ferrule.utils import tree_flatten

BODIES = {}


def body(make):
    BODIES[make.__name__] = make
    return make


def normal(xp, seed, *shape):
    return xp.array(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def integers(xp, seed, below, *shape):
    return xp.array(np.random.default_rng(seed).integers(0, below, shape).astype(np.int32))


def added_at(xp, table, places, values):
    if xp is mx:
        return table.at[places].add(values)
    table = table.copy()
    np.add.at(table, places, values)
    return table


@body
def oscillators(xp, rows, turns):
    stiffness = xp.abs(normal(xp, 0, rows, 1))

    def step(state, push):
        x, v, t = state
        v = v - 0.1 * stiffness * xp.sin(x) + 0.01 * push * xp.cos(t)
        return (x + 0.1 * v, v, t + 0.1), (x, (v * v).sum(-1), t)

    first = normal(xp, 1, rows, 5), normal(xp, 2, rows, 5), normal(xp, 3, 1)
    return first, normal(xp, 4, turns, 5), step


@body
def lorenz(xp, rows, turns):
    def slope(s):
        x, y, z = s[:, 0], s[:, 1], s[:, 2]
        return xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 2.5 * z], axis=1)

    def step(s, dt):
        return s + dt * slope(s + 0.5 * dt * slope(s)), s[:, ::-1]

    return normal(xp, 0, rows, 3), 0.002 * xp.abs(normal(xp, 1, turns)), step


@body
def recurrence(xp, rows, turns):
    w, u, b = normal(xp, 0, 40, 20) / 8, normal(xp, 1, 7, 40) / 4, normal(xp, 2, 40)

    def step(state, x):
        h, c = state
        gates = xp.tanh(h @ w.T + x @ u + b)
        c = c * gates[:, :20] + gates[:, 20:]
        h = xp.tanh(c)
        return (h, c), h

    return (normal(xp, 3, rows, 20), normal(xp, 4, rows, 20)), normal(xp, 5, turns, rows, 7), step


@body
def regression(xp, rows, turns):
    data = normal(xp, 0, 300, 6)

    def step(w, _):
        chances = 1 / (1 + xp.exp(w @ data.T))
        return w + 0.002 * (chances @ data - w), chances.max(1)

    return normal(xp, 1, rows, 6), normal(xp, 2, turns), step


@body
def delta_rule(xp, rows, turns):
    def step(state, item):
        k, v = item[..., :33], item[..., 33:]
        recalled = (state * k[..., None, :]).sum(-1)
        state = 0.9 * state + 0.02 * k[..., None, :] * (v - recalled)[..., None]
        return state, (state * k[..., None, :]).sum(-1)

    return normal(xp, 0, rows, 2, 3, 33), normal(xp, 1, turns, rows, 2, 36), step


@body
def conjugate_gradients(xp, rows, turns):
    a = normal(xp, 0, 70, 70) / 8
    a = a @ a.T + xp.eye(70, dtype=xp.float32)

    def step(state, _):
        x, r, p = state
        ap, square = a @ p, (r * r).sum()
        rate = 0.5 * square / (p * ap).sum()
        r = r - rate * ap
        return (x + rate * p, r, r + 0.1 * (r * r).sum() / square * p), square

    b = normal(xp, 1, 70)
    return (xp.zeros_like(b), b, b), normal(xp, 2, turns), step


@body
def agents(xp, rows, turns):
    moves, each = integers(xp, 0, 6, 6, 3), xp.arange(rows)

    def step(state, luck):
        place, worth = state
        scores = worth[each, place] + luck
        choice = scores.argmax(-1).astype(xp.int32)
        worth = added_at(xp, worth, (each, place, choice), 0.25 * (place % 3).astype(xp.float32))
        return (moves[place, choice], worth), (choice, xp.cumsum(scores, axis=1))

    first = integers(xp, 1, 6, rows), normal(xp, 2, rows, 6, 3)
    return first, normal(xp, 3, turns, rows, 3), step


@body
def diffusion(xp, rows, turns):
    def step(state, heat):
        u, older = state
        around = u[:, :-2] + u[:, 2:] + xp.roll(u, 1, axis=0)[:, 1:-1]
        warmed = 1 * u
        warmed[:, 1:-1] = 0.25 * (around + older[:, 1:-1]) + heat
        return (warmed, u), u.mean(0)

    return (normal(xp, 0, rows, 9), normal(xp, 1, rows, 9)), normal(xp, 2, turns, 7), step


def in_python(xp, first, sequence, step, reverse=False):
    """As `scan` gives it."""
    state, rows = first, []
    turns = range(sequence.shape[0])
    for turn in reversed(turns) if reverse else turns:
        state, row = step(state, sequence[turn])
        rows.append(row if isinstance(row, tuple) else (row,))
    stacks = [xp.stack(parts[::-1] if reverse else parts) for parts in zip(*rows, strict=True)]
    return state, stacks


def assert_close(got, want, tolerance=2e-4):
    got, want = ([leaf for _, leaf in tree_flatten([tree])] for tree in (got, want))
    mx.eval(got)
    for found, wanted in zip(got, want, strict=True):
        assert found.shape == np.shape(wanted)
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
