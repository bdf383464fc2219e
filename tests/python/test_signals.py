"""Fourier transforms and convolutions at the sizes where their kernels change course."""

import json
import zlib

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
import references
from arrays import assert_matches, name_of, sample, to_numpy

pytestmark = pytest.mark.usefixtures("device", "fusion")


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


def assert_near(got, want):
    assert got.shape == want.shape
    assert np.linalg.norm(np.array(got) - want) <= 1e-6 * np.linalg.norm(want)


@pytest.mark.parametrize(
    "length",
    [
        1,
        2,
        61,
        67,
        100,
        *map(
            heavy,
            [3, 64, 134, 243, 400, 1031, 67 * 71, 1024, 4096, 4099, 8192, 15015, 2**17, 100_003],
        ),
    ],
)
def test_transforms_of_any_length(length):
    for rows in (1, 19) if length < 10_000 else (2,):
        z, values = sample((rows, length), mx.complex64)
        assert_near(mx.fft.fft(z), np.fft.fft(values))
        assert_near(mx.fft.ifft(z.T, axis=0), np.fft.ifft(values.T, axis=0))
        assert_near(mx.fft.rfft(z), np.fft.rfft(values.real))
        assert_near(mx.fft.irfft(z, length), np.fft.irfft(values, length))


@pytest.mark.heavy
def test_transforms_of_several_axes():
    z, values = sample((3, 20, 33, 48), mx.complex64)
    for axes in [(2, 3), (1, 2, 3), (3, 1), (0, 1, 2, 3)]:
        assert_near(mx.fft.fftn(z, axes=axes), np.fft.fftn(values, axes=axes))
        assert_near(mx.fft.rfftn(z, axes=axes), np.fft.rfftn(values.real, axes=axes))
        assert_near(mx.fft.irfftn(z, axes=axes), np.fft.irfftn(values, axes=axes))
    assert_matches(z, values)


def test_an_inverse_real_transform_leaves_its_input():
    z, values = sample((4, 33), mx.complex64)
    mx.eval(mx.fft.irfft(z))
    assert_matches(z, values)
    assert mx.fft.fftn(z, axes=[]).tolist() == z.tolist()


CONVOLUTIONS = {
    "an image": ((2, 19, 23, 16), (40, 3, 3, 16), {"padding": 1}),
    "a stem": ((1, 33, 33, 3), (16, 7, 7, 3), {"stride": 2, "padding": 3}),
    "patches": ((2, 16, 16, 3), (24, 8, 8, 3), {"stride": 8}),
    "one by one": ((2, 9, 9, 24), (7, 1, 1, 24), {"stride": 2}),
    "depthwise": ((2, 12, 13, 37), (37, 3, 3, 1), {"padding": 1, "groups": 37}),
    "causal": ((1, 50, 70), (70, 4, 1), {"padding": ([3], [0]), "groups": 70}),
    "groups": ((1, 9, 9, 32), (48, 3, 3, 8), {"groups": 4, "kernel_dilation": 2}),
    "a volume": ((1, 6, 7, 8, 4), (9, 3, 3, 3, 4), {"padding": 1}),
    "upsampling": ((1, 7, 7, 8), (8, 4, 4, 8), {"padding": 2, "input_dilation": 2, "flip": True}),
    "downsampling": ((3, 14, 15, 20), (35, 3, 3, 20), {"stride": 2, "padding": 1}),
    "to colours": ((2, 21, 30, 19), (3, 3, 3, 19), {"padding": 1, "kernel_dilation": (1, 2)}),
    "a blur": ((2, 9, 150, 1), (1, 5, 4, 1), {"padding": (2, 0)}),
    "a filter": ((1, 1100, 2), (5, 31, 2), {"padding": 7}),
    "mostly padding": ((1, 2, 3), (5, 2, 3), {"padding": 9, "stride": 4}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(
    "dtype", [mx.float32, heavy(mx.float16), heavy(mx.bfloat16), heavy(mx.float64)], ids=name_of
)
def test_convolutions(name, dtype):
    input_shape, weight_shape, options = CONVOLUTIONS[name]
    (x, inputs), (w, weights) = (
        sample(input_shape, dtype, -1, 1),
        sample(weight_shape, dtype, -1, 1, 1),
    )
    want = references.conv_general(inputs, weights, **options)
    assert_matches(mx.conv_general(x, w, **options), want, dtype, 8, 8)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, 3e38])
def test_an_extreme_pixel_reaches_its_windows_alone_on_the_cpu(odd):
    image, weights = np.ones((1, 12, 12, 16), np.float32), np.ones((16, 3, 3, 16), np.float32)
    image[0, 5, 6, 3] = odd
    want = np.full((1, 10, 10, 16), 144, np.float32)
    want[0, 3:6, 4:7] = odd
    np.testing.assert_array_equal(
        mx.conv2d(mx.array(image), mx.array(weights), stream=mx.cpu), want
    )


def gradients_of(cotangent, **options):
    return lambda x, w: mx.vjp(lambda *xs: mx.conv_general(*xs, **options), [x, w], [cotangent])[1]


def assert_gradients_match(input_shape, weight_shape, options, dtype):
    x, inputs = sample(input_shape, dtype, -1, 1)
    w, weights = sample(weight_shape, dtype, -1, 1, 1)
    y, cotangent = sample(mx.conv_general(x, w, **options).shape, dtype, -1, 1, 2)
    wanted = references.conv_gradients(inputs, weights, cotangent, **options)
    steps = 1 if dtype.size == 2 else 16
    for got, want in zip(gradients_of(y, **options)(x, w), wanted, strict=True):
        assert got.dtype == dtype
        error = steps * mx.finfo(dtype).eps * np.abs(want).max()
        np.testing.assert_allclose(to_numpy(got), want, rtol=0, atol=error)


@pytest.mark.heavy
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float64], ids=name_of)
def test_gradients_of_convolutions(name, dtype):
    assert_gradients_match(*CONVOLUTIONS[name], dtype)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("images", "filters", "options"),
    [
        ((6, 224, 224, 3), (16, 7, 7, 3), {"stride": 2, "padding": 3}),
        ((2, 191, 181, 1), (8, 3, 5, 1), {"padding": (1, 0)}),
        ((3, 301, 163, 4), (8, 4, 3, 4), {"stride": (2, 1), "flip": True}),
    ],
)
def test_many_pixels_of_few_channels(images, filters, options):
    x, inputs = sample(images, mx.bfloat16, -1, 1)
    w, weights = sample(filters, mx.bfloat16, -1, 1, 1)
    want = references.conv_general(inputs, weights, **options)
    assert_matches(mx.conv_general(x, w, **options), want, mx.bfloat16, 8, 8)
    assert_gradients_match(images, filters, options, mx.bfloat16)


@pytest.mark.heavy
def test_a_weight_gradient_for_each_example():
    (x, inputs), (w, weights) = sample((3, 2, 9, 4)), sample((6, 3, 4), seed=1)
    y, cotangent = sample((2, 4, 6), seed=2)
    got = mx.vmap(gradients_of(y, stride=2), (0, None))(x, w)[1]
    want = [references.conv_gradients(each, weights, cotangent, stride=2)[1] for each in inputs]
    assert_matches(got, want, mx.float32, 8, 64)


@pytest.mark.heavy
def test_exported_gradients_of_a_convolution(tmp_path):
    (x, inputs), (w, weights) = sample((2, 9, 4)), sample((6, 3, 4), seed=1)
    y, cotangent = sample((2, 4, 6), seed=2)
    path = str(tmp_path / "gradients.function")
    mx.export_function(path, gradients_of(y, stride=2), x, w)
    wanted = references.conv_gradients(inputs, weights, cotangent, stride=2)
    for got, want in zip(mx.import_function(path)(x, w), wanted, strict=True):
        assert_matches(got, want, mx.float32, 8, 64)


@pytest.mark.heavy
def test_an_exported_convolution_that_names_no_pass_is_forward(tmp_path):
    (x, inputs), (w, weights) = sample((2, 9, 4)), sample((6, 3, 4), seed=1)
    path = str(tmp_path / "convolution.safetensors")
    mx.export_function(path, mx.conv1d, x, w)
    fields = mx.load(path, return_metadata=True)[1]
    traces = json.loads(fields["traces"])
    (op,) = (op for op in traces[0]["ops"] if op["op"] == "convolution")
    assert op["parameters"].pop() == 0
    fields["traces"] = json.dumps(traces)
    fields["checksum"] = str(zlib.crc32((fields["traces"] + fields["metadata"]).encode()))
    mx.save_safetensors(path, {}, fields)
    (got,) = mx.import_function(path)(x, w)
    assert_matches(got, references.conv_general(inputs, weights), mx.float32, 8, 64)


def test_empty_convolutions():
    assert mx.conv1d(mx.ones((0, 5, 2)), mx.ones((3, 2, 2))).shape == (0, 4, 3)
    assert mx.conv1d(mx.ones((1, 3, 0)), mx.ones((1, 2, 0))).tolist() == [[[0], [0]]]


@pytest.mark.heavy
def test_a_convolution_never_holds_all_its_windows():
    x, w = mx.ones((4, 128, 128, 32)), mx.ones((4, 7, 7, 32))
    mx.eval(x, w)
    with ferrule.memory.limit(mx.get_active_memory() + 160 * 2**20):  # They would take 364 MiB.
        assert (mx.conv2d(x, w) == 7 * 7 * 32).all()
        gradient = mx.grad(lambda w: mx.conv2d(x, w).sum())(w)
        assert (gradient == 4 * 122 * 122).all()
