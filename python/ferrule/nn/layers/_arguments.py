"""What the layers' constructors share."""

import math
from collections.abc import Sequence

import ferrule.core as mx

Sizes = int | Sequence[int]


def per_axis(sizes: Sizes, count: int, layer: object, name: str) -> tuple[int, ...]:
    """One number for each of `count` spatial axes."""
    spread = (sizes,) * count if isinstance(sizes, int) else tuple(sizes)
    if len(spread) != count:
        raise ValueError(
            f"{type(layer).__name__}: {name} is {sizes}, but must be one number or {count}."
        )
    return spread


def uniform_weights(shape: Sequence[int], fan: int) -> mx.array:
    """Drawn evenly from within 1 / sqrt(fan) of zero."""
    bound = math.sqrt(1 / max(fan, 1))
    return mx.random.uniform(-bound, bound, shape)
