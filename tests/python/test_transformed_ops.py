"""Every op that `drawn_calls` draws, differentiated, batched, compiled and exported.

`test_names` sees to it that every op is drawn there.
"""

import io
import os
import re

import numpy as np
import pytest

import ferrule.core as mx
from arrays import is_inexact, to_numpy
from drawing import INEXACT, Draw
from drawn_calls import DRAWS

pytestmark = pytest.mark.heavy

SYMMETRIC = ("linalg.cholesky", "linalg.eigvalsh")
SHAPED_BY_VALUES = ("nonzero", "unique", "bincount")
ORDERING = "max|min|sort|partition|topk|median|unique|clip"  # Not smooth in complex numbers.
STEP = 1e-6


def drawn(device, name, first_dtypes=()):
    for seed in range(int(os.environ.get("FERRULE_DRAWS", 8 if device == mx.cpu else 1))):
        draw = Draw(name, seed)
        draw.has_special_values = False
        draw.preferred_dtypes = first_dtypes if seed < 2 else ()
        call = DRAWS[name](draw)
        print(f"seed {seed}: {call}")
        yield draw, call


def reads_values(name, call):
    has_mask = name == "getitem" and any(each.dtype == "bool_" for each in call.operands()[1:])
    return name in SHAPED_BY_VALUES or has_mask


def inner(xs, ys):
    return sum(np.vdot(to_numpy(x), to_numpy(y)).real for x, y in zip(xs, ys, strict=True))


def assert_all_close(got, want, tolerance):
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = to_numpy(a), to_numpy(b)
        if a.dtype.kind in "fc":
            scale = np.abs(b[np.isfinite(b)]).max(initial=1)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(a, b)


class Smooth:
    """A drawn call as a function of its inexact operands, at a point away from ties and poles."""

    def __init__(self, name, draw, call):
        self.name, self.rng, self.call = name, draw.rng, call
        self.operands = [each for each in call.operands() if each.dtype in INEXACT]
        placings = (lambda x: x, lambda x: 0.5 + x / 12, lambda x: 2 + x / 6)
        for place in placings:
            self.point = [self.near(each, place) for each in self.operands]
            self.values = self(*self.point)
            self.is_finite = all(np.isfinite(to_numpy(value)).all() for value in self.values)
            if self.is_finite:
                break
        self.is_double = all(a.dtype == mx.float64 for a in self.point + self.values)

    def __call__(self, *arrays):
        results = self.call.run(mx, zip(self.operands, arrays, strict=True))
        return [result for result in results if is_inexact(result.dtype)]

    def symmetric(self, values):
        is_needed = self.name in SYMMETRIC and np.ndim(values) >= 2
        return (values + values.mT) / 2 if is_needed else values

    def near(self, operand, place):
        # Drawn values are quarters, and the distinct offsets keep them apart and off the kinks.
        size = operand.values.size
        offsets = 0.04 + 0.06 * (self.rng.permutation(size) + self.rng.random()) / max(size, 1)
        values = self.symmetric(place(operand.values + offsets.reshape(operand.values.shape)))
        return mx.array(values, mx.complex64 if operand.dtype == "complex64" else mx.float64)

    def directions(self, arrays, shaped=lambda values: values):
        def like(a):
            real, imaginary = (self.rng.uniform(-1, 1, a.shape) for _ in "ri")
            return mx.array(
                shaped(real + 1j * imaginary if a.dtype == mx.complex64 else real), a.dtype
            )

        return [like(a) for a in arrays]

    def slope(self, function, tangents, step=STEP):
        ahead, behind = (
            function(*[x + sign * step * t for x, t in zip(self.point, tangents, strict=True)])
            for sign in (1, -1)
        )
        return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


def smooth_calls(device, name):
    for draw, call in drawn(device, name, ("float32",)):
        dtypes = [each.dtype for each in call.operands()]
        if "complex64" in dtypes and re.search(ORDERING, name):
            continue
        smooth = Smooth(name, draw, call)
        is_kink = name == "std" and not all(value.all() for value in smooth.values)
        if smooth.point and smooth.values and smooth.is_finite and not is_kink:
            yield smooth


@pytest.mark.parametrize("name", [name for name in DRAWS if name != "stop_gradient"])
def test_derivatives_agree_with_differences_and_each_other(device, name):
    for f in smooth_calls(device, name):
        tangents, cotangents = f.directions(f.point, f.symmetric), f.directions(f.values)
        values, forward = mx.jvp(f, f.point, tangents)
        _, backward = mx.vjp(f, f.point, cotangents)
        assert_all_close(values, f.values, 1e-6)
        assert [(a.shape, a.dtype) for a in backward] == [(a.shape, a.dtype) for a in f.point]
        scale = inner(map(abs, forward), map(abs, cotangents)) + 1
        rounding = (
            1e-10
            if f.is_double
            else max(8 * mx.finfo(a.dtype).eps for a in [*values, mx.array(1.0)])
        )
        assert abs(inner(forward, cotangents) - inner(tangents, backward)) <= rounding * scale
        if f.is_double:
            assert_all_close(forward, f.slope(f, tangents), 1e-5)
        elif all(a.dtype in (mx.float64, mx.complex64) for a in f.point + values):
            assert_all_close(forward, f.slope(f, tangents, 2e-3), 2e-2)


@pytest.mark.parametrize("name", [name for name in DRAWS if name != "stop_gradient"])
def test_second_derivatives_and_batches_of_gradients(device, name):
    for f in smooth_calls(device, name):
        if not f.is_double:
            continue
        weights = f.directions(f.values)

        def loss(arrays, f=f, weights=weights):
            terms = zip(f(*arrays), weights, strict=True)
            return sum((w * (y + mx.square(y) / 8)).sum() for y, w in terms)

        def gradient(*arrays, loss=loss):
            return mx.grad(loss)(list(arrays))

        tangents = f.directions(f.point, f.symmetric)
        _, forward_over_reverse = mx.jvp(gradient, f.point, tangents)
        _, reverse_over_reverse = mx.vjp(gradient, f.point, tangents)
        assert_all_close(forward_over_reverse, f.slope(gradient, tangents), 1e-4)
        assert_all_close(reverse_over_reverse, forward_over_reverse, 1e-8)
        if not reads_values(name, f.call):
            other = [x + 1e-3 * t for x, t in zip(f.point, tangents, strict=True)]
            batch = mx.vmap(gradient)(*map(mx.stack, zip(f.point, other, strict=True)))
            looped = map(mx.stack, zip(gradient(*f.point), gradient(*other), strict=True))
            assert_all_close(batch, looped, 1e-9)


def rounding_of(arrays):
    return max([1e-5] + [4 * mx.finfo(a.dtype).eps for a in arrays if is_inexact(a.dtype)])


def as_function(call):
    operands = call.operands()
    return (
        lambda *arrays: call.run(mx, zip(operands, arrays, strict=True)),
        [operand.build(mx) for operand in operands],
    )


@pytest.mark.parametrize("name", DRAWS)
def test_vmap_agrees_with_a_loop_over_each_axis(device, name):
    for draw, call in drawn(device, name):
        function, arrays = as_function(call)
        if not arrays or reads_values(name, call):
            continue
        # A reversal keeps indices in range, and matrices symmetric and regular.
        examples = [[a, mx.flip(a), a] if name != "segmented_mm" else [a] * 3 for a in arrays]
        for axis in range(max(a.ndim for a in arrays) + 1):
            axes = [draw.pick(None, min(axis, a.ndim), min(axis, a.ndim)) for a in arrays]
            chosen = draw.between(0, len(arrays) - 1)
            axes[chosen] = min(axis, arrays[chosen].ndim)
            pairs = list(zip(examples, axes, strict=True))
            batches = [each[0] if at is None else mx.stack(each, at) for each, at in pairs]
            looped = [
                function(*[each[0 if at is None else i] for each, at in pairs]) for i in range(3)
            ]
            want = [mx.stack(parts) for parts in zip(*looped, strict=True)]
            got = mx.vmap(function, tuple(axes))(*batches)
            assert_all_close(got, want, rounding_of(want))


@pytest.mark.parametrize("name", DRAWS)
def test_compiled_and_exported_calls_give_the_same(device, name):
    for _, call in drawn(device, name):
        function, arrays = as_function(call)
        if reads_values(name, call):
            continue
        want = function(*arrays)
        compiled = mx.compile(function)
        compiled(*[mx.contiguous(mx.flip(a)) for a in arrays])
        assert_all_close(compiled(*arrays), want, rounding_of(want))
        file = io.BytesIO()
        try:
            mx.export_function(file, function, *arrays)
        except ValueError as error:
            assert "cannot be exported" in str(error) and ("linalg" in name or "norm" in name)
            continue
        file.seek(0)
        assert_all_close(mx.import_function(file)(*arrays), want, rounding_of(want))
