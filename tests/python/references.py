"""Ops that NumPy lacks, from their definitions."""

import itertools
import math
from statistics import NormalDist

import numpy as np


@np.vectorize(otypes=[float])
def erfinv(x):
    if not abs(x) < 1:
        return x * math.inf if abs(x) == 1 else math.nan
    return NormalDist().inv_cdf((x + 1) / 2) / math.sqrt(2)


@np.vectorize(otypes=[float])
def lgamma(x):
    return math.inf if x <= 0 and float(x).is_integer() else math.lgamma(x)


@np.vectorize(otypes=[float])
def digamma(x):
    """By the recurrence, from far enough out for three terms of the asymptotic series."""
    x = float(x)
    if x <= 0 and (x.is_integer() or math.isinf(x)):
        return math.copysign(math.inf, -x) if x == 0 else math.nan
    if x < 0:
        return digamma(1 - x) - math.pi / math.tan(math.pi * (x - round(x)))
    steps = 200 if x < 200 else 0
    z = 1 / (x + steps)
    terms = [math.log(x + steps), -z / 2, -(z**2) / 12, z**4 / 120, -(z**6) / 252]
    return math.fsum(terms + [-1 / (x + i) for i in range(steps)])


def logsumexp(a, axis=None, keepdims=False):
    return np.log(np.exp(a + 0.0).sum(axis, keepdims=keepdims))


def softmax(a, axis=None):
    weights = np.exp(a + 0.0 - np.max(np.real(a + 0.0), axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def scan(ufunc, start):
    def run(a, axis=None, reverse=False, inclusive=True):
        x = np.moveaxis(a.reshape(-1) if axis is None else a, axis or 0, 0) + 0
        x = x[::-1] if reverse else x
        totals = ufunc.accumulate(x + 0.0 if ufunc is np.logaddexp else x)
        if not inclusive:
            totals = np.concatenate([np.full_like(totals[:1], start), totals[:-1]])
        return np.moveaxis(totals[::-1] if reverse else totals, 0, axis or 0)

    return run


def conv_general(
    x, w, stride=1, padding=0, kernel_dilation=1, input_dilation=1, groups=1, flip=False
):
    rank = x.ndim - 2
    ends = padding if np.ndim(padding) == 2 else (padding, padding)
    stride, dilation, spread, before, after = (
        np.broadcast_to(option, rank) for option in (stride, kernel_dilation, input_dilation, *ends)
    )
    for axis in range(rank):
        places = np.arange(-before[axis], (x.shape[axis + 1] - 1) * spread[axis] + 1 + after[axis])
        inside = (
            (places >= 0)
            & (places % spread[axis] == 0)
            & (places // spread[axis] < x.shape[axis + 1])
        )
        taken = np.take(x, places // spread[axis], axis + 1, mode="clip")
        x = np.where(inside.reshape((-1,) + (1,) * (rank - axis)), taken, 0)
    w = np.flip(w, range(1, rank + 1)) if flip else w
    sizes = (np.array(x.shape[1:-1]) - (np.array(w.shape[1:-1]) - 1) * dilation - 1) // stride + 1
    x = x.reshape(*x.shape[:-1], groups, w.shape[-1])
    w = w.reshape(groups, len(w) // groups, *w.shape[1:])
    total = 0
    for tap in itertools.product(*map(range, w.shape[2:-1])):
        window = (
            slice(t * d, t * d + (n - 1) * s + 1, s)
            for t, d, n, s in zip(tap, dilation, sizes, stride, strict=True)
        )
        total = total + np.einsum(
            "...gc,gfc->...gf", x[(slice(None), *window)], w[(slice(None), slice(None), *tap)]
        )
    return total.reshape(*total.shape[:-2], groups * w.shape[1])


def conv_gradients(x, w, cotangent, groups=1, **options):
    """Convolving the pixels' numbers with one tap tells which pixel it meets for each output."""
    numbers = np.arange(1.0, x[..., 0].size + 1).reshape(*x.shape[:-1], 1)
    pixels = np.pad(x.reshape(-1, groups, w.shape[-1]), [(1, 0), (0, 0), (0, 0)])
    outputs = cotangent.reshape(-1, groups, len(w) // groups)
    of_pixels, of_weights = np.zeros_like(pixels), np.zeros_like(w)
    for tap in itertools.product(*map(range, w.shape[1:-1])):
        one = np.zeros((1, *w.shape[1:-1], 1))
        one[(0, *tap)] = 1
        met = conv_general(numbers, one, **options).ravel().astype(int)
        at = (slice(None), *tap)
        by_group = w[at].reshape(groups, -1, w.shape[-1])
        np.add.at(of_pixels, met, np.einsum("pgf,gfc->pgc", outputs, by_group))
        of_weights[at] = np.einsum("pgf,pgc->gfc", outputs, pixels[met]).reshape(len(w), -1)
    return of_pixels[1:].reshape(x.shape), of_weights


def conv_transpose(x, w, stride, padding, dilation, output_padding):
    """Each element of the input adds a scaled copy of the weights to the result."""
    sizes, taps = np.array(x.shape[1:-1]), np.array(w.shape[1:-1])
    whole = (sizes - 1) * stride + (taps - 1) * dilation + 1 + output_padding
    total = np.zeros((len(x), *whole, len(w)))
    for tap in itertools.product(*map(range, taps)):
        starts = np.array(tap) * dilation
        window = map(
            slice, starts, starts + (sizes - 1) * stride + 1, np.broadcast_to(stride, len(taps))
        )
        total[(slice(None), *window)] += x @ w[(slice(None), *tap)].T
    return total[(slice(None), *map(slice, np.broadcast_to(padding, len(taps)), whole - padding))]


def block_masked_mm(a, b, block_size, mask_out=None, mask_lhs=None, mask_rhs=None):
    def masked(x, mask):
        if mask is None:
            return x
        spread = mask.repeat(block_size, -1).repeat(block_size, -2)
        return x * spread[..., : x.shape[-2], : x.shape[-1]]

    return masked(masked(a, mask_lhs) @ masked(b, mask_rhs), mask_out)


def hadamard_transform(a, scale=None):
    matrix = np.ones((1, 1))
    while len(matrix) < a.shape[-1]:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    return a @ matrix * (scale or len(matrix) ** -0.5)


def updated(ufunc):
    def run(a, index, value):
        a = a + 0
        ufunc.at(a, index, value)
        return a

    return run


def rotated(x, dims, traditional, frequencies, scale, offsets):
    """Turns each pair as a complex number."""
    offsets = np.reshape(offsets, (-1,) + (1,) * (x.ndim - 1))
    angles = (offsets + np.arange(x.shape[-2])[:, None]) * scale / frequencies
    first, second = (
        np.s_[0:dims:2, 1:dims:2] if traditional else np.s_[: dims // 2, dims // 2 : dims]
    )
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    result = x.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def attention(q, k, v, scale, added=0.0, sinks=-np.inf):
    k, v = (np.repeat(t, q.shape[1] // t.shape[1], axis=1) for t in (k, v))
    weights = np.exp(scale * q @ k.swapaxes(-1, -2) + added)
    total = weights.sum(-1, keepdims=True) + np.exp(np.reshape(sinks, (-1, 1, 1)))
    return weights @ v / np.maximum(total, 1e-300)


def rope(x, dims, traditional, base, freqs, scale, offset):
    wavelengths = base ** (np.arange(0, dims, 2) / dims) if freqs is None else freqs
    return rotated(x, dims, traditional, wavelengths, scale, offset)


def masked_attention(q, k, v, scale, mask=None, sinks=None):
    if isinstance(mask, str):
        mask = np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], dtype=bool)
    if mask is not None and mask.dtype == bool:
        mask = np.where(mask, 0, -np.inf)
    return attention(
        q, k, v, scale, 0 if mask is None else mask, -np.inf if sinks is None else sinks
    )


def lu(a, packed):
    """For matrices that need no pivoting."""
    a, least = a.copy(), min(a.shape[-2:])
    for j in range(least):
        a[..., j + 1 :, j] /= a[..., j, j, None]
        a[..., j + 1 :, j + 1 :] -= a[..., j + 1 :, j, None] * a[..., j, None, j + 1 :]
    lower = np.tril(a[..., :least], -1) + np.eye(a.shape[-2], least)
    return a if packed else (lower, np.triu(a[..., :least, :]))


def stft(x, size, hop):
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(size // 2, size // 2)], "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size, -1)[..., ::hop, :]
    return np.fft.rfft(frames).swapaxes(-1, -2)


def istft(spectra, size, hop):
    count = spectra.shape[-1]
    total = np.zeros((len(spectra), (count - 1) * hop + size))
    uses = np.zeros(total.shape[-1])
    for frame in range(count):
        total[:, frame * hop :][:, :size] += np.fft.irfft(spectra[..., frame], size)
        uses[frame * hop :][:size] += 1
    return (total / uses)[:, size // 2 : -size // 2]


def gated_delta_update(q, k, v, decay, rate, state=None, mask=None):
    batch, _, heads, size = v.shape
    state = np.zeros((batch, heads, size, k.shape[-1])) if state is None else state.copy()
    outputs, group = np.zeros(v.shape), heads // k.shape[2]
    for b, t, h in np.ndindex(rate.shape):
        if mask is None or mask[b, t]:
            decayed, key = state[b, h] * decay[b, t, h], k[b, t, h // group]
            state[b, h] = decayed + rate[b, t, h] * np.outer(v[b, t, h] - decayed @ key, key)
            outputs[b, t, h] = state[b, h] @ q[b, t, h // group]
    return outputs, state


def gated_linear_attention(q, k, v, decay):
    state, outputs = np.zeros((len(v), *v.shape[2:], k.shape[-1])), np.zeros(v.shape)
    for t in range(v.shape[1]):
        state = decay[:, t, :, None, None] * state + v[:, t, :, :, None] * k[:, t, :, None]
        outputs[:, t] = (state * q[:, t, :, None]).sum(-1)
    return outputs, state


def state_space_scan(x, dt, a, b, c):
    return gated_linear_attention(c, b, dt[..., None] * x, np.exp(dt * a))
