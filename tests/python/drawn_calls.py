"""For each op, how to draw a call of it. `mlx_differs` marks what docs/mlx.md lists."""

import math

import numpy as np

import references
from drawing import ANY, BITS, FLOATS, INEXACT, INTEGERS, REALS, Call

DRAWS = {}
NUMBERS = tuple(dtype for dtype in ANY if dtype != "bool_")
REAL_NUMBERS = (*INTEGERS, *FLOATS)
SIGNED = ("int8", "int32", "int64", *FLOATS)
SINGLE = ("float32",)


def drawn(names, *extra):
    def register(draw):
        for name in names.split():
            DRAWS[name] = lambda d, name=name: draw(d, name, *extra)
        return draw

    return register


def fractional(function):
    return lambda *operands: function(*(x + 0.0 for x in operands))


UNARY_REFERENCES = {
    "rsqrt": lambda a: 1 / np.sqrt(a + 0.0),
    "sigmoid": lambda a: 1 / (1 + np.exp(0.0 - a)),
    "erf": np.vectorize(math.erf, [float]),
    "erfinv": references.erfinv,
    "lgamma": references.lgamma,
    "digamma": references.digamma,
    "stop_gradient": np.array,
    "contiguous": np.array,
    "bitwise_invert": np.invert,
    "empty_like": np.zeros_like,
}


@drawn("abs sign square reciprocal sqrt rsqrt exp log log2 log10 log1p positive real imag", ANY)
@drawn(
    "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh conjugate conj", ANY
)
@drawn("asin acos atan asinh acosh atanh isnan isinf isfinite logical_not round", ANY)
@drawn("stop_gradient contiguous zeros_like ones_like empty_like", ANY)
@drawn("expm1 erf erfinv sigmoid floor ceil trunc degrees radians isposinf isneginf", REALS)
@drawn("lgamma digamma", REALS)
@drawn("negative", NUMBERS)
@drawn("bitwise_invert", BITS)
def unary(d, name, dtypes):
    reference = UNARY_REFERENCES.get(name) or fractional(getattr(np, name))
    return Call(name, (d.array(d.shape(), dtypes),), reference=reference, tolerance=2)


@drawn(
    "add multiply divide maximum minimum equal not_equal less less_equal greater greater_equal", ANY
)
@drawn("logical_and logical_or logical_xor isclose allclose array_equal", ANY)
@drawn("subtract", NUMBERS)
@drawn("arctan2 atan2 logaddexp", REALS)
@drawn("floor_divide remainder divmod", SIGNED)
@drawn("bitwise_and bitwise_or bitwise_xor", ("bool_", "uint8", "int16", "uint32", "int64"))
def binary(d, name, dtypes):
    shape = d.shape()
    operands = [d.array(shape, dtypes), d.array(d.broadcasting(shape), dtypes)]
    if d.chance(0.2) and "all" not in name and "close" not in name:
        operands[1] = d.pick(2, 3) if name.startswith("bit") else d.pick(2, 0.5)
    reference = None
    if name in ("arctan2", "atan2", "logaddexp"):
        reference = fractional(getattr(np, name))
    if name in ("floor_divide", "remainder", "divmod"):
        # The result for 0 depends on the dtype, and test_special_values has it.
        operands[1] = d.array(d.broadcasting(shape), dtypes, *d.pick((1, 4), (-4, -1)), False)
        return Call(name, operands, mlx_differs=name == "floor_divide")
    return Call(name, operands[:: d.pick(1, -1)], reference=reference)


@drawn("power pow", NUMBERS)
@drawn("left_shift right_shift bitwise_left_shift bitwise_right_shift", INTEGERS)
def with_counts(d, name, dtypes):
    shape, dtypes = d.shape(), (d.pick(*dtypes),)
    operands = d.array(shape, dtypes), d.array(d.broadcasting(shape), dtypes, 0, 3, False)
    return Call(name, operands, tolerance=8)


@drawn("where clip nan_to_num astype")
def choosing(d, name):
    shape = d.shape()
    if name == "where":
        return Call(name, [d.array(shape), *(d.array(d.broadcasting(shape)) for _ in "ab")])
    if name == "clip":
        bounds = d.pick((1, None), (None, 2), (d.array(d.broadcasting(shape), REALS, 0, 1), 3))
        return Call(name, (d.array(shape, REAL_NUMBERS), *bounds))
    if name == "astype":
        dtype, a = d.pick(*ANY), d.array(shape, REALS, 0, 4, False)
        return Call(lambda m, a: m.astype(a, getattr(m, dtype)), (a,), reference=np.array)
    return Call(name, (d.array(shape, REALS),), {"nan": 1.0, "posinf": 2.0, "neginf": -3.0})


@drawn("sum prod mean all any count_nonzero", True)
@drawn("var std max min median logsumexp softmax argmax argmin", False)
def reduction(d, name, empty):
    shape = d.shape(empty=empty, most_rank=2 if name == "prod" else 4)
    bounds = (-1, 1) if name == "prod" else (-4, 4)
    a = d.array(shape, REALS if name == "logsumexp" else ANY, *bounds)
    options = {"axis": d.any_axes(len(shape)), "keepdims": d.flag()}
    if name.startswith("arg") and shape:
        options["axis"] = d.pick(None, d.axis(len(shape)))
    if name in ("var", "std") and min(shape, default=0) > 1:
        options["ddof"] = d.pick(0, 1)
    if name == "softmax":
        del options["keepdims"]
    reference = getattr(references, name, None) or (lambda a, **o: getattr(np, name)(a + 0, **o))
    differs = name in ("softmax", "logsumexp") and a.dtype not in INEXACT
    return Call(name, (a,), options, reference, 4 + a.values.size**0.5, differs)


SCANS = {
    "sum": (np.add, 0),
    "prod": (np.multiply, 1),
    "max": (np.maximum, 0),
    "min": (np.minimum, 0),
    "exp": (np.logaddexp, -np.inf),
}


@drawn("cumsum cumprod cumulative_sum cumulative_prod cummax cummin", ANY)
@drawn("logcumsumexp", FLOATS)
def scan(d, name, dtypes):
    shape = d.shape(1, 2 if "prod" in name else 3)
    a = d.array(shape, dtypes, *((-1, 1) if "prod" in name else (-4, 4)))
    ufunc, start = next(row for end, row in SCANS.items() if name.endswith(end))
    inclusive = d.flag() or ufunc in (np.maximum, np.minimum)
    options = {
        "axis": d.pick(None, d.axis(len(shape))),
        "reverse": d.flag(),
        "inclusive": inclusive,
    }
    return Call(name, (a,), options, references.scan(ufunc, start), 16, "float16" in a.dtype)


@drawn("sort argsort partition argpartition topk")
def ordering(d, name):
    shape = d.shape(1, 3, empty="sort" in name)
    if d.chance(0.3):
        shape = (*shape[:1], d.pick(300, 1100))
    axis = d.pick(None, d.axis(len(shape)), -1)
    a = d.array(shape)
    if "sort" in name:
        return Call(
            name, (a, axis), reference=lambda a, axis: getattr(np, name)(a, axis, kind="stable")
        )
    length = a.values.size if axis is None else shape[axis]
    k = d.between(0, min(length - 1, d.pick(5, 999)))

    def picked(m, a):
        if name == "topk":
            return m.sort(m.topk(a, k + 1, axis), axis)
        found = getattr(m, name)(a, k, axis)
        return m.take(found if name == "partition" else m.take_along_axis(a, found, axis), k, axis)

    places = np.arange(length - k - 1, length) if name == "topk" else k
    return Call(picked, (a,), reference=lambda a: np.take(np.sort(a, axis), places, axis))


@drawn("searchsorted")
def search(d, name):
    table = d.array((d.pick(0, 1, 9, 70),))
    table = d.laid_out(np.sort(table.values), table.dtype, False)
    return Call(name, (table, d.array(d.shape(), (table.dtype,)), d.pick("left", "right")))


@drawn("nonzero unique bincount")
def counting(d, name):
    if name == "nonzero":
        return Call(name, (d.array(d.shape(1), low=-1, high=1),))
    if name == "unique":
        options = {key: d.flag() for key in ("return_index", "return_inverse", "return_counts")}
        a = d.array(d.shape(1))
        size = len(np.unique(a.values, equal_nan=False))

        def reference(a, size, **options):
            return np.unique(a, equal_nan=False, **options)

        return Call(name, (a, d.pick(None, size)), options, reference)
    shape = (d.pick(1, 9, 300),)
    weights = d.pick(None, d.array(shape, (*FLOATS, "int8", "int64")))
    return Call(name, (d.array(shape, INTEGERS, 0, 9), weights, d.pick(0, 12)), tolerance=4)


def subscript(d, shape):
    """Index arrays never repeat a place, unless they broadcast."""
    index = []
    count = d.between(1, 3)
    for size in shape[: d.between(0, len(shape))]:
        bounds = (d.pick(None, d.between(-size - 1, size + 1)) for _ in "ab")
        choices = [slice(*bounds, d.pick(None, 2, -1, -3)), slice(None)]
        if size:
            choices += [d.between(-size, size - 1), d.indices(d.pick((count,), (2, 1)), size)]
        index += [d.pick(*choices)] + [None] * d.chance(0.1)
    return tuple(index)


@drawn("getitem setitem at.add at.subtract at.multiply at.divide at.maximum at.minimum")
def indexing(d, name):
    a = d.array(
        d.shape(1), INEXACT if name == "at.divide" else NUMBERS if name == "at.subtract" else ANY
    )
    index = subscript(d, a.values.shape)
    if name == "getitem":
        mask = d.array(a.values.shape[: d.pick(1, 2)], ("bool_",))
        return Call(lambda m, a, index: a[index], (a, d.pick(index, index, mask)))
    shape = Call(lambda m, a, index: a[index], (a, index)).run(np)[0].shape
    is_plain = all(isinstance(part, slice | int | None) for part in index)
    if name == "setitem":

        def assign(m, a, index, value):
            a = m.array(a)
            a[index] = value
            return a

        return Call(
            assign, (a, index, d.array(d.broadcasting(shape) if is_plain else (), (a.dtype,)))
        )

    def update(m, a, index, value):
        return getattr(a.at[index], name[3:])(value)

    value = d.array(d.broadcasting(shape), (a.dtype,), 1, 2)
    return Call(update, (a, index, value), {}, references.updated(getattr(np, name[3:])), 8)


@drawn("take take_along_axis put_along_axis slice slice_update")
def taking(d, name):
    shape = d.shape(1, empty=False)
    a, axis = d.array(shape), d.axis(len(shape))
    if name == "take":
        return Call(name, (a, d.indices(d.shape(0, 2), shape[axis]), axis))
    along = list(shape)
    along[axis] = d.between(1, shape[axis])
    if name == "take_along_axis":
        return Call(name, (a, d.indices(along, shape[axis]), axis))
    if name == "put_along_axis":

        def put(a, *rest):
            np.put_along_axis(a := np.array(a), *rest)
            return a

        return Call(
            name, (a, d.indices(along, shape[axis]), d.array((), (a.dtype,)), axis), {}, put
        )
    start = d.between(0, shape[axis] - along[axis])
    block = (slice(None),) * (axis % len(shape)) + (slice(start, start + along[axis]),)
    starts = d.laid_out(np.array([start]), "int32")
    if name == "slice":
        return Call(name, (a, starts, (axis,), along), reference=lambda a, *_: a[block])

    def overwrite(a, update, *_):
        (a := np.array(a))[block] = update
        return a

    return Call(name, (a, d.array(along, (a.dtype,)), starts, (axis,)), reference=overwrite)


def shape_arguments(d, shape):
    rank = len(shape)
    first, second = (int(axis) for axis in d.rng.permutation(rank)[:2])
    order = tuple(int(axis) for axis in d.rng.permutation(rank))
    return {
        "reshape": (shape[::-1],),
        "squeeze": (),
        "expand_dims": (d.pick(d.axis(rank + 1), (-1, first)),),
        "transpose": (order,),
        "permute_dims": (order,),
        "swapaxes": (first, second - rank),
        "moveaxis": (first - rank, second),
        "flip": (d.any_axes(rank),),
        "broadcast_to": ((d.pick(0, 1, 2), *shape),),
        "split": ([d.between(0, 3), d.between(3, 6)], d.axis(rank)),
        "repeat": (d.between(0, 3), d.pick(None, d.axis(rank))),
        "tile": (tuple(d.between(1, 2) for _ in range(d.between(1, 5))),),
        "pad": (
            [(d.between(0, 2), d.between(0, 2)) for _ in shape],
            d.pick("constant", "edge") if all(shape) else "constant",
        ),
        "roll": (d.between(-9, 9), d.any_axes(rank)),
        "diagonal": (d.between(-2, 2), first, second),
        "trace": (d.between(-2, 2), first, second),
        "tril": (d.between(-2, 2),),
        "triu": (d.between(-2, 2),),
        "diff": (d.between(0, 2), d.axis(rank)),
        "full_like": (1,),
        "fft.fftshift": (d.any_axes(rank),),
        "fft.ifftshift": (d.any_axes(rank),),
    }


@drawn(
    "reshape squeeze expand_dims transpose permute_dims swapaxes moveaxis flip broadcast_to split"
)
@drawn("repeat tile pad roll diagonal trace tril triu diff full_like matrix_transpose unstack")
@drawn("fft.fftshift fft.ifftshift")
def rearranging(d, name):
    shape = d.shape(2)
    return Call(name, (d.array(shape), *shape_arguments(d, shape).get(name, ())), tolerance=4)


@drawn("atleast_1d atleast_2d atleast_3d flatten unflatten diag as_strided view")
def reshaping(d, name):
    if name == "diag":
        return Call(name, (d.array(d.shape(1, 2)), d.between(-2, 2)))
    if name == "unflatten":
        return Call(name, (d.array((6, 2)), 0, (2, -1)), reference=lambda a, *_: a.reshape(2, 3, 2))
    if name == "as_strided":
        strides, offset = (d.between(0, 5), d.between(0, 3)), d.between(0, 3)
        places = offset + np.add.outer(np.arange(3) * strides[0], np.arange(4) * strides[1])
        return Call(
            name,
            (d.array((4, 6)), (3, 4), strides, offset),
            reference=lambda a, *_: a.reshape(-1)[places],
        )
    if name == "view":
        a = d.array(
            (*d.shape(0, 2), 8), [dtype for dtype in ANY if dtype != "bfloat16"], special=False
        )
        dtype = d.pick(*INTEGERS)
        return Call(
            lambda m, x: m.view(x, getattr(m, dtype)),
            (a,),
            reference=lambda x: np.array(x, a.dtype.rstrip("_"), order="C").view(dtype),
        )
    return Call(name, (d.array(d.shape()),), reference=np.ravel if name == "flatten" else None)


@drawn("concatenate concat stack broadcast_arrays meshgrid")
def joining(d, name):
    shape = d.shape(1, 3)
    if name == "meshgrid":
        return Call(
            name,
            [d.array((size,)) for size in shape],
            {"indexing": d.pick("xy", "ij"), "sparse": d.flag()},
        )
    if name == "broadcast_arrays":
        return Call(name, (d.array(d.broadcasting(shape)), d.array(shape)))
    return Call(
        name, ([d.array(shape) for _ in range(d.between(1, 3))],), {"axis": d.axis(len(shape))}
    )


@drawn("zeros ones empty full arange linspace eye identity tri fft.fftfreq fft.rfftfreq")
@drawn("bartlett blackman hamming hanning")
def creation(d, name):
    size = d.between(1, 9)
    arguments = {
        "full": (d.shape(), d.pick(True, 3, 2.5)),
        "arange": (d.between(-5, 5), d.between(-5, 9), d.pick(1, -2, 0.25)),
        "linspace": (d.between(-5, 5), 2.5, size),
        "eye": (size, d.between(1, 5), d.between(-2, 2)),
        "tri": (size, d.between(1, 5), d.between(-2, 2)),
        "fft.fftfreq": (size, 0.3),
        "fft.rfftfreq": (size, 0.3),
    }
    usual = (d.shape(),) if name in ("zeros", "ones", "empty") else (size,)
    return Call(
        name,
        arguments.get(name, usual),
        reference=np.zeros if name == "empty" else None,
        tolerance=4,
    )


@drawn("matmul addmm inner outer tensordot kron vecdot einsum linalg.cross")
def product(d, name):
    m, k, n = (d.pick(0, 1, 2, 3, 5, 17, 70) for _ in "mkn")
    batch, dtypes = d.shape(0, 2)[:1], (d.pick(*INEXACT),)
    shapes = {
        "matmul": (d.pick((*batch, m, k), (k,)), d.pick((*d.broadcasting(batch), k, n), (k,))),
        "addmm": (d.broadcasting((m, n)), (m, k), (k, n)),
        "inner": ((*batch, k), (n, k)),
        "tensordot": ((m, 2, k), (2, k, n)),
        "vecdot": ((m, k), (1, k)),
        "einsum": ((2, m, k), (k, n), (2, n)),
        "linalg.cross": ((*batch, 3), (*d.broadcasting(batch), 3)),
    }
    operands = [
        d.array(shape, dtypes, -1, 1, name != "einsum")
        for shape in shapes.get(name, ((m % 9, 2), (n % 9, 3)))
    ]
    if name == "addmm":
        return Call(
            name, (*operands, 0.5, 2.0), {}, lambda c, a, b, x, y: x * (a @ b) + y * c, 16, k == 0
        )
    leading = [d.pick("bij,jk,bk->bi", "bij,jk,bk", "...ij,jk,...k->k...")] * (name == "einsum")
    return Call(name, (*leading, *operands), tolerance=64 if leading else 16)


@drawn("block_masked_mm gather_mm segmented_mm hadamard_transform")
def structured_product(d, name):
    m, k, n = (d.pick(1, 5, 33, 70) for _ in "mkn")
    dtypes = (d.pick(*FLOATS),)

    def matrix(*shape):
        return d.array(shape, dtypes, -1, 1, False)

    if name == "hadamard_transform":
        arguments = (matrix(m, 2 ** d.between(0, 8)), d.pick(None, 0.5))
        return Call(name, arguments, {}, references.hadamard_transform, 16)
    if name == "gather_mm":
        indices = (d.array(shape, ("uint32",), 0, 2) for shape in ((2, 1), (4,)))
        return Call(
            name,
            (matrix(3, m, k), matrix(3, k, n), *indices),
            {},
            lambda a, b, i, j: a[i] @ b[j],
            16,
        )
    if name == "segmented_mm":
        bounds = d.laid_out(np.sort(d.rng.integers(0, k + 1, (3, 2))), "uint32")
        return Call(
            name,
            (matrix(m, k), matrix(k, n), bounds),
            {},
            lambda a, b, s: np.stack([a[:, i:j] @ b[i:j] for i, j in s]),
            16,
        )
    masks = (
        d.pick(None, d.array((-(-rows // 32), -(-columns // 32)), ("bool_",)))
        for rows, columns in ((m, n), (m, k), (k, n))
    )
    return Call(
        name, (matrix(2, m, k), matrix(k, n), 32, *masks), {}, references.block_masked_mm, 16
    )


@drawn("conv1d conv2d conv3d conv_general conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(d, name):
    rank = d.between(1, 3) if name == "conv_general" else int(name[-2])
    groups = 1 if "transpose" in name else d.pick(1, 1, 2, 5)
    channels, filters = d.pick((1, 1), (1, 2), (3, 5), (8, 17))

    def each(low, high):
        numbers = tuple(d.between(low, high) for _ in range(rank))
        return numbers if rank > 1 or name == "conv_general" else numbers[0]

    dtypes = (d.pick(*FLOATS),)
    x = d.array((d.pick(1, 2), *np.atleast_1d(each(7, 9)), groups * channels), dtypes, -1, 1, False)
    w = d.array((groups * filters, *np.atleast_1d(each(1, 3)), channels), dtypes, -1, 1, False)
    if "transpose" in name:
        return Call(
            name,
            (x, w, each(1, 3), each(0, 2), each(1, 2), each(0, 1)),
            {},
            references.conv_transpose,
            16,
        )
    if name != "conv_general":
        return Call(
            name,
            (x, w, each(1, 3), each(0, 2), each(1, 2)),
            {"groups": groups},
            references.conv_general,
            16,
        )
    options = each(1, 3), (each(-1, 4), each(-1, 4)), each(1, 2), each(1, 3), groups, d.flag()
    return Call(name, (x, w, *options), {}, references.conv_general, 16)


@drawn("fast.rms_norm fast.layer_norm")
def normalization(d, name):
    shape, dtypes = (*d.shape(0, 2), d.pick(3, 8, 70)), (d.pick(*FLOATS),)
    x = d.array(shape, dtypes, special=False)
    affine = [d.pick(None, d.array(shape[-1:], dtypes, -1, 1, False)) for _ in "wb"]

    def reference(x, weight, *rest):
        x = x - x.mean(-1, keepdims=True) * (len(rest) - 1)
        y = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + rest[-1])
        y = y if weight is None else y * weight
        return y if len(rest) == 1 or rest[0] is None else y + rest[0]

    return Call(
        name, (x, *affine[: 1 + ("layer" in name)], 0.125), {}, reference, 8, "16" in x.dtype
    )


@drawn("minmax")
def extremes(d, name):
    x = d.array(d.shape(empty=False), REALS)
    return Call(
        name, (x, d.any_axes(x.values.ndim)), {}, lambda a, axis: (a.min(axis), a.max(axis))
    )


@drawn("fast.cross_entropy")
def loss(d, name):
    shape = (*d.shape(0, 2, empty=False), d.pick(3, 8, 70))
    logits, targets = d.array(shape, FLOATS, special=False), d.indices(shape[:-1], shape[-1])

    def reference(x, classes):
        return np.log(np.exp(x).sum(-1)) - np.take_along_axis(x, classes[..., None], -1)[..., 0]

    return Call(name, (logits, targets), {}, reference, 8, logits.dtype != "float32")


@drawn("fast.gated_delta_update")
def delta_rule(d, name):
    rows, heads = (d.pick(1, 2), d.pick(1, 3)), d.pick(1, 2)
    shapes = [(1, 4), (1, 4), (heads, 3), (heads,), (heads,)]
    operands = [d.array((*rows, *shape), ("float32",), -1, 1, False) for shape in shapes]
    return Call(name, tuple(operands), {}, references.gated_delta_update, 16)


@drawn("fast.gated_linear_attention fast.state_space_scan")
def linear_recurrence(d, name):
    rows, heads = (d.pick(1, 2), d.pick(1, 3)), d.pick(1, 2)
    keys, values, gates = (*rows, 1, 4), (*rows, heads, 3), (*rows, heads)
    is_scan = name == "fast.state_space_scan"
    shapes = [values, gates, (heads,), keys, keys] if is_scan else [keys, keys, values, gates]
    operands = [d.array(shape, ("float32",), -1, 1, False) for shape in shapes]
    return Call(name, tuple(operands), {}, getattr(references, name.removeprefix("fast.")), 16)


@drawn("fft.stft fft.istft")
def short_time(d, name):
    size, hop = d.pick(4, 6), d.pick(1, 2, 3)
    if name == "fft.stft":
        x = d.array((*d.shape(0, 1, empty=False), d.pick(7, 12)), ("float32",), special=False)
        return Call(name, (x, size, hop), {}, references.stft, 16)
    spectra = d.array((d.pick(1, 2), size // 2 + 1, d.pick(2, 5)), ("complex64",))
    return Call(name, (spectra, size, hop), {}, references.istft, 16)


@drawn("fast.rope")
def rotation(d, name):
    x = d.array((d.pick(1, 2), 2, d.pick(1, 5), d.pick(8, 12)), FLOATS, -1, 1, False)
    freqs = d.pick(None, d.array((4,), SINGLE, 1, 4, False))
    options = {"traditional": d.flag(), "base": None if freqs else 100.0, "freqs": freqs}
    options |= {"scale": d.pick(1.0, 0.5), "offset": d.between(0, 3)}
    return Call(name, (x, 8), options, references.rope, 2**30 if x.dtype == "float64" else 16)


@drawn("fast.scaled_dot_product_attention")
def attention(d, name):
    batch, key_heads, group = (d.between(1, 2) for _ in "bkg")
    queries, extra, width = d.pick(1, 3, 20), d.pick(0, 7), d.pick(4, 16, 64)
    heads, keys, dtypes = key_heads * group, queries + extra, (d.pick(*FLOATS),)
    q = d.array((batch, heads, queries, width), dtypes, -1, 1, False)
    k, v = (d.array((batch, key_heads, keys, width), dtypes, -1, 1, False) for _ in "kv")
    shape = d.broadcasting((batch, heads, queries))
    seen = d.laid_out((d.rng.random((*shape, keys)) < 0.7) | (np.arange(keys) == 0), "bool_")
    mask = d.pick(None, "causal", seen, d.array((*shape, keys), dtypes, -1, 1, False))
    options = {
        "scale": 0.25,
        "mask": mask,
        "sinks": d.pick(None, d.array((heads,), dtypes, -1, 1, False)),
    }
    return Call(name, (q, k, v), options, references.masked_attention, 16, "16" in q.dtype)


@drawn("convolve")
def convolve(d, name):
    vectors = (d.array((d.pick(1, 2, 5, 6, 70),), FLOATS, -1, 1, False) for _ in "av")
    return Call(name, (*vectors, d.pick("full", "same", "valid")), tolerance=16)


@drawn("fft.fft fft.fft2 fft.fftn fft.ifft fft.ifft2 fft.ifftn")
@drawn("fft.rfft fft.rfft2 fft.rfftn fft.irfft fft.irfft2 fft.irfftn")
def fourier(d, name):
    shape = tuple(size + 2 for size in d.shape(2, 3))
    a = d.array(shape, REALS if name.startswith("fft.r") else ANY, -1, 1, False)
    axes = d.axes(len(shape), 2)
    lengths = tuple(d.pick(1, 2, 7, 12, 67) for _ in axes)
    options = d.pick((None, None), (None, axes), (lengths, axes))
    if name.endswith("t"):
        options = d.pick(None, lengths[0], 134, 360), axes[0]
    elif name.endswith("2"):
        options = d.pick(None, lengths[:2]), axes[:2]
    arguments = (a, *options, d.pick("backward", "ortho", "forward"))

    def reference(a, *rest):
        return getattr(np.fft, name[4:])(a + 0.0, *rest)

    return Call(name, arguments, {}, reference, 16 * a.values.size**0.5)


@drawn("linalg.norm matrix_norm")
def norm(d, name):
    shape = d.shape(2, 3, empty=False)
    order, axis = d.pick(
        (None, None),
        (d.pick(None, 0, 1, 2, 3, -1, np.inf, -np.inf), d.axis(len(shape))),
        (d.pick(None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf), d.axes(len(shape), 2)[:2]),
    )
    by_svd = isinstance(axis, tuple) and order in ("nuc", 2, -2)
    a = d.array(shape, ("float32", "float64", "complex64") if by_svd else ANY, special=not by_svd)
    return Call(
        name,
        (a, order, axis, d.flag()),
        {},
        lambda a, *rest: np.linalg.norm(a + 0.0, *rest),
        64,
        a.dtype == "complex64",
    )


@drawn(
    "linalg.inv linalg.pinv linalg.det linalg.slogdet linalg.solve linalg.cholesky linalg.eigvalsh"
)
def factorization(d, name):
    size = d.pick(1, 2, 5, 9)
    a = d.array((*d.shape(0, 2), size, size), ("float32", "float64"), -1, 1, False)
    values = a.values + a.values.mT + 3 * size * np.eye(size)
    if "inv" in name or "det" in name:
        values = values * d.rng.choice([-1, 1], size)
    operands = [d.laid_out(values, a.dtype, False)]
    if name == "linalg.solve":
        operands.append(d.array((*values.shape[:-1], 3), SINGLE, special=False))
    return Call(name, operands, tolerance=64)


@drawn("linalg.svd linalg.qr linalg.lu linalg.lu_factor linalg.eigh linalg.eig linalg.eigvals")
@drawn("linalg.tri_inv linalg.cholesky_inv linalg.solve_triangular")
def factors(d, name):
    """Of the factors, what does not depend on the signs or the order that LAPACK chooses."""
    rows = columns = d.pick(2, 3, 5)
    if name[7:] in ("svd", "qr", "lu", "lu_factor"):
        columns = d.pick(2, 3, 5)
    a = d.array((2, rows, columns), ("float32", "float64"), -1, 1, False)
    values = a.values + np.eye(rows, columns) * 6 * np.arange(1, columns + 1)
    if name.endswith("eigh"):
        values = values + values.mT
    least = min(rows, columns)

    def weighted(left, right):
        return (left[..., :least] * left[..., :1, :least]) @ (right * right[..., :1])[
            ..., :least, :
        ]

    def run(m, a):
        if name[7:] in ("tri_inv", "cholesky_inv", "solve_triangular") and m is np:
            inverse = np.linalg.inv(np.tril(a))
            return {"t": inverse, "c": inverse.mT @ inverse, "s": inverse @ a}[name[7]]
        if "lu" in name and m is np:
            return references.lu(a, packed="factor" in name)
        result = getattr(m.linalg, name[7:])(*[a] * (1 + ("solve" in name)))
        match name[7:]:
            case "svd":
                rest = result[0][..., least:]
                return result[1], weighted(result[0], result[2]), rest @ rest.swapaxes(-1, -2)
            case "qr":
                return m.abs(result[1][..., :1, :]), weighted(*result) / 100
            case "eigh":
                return result[0], result[1] * result[1][..., :1, :]
            case "eig":
                return m.sum(m.abs(result[1]) ** 2 * result[0][..., None, :].real, -1)
            case "eigvals":
                return m.sum(result**2, -1).real
            case "lu":
                return result[1:]
            case "lu_factor":
                return result[0]
        return result

    return Call(run, (d.laid_out(values, a.dtype, False),), tolerance=256)
