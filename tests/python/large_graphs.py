"""Seeded random graphs whose inputs and results are small, and whose other values are large.

python tests/python/large_graphs.py 200    counts those that run under 4 times the small arrays
"""

import collections
import random
import re
import sys

import numpy as np

import ferrule
import ferrule.core as mx
from ferrule import memory, nn
from pressure import room, unit


class Graph:
    """Every large value is a matrix of the same shape."""

    def __init__(self, seed):
        self.seed = seed
        draw = np.random.default_rng(seed)
        self.rows = int(draw.choice([1536, 1728, 2000])) * unit()
        self.columns = int(draw.choice([768, 960, 1024]))
        self.inputs = [
            mx.array(draw.integers(-8, 9, (count, 72), np.int32).astype(np.float32) / 16)
            for count in (self.rows, self.columns * unit())
        ]
        mx.eval(self.inputs)

    def results(self):
        self.random = random.Random(self.seed)
        if self.random.random() < 0.25:
            return [mx.grad(lambda x: sum(r.mean() for r in self.build(x, SMOOTH)))(self.inputs[0])]
        return self.build(self.inputs[0], SMOOTH + ROUGH)

    def build(self, x, steps):
        self.x, self.y = x, self.inputs[1][: self.columns]
        self.values = [self.random.choice(SOURCES)(self)]
        for _ in range(self.random.randint(1, 6)):
            self.values.append(self.random.choice(steps)(self, self.values[-1]))
        ends = [self.values[-1], self.other()][: self.random.randint(1, 2)]
        sinks = SMOOTH_SINKS if steps is SMOOTH else SMOOTH_SINKS + ROUGH_SINKS
        results = [self.random.choice(sinks)(self, value) for value in ends]
        if self.random.random() < 0.8:  # Otherwise they are all held.
            self.values = []
        return results

    def other(self):
        return self.random.choice(self.values)

    def axis(self):
        return self.random.randrange(2)

    def indices(self, count, bound):
        return (mx.arange(count) * 7919 + self.random.randrange(bound)) % bound


def image(a):
    return a.reshape(1, a.shape[0], -1, 8)


def convolved(g, a):
    return mx.conv2d(image(a), g.y[:8].reshape(8, 3, 3, 8) / 4, padding=1).reshape(a.shape)


def pooled(g, a):
    pool = g.random.choice([nn.MaxPool2d, nn.AvgPool2d])
    if g.axis():
        return pool(3, 1, 1)(image(a)).reshape(a.shape)
    return nn.Upsample(2)(pool(2)(image(a))).reshape(a.shape)


def solved(g, a):
    blocks = mx.tanh(a).reshape(-1, 8, 8)
    return mx.linalg.solve(blocks + 9 * mx.eye(8), blocks).reshape(a.shape)


def attended(g, a):
    heads = a.reshape(-1, 2, a.shape[1] // 16, 8)
    attention = mx.fast.scaled_dot_product_attention
    turned = mx.fast.rope(heads, 8, traditional=False, base=1e4, scale=1, offset=0)
    return attention(turned, heads, heads, scale=0.1, mask="causal").reshape(a.shape)


def recurrent(g, a):
    def turn(state, row):
        state = mx.tanh(state / 2 + row)
        return state, state

    return mx.scan(turn, mx.zeros(a.shape[1]), a, reverse=bool(g.axis()))[1]


def updated(g, a):
    a = a + 0
    a[100:700:2, 8:] = g.other()[:300, 8:]
    return a


def spectrum(g, a):
    axis = g.axis()
    return mx.fft.irfft(mx.fft.rfft(a, axis=axis) * (0.5 + 0.5j), axis=axis)


SOURCES = [
    lambda g: g.x @ g.y.T,
    lambda g: g.x[:, :1] * g.y[:, 0] + g.y[:, 1],
    lambda g: ((g.x[:, None, :3] - g.y[:, :3]) ** 2).sum(-1),
    lambda g: g.x[:, g.indices(g.columns, 72)],
    lambda g: mx.random.normal((g.rows, g.columns), key=mx.random.key(g.seed)) + g.x[:, :1],
]
SMOOTH = [
    lambda g, a: mx.tanh(a) + g.other(),
    lambda g, a: mx.sin(a * g.other()),
    lambda g, a: mx.softmax(a, g.axis()) * 100,
    lambda g, a: (a - a.mean(0)) * mx.rsqrt(a.var(0) + 1),
    lambda g, a: a / (1 + mx.abs(a).mean()),
    lambda g, a: mx.fast.layer_norm(a, None, None, 0.1),
    lambda g, a: mx.cumsum(a, g.axis(), reverse=bool(g.axis()), inclusive=bool(g.axis())) / 100,
    lambda g, a: (a @ g.y[:, :16]) @ g.y[:, :16].T / 64,
    lambda g, a: g.x[:, :16] @ (g.x[:, :16].T @ a) / 64,
    lambda g, a: mx.roll(a, g.random.choice([1, 500]), g.axis()),
    lambda g, a: a[::-1] + g.other(),
    lambda g, a: mx.pad(a[1:] - a[:-1], [(1, 0), (0, 0)]),
    lambda g, a: mx.concatenate([mx.tanh(part) for part in mx.split(a, 2, 1)[::-1]], 1),
    lambda g, a: a.reshape(4, -1, a.shape[1]).swapaxes(0, 1).reshape(a.shape),
    lambda g, a: a[:, g.indices(g.columns, g.columns)],
    lambda g, a: mx.zeros_like(a).at[:, g.indices(g.columns, 500)].add(a),
    convolved,
    pooled,
    solved,
    attended,
    recurrent,
    updated,
    spectrum,
]
ROUGH = [
    lambda g, a: mx.sort(a, g.axis()),
    lambda g, a: mx.cummax(a, g.axis()),
    lambda g, a: a[g.indices(g.rows, g.rows)],
    lambda g, a: mx.where(mx.tri(*a.shape, dtype=mx.bool_), a, g.other()),
    lambda g, a: mx.dequantize(*mx.quantize(g.y[:, :64], bits=8), bits=8)[:, 0] + a,
]
SMOOTH_SINKS = [
    lambda g, a: (a * a).mean(g.axis()),
    lambda g, a: mx.logsumexp(a, g.axis()),
    lambda g, a: a.std(),
    lambda g, a: a @ g.y[:, :8],
    lambda g, a: a.T @ g.x[:, :8],
    lambda g, a: mx.zeros((16, g.columns)).at[g.indices(g.rows, 16)].add(a),
    lambda g, a: mx.tanh(a[-1]),
]
ROUGH_SINKS = [
    lambda g, a: a.max(g.axis()),
    lambda g, a: a.reshape(-1)[a.argmax()],
    lambda g, a: mx.sort(a, g.axis())[:4, :4] + 0,
    lambda g, a: mx.diagonal(a) + 0,
    lambda g, a: a[g.indices(16, g.rows)],
]


def refusal_of(seed, has_values=True):
    """None if the graph runs under four times its inputs and results, with the right values."""
    graph = Graph(seed)
    results = graph.results()
    inputs, outputs = (sum(a.nbytes for a in arrays) for arrays in (graph.inputs, results))
    try:
        with room(3 * inputs + 4 * outputs):
            mx.eval(results)
    except ferrule.OutOfMemory as error:
        return str(error)
    for found, expected in zip(results, graph.results(), strict=True) if has_values else ():
        expected = np.array(expected)
        # A maximum that moves by a rounding sends its gradient elsewhere.
        wrong = ~np.isclose(found, expected, 1e-3, 1e-3 * np.abs(expected).max() + 1e-6)
        assert wrong.mean() <= 0.01, f"seed {seed}"
    return None


def main(seeds):
    causes = collections.Counter()
    for seed in seeds:
        if message := refusal_of(seed):
            print(seed, message[message.find("The op that") :], flush=True)
        cause = re.search("results take|by itself|Beside it wait|$", message or "")[0]
        causes[cause or ("ran" if message is None else "no cause")] += 1
        memory.clear_cache()
    print(dict(causes))


if __name__ == "__main__":
    main(range(*map(int, sys.argv[1:])))
