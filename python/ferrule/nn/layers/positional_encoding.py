"""Ways to tell attention where a token is."""

import math

import ferrule.core as mx
from ferrule.nn._precision import rounded_like, widened
from ferrule.nn.layers.base import Module


class RoPE(Module):
    """Turns pairs of the first `dims` features by angles that grow with the position.

    See `fast.rope`. `freqs` are wavelengths to use instead of powers of `base`.
    `partial_rotary_factor` turns only that share of the pairs.
    """

    def __init__(
        self,
        dims: int,
        traditional: bool = False,
        base: float = 10000,
        scale: float = 1.0,
        freqs: mx.array | None = None,
        partial_rotary_factor: float | None = None,
    ) -> None:
        super().__init__()
        if partial_rotary_factor is not None:
            if not 0 < partial_rotary_factor <= 1:
                raise ValueError(
                    f"RoPE: partial_rotary_factor is {partial_rotary_factor}, not in (0, 1]."
                )
            if freqs is not None:
                raise ValueError("RoPE: give freqs or partial_rotary_factor, but not both.")
            turned = (int(dims * partial_rotary_factor) + 1) // 2
            pairs = mx.arange(dims // 2)
            freqs = mx.where(pairs < turned, base ** (2 * pairs / dims), math.inf)
        self.dims = dims
        self.traditional = traditional
        self.base = base
        self.scale = scale
        self._freqs = freqs

    def _extra_repr(self) -> str:
        return f"{self.dims}, traditional={self.traditional}"

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        freqs = self._freqs
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=self.base if freqs is None else None,
            scale=self.scale,
            offset=offset,
            freqs=freqs,
        )


class SinusoidalPositionalEncoding(Module):
    """Gives each position `dims` features: sines and then cosines of it.

    The frequencies fall geometrically from `max_freq` to `min_freq`, in radians or, with
    `full_turns`, in turns. `scale` is sqrt(2 / dims) by default.
    """

    def __init__(
        self,
        dims: int,
        min_freq: float = 0.0001,
        max_freq: float = 1,
        scale: float | None = None,
        cos_first: bool = False,
        full_turns: bool = False,
    ) -> None:
        super().__init__()
        if dims < 2 or dims % 2:
            raise ValueError(
                f"SinusoidalPositionalEncoding: dims is {dims}, but must be even and positive."
            )
        frequencies = mx.exp(mx.linspace(math.log(max_freq), math.log(min_freq), dims // 2))
        self._frequencies = frequencies * math.tau if full_turns else frequencies
        self.scale = math.sqrt(2 / dims) if scale is None else scale
        self.cos_first = cos_first

    def __call__(self, x: mx.array) -> mx.array:
        angles = x[..., None] * self._frequencies
        halves = [mx.sin(angles), mx.cos(angles)]
        return mx.concatenate(halves[::-1] if self.cos_first else halves, axis=-1) * self.scale


class ALiBi(Module):
    """Lowers attention scores (N, heads, queries, keys) in proportion to the distance.

    From Press et al., "Train Short, Test Long" (2021). A mask is added, or if it is of bools,
    says which keys a query sees.
    """

    @staticmethod
    def create_alibi_slope(num_heads: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        """The slope of each head, of shape (num_heads, 1, 1)."""
        whole = 1 << (num_heads.bit_length() - 1)
        # Heads beyond a power of two take slopes that lie between the others'.
        places = [*range(1, whole + 1), *[place + 0.5 for place in range(num_heads - whole)]]
        return mx.array([2 ** (-8 * place / whole) for place in places], dtype)[:, None, None]

    @staticmethod
    def create_alibi_matrix(
        q_sequence_length: int,
        k_sequence_length: int,
        num_heads: int,
        offset: int = 0,
        dtype: mx.Dtype = mx.float32,
    ) -> mx.array:
        """What is added to the scores of the queries from `offset` up to `q_sequence_length`."""
        distances = mx.abs(
            mx.arange(offset, q_sequence_length)[:, None] - mx.arange(k_sequence_length)
        )
        return (-distances * ALiBi.create_alibi_slope(num_heads))[None].astype(dtype)

    def __call__(
        self, attention_scores: mx.array, offset: int = 0, mask: mx.array | None = None
    ) -> mx.array:
        *_, heads, queries, keys = attention_scores.shape
        scores = widened(attention_scores)
        scores = scores + self.create_alibi_matrix(queries + offset, keys, heads, offset)
        if mask is not None:
            is_boolean = mask.dtype == mx.bool_
            scores = mx.where(mask, scores, -math.inf) if is_boolean else scores + mask
        return rounded_like(scores, attention_scores, mask)
