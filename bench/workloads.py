"""The yardstick's workloads. Each is written once, the way a user would write it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from frameworks import Array, Dtype, Framework, Function, Shape

Timed = Callable[[], Any]

NAMES = (
    "add",
    "gelu",
    "softmax",
    "layer_norm",
    "sum_rows",
    "sum_columns",
    "transpose",
    "cumsum",
    "sort",
    "adam",
    "tiny_ops",
    "matmul_f32",
    "matmul_bf16",
    "attention",
    "conv",
    "decode",
    "train_step",
)


class Workloads:
    """The method of each name makes the inputs, and returns the call to time."""

    def __init__(self, framework: Framework, gpu: bool, skew: int) -> None:
        self.f, self.xp, self.gpu, self.skew = framework, framework.xp, gpu, skew
        self.single = framework.float32
        self.half = framework.bfloat16 if gpu else framework.float32
        rows, columns = (16384, 8192) if gpu else (2048, 4096)
        self.rows, self.columns = rows - 37 * skew, columns - 24 * skew

    def _call(self, function: Function, *arguments: Any) -> Timed:
        wrapped = self.f.wrap(function)
        return lambda: wrapped(*arguments)

    def _grid(self) -> Array:
        return self.f.randn((self.rows, self.columns), self.single)

    def _gelu(self, x: Array) -> Array:
        return 0.5 * x * (1 + self.xp.tanh(0.79788456 * (x + 0.044715 * x * x * x)))

    def _rms(self, x: Array, w: Array) -> Array:
        f = self.f
        y = f.cast(x, self.single)
        return f.cast(y * f.rsqrt(f.sum(y * y, -1) / x.shape[-1] + 1e-5), x.dtype) * w

    def _matmul(self, dtype: Dtype, n: int) -> Timed:
        n -= 64 * self.skew
        return self._call(lambda a, b: a @ b, *(self.f.randn((n, n), dtype) for _ in range(2)))

    def add(self) -> Timed:
        return self._call(lambda a, b: a + b, self._grid(), self._grid())

    def gelu(self) -> Timed:
        return self._call(self._gelu, self.f.randn((self.rows, self.columns), self.half))

    def softmax(self) -> Timed:
        def run(x: Array) -> Array:
            e = self.xp.exp(x - self.f.max(x, -1))
            return e / self.f.sum(e, -1)

        return self._call(run, self._grid())

    def layer_norm(self) -> Timed:
        f = self.f

        def run(x: Array, w: Array, b: Array) -> Array:
            d = x - f.sum(x, -1) / x.shape[-1]
            return d * f.rsqrt(f.sum(d * d, -1) / x.shape[-1] + 1e-5) * w + b

        x = self._grid()
        return self._call(run, x, *(f.randn((self.columns,), self.single) for _ in range(2)))

    def sum_rows(self) -> Timed:
        return self._call(lambda x: self.f.sum(x, 1), self._grid())

    def sum_columns(self) -> Timed:
        return self._call(lambda x: self.f.sum(x, 0), self._grid())

    def transpose(self) -> Timed:
        return self._call(self.f.transposed, self._grid())

    def cumsum(self) -> Timed:
        cumsum = self.xp.cumsum
        return self._call(lambda x: cumsum(x, -1), self._grid())

    def sort(self) -> Timed:
        size = (1 << (24 if self.gpu else 20)) + 999 * self.skew
        return self._call(self.f.sort, self.f.randn((size,), self.single))

    def adam(self) -> Timed:
        def run(ps: list[Array], gs: list[Array], ms: list[Array], vs: list[Array]) -> Any:
            ms = [0.9 * m + 0.1 * g for m, g in zip(ms, gs, strict=True)]
            vs = [0.999 * v + 0.001 * g * g for v, g in zip(vs, gs, strict=True)]
            moments = zip(ps, ms, vs, strict=True)
            return [p - 1e-3 * m / (self.xp.sqrt(v) + 1e-8) for p, m, v in moments], ms, vs

        shape = ((256 if self.gpu else 128) + self.skew, 256)
        ps, gs, ms, vs = ([self.f.randn(shape, self.single) for _ in range(100)] for _ in range(4))
        return self._call(run, ps, gs, ms, [v * v for v in vs])

    def tiny_ops(self) -> Timed:
        def run(x: Array, w: Array) -> Array:
            for _ in range(100):
                x = self.xp.tanh(x @ w) * 0.5 + x
            return x

        x = self.f.randn((8, 32), self.single)
        return self._call(run, x, self.f.randn((32, 32), self.single, 0.1))

    def matmul_f32(self) -> Timed:
        return self._matmul(self.single, 4096 if self.gpu else 1024)

    def matmul_bf16(self) -> Timed:
        return self._matmul(self.f.bfloat16, 8192 if self.gpu else 512)

    def attention(self) -> Timed:
        skew = self.skew
        shape = (4, 32, 4096 - 96 * skew, 128) if self.gpu else (1, 8, 1024 - 24 * skew, 64)
        operands = (self.f.randn(shape, self.half) for _ in range(3))
        return self._call(lambda q, k, v: self.f.attention(q, k, v, True), *operands)

    def conv(self) -> Timed:
        batch, channels = (128, 128) if self.gpu else (4, 64)
        x = self.f.image((batch, 56 + self.skew, 56, channels), self.half)
        return self._call(self.f.conv, x, self.f.image((channels, 3, 3, channels), self.half))

    def decode(self) -> Timed:
        f = self.f
        layers, width, heads, key_heads, hidden, vocabulary = (
            (16, 2048, 32, 8, 8192, 128256) if self.gpu else (30, 576, 9, 3, 1536, 49152)
        )
        size = width // heads
        cache = (1, key_heads, 512 + 16 * self.skew, size)
        block: list[Shape] = [(width,), (width, width), (width, width), (width,)]
        block += [(hidden, width), (hidden, width), (width, hidden), cache, cache]
        parameters = [[f.randn(shape, self.half, 0.02) for shape in block] for _ in range(layers)]

        def run(parameters: list[list[Array]], table: Array, x: Array) -> Array:
            for norm1, query, out, norm2, gate, up, down, keys, values in parameters:
                q = (self._rms(x, norm1) @ query.T).reshape(1, heads, 1, size)
                x = x + f.attention(q, keys, values, False).reshape(1, width) @ out.T
                h = self._rms(x, norm2)
                g = h @ gate.T
                x = x + (g * f.sigmoid(g) * (h @ up.T)) @ down.T
            return x @ table.T

        table = f.randn((vocabulary, width), self.half, 0.02)
        return self._call(run, parameters, table, f.randn((1, width), self.half))

    def train_step(self) -> Timed:
        f, swap = self.f, self.xp.swapaxes
        layers, width, heads, vocabulary, batch, length = (
            (12, 768, 12, 50304, 16, 1024) if self.gpu else (4, 256, 4, 4096, 4, 256)
        )
        length -= 16 * self.skew

        def loss(p: list[Array], inputs: Array, targets: Array) -> Array:
            x = p[0][inputs]
            for layer in range(layers):
                norm1, qkv, out, norm2, up, down = p[2 + 6 * layer : 8 + 6 * layer]
                h = swap((self._rms(x, norm1) @ qkv).reshape(batch, length, 3 * heads, -1), 1, 2)
                h = f.attention(h[:, :heads], h[:, heads : 2 * heads], h[:, 2 * heads :], True)
                x = x + swap(h, 1, 2).reshape(batch, length, width) @ out
                x = x + self._gelu(self._rms(x, norm2) @ up) @ down
            logits = f.cast(self._rms(x, p[1]) @ p[0].T, self.single)
            return (f.logsumexp(logits) - f.pick(logits, targets)).mean()

        step = f.grad(loss)
        block: list[Shape] = [(width,), (width, 3 * width), (width, width)]
        block += [(width,), (width, 4 * width), (4 * width, width)]
        shapes = [(vocabulary, width), (width,), *layers * block]
        parameters = [f.randn(shape, self.half, 0.02) for shape in shapes]
        tokens = np.random.default_rng(0).integers(0, vocabulary, (batch, length + 1))
        inputs, targets = f.ints(tokens[:, :-1]), f.ints(tokens[:, 1:, None])
        return lambda: step(parameters, inputs, targets)
