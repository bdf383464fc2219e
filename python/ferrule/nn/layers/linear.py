"""Linear maps of the last axis."""

from typing import Any

import ferrule.core as mx
from ferrule.core._runtime import linear
from ferrule.nn.layers._arguments import uniform_weights
from ferrule.nn.layers.base import Module
from ferrule.nn.layers.quantized import QQLinear, QuantizedLinear


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __call__(self, x: mx.array) -> mx.array:
        return x


class Linear(Module):
    """x @ weight.T + bias, with a weight of shape (output_dims, input_dims)."""

    def __init__(self, input_dims: int, output_dims: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = uniform_weights((output_dims, input_dims), input_dims)
        if bias:
            self.bias = uniform_weights((output_dims,), input_dims)

    def _extra_repr(self) -> str:
        outputs, inputs = self.weight.shape
        return f"input_dims={inputs}, output_dims={outputs}, bias={'bias' in self}"

    def __call__(self, x: mx.array) -> mx.array:
        return linear(x, self["weight"], self.get("bias"))

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> Module:
        """A `QuantizedLinear` of this layer, or with `quantize_input` a `QQLinear`."""
        kind = QQLinear if quantize_input else QuantizedLinear
        return kind.from_linear(self, group_size, bits, mode)


class Bilinear(Module):
    """Output i is x2 @ weight[i] @ x1 + bias[i]."""

    def __init__(
        self, input1_dims: int, input2_dims: int, output_dims: int, bias: bool = True
    ) -> None:
        super().__init__()
        self.weight = uniform_weights((output_dims, input2_dims, input1_dims), input1_dims)
        if bias:
            self.bias = uniform_weights((output_dims,), input1_dims)

    def _extra_repr(self) -> str:
        outputs, second, first = self.weight.shape
        return (
            f"input1_dims={first}, input2_dims={second}, output_dims={outputs}, "
            f"bias={'bias' in self}"
        )

    def __call__(self, x1: mx.array, x2: mx.array) -> mx.array:
        rows = mx.unflatten(x1 @ self.weight.flatten(0, 1).T, -1, self.weight.shape[:2])
        y = (rows @ x2[..., None]).squeeze(-1)
        return y + self.bias if "bias" in self else y
