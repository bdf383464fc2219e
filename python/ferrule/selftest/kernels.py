"""One case for each kind of kernel, and its comparison with the CPU.

The reference is the CPU with fusion off, in float64, so it shares no kernel with the result.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import ferrule
import ferrule.core as mx

_FLOATS = (mx.float32, mx.float16, mx.bfloat16)
# As a share of the largest value of the result.
_TOLERANCES = {mx.float32: 2e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}
_EDGES = [0.0, -0.0, 1.0, -2.5, 100.0, math.inf, -math.inf, math.nan]


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., mx.array]
    shapes: list[tuple[int, ...]]
    dtypes: tuple[mx.Dtype, ...] = _FLOATS


def _functions(x: mx.array) -> mx.array:
    size = mx.abs(x) + 0.5
    any_sign = [mx.exp, mx.expm1, mx.sin, mx.cos, mx.tanh, mx.erf, mx.sigmoid, mx.floor]
    any_sign += [mx.sinh, mx.cosh, mx.arctan, mx.arcsinh]
    below_one = [mx.tan, mx.arcsin, mx.arccos, mx.arctanh, mx.erfinv]
    positive = [mx.sqrt, mx.rsqrt, mx.log, mx.log1p, mx.log2, mx.log10]
    results = (
        [f(x) for f in any_sign] + [f(size) for f in positive] + [f(x / 2.5) for f in below_one]
    )
    return mx.stack([*results, size**x, mx.arccosh(size + 1), mx.arctan2(x, size - 1)])


def _special_values(x: mx.array) -> mx.array:
    edges = mx.array(_EDGES).astype(x.dtype)
    return mx.stack([mx.maximum(edges, x), mx.tanh(edges), edges * 0, mx.exp(-mx.abs(edges))])


def _integers(a: mx.array, b: mx.array) -> mx.array:
    return mx.where(a < b, a // (b | 1), (a % 7) ^ (b << 1)) - a * b


def _complex_numbers(a: mx.array, b: mx.array) -> mx.array:
    z = a.astype(mx.float32) + b.astype(mx.float32) * 1j
    return mx.imag(z * z / (z + 3))


def _loop(xs: mx.array, w: mx.array) -> mx.array:
    def step(h: mx.array, x: mx.array) -> tuple[mx.array, mx.array]:
        h = mx.tanh(h @ w / 16 + x)
        return h, h - h.max(-1, keepdims=True)

    rows: mx.array = mx.scan(step, xs[0], xs)[1]
    return rows


def _delta_rule(k: mx.array, v: mx.array) -> mx.array:
    gates = mx.sigmoid(v[..., 0] + 2)
    return mx.fast.gated_delta_update(k, k / 16, v, gates, gates)[0]


def _delta_rule_gradient(k: mx.array, v: mx.array) -> mx.array:
    gradient: mx.array = mx.grad(lambda keys: (_delta_rule(keys, v) * v).sum())(k)
    return gradient


def _selective_scan(x: mx.array, b: mx.array) -> mx.array:
    return mx.fast.state_space_scan(x, mx.abs(x[..., 0]) / 8, -mx.abs(b[0, :2, 0]), b, b)[0]


def _scatter(x: mx.array, rows: mx.array) -> mx.array:
    x = x + 0
    x[mx.array([7, 0, -1])] = rows
    return x


def _histogram(weights: mx.array, bins: int) -> mx.array:
    picks = (mx.arange(65536) % 251) ** 2 % bins
    return mx.zeros(bins, weights.dtype).at[picks].add(mx.tile(mx.round(weights), 8192))


def _attention(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, mask="causal")


def _windowed_attention(q: mx.array, k: mx.array, bias: mx.array) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, k, scale=0.125, window_size=9, mask=bias)


def _quantized_attention(q: mx.array, k: mx.array, bias: mx.array) -> mx.array:
    codes, scales, biases = mx.quantize(k.astype(mx.float32), group_size=32, bits=4, stream=mx.cpu)
    parts = codes, scales.astype(q.dtype), biases.astype(q.dtype)
    scores = mx.quantized_matmul(q, *parts, group_size=32, bits=4) * 0.125
    weights = mx.softmax(mx.where(bias > -1, mx.tanh(scores) + bias, -1e4), axis=-1)
    return mx.quantized_matmul(weights, *parts, transpose=False, group_size=32, bits=4)


def _rope(x: mx.array) -> mx.array:
    return mx.fast.rope(x, 32, traditional=False, base=10000.0, scale=1.0, offset=3)


def _quantized_product(x: mx.array, w: mx.array, bits: int) -> mx.array:
    codes, scales, biases = mx.quantize(w, bits=bits, stream=mx.cpu)
    return mx.quantized_matmul(x, codes, scales, biases, bits=bits)


def _grouped_product(x: mx.array, w: mx.array) -> mx.array:
    codes, scales, biases = mx.quantize(w, stream=mx.cpu)
    return mx.gather_qmm(x, codes, scales, biases, rhs_indices=mx.arange(x.shape[0]) % 3)


def _picked_product(x: mx.array, w: mx.array) -> mx.array:
    return mx.gather_mm(x, w.swapaxes(1, 2), rhs_indices=mx.array([2, 0]))


def _masked_products(a: mx.array, b: mx.array) -> mx.array:
    segments = mx.segmented_mm(a, b, mx.array([[3, 40], [40, 70]]))
    return segments + mx.block_masked_mm(a, b, 32, mask_lhs=mx.array([[True, False, True]]))


def _inverse(x: mx.array) -> mx.array:
    return mx.linalg.inv(x + 3 * x.shape[-1] * mx.eye(x.shape[-1])[::-1])


def _factorizations(x: mx.array) -> mx.array:
    whole = x @ x.swapaxes(1, 2) + mx.eye(x.shape[-1])
    values = mx.linalg.eigvalsh(whole) + mx.linalg.norm(x, "nuc", (1, 2))[:, None]
    return mx.linalg.cholesky(whole) + mx.abs(mx.linalg.qr(x)[1]) + values[:, None]


CASES = [
    Case("element-wise", lambda a, b, c: a * b + c[::-1], [(33, 65), (65,), (33, 1)]),
    Case("functions", _functions, [(515,)], (mx.float32,)),
    Case("special values", _special_values, [(len(_EDGES),)]),
    Case("integers", _integers, [(515,), (515,)], (mx.int8, mx.uint16, mx.int32, mx.int64)),
    Case("complex numbers", _complex_numbers, [(99,), (99,)], (mx.float32,)),
    Case("transposition", lambda a, b: a.T + b, [(130, 70), (70, 130)]),
    Case("row sums", lambda x: x.sum(axis=1), [(9, 1030)], (*_FLOATS, mx.int64)),
    Case("column maxima", lambda x: x.max(axis=0), [(300, 70)]),
    Case("split reduction", lambda x: mx.abs(x).mean(), [(300_001,)], (mx.float32,)),
    Case("short rows", lambda x: mx.softmax(x, axis=-1), [(4100, 3)], (mx.float32,)),
    Case("odd rows", lambda x: x.max(axis=1), [(263, 1001)], (mx.float32,)),
    Case("groups", lambda x: x.var((1, 3)), [(2, 205, 4, 10)], (mx.float32,)),
    Case("softmax", lambda x: mx.softmax(x, axis=-1), [(5, 2051)]),
    Case("layer norm", lambda x, w: mx.fast.layer_norm(x, w, w, 1e-5), [(7, 384), (384,)]),
    Case("argmax", lambda x: mx.argmax(x, axis=1), [(3, 5003)], (mx.float32, mx.int32)),
    Case("running sums", lambda x: mx.cumsum(x, 1) + mx.cumsum(x, 0), [(9, 9001)], (mx.int32,)),
    Case("running maxima", lambda x: mx.cummax(x, 1, reverse=True), [(3, 515)]),
    Case("sorting", mx.argsort, [(2, 5003)], (mx.bfloat16, mx.int64)),
    Case("sorting short rows", mx.argsort, [(9, 70)], (mx.float32,)),
    Case("selection, short rows", lambda x: mx.argpartition(x, -8), [(9, 70)], (mx.bfloat16,)),
    Case("selection", lambda x: mx.topk(x, 70), [(2, 2503)], (mx.float32, mx.int64)),
    Case("selection, a long row", lambda x: mx.topk(x, 9), [(17_003,)], (mx.float16,)),
    Case("tiny matrices", _inverse, [(260, 3, 3)], (mx.float32,)),
    Case("small matrices", _factorizations, [(2, 7, 7)], (mx.float32,)),
    Case("a matrix", _inverse, [(30, 30)], (mx.float32,)),
    Case("random bits", lambda x: mx.random.split(x.astype(mx.uint32), 99), [(2,)], (mx.int32,)),
    Case("gather", lambda x: x[mx.array([4, -2, 4])], [(9, 35)], (mx.bfloat16, mx.int64)),
    Case("scatter", _scatter, [(9, 36), (3, 36)], (mx.float32, mx.int8)),
    Case(
        "adding at repeats",
        lambda x, u: x.at[mx.arange(300) % 7].add(u),
        [(9, 5), (300, 5)],
        (mx.float32, mx.int32),
    ),
    Case("a small histogram", partial(_histogram, bins=9), [(8,)], (mx.float32,)),
    Case("a large histogram", partial(_histogram, bins=9000), [(8,)], (mx.float32,)),
    Case("convolution", lambda x, w: mx.conv2d(x, w, 2, 1), [(2, 9, 11, 8), (6, 3, 3, 8)]),
    Case("few filters", lambda x, w: mx.conv2d(x, w, 1, 1), [(2, 9, 11, 24), (3, 3, 3, 24)]),
    Case("depthwise", lambda x, w: mx.conv2d(x, w, groups=8), [(2, 7, 9, 8), (8, 3, 2, 1)]),
    Case("Fourier transform", lambda x: mx.abs(mx.fft.rfft2(x)), [(12, 67)], (mx.float32,)),
    Case("padded columns", lambda x: mx.fft.rfft(x, 120, 0).real, [(99, 21)], (mx.float32,)),
    Case("vector times rows", lambda x, w: x @ w.T, [(1, 520), (67, 520)]),
    Case("vectors times columns", lambda x, w: x @ w, [(3, 131), (131, 72)]),
    Case("vector times many rows", lambda x, w: x @ w.T, [(1, 264), (259, 264)]),
    Case("matrix product", lambda a, b: a @ b, [(130, 70), (70, 129)]),
    Case("transposed product", lambda a, b: a.T @ b.T, [(67, 130), (129, 67)]),
    Case("product and epilogue", lambda a, b: mx.abs(a @ b).max(1), [(131, 12), (12, 300)]),
    Case("deep product and epilogue", lambda a, b: (a @ b).max(1), [(260, 32), (32, 300)]),
    Case("batch of products", lambda a, b: a @ b.T, [(2, 130, 64), (136, 64)]),
    Case("4-bit product", lambda x, w: _quantized_product(x, w, 4), [(1, 192), (9, 192)]),
    Case("3-bit product", lambda x, w: _quantized_product(x, w, 3), [(5, 192), (9, 192)]),
    Case("4-bit experts", _grouped_product, [(40, 1, 64), (3, 40, 64)]),
    Case("picked product", _picked_product, [(2, 1, 45), (3, 9, 45)]),
    Case("masked products", _masked_products, [(9, 70), (70, 40)]),
    Case("loop", _loop, [(5, 3, 40), (40, 40)]),
    Case("recurrence", _delta_rule, [(1, 66, 1, 16), (1, 66, 2, 8)]),
    Case(
        "recurrence, gradient", _delta_rule_gradient, [(1, 18, 1, 7), (1, 18, 2, 3)], (mx.float32,)
    ),
    Case("recurrence, in parts", _selective_scan, [(1, 260, 2, 1), (1, 260, 1, 4)], (mx.float32,)),
    Case("rotary embedding", _rope, [(1, 3, 5, 40)]),
    Case("attention, one query", _attention, [(1, 4, 1, 64), (1, 2, 700, 64), (1, 2, 700, 64)]),
    Case("attention, a window", _windowed_attention, [(1, 2, 3, 320), (1, 1, 30, 320), (3, 30)]),
    Case("attention, quantized", _quantized_attention, [(1, 4, 2, 32), (1, 1, 70, 32), (2, 70)]),
    Case("attention, a prompt", _attention, [(1, 2, 19, 24), (1, 2, 19, 24), (1, 2, 19, 24)]),
]


def _operand(numbers: random.Random, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    count = math.prod(shape)
    if dtype in _FLOATS:
        values = mx.array([numbers.uniform(-2, 2) for _ in range(count)])
    else:
        values = mx.array([numbers.randint(-100, 100) for _ in range(count)])
    return values.astype(dtype).reshape(shape)


def _values(array: mx.array) -> list[Any]:
    return list(array.flatten().tolist())


def compare(case: Case, dtype: mx.Dtype, device: mx.Device) -> None:
    numbers = random.Random(case.name)
    fusion = ferrule.set_fusion(False)
    try:
        with mx.stream(mx.cpu):
            operands = [_operand(numbers, shape, dtype) for shape in case.shapes]
            exact = [x.astype(mx.float64) if dtype in _FLOATS else x for x in operands]
            expected = _values(case.function(*exact))
    finally:
        ferrule.set_fusion(fusion)
    with mx.stream(device):
        had_accelerators = mx.metal.nax() == "on"
        actual = _values(case.function(*operands))
    if had_accelerators and mx.metal.nax() != "on":
        raise RuntimeError(
            "the Neural Accelerators' kernel does not build; FERRULE_DEBUG=1 says why"
        )

    allowed = 0.0
    if isinstance(expected[0], float):
        allowed = _TOLERANCES[dtype] * max(abs(x) for x in expected if abs(x) < 1e4)
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        both_nan = math.isnan(got) and math.isnan(wanted)
        if not (got == wanted or both_nan or abs(got - wanted) <= allowed):
            raise RuntimeError(f"element {index} is {got}, and the CPU has {wanted}")


def checks(device: mx.Device) -> Iterator[tuple[str, Callable[[], None]]]:
    for case in CASES:
        for dtype in case.dtypes:
            name = str(dtype).rpartition(".")[2]
            yield f"{case.name}, {name}", partial(compare, case, dtype, device)
