"""GPT-2."""

from collections.abc import Callable
from dataclasses import dataclass

import ferrule.core as mx
from ferrule import nn
from ferrule.llm.cache import KVCache, LayerCache
from ferrule.llm.config import Config
from ferrule.llm.model import Linear, Model, attend, split_heads
from ferrule.llm.weights import Weights

_ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "gelu_new": nn.gelu_approx,
    "gelu_fast": nn.gelu_approx,
    "gelu_pytorch_tanh": nn.gelu_approx,
    "gelu": nn.gelu,
    "relu": nn.relu,
}


@dataclass(frozen=True)
class Gpt2Settings:
    """Absent keys have transformers' defaults."""

    vocabulary_size: int
    context_length: int
    layer_count: int
    width: int
    head_size: int
    mlp_width: int
    epsilon: float
    activation: str
    scale: float
    scale_by_layer: bool
    tied: bool

    @classmethod
    def read(cls, config: Config) -> "Gpt2Settings":
        width, heads = config.integer("n_embd", 768), config.integer("n_head", 12)
        if width % heads:
            raise config.invalid("n_head", f"a divisor of n_embd, {width}")
        return cls(
            vocabulary_size=config.integer("vocab_size", 50257),
            context_length=config.integer("n_positions", 1024),
            layer_count=config.integer("n_layer", 12),
            width=width,
            head_size=width // heads,
            mlp_width=config.integer("n_inner", 4 * width),
            epsilon=config.number("layer_norm_epsilon", 1e-5),
            activation=config.choice("activation_function", _ACTIVATIONS, "gelu_new"),
            scale=(width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0,
            scale_by_layer=config.flag("scale_attn_by_inverse_layer_idx", False),
            tied=config.flag("tie_word_embeddings", True),
        )

    def build(self, weights: Weights) -> Model:
        return _Gpt2(self, weights)


class _LayerNorm:
    def __init__(self, settings: Gpt2Settings, weights: Weights, name: str) -> None:
        self._weight = weights.take(f"{name}.weight", settings.width)
        self._bias = weights.take(f"{name}.bias", settings.width)
        self._epsilon = settings.epsilon

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.layer_norm(x, self._weight, self._bias, self._epsilon)


class _Block:
    def __init__(self, settings: Gpt2Settings, weights: Weights, index: int) -> None:
        def linear(name: str, inputs: int, outputs: int) -> Linear:
            matrix = weights.take_matrix(f"h.{index}.{name}", outputs, inputs, transposed=True)
            return Linear(matrix, weights.take(f"h.{index}.{name}.bias", outputs))

        width = settings.width
        self._attention_norm = _LayerNorm(settings, weights, f"h.{index}.ln_1")
        self._qkv = linear("attn.c_attn", width, 3 * width)
        self._out = linear("attn.c_proj", width, width)
        self._mlp_norm = _LayerNorm(settings, weights, f"h.{index}.ln_2")
        self._up = linear("mlp.c_fc", width, settings.mlp_width)
        self._down = linear("mlp.c_proj", settings.mlp_width, width)
        self._activation = _ACTIVATIONS[settings.activation]
        self._head_size = settings.head_size
        self._scale = settings.scale / (index + 1 if settings.scale_by_layer else 1)

    def __call__(self, x: mx.array, cache: LayerCache) -> mx.array:
        qkv = split_heads(self._qkv(self._attention_norm(x)), self._head_size)
        queries, keys, values = mx.split(qkv, 3, axis=1)
        x = x + self._out(attend(queries, keys, values, self._scale, cache))
        return x + self._down(self._activation(self._up(self._mlp_norm(x))))


class _Gpt2(Model):
    def __init__(self, settings: Gpt2Settings, weights: Weights) -> None:
        super().__init__(
            weights,
            vocabulary_size=settings.vocabulary_size,
            context_length=settings.context_length,
            layer_count=settings.layer_count,
        )
        self._table, self._head = weights.take_embedding(
            "wte", settings.vocabulary_size, settings.width, tied=settings.tied
        )
        self._positions = weights.take_matrix("wpe", settings.context_length, settings.width)
        self._blocks = [_Block(settings, weights, index) for index in range(settings.layer_count)]
        self._norm = _LayerNorm(settings, weights, "ln_f")

    def hidden_states(self, tokens: mx.array, cache: KVCache) -> mx.array:
        start = cache.length
        x = self._table.rows(tokens) + self._positions.rows(
            mx.arange(start, start + tokens.shape[1])[None]
        )
        for block, layer_cache in zip(self._blocks, cache.layers, strict=True):
            x = block(x, layer_cache)
        return x

    def logits(self, hidden_states: mx.array) -> mx.array:
        return self._head(self._norm(hidden_states))
