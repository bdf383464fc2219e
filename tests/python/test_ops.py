"""One table of ops against NumPy in float64, on every device, with fusion on and off."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pytest

import ferrule.core as mx
from arrays import DTYPES, FLOATS, assert_matches, is_inexact, name_of, rounded, sample

pytestmark = pytest.mark.usefixtures("device", "fusion")

INTEGERS = (mx.uint8, mx.int16, mx.int32, mx.uint64)
REALS = (*INTEGERS, *FLOATS)
NUMBERS = (*REALS, mx.complex64)
BITS = (mx.bool_, *INTEGERS)
ORDERED = (mx.bool_, *REALS)
FRACTIONAL = (mx.int32, *FLOATS)
FEW = (mx.bool_, mx.int16, mx.bfloat16, mx.float32, mx.complex64)


def same(dtype):
    return dtype


def boolean(dtype):
    return mx.bool_


def inexact(dtype):
    return dtype if is_inexact(dtype) else mx.float32


def real(dtype):
    return mx.float32 if dtype == mx.complex64 else dtype


def spread(dtype):
    return real(inexact(dtype))


def widened(dtype):
    return {mx.bool_: mx.int32, mx.uint8: mx.uint32, mx.int16: mx.int32}.get(dtype, dtype)


def place(dtype):
    return mx.uint32


@dataclass
class Case:
    """`call(module, *operands)` runs on both libraries, unless NumPy needs a `reference`."""

    name: str
    dtypes: tuple
    result: Callable = same
    shapes: tuple = ((3, 5, 37),)
    call: Callable | None = None
    reference: Callable | None = None
    low: float = -4
    high: float = 4
    ulps: int = 4
    floor: float = 0.0

    def run(self, module, *operands):
        if module is np and self.reference:
            return self.reference(*operands)
        return self.call(module, *operands) if self.call else getattr(module, self.name)(*operands)


def binary(name, dtypes, result=same, **options):
    return Case(name, dtypes, result, ((3, 5, 37), (5, 1)), **options)


def reduction(name, dtypes, result=same, axis=-1, **options):
    def call(module, a):
        return getattr(module, name.split()[0])(a, axis=axis)

    return Case(name, dtypes, result, call=call, **options)


def moving(name, call, shapes=((3, 5, 4),), **options):
    return Case(name, FEW, shapes=shapes, call=call, ulps=0, **options)


def product(name, *shapes, call=None, dtypes=(mx.float32,), **options):
    def by_name(module, a, b):
        return getattr(module, name.split()[0])(a, b)

    return Case(name, dtypes, shapes=shapes, call=call or by_name, floor=64, **options)


def erfinv(x):
    return NormalDist().inv_cdf((x + 1) / 2) / math.sqrt(2)


def softmax(a, axis=-1):
    return np.exp(a / 1.0) / np.exp(a / 1.0).sum(axis, keepdims=True)


CASES = [
    Case("abs", (mx.bool_, *NUMBERS), real),
    Case("negative", NUMBERS, ulps=0),
    Case("sign", NUMBERS, floor=1),
    Case("square", NUMBERS, floor=1),
    Case("reciprocal", FRACTIONAL, inexact, reference=lambda a: 1 / a),
    *(Case(name, FRACTIONAL, ulps=0) for name in ("floor", "ceil", "trunc", "round")),
    Case("round to decimals", (mx.float32,), call=lambda m, a: m.round(a, 2)),
    Case("round to tens", (mx.int32, mx.float32), call=lambda m, a: m.round(a, -1), high=99),
    *(Case(name, FRACTIONAL, inexact, low=0.01, high=99) for name in ("sqrt", "log", "log1p")),
    Case("rsqrt", FRACTIONAL, inexact, reference=lambda a: a**-0.5, low=0.01),
    *(
        Case(name, FRACTIONAL, inexact)
        for name in ("exp", "expm1", "sin", "cos", "tanh", "degrees", "radians")
    ),
    *(Case(name, FRACTIONAL, inexact) for name in ("tan", "sinh", "cosh", "arctan", "arcsinh")),
    *(Case(name, FLOATS, low=-1, high=1) for name in ("arcsin", "arccos", "arctanh")),
    *(Case(name, FRACTIONAL, inexact, low=1, high=99) for name in ("log2", "log10", "arccosh")),
    Case("erfinv", FLOATS, reference=np.vectorize(erfinv), low=-0.99, high=0.99, ulps=8, floor=1),
    binary("arctan2", FRACTIONAL, inexact),
    Case("erf", FRACTIONAL, inexact, reference=np.vectorize(math.erf)),
    Case("sigmoid", FRACTIONAL, inexact, reference=lambda a: 1 / (1 + np.exp(-a))),
    *(Case(name, (mx.int32, mx.complex64), real, ulps=0) for name in ("real", "imag")),
    Case("conjugate", (mx.float32, mx.complex64), ulps=0),
    Case("logical_not", FEW, boolean),
    Case("bitwise_invert", BITS),
    Case("clip", REALS, call=lambda m, a: m.clip(a, 1, 3), ulps=0),
    binary("add", (mx.bool_, *NUMBERS), ulps=0),
    binary("subtract", NUMBERS, ulps=0),
    binary("multiply", (mx.bool_, *NUMBERS), floor=4),
    binary("divide", (*FRACTIONAL, mx.complex64), inexact),
    *(binary(name, REALS) for name in ("floor_divide", "remainder")),
    binary("power", REALS, low=0),
    Case("square by power", FRACTIONAL, call=lambda m, a: a**2),
    Case("cube", (*FRACTIONAL, mx.complex64), call=lambda m, a: a**3),
    binary("logaddexp", FRACTIONAL, inexact, floor=1),
    *(binary(name, ORDERED, ulps=0) for name in ("maximum", "minimum")),
    *(binary(name, FEW, boolean) for name in ("equal", "not_equal", "logical_and")),
    *(binary(name, (mx.int32,), boolean) for name in ("logical_or", "logical_xor")),
    *(binary(name, ORDERED, boolean) for name in ("less", "less_equal")),
    *(binary(name, (mx.int32,), boolean) for name in ("greater", "greater_equal")),
    *(binary(name, BITS) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")),
    *(binary(name, INTEGERS, low=0) for name in ("left_shift", "right_shift")),
    binary("isclose", FEW[1:], boolean, call=lambda m, a, b: m.isclose(a, b, 0.25, 1.0)),
    binary("where", FEW, call=lambda m, a, b: m.where(m.arange(37) % 3, a, b), ulps=0),
    reduction("sum", (mx.bool_, *NUMBERS), widened, floor=16),
    reduction("sum of columns", FEW, widened, axis=0, floor=16),
    reduction("sum of two axes", FEW, widened, axis=(2, 0), floor=32),
    reduction("sum of all", FEW, widened, axis=None, floor=64),
    reduction("prod", (mx.bool_, *NUMBERS), widened, axis=1),
    *(reduction(name, ORDERED, ulps=0) for name in ("max", "min")),
    *(reduction(name, FEW, boolean, axis=0) for name in ("all", "any")),
    reduction("argmax", ORDERED, place),
    reduction("argmin", ORDERED, place, axis=1),
    reduction("argmax of all", (mx.float32,), place, axis=None),
    reduction("mean", (*FRACTIONAL, mx.complex64), inexact, floor=1),
    reduction("var", (*FRACTIONAL, mx.complex64), spread),
    Case("std", FLOATS, call=lambda m, a: m.std(a, axis=(0, 1), keepdims=True, ddof=1)),
    reduction("logsumexp", FRACTIONAL, inexact, reference=lambda a: np.log(np.exp(a).sum(-1))),
    reduction("softmax", FRACTIONAL, inexact, reference=softmax, ulps=8),
    reduction("softmax of columns", FLOATS, axis=1, reference=lambda a: softmax(a, 1), ulps=8),
    moving("reshape", lambda m, a: m.reshape(a.T, (-1, 6))),
    moving("flatten", lambda m, a: m.flatten(a, 1), reference=lambda a: a.reshape(3, 20)),
    moving("unflatten", lambda m, a: m.unflatten(a, 2, (-1, 1)), reference=lambda a: a[..., None]),
    moving("squeeze", lambda m, a: m.squeeze(m.expand_dims(a, (0, -1, 2)), (0, 2))),
    moving("transpose", lambda m, a: m.transpose(a, (2, 0, -2))),
    moving("swapaxes", lambda m, a: m.moveaxis(m.swapaxes(a, 0, -1), 0, 1)),
    moving("flip", lambda m, a: m.flip(m.flip(a), 1)),
    moving("broadcast_to", lambda m, a: m.broadcast_to(a[:, :1], (2, 3, 6, 4))),
    moving("contiguous", lambda m, a: m.contiguous(a[::-1, ::2]), reference=lambda a: a[::-1, ::2]),
    moving("concatenate", lambda m, a: m.concatenate([a, a[:, :0], a[:, ::-2]], axis=1)),
    moving("stack", lambda m, a: m.stack([a[0], a[2], a[0]], axis=-1)),
    moving("split", lambda m, a: m.concatenate(m.split(a, [3, 1, -1, 9], 1)[::-1], 1)),
    moving("split evenly", lambda m, a: m.stack(m.split(a, 2, -1))),
    moving("repeat", lambda m, a: m.repeat(m.repeat(a, 3, axis=1), 2)),
    moving("tile", lambda m, a: m.tile(m.tile(a, 2), (2, 1, 3, 1))),
    moving("pad", lambda m, a: m.pad(a, [(1, 2), (0, 0), (3, 0)], constant_values=1)),
    *(
        moving(f"pad {mode}", lambda m, a, mode=mode: m.pad(a, (2, 7), mode), ((3, 1, 2),))
        for mode in ("edge", "reflect", "symmetric")
    ),
    moving("roll", lambda m, a: m.roll(m.roll(a, (1, -7), (0, 1)), 62)),
    moving("roll by one shift", lambda m, a: m.roll(m.roll(a, 2, (0, -1)), (1, 2), 1)),
    moving("unstack", lambda m, a: m.stack(m.unstack(a, axis=1)[::-1])),
    moving(
        "atleast", lambda m, a: m.atleast_3d(a[0, 0]) * m.atleast_2d(m.atleast_1d(a[0, 0, 0] != 9))
    ),
    moving("matrix_transpose", lambda m, a: m.matrix_transpose(a)),
    moving("diagonal", lambda m, a: m.diagonal(a, -1, 2, 0)),
    moving("diagonal outside", lambda m, a: a.diagonal(9)),
    moving("diag", lambda m, a: m.diag(m.diag(a[0], 1), -2)),
    moving("meshgrid", lambda m, a: m.stack(m.meshgrid(a[0, 0], a[:, 0, 1], a[1, :2, :1]))),
    moving(
        "sparse meshgrid", lambda m, a: m.meshgrid(a[0], a[1, 1], sparse=True, indexing="ij")[0]
    ),
    Case("diff", FEW, call=lambda m, a: m.diff(a, 1, 1), ulps=0),
    Case("third diff", (mx.int16,), call=lambda m, a: m.diff(m.diff(a, 3), 0, 0)),
    Case("trace", FEW, widened, call=lambda m, a: m.trace(a, 1, 1, 2), floor=8),
    reduction("count_nonzero", FEW, lambda dtype: mx.int32),
    product("kron", (2, 3), (4, 2, 5), dtypes=(mx.int32, mx.float32)),
    product("vecdot", (2, 3, 7), (3, 7), dtypes=(mx.int32, mx.bfloat16, mx.complex64)),
    moving("tril", lambda m, a: m.tril(a, -1)),
    moving("triu", lambda m, a: m.triu(a, 1)),
    moving("take", lambda m, a: m.take(a, m.array([[4, -1], [0, 2]]), axis=1)),
    moving("take flat", lambda m, a: m.take(a, m.array([59, 0, -7]))),
    moving("take one", lambda m, a: m.take(a, -2, axis=1)),
    moving("take_along_axis", lambda m, a: m.take_along_axis(a, m.array([[[4], [0]]]), axis=1)),
    product("matmul", (7, 33), (33, 19), dtypes=(*FLOATS, mx.complex64)),
    product("matmul by a vector", (2, 7, 33), (33,), dtypes=FLOATS),
    product("matmul of a vector", (33,), (2, 33, 19), dtypes=FLOATS),
    product("matmul of vectors", (33,), (33,)),
    product("matmul of batches", (2, 1, 7, 5), (3, 5, 4), dtypes=FLOATS),
    product("matmul by weights", (2, 3, 33), (19, 33), call=lambda m, a, b: a @ b.T, dtypes=FLOATS),
    product("matmul of views", (9, 10), (9, 10), call=lambda m, a, b: a[::-1, ::2].T @ b[:, 3:]),
    product("matmul over nothing", (3, 0), (0, 4)),
    product("matmul to nothing", (0, 3), (2, 3, 4)),
    product("inner", (2, 3, 7), (4, 7)),
    product("outer", (2, 3), (5,), dtypes=(mx.int32, mx.float32)),
    product("tensordot", (2, 3, 4), (3, 4, 5)),
    product(
        "tensordot by axes",
        (2, 3, 4),
        (4, 5, 2),
        call=lambda m, a, b: m.tensordot(a, b, [[-1, 0], [0, 2]]),
    ),
    product(
        "addmm",
        (19,),
        (7, 33),
        (33, 19),
        call=lambda m, c, a, b: m.addmm(c, a, b, 0.5, -2.0),
        reference=lambda c, a, b: 0.5 * a @ b - 2 * c,
        dtypes=(mx.bfloat16, mx.float32),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op_agrees_with_numpy(case):
    for dtype in case.dtypes:
        print(name_of(dtype))
        samples = [sample(s, dtype, case.low, case.high, i) for i, s in enumerate(case.shapes)]
        operands, values = zip(*samples, strict=True)
        with np.errstate(all="ignore"):
            want = case.run(np, *values)
        assert_matches(case.run(mx, *operands), want, case.result(dtype), case.ulps, case.floor)


LAYOUTS = {
    "no axes": ((), lambda m, a: a),
    "one element": ((1, 1), lambda m, a: a),
    "many blocks": ((3, 4099), lambda m, a: a),
    "short rows": ((1031, 3), lambda m, a: a),
    "transposed": ((67, 35), lambda m, a: a.T),
    "reversed": ((9, 35), lambda m, a: a[::-1, ::-2]),
    "offset": ((9, 35), lambda m, a: a[1:, 3:-1]),
    "broadcast": ((5, 1), lambda m, a: m.broadcast_to(a, (2, 5, 19))),
    "many axes": ((2, 3, 2, 3, 2, 3, 2), lambda m, a: a.transpose(6, 0, 4, 2, 5, 1, 3)),
    "no rows": ((0, 3), lambda m, a: a),
    "empty rows": ((3, 8), lambda m, a: a[:, 5:2]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("evaluated", [False, True], ids=["lazy", "evaluated"])
def test_any_layout_acts_like_a_copy(layout, evaluated):
    shape, view = LAYOUTS[layout]
    base, values = sample(shape, mx.int32)
    a, x = view(mx, base.astype(mx.float32)), view(np, values.astype(np.float64))
    if evaluated:
        mx.eval(a)
    assert_matches(abs(a) * 3 - a, abs(x) * 3 - x)
    assert_matches(a.reshape(x.size), x.reshape(-1))
    assert_matches(a.sum(), x.sum())
    if x.ndim == 0:
        return
    assert_matches(a.sum(axis=0), x.sum(axis=0))
    assert_matches(a - a.sum(axis=-1, keepdims=True), x - x.sum(axis=-1, keepdims=True))
    assert_matches(mx.concatenate([a, a], axis=-1), np.concatenate([x, x], axis=-1))
    assert_matches(a[..., :2, :] @ a.swapaxes(-1, -2), x[..., :2, :] @ x.swapaxes(-1, -2))
    if x.shape[-1] > 0:
        assert_matches(a.argmax(axis=-1), x.argmax(axis=-1))
        assert_matches(a[..., [-1, 0]], x[..., [-1, 0]])


@pytest.mark.parametrize("source", [mx.bool_, mx.int64, mx.bfloat16, mx.float32], ids=name_of)
def test_astype(source):
    a, values = sample((37,), source, 0, 100)
    for dtype in DTYPES:
        assert_matches(a.astype(dtype), values, dtype)
        assert_matches(
            mx.array(rounded(values, dtype), dtype).astype(source), rounded(values, dtype).real
        )


CREATIONS = {
    "zeros": lambda m: m.zeros((2, 0, 3)),
    "ones": lambda m: m.ones(3, m.int8),
    "full": lambda m: m.full((2, 3), m.array([1, 2, 3]), m.float16),
    "full_like": lambda m: m.full_like(m.arange(3), 2.5),
    "zeros_like": lambda m: m.zeros_like(m.arange(3), m.bool_),
    "arange": lambda m: m.arange(7, -9, -3),
    "arange of nothing": lambda m: m.arange(3, 1),
    "arange of floats": lambda m: m.arange(1, 2, 0.125),
    "arange truncated": lambda m: m.arange(0, 5, 1.5, m.int32),
    "arange of large integers": lambda m: m.arange(2**60, 2**60 + 3),
    "arange across int32": lambda m: m.arange(-(2**31), 2**31 - 1, 2**30),
    "arange of halves": lambda m: m.arange(2040, 2048, dtype=m.float16),
    "linspace": lambda m: m.linspace(-1, 0.3, 14)[::13],
    "linspace of integers": lambda m: m.linspace(0, 10, 11, dtype=m.int32),
    "linspace without the end": lambda m: m.linspace(0, 1, 8, endpoint=False),
    "linspace of one": lambda m: m.linspace(2, 5, 1),
    "eye": lambda m: m.eye(3, 5, 1),
    "eye off the matrix": lambda m: m.eye(3, k=-7),
    "identity": lambda m: m.identity(4, m.int32),
    "tri": lambda m: m.tri(4, 3, -1),
}


@pytest.mark.parametrize("name", CREATIONS)
def test_creation(name):
    assert_matches(CREATIONS[name](mx), CREATIONS[name](np))


@pytest.mark.parametrize("name", ["bartlett", "blackman", "hamming", "hanning"])
def test_windows(name):
    for length in (-1, 0, 1, 2, 9, 400):
        assert_matches(getattr(mx, name)(length), getattr(np, name)(length), mx.float32, 4, 1)


@pytest.mark.parametrize("k", [-200, -1, 0, 30, 200])
def test_large_triangles(k):
    a, values = sample((2, 70, 90))
    assert_matches(mx.tril(a, k), np.tril(values, k))
    assert_matches(mx.triu(a, k), np.triu(values, k))
