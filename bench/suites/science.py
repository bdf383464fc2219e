"""Ten programs from signals, simulation and statistics."""

import numpy as np

from frameworks import Array
from suites.kit import Kit, Ways


def mel_spectrogram(kit: Kit) -> Ways:
    clips, samples = kit.size((64, 480_000), (2, 160_000))
    places = np.arange(0, samples - 400, 160)[:, None] + np.arange(400)

    def run(sound: Array, places: Array, window: Array, filters: Array) -> Array:
        power = kit.xp.abs(kit.xp.fft.rfft(sound[:, places] * window)) ** 2
        level = kit.xp.log10(power @ filters + 1e-10)
        return (kit.xp.maximum(level, kit.max(level, (1, 2)) - 8) + 4) / 4

    tables = kit.framework.ints(places), kit.floats(np.hanning(400)), kit.uniform(201, 80)
    return kit.once(run, kit.normal(clips, samples), *tables)


def reaction_diffusion(kit: Kit) -> Ways:
    """Four steps of the Gray-Scott model, on a torus."""
    side = kit.size(4096, 768)

    def laplacian(x: Array) -> Array:
        roll = kit.xp.roll
        return roll(x, 1, 0) + roll(x, -1, 0) + roll(x, 1, 1) + roll(x, -1, 1) - 4 * x

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        u, v = state
        rate = u * v * v
        return u + 0.16 * laplacian(u) - rate + 0.035 * (1 - u), v + 0.08 * laplacian(
            v
        ) + rate - 0.1 * v

    return kit.repeat(step, 4, (kit.uniform(side, side), kit.uniform(side, side, seed=1) / 2))


def gravity(kit: Kit) -> Ways:
    """The accelerations of bodies that all attract one another."""
    count = kit.size(8192, 1024)

    def run(x: Array, mass: Array) -> Array:
        apart = x[None] - x[:, None]
        inverse = kit.rsqrt((apart * apart).sum(-1) + 0.01)
        return (apart * (mass * inverse**3)[..., None]).sum(1)

    return kit.once(run, kit.normal(count, 3), kit.uniform(count))


def mixture_fit(kit: Kit) -> Ways:
    """A step of expectation-maximization for Gaussians with diagonal covariances."""
    points, parts, dim = kit.size((500_000, 32, 16), (20_000, 16, 8))

    def run(x: Array, means: Array, variances: Array) -> list[Array]:
        apart = x[:, None] - means
        scores = -0.5 * (apart * apart / variances + kit.xp.log(variances)).sum(-1)
        shares = kit.xp.exp(scores - kit.logsumexp(scores, 1))
        totals = shares.sum(0)[:, None]
        means = shares.T @ x / totals
        return [means, (shares[..., None] * (x[:, None] - means) ** 2).sum(0) / totals]

    return kit.once(
        run, kit.normal(points, dim), kit.normal(parts, dim), kit.uniform(parts, dim) + 1
    )


def kalman_updates(kit: Kit) -> Ways:
    """Many small filters each take one measurement."""
    count = kit.size(200_000, 5000)

    def run(x: Array, root: Array, h: Array, z: Array, noise: Array) -> list[Array]:
        p = root @ root.swapaxes(1, 2)
        gain = kit.solve(h @ p @ h.T + noise, h @ p).swapaxes(1, 2)
        return [x + gain @ (z - h @ x), p - gain @ h @ p]

    state = kit.normal(count, 6, 1), kit.normal(count, 6, 6)
    return kit.once(run, *state, kit.normal(3, 6), kit.normal(count, 3, 1), kit.floats(np.eye(3)))


def sinkhorn(kit: Kit) -> Ways:
    """Five rounds of optimal transport, in logarithms."""
    count = kit.size(6000, 700)

    def step(state: tuple[Array, Array], cost: Array) -> tuple[Array, Array]:
        f = -0.1 * kit.logsumexp((state[1] - cost) / 0.1, 1)
        return f, -0.1 * kit.logsumexp((f - cost) / 0.1, 0)

    return kit.repeat(
        step, 5, (kit.normal(count, 1), kit.normal(1, count)), kit.uniform(count, count)
    )


def page_rank(kit: Kit) -> Ways:
    nodes, edges = kit.size((2_000_000, 30_000_000), (100_000, 1_000_000))

    def step(rank: Array, source: Array, target: Array, degree: Array) -> Array:
        return 0.15 + 0.85 * kit.add_rows(nodes, target, (rank / degree)[source])

    ends = (kit.integers(nodes, edges, seed=seed) for seed in range(2))
    return kit.repeat(step, 3, kit.uniform(nodes), *ends, kit.uniform(nodes, seed=1) * 10 + 10)


def bootstrap(kit: Kit) -> Ways:
    """The correlation of two samples, over resamplings."""
    draws, count = kit.size((4000, 20_000), (300, 5000))

    def run(x: Array, y: Array, picks: Array) -> Array:
        a, b = x[picks], (x + y)[picks]
        a, b = a - kit.sum(a, 1) / count, b - kit.sum(b, 1) / count
        return (a * b).sum(1) * kit.rsqrt((a * a).sum(1) * (b * b).sum(1))

    return kit.once(run, kit.normal(count), kit.normal(count), kit.integers(count, draws, count))


def option_greeks(kit: Kit) -> Ways:
    """Gradients of Asian options' prices, from simulated paths."""
    paths, days = kit.size((400_000, 252), (8000, 252))

    def price(p: list[Array], noise: Array) -> Array:
        spot, volatility = p
        moves = (0.03 - volatility * volatility / 2) / days + volatility * days**-0.5 * noise
        gain = (spot * kit.xp.exp(moves.cumsum(1))).mean(1) - 1
        return kit.xp.where(gain > 0, gain, 0.0).mean()

    return kit.once(
        kit.grad(price), [kit.floats([1.0]), kit.floats([0.2])], kit.normal(paths, days)
    )


def long_convolution(kit: Kit) -> Ways:
    """A gated convolution as long as its input, by Fourier transforms."""
    batch, channels, length = kit.size((16, 512, 4096), (2, 64, 2048))

    def run(x: Array, taps: Array, gate: Array) -> Array:
        fft = kit.xp.fft
        y = fft.irfft(fft.rfft(x, 2 * length) * fft.rfft(taps, 2 * length), 2 * length)
        return (y[..., :length] + x) * kit.sigmoid(gate)

    x, gate = (kit.normal(batch, channels, length) for _ in range(2))
    return kit.once(run, x, kit.normal(channels, length, scale=0.02), gate)
