"""The transformer of Vaswani et al., "Attention Is All You Need" (2017), and its parts."""

from collections.abc import Callable
from typing import Any, ClassVar

import ferrule.core as mx
from ferrule.nn import utils
from ferrule.nn.layers.activations import relu
from ferrule.nn.layers.base import Module
from ferrule.nn.layers.dropout import Dropout
from ferrule.nn.layers.linear import Linear
from ferrule.nn.layers.normalization import LayerNorm

Activation = Callable[[mx.array], mx.array]
Mask = mx.array | str | None


class MultiHeadAttention(Module):
    """Attention with projections before and after. Every size that is left out is `dims`, except
    that `value_input_dims` follows `key_input_dims`."""

    def __init__(
        self,
        dims: int,
        num_heads: int,
        query_input_dims: int | None = None,
        key_input_dims: int | None = None,
        value_input_dims: int | None = None,
        value_dims: int | None = None,
        value_output_dims: int | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        value_dims = value_dims or dims
        for size in (dims, value_dims):
            if num_heads < 1 or size % num_heads:
                raise ValueError(
                    f"MultiHeadAttention: {size} features do not divide into {num_heads} heads."
                )
        self.num_heads = num_heads
        self.query_proj = Linear(query_input_dims or dims, dims, bias)
        self.key_proj = Linear(key_input_dims or dims, dims, bias)
        self.value_proj = Linear(value_input_dims or key_input_dims or dims, value_dims, bias)
        self.out_proj = Linear(value_dims, value_output_dims or dims, bias)

    def _heads(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (self.num_heads, -1)).swapaxes(1, 2)

    def __call__(
        self, queries: mx.array, keys: mx.array, values: mx.array, mask: Mask = None
    ) -> mx.array:
        """The inputs are (N, L, D). The mask is as `fast.scaled_dot_product_attention` takes it."""
        q = self._heads(self.query_proj(queries))
        k = self._heads(self.key_proj(keys))
        v = self._heads(self.value_proj(values))
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)
        return self.out_proj(mixed.swapaxes(1, 2).flatten(-2))

    @staticmethod
    def create_additive_causal_mask(N: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        """N by N: the dtype's lowest number where the key comes after the query, else 0."""
        positions = mx.arange(N)
        return (positions[:, None] < positions).astype(dtype) * mx.finfo(dtype).min


class _Layer(Module):
    """Residual branches: attention of the kinds named, and then a perceptron."""

    _attentions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: Activation = relu,
        norm_first: bool = True,
    ) -> None:
        super().__init__()
        branches = range(1, len(self._attentions) + 2)
        for name in self._attentions:
            self[name] = MultiHeadAttention(dims, num_heads)
        for branch in branches:
            self[f"ln{branch}"] = LayerNorm(dims)
        self.linear1 = Linear(dims, mlp_dims or 4 * dims)
        self.linear2 = Linear(mlp_dims or 4 * dims, dims)
        for branch in branches:
            self[f"dropout{branch}"] = Dropout(dropout)
        self.activation = activation
        self.norm_first = norm_first

    def _residual(self, x: mx.array, norm: LayerNorm, branch: Activation) -> mx.array:
        return x + branch(norm(x)) if self.norm_first else norm(x + branch(x))

    def _perceptron(self, x: mx.array, dropout: Dropout) -> mx.array:
        return self.linear2(dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_Layer):
    """Self-attention and a perceptron. Each is normalised before, or without `norm_first` after."""

    _attentions = ("attention",)

    def __call__(self, x: mx.array, mask: Mask) -> mx.array:
        x = self._residual(x, self.ln1, lambda y: self.dropout1(self.attention(y, y, y, mask)))
        return self._residual(x, self.ln2, lambda y: self._perceptron(y, self.dropout2))


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to a memory, and a perceptron."""

    _attentions = ("self_attention", "cross_attention")

    def __call__(self, x: mx.array, memory: mx.array, x_mask: Mask, memory_mask: Mask) -> mx.array:
        x = self._residual(
            x, self.ln1, lambda y: self.dropout1(self.self_attention(y, y, y, x_mask))
        )
        x = self._residual(
            x,
            self.ln2,
            lambda y: self.dropout2(self.cross_attention(y, memory, memory, memory_mask)),
        )
        return self._residual(x, self.ln3, lambda y: self._perceptron(y, self.dropout3))


class _Stack(Module):
    _layer: ClassVar[type[_Layer]]

    def __init__(
        self,
        num_layers: int,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: Activation = relu,
        norm_first: bool = True,
        checkpoint: bool = False,
    ) -> None:
        super().__init__()
        self.layers = [
            self._layer(dims, num_heads, mlp_dims, dropout, activation, norm_first)
            for _ in range(num_layers)
        ]
        self.ln = LayerNorm(dims)
        self.checkpoint = checkpoint

    def _through_layers(self, x: mx.array, *context: Any) -> mx.array:
        for layer in self.layers:
            x = (utils.checkpoint(layer) if self.checkpoint else layer)(x, *context)
        return self.ln(x)


class TransformerEncoder(_Stack):
    """Encoder layers and a last norm. With `checkpoint`, gradients compute each layer again."""

    _layer = TransformerEncoderLayer

    def __call__(self, x: mx.array, mask: Mask) -> mx.array:
        return self._through_layers(x, mask)


class TransformerDecoder(_Stack):
    """Decoder layers and a last norm. With `checkpoint`, gradients compute each layer again."""

    _layer = TransformerDecoderLayer

    def __call__(self, x: mx.array, memory: mx.array, x_mask: Mask, memory_mask: Mask) -> mx.array:
        return self._through_layers(x, memory, x_mask, memory_mask)


class Transformer(Module):
    """An encoder, and a decoder that attends to its output."""

    def __init__(
        self,
        dims: int = 512,
        num_heads: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: Activation = relu,
        custom_encoder: Callable[..., mx.array] | None = None,
        custom_decoder: Callable[..., mx.array] | None = None,
        norm_first: bool = True,
        checkpoint: bool = False,
    ) -> None:
        super().__init__()
        shared = (dims, num_heads, mlp_dims, dropout, activation, norm_first, checkpoint)
        if custom_encoder is None:
            custom_encoder = TransformerEncoder(num_encoder_layers, *shared)
        if custom_decoder is None:
            custom_decoder = TransformerDecoder(num_decoder_layers, *shared)
        self.encoder = custom_encoder
        self.decoder = custom_decoder

    def __call__(
        self, src: mx.array, tgt: mx.array, src_mask: Mask, tgt_mask: Mask, memory_mask: Mask
    ) -> mx.array:
        return self.decoder(tgt, self.encoder(src, src_mask), tgt_mask, memory_mask)
