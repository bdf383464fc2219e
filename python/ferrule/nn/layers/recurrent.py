"""Recurrent layers. They take (N, L, D) or (L, D), and give the state after every step.

A gated step of 16-bit floats is computed in float32, and so is the state that it hands to the next:
in 16 bits, a state that changes slowly would not change at all.
"""

from collections.abc import Callable

import ferrule.core as mx
from ferrule.nn._precision import rounded_like, widened
from ferrule.nn.layers._arguments import uniform_weights
from ferrule.nn.layers.base import Module


def _steps(layer: Module, x: mx.array, weight: mx.array, bias: mx.array | None) -> list[mx.array]:
    """The input's part in each step, from one product."""
    if x.ndim < 2 or x.shape[-2] == 0:
        raise ValueError(f"{type(layer).__name__}: x has shape {x.shape}, and so no steps.")
    parts = x @ weight.T
    return list(mx.unstack(parts if bias is None else parts + bias, axis=-2))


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
        states = []
        for part in _steps(self, x, self.Wxh, self.bias):
            hidden = self.nonlinearity(part if hidden is None else part + hidden @ self.Whh.T)
            states.append(hidden)
        return mx.stack(states, axis=-2)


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
        parts = _steps(self, x, self.Wx, self.b)
        if hidden is None:
            hidden = mx.zeros_like(parts[0][..., : self.hidden_size])
        states, carried, bias = [], widened(hidden), widened(self.bhn)
        for part in parts:
            recurrent = hidden @ self.Wh.T
            reset, update, candidate = _gates(part, 3)
            old_reset, old_update, recalled = _gates(recurrent, 3)
            if bias is not None:
                recalled = recalled + bias
            candidate = mx.tanh(candidate + mx.sigmoid(reset + old_reset) * recalled)
            kept = mx.sigmoid(update + old_update)
            carried = (1 - kept) * candidate + kept * carried
            hidden = rounded_like(carried, part, recurrent)
            states.append(hidden)
        return mx.stack(states, axis=-2)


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
        states, cells, carried = [], [], widened(cell)
        for part in _steps(self, x, self.Wx, self.bias):
            gates = part if hidden is None else part + hidden @ self.Wh.T
            admit, forget, candidate, emit = _gates(gates, 4)
            admitted = mx.sigmoid(admit) * mx.tanh(candidate)
            carried = admitted if carried is None else mx.sigmoid(forget) * carried + admitted
            hidden = rounded_like(mx.sigmoid(emit) * mx.tanh(carried), gates, cell)
            states.append(hidden)
            cells.append(carried)
        return mx.stack(states, axis=-2), rounded_like(mx.stack(cells, axis=-2), hidden)
