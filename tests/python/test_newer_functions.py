"""Short-time transforms, the fused loss, the gated delta rule, and MLX's small utilities."""

import reprlib
import threading

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
import references
from ferrule import nn

pytestmark = pytest.mark.heavy
RANDOM = np.random.default_rng(5)


@pytest.mark.parametrize(
    ("size", "hop", "width", "center"), [(16, 4, 16, True), (15, 4, 9, True), (8, 3, 8, False)]
)
def test_stft_and_its_inverse(device, size, hop, width, center):
    x, window = RANDOM.standard_normal((2, 41), np.float32), 0.5 + RANDOM.random(width, np.float32)
    padded = np.pad(x, [(0, 0), (size // 2,) * 2], "reflect") if center else x
    frames = np.lib.stride_tricks.sliding_window_view(padded, size, -1)[:, ::hop]
    expected = np.fft.rfft(frames * np.pad(window, ((size - width) // 2, (size - width + 1) // 2)))
    options = {"n_fft": size, "hop_length": hop, "window": mx.array(window), "center": center}
    spectra = mx.fft.stft(mx.array(x), **options)
    np.testing.assert_allclose(spectra, expected.swapaxes(1, 2), atol=1e-5)
    np.testing.assert_allclose(mx.fft.istft(spectra, **options, length=41), x, atol=1e-5)
    assert mx.fft.istft(spectra, **options, length=70)[:, 60:].tolist() == [[0] * 10] * 2


def test_stft_refuses_what_makes_no_frames():
    for options in ({"n_fft": 64, "center": False}, {"n_fft": 2}, {"n_fft": 4, "win_length": 5}):
        with pytest.raises(ValueError, match="stft"):
            mx.fft.stft(mx.ones(20), **options)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_cross_entropy_and_its_gradient(device, dtype):
    logits = mx.array(RANDOM.standard_normal((4, 33)) * 4 + 50).astype(dtype)
    targets = mx.array([0, 32, -1, 33])
    (loss,), (slope,) = mx.vjp(lambda x: mx.fast.cross_entropy(x, targets), [logits], [mx.ones(4)])
    exact = np.array(logits.astype(mx.float32), np.float64)[:3]
    shares = np.exp(exact) / np.exp(exact).sum(1, keepdims=True)
    chosen = np.eye(33)[[0, 32, 32]]
    assert (loss.dtype, slope.dtype) == (mx.float32, dtype)
    np.testing.assert_allclose(loss, [*-np.log((shares * chosen).sum(1)), np.nan], 1e-5)
    expected = [*(shares - chosen), np.zeros(33)]
    np.testing.assert_allclose(slope.astype(mx.float32), expected, mx.finfo(dtype).eps, 1e-6)


def test_the_hessian_of_cross_entropy():
    shares = np.array([0.2, 0.3, 0.5])
    loss = mx.compile(lambda x: mx.fast.cross_entropy(x, mx.array(1)))
    for hessian in (mx.hessian(loss), mx.jacrev(mx.grad(loss))):
        found = hessian(mx.array(np.log(shares)))
        np.testing.assert_allclose(found, np.diag(shares) - np.outer(shares, shares), atol=1e-6)


def test_cross_entropy_is_one_kernel_each_way_and_stores_no_wide_logits(device, no_garbage):
    logits, targets = mx.random.normal((64, 4096), mx.bfloat16), mx.arange(64) * 3
    weights = mx.random.normal((64,))
    mx.eval(logits, targets, weights)
    mx.reset_peak_memory()
    start = mx.get_active_memory()
    (loss,), (slope,) = mx.vjp(lambda x: mx.fast.cross_entropy(x, targets), [logits], [weights])
    before = ferrule.counters().dispatches
    mx.eval(loss, slope)
    assert ferrule.counters().dispatches - before <= 2
    assert mx.get_peak_memory() - start < 1.2 * logits.nbytes


@pytest.mark.parametrize("decay_axes", [(), (5,)])
def test_gated_delta_update(device, decay_axes):
    shapes = [(2, 4, 2, 5), (2, 4, 2, 5), (2, 4, 4, 3), (2, 4, 4, *decay_axes), (2, 4, 4)]
    given = [RANDOM.random(shape, np.float32) for shape in [*shapes, (2, 4, 3, 5)]]
    given.append(RANDOM.random((2, 4)) < 0.7)
    found = mx.fast.gated_delta_update(*map(mx.array, given))
    for got, expected in zip(found, references.gated_delta_update(*given), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_config_looks_in_the_scope_then_the_process_then_the_environment(monkeypatch):
    def get():
        return mx.config.get("A_SETTING", 1)

    seen = [get()]
    monkeypatch.setenv("A_SETTING", "2")
    seen.append(get())
    mx.config.update("A_SETTING", 3)
    with mx.config.scoped_update(A_SETTING=4):
        thread = threading.Thread(target=lambda: seen.append(get()))
        thread.start()
        thread.join()
        seen.append(get())
    assert [*seen, get()] == [1, 2, 3, 4, 3]


def test_facts_about_memory_and_devices():
    a = mx.arange(1024.0) + 1
    with pytest.raises(ValueError, match="evaluated"):
        mx.get_array_buffer_size(a)
    tree = {"whole": a, "parts": [a[:2], "text"]}
    mx.eval(tree)
    assert mx.get_array_buffer_size(tree, a) == 4096
    with ferrule.memory.limit("64MiB"):
        assert mx.get_memory_limit() == 2**26
    assert bool(mx.cuda.get_arch_list()) == mx.cuda.is_available()
    assert mx.metal.is_nax_available() == (mx.metal.nax() == "on")
    assert [x.tolist() for x in mx.minmax(mx.array([[3, 1], [2, 5]]), 1)] == [[1, 2], [3, 5]]
    info = mx.__array_namespace_info__()
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    assert info.default_device() in info.devices()


def test_what_libraries_lean_on():
    assert nn.Dropout(0.25)._p_1 == 0.75
    assert reprlib.repr(mx.array([1, 2])) == "array([1, 2], dtype=int32)"
    layer = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="Missing"):
        layer.load_weights([])
    with pytest.raises(ValueError, match="not in model"):
        layer.load_weights([("other", mx.ones(1))])
    with pytest.raises(ValueError, match="Not allowed inside a graph transformation"):
        mx.compile(mx.async_eval)(mx.ones(1))
    x = mx.array([0.0, 4.0]).reshape(1, 2, 1)
    assert nn.upsample.upsample_nearest(x, (2,)).flatten().tolist() == [0, 0, 4, 4]
    assert nn.upsample.upsample_linear(x, (2,)).flatten().tolist() == [0, 1, 3, 4]
    assert nn.upsample.upsample_cubic(x, (1.5,), True).flatten().tolist() == [0, 2, 4]
