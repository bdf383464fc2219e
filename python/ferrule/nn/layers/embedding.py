"""Tables of vectors."""

import math

import ferrule.core as mx
from ferrule.nn.layers.base import Module
from ferrule.nn.layers.quantized import QuantizedEmbedding


class Embedding(Module):
    """Gives, for each integer, that row of a (num_embeddings, dims) weight."""

    def __init__(self, num_embeddings: int, dims: int) -> None:
        super().__init__()
        self.weight = mx.random.normal((num_embeddings, dims), scale=math.sqrt(1 / max(dims, 1)))

    def _extra_repr(self) -> str:
        return ", ".join(map(str, self.weight.shape))

    def __call__(self, x: mx.array) -> mx.array:
        return self.weight[x]

    def as_linear(self, x: mx.array) -> mx.array:
        """x @ weight.T, for a model whose output shares the table."""
        return x @ self.weight.T

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> Module:
        """A `QuantizedEmbedding` of this layer."""
        if quantize_input:
            raise ValueError("Embedding: its input is indices, which cannot be quantized.")
        return QuantizedEmbedding.from_embedding(self, group_size, bits, mode)
