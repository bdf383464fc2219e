"""Seeded calls of every op, against NumPy's values and, where MLX is installed, its results."""

import os
import warnings

import numpy as np
import pytest

import ferrule.core as mx
from arrays import is_inexact, name_of, rounded, to_numpy
from drawing import Draw
from drawn_calls import DRAWS


def seeds(request, device):
    """On a GPU most draws compile kernels. FERRULE_DRAWS asks for another number."""
    usual = 1 if request.config.getoption("--stand-in") else 40 if device == mx.cpu else 8
    return range(int(os.environ.get("FERRULE_DRAWS", usual)))


def assert_close(got, want, dtype, tolerance):
    assert got.shape == np.shape(want)
    if not is_inexact(dtype):
        np.testing.assert_array_equal(got, rounded(np.real(want), dtype))
        return
    limits = mx.finfo(dtype)
    step = limits.eps * (4 * tolerance if limits.bits > 16 else min(tolerance, 2))
    want = rounded(want, dtype)
    if dtype == mx.complex64:
        # Which part of an infinite or undefined result is NaN depends on the formula.
        got, want = (np.where(np.isfinite(z), z, np.nan) for z in (got, want))
    np.testing.assert_allclose(got, want, rtol=step, atol=step)


def drawn_calls(name, seeds):
    for seed in seeds:
        draw = Draw(name, seed)
        call = DRAWS[name](draw)
        print(f"seed {seed}: {call}")
        yield draw, call


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.heavy
def test_drawn_calls_agree_with_numpy(request, device, fusion, name):
    for _, call in drawn_calls(name, seeds(request, device)):
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            expected = call.run(np)
        for got, want in zip(call.run(mx), expected, strict=True):
            assert_close(to_numpy(got), want, got.dtype, call.tolerance)


@pytest.mark.parametrize("name", DRAWS)
def test_drawn_calls_agree_with_mlx(request, device, mlx, name):
    compared = 0
    for draw, call in drawn_calls(name, seeds(request, device)):
        if call.mlx_differs:
            continue
        try:
            expected = call.run(mlx)
            mlx.eval(expected)
        except (AttributeError, ValueError, TypeError, RuntimeError):
            continue  # ferrule takes more, and NumPy has judged that.
        compared += 1
        for got, want in zip(call.run(mx), expected, strict=True):
            assert (name_of(got.dtype), got.shape) == (name_of(want.dtype), want.shape)
            # MLX treats NaN differently from op to op, and some of its float64 is float32.
            if not draw.drew_special_values:
                wide = want.astype(mlx.float32) if want.dtype == mlx.bfloat16 else want
                dtype = mx.float32 if got.dtype == mx.float64 else got.dtype
                assert_close(to_numpy(got), np.array(wide), dtype, 4 * call.tolerance)
    if compared == 0:
        pytest.skip("MLX has no such result for these draws")
