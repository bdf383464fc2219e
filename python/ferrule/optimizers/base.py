"""What every optimizer shares: its state, its schedules, and the walk over the parameters."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import ferrule.core as mx
from ferrule.core._runtime import is_ready_to_update
from ferrule.nn import Module
from ferrule.nn.utils import _clip_by_norm
from ferrule.optimizers.schedulers import Schedule
from ferrule.utils import tree_flatten, tree_map, tree_map_with_path, tree_merge

Rate = float | mx.array | Schedule
State = dict[str, Any]
_BRANCHES = (dict, list, tuple)
# In the state, it goes before a parameter's name that the optimizer uses itself, such as "step".
_ESCAPE = "parameter:"


class _OwnState(State):
    """Once another is assigned in its place, it keeps its values, and `compile` follows its
    attribute `_successor` to that one."""

    _successor: State

    def __reduce__(self) -> tuple[type[State], tuple[State]]:
        return dict, (dict(self),)


def _children(tree: Any) -> Any:
    return tree.items() if isinstance(tree, dict) else enumerate(tree)


def _take_saved(state: Any, path: str) -> Any:
    """Removes and gives the branch at a dotted path, or else `{}`."""
    key: Any
    key, _, below = path.partition(".")
    if isinstance(state, list) and key.isdecimal() and int(key) < len(state):
        key = int(key)
    elif not isinstance(state, dict) or key not in state:
        return {}
    branch = state[key]
    if below:
        return _take_saved(branch, below)
    if not isinstance(branch, _BRANCHES):
        return {}
    state[key] = {}
    return branch


def _state_of(state: Any, key: Any, child: Any) -> Any:
    """The part of `state` for a child of the parameters, made if it is missing.

    A state that was saved by its paths has lost its empty branches, or has `{}` for them. Its keys
    have become text, and were split at their dots.
    """
    if isinstance(state, list):
        state.extend({} for _ in range(len(state), key + 1))
    elif key not in state:
        state[key] = _take_saved(state, str(key))
    if isinstance(child, (list, tuple)) and not state[key]:
        state[key] = []
    elif isinstance(child, dict) and isinstance(state[key], list):
        state[key] = {str(place): part for place, part in enumerate(state[key])}
    return state[key]


def _check_gradients(gradients: Any, parameters: Any, path: str) -> None:
    for key, gradient in _children(gradients):
        try:
            parameter = parameters[key]
        except (LookupError, TypeError):
            raise ValueError(f"There is a gradient for {path}{key}, but no parameter.") from None
        is_branch = isinstance(gradient, _BRANCHES)
        if is_branch and not gradient:
            continue
        if is_branch == isinstance(parameter, mx.array) or not (
            is_branch or isinstance(gradient, mx.array)
        ):
            raise ValueError(
                f"The gradient for {path}{key} is a {type(gradient).__name__}, "
                f"but the parameter is a {type(parameter).__name__}."
            )
        if is_branch:
            _check_gradients(gradient, parameter, f"{path}{key}.")
        elif gradient.shape != parameter.shape:
            raise ValueError(
                f"The gradient for {path}{key} has shape {gradient.shape}, "
                f"but the parameter has shape {parameter.shape}."
            )


class Optimizer:
    """A rule that moves parameters by their gradients.

    A subclass defines `init_single` and `apply_single`. `schedulers` maps names in the state to
    functions of the step.
    """

    def __init__(self, schedulers: dict[str, Schedule] | None = None) -> None:
        self._state = _OwnState(step=mx.array(0, mx.uint64))
        self._schedulers = dict(schedulers or {})

    @property
    def state(self) -> State:
        """The step, the learning rate, and a tree like the parameters of what is kept for each.

        Save it with `tree_flatten`, and assign it to resume. A compiled function that holds the
        earlier state then uses the new one.
        """
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        if not isinstance(state, dict):
            raise ValueError(f"An optimizer's state is a dict, not a {type(state).__name__}.")
        if state is self._state:
            return
        if isinstance(state, _OwnState) and hasattr(state, "_successor"):
            del state._successor
        else:
            state = _OwnState(tree_map(copy.copy, state))
        self._state._successor = state
        self._state = state

    @property
    def step(self) -> mx.array:
        """How many updates have been made."""
        step: mx.array = self.state["step"]
        return step

    @property
    def learning_rate(self) -> mx.array:
        """That of the latest update. A schedule sets it anew at each."""
        rate: mx.array = self.state["learning_rate"]
        return rate

    @learning_rate.setter
    def learning_rate(self, rate: float | mx.array) -> None:
        self.state["learning_rate"] = mx.array(rate)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _state=_OwnState(attributes["_state"]))

    def _maybe_schedule(self, name: str, value: Rate) -> None:
        if callable(value):
            self._schedulers[name] = value
            self.state[name] = mx.array(value(self.step))
        else:
            self.state[name] = value if isinstance(value, mx.array) else mx.array(float(value))

    def init_single(self, parameter: mx.array, state: State) -> None:
        """Fills the empty `state` of one parameter."""
        raise NotImplementedError

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: State) -> mx.array:
        """Gives one parameter's new value, and updates its `state`."""
        raise NotImplementedError

    def init(self, parameters: Any) -> None:
        """Makes the state of the parameters that have none, as the first update would."""
        self._init_missing(parameters)

    def _init_missing(self, parameters: Any) -> None:
        if escapes := self._escapes(parameters):
            parameters = {escapes.get(key, key): child for key, child in parameters.items()}
        self._init_branch(parameters, self.state)

    def _escapes(self, parameters: Any) -> dict[str, str]:
        """The keys in the state of the parameters that cannot have their own names there."""

        def is_taken(name: str) -> bool:
            is_own = name in self._schedulers or not isinstance(self.state.get(name, {}), _BRANCHES)
            return is_own or name.startswith(_ESCAPE)

        names = parameters if isinstance(parameters, dict) else ()
        return {name: _ESCAPE + name for name in names if is_taken(str(name).partition(".")[0])}

    def _init_branch(self, parameters: Any, state: Any) -> None:
        pairs = [(child, _state_of(state, key, child)) for key, child in _children(parameters)]
        for child, own in pairs:
            if isinstance(child, _BRANCHES):
                self._init_branch(child, own)
            elif not own:
                self.init_single(child, own)

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        """New values of the parameters that have a gradient, in a tree like the gradients."""
        return self._checked_step(gradients, parameters)()

    def _checked_step(self, gradients: Any, parameters: Any) -> Callable[[], Any]:
        """Refuses gradients that do not fit, and gives the function that applies them."""
        if not is_ready_to_update(gradients, parameters, self.state):
            _check_gradients(gradients, parameters, "")
            self._init_missing(gradients)
        return functools.partial(self._step, gradients, parameters)

    def _step(self, gradients: Any, parameters: Any) -> Any:
        for name, schedule in self._schedulers.items():
            self.state[name] = mx.array(schedule(self.step))
        self.state["step"] = self.step + 1
        escaped = {name: self.state[key] for name, key in self._escapes(gradients).items()}
        return self._apply_to_all(gradients, parameters, self.state | escaped)

    def _apply_to_all(self, gradients: Any, parameters: Any, states: State) -> Any:
        return tree_map(self.apply_single, gradients, parameters, states)

    def update(self, model: Module, gradients: Any) -> None:
        """Gives the model its new parameters. Evaluate them and `state` to do the work."""
        model.update(self.apply_gradients(gradients, model))


class MultiOptimizer(Optimizer):
    """Gives each parameter to the first optimizer whose filter takes its path and its gradient.

    The last optimizer has no filter, and takes the rest.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        filters: Sequence[Callable[[str, mx.array], bool]] = (),
    ) -> None:
        super().__init__()
        if len(filters) != len(optimizers) - 1:
            raise ValueError(
                f"MultiOptimizer: {len(optimizers)} optimizers need {len(optimizers) - 1} "
                f"filters, but there are {len(filters)}."
            )
        self.optimizers = list(optimizers)
        self.filters: list[Callable[[str, mx.array], bool]] = [
            *filters,
            lambda path, gradient: True,
        ]

    @property
    def state(self) -> State:
        """The states of the optimizers, under "states"."""
        return {"states": [optimizer.state for optimizer in self.optimizers]}

    @state.setter
    def state(self, state: State) -> None:
        if len(state.get("states", ())) != len(self.optimizers):
            raise ValueError(f'MultiOptimizer: a state needs {len(self.optimizers)} "states".')
        for optimizer, own in zip(self.optimizers, state["states"], strict=True):
            optimizer.state = own

    @property
    def step(self) -> mx.array:
        """How many updates have been made."""
        return self.optimizers[0].step

    @property
    def learning_rate(self) -> mx.array:
        """The first optimizer's. Assigning sets that of all."""
        return self.optimizers[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float | mx.array) -> None:
        for optimizer in self.optimizers:
            optimizer.learning_rate = rate

    def _shares(self, tree: Any) -> list[tuple[Optimizer, Any]]:
        """For each optimizer the tree, with `{}` for the leaves of the others."""
        owners = {
            path: next(place for place, takes in enumerate(self.filters) if takes(path, leaf))
            for path, leaf in tree_flatten(tree)
        }

        def share(place: int) -> Any:
            return tree_map_with_path(lambda path, x: x if owners[path] == place else {}, tree)

        return [(optimizer, share(place)) for place, optimizer in enumerate(self.optimizers)]

    def init(self, parameters: Any) -> None:
        """Makes each optimizer's state for its parameters."""
        for optimizer, share in self._shares(parameters):
            optimizer.init(share)

    def _checked_step(self, gradients: Any, parameters: Any) -> Callable[[], Any]:
        """No optimizer moves before all have taken their gradients."""
        steps = []
        for optimizer, share in self._shares(gradients):
            step = optimizer._checked_step(share, parameters)
            if type(optimizer).apply_gradients is not Optimizer.apply_gradients:
                step = functools.partial(optimizer.apply_gradients, share, parameters)
            steps.append(step)
        return lambda: functools.reduce(tree_merge, [step() for step in steps])


def clip_grad_norm(grads: Any, max_norm: float) -> tuple[Any, mx.array]:
    """The gradients, scaled down if their joint norm exceeds `max_norm`, and that norm."""
    return _clip_by_norm(grads, max_norm, lambda squares: squares)
