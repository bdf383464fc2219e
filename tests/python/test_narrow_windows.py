"""Large arrays that are put together from a few columns at a time."""

import numpy as np
import pytest

import ferrule.core as mx


@pytest.mark.heavy
@pytest.mark.parametrize("widths", [(1, 1, 1), (3, 18, 7)])
def test_columns_are_joined_in_their_places(widths):
    rows = 9_000_001 // sum(widths)
    numbers = np.random.default_rng(0)
    parts = [numbers.integers(0, 1 << 30, (rows, width), np.int32) for width in widths]
    joined = mx.concatenate([mx.array(parts[0]), *(mx.array(p)[::-1] for p in parts[1:])], 1)
    expected = np.concatenate([parts[0], *(p[::-1] for p in parts[1:])], 1)
    assert np.array_equal(np.array(joined), expected)


def test_hundreds_of_arrays_are_stacked():
    parts = np.random.default_rng(1).integers(0, 1000, (300, 5, 7), np.int32)
    assert np.array_equal(np.array(mx.stack([mx.array(p) for p in parts], 1)), parts.swapaxes(0, 1))
