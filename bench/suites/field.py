"""Ten programs from across the field."""

import numpy as np

from frameworks import Array
from suites.kit import Kit, Ways


def vit_train(kit: Kit) -> Ways:
    """Gradients of a vision transformer whose attention and GELU are written out."""
    layers, batch, length, dim, heads = kit.size((6, 128, 197, 384, 6), (2, 4, 197, 192, 3))
    block = [(dim, 3 * dim), (3 * dim,), (dim, dim), (dim, 4 * dim), (4 * dim,), (4 * dim, dim)]

    def normalized(x: Array) -> Array:
        y = kit.cast(x, kit.single)
        y = y - kit.sum(y, -1) / dim
        return kit.cast(y * kit.rsqrt(kit.sum(y * y, -1) / dim + 1e-5), x.dtype)

    def loss(p: list[Array], x: Array) -> Array:
        for i in range(layers):
            qkv, bias, out, up, shift, down = p[6 * i : 6 * i + 6]
            h = (normalized(x) @ qkv + bias).reshape(batch, length, 3 * heads, -1).swapaxes(1, 2)
            q, k, v = h[:, :heads], h[:, heads : 2 * heads], h[:, 2 * heads :]
            h = kit.softmax(q @ k.swapaxes(2, 3) * 0.125) @ v
            x = x + h.swapaxes(1, 2).reshape(batch, length, dim) @ out
            h = normalized(x) @ up + shift
            x = x + (0.5 * h * (1 + kit.erf(h * 0.70710678))) @ down
        return (kit.cast(x, kit.single) ** 2).sum() / batch

    weights = [kit.normal(*shape, scale=0.03, dtype=kit.half) for shape in layers * block]
    return kit.once(kit.grad(loss), weights, kit.normal(batch, length, dim, dtype=kit.half))


def written_attention(kit: Kit) -> Ways:
    """Attention with a bias for each pair of positions, written out."""
    batch, heads, length = kit.size((4, 16, 2048), (1, 4, 768))

    def attend(q: Array, k: Array, v: Array, bias: Array) -> Array:
        return kit.softmax(q @ k.swapaxes(2, 3) * 0.125 + bias) @ v

    inputs = [kit.normal(batch, heads, length, 64, dtype=kit.half) for _ in range(3)]
    return kit.once(attend, *inputs, kit.normal(heads, length, length, dtype=kit.half))


def unet_blocks(kit: Kit) -> Ways:
    """Residual blocks of a diffusion model: group norm, SiLU and convolution."""
    batch, side, channels = kit.size((8, 64, 320), (1, 32, 128))
    count = side * side * channels // 32

    def activated(x: Array) -> Array:
        y = kit.cast(x, kit.single).reshape(batch, side * side, 32, -1)
        y = y - kit.sum(y, (1, 3)) / count
        y = y * kit.rsqrt(kit.sum(y * y, (1, 3)) / count + 1e-5)
        y = kit.cast(y.reshape(x.shape), x.dtype)
        return y * kit.sigmoid(y)

    def run(x: Array, weights: list[Array], shift: Array) -> Array:
        for i in range(0, len(weights), 2):
            h = kit.conv(activated(x), weights[i]) + shift
            x = x + kit.conv(activated(h), weights[i + 1])
        return x

    x = kit.normal(batch, side, side, channels, dtype=kit.half)
    weights = [kit.normal(channels, 3, 3, channels, scale=0.02, dtype=kit.half) for _ in range(8)]
    return kit.once(run, x, weights, kit.normal(batch, 1, 1, channels, dtype=kit.half))


def lstm_train(kit: Kit) -> Ways:
    """Gradients of an LSTM. PyTorch has a fused layer for it."""
    length, batch, dim = kit.size((128, 64, 512), (48, 16, 128))

    def cell(gates: Array, c: Array) -> tuple[Array, Array]:
        i, f, g, o = (gates[:, k * dim : (k + 1) * dim] for k in range(4))
        c = kit.sigmoid(f) * c + kit.sigmoid(i) * kit.xp.tanh(g)
        return kit.sigmoid(o) * kit.xp.tanh(c), c

    def loss(p: list[Array], x: Array) -> Array:
        return (kit.cast(kit.lstm(cell, x, *p), kit.single) ** 2).sum() / batch

    weights = [kit.normal(4 * dim, dim, scale=0.03, dtype=kit.half) for _ in range(2)]
    x = kit.normal(length, batch, dim, dtype=kit.half)
    return kit.once(kit.grad(loss, has_lstm=True), weights, x)


def graph_network(kit: Kit) -> Ways:
    """Gradients of three rounds of message passing."""
    nodes, edges, dim = kit.size((170_000, 1_200_000, 128), (10_000, 70_000, 64))

    def loss(p: list[Array], x: Array, source: Array, target: Array, weight: Array) -> Array:
        for w in p:
            x = kit.xp.tanh(kit.add_rows(nodes, target, x[source] * weight) @ w)
        return (x * x).sum() / nodes

    weights = [kit.normal(dim, dim, scale=0.1) for _ in range(3)]
    ends = (kit.integers(nodes, edges, seed=seed) for seed in range(2))
    x = kit.normal(nodes, dim)
    return kit.once(kit.grad(loss), weights, x, *ends, kit.normal(edges, 1, scale=0.3))


def kmeans(kit: Kit) -> Ways:
    points, clusters, dim = kit.size((1_000_000, 256, 32), (50_000, 64, 16))

    def step(centres: Array, x: Array) -> Array:
        nearest = ((centres * centres).sum(1) - 2 * x @ centres.T).argmin(1)
        counts = kit.add_rows(clusters, nearest, kit.xp.ones_like(x[:, :1]))
        return kit.add_rows(clusters, nearest, x) / (counts + 1)

    return kit.repeat(step, 3, kit.normal(clusters, dim, scale=0.3), kit.normal(points, dim))


def leapfrog(kit: Kit) -> Ways:
    """100 steps of Hamiltonian Monte Carlo for a logistic regression: much small work."""
    chains, rows, dim = kit.size((64, 1000, 25), (8, 1000, 25))

    def energy(w: Array, x: Array) -> Array:
        return kit.xp.log1p(kit.xp.exp(-(w @ x.T))).sum() + 0.5 * (w * w).sum()

    force = kit.grad(energy)

    def step(state: tuple[Array, Array], x: Array) -> tuple[Array, Array]:
        w, p = state
        p = p - 0.002 * force(w, x)
        return w + 0.002 * p, p

    state = kit.normal(chains, dim, scale=0.1), kit.normal(chains, dim)
    return kit.repeat(step, 100, state, kit.normal(rows, dim))


def gaussian_process(kit: Kit) -> Ways:
    rows, tests = kit.size((4096, 512), (1024, 128))

    def kernel(a: Array, b: Array) -> Array:
        return kit.xp.exp(-0.5 * ((a[:, None] - b[None]) ** 2).sum(-1))

    def run(x: Array, y: Array, z: Array, identity: Array) -> Array:
        lower = kit.cholesky(kernel(x, x) + 0.1 * identity)
        return kit.solve_lower(lower, kernel(x, z)).T @ kit.solve_lower(lower, y)

    inputs = kit.normal(rows, 8), kit.normal(rows, 1), kit.normal(tests, 8)
    return kit.once(run, *inputs, kit.floats(np.eye(rows)))


def nucleus(kit: Kit) -> Ways:
    """The probabilities that top-p sampling keeps, for a batch."""

    def run(logits: Array) -> Array:
        p = kit.softmax(logits)
        ranked = kit.pick(p, kit.xp.argsort(-p))
        return ranked * (ranked.cumsum(-1) - ranked < 0.9)

    return kit.once(run, kit.normal(*kit.size((32, 151_936), (4, 49_152)), scale=3.0))


def physics_informed(kit: Kit) -> Ways:
    """The gradient of a loss that holds a network's second derivative."""
    points, width = kit.size((16_384, 64), (2048, 32))

    def network(p: list[Array], x: Array) -> Array:
        for w in p[:-1]:
            x = kit.xp.tanh(x @ w)
        return (x @ p[-1]).sum()

    def loss(p: list[Array], x: Array) -> Array:
        slope = kit.grad(lambda x: network(p, x))
        bend = kit.grad(lambda x: slope(x)[:, 0].sum())(x)[:, 0]
        return ((slope(x)[:, 1] - bend - 1) ** 2).sum() / points

    shapes = [(2, width), (width, width), (width, width), (width, width), (width, 1)]
    weights = [kit.normal(*shape, scale=shape[0] ** -0.5) for shape in shapes]
    return kit.once(kit.grad(loss), weights, kit.normal(points, 2))
