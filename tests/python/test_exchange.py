"""DLPack and the other ways of passing arrays. PyTorch and JAX join if they are installed."""

import gc
import weakref

import numpy as np
import pytest

import ferrule.core as mx
from arrays import DTYPES, assert_matches, name_of, sample


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class FirstVersion(OnlyDlpack):
    def __init__(self, tensor):
        super().__init__(tensor)
        self.__dlpack__ = lambda stream=None: tensor.__dlpack__(stream=stream)


def is_cuda(device):
    return device == mx.gpu and mx.cuda.is_available()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_dlpack_goes_both_ways(device, dtype):
    a, values = sample((4, 6), dtype)
    for producer in (OnlyDlpack, FirstVersion):
        assert_matches(mx.array(producer(a.T), dtype), values.T, dtype)
    if dtype != mx.bfloat16:
        host = np.from_dlpack(a[::-1], device="cpu")
        np.testing.assert_array_equal(host, values[::-1].astype(name_of(dtype)), strict=True)
        taken = mx.from_dlpack(OnlyDlpack(host[::-1, 1::2]))
        assert_matches(taken, values[:, 1::2], mx.float32 if dtype == mx.float64 else dtype)


def test_empty_scalar_and_wide_tensors(device):
    for values in (np.zeros((0, 2), np.int8), np.array(2.5), np.array([[1j, 2], [3, 4]]).T):
        a = mx.from_dlpack(OnlyDlpack(values))
        assert_matches(a, values)
        assert np.from_dlpack(a, device="cpu").tolist() == values.tolist()


def test_an_export_shares_memory_with_its_array_alone():
    a = mx.arange(4, stream=mx.cpu)
    earlier = a[:2]
    assert a.__dlpack_device__() == (1, 0)
    np.from_dlpack(a, copy=True)[1] = 7
    shared = np.from_dlpack(a)
    shared[0] = 9
    assert (a.tolist(), earlier.tolist()) == ([9, 1, 2, 3], [0, 1])
    with pytest.raises(BufferError):
        a.__dlpack__(dl_device=(4, 0))


def test_memory_is_given_back_on_both_sides(device):
    mx.synchronize()
    before = mx.get_active_memory()
    capsule = (mx.arange(2**20) + 1).__dlpack__()
    del capsule
    assert mx.get_active_memory() <= before
    values = np.ones(9, np.float32)
    watched = weakref.ref(values)
    a = mx.from_dlpack(OnlyDlpack(values))
    values[0] = 5
    del values
    gc.collect()
    assert (watched(), a.sum().item()) == (None, 9)


def test_host_memory_is_shared_only_on_request_and_with_metal():
    values = np.arange(6, dtype=np.float32)
    if mx.metal.is_available():
        assert_matches(mx.asarray(values[::-2], copy=False) + 1, values[::-2] + 1)
    else:
        with pytest.raises(ValueError, match="copy"):
            mx.asarray(values, copy=False)


def test_pytorch(device):
    torch = pytest.importorskip("torch")
    place = "cuda" if is_cuda(device) else "cpu"
    a = mx.arange(6).astype(mx.bfloat16)
    tensor = torch.from_dlpack(a)
    assert (tensor.device.type, tensor.dtype) == (place, torch.bfloat16)
    tensor += 1
    tensor.sum().item()
    assert (a + 0).tolist() == [1, 2, 3, 4, 5, 6]

    large = torch.ones(1024, 1024, device=place)
    product = (large @ large @ large).T[1:]
    copied, taken = mx.array(product), mx.from_dlpack(product)
    assert (taken == 2**20).all()
    product.zero_().sum().item()
    assert (copied.max().item(), (taken + 0).max().item()) == (
        2**20,
        0 if place == "cuda" else 2**20,
    )
    assert (mx.ones(2) + torch.ones(2).numpy()).tolist() == [2, 2]


def test_jax(device):
    jax = pytest.importorskip("jax")
    if is_cuda(device) and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    taken = jax.numpy.from_dlpack(mx.arange(600).astype(mx.bfloat16)[:4])
    for convert in (mx.array, mx.from_dlpack):
        assert_matches(convert(taken * 2), [0, 2, 4, 6], mx.bfloat16)


def test_an_object_can_stand_for_an_array():
    class Wrapped:
        def __mlx_array__(self):
            return mx.array([1.5, 2])

    assert (mx.arange(2) + Wrapped()).tolist() == [1.5, 3]
    assert (
        mx.negative(mx.ArrayLike(Wrapped())).tolist() == mx.array([Wrapped()])[0].__neg__().tolist()
    )


def test_the_array_api_namespace():
    a = mx.arange(4.0).reshape(2, 2)
    assert a.__array_namespace__() is mx
    assert a.mT.tolist() == [[0, 2], [1, 3]]
    assert (a.__div__(2)[1, 1].item(), a.__rdiv__(6)[1, 1].item()) == (1.5, 2)
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating"]
    for kind in [*kinds, "complex floating", "numeric", ("bool", "integral")]:
        for dtype in DTYPES:
            twin = np.dtype(name_of(dtype).replace("bfloat", "float"))
            assert mx.isdtype(dtype, kind) == np.isdtype(twin, kind)
    assert mx.isdtype(mx.int8, (mx.int16, mx.int8))


def test_print_options():
    a = mx.array([1 / 3, 2])
    with mx.printoptions(precision=2):
        assert repr(a * 1j + 1) == "array([1.00+0.33j, 1.00+2.00j], dtype=complex64)"
        mx.set_printoptions(0)
        assert (repr(a), mx.get_printoptions().precision) == ("array([0, 2], dtype=float32)", 0)
    assert repr(a) == "array([0.333333, 2], dtype=float32)"
    assert mx.PrintOptions(3).precision == 3
