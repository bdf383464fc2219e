"""Ten programs from vision, graphs and reinforcement learning."""

import numpy as np

from frameworks import Array
from suites.kit import Kit, Ways


def _relu(kit: Kit, x: Array) -> Array:
    return kit.xp.where(x > 0, x, 0.0)


def policy_gradient(kit: Kit) -> Ways:
    """The gradients of PPO's clipped loss."""
    samples, width, actions = kit.size((131_072, 256, 18), (4096, 64, 6))

    def loss(p: list[Array], x: Array, taken: Array, old: Array, gain: Array) -> Array:
        h = kit.xp.tanh(kit.xp.tanh(x @ p[0] + p[1]) @ p[2] + p[3])
        logs = h @ p[4]
        logs = logs - kit.logsumexp(logs, 1)
        ratio = kit.xp.exp(kit.pick(logs, taken) - old)
        gain = (gain - gain.mean()) / (gain.std() + 1e-8)
        kept = kit.xp.minimum(ratio * gain, kit.xp.clip(ratio, 0.8, 1.2) * gain)
        entropy = -(kit.xp.exp(logs) * logs).sum(1).mean()
        return ((h @ p[5] - gain) ** 2).mean() - kept.mean() - 0.01 * entropy

    shapes = [(48, width), (width,), (width, width), (width,), (width, actions), (width, 1)]
    weights = [kit.normal(*shape, scale=0.1) for shape in shapes]
    data = kit.normal(samples, 48), kit.integers(actions, samples, 1)
    return kit.once(
        kit.grad(loss),
        weights,
        *data,
        kit.normal(samples, 1, scale=0.1) - 2,
        kit.normal(samples, 1),
    )


def image_warp(kit: Kit) -> Ways:
    """Bilinear sampling along a field of flow."""
    side = kit.size(4096, 640)

    def run(image: Array, y: Array, x: Array) -> Array:
        y, x = kit.xp.clip(y, 0, side - 1.01), kit.xp.clip(x, 0, side - 1.01)
        top, left = kit.indices(y), kit.indices(x)
        down, right = (y - top)[..., None], (x - left)[..., None]
        upper = image[top, left] * (1 - right) + image[top, left + 1] * right
        lower = image[top + 1, left] * (1 - right) + image[top + 1, left + 1] * right
        return upper * (1 - down) + lower * down

    grid = [
        kit.floats(each) + kit.normal(side, side, scale=2.0) for each in np.indices((side, side))
    ]
    return kit.once(run, kit.normal(side, side, 3), *grid)


def nearest_neighbours(kit: Kit) -> Ways:
    """The mean label of each query's ten nearest points."""
    queries, points, dim = kit.size((4096, 50_000, 64), (256, 10_000, 32))

    def run(q: Array, x: Array, labels: Array) -> Array:
        distances = kit.sum(q * q, 1) - 2 * q @ x.T + (x * x).sum(1)
        return labels[kit.smallest(distances, 10)].mean(1)

    return kit.once(run, kit.normal(queries, dim), kit.uniform(points, dim), kit.uniform(points))


def contrastive_loss(kit: Kit) -> Ways:
    """The gradients of CLIP's loss."""
    batch, dim = kit.size((8192, 512), (768, 128))

    def loss(p: list[Array]) -> Array:
        a, b = (x * kit.rsqrt(kit.sum(x * x, 1)) for x in p)
        logits = kit.cast(a @ b.T, kit.single) * 14
        totals = kit.logsumexp(logits, 0).mean() + kit.logsumexp(logits, 1).mean()
        return (totals / 2 - kit.xp.diagonal(logits).mean()) * batch

    return kit.once(kit.grad(loss), [kit.normal(batch, dim, dtype=kit.half) for _ in range(2)])


def graph_attention(kit: Kit) -> Ways:
    """A layer whose softmax goes over each node's edges."""
    nodes, edges, heads = kit.size((200_000, 3_000_000, 8), (8000, 60_000, 4))

    def run(x: Array, w: Array, a: Array, source: Array, target: Array) -> Array:
        h = (x @ w).reshape(nodes, heads, 16)
        scores = (h * a[0]).sum(-1)[source] + (h * a[1]).sum(-1)[target]
        weights = kit.xp.exp(kit.xp.where(scores > 0, scores, 0.2 * scores))
        shares = weights / kit.add_rows(nodes, target, weights)[target]
        return _relu(kit, kit.add_rows(nodes, target, h[source] * shares[..., None]))

    weights = kit.normal(64, 16 * heads, scale=0.1), kit.normal(2, heads, 16, scale=0.2)
    ends = (kit.integers(nodes, edges, seed=seed) for seed in range(2))
    return kit.once(run, kit.normal(nodes, 64), *weights, *ends)


def private_gradients(kit: Kit) -> Ways:
    """Each sample's gradient is clipped before they are added up."""
    batch, dim, width = kit.size((1024, 784, 256), (64, 256, 64))

    def loss(p: list[Array], x: Array, y: Array) -> Array:
        return ((kit.xp.tanh(x @ p[0] + p[1]) @ p[2] - y) ** 2).sum()

    def run(p: list[Array], x: Array, y: Array) -> list[Array]:
        each = kit.vmap(kit.grad(loss), (None, 0, 0))(p, x, y)
        squares = sum((g * g).reshape(batch, -1).sum(1) for g in each)
        scale = kit.xp.clip(kit.rsqrt(squares), 0, 1)
        return [(g * scale.reshape(batch, *[1] * (g.ndim - 1))).sum(0) for g in each]

    weights = [kit.normal(*shape, scale=0.05) for shape in [(dim, width), (width,), (width, 10)]]
    return kit.once(run, weights, kit.normal(batch, dim), kit.normal(batch, 10))


def box_overlaps(kit: Kit) -> Ways:
    """For each anchor, the box that overlaps it most, and by how much."""
    anchors, boxes = kit.size((200_000, 500), (12_000, 100))

    def run(a: Array, b: Array) -> list[Array]:
        low = kit.xp.maximum(a[:, None, :2], b[:, :2])
        high = kit.xp.minimum(a[:, None, :2] + a[:, None, 2:], b[:, :2] + b[:, 2:])
        sides = _relu(kit, high - low)
        shared = sides[..., 0] * sides[..., 1]
        ratio = shared / ((a[:, 2] * a[:, 3])[:, None] + b[:, 2] * b[:, 3] - shared + 1e-6)
        return [kit.max(ratio, 1), ratio.argmax(1)]

    return kit.once(run, kit.uniform(anchors, 4), kit.uniform(boxes, 4, seed=1))


def radiance_field(kit: Kit) -> Ways:
    """Renders rays through a small network of encoded positions."""
    rays, samples, width = kit.size((16_384, 64, 128), (256, 48, 64))

    def run(p: list[Array], start: Array, heading: Array, depth: Array, octaves: Array) -> Array:
        points = start[:, None] + heading[:, None] * depth[:, None]
        angles = (points[..., None] * octaves).reshape(rays, samples, -1)
        h = kit.xp.concatenate([points, kit.xp.sin(angles), kit.xp.cos(angles)], -1)
        h = kit.cast(h, kit.half)
        for w in p[:-1]:
            h = _relu(kit, h @ w)
        h = kit.cast(h @ p[-1], kit.single)
        opacity = 1 - kit.xp.exp(-0.1 * _relu(kit, h[..., 3]))
        clear = kit.xp.cumprod(1 - opacity + 1e-6, 1) / (1 - opacity + 1e-6)
        return ((opacity * clear)[..., None] * kit.sigmoid(h[..., :3])).sum(1)

    shapes = [(39, width), (width, width), (width, width), (width, 4)]
    weights = [kit.normal(*shape, scale=0.15, dtype=kit.half) for shape in shapes]
    tables = kit.floats(np.linspace(0, 2, samples)), kit.floats(2.0 ** np.arange(6))
    return kit.once(run, weights, kit.normal(rays, 3), kit.normal(rays, 3), *tables)


def shifted_windows(kit: Kit) -> Ways:
    """Swin's attention: a roll, windows of 7 by 7, and a bias for each pair of places."""
    batch, side, heads = kit.size((64, 56, 4), (2, 28, 3))
    dim, tiles = 32 * heads, side // 7

    def run(x: Array, qkv: Array, out: Array, table: Array, pairs: Array) -> Array:
        h = kit.xp.roll(x, (-3, -3), (1, 2)).reshape(batch, tiles, 7, tiles, 7, dim)
        h = (h.swapaxes(2, 3).reshape(-1, 49, dim) @ qkv).reshape(-1, 49, 3, heads, 32)
        h = kit.transpose(h, 2, 0, 3, 1, 4)
        scores = h[0] * 32**-0.5 @ h[1].swapaxes(2, 3) + kit.transpose(table[pairs], 2, 0, 1)
        h = (kit.softmax(scores) @ h[2]).swapaxes(1, 2).reshape(-1, 49, dim) @ out
        h = h.reshape(batch, tiles, tiles, 7, 7, dim).swapaxes(2, 3).reshape(x.shape)
        return x + kit.xp.roll(h, (3, 3), (1, 2))

    shapes = [(dim, 3 * dim), (dim, dim), (169, heads)]
    weights = [kit.normal(*shape, scale=0.1, dtype=kit.half) for shape in shapes]
    x = kit.normal(batch, side, side, dim, dtype=kit.half)
    return kit.once(run, x, *weights, kit.integers(169, 49, 49))


def recommender(kit: Kit) -> Ways:
    """Gradients of a factorization machine over embeddings, some of which are very common."""
    batch, fields, rows = kit.size((65_536, 26, 1_000_000), (2048, 16, 20_000))
    picks = np.random.default_rng(0).zipf(1.2, (batch, fields)) % rows

    def loss(p: list[Array], picks: Array, clicked: Array) -> Array:
        v = p[0][picks]
        pairs = 0.5 * (v.sum(1) ** 2 - (v * v).sum(1)).sum(1)
        logits = pairs + p[1][picks].sum(1)
        return (kit.xp.log1p(kit.xp.exp(logits)) - clicked * logits).sum()

    weights = [kit.normal(rows, 32, scale=0.05), kit.normal(rows, scale=0.05)]
    return kit.once(kit.grad(loss), weights, kit.framework.ints(picks), kit.uniform(batch))
