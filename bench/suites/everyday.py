"""Ten more programs, from every field."""

import numpy as np

from frameworks import Array
from suites.kit import Kit, Ways


def _layer_norm(kit: Kit, x: Array) -> Array:
    y = kit.cast(x, kit.single)
    y = y - kit.sum(y, -1) / x.shape[-1]
    return kit.cast(y * kit.rsqrt(kit.sum(y * y, -1) / x.shape[-1] + 1e-5), x.dtype)


def spectral_gate(kit: Kit) -> Ways:
    """Takes the noise out of sound, in frames that overlap by half."""
    clips, frames = kit.size((128, 1000), (4, 300))

    def run(sound: Array, window: Array) -> Array:
        halves = sound.reshape(clips, frames + 1, 256)
        spectra = kit.xp.fft.rfft(kit.xp.concatenate([halves[:, :-1], halves[:, 1:]], -1) * window)
        level = kit.xp.abs(spectra)
        kept = kit.xp.fft.irfft(spectra * kit.sigmoid(level - kit.sum(level, 1) / frames), 512)
        return kept[:, 1:, :256] + kept[:, :-1, 256:]

    return kit.once(run, kit.normal(clips, 256 * (frames + 1)), kit.floats(np.hanning(512)))


def mesh_normals(kit: Kit) -> Ways:
    """Each vertex's normal, from the triangles around it."""
    vertices = kit.size(2_000_000, 50_000)
    near = np.random.default_rng(0).integers(1, 50, (2 * vertices, 3)).cumsum(1)
    faces = (np.arange(2 * vertices)[:, None] // 2 + near) % vertices

    def run(points: Array, faces: Array) -> Array:
        a = points[faces[:, 1]] - points[faces[:, 0]]
        b = points[faces[:, 2]] - points[faces[:, 0]]
        cross = [a[:, i] * b[:, j] - a[:, j] * b[:, i] for i, j in [(1, 2), (2, 0), (0, 1)]]
        normals = kit.xp.stack(cross, 1)
        totals = sum(kit.add_rows(vertices, faces[:, corner], normals) for corner in range(3))
        return totals * kit.rsqrt(kit.sum(totals * totals, 1) + 1e-6)

    return kit.once(run, kit.normal(vertices, 3), kit.framework.ints(faces))


def quantile_learning(kit: Kit) -> Ways:
    """Gradients of a distributional Q-network's loss."""
    batch, actions, atoms = kit.size((4096, 18, 200), (256, 6, 51))

    def loss(p: list[Array], now: Array, then: Array, taken: Array, levels: Array) -> Array:
        def values(x: Array, first: Array, second: Array) -> Array:
            return (kit.xp.tanh(x @ first) @ second).reshape(batch, actions, atoms)

        rows = taken[:, 0]
        later = values(then, *frozen)
        target = 1 + 0.99 * later[rows, later.mean(2).argmax(1)]
        miss = target[:, None] - values(now, *p)[rows, taken[:, 1]][..., None]
        size = kit.xp.abs(miss)
        huber = kit.xp.where(size < 1, 0.5 * miss * miss, size - 0.5)
        return (kit.xp.where(miss < 0, 1 - levels, levels) * huber).mean(2).sum()

    shapes = [(64, 256), (256, actions * atoms)]
    weights, frozen = ([kit.normal(*shape, scale=0.1) for shape in shapes] for _ in range(2))
    taken = np.stack([np.arange(batch), np.random.default_rng(0).integers(0, actions, batch)], 1)
    data = kit.normal(batch, 64), kit.normal(batch, 64), kit.framework.ints(taken)
    return kit.once(kit.grad(loss), weights, *data, kit.uniform(atoms, 1))


def lattice_fluid(kit: Kit) -> Ways:
    """Two steps of the lattice Boltzmann method, with nine velocities."""
    side = kit.size(2048, 320)
    moves = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1)]
    shares = [[4 / 9, 1 / 9, 1 / 36][abs(i) + abs(j)] for i, j in moves]

    def step(f: Array, x: Array, y: Array, shares: Array) -> Array:
        density = f.sum(0)
        u, v = (f * x).sum(0) / density, (f * y).sum(0) / density
        along = 3 * (x * u + y * v)
        rest = shares * density * (1 + along + 0.5 * along * along - 1.5 * (u * u + v * v))
        f = f + 1.2 * (rest - f)
        return kit.xp.stack([kit.xp.roll(f[k], move, (0, 1)) for k, move in enumerate(moves)])

    tables = (kit.floats(np.reshape(each, (9, 1, 1))) for each in [*np.transpose(moves), shares])
    return kit.repeat(step, 2, kit.uniform(9, side, side) + 1, *tables)


def logistic_newton(kit: Kit) -> Ways:
    """Three Newton steps of a logistic regression."""
    rows, dim = kit.size((1_000_000, 100), (30_000, 40))

    def step(w: Array, x: Array, y: Array, identity: Array) -> Array:
        p = kit.sigmoid(x @ w)
        return w - kit.solve(x.T @ (x * (p * (1 - p))) + identity, x.T @ (p - y) + w)

    data = kit.normal(rows, dim), kit.uniform(rows, 1), kit.floats(np.eye(dim))
    return kit.repeat(step, 3, kit.normal(dim, 1, scale=0.01), *data)


def density_estimate(kit: Kit) -> Ways:
    """The logarithm of a kernel density, and a step of mean shift."""
    queries, points = kit.size((16_384, 30_000), (1000, 2000))

    def run(q: Array, x: Array) -> list[Array]:
        scores = -2 * ((q[:, None] - x) ** 2).sum(-1)
        total = kit.logsumexp(scores, 1)
        return [total, kit.xp.exp(scores - total) @ x]

    return kit.once(run, kit.normal(queries, 2), kit.normal(points, 2))


def image_similarity(kit: Kit) -> Ways:
    """The gradient of SSIM, with a window of 3 by 3."""
    batch, side = kit.size((32, 512), (2, 256))

    def blurred(x: Array) -> Array:
        x = x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]
        return (x[:, :, :-2] + 2 * x[:, :, 1:-1] + x[:, :, 2:]) / 16

    def similarity(x: Array, y: Array) -> Array:
        a, b = blurred(x), blurred(y)
        spread = blurred(x * x) - a * a + blurred(y * y) - b * b
        shared = blurred(x * y) - a * b
        return (
            (2 * a * b + 0.01) * (2 * shared + 0.03) / ((a * a + b * b + 0.01) * (spread + 0.03))
        ).sum()

    images = (kit.uniform(batch, side, side, 3, seed=seed) for seed in range(2))
    return kit.once(kit.grad(similarity), *images)


def mixer_train(kit: Kit) -> Ways:
    """Gradients of an MLP-Mixer with gated layers."""
    batch, tokens, dim = kit.size((128, 196, 512), (4, 64, 128))

    def loss(p: list[Array], x: Array, labels: Array) -> Array:
        for i in range(0, len(p) - 1, 4):
            h = _layer_norm(kit, x).swapaxes(1, 2) @ p[i]
            x = x + ((h * kit.sigmoid(1.702 * h)) @ p[i + 1]).swapaxes(1, 2)
            h = _layer_norm(kit, x) @ p[i + 2]
            x = x + (h[..., : 2 * dim] * kit.sigmoid(h[..., 2 * dim :])) @ p[i + 3]
        logits = kit.cast(x.mean(1) @ p[-1], kit.single)
        return (kit.logsumexp(logits, 1) - kit.pick(logits, labels)).sum()

    shapes = 3 * [(tokens, 256), (256, tokens), (dim, 4 * dim), (2 * dim, dim)] + [(dim, 1000)]
    weights = [kit.normal(*shape, scale=0.04, dtype=kit.half) for shape in shapes]
    x = kit.normal(batch, tokens, dim, dtype=kit.half)
    return kit.once(kit.grad(loss), weights, x, kit.integers(1000, batch, 1))


def image_histograms(kit: Kit) -> Ways:
    """Equalizes the brightness of a colour image."""
    side = kit.size(6144, 1024)

    def run(image: Array, shares: Array) -> Array:
        brightness = (image * shares).sum(-1)
        bins = kit.indices(brightness * 255)
        counts = kit.add_rows(256, bins.reshape(-1), kit.xp.ones_like(brightness).reshape(-1))
        ranks = counts.cumsum(0) / side**2
        return kit.xp.clip(image * (ranks[bins] / (brightness + 0.01))[..., None], 0, 1)

    return kit.once(run, kit.uniform(side, side, 3), kit.floats([0.299, 0.587, 0.114]))


def molecular_forces(kit: Kit) -> Ways:
    """Forces in a periodic box, as the gradient of an energy over lists of neighbours."""
    atoms, neighbours = kit.size((300_000, 64), (6000, 48))
    near = np.random.default_rng(0).integers(1, 500, (atoms, neighbours))

    def energy(x: Array, others: Array) -> Array:
        apart = x[others] - x[:, None]
        apart = apart - 10 * kit.xp.round(apart / 10)
        sixth = 1 / ((apart * apart).sum(-1) + 1) ** 3
        return (4 * sixth * (sixth - 1)).sum()

    others = kit.framework.ints((np.arange(atoms)[:, None] + near) % atoms)
    return kit.once(kit.grad(energy), kit.uniform(atoms, 3) * 10, others)
