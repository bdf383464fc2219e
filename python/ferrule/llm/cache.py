"""The keys and values of the tokens seen so far."""

import ferrule.core as mx

GROWTH_STEP = 256
"""Positions. Between growths a step takes no new memory."""


class LayerCache:
    """One layer's keys and values, each (batch, heads, capacity, features).

    A slice assignment runs in place only if nothing else holds the old array. So these are the only
    lasting references, and the views that `append` returns must be dropped within the step.
    """

    def __init__(self, max_length: int) -> None:
        self.length = 0
        self.arrays: list[mx.array] = []
        self._capacity = 0
        self._max_length = max_length

    def append(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """Adds the new positions, and returns all of them."""
        start = self.length
        end = start + keys.shape[2]
        if end >= self._capacity:
            self._grow(keys, end)
        all_keys, all_values = self.arrays
        all_keys[:, :, start:end] = keys
        all_values[:, :, start:end] = values
        self.length = end
        return all_keys[:, :, :end], all_values[:, :, :end]

    def skip(self, count: int) -> None:
        """Leaves that many positions of an empty cache as zeros."""
        self.length = count

    def _grow(self, like: mx.array, length: int) -> None:
        rounded = -(-length // GROWTH_STEP) * GROWTH_STEP
        # One spare position: a slice of the whole array is no node, and would need another plan.
        capacity = max(length, min(rounded, self._max_length)) + 1
        batch, heads, _, features = like.shape
        shape = (batch, heads, capacity - self._capacity, features)
        room = [mx.zeros(shape, like.dtype), mx.zeros(shape, like.dtype)]
        if self.arrays:
            room = [mx.concatenate(list(pair), 2) for pair in zip(self.arrays, room, strict=True)]
        self.arrays = room
        self._capacity = capacity


class KVCache:
    """Every layer's cache. Its last growth stops at `max_length`, the most it is meant to hold."""

    def __init__(self, layer_count: int, max_length: int) -> None:
        self.layers = [LayerCache(max_length) for _ in range(layer_count)]

    @property
    def length(self) -> int:
        return self.layers[0].length

    @property
    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in layer.arrays]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)
