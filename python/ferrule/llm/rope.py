"""Rotary position embeddings, as a config describes them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ferrule.core as mx
from ferrule.llm.config import Config

Rotate = Callable[[mx.array, int], mx.array]
"""Turns (batch, heads, length, features) whose first position is the given offset."""


@dataclass(frozen=True)
class Llama3Scaling:
    """Slow pairs turn `factor` times slower, fast ones are kept, and those between are blended."""

    factor: float
    low_turns: float
    high_turns: float
    trained_length: int

    def stretch(self, period: float) -> float:
        """`period` is in positions a radian."""
        turns = self.trained_length / (2 * math.pi * period)
        if turns <= self.low_turns:
            return period * self.factor
        if turns >= self.high_turns:
            return period
        kept = (turns - self.low_turns) / (self.high_turns - self.low_turns)
        return period / (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class RopeSettings:
    base: float
    scale: float = 1.0
    llama3: Llama3Scaling | None = None

    @classmethod
    def read(cls, config: Config, context_length: int) -> "RopeSettings":
        """transformers 5 writes `rope_parameters`; 4 wrote `rope_theta` and `rope_scaling`."""
        rope = config.section(
            "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
        )
        for place in (config, rope):
            place.refuse("partial_rotary_factor", "rotating a part of each head", unless=1)
        for key in ("rope_interleaved", "rope_traditional"):
            config.refuse(key, "interleaved rotary pairs")
        base = rope.number("rope_theta", config.number("rope_theta", 10000.0))
        kind_key = "rope_type" if "rope_type" in rope.values else "type"
        kind = rope.choice(kind_key, ("default", "linear", "llama3"), "default")
        if kind == "linear":
            return cls(base, scale=1 / rope.number("factor"))
        if kind == "llama3":
            scaling = Llama3Scaling(
                factor=rope.number("factor"),
                low_turns=rope.number("low_freq_factor"),
                high_turns=rope.number("high_freq_factor"),
                trained_length=rope.integer("original_max_position_embeddings", context_length),
            )
            return cls(base, llama3=scaling)
        return cls(base)

    def build(self, size: int) -> Rotate:
        base: float | None = self.base
        scale, periods = self.scale, None
        if self.llama3:
            plain = (self.base ** (feature / size) for feature in range(0, size, 2))
            base, periods = None, mx.array([self.llama3.stretch(period) for period in plain])
        return lambda x, offset: mx.fast.rope(
            x, size, traditional=False, base=base, scale=scale, offset=offset, freqs=periods
        )
