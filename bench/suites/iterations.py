"""Five more programs that loop over small steps."""

from frameworks import Array
from suites.kit import Kit, Ways

State = tuple[Array, ...]


def gibbs_machine(kit: Kit) -> Ways:
    """Block Gibbs sampling of a restricted Boltzmann machine, with its draws made beforehand."""
    steps, chains, visible, hidden = kit.size((100, 512, 196, 64), (100, 32, 64, 32))

    def run(v: Array, w: Array, draws: Array) -> Array:
        def step(v: Array, drawn: Array) -> tuple[Array, Array]:
            h = kit.cast(kit.sigmoid(v @ w) > drawn[:, :hidden], kit.single)
            chances = kit.sigmoid(h @ w.T)
            return kit.cast(chances > drawn[:, hidden:], kit.single), chances.mean(0)

        return kit.scan(step, v, draws)[1].mean(0)

    weights = kit.normal(visible, hidden, scale=0.05)
    draws = kit.uniform(steps, chains, hidden + visible)
    return kit.once(run, kit.xp.round(kit.uniform(chains, visible)), weights, draws)


def coupled_oscillators(kit: Kit) -> Ways:
    """Heun's method on many small Kuramoto networks."""
    networks, size = kit.size((1024, 32), (16, 32))

    def slope(phase: Array, own: Array) -> Array:
        return own + kit.xp.sin(phase[:, None] - phase[..., None]).mean(-1)

    def step(phase: Array, own: Array) -> Array:
        first = slope(phase, own)
        return phase + 0.005 * (first + slope(phase + 0.01 * first, own))

    return kit.repeat(step, 150, kit.normal(networks, size), kit.normal(networks, size))


def pendulum_swarm(kit: Kit) -> Ways:
    """Each of many linear policies swings a pendulum of its own, as in an evolution strategy."""
    agents = kit.size(32_768, 512)

    def step(state: State, policy: Array) -> State:
        angle, speed, score = state
        seen = kit.xp.stack([kit.xp.cos(angle), kit.xp.sin(angle), speed], 1)
        torque = 2 * kit.xp.tanh((seen * policy).sum(1))
        speed = kit.xp.clip(0.95 * speed + 0.01 * (3 * torque - 15 * seen[:, 1]), -8, 8)
        return angle + 0.01 * speed, speed, score + seen[:, 0] - 0.001 * torque * torque

    state = kit.normal(agents), kit.normal(agents), kit.uniform(agents)
    return kit.repeat(step, 200, state, kit.normal(agents, 3))


def sparse_recovery(kit: Kit) -> Ways:
    """FISTA for the lasso, on several signals."""
    signals, rows, atoms = kit.size((32, 512, 1024), (4, 128, 256))

    def step(state: State, a: Array, y: Array) -> State:
        x, ahead = state
        moved = ahead - 0.1 * (ahead @ a.T - y) @ a
        shrunk = moved - kit.xp.clip(moved, -0.01, 0.01)
        return shrunk, shrunk + 0.8 * (shrunk - x)

    start = kit.normal(signals, atoms, scale=0.01)
    problem = kit.normal(rows, atoms, scale=rows**-0.5), kit.normal(signals, rows)
    return kit.repeat(step, 120, (start, start), *problem)


def spiking_train(kit: Kit) -> Ways:
    """Gradients through time of a recurrent layer of leaky neurons with soft spikes."""
    steps, batch, neurons = kit.size((100, 128, 256), (60, 16, 96))

    def loss(p: list[Array], x: Array) -> Array:
        def step(state: State, current: Array) -> tuple[State, Array]:
            voltage, spikes = state
            voltage = 0.9 * voltage * (1 - spikes) + current + spikes @ p[1]
            spikes = kit.sigmoid(2 * (voltage - 1))
            return (voltage, spikes), spikes

        rest = kit.zeros((batch, neurons), x)
        return (kit.scan(step, (rest, rest), x @ p[0])[1].mean(0) ** 2).sum()

    weights = [kit.normal(40, neurons, scale=0.1), kit.normal(neurons, neurons, scale=0.02)]
    return kit.once(kit.grad(loss), weights, kit.normal(steps, batch, 40))
