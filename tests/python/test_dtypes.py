"""Dtypes, their promotion and their limits."""

import copy
import pickle

import numpy as np
import pytest

import ferrule.core as mx
from arrays import DTYPES, FLOATS, SIGNED, UNSIGNED, is_inexact, name_of


def promoted(a, b):
    if a == b or mx.bool_ in (a, b):
        return b if a == mx.bool_ else a
    if mx.complex64 in (a, b):
        return mx.complex64
    if a in FLOATS and b in FLOATS:
        return mx.float64 if mx.float64 in (a, b) else mx.float32
    if a in FLOATS or b in FLOATS:
        return a if a in FLOATS else b
    numpy_name = np.promote_types(name_of(a), name_of(b)).name
    return mx.float32 if numpy_name == "float64" else getattr(mx, numpy_name)


@pytest.mark.parametrize("a", DTYPES, ids=name_of)
def test_arrays_promote_even_with_no_axes(a):
    for b in DTYPES:
        assert (mx.zeros(2, a) + mx.zeros((), b)).dtype == promoted(a, b)
        assert mx.concatenate([mx.zeros(2, a), mx.zeros(0, b)]).dtype == promoted(a, b)
        assert mx.result_type(a, mx.zeros(1, b)) == promoted(a, b)
        assert mx.can_cast(a, b) == (promoted(a, b) == b)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_python_numbers_are_weak(dtype):
    a = mx.zeros(2, dtype)
    for op in (lambda x: a + x, lambda x: x * a, lambda x: mx.where(a, x, a)):
        assert op(True).dtype == dtype
        assert op(2).dtype == (mx.int32 if dtype == mx.bool_ else dtype)
        assert op(2.0).dtype == (dtype if is_inexact(dtype) else mx.float32)
        assert op(2j).dtype == mx.complex64


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED, ids=name_of)
def test_an_integer_must_fit_the_array_beside_it(dtype):
    limits, want = mx.iinfo(dtype), np.iinfo(name_of(dtype))
    assert (limits.min, limits.max, limits.dtype) == (want.min, want.max, dtype)
    a = mx.zeros((), dtype)
    assert [(a + limits.min).item(), (a + limits.max).item()] == [want.min, want.max]
    for value in (limits.min - 1, limits.max + 1):
        with pytest.raises(ValueError, match=r"overflow|64 bits"):
            a + value


def test_a_bound_is_weak_beside_the_clipped_array():
    assert mx.clip(mx.arange(3), mx.zeros(3, mx.float16), 1.5).dtype == mx.float32


def test_a_float_keeps_its_digits_beside_float64():
    assert (mx.ones((), mx.float64) * 0.1).item() == 0.1


def test_a_numpy_operand_takes_the_dtype_of_the_array():
    a = mx.ones(2, mx.float16)
    assert (a + np.ones(2)).dtype == (a * np.float32(2)).dtype == mx.float16


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, mx.bool_),
        (1, mx.int32),
        (2**31, mx.int64),
        (2**63, mx.uint64),
        (1.0, mx.float32),
        (1j, mx.complex64),
        ([], mx.float32),
        ([True, 2], mx.int32),
        ([1, 2**40], mx.int64),
        ([1, 2**63, 2], mx.uint64),
        ([[1], [2.5]], mx.float32),
        (np.arange(2), mx.int64),
        (np.zeros(2), mx.float32),
        (np.zeros(2, complex), mx.complex64),
        (np.float16(1), mx.float16),
        (b"ab", mx.uint8),
    ],
    ids=repr,
)
def test_default_dtypes(value, dtype):
    assert mx.array(value).dtype == dtype


def test_default_dtypes_of_creation_functions():
    assert mx.zeros(1).dtype == mx.eye(1).dtype == mx.linspace(0, 1).dtype == mx.float32
    assert mx.arange(3).dtype == mx.full(1, 3).dtype == mx.int32
    assert mx.arange(3.0).dtype == mx.arange(0, 3, 0.5).dtype == mx.float32
    assert mx.arange(2**33, 2**33 + 1).dtype == mx.int64


@pytest.mark.parametrize("name", ["float16", "float32", "float64", "complex64"])
def test_float_limits(name):
    got, want = mx.finfo(getattr(mx, name)), np.finfo(name)
    for field in ("bits", "eps", "max", "min", "smallest_normal"):
        assert getattr(got, field) == getattr(want, field)


def test_bfloat16_limits():
    limits = mx.finfo(mx.bfloat16)
    assert (limits.eps, limits.max, limits.smallest_normal) == (2**-7, 255 * 2.0**120, 2**-126)


def test_categories_are_those_of_numpy():
    categories = list(mx.DtypeCategory.__members__)
    names = [*categories, "bool_", "uint8", "int64", "float16", "float32", "complex64"]
    for a in names:
        for b in names:
            want = np.issubdtype(getattr(np, a), getattr(np, b))
            assert mx.issubdtype(getattr(mx, a), getattr(mx, b)) == want, (a, b)


def test_a_dtype_is_one_object():
    assert (str(mx.float32), str(mx.bool_)) == ("mlx.core.float32", "mlx.core.bool")
    for dtype in DTYPES:
        assert pickle.loads(pickle.dumps(dtype)) is copy.deepcopy(dtype) is dtype
        assert mx.zeros(3, dtype).nbytes == 3 * dtype.size


@pytest.mark.parametrize("name", ["generic", "complexfloating", "signedinteger", "unsignedinteger"])
def test_categories_hold_what_numpys_do(name):
    for dtype in ("bool_", "uint8", "int64", "float16", "complex64"):
        want = np.issubdtype(getattr(np, dtype), getattr(np, name))
        assert mx.issubdtype(getattr(mx, dtype), getattr(mx, name)) == want
