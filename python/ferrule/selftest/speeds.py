"""Times a few kernels against the device's ceilings, so that a report shows what is slow there."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import ferrule.core as mx
from ferrule import profile

# Work is doubled in each axis until it takes this long, so that slow devices end soon too.
_LONG_ENOUGH_SECONDS = 0.002
_SIDES = [64 << step for step in range(8)]
_REPEATS = 3

Work = Callable[[], mx.array]


def _stored(*shape: int) -> mx.array:
    array = mx.full(shape, 0.5, mx.float16)
    mx.eval(array)
    return array


def _addition(side: int) -> Work:
    return partial(mx.add, _stored(side, side), _stored(side, side))


def _softmax(side: int) -> Work:
    return partial(mx.softmax, _stored(side, side), axis=-1)


def _matmul(side: int, rows: int | None = None) -> Work:
    return partial(mx.matmul, _stored(rows or side, side), _stored(side, side).T)


def _quantized_matmul(side: int, rows: int | None = None) -> Work:
    codes = mx.ones((side, side // 8), mx.uint32)
    scales, biases = _stored(side, side // 64), _stored(side, side // 64)
    mx.eval(codes)
    return partial(mx.quantized_matmul, _stored(rows or side, side), codes, scales, biases)


def _attention(side: int) -> Work:
    q, k, v = (_stored(1, 4, side // 2, 64) for _ in range(3))
    return partial(mx.fast.scaled_dot_product_attention, q, k, v, scale=0.125, mask="causal")


_WORKS: dict[str, Callable[[int], Work]] = {
    "addition": _addition,
    "row reductions": _softmax,
    "a vector by a matrix": partial(_matmul, rows=1),
    "a vector by 4-bit weights": partial(_quantized_matmul, rows=1),
    "a matrix by a matrix": _matmul,
    "a matrix by 4-bit weights": _quantized_matmul,
    "causal attention": _attention,
}


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    mx.eval(work())
    return time.perf_counter() - start


def measure(make: Callable[[int], Work], device: mx.Device) -> str:
    """The profile's table, in float16."""
    with mx.stream(device):
        for side in _SIDES:
            work = make(side)
            seconds = min(_seconds(work) for _ in range(1 + _REPEATS))
            if seconds >= _LONG_ENOUGH_SECONDS or 64 * side**2 > mx.get_memory_limit():
                break
        was_on = profile.enable()
        try:
            profile.reset()
            for _ in range(_REPEATS):
                mx.eval(work())
            return f"size {side}\n{profile.table().rstrip()}"
        finally:
            profile.enable(was_on)


def measurements(device: mx.Device) -> Iterator[tuple[str, Callable[[], str]]]:
    for name, make in _WORKS.items():
        yield f"speed: {name}", partial(measure, make, device)
