"""Five programs that loop over small steps."""

from frameworks import Array
from suites.kit import Kit, Ways

State = tuple[Array, ...]


def metropolis(kit: Kit) -> Ways:
    """Random-walk chains on Rosenbrock's density, with their draws made beforehand."""
    steps, chains, dim = kit.size((200, 4096, 8), (200, 64, 8))

    def density(x: Array) -> Array:
        return -kit.sum(5 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2, 1)

    def step(state: State, draws: Array) -> tuple[State, Array]:
        x, level = state
        tried = x + 0.1 * draws[:, 1:]
        found = density(tried)
        accepts = found - level > -draws[:, :1] * draws[:, :1]
        level = kit.xp.where(accepts, found, level)
        return (kit.xp.where(accepts, tried, x), level), level

    def run(x: Array, draws: Array) -> Array:
        return kit.scan(step, (x, density(x)), draws)[1].mean(0)

    return kit.once(run, kit.normal(chains, dim, scale=0.3), kit.normal(steps, chains, dim + 1))


def runge_kutta(kit: Kit) -> Ways:
    """An ensemble of Lorenz systems."""
    count = kit.size(16_384, 256)

    def slope(s: Array) -> Array:
        x, y, z = s[:, 0], s[:, 1], s[:, 2]
        return kit.xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

    def step(s: Array) -> Array:
        a = slope(s)
        b = slope(s + 0.0025 * a)
        c = slope(s + 0.0025 * b)
        return s + 0.005 / 6 * (a + 2 * b + 2 * c + slope(s + 0.005 * c))

    return kit.repeat(step, 100, kit.normal(count, 3))


def pendulum_agents(kit: Kit) -> Ways:
    """Agents that swing pendulums by a small policy."""
    agents, width = kit.size((4096, 64), (64, 32))

    def step(state: State, first: Array, second: Array) -> State:
        angle, speed, reward = state
        seen = kit.xp.stack([kit.xp.cos(angle), kit.xp.sin(angle), speed], 1)
        torque = 2 * kit.xp.tanh(kit.xp.tanh(seen @ first) @ second)[:, 0]
        speed = kit.xp.clip(speed + 0.02 * (15 * kit.xp.sin(angle) + 3 * torque), -8, 8)
        return angle + 0.02 * speed, speed, reward - angle * angle - 0.1 * speed * speed

    state = tuple(kit.normal(agents) for _ in range(3))
    return kit.repeat(step, 100, state, kit.normal(3, width), kit.normal(width, 1, scale=0.1))


def conjugate_gradient(kit: Kit) -> Ways:
    """A screened Poisson equation on a grid."""
    side = kit.size(512, 96)

    def apply(u: Array) -> Array:
        p = kit.pad(u, [(1, 1), (1, 1)])
        return 4.01 * u - p[2:, 1:-1] - p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]

    def step(state: State) -> State:
        x, residual, heading, size = state
        moved = apply(heading)
        length = size / (heading * moved).sum()
        residual = residual - length * moved
        new_size = (residual * residual).sum()
        return x + length * heading, residual, residual + new_size / size * heading, new_size

    b = kit.normal(side, side)
    return kit.repeat(step, 60, (b * 0, b, b + 0, (b * b).sum()))


def gated_recurrence(kit: Kit) -> Ways:
    """A GRU's outputs."""
    steps, batch, dim = kit.size((100, 32, 256), (100, 4, 96))

    def run(x: Array, h: Array, wx: Array, wh: Array) -> Array:
        def step(h: Array, x: Array) -> tuple[Array, Array]:
            y = h @ wh
            gates = kit.sigmoid(x[:, : 2 * dim] + y[:, : 2 * dim])
            fresh = kit.xp.tanh(x[:, 2 * dim :] + gates[:, :dim] * y[:, 2 * dim :])
            h = fresh + gates[:, dim:] * (h - fresh)
            return h, h

        return kit.scan(step, h, x @ wx)[1]

    weights = (kit.normal(dim, 3 * dim, scale=dim**-0.5) for _ in range(2))
    return kit.once(run, kit.normal(steps, batch, dim), kit.normal(batch, dim), *weights)
