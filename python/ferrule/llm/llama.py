"""The Llama family: Llama, SmolLM2, and Qwen2, which adds biases to queries, keys and values."""

from dataclasses import dataclass

import ferrule.core as mx
from ferrule.llm.cache import KVCache, LayerCache
from ferrule.llm.config import Config
from ferrule.llm.model import Linear, Model, attend, split_heads
from ferrule.llm.rope import RopeSettings, Rotate
from ferrule.llm.weights import Weights


@dataclass(frozen=True)
class LlamaSettings:
    """Absent keys have transformers' defaults, but the sizes must be given."""

    vocabulary_size: int
    context_length: int
    layer_count: int
    width: int
    query_heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    epsilon: float
    rope: RopeSettings
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool

    @classmethod
    def read(cls, config: Config) -> "LlamaSettings":
        is_qwen = config.values["model_type"] == "qwen2"
        layer_count = config.integer("num_hidden_layers")
        config.choice("hidden_act", ("silu", "swish"), "silu")
        config.refuse("use_sliding_window", "sliding-window attention")
        kinds = config.values.get("layer_types", [])
        if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
            raise config.invalid("layer_types", "full_attention throughout")

        width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        key_heads = config.integer("num_key_value_heads", heads)
        if heads % key_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {heads} heads")
        head_size = config.integer("head_dim", width // heads)
        if head_size % 2:
            raise config.invalid("head_dim", "even")
        context_length = config.integer("max_position_embeddings", 32768 if is_qwen else 2048)
        attention_bias = not is_qwen and config.flag("attention_bias", False)
        return cls(
            vocabulary_size=config.integer("vocab_size"),
            context_length=context_length,
            layer_count=layer_count,
            width=width,
            query_heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            mlp_width=config.integer("intermediate_size"),
            epsilon=config.number("rms_norm_eps", 1e-6),
            rope=RopeSettings.read(config, context_length),
            qkv_bias=is_qwen or attention_bias,
            out_bias=attention_bias,
            mlp_bias=not is_qwen and config.flag("mlp_bias", False),
            tied=config.flag("tie_word_embeddings", False),
        )

    def build(self, weights: Weights) -> Model:
        return _Llama(self, weights)


class _Block:
    def __init__(
        self, settings: LlamaSettings, weights: Weights, index: int, rotate: Rotate
    ) -> None:
        def take(name: str, *shape: int) -> mx.array:
            return weights.take(f"layers.{index}.{name}", *shape)

        def linear(name: str, inputs: int, outputs: int, has_bias: bool) -> Linear:
            matrix = weights.take_matrix(f"layers.{index}.{name}", outputs, inputs)
            return Linear(matrix, take(f"{name}.bias", outputs) if has_bias else None)

        width, mlp_width = settings.width, settings.mlp_width
        query_width = settings.query_heads * settings.head_size
        key_width = settings.key_heads * settings.head_size
        self._attention_norm = take("input_layernorm.weight", width)
        self._query = linear("self_attn.q_proj", width, query_width, settings.qkv_bias)
        self._key = linear("self_attn.k_proj", width, key_width, settings.qkv_bias)
        self._value = linear("self_attn.v_proj", width, key_width, settings.qkv_bias)
        self._out = linear("self_attn.o_proj", query_width, width, settings.out_bias)
        self._mlp_norm = take("post_attention_layernorm.weight", width)
        self._gate = linear("mlp.gate_proj", width, mlp_width, settings.mlp_bias)
        self._up = linear("mlp.up_proj", width, mlp_width, settings.mlp_bias)
        self._down = linear("mlp.down_proj", mlp_width, width, settings.mlp_bias)
        self._rotate = rotate
        self._head_size = settings.head_size
        self._epsilon = settings.epsilon

    def __call__(self, x: mx.array, cache: LayerCache) -> mx.array:
        size = self._head_size
        normed = mx.fast.rms_norm(x, self._attention_norm, self._epsilon)
        queries = self._rotate(split_heads(self._query(normed), size), cache.length)
        keys = self._rotate(split_heads(self._key(normed), size), cache.length)
        values = split_heads(self._value(normed), size)
        x = x + self._out(attend(queries, keys, values, size**-0.5, cache))

        normed = mx.fast.rms_norm(x, self._mlp_norm, self._epsilon)
        gate = self._gate(normed)
        return x + self._down(gate * mx.sigmoid(gate) * self._up(normed))


class _Llama(Model):
    def __init__(self, settings: LlamaSettings, weights: Weights) -> None:
        super().__init__(
            weights,
            vocabulary_size=settings.vocabulary_size,
            context_length=settings.context_length,
            layer_count=settings.layer_count,
        )
        self._table, self._head = weights.take_embedding(
            "embed_tokens", settings.vocabulary_size, settings.width, tied=settings.tied
        )
        rotate = settings.rope.build(settings.head_size)
        self._blocks = [
            _Block(settings, weights, index, rotate) for index in range(settings.layer_count)
        ]
        self._norm = weights.take("norm.weight", settings.width)
        self._epsilon = settings.epsilon

    def hidden_states(self, tokens: mx.array, cache: KVCache) -> mx.array:
        x = self._table.rows(tokens)
        for block, layer_cache in zip(self._blocks, cache.layers, strict=True):
            x = block(x, layer_cache)
        return x

    def logits(self, hidden_states: mx.array) -> mx.array:
        return self._head(mx.fast.rms_norm(hidden_states, self._norm, self._epsilon))
