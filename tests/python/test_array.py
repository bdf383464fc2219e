"""The class `array`: conversions from and to Python, operators and protocols."""

import array
import copy
import ctypes
import hashlib
import operator
import pickle
import weakref

import numpy as np
import pytest

import ferrule.core as mx
from arrays import DTYPES, assert_matches, name_of, sample

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_values_survive_lists_buffers_and_pickles(dtype):
    a, values = sample((3, 4), dtype)
    a, values = a[::-1].T, values[::-1].T
    assert a.tolist() == values.tolist()
    assert type(a[1, 2].item()) is type(values[1, 2].item())
    assert_matches(mx.array(values.tolist(), dtype), values, dtype)
    assert_matches(mx.array(memoryview(a), dtype), values, dtype)
    for protocol in (0, pickle.HIGHEST_PROTOCOL):
        assert_matches(pickle.loads(pickle.dumps(a, protocol)), values, dtype)


def test_the_pickled_state_has_a_fixed_form():
    a = mx.array([])
    a.__setstate__(("int16", (1, 2), b"\x01\x00\xfe\xff"))
    assert_matches(a, [[1, -2]], mx.int16)
    with pytest.raises(ValueError, match="3 elements"):
        a.__setstate__(("uint8", (4,), b"abc"))


@pytest.mark.parametrize("code", ["<f4", ">f4", ">i2", "<f8", ">f8", "<c16", ">c8", "<u8", "?"])
def test_numpy_arrays_of_any_layout(code):
    values = np.arange(24).reshape(2, 3, 4).astype(code)
    for view in (values, values.T, values[:, ::-2, 1:], values[:0], values[1, 2, 3, ...]):
        assert_matches(mx.array(view), view)
    assert_matches(mx.array(np.broadcast_to(values[0, 0], (2, 4))), [values[0, 0]] * 2)


def test_other_sources():
    assert mx.array(array.array("h", [1, -2])).tolist() == [1, -2]
    assert mx.array((ctypes.c_int32 * 2 * 1)((1, 2))).tolist() == [[1, 2]]
    assert mx.array(np.array([0, 2, 255], np.uint8).view(bool)).sum().item() == 2
    assert mx.array(np.array([0.1]), mx.float64).item() == 0.1
    assert mx.array([np.int8(1), np.float16(2.5)]).tolist() == [1, 2.5]
    assert mx.array([mx.arange(2), [2.5, 3], np.ones(2)]).tolist() == [[0, 1], [2.5, 3], [1, 1]]
    assert mx.array(([], [])).tolist() == [[], []]
    with pytest.raises(ValueError, match="format"):
        mx.array(np.array(["text"]))


def test_construction_copies():
    values = np.zeros(3, np.float32)
    a = mx.array(values)
    values[0] = 1
    assert a.tolist() == [0, 0, 0]


def test_a_write_through_a_numpy_view_changes_that_array_alone():
    a = mx.arange(4) * 2
    mx.eval(a)
    other, part, pending = copy.copy(a), a[:2], a + 1
    view = np.array(a, copy=False)
    view[0] = 9
    assert a.tolist() == [9, 2, 4, 6]
    assert (a * 1).tolist() == [9, 2, 4, 6]
    assert (other.tolist(), part.tolist(), pending.tolist()) == ([0, 2, 4, 6], [0, 2], [1, 3, 5, 7])
    del a, other, part, pending
    mx.eval(mx.arange(4) + 100)
    assert view.tolist() == [9, 2, 4, 6]


@pytest.mark.parametrize(
    "make", [lambda: mx.zeros(3), lambda: mx.broadcast_to(mx.array(0.0), (3,))]
)
def test_a_write_into_a_repeated_value_changes_one_element(make):
    a = make()
    np.asarray(a)[1] = 5
    assert (a + 0).tolist() == [0, 5, 0]


def test_a_consumer_that_takes_no_strides_gets_row_major_bytes():
    a, values = sample((3, 4), mx.int16)
    assert hashlib.sha256(a.T).digest() == hashlib.sha256(values.T.copy()).digest()


def test_numpy_has_no_bfloat16():
    a = mx.ones(2, mx.bfloat16)
    assert memoryview(a).nbytes == 4
    for convert in (np.array, mx.array.__array__):
        with pytest.raises(ValueError, match="bfloat16"):
            convert(a)
    assert mx.ones(2).__array__(np.int8, copy=True).dtype == np.int8


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
        "truediv",
    ],
)
def test_operators_plain_reflected_and_in_place(name):
    dtype = mx.float32 if name == "truediv" else mx.int32
    a, x = sample((5,), dtype, 1, 4)
    op, in_place = (getattr(operator, f"__{prefix}{name}__") for prefix in ("", "i"))
    assert_matches(op(a, a[::-1]), op(x, x[::-1]), dtype)
    assert_matches(op(3, a), op(3, x), dtype)
    assert_matches(getattr(a, f"__r{name}__")(3), op(3, x), dtype)
    assert in_place(a, 2) is a
    assert_matches(a, op(x, 2), dtype)


def test_comparisons():
    a, x = sample((9,), mx.int32)
    for op in (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge):
        assert_matches(op(a, 1), op(x, 1), mx.bool_)
        assert_matches(op(1, a), op(1, x), mx.bool_)
    for other in (None, "text", [1]):
        assert (a == other) is False
        assert (a != other) is True


def test_an_in_place_operator_may_change_the_shape_and_dtype():
    a = alias = mx.arange(2)
    a += mx.ones((3, 1))
    a @= mx.ones(2)
    assert_matches(alias, [3, 3, 3], mx.float32)


def test_an_unknown_operand_gets_its_turn():
    class Other:
        def __radd__(self, a):
            return "mine"

    assert mx.ones(1) + Other() == "mine"


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: mx.array([1.5, 2]), "array([1.5, 2], dtype=float32)"),
        (lambda: mx.array(True), "array(True, dtype=bool)"),
        (lambda: mx.array([1e10, -mx.nan, -mx.inf]), "array([1e+10, nan, -inf], dtype=float32)"),
        (lambda: mx.array([1 + 2j, 3 - 1j]), "array([1+2j, 3-1j], dtype=complex64)"),
        (lambda: mx.array(0.1, mx.bfloat16), "array(0.100098, dtype=bfloat16)"),
        (lambda: mx.arange(7, dtype=mx.uint8), "array([0, 1, 2, ..., 4, 5, 6], dtype=uint8)"),
        (lambda: mx.zeros((0, 9)), "array([], dtype=float32)"),
        (lambda: mx.zeros((2, 0)), "array([[],\n       []], dtype=float32)"),
        (
            lambda: mx.arange(7).reshape(1, 7, 1),
            "array([[[0],\n        [1],\n        [2],\n        ...,\n"
            "        [4],\n        [5],\n        [6]]], dtype=int32)",
        ),
    ],
)
def test_text(make, text):
    assert repr(make()) == str(make()) == text


def test_python_numbers():
    a = mx.array([[2.75]])
    assert (int(a), float(a), complex(a), bool(a), bool(a * 0)) == (2, 2.75, 2.75 + 0j, True, False)
    assert f"{a[0, 0]:.1f} {a[0]}" == "2.8 array([2.75], dtype=float32)"


def test_iteration():
    a, values = sample((3, 2), mx.int32)
    assert len(a) == 3
    assert [row.tolist() for row in a] == values.tolist()
    assert [row.tolist() for row in reversed(a)] == values[::-1].tolist()
    assert list(a[:0]) == []


def test_identity():
    a = mx.arange(3)
    twin = copy.deepcopy(a)
    twin[0] = 5
    assert a.tolist() == [0, 1, 2]
    assert {a: "a", twin: "twin"}[twin] == "twin"
    reference = weakref.ref(a)
    assert reference() is a
    del a
    assert reference() is None


def test_subclasses():
    class Doubled(mx.array):
        def __init__(self, values):
            super().__init__([2 * value for value in values])
            self.note = "kept"

    a = Doubled([1, 2])
    a[0] = 7
    a += 1
    assert (type(a), a.note, a.tolist(), (1 - a[1:]).tolist()) == (Doubled, "kept", [8, 5], [-4])
