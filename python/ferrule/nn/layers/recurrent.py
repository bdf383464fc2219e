"""Recurrent layers. They take (N, L, D) or (L, D), and give the state after every step.

A gated step of 16-bit floats is computed in float32, and so is the state that it hands to the next:
in 16 bits, a state that changes slowly would not change at all.
"""

from collections.abc import Callable

import ferrule.core as mx
from ferrule.nn._precision import rounded_like, widened
from ferrule.nn.layers._arguments import uniform_weights
from ferrule.nn.layers.base import Module

_Arrays = list[mx.array]


def _parts(layer: Module, x: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
    """The input's part in each step, from one product, with the steps along the first axis."""
    if x.ndim < 2 or x.shape[-2] == 0:
        raise ValueError(f"{type(layer).__name__}: x has shape {x.shape}, and so no steps.")
    parts = mx.contiguous(mx.moveaxis(x, -2, 0)) @ weight.T
    return parts if bias is None else parts + bias


def _or_zeros(state: mx.array | None, parts: mx.array, size: int) -> mx.array:
    return mx.zeros((*parts.shape[1:-1], size), parts.dtype) if state is None else state


def _run(
    step: Callable[[_Arrays, mx.array], _Arrays], state: _Arrays, parts: mx.array, kept: int = 1
) -> _Arrays:
    """The first `kept` of the state after every step."""
    first = step(state, parts[0])
    if parts.shape[0] == 1:
        return [mx.expand_dims(each, -2) for each in first[:kept]]

    def turn(before: _Arrays, part: mx.array) -> tuple[_Arrays, _Arrays]:
        after = step(before, part)
        return after, after[:kept]

    # A state that is given may be narrower than the steps make it, or be shared by the batch.
    state = [
        mx.broadcast_to(given.astype(made.dtype), made.shape)
        for given, made in zip(state, first, strict=True)
    ]
    return [mx.moveaxis(each, 0, -2) for each in mx.scan(turn, state, parts)[1]]


def _gates(x: mx.array, count: int) -> list[mx.array]:
    return [widened(gate) for gate in mx.split(x, count, axis=-1)]


class RNN(Module):
    """h = nonlinearity(Wxh x + Whh h + bias), with tanh by default."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Callable[[mx.array], mx.array] | None = None,
    ) -> None:
        super().__init__()
        if nonlinearity is not None and not callable(nonlinearity):
            raise ValueError(f"RNN: nonlinearity is {nonlinearity!r}, which cannot be called.")
        self.nonlinearity = mx.tanh if nonlinearity is None else nonlinearity
        self.hidden_size = hidden_size
        self.Wxh = uniform_weights((hidden_size, input_size), hidden_size)
        self.Whh = uniform_weights((hidden_size, hidden_size), hidden_size)
        self.bias = uniform_weights((hidden_size,), hidden_size) if bias else None

    def _extra_repr(self) -> str:
        return (
            f"input_dims={self.Wxh.shape[1]}, hidden_size={self.hidden_size}, "
            f"nonlinearity={self.nonlinearity}, bias={'bias' in self}"
        )

    def __call__(self, x: mx.array, hidden: mx.array | None = None) -> mx.array:
        def step(state: _Arrays, part: mx.array) -> _Arrays:
            return [self.nonlinearity(part + state[0] @ self.Whh.T)]

        parts = _parts(self, x, self.Wxh, self.bias)
        return _run(step, [_or_zeros(hidden, parts, self.hidden_size)], parts)[0]


class GRU(Module):
    """The gated recurrent unit. The weights' rows are the reset gate, the update gate and the
    candidate. `bhn` is the bias that the reset gate scales."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.Wx = uniform_weights((3 * hidden_size, input_size), hidden_size)
        self.Wh = uniform_weights((3 * hidden_size, hidden_size), hidden_size)
        self.b = uniform_weights((3 * hidden_size,), hidden_size) if bias else None
        self.bhn = uniform_weights((hidden_size,), hidden_size) if bias else None

    def _extra_repr(self) -> str:
        return f"input_dims={self.Wx.shape[1]}, hidden_size={self.hidden_size}, bias={'b' in self}"

    def __call__(self, x: mx.array, hidden: mx.array | None = None) -> mx.array:
        def step(state: _Arrays, part: mx.array) -> _Arrays:
            recurrent = state[0] @ self.Wh.T
            reset, update, candidate = _gates(part, 3)
            old_reset, old_update, recalled = _gates(recurrent, 3)
            if self.bhn is not None:
                recalled = recalled + widened(self.bhn)
            candidate = mx.tanh(candidate + mx.sigmoid(reset + old_reset) * recalled)
            kept = mx.sigmoid(update + old_update)
            carried = (1 - kept) * candidate + kept * state[-1]
            return [rounded_like(carried, part, recurrent), carried][: len(state)]

        parts = _parts(self, x, self.Wx, self.b)
        hidden = _or_zeros(hidden, parts, self.hidden_size)
        # A state of 16 bits is carried in float32 as well.
        is_narrow = mx.result_type(hidden, parts, self.Wh).size == 2
        return _run(step, [hidden, widened(hidden)] if is_narrow else [hidden], parts)[0]


class LSTM(Module):
    """Long short-term memory. It gives the hidden states and the cells. The weights' rows are the
    input gate, the forget gate, the candidate and the output gate."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.Wx = uniform_weights((4 * hidden_size, input_size), hidden_size)
        self.Wh = uniform_weights((4 * hidden_size, hidden_size), hidden_size)
        self.bias = uniform_weights((4 * hidden_size,), hidden_size) if bias else None

    def _extra_repr(self) -> str:
        return (
            f"input_dims={self.Wx.shape[1]}, hidden_size={self.hidden_size}, bias={'bias' in self}"
        )

    def __call__(
        self, x: mx.array, hidden: mx.array | None = None, cell: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        def step(state: _Arrays, part: mx.array) -> _Arrays:
            gates = part + state[0] @ self.Wh.T
            admit, forget, candidate, emit = _gates(gates, 4)
            carried = mx.sigmoid(forget) * state[1] + mx.sigmoid(admit) * mx.tanh(candidate)
            return [rounded_like(mx.sigmoid(emit) * mx.tanh(carried), gates, cell), carried]

        parts = _parts(self, x, self.Wx, self.bias)
        first = [_or_zeros(given, parts, self.hidden_size) for given in (hidden, cell)]
        states, cells = _run(step, [first[0], widened(first[1])], parts, kept=2)
        return states, rounded_like(cells, states)
