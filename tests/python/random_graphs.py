"""Seeded random programs over small integers, run in NumPy and ferrule side by side.

A program's structure depends on its seed alone. Its axes are products of named sizes, so the same
structure can run at other sizes, and meet a plan that was made for the first.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

import ferrule.core as mx

MOST_FACTORS = 4


@dataclass
class Value:
    axes: tuple  # Each is a string of size names; "" is an axis of size 1.
    ours: mx.array
    theirs: np.ndarray


class Program:
    def __init__(self, seed, sizes):
        self.random = random.Random(seed)
        self.data = np.random.default_rng(seed)
        self.sizes = sizes
        self.pool = []
        # With large sizes, fewer of them may meet in one array.
        self.is_large = max(sizes.values()) > 10
        axes = ["a", "b", "c", "c" if self.is_large else "ab", ""]
        for _ in range(2):
            self.pool.append(self.source(self.random.choices(axes, k=3)))

    def shape(self, axes):
        return tuple(math.prod(self.sizes[name] for name in axis) for axis in axes)

    def source(self, axes):
        shape, kind = self.shape(axes), self.random.randrange(6)
        if kind == 0:
            return Value(tuple(axes), mx.full(shape, 3, mx.int32), np.full(shape, 3, np.int32))
        if kind == 1:
            count = math.prod(shape)
            theirs = np.arange(count, dtype=np.int32).reshape(shape) - 5
            return Value(tuple(axes), (mx.arange(count) - 5).reshape(shape), theirs)
        theirs = self.data.integers(-9, 10, shape, dtype=np.int32)
        return Value(tuple(axes), mx.array(theirs), theirs)

    def partner(self, axes):
        """Something that broadcasts to `axes`; mostly one that the program already has."""

        def fits(value):
            pairs = zip(value.axes[::-1], axes[::-1], strict=False)
            return len(value.axes) <= len(axes) and all(a in ("", b) for a, b in pairs)

        known = [value for value in self.pool if fits(value)]
        if known and self.random.random() < 0.8:
            return self.random.choice(known[-4:])
        return self.source([axis if self.random.random() < 0.7 else "" for axis in axes])

    def step(self):
        x = self.random.choice(self.pool[-3:] if self.random.random() < 0.7 else self.pool)
        moves = [self.unary, self.binary, self.binary, self.binary, self.expand]
        if x.axes:
            moves += [self.reduce, self.normalise, self.transpose, self.reshape, self.reshape]
            moves += [self.slice, self.update, self.gather, self.multiply]
        axes, function, *others = self.random.choice(moves)(x)
        operands = [x, *others]
        ours = function(mx, *(value.ours for value in operands))
        theirs = np.asarray(function(np, *(value.theirs for value in operands)), np.int32)
        self.pool.append(Value(tuple(axes), ours, theirs))

    def unary(self, x):
        return x.axes, self.random.choice(
            [
                lambda xp, a: -a,
                lambda xp, a: xp.abs(a),
                lambda xp, a: a * 3 % 11,
                lambda xp, a: a.astype(xp.int16).astype(xp.int32),
                lambda xp, a: (a > 0).astype(xp.int32),
                lambda xp, a: xp.abs(a) + xp.abs(a),
            ]
        )

    def binary(self, x):
        function = self.random.choice(
            [
                lambda xp, a, b: a + b,
                lambda xp, a, b: b - a,
                lambda xp, a, b: a * b,
                lambda xp, a, b: xp.maximum(a, b),
                lambda xp, a, b: xp.where(a < b, a, b + 1),
            ]
        )
        return x.axes, function, self.partner(x.axes)

    def expand(self, x):
        room = sum(map(len, x.axes)) < MOST_FACTORS
        axes = list(x.axes) if len(x.axes) > 3 else ["", *x.axes]
        if room and "" in axes:
            axes[self.random.choice([i for i, a in enumerate(axes) if not a])] = "c"
        return axes, lambda xp, a: xp.broadcast_to(a, self.shape(axes))

    def draw_reduction(self, x):
        rank = len(x.axes)
        count = self.random.randint(1, rank)
        last = self.random.random() < 0.6
        chosen = tuple(
            range(rank - count, rank) if last else self.random.sample(range(rank), count)
        )
        return self.random.choice(["sum", "max", "min"]), chosen

    def reduce(self, x):
        name, chosen = self.draw_reduction(x)
        keep = self.random.random() < 0.6
        axes = ["" if i in chosen else a for i, a in enumerate(x.axes) if keep or i not in chosen]
        return axes, lambda xp, a: getattr(xp, name)(a, axis=chosen, keepdims=keep)

    def normalise(self, x):
        """The reduction may be of another array, whose rows have another length."""
        name, chosen = self.draw_reduction(x)
        other = x
        if self.random.random() < 0.3:
            other = self.source(["b" if i in chosen else a for i, a in enumerate(x.axes)])

        def function(xp, a, b):
            return a - getattr(xp, name)(b, axis=chosen, keepdims=True).astype(xp.int32) % 7

        return x.axes, function, other

    def transpose(self, x):
        order = self.random.sample(range(len(x.axes)), len(x.axes))
        return [x.axes[i] for i in order], lambda xp, a: xp.transpose(a, order)

    def reshape(self, x):
        factors = "".join(x.axes)
        if self.random.random() < 0.2:
            factors = factors[::-1]
        cuts = sorted(self.random.choices(range(len(factors) + 1), k=self.random.randrange(3)))
        axes = [factors[i:j] for i, j in zip([0, *cuts], [*cuts, len(factors)], strict=True)]
        return axes, lambda xp, a: a.reshape(self.shape(axes))

    def draw_window(self, x):
        windows = self.random.choices(
            [slice(None), slice(None, None, -1), slice(0, 1), slice(-1, None)], k=len(x.axes)
        )
        axes = [a if w.start is None else "" for a, w in zip(x.axes, windows, strict=True)]
        return axes, tuple(windows)

    def slice(self, x):
        if self.random.random() < 0.3:
            return x.axes, lambda xp, a: xp.concatenate([a, a + 1], axis=-1)[..., 1::2]
        axes, window = self.draw_window(x)
        return axes, lambda xp, a: a[window]

    def update(self, x):
        axes, window = self.draw_window(x)
        mirrored = tuple(slice(None, None, -1) for _ in window)
        kind = self.random.randrange(3)

        def function(xp, a, b):
            result = np.array(a) if xp is np else a[...]
            result[window] = [b, a[window] + b, a[mirrored][window] * 2][kind]
            return result

        return x.axes, function, self.partner(axes)

    def gather(self, x):
        size = self.shape(x.axes)[0]
        rows = self.data.permutation(size).astype(np.int32)
        scatters = self.random.random() < 0.5

        def function(xp, a):
            if not scatters:
                return a[xp.array(rows)]
            result = np.array(a) if xp is np else a[...]
            result[xp.array(rows)] = a
            return result

        return x.axes, function

    def multiply(self, x):
        if self.is_large and len(x.axes[-1]) > 1:
            return self.unary(x)

        def function(xp, a, b):
            a, b = (a % 5).astype(xp.float32), (b % 5).astype(xp.float32)
            return (a @ b.T).astype(xp.int32)

        return x.axes, function, self.source([x.axes[-1], x.axes[-1]])

    def thin_out(self):
        """Drops most handles, so that nodes fuse and inputs may be overwritten."""
        self.pool = [v for v in self.pool[:-1] if self.random.random() < 0.25] + self.pool[-1:]

    def some_arrays(self):
        return [v.ours for v in self.pool[:-1] if self.random.random() < 0.4] + [self.pool[-1].ours]


def check_program(seed, sizes, evaluate=mx.eval, rounds=3):
    program = Program(seed, sizes)
    for _ in range(rounds):
        for _ in range(program.random.randint(1, 14)):
            program.step()
        program.thin_out()
        evaluate(program.some_arrays())
    for value in program.pool:
        np.testing.assert_array_equal(np.array(value.ours), value.theirs, f"seed {seed}, {sizes}")
