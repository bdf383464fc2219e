"""Fourier transforms of inputs that are padded, cut, strided or framed, which take no copy."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import sample, to_numpy
from pressure import counting

pytestmark = pytest.mark.usefixtures("device")

NAMES = ["fft", "ifft", "rfft", "irfft"]


def assert_near(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(to_numpy(got), want, 0, 4e-6 * abs(want).max())


def input_for(name, shape):
    return sample(shape, mx.float32 if name == "rfft" else mx.complex64)


def heavy(*values):
    return [pytest.param(value, marks=pytest.mark.heavy) for value in values]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("n", [15, *heavy(2, 8, 64, 77, 400, 1001, 4096, 9000)])
def test_lines_of_any_layout(name, n):
    a, values = input_for(name, (3, n + 2, 19))
    for view, axis, norm in [
        (lambda x: x[:, : n // 3 + 1], 1, "ortho"),
        (lambda x: x[::-1, :, 1::2], 1, "forward"),
        (lambda x: x.swapaxes(1, 2)[..., ::2], 2, "backward"),
        (lambda x: x[:2].reshape(2, -1)[:, 1:n], 1, "ortho"),
    ]:
        want = getattr(np.fft, name)(view(values), n, axis, norm)
        assert_near(getattr(mx.fft, name)(view(a), n, axis, norm), want)


@pytest.mark.parametrize("n", [24, *heavy(300, 5000)])
def test_a_complex_transform_reads_real_numbers(n):
    a, values = sample((2, n - 5))
    assert_near(mx.fft.ifft(a, n), np.fft.ifft(values, n))
    assert_near(mx.fft.fft(mx.broadcast_to(a[:, :1], (2, n))), np.fft.fft(values[:, [0] * n]))


def test_frames_are_transformed_where_they_lie():
    a, values = sample((3, 200))
    frames = mx.as_strided(a, (3, 20, 40), (200, 8, 1))
    mx.eval(frames)
    with counting() as rises:
        spectra = mx.fft.rfft(frames, 64, norm="ortho")
        signals = mx.fft.irfft(spectra)
        mx.eval(spectra, signals)
    assert rises["dispatches"] == 2
    windows = np.lib.stride_tricks.sliding_window_view(values, 40, 1)[:, :160:8]
    assert_near(spectra, np.fft.rfft(windows, 64, norm="ortho"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("n", [15, *heavy(64)])
def test_the_gradient_is_the_transpose(name, n):
    def function(x):
        return getattr(mx.fft, name)(x, n, 1, "ortho")

    (x, _), (t, _) = input_for(name, (3, 7, 2)), input_for(name, (3, 7, 2))
    cotangent = sample(function(x).shape, function(x).dtype, seed=1)[0]
    slope = mx.vjp(function, [x], [cotangent])[1][0]
    got, want = (
        (u.conj() * v).real.sum().item() for u, v in ((slope, t), (cotangent, function(t)))
    )
    assert got == pytest.approx(want, abs=1e-3)
