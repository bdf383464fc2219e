"""What the architectures have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import ferrule.core as mx
from ferrule.llm.cache import KVCache, LayerCache
from ferrule.llm.errors import ModelError
from ferrule.llm.matrices import Matrix
from ferrule.llm.weights import Weights


class Model(ABC):
    """A decoder-only transformer."""

    def __init__(
        self, weights: Weights, *, vocabulary_size: int, context_length: int, layer_count: int
    ) -> None:
        self._tensors = weights.taken
        self.vocabulary_size = vocabulary_size
        self.context_length = context_length
        self.layer_count = layer_count

    @abstractmethod
    def hidden_states(self, tokens: mx.array, cache: KVCache) -> mx.array:
        """Runs the (batch, length) tokens that follow those in `cache`, and adds them to it."""

    @abstractmethod
    def logits(self, hidden_states: mx.array) -> mx.array:
        """(batch, length, vocabulary), for any positions of the hidden states."""

    def __call__(self, tokens: mx.array, cache: KVCache | None = None) -> mx.array:
        """The logits at every position."""
        return self.logits(self.hidden_states(tokens, cache or self.new_cache(tokens.shape[1])))

    def new_cache(self, max_length: int | None = None) -> KVCache:
        return KVCache(self.layer_count, max_length or self.context_length)

    @property
    def weights(self) -> list[mx.array]:
        return [weight for parts in self._tensors for weight in parts]

    def loading_order(self) -> list[list[mx.array]]:
        """The weights, with those together that come from one tensor of the checkpoint."""
        # A converted tensor lets go of its original once it is evaluated. With the largest first,
        # the last originals, which decide the peak, are small.
        return sorted(self._tensors, key=lambda parts: -sum(part.nbytes for part in parts))

    def load_weights(self) -> None:
        """Evaluates the weights. After an OutOfMemory, another call goes on where it stopped."""
        for parts in self.loading_order():
            mx.eval(parts)

    def check_prompt(self, prompt: Sequence[int], cached: int = 0) -> None:
        """Raises ModelError unless `prompt` can follow `cached` tokens."""
        if len(prompt) == 0:
            raise ModelError("the prompt is empty")
        if cached + len(prompt) > self.context_length:
            raise ModelError(
                f"the prompt has {cached + len(prompt)} tokens, but the model's context holds "
                f"only {self.context_length}"
            )
        # An embedding of floats would give NaN for it, and so wrong text with no error.
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self.vocabulary_size:
                raise ModelError(
                    f"the prompt has token {token}, but the model knows only "
                    f"{self.vocabulary_size} tokens. Is the tokenizer another model's?"
                )

    @property
    def dtype(self) -> mx.Dtype:
        return next(w.dtype for w in self.weights if mx.issubdtype(w.dtype, mx.floating))

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)


class Linear:
    """x @ matrix.T + bias."""

    def __init__(self, matrix: Matrix, bias: mx.array | None) -> None:
        self._matrix = matrix
        self._bias = bias

    def __call__(self, x: mx.array) -> mx.array:
        product = self._matrix(x)
        return product if self._bias is None else product + self._bias


def split_heads(x: mx.array, head_size: int) -> mx.array:
    """(batch, length, heads * head_size) to (batch, heads, length, head_size)."""
    batch, length, _ = x.shape
    return x.reshape(batch, length, -1, head_size).transpose(0, 2, 1, 3)


def attend(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, cache: LayerCache
) -> mx.array:
    """Causal attention over the cached positions and the new ones, with the heads joined again."""
    batch, _, length, _ = queries.shape
    keys, values = cache.append(keys, values)
    heads = mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=scale, mask="causal" if length > 1 else None
    )
    return heads.transpose(0, 2, 1, 3).reshape(batch, length, -1)
