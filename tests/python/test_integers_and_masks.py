"""Integer arrays as numbers and under derivatives, masks with no value, and foreign operands."""

import numpy as np
import pytest

import ferrule.core as mx

pytestmark = pytest.mark.heavy


def test_integer_arithmetic_has_the_derivative_of_floats(device):
    def formula(n):
        return (mx.maximum(n * n - 2 * n, 3).cumsum()[::-1][:2] / 4).sum()

    n = mx.array([5, 1, -3])
    assert mx.grad(formula)(n).tolist() == [4, 0, -2]
    assert mx.jvp(formula, [n], [mx.array([0.5, 0, 1])])[1][0].item() == 0
    assert mx.grad(mx.grad(lambda t: t * t * t))(mx.array(2)).item() == 12


def test_an_integer_that_is_also_compared_or_an_index_stays_one(device):
    table = mx.array([10.0, 20.0, 30.0])
    slope = mx.grad(lambda i: mx.where(i > 0, table[i + 1] * i, 0) + (i & 1))(mx.array(1))
    assert slope.item() == 30


@pytest.mark.parametrize("transpose", [True, False])
def test_scales_that_are_codes_have_no_gradient(transpose):
    codes, scales = mx.quantize(mx.ones((32, 32)), mode="mxfp4")

    def total(x, s):
        return mx.quantized_matmul(x, codes, s, mode="mxfp4", transpose=transpose).sum()

    x = mx.ones((1, 32))
    with pytest.raises(ValueError, match="stored as codes"):
        mx.grad(total, 1)(x, scales)
    assert mx.grad(mx.checkpoint(total))(x, scales).tolist() == [[32] * 32]


@pytest.mark.parametrize(
    ("index", "mask_shape", "value_shape"),
    [
        (lambda m: m, (3,), (4, 5)),
        (lambda m: m, (3, 4), (-1, 1)),
        (lambda m: (slice(None), m), (4,), (3, -1, 5)),
        (lambda m: (1, slice(1, 3), m), (5,), (-1, 2)),
        (lambda m: (..., m), (4, 5), (-1,)),
    ],
)
def test_assignment_through_a_traced_mask(device, index, mask_shape, value_shape):
    def assigned(target, mask, value):
        target = target + 0
        target[index(mask)] = value
        return target

    random = np.random.default_rng(3)
    target, mask = random.random((3, 4, 5), np.float32), random.random(mask_shape) < 0.6
    value = random.random([mask.sum() if n < 0 else n for n in value_shape], np.float32)
    arguments = [mx.array(a) for a in (target, mask, value)]
    expected = assigned(target, mask, value)
    np.testing.assert_array_equal(mx.compile(assigned)(*arguments), expected)
    np.testing.assert_array_equal(mx.vmap(assigned)(*(a[None] for a in arguments))[0], expected)


@pytest.mark.parametrize("flag", [True, False, np.True_])
def test_a_bool_is_a_mask(flag):
    a = mx.array([1, 2])
    assert a[flag].shape == (int(flag), 2)
    a[flag] = 7
    assert a.tolist() == ([7, 7] if flag else [1, 2])


def test_integer_arrays_serve_as_ints():
    two, x = mx.array(2), mx.arange(6)
    assert ("abc"[two], x[two:].shape, mx.ones((two, mx.array([3]))).shape) == ("c", (4,), (2, 3))
    assert x.reshape(mx.array([3, 2])).shape == (3, 2)
    assert [len(mx.split(x, cuts)) for cuts in (two, mx.array([1, 2]))] == [2, 3]
    assert np.arange(5)[mx.array([2])].shape == (1,)
    assert mx.compile(lambda i: x[[i, i]])(two).tolist() == [2, 2]
    assert bytes(mx.array(258, mx.uint16)) == b"\2\1"
    assert mx.zeros(2**31, mx.uint8).reshape(2**31, 1).shape == (2**31, 1)


def test_a_bad_axis_is_both_kinds_of_error():
    for kind in (ValueError, IndexError):
        with pytest.raises(kind):
            mx.ones(2).sum(1)
        with pytest.raises(kind):
            mx.fft.fftn(mx.array(1.0))
    with pytest.raises(ValueError, match="in_axes"):
        mx.vmap(mx.exp, in_axes=0.0)(mx.ones(2))
    with pytest.raises(TypeError):
        mx.arange(start=3)


def test_operators_take_other_libraries_arrays():
    class Series:
        def __array__(self):
            return np.array([2, 5], np.float32)

    assert (mx.array([3.0, 4.0]) * Series()).tolist() == [6, 20]
    assert (Series() > mx.array([3.0, 4.0])).tolist() == [False, True]


def test_bfloat16_comes_from_numpy():
    values = np.array([[1.5, -3], [2.0**100, 0]], pytest.importorskip("ml_dtypes").bfloat16)
    for source in (values.T, values[0, 0], [values[0, 0]]):
        found = mx.asarray(source)
        assert (found.dtype, found.tolist()) == (mx.bfloat16, np.array(source, float).tolist())


def test_the_random_state_can_be_written():
    mx.random.state[0][:] = mx.random.key(5)
    first = mx.random.normal((2,)).tolist()
    mx.random.seed(5)
    assert mx.random.normal((2,)).tolist() == first
