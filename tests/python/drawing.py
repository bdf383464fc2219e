"""Seeded draws of shapes, axes, dtypes and operands, which any of three libraries can build."""

import zlib
from dataclasses import dataclass, field

import numpy as np

INTEGERS = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
FLOATS = ("float16", "bfloat16", "float32", "float32", "float64")
INEXACT = (*FLOATS, "complex64")
BITS = ("bool_", *INTEGERS)
REALS = (*BITS, *FLOATS, *FLOATS)
ANY = (*REALS, "complex64", "complex64")


def _reversed(m, values, make):
    return make(np.flip(values))[(slice(None, None, -1),) * values.ndim]


def _stepped(m, values, make):
    return make(np.repeat(values, 3, -1))[..., 1::3]


def _offset(m, values, make):
    return make(np.concatenate([values[:1], values]))[1:]


def _transposed(m, values, make):
    return make(values.T).T


def _broadcast(m, values, make):
    return m.broadcast_to(make(values[:1]), values.shape)


def _dense(m, values, make):
    return make(values)


@dataclass
class Operand:
    values: np.ndarray  # As bool, int64, float64 or complex128, and exact in the dtype.
    dtype: str
    layout: object = _dense
    evaluated: bool = False

    def build(self, m):
        dtype = getattr(m, self.dtype)
        a = self.layout(m, self.values, lambda values: m.array(np.array(values, order="C"), dtype))
        if self.evaluated:
            m.eval(a)
        return a


@dataclass
class Call:
    """`function` is a name in the module, or takes the module first. So does `reference`."""

    function: object
    arguments: tuple
    options: dict = field(default_factory=dict)
    reference: object = None
    tolerance: float = 1.0  # In units of the usual one.
    mlx_differs: bool = False

    def operands(self):
        def within(value):
            if isinstance(value, list | tuple):
                return [operand for part in value for operand in within(part)]
            return [value] if isinstance(value, Operand) else []

        return within([self.arguments, list(self.options.values())])

    def run(self, m, replaced=()):
        """`replaced` has pairs of an operand and the array to use for it."""
        arrays = {id(operand): array for operand, array in replaced}

        def built(value):
            if id(value) in arrays:
                return arrays[id(value)]
            if isinstance(value, Operand):
                return value.values if m is np else value.build(m)
            return type(value)(map(built, value)) if isinstance(value, list | tuple) else value

        arguments = built(self.arguments)
        options = {name: built(value) for name, value in self.options.items()}
        function = self.reference if m is np and self.reference else self.function
        if isinstance(function, str):
            module, _, name = function.rpartition(".")
            function = getattr(getattr(m, module) if module else m, name)
        elif function is self.function:
            arguments = (m, *arguments)
        result = function(*arguments, **options)
        return list(result) if isinstance(result, list | tuple) else [result]


class Draw:
    def __init__(self, name, seed):
        self.rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
        self.has_special_values = self.chance(0.3)
        self.drew_special_values = False
        self.preferred_dtypes = ()

    def chance(self, share):
        return bool(self.rng.random() < share)

    def flag(self):
        return self.chance(0.5)

    def between(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def pick(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def shape(self, least_rank=0, most_rank=4, empty=True):
        sizes = [self.pick(1, 2, 3, 4, 5) for _ in range(self.between(least_rank, most_rank))]
        if sizes and self.chance(0.4):
            sizes[self.between(0, len(sizes) - 1)] = self.pick(0 if empty else 8, 17, 70)
        return tuple(sizes)

    def broadcasting(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(1 if self.chance(0.3) else size for size in shape)[self.pick(0, 0, 1, 9) :]

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.rng.permutation(rank)[: self.between(least, rank)]
        return tuple(int(axis) - self.pick(0, rank) for axis in chosen)

    def any_axes(self, rank):
        return self.pick(None, self.axis(rank), self.axes(rank)) if rank else None

    def array(self, shape, dtypes=ANY, low=-4, high=4, special=True):
        dtype = self.pick(*[each for each in dtypes if each in self.preferred_dtypes] or dtypes)
        if dtype == "bool_":
            values = self.rng.random(shape) < 0.5
        elif dtype in INTEGERS:
            values = self.rng.integers(max(low, 0) if "u" in dtype else low, high + 1, shape)
        else:
            values = self.rng.integers(4 * low, 4 * high + 1, shape) / 4
        values = np.array(values)
        if dtype == "complex64":
            # Off the real axis, where the functions have their cuts.
            values = np.array(values + 1j * (self.rng.integers(-8, 8, shape) / 4 + 0.125))
        elif dtype in FLOATS and special and self.has_special_values:
            self.drew_special_values = True
            edges = self.rng.choice([np.nan, np.inf, -np.inf, 0.0], shape)
            values = np.where(self.rng.random(shape) < 0.15, edges, values)
        return self.laid_out(values, dtype)

    def laid_out(self, values, dtype, may_change=True):
        layouts = [_dense, _dense, _reversed, _stepped, _offset, _transposed]
        layout = (
            self.pick(*layouts, _broadcast if may_change else _dense) if values.ndim else _dense
        )
        if layout is _broadcast:
            values = np.broadcast_to(values[:1], values.shape)
        return Operand(values, dtype, layout, self.flag())

    def indices(self, shape, size):
        dtypes = ("int32", "uint32", "int64", "uint8")
        return self.array(shape, dtypes, -size, min(size - 1, 255))
