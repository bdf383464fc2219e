"""The update rules.

Parameters keep their dtypes. For 16-bit floats the state is float32, and an update is computed in
float32 and rounded once: in 16 bits, running averages would underflow or stop moving.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import ferrule.core as mx
from ferrule.nn._precision import is_narrow, widened
from ferrule.optimizers.base import MultiOptimizer as MultiOptimizer
from ferrule.optimizers.base import Optimizer as Optimizer
from ferrule.optimizers.base import Rate, State
from ferrule.optimizers.base import clip_grad_norm as clip_grad_norm
from ferrule.utils import tree_map

_Leaf = tuple[mx.array, mx.array, State]


def _zeros(parameter: mx.array, shape: Sequence[int]) -> mx.array:
    """They are one element, broadcast, so a state that is never moved takes no memory."""
    dtype = mx.float32 if is_narrow(parameter) else parameter.dtype
    return mx.broadcast_to(mx.zeros((), dtype), shape)


def _keep(state: State, name: str, value: mx.array) -> mx.array:
    state[name] = value.astype(state[name].dtype)
    return value


def _average(state: State, name: str, decay: float | mx.array, seen: mx.array) -> mx.array:
    """Moves a running average towards `seen`."""
    return _keep(state, name, decay * state[name] + (1 - decay) * seen)


def _is_plain(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float)


@mx.compile
def _apply_rule(
    name: str, settings: dict[str, Any], shared: State, leaves: list[_Leaf]
) -> tuple[list[mx.array], list[State]]:
    """The new parameters and states, for each gradient, parameter and state."""
    rule: _Rule = object.__new__(globals()[name])
    vars(rule).update(settings, _state=shared)
    return [rule.apply_single(*leaf) for leaf in leaves], [state for _, _, state in leaves]


class _Rule(Optimizer):
    """An optimizer whose state for a parameter is arrays like it, which start at zero."""

    _slots: ClassVar[tuple[str, ...]] = ("v",)
    _last_settings = ""

    def __init__(self, learning_rate: Rate | None, **not_negative: float) -> None:
        super().__init__()
        for name, value in not_negative.items():
            if value < 0:
                raise ValueError(f"{type(self).__name__}: {name} is {value}, which is negative.")
            setattr(self, name, value)
        if learning_rate is not None:
            self._maybe_schedule("learning_rate", learning_rate)

    def _checked_betas(self, betas: Sequence[float]) -> Sequence[float]:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"{type(self).__name__}: betas is {betas}, but must be two numbers in [0, 1)."
            )
        return betas

    def init_single(self, parameter: mx.array, state: State) -> None:
        """Fills the empty `state` of one parameter."""
        for name in self._slots:
            state[name] = _zeros(parameter, parameter.shape)

    def _widen_state(self, state: State) -> None:
        """For a state that was saved in 16 bits, where a sum of squares may have overflowed."""
        for name in self._slots:
            if is_narrow(state.get(name)):
                largest = mx.finfo(state[name].dtype).max
                state[name] = mx.minimum(widened(state[name]), largest)

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        raise NotImplementedError

    def _apply_to_all(self, gradients: Any, parameters: Any, states: State) -> Any:
        """One compiled call, unless the rule is a user's or its settings keep changing."""
        own = ("_state", "_schedulers", "_last_settings")
        settings = {name: value for name, value in vars(self).items() if name not in own}
        if type(self).__module__ != __name__ or not _is_plain(list(settings.values())):
            return super()._apply_to_all(gradients, parameters, states)
        earlier, self._last_settings = self._last_settings, repr(settings)
        if earlier != self._last_settings:
            return super()._apply_to_all(gradients, parameters, states)
        leaves: list[Any] = []
        tree_map(lambda *leaf: leaves.append(leaf), gradients, parameters, states)
        shared = {name: value for name, value in self.state.items() if isinstance(value, mx.array)}
        moved, changed = _apply_rule(type(self).__name__, settings, shared, leaves)
        for (_, _, state), new in zip(leaves, changed, strict=True):
            state.update(new)
        remaining = iter(moved)
        return tree_map(lambda _: next(remaining), gradients)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        """Gives one parameter's new value, and updates its `state`."""
        self._widen_state(state)
        return self._moved(widened(gradient), widened(parameter), state).astype(parameter.dtype)


class SGD(_Rule):
    """Gradient descent. With momentum, v = momentum v + (1 - dampening) g is followed instead.

    `weight_decay` adds that much of the parameter to the gradient.
    """

    momentum: float
    weight_decay: float

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("SGD: nesterov needs momentum, and no dampening.")
        super().__init__(learning_rate, momentum=momentum, weight_decay=weight_decay)
        self.dampening = dampening
        self.nesterov = nesterov

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        if self.momentum:
            carried = self.momentum * state["v"]
            velocity = _keep(state, "v", carried + (1 - self.dampening) * gradient)
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        return parameter - self.learning_rate * gradient


class RMSprop(_Rule):
    """Divides the gradient by its running root mean square (Tieleman and Hinton, 2012)."""

    alpha: float
    eps: float

    def __init__(self, learning_rate: Rate, alpha: float = 0.99, eps: float = 1e-8) -> None:
        super().__init__(learning_rate, alpha=alpha, eps=eps)

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        squares = _average(state, "v", self.alpha, mx.square(gradient))
        return parameter - self.learning_rate * gradient / (mx.sqrt(squares) + self.eps)


class Adagrad(_Rule):
    """Divides the gradient by the root of the sum of all its squares (Duchi et al., 2011)."""

    eps: float

    def __init__(self, learning_rate: Rate, eps: float = 1e-8) -> None:
        super().__init__(learning_rate, eps=eps)

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        squares = _keep(state, "v", state["v"] + mx.square(gradient))
        return parameter - self.learning_rate * gradient / (mx.sqrt(squares) + self.eps)


class AdaDelta(_Rule):
    """Scales the gradient by the size of past steps over that of past gradients (Zeiler, 2012)."""

    _slots = ("v", "u")
    rho: float
    eps: float

    def __init__(self, learning_rate: Rate, rho: float = 0.9, eps: float = 1e-6) -> None:
        super().__init__(learning_rate, rho=rho, eps=eps)

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        squares = _average(state, "v", self.rho, mx.square(gradient))
        change = mx.sqrt((state["u"] + self.eps) / (squares + self.eps)) * gradient
        _average(state, "u", self.rho, mx.square(change))
        return parameter - self.learning_rate * change


class Adam(_Rule):
    """The running mean of the gradient over its root mean square (Kingma and Ba, 2015).

    As in MLX, and unlike PyTorch, `bias_correction` is off unless asked for.
    """

    _slots = ("m", "v")
    eps: float

    def __init__(
        self,
        learning_rate: Rate,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        bias_correction: bool = False,
    ) -> None:
        super().__init__(learning_rate, eps=eps)
        self.betas = self._checked_betas(betas)
        self.bias_correction = bias_correction

    def _widen_state(self, state: State) -> None:
        squares = state["v"]
        super()._widen_state(state)
        if squares.dtype == mx.float16:
            # Where the squares underflowed and the mean did not, a step would divide it by `eps`.
            state["v"] = mx.where(squares == 0, mx.square(state["m"]), state["v"])

    def _filled(self, beta: float) -> mx.array | float:
        """1 - beta ** step: the weight that a running average has gathered."""
        return -mx.expm1(math.log(beta) * self.step) if beta else 1.0

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        first, second = self.betas
        mean = _average(state, "m", first, gradient)
        squares = _average(state, "v", second, mx.square(gradient))
        if self.bias_correction:
            mean, squares = mean / self._filled(first), squares / self._filled(second)
        return parameter - self.learning_rate * mean / (mx.sqrt(squares) + self.eps)


class AdamW(Adam):
    """`Adam`, with the parameter shrunk apart from the gradient (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        learning_rate: Rate,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        bias_correction: bool = False,
    ) -> None:
        super().__init__(learning_rate, betas, eps, bias_correction)
        self.weight_decay = weight_decay

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        shrunk = parameter * (1 - self.learning_rate * self.weight_decay)
        return super()._moved(gradient, shrunk, state)


class Adamax(Adam):
    """`Adam` with a decaying maximum for the root mean square, and no bias correction."""

    def __init__(
        self, learning_rate: Rate, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(learning_rate, betas, eps)

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        first, second = self.betas
        mean = _average(state, "m", first, gradient)
        largest = _keep(state, "v", mx.maximum(second * state["v"], mx.abs(gradient)))
        return parameter - self.learning_rate * mean / (largest + self.eps)


class Lion(_Rule):
    """Steps by the sign of the momentum (Chen et al., 2023). It wants a lower rate than `AdamW`."""

    _slots = ("m",)
    weight_decay: float

    def __init__(
        self, learning_rate: Rate, betas: Sequence[float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__(learning_rate, weight_decay=weight_decay)
        self.betas = self._checked_betas(betas)

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        first, second = self.betas
        direction = mx.sign(first * state["m"] + (1 - first) * gradient)
        _average(state, "m", second, gradient)
        return parameter - self.learning_rate * (direction + self.weight_decay * parameter)


def _root_mean_square(x: mx.array) -> mx.array:
    return mx.sqrt(mx.mean(mx.square(x)))


class Adafactor(_Rule):
    """Keeps a matrix's mean squares only by row and by column (Shazeer and Stern, 2018).

    `eps` is what is added to the squares, and the least size that `scale_parameter` scales a step
    by. With `relative_step` the rate is min(0.01, 1 / sqrt(step)), or with `warmup_init` rises
    from 0, and `learning_rate` is not used. `beta_1` adds momentum.
    """

    _slots = ("exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_sq", "exp_avg")

    def __init__(
        self,
        learning_rate: Rate | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta_1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
    ) -> None:
        if learning_rate is None and not relative_step:
            raise ValueError("Adafactor: without relative_step it needs a learning_rate.")
        super().__init__(learning_rate)
        self.eps = eps
        self.clip_threshold = clip_threshold
        self.decay_rate = decay_rate
        self.beta_1 = beta_1
        self.weight_decay = weight_decay
        self.scale_parameter = scale_parameter
        self.relative_step = relative_step
        self.warmup_init = warmup_init

    def init_single(self, parameter: mx.array, state: State) -> None:
        """Fills the empty `state` of one parameter."""
        if parameter.ndim >= 2:
            *batch, rows, columns = parameter.shape
            state["exp_avg_sq_row"] = _zeros(parameter, (*batch, rows))
            state["exp_avg_sq_col"] = _zeros(parameter, (*batch, columns))
        else:
            state["exp_avg_sq"] = _zeros(parameter, parameter.shape)
        if self.beta_1 is not None:
            state["exp_avg"] = _zeros(parameter, parameter.shape)

    def _rate(self, step: mx.array, parameter: mx.array) -> mx.array:
        if self.relative_step:
            rate = mx.minimum(1e-6 * step if self.warmup_init else 1e-2, mx.rsqrt(step))
        else:
            rate = self.learning_rate
        if self.scale_parameter:
            return rate * mx.maximum(self.eps[1], _root_mean_square(parameter))
        return rate

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        step = self.step.astype(mx.float32)
        decay = 1 - step**self.decay_rate
        squares = mx.square(gradient) + self.eps[0]
        if gradient.ndim >= 2:
            rows = _average(state, "exp_avg_sq_row", decay, mx.mean(squares, -1))
            columns = _average(state, "exp_avg_sq_col", decay, mx.mean(squares, -2))
            shares = rows / mx.mean(rows, -1, keepdims=True)
            change = gradient * mx.rsqrt(shares)[..., None] * mx.rsqrt(columns)[..., None, :]
        else:
            change = gradient * mx.rsqrt(_average(state, "exp_avg_sq", decay, squares))
        rate = self._rate(step, parameter)
        change = change * (rate / mx.maximum(1.0, _root_mean_square(change) / self.clip_threshold))
        if self.beta_1 is not None:
            change = _average(state, "exp_avg", self.beta_1, change)
        return parameter * (1 - self.weight_decay * rate) - change


class Muon(_Rule):
    """Momentum, made nearly orthogonal for each matrix (Jordan et al., 2024).

    The axes after a weight's first count as one. Give embeddings, output layers and vectors to
    another optimizer, by `MultiOptimizer`. For a 16-bit matrix of at least 512 by 512, the
    iteration's matmuls are in float16, which a GPU runs many times as fast.
    """

    momentum: float
    weight_decay: float

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float = 0.95,
        weight_decay: float = 0.01,
        nesterov: bool = True,
        ns_steps: int = 5,
    ) -> None:
        super().__init__(learning_rate, momentum=momentum, weight_decay=weight_decay)
        self.nesterov = nesterov
        self.ns_steps = ns_steps

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        """Gives one parameter's new value, and updates its `state`."""
        self._widen_state(state)
        return self._moved(widened(gradient), parameter, state).astype(parameter.dtype)

    def _orthogonalized(self, x: mx.array, may_round: bool) -> mx.array:
        """A Newton-Schulz iteration, which takes every singular value close to 1."""
        if x.shape[0] > x.shape[1]:
            return self._orthogonalized(x.T, may_round).T
        x = x / (mx.linalg.norm(x) + 1e-7)
        if may_round and x.shape[0] >= 512:
            x = x.astype(mx.float16)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * (gram @ gram)) @ x
        return widened(x)

    def _moved(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        may_round, parameter = is_narrow(parameter), widened(parameter)
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        change = _average(state, "v", self.momentum, gradient)
        if self.nesterov:
            change = self.momentum * change + (1 - self.momentum) * gradient
        if change.ndim >= 2:
            matrix = change.flatten(1)
            rows, columns = matrix.shape
            orthogonal = self._orthogonalized(matrix, may_round).reshape(change.shape)
            change = orthogonal * math.sqrt(max(1, rows / columns))
        return parameter - self.learning_rate * change
