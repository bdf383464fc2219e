"""Draws a graph from a seed, and sizes at which it is valid.

Step i makes the array `vi`, whose shape is `Si`. `ki` and `oi` are its scalar and its offset.
Axes are expressions of the sizes `a`, `b` and `c`, and `d` is the room that a window moves in.
"""

import math
import random
from dataclasses import dataclass, field

import ferrule.core as mx
from graph_tester.expressions import HELPERS, PRECISION, compiled, dtype_name

DTYPES = ["float32"] * 7 + ["int32"] * 3 + ["float16", "bfloat16"] * 2
DTYPES += ["float64", "int64", "int16", "int8", "uint8", "uint32", "bool_"]
SIZES = [2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 255, 256]
SIZES += [257, 384, 511, 512, 513, 1000, 1024, 1025, 2048, 4097, 8192, 20011, 65537]
# Graphs are drawn, and never evaluated, at these sizes. Axes that are equal here are always equal.
WITNESS = {"a": 1009, "b": 1201, "c": 1409, "d": 37}
MOST_WITNESS_ELEMENTS = 2 * 10**13
# From here on, seeds also draw the patterns that are rewritten or fused in a way of their own.
FIRST_SEED_WITH_PATTERNS = 10**6


@dataclass
class Step:
    """An expression of earlier steps; or for a source, the shape of its data and their range."""

    text: str
    inputs: tuple
    rule: str  # How errors pass through it: see bounds.py.
    promotes: tuple = ()  # The inputs that are first cast to `operand_dtype`.
    operand_dtype: str = ""
    dtype: str = ""
    is_held: bool = False
    evaluates: list = field(default_factory=list)


class Graph:
    """Each method from `cast` on is a move: it adds a few steps that consume step `x`."""

    def __init__(self, seed, differentiable=False):
        self.rng = random.Random(seed)
        self.differentiable = differentiable
        self.dtypes = ["float32"] if differentiable or self.rng.random() < 0.3 else DTYPES
        self.steps, self.witness = [], []
        self.names = {"xp": mx, **HELPERS, **WITNESS}
        moves = [self.unary, self.binary, self.binary, self.binary, self.cast, self.where]
        moves += [self.transpose, self.reshape, self.slice, self.broadcast, self.join, self.shuffle]
        moves += [self.reduce, self.normalise, self.scan, self.order, self.gather, self.update]
        moves += [self.scatter, self.matmul, self.composite, self.twin]
        if seed >= FIRST_SEED_WITH_PATTERNS:
            moves += [self.attend, self.attend, self.contract, self.accumulate, self.narrow]
            moves += [self.stencil, self.centre]
        weights = [self.rng.choice([0, 1, 1, 3]) + 0.05 for _ in moves]
        # In some graphs, many sources are constants or ranges, which kernels make for themselves.
        self.source_kinds = self.rng.choice([10, 10, 3])
        self.source(self.rng.choices(["a", "b", "c", "a", "b", "1"], k=self.rng.randint(2, 3)))
        length = self.rng.choice([4, 8, 15, 30, 60])
        while len(self.steps) < length:
            values = self.values()
            x = self.rng.choice(values[-2:] if self.rng.random() < 0.7 else values)
            mark = len(self.steps)
            move = self.rng.choices(moves, weights)[0] if self.rank(x) else self.broadcast
            try:
                move(x)
                is_too_large = any(
                    w.size > MOST_WITNESS_ELEMENTS or w.ndim > 6 or max((0, *w.shape)) >= 2**31
                    for w in self.witness[mark:]
                )
            except OverflowError:
                is_too_large = True
            if is_too_large:
                del self.steps[mark:], self.witness[mark:]
        self.draw_lifetimes()
        del self.witness, self.names

    def draw_lifetimes(self):
        """Which arrays outlive their last use, and which are evaluated before the end."""
        self.last_use = {i: i for i in range(len(self.steps))}
        for i, step in enumerate(self.steps):
            self.last_use |= dict.fromkeys(step.inputs, i)
        holding, evaluating = self.rng.choice([0, 0.1, 0.4]), self.rng.choice([0, 0, 0.05, 0.25])
        for i, step in enumerate(self.steps):
            step.is_held = self.last_use[i] == i or self.rng.random() < holding
            if self.rng.random() < evaluating:
                alive = [j for j in range(i) if self.last_use[j] > i or self.steps[j].is_held]
                step.evaluates = [i, *(j for j in alive if self.rng.random() < 0.3)]
        self.held = [i for i, step in enumerate(self.steps) if step.is_held]
        self.targets = [i for i in self.held if self.rng.random() < 0.7 or i == self.held[-1]]
        self.sources = [i for i, step in enumerate(self.steps) if step.rule in ("data", "index")]

    def values(self):
        return [i for i, step in enumerate(self.steps) if step.rule != "index"]

    def rank(self, x):
        return self.witness[x].ndim

    def axis(self, x):
        return self.rng.randrange(self.rank(x))

    def axes(self, x):
        return [f"S{x}[{i}]" for i in range(self.rank(x))]

    def add(self, text, rule, *inputs, promotes=(), dtype=None):
        """Appends a step, and gives its number. `text` names its inputs {0}, {1} and so on."""
        i = len(self.steps)
        text = text.format(*(f"v{x}" for x in inputs), k=f"k{i}", o=f"o{i}")
        self.names |= {f"k{i}": 2, f"o{i}": 1}
        step = Step(text, inputs, rule, promotes)
        if promotes:
            common = mx.result_type(*(self.witness[x].dtype for x in promotes))
            step.operand_dtype = dtype_name(mx.zeros((), common))
        if dtype:
            array = mx.zeros(eval(text, self.names)[0], getattr(mx, dtype))
        else:
            array = eval(text, self.names)
        step.dtype = dtype_name(array)
        self.steps.append(step)
        self.witness.append(array)
        self.names |= {f"v{i}": array, f"S{i}": array.shape}
        return i

    def source(self, axes, dtype=None):
        """New data, a constant or a range, with these expressions as its sizes."""
        dtype = dtype or self.rng.choice(self.dtypes)
        shape, kind = f"[{', '.join(axes)}]", self.rng.randrange(self.source_kinds)
        if kind == 0:
            return self.convert(self.add(f"xp.full({shape}, {{k}})", "move"), dtype)
        if kind == 1:
            numbers = f"cast(xp.arange({{o}}, {{o}} + prod({shape})), 'int32')"
            line = self.add(f"{numbers}.reshape({shape})", "move")
            return self.convert(self.add("{0} % 5", "jump", line), dtype)
        if kind == 2 and len(axes) > 1:
            return self.add("{0}.T", "move", self.source(axes[::-1], dtype))
        return self.add(f"{shape}, None", "data", dtype=dtype)

    def index(self, axes, bound, kind="any"):
        return self.add(f"[{', '.join(axes)}], ({bound}, {kind!r})", "index", dtype="int32")

    def partner(self, x, dtype=None):
        """Something that broadcasts to `x`, mostly from the graph."""
        shape = self.witness[x].shape

        def fits(y):
            pairs = zip(self.witness[y].shape[::-1], shape[::-1], strict=False)
            return self.rank(y) <= len(shape) and all(m in (1, n) for m, n in pairs)

        known = [y for y in self.values() if fits(y) and (y != x or self.rng.random() < 0.3)]
        if known and self.rng.random() < 0.7:
            y = self.rng.choice(known[-5:])
            return self.convert(y, dtype) if dtype else y
        axes = [n if self.rng.random() < 0.7 else "1" for n in self.axes(x)]
        return self.source(axes[self.rng.choice([0, 0, 1]) :], dtype)

    def convert(self, x, dtype):
        if self.steps[x].dtype == dtype:
            return x
        return self.add(f"cast({{0}}, {dtype!r})", "gentle" if dtype in PRECISION else "jump", x)

    def number(self, x):
        return self.convert(x, "int32") if self.steps[x].dtype == "bool_" else x

    def real(self, x):
        return x if self.steps[x].dtype in PRECISION else self.convert(x, "float32")

    def cast(self, x):
        self.convert(x, self.rng.choice(self.dtypes))

    def unary(self, x):
        x = self.number(x)
        choices = [("-{0}", "move"), ("xp.abs({0})", "move"), ("{0} * {k}", "product")]
        choices += [("{0} + {k}", "gentle"), ("{k} - {0}", "gentle"), ("{0} * {0}", "product")]
        choices += [("xp.maximum({0}, {k})", "move"), ("xp.clip({0}, 1, 2 + {k})", "move")]
        if self.steps[x].dtype in PRECISION:
            choices += [("xp.tanh({0})", "smooth"), ("xp.sin({0})", "smooth")]
            choices += [("{0} * 0.5", "product")]
        if not self.differentiable:
            choices += [("{0} % 7", "jump"), ("{0} > {k}", "jump"), ("{0} // 2", "jump")]
        self.add(*self.rng.choice(choices), x)

    def binary(self, x, y=None):
        x = self.number(x)
        y = self.partner(x) if y is None else y
        choices = [("{0} + {1}", "gentle"), ("{0} - {1}", "gentle"), ("{0} * {1}", "product")] * 2
        choices += [("xp.maximum({0}, {1})", "gentle"), ("xp.minimum({0}, {1})", "gentle")]
        if not self.differentiable:
            choices += [("{0} < {1}", "jump"), ("{0} == {1}", "jump")]
        return self.add(*self.rng.choice(choices), *self.rng.sample([x, y], 2), promotes=(x, y))

    def where(self, x):
        mask = self.add("{0} > 0.3", "jump", self.real(self.partner(x)))
        y = self.partner(x)
        self.add("xp.where({2}, {0}, {1})", "move", x, y, mask, promotes=(x, y))

    def twin(self, x):
        """Repeats a step, which has its own scalar and offset, and combines the two."""
        step = self.steps[x]
        if step.rule in ("data", "index"):
            return
        text = step.text.replace(f"k{x}", "{k}").replace(f"o{x}", "{o}")
        self.binary(x, self.add(text, step.rule, *step.inputs, promotes=step.promotes))

    def transpose(self, x):
        order = self.rng.sample(range(self.rank(x)), self.rank(x))
        self.add(f"xp.transpose({{0}}, {order})", "move", x)

    def reshape(self, x):
        axes, i, kind = self.axes(x), self.axis(x), self.rng.randrange(5)
        size = self.witness[x].shape[i]
        factors = [name for name in "abc" if size % WITNESS[name] == 0]
        if kind == 0:
            axes.insert(self.rng.randint(0, len(axes)), "1")
        elif kind == 1:
            self.rng.shuffle(axes)
        elif kind <= 3 and factors and size > max(WITNESS.values()):
            name = self.rng.choice(factors)
            axes[i : i + 1] = self.rng.sample([name, f"{axes[i]} // {name}"], 2)
        else:
            axes[i : i + 2] = [" * ".join(axes[i : i + 2])]
        self.add(f"{{0}}.reshape({', '.join(axes)})", "move", x)

    def window(self, x):
        """A basic index into `x`."""
        parts = []
        for n in self.axes(x):
            choices = [":", "::-1", f"{{o}} % {n}"] * 2 + [":", ":1", "-1:"]
            if eval(n, self.names) > 500:
                choices += ["::2", "1:", ":-1", "::-3", f"{{o}} % 2 : {n} - 1 + {{o}} % 2"]
                choices += [f"{{o}} % (d + 1) : {n} - d + {{o}} % (d + 1)"]
            parts.append(self.rng.choice(choices) if self.rng.random() < 0.6 else ":")
        return ", ".join(parts)

    def slice(self, x):
        self.add(f"{{0}}[{self.window(x)}]", "move", x)

    def broadcast(self, x):
        units = [i for i, n in enumerate(self.witness[x].shape) if n == 1]
        axes = self.axes(x)
        if not units:
            units = [self.rng.randint(0, len(axes))]
            x = self.add(f"xp.expand_dims({{0}}, {units[0]})", "move", x)
            axes = self.axes(x)
        axes[self.rng.choice(units)] = self.rng.choice("abc3")
        if self.rng.random() < 0.5:
            self.add(f"xp.broadcast_to({{0}}, [{', '.join(axes)}])", "move", x)
        else:
            self.binary(x, self.source([n if n in "abc3" else "1" for n in axes]))

    def join(self, x):
        axis, kind = self.axis(x), self.rng.randrange(3)
        if kind == 0:  # Two parts of one array, in either order.
            cut, lead = f"{{o}} % S{x}[{axis}]", ":, " * axis
            parts = self.rng.sample([f"{{0}}[{lead}:{cut}]", f"{{0}}[{lead}{cut}:]"], 2)
            self.add(f"xp.concatenate([{', '.join(parts)}], axis={axis})", "move", x)
            return
        y = self.add(f"xp.broadcast_to({{0}}, S{x})", "move", self.partner(x))
        name = "concatenate" if kind == 1 else "stack"
        self.add(f"xp.{name}([{{0}}, {{1}}], axis={axis})", "move", x, y, promotes=(x, y))

    def shuffle(self, x):
        axis = self.axis(x)
        widths = [(1, 2) if i == axis else (0, 0) for i in range(self.rank(x))]
        choices = [f"xp.roll({{0}}, {{o}}, {axis})", f"xp.repeat({{0}}, 2, {axis})"]
        choices += [f"xp.pad({{0}}, {widths})", "xp.tile({0}, 2)"]
        if self.rank(x) > 1:
            choices += ["xp.tril({0}, {k})"]
            if self.witness[x].shape[-1] == self.witness[x].shape[-2]:
                choices += ["xp.diagonal({0}, 0, -2, -1)"] * 3
        self.add(self.rng.choice(choices), "move", x)

    def reduce(self, x, keep=None):
        rank = self.rank(x)
        count = self.rng.choice([1, 1, self.rng.randint(1, rank)])
        is_last = self.rng.random() < 0.5
        axes = tuple(range(rank - count, rank) if is_last else self.rng.sample(range(rank), count))
        keep = self.rng.random() < 0.5 if keep is None else keep
        choices = [("sum", "sum")] * 3 + [("max", "move"), ("min", "move"), ("mean", "mean")]
        if not self.differentiable:
            choices += [("any", "jump"), ("argmax", "jump"), ("argmin", "jump")]
        name, rule = self.rng.choice(choices)
        x = self.real(x) if name == "mean" else x
        axes = axes[0] if name.startswith("arg") else axes
        return self.add(f"xp.{name}({{0}}, axis={axes}, keepdims={keep})", rule, x)

    def normalise(self, x):
        """Combines `x` with a reduction, mostly of itself."""
        other = x if self.rng.random() < 0.6 else self.partner(x)
        if self.rng.random() < 0.2:  # Rows of another length.
            other = self.source([*self.axes(x)[:-1], self.rng.choice("abc")])
            self.binary(x, self.add("xp.sum({0}, axis=-1, keepdims=True)", "sum", other))
        elif self.rank(other):
            self.binary(x, self.reduce(other, keep=True))

    def scan(self, x):
        name = self.rng.choice(["cumsum", "cumsum", "cummax", "cummin"])
        inclusive = name != "cumsum" or self.rng.random() < 0.6
        text = f"scan({{0}}, {name!r}, {self.axis(x)}, {self.rng.random() < 0.3}, {inclusive})"
        self.add(text, "sum" if name == "cumsum" else "move", self.number(x))

    def order(self, x):
        if self.differentiable or self.rng.random() < 0.5:
            self.add(f"xp.sort({{0}}, axis={self.axis(x)})", "move", x)
        else:  # The addition turns -0 into 0.
            x = self.add("{0} + 0", "gentle", self.number(x))
            self.add(f"argsort({{0}}, {self.axis(x)})", "jump", x)

    def gather(self, x):
        axes, axis, kind = self.axes(x), self.axis(x), self.rng.randrange(4)
        n, some = axes[axis], self.rng.choices(["a", "b", "c", "1", axes[axis]], k=2)
        if kind == 0:
            axes[axis] = some[0]
            self.add(f"xp.take_along_axis({{0}}, {{1}}, {axis})", "move", x, self.index(axes, n))
        elif kind == 1 and len(axes) > 1:
            first, second = (self.index(some[:1], bound) for bound in (axes[0], axes[-1]))
            self.add("{0}[{1}, ..., {2}]", "move", x, first, second)
        elif kind == 2 and not self.differentiable:  # Indices that the graph computes.
            picks = self.convert(self.rng.choice(self.values()), "int32")
            picks = self.add(f"{{0}} % {n}", "jump", picks)
            if self.witness[picks].size * self.witness[x].size < 2**60:
                self.add(f"xp.take({{0}}, {{1}}, {axis})", "pick", x, picks)
        else:
            picks = self.index(some[: self.rng.choice([1, 1, 2])], n)
            self.add(f"xp.take({{0}}, {{1}}, {axis})", "move", x, picks)

    def update(self, x):
        window, kind = self.window(x), self.rng.randrange(5)
        if kind == 0:
            self.add(f"put({{0}}, s_[{window}], {{k}})", "move", x)
            return
        mark = len(self.steps)
        flipped = f"{{0}}[{', '.join(['::-1'] * self.rank(x))}]"
        part = self.add(f"{flipped if kind == 1 else '{0}'}[{window}]", "move", x)
        if kind == 2:
            part = self.partner(part, self.steps[x].dtype)
        elif kind == 3:
            part = self.convert(self.binary(part), self.steps[x].dtype)
        if self.rng.random() < 0.5:
            window = window.replace("{o}", f"o{mark}")
        self.add(f"put({{0}}, s_[{window}], {{1}})", "move", x, part)

    def scatter(self, x):
        x = self.number(x)
        axes, axis = self.axes(x), self.axis(x)
        name = self.rng.choice(["put", "add", "add", "maximum", "minimum"])
        count = axes[axis] if name == "put" or self.rng.random() < 0.5 else self.rng.choice("abc")
        picks = self.index([count], axes[axis], "distinct" if name == "put" else "any")
        if count == axes[axis]:
            y = self.partner(x, self.steps[x].dtype)
        else:
            y = self.source([*axes[:axis], count, *axes[axis + 1 :]], self.steps[x].dtype)
        place = f"s_[{':, ' * axis}{{2}}]"
        if name == "put":
            self.add(f"put({{0}}, {place}, {{1}})", "move", x, y, picks)
        else:
            rule = "sum" if name == "add" else "move"
            self.add(f"scatter({{0}}, {place}, {name!r}, {{1}})", rule, x, y, picks)

    def matmul(self, x):
        x = self.real(x)
        axes, dtype, kind = self.axes(x), self.steps[x].dtype, self.rng.randrange(5)
        other = self.rng.choice("abc1")
        if kind <= 1 and len(axes) > 1:
            y = self.add(f"xp.broadcast_to({{0}}, S{x})", "move", self.partner(x, dtype))
            y = self.add("{0}.swapaxes(-1, -2)", "move", y)
            x, y = (x, y) if kind else (y, x)
        elif kind == 2:
            y = self.source([*axes[:-2], axes[-1], other], dtype)
        elif kind == 3:
            y = self.source([axes[-1], other][: self.rng.choice([1, 2, 2])], dtype)
        else:
            y = self.add("{0}.T", "move", self.source([other, axes[-1]], dtype))
        product = self.add("{0} @ {1}", "sum", x, y)
        if self.rng.random() < 0.4:
            self.binary(product)

    def contract(self, x):
        """A matmul that is written as a sum of products."""
        x = self.real(x)
        y = self.source([self.rng.choice("abc"), self.axes(x)[-1]], self.steps[x].dtype)
        rows = self.add("xp.expand_dims({0}, -2)", "move", x)
        self.add("xp.sum({0}, axis=-1)", "sum", self.add("{0} * {1}", "product", rows, y))

    def accumulate(self, x):
        """Adds up shallow products, as a weight's gradient over a loop does."""
        total = self.add(f"{{0}}.reshape(-1, S{x}[-1])", "move", self.real(x))
        (rows, columns), dtype = self.axes(total), self.steps[total].dtype
        for depth in self.rng.choices("1368", k=5):
            left, right = self.source([rows, depth], dtype), self.source([depth, columns], dtype)
            total = self.add(
                "{0} + {1}", "gentle", total, self.add("{0} @ {1}", "sum", left, right)
            )

    def narrow(self, x):
        """Reads a small part of a product."""
        self.matmul(x)
        if self.rank(product := len(self.steps) - 1):
            self.rng.choice([self.slice, self.gather, self.shuffle])(product)

    def stencil(self, x):
        """Combines `x` with copies of it that are shifted."""
        total = x
        for _ in range(self.rng.randint(1, 3)):
            axis = self.axis(x)
            widths = [(1, 1) if i == axis else (0, 0) for i in range(self.rank(x))]
            padded = f"xp.pad({{0}}, {widths})[{':, ' * axis}{self.rng.choice(['2:', ':-2'])}]"
            text = self.rng.choice([padded, f"xp.roll({{0}}, {{o}} - 1, {axis})"])
            total = self.binary(total, self.add(text, "move", self.rng.choice([x, total])))

    def centre(self, x):
        """The sum of squares about a mean, which may be taken online."""
        x = self.real(x)
        axes = tuple(self.rng.sample(range(self.rank(x)), self.rng.randint(1, self.rank(x))))
        mean = self.add(f"xp.mean({{0}}, axis={axes}, keepdims=True)", "mean", x)
        squares = self.add("{0} * {0}", "product", self.add("{0} - {1}", "gentle", x, mean))
        self.add(f"xp.sum({{0}}, axis={axes})", "sum", squares)

    def composite(self, x):
        """An op that has a kernel of its own, and a decomposition."""
        x = self.real(x)
        axes, dtype, kind = self.axes(x), self.steps[x].dtype, self.rng.randrange(4)
        if kind == 0 and len(axes) == 3:
            k, v = (self.source([axes[0], "b", axes[2]], dtype) for _ in range(2))
            self.add("attention({0}, {1}, {2})", "attention", x, k, v)
        elif kind == 1 and len(axes) == 3:
            self.add("conv({0}, {1})", "sum", x, self.source(["c", "3", axes[2]], dtype))
        elif kind == 2:
            self.add("rms_norm({0})", "norm", x)
        else:
            self.add(f"softmax({{0}}, {self.axis(x)})", "norm", x)

    def attend(self, x):
        """Attention that is written out, with keys that some of the leading axes may share."""
        x = self.real(x)
        axes, dtype = self.axes(x), self.steps[x].dtype
        if len(axes) < 2:
            return

        def some(sizes):
            return [self.rng.choice([size, size, "1"]) for size in sizes]

        heads = some(axes[:-2])
        k, v = (
            self.source([*heads, "b", size], dtype)
            for size in (axes[-1], self.rng.choice([axes[-1], "c"]))
        )
        bias = self.source([*some(axes[:-1]), "b"][self.rng.randrange(len(axes)) :], dtype)
        form = self.rng.randrange(10**6)
        self.add(
            f"written_attention({{0}}, {{1}}, {{2}}, {{3}}, {form})", "attention", x, k, v, bias
        )

    def show(self, case):
        """The graph as a program, at the sizes of `case`."""
        lines = [" ".join(f"{name}={case.numbers[name]}" for name in "abcd")]
        for i, step in enumerate(self.steps):
            notes = [f"{n}={case.numbers[n]}" for n in (f"k{i}", f"o{i}") if n in step.text]
            notes += ["held"] * step.is_held + [f"eval {step.evaluates}"] * bool(step.evaluates)
            text = f"{step.rule}({step.text})" if i in self.sources else step.text
            lines.append(f"v{i} = {text}  # {step.dtype} {case.numbers[f'S{i}']} {' '.join(notes)}")
        return "\n".join([*lines, f"eval {self.targets}"])


def draw_numbers(graph, rng, most_elements, are_equal):
    """Sizes, scalars and offsets at which the graph is valid and not too large, or None."""
    floor = rng.choice([0, most_elements // 16]) if most_elements < 10**5 else most_elements // 8
    best = None
    for attempt in range(60):
        pool = SIZES[: rng.randint(3, len(SIZES))] + [1] * (attempt % 3 == 0)
        numbers = {name: rng.choice(pool) for name in "abc"} | {"d": rng.choice([0, 0, 1, 2])}
        if are_equal:
            numbers["b"] = numbers["c"] = numbers["a"]
        for i in range(len(graph.steps)):
            numbers |= {f"k{i}": rng.randrange(4), f"o{i}": rng.choice([0, 0, 1, 2, 5, 16])}
        names, largest = {"xp": mx, **HELPERS, **numbers}, 0
        try:
            for i, step in enumerate(graph.steps):
                array = eval(compiled(step.text), names)
                if i in graph.sources:
                    array = mx.zeros(array[0], getattr(mx, step.dtype))
                names[f"v{i}"], names[f"S{i}"] = array, array.shape
                numbers[f"S{i}"] = array.shape
                work = array.size * (numbers["b"] if step.rule == "attention" else 1)
                largest = max(largest, work if array.size else math.inf if attempt else 0)
        except (ValueError, IndexError, ZeroDivisionError, OverflowError):
            continue
        if largest <= most_elements and (best is None or largest > best[0]):
            best = largest, numbers
            if largest >= floor:
                break
    return best and best[1]
