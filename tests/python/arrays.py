"""Sample arrays, and comparison with NumPy."""

import numpy as np

import ferrule.core as mx

SIGNED = (mx.int8, mx.int16, mx.int32, mx.int64)
UNSIGNED = (mx.uint8, mx.uint16, mx.uint32, mx.uint64)
FLOATS = (mx.float16, mx.bfloat16, mx.float32, mx.float64)
DTYPES = (mx.bool_, *UNSIGNED, *SIGNED, *FLOATS, mx.complex64)


def name_of(dtype):
    return str(dtype).rpartition(".")[2]


def is_inexact(dtype):
    return mx.issubdtype(dtype, mx.inexact)


def to_numpy(a):
    """A copy; bfloat16, which NumPy lacks, is widened to float32."""
    if a.dtype != mx.bfloat16:
        return np.array(a)
    halves = np.frombuffer(memoryview(a).tobytes(), np.uint16).reshape(a.shape)
    return np.asarray(halves.astype(np.uint32) << 16).view(np.float32)


def rounded(values, dtype):
    """The nearest values that a dtype holds: as float64, complex128, or in an exact dtype."""
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype == mx.bfloat16:
            single = values.astype(np.float32)
            bits = single.view(np.uint32)
            nearest = np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
            return np.where(np.isnan(single), np.nan, nearest).astype(np.float64)
        values = values.astype(name_of(dtype))
    return values.astype(np.result_type(values, np.float64)) if is_inexact(dtype) else values


def sample(shape, dtype=mx.float32, low=-4, high=4, seed=0):
    """An array of random values, and the same values for NumPy."""
    rng = np.random.default_rng(seed)
    if dtype == mx.bool_:
        values = rng.integers(0, 2, shape)
    elif is_inexact(dtype):
        values = rng.uniform(low, high, shape)
        if dtype == mx.complex64:
            values = values + 1j * rng.uniform(low, high, shape)
    else:
        values = rng.integers(np.ceil(max(low, mx.iinfo(dtype).min)), high, shape, endpoint=True)
    values = rounded(values, dtype)
    return mx.array(values, dtype), values


def assert_matches(got, want, dtype=None, ulps=0, floor=0.0):
    """`got` has the shape of `want`, and is within `ulps` rounding steps of it.

    Values smaller than `floor` get the tolerance of `floor`: for sums, in which terms cancel.
    """
    want = np.asarray(want)
    assert got.shape == want.shape
    if dtype is not None:
        assert got.dtype == dtype
    if not is_inexact(got.dtype) or ulps == 0:
        np.testing.assert_array_equal(to_numpy(got), rounded(want, got.dtype))
        return
    limits = mx.finfo(got.dtype)
    # The narrow types are computed in float32, so they are off by one rounding at most.
    step = limits.eps * (ulps if limits.bits > 16 else min(ulps, 1))
    atol = step * max(floor, limits.smallest_normal)
    np.testing.assert_allclose(to_numpy(got), rounded(want, got.dtype), rtol=step, atol=atol)
