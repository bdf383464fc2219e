"""8-bit floats, quantized codes, and the Hadamard matrices that go with them."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, sample

pytestmark = pytest.mark.usefixtures("device", "fusion")

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array(
    [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
    + [np.nan]
)


def signed(sizes):
    return np.concatenate([sizes, -sizes])


def packed(codes, bits):
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return mx.array(np.packbits(stream.astype(np.uint8), -1, "little").view(np.uint32))


def test_fp8_has_every_value_and_rounds_ties_to_even():
    assert_matches(mx.from_fp8(mx.arange(256, dtype=mx.uint8)), signed(E4M3), mx.bfloat16)
    assert_matches(mx.to_fp8(mx.array(signed(E4M3))), np.arange(256), mx.uint8)
    ties = np.float32((E4M3[:126] + E4M3[1:127]) / 2)
    below = np.arange(126)
    for values, want in [
        (ties, below + below % 2),
        (np.nextafter(ties, 0), below),
        (np.nextafter(ties, 999), below + 1),
    ]:
        assert_matches(mx.to_fp8(mx.array(values)), want)
    assert mx.to_fp8(mx.array([1e9, -np.inf])).tolist() == [126, 254]


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_affine_codes(bits):
    codes = np.random.default_rng(bits).integers(0, 2**bits, (3, 128))
    (scales, steps), (biases, lows) = (sample((3, 2), mx.float16, seed=seed) for seed in (0, 1))
    want = codes * steps.repeat(64, 1) + lows.repeat(64, 1)
    assert_matches(
        mx.dequantize(packed(codes, bits), scales, biases, bits=bits), want, mx.float16, 1
    )


@pytest.mark.parametrize(
    ("mode", "bits", "group"), [("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]
)
def test_float_codes(mode, bits, group):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 2**bits, (3, 64)), rng.integers(100, 127, (3, 64 // group))
    factors = E4M3[scales] if mode == "nvfp4" else 2.0 ** (scales - 127)
    want = signed(E2M1 if bits == 4 else E4M3)[codes] * factors.repeat(group, 1)
    parts = packed(codes, bits), mx.array(scales, mx.uint8)
    assert_matches(mx.dequantize(*parts, mode=mode), want, mx.bfloat16)
    if mode == "nvfp4":
        doubled = mx.dequantize(
            *parts, mode=mode, global_scale=mx.array(2.0 * 448 * 6), dtype=mx.float32
        )
        assert_matches(doubled, 2 * want, mx.float32)


@pytest.mark.parametrize("length", [12, 20, 28, 96, 3584])
def test_hadamard_matrices_are_orthogonal(length):
    rows = mx.hadamard_transform(mx.eye(min(length, 96), length), 1)
    assert (abs(rows) == 1).all()
    assert_matches(rows @ rows.T, length * np.eye(len(rows)))


def test_hadamard_matrices_are_mlxs(mlx):
    for length in (24, 40, 28 * 128):
        a, values = sample((2, length))
        assert_matches(
            mx.hadamard_transform(a),
            np.array(mlx.hadamard_transform(mlx.array(values))),
            mx.float32,
            16,
            4,
        )
