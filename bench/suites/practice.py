"""Ten programs from audio, graphs, games, physics, statistics and vision."""

import numpy as np

from frameworks import Array
from suites.kit import Kit, Ways


def _softplus(kit: Kit, x: Array) -> Array:
    return kit.xp.log1p(kit.xp.exp(x))


def harmonic_synth(kit: Kit) -> Ways:
    """The gradient of a spectral loss through a bank of oscillators."""
    clips, samples, partials = kit.size((32, 32_768, 40), (2, 8192, 20))

    def loss(levels: Array, pitch: Array, ratios: Array, target: Array) -> Array:
        phases = (0.01 * pitch).cumsum(1)[..., None] * ratios
        sound = (kit.softmax(levels) * kit.xp.sin(phases)).sum(-1).reshape(clips, -1, 256)
        return ((kit.xp.abs(kit.xp.fft.rfft(sound)) - target) ** 2).sum()

    tables = kit.floats(np.arange(1, partials + 1) / 64), kit.uniform(129)
    levels = kit.normal(clips, samples, partials)
    return kit.once(kit.grad(loss), levels, kit.uniform(clips, samples), *tables)


def autoencoder_train(kit: Kit) -> Ways:
    """Gradients of a variational autoencoder, in float32."""
    batch, pixels, width, latent = kit.size((8192, 784, 400, 20), (256, 784, 200, 20))

    def loss(p: list[Array], x: Array, noise: Array) -> Array:
        code = kit.xp.tanh(x @ p[0]) @ p[1]
        mean, spread = code[:, :latent], code[:, latent:]
        logits = kit.xp.tanh((mean + kit.xp.exp(spread / 2) * noise) @ p[2]) @ p[3]
        prior = 0.5 * (mean * mean + kit.xp.exp(spread) - spread - 1).sum()
        return (_softplus(kit, logits) - x * logits).sum() + prior

    shapes = [(pixels, width), (width, 2 * latent), (latent, width), (width, pixels)]
    weights = [kit.normal(*shape, scale=0.03) for shape in shapes]
    return kit.once(kit.grad(loss), weights, kit.uniform(batch, pixels), kit.normal(batch, latent))


def knowledge_graph(kit: Kit) -> Ways:
    """Gradients of TransE's margin loss, with several false tails for each fact."""
    entities, facts, dim = kit.size((400_000, 65_536, 128), (20_000, 2048, 64))

    def loss(p: list[Array], heads: Array, links: Array, tails: Array) -> Array:
        gaps = kit.xp.abs((p[0][heads] + p[1][links])[:, None] - p[0][tails]).sum(-1)
        return _softplus(kit, gaps[:, :1] - gaps[:, 1:] + 1).sum()

    weights = [kit.normal(entities, dim, scale=0.1), kit.normal(200, dim, scale=0.1)]
    ends = kit.integers(entities, facts), kit.integers(200, facts, seed=1)
    return kit.once(kit.grad(loss), weights, *ends, kit.integers(entities, facts, 9, seed=2))


def value_iteration(kit: Kit) -> Ways:
    """Three Bellman backups of a process with a few successors for each action."""
    states, actions, successors = kit.size((1_000_000, 6, 5), (30_000, 6, 5))

    def step(value: Array, chances: Array, onward: Array, reward: Array) -> Array:
        return kit.max(reward + 0.95 * (chances * value[onward]).sum(-1), 1)[:, 0]

    shape = (states, actions, successors)
    process = kit.uniform(*shape) * 0.4, kit.integers(states, *shape), kit.normal(states, actions)
    return kit.repeat(step, 3, kit.normal(states), *process)


def shallow_water(kit: Kit) -> Ways:
    """Three Lax-Friedrichs steps, with the state's components on the first axis."""
    side = kit.size(3000, 400)

    def step(state: Array) -> Array:
        wide = kit.pad(state, [(0, 0), (1, 1), (1, 1)])
        h, u, v = wide[0] + 2, wide[1], wide[2]
        pressure = 4.9 * h * h
        f = kit.xp.stack([u, u * u / h + pressure, u * v / h])
        g = kit.xp.stack([v, u * v / h, v * v / h + pressure])
        around = wide[:, 2:, 1:-1] + wide[:, :-2, 1:-1] + wide[:, 1:-1, 2:] + wide[:, 1:-1, :-2]
        flow = f[:, 2:, 1:-1] - f[:, :-2, 1:-1] + g[:, 1:-1, 2:] - g[:, 1:-1, :-2]
        return around / 4 - 0.01 * flow

    return kit.repeat(step, 3, kit.normal(3, side, side, scale=0.1))


def topic_model(kit: Kit) -> Ways:
    """Two multiplicative updates of a non-negative factorization, under KL's divergence."""
    documents, words, topics = kit.size((20_000, 8000, 48), (1500, 1000, 24))

    def step(state: tuple[Array, Array], counts: Array) -> tuple[Array, Array]:
        w, h = state
        w = w * ((counts / (w @ h + 1e-6)) @ h.T) / h.sum(1)
        return w, h * (w.T @ (counts / (w @ h + 1e-6))) / w.sum(0)[:, None]

    state = kit.uniform(documents, topics), kit.uniform(topics, words, seed=1)
    return kit.repeat(step, 2, state, kit.uniform(documents, words, seed=2))


def survival_fit(kit: Kit) -> Ways:
    """The gradient of Cox's partial likelihood, for patients in no order."""
    patients, dim = kit.size((2_000_000, 50), (60_000, 30))

    def loss(w: Array, x: Array, times: Array, died: Array) -> Array:
        order = kit.xp.argsort(-times)
        risk = (x @ w)[:, 0][order]
        return -((risk - kit.xp.log(kit.xp.exp(risk).cumsum(0))) * died[order]).sum()

    times = kit.floats(np.random.default_rng(0).permutation(patients))
    data = kit.normal(patients, dim), times, kit.xp.round(kit.uniform(patients))
    return kit.once(kit.grad(loss), kit.normal(dim, 1, scale=0.1), *data)


def stereo_depth(kit: Kit) -> Ways:
    """A volume of matching costs, and the disparity that its softmax expects."""
    batch, height, width, channels = kit.size((8, 192, 384, 32), (1, 64, 128, 16))
    shifts = 16

    def run(left: Array, right: Array, steps: Array) -> Array:
        wide = kit.pad(right, [(0, 0), (0, 0), (shifts, 0), (0, 0)])
        costs = [(left * wide[:, :, i : i + width]).mean(-1) for i in range(shifts)]
        return (kit.softmax(kit.xp.stack(costs, 1), 1) * steps).sum(1)

    images = (kit.normal(batch, height, width, channels) for _ in range(2))
    return kit.once(run, *images, kit.floats(np.arange(shifts)[:, None, None]))


def point_network(kit: Kit) -> Ways:
    """An edge convolution over each point's nearest neighbours."""
    clouds, points, width = kit.size((64, 2048, 64), (2, 768, 32))

    def run(x: Array, w: Array, starts: Array) -> Array:
        near = kit.smallest(((x[:, :, None] - x[:, None]) ** 2).sum(-1), 16)
        others = x.reshape(-1, 3)[near + starts]
        edges = kit.xp.concatenate([others - x[:, :, None], others], -1)
        return kit.max(kit.xp.tanh(edges @ w), 2)

    starts = kit.framework.ints(np.arange(clouds)[:, None, None] * points)
    return kit.once(run, kit.normal(clouds, points, 3), kit.normal(6, width), starts)


def style_gradient(kit: Kit) -> Ways:
    """The gradient for an image of a loss on its features' Gram matrices."""
    batch, side, channels = kit.size((8, 256, 64), (1, 48, 32))

    def loss(x: Array, weights: list[Array]) -> Array:
        total = kit.cast(kit.xp.abs(x[:, 1:] - x[:, :-1]), kit.single).sum()
        for w in weights:
            x = kit.xp.tanh(kit.conv(x, w))
            rows = x.reshape(batch, -1, channels)
            gram = kit.cast(rows.swapaxes(1, 2) @ rows, kit.single)
            total = total + (gram * gram).sum() / side**2
        return total

    weights = [kit.normal(channels, 3, 3, channels, scale=0.04, dtype=kit.half) for _ in range(3)]
    image = kit.normal(batch, side, side, channels, dtype=kit.half)
    return kit.once(kit.grad(loss), image, weights)
