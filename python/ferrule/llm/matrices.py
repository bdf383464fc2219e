"""A layer's weight, of shape (outputs, inputs), in full or quantized."""

from dataclasses import asdict, dataclass
from typing import Any, Protocol

import ferrule.core as mx
from ferrule.llm.config import Config

BITS = (2, 3, 4, 5, 6, 8)


class Matrix(Protocol):
    def __call__(self, x: mx.array) -> mx.array:
        """x @ matrix.T."""

    def rows(self, indices: mx.array) -> mx.array:
        """As an embedding table."""


class Dense:
    def __init__(self, weight: mx.array) -> None:
        self._weight = weight
        self._transposed = weight.T

    def __call__(self, x: mx.array) -> mx.array:
        return x @ self._transposed

    def rows(self, indices: mx.array) -> mx.array:
        return self._weight[indices]


@dataclass(frozen=True)
class Format:
    group_size: int
    bits: int
    mode: str = "affine"

    @classmethod
    def read(cls, section: Config) -> "Format":
        mode = section.choice("mode", ("affine", "mxfp4", "mxfp8", "nvfp4"), "affine")
        return cls(section.integer("group_size"), section.integer("bits"), mode)


class Quantized:
    def __init__(self, parts: list[mx.array], form: Format, dtype: mx.Dtype) -> None:
        self._parts = parts
        self._arguments: tuple[Any, ...] = (
            *(*parts, None)[:3],
            True,
            form.group_size,
            form.bits,
            form.mode,
        )
        self._form = asdict(form)
        self._dtype = dtype

    def __call__(self, x: mx.array) -> mx.array:
        return mx.quantized_matmul(x, *self._arguments)

    def rows(self, indices: mx.array) -> mx.array:
        codes, scales, *biases = (part[indices] for part in self._parts)
        return mx.dequantize(
            codes, scales, biases[0] if biases else None, dtype=self._dtype, **self._form
        )
