"""Recurrent layers. They take (N, L, D) or (L, D), and give the state after every step."""

from collections.abc import Callable

import ferrule.core as mx
from ferrule.nn.layers._arguments import uniform_weights
from ferrule.nn.layers.base import Module


def _steps(layer: Module, x: mx.array, weight: mx.array, bias: mx.array | None) -> list[mx.array]:
    """The input's part in each step, from one product."""
    if x.ndim < 2 or x.shape[-2] == 0:
        raise ValueError(f"{type(layer).__name__}: x has shape {x.shape}, and so no steps.")
    parts = x @ weight.T
    return list(mx.unstack(parts if bias is None else parts + bias, axis=-2))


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
        states = []
        for part in _steps(self, x, self.Wx, self.b):
            reset, update, candidate = mx.split(part, 3, axis=-1)
            if hidden is None:
                hidden = mx.zeros_like(reset)
            old_reset, old_update, recalled = mx.split(hidden @ self.Wh.T, 3, axis=-1)
            if self.bhn is not None:
                recalled = recalled + self.bhn
            candidate = mx.tanh(candidate + mx.sigmoid(reset + old_reset) * recalled)
            kept = mx.sigmoid(update + old_update)
            hidden = (1 - kept) * candidate + kept * hidden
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
        states, cells = [], []
        for part in _steps(self, x, self.Wx, self.bias):
            gates = part if hidden is None else part + hidden @ self.Wh.T
            admit, forget, candidate, emit = mx.split(gates, 4, axis=-1)
            admitted = mx.sigmoid(admit) * mx.tanh(candidate)
            cell = admitted if cell is None else mx.sigmoid(forget) * cell + admitted
            hidden = mx.sigmoid(emit) * mx.tanh(cell)
            states.append(hidden)
            cells.append(cell)
        return mx.stack(states, axis=-2), mx.stack(cells, axis=-2)
