"""The language of a graph's steps: Python expressions that NumPy and ferrule both evaluate.

`xp` is the library. The functions here cover what the two spell differently. Dtypes go by name.
"""

import functools
import math
import random

import numpy as np

import ferrule.core as mx

# The bits of each float's significand.
PRECISION = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}


def is_numpy(x):
    return isinstance(x, np.ndarray | np.generic)


def put(x, index, value):
    x = np.array(x) if is_numpy(x) else x[...]
    x[index] = value
    return x


def scatter(x, index, name, value):
    if not is_numpy(x):
        return getattr(x.at[index], name)(value)
    x = np.array(x)
    getattr(np, name).at(x, index, value)
    return x


def scan(x, name, axis, reverse, inclusive):
    if not is_numpy(x):
        return getattr(mx, name)(x, axis=axis, reverse=reverse, inclusive=inclusive)
    x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    y = {"cumsum": np.add, "cummax": np.maximum, "cummin": np.minimum}[name].accumulate(x)
    if not inclusive:
        y = np.concatenate([np.zeros_like(y[:1]), y[:-1]])
    return np.moveaxis(y[:: -1 if reverse else 1], 0, axis)


def argsort(x, axis):
    return np.argsort(x, axis, kind="stable") if is_numpy(x) else mx.argsort(x, axis)


def softmax(x, axis):
    if not is_numpy(x):
        return mx.softmax(x, axis=axis)
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def rms_norm(x):
    if not is_numpy(x):
        return mx.fast.rms_norm(x, None, 1.0)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1)


def attention(q, k, v):
    scale = 1 / max(q.shape[-1], 1)
    if is_numpy(q):
        return softmax(q @ k.swapaxes(-1, -2) * scale, -1) @ v
    return mx.fast.scaled_dot_product_attention(q[None], k[None], v[None], scale=scale)[0]


def written_attention(q, k, v, bias, form):
    """Out of basic ops, in one of the many ways that the seed `form` chooses from."""
    rng, xp = random.Random(form), np if is_numpy(q) else mx
    scale, dtype = 1 / max(q.shape[-1], 1), q.dtype
    keys = xp.arange(k.shape[-2])
    far = xp.arange(q.shape[-2])[:, None] - keys
    fill = rng.choice([-math.inf, -3e4])
    hides = (far < 0) | ((far >= rng.choice([2, 40])) & (keys > 0))
    steps = [
        lambda s: s + bias,
        lambda s: xp.where(hides, fill, s),
        lambda s: s + xp.where(far >= 0, 0.0, fill).astype(s.dtype),
        lambda s: s - xp.minimum(xp.abs(far), 8).astype(s.dtype) * 0.125,
        lambda s: 2 * xp.tanh(s / 2),
        lambda s: s * 0.5,
    ]
    if rng.random() < 0.5:
        s = (q * scale) @ k.swapaxes(-1, -2)
    else:
        s = xp.einsum("...kd,...qd->...qk", k, q) * scale
    if rng.random() < 0.5 and xp is mx and dtype.size == 2:
        s = s.astype(mx.float32)
    for step in rng.sample(steps, rng.randrange(5)):
        s = step(s)
    if rng.random() < 0.5:
        return softmax(s, -1).astype(dtype) @ v
    e = xp.exp(s - s.max(-1, keepdims=True))
    return xp.einsum("...qk,...kd->...qd", (e / e.sum(-1, keepdims=True)).astype(dtype), v)


def conv(x, w):
    if not is_numpy(x):
        return mx.conv1d(x, w, padding=1)
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)])
    return sum(padded[:, tap : tap + x.shape[1]] @ w[:, tap].T for tap in range(3))


def cast(x, dtype):
    return rounded(x, dtype) if is_numpy(x) else x.astype(getattr(mx, dtype))


HELPERS = {f.__name__: f for f in (put, scatter, scan, argsort, softmax, rms_norm, attention, conv)}
HELPERS |= {"written_attention": written_attention, "cast": cast, "s_": np.s_, "prod": math.prod}


@functools.lru_cache(1024)
def compiled(text):
    return compile(text, "<graph>", "eval")


def dtype_name(array):
    return str(array.dtype).split(".")[-1].replace("bool", "bool_")


def rounded(x, dtype):
    """`x` as `dtype` holds it. NumPy's side keeps all floats as float64."""
    x = np.asarray(x)
    if dtype == "bfloat16":
        bits = x.astype(np.float32).view(np.uint32)
        bits = np.where(np.isnan(x), np.uint32(0x7FC00000), bits)
        bits = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)
        return np.asarray(bits).view(np.float32).astype(np.float64)
    if dtype in PRECISION:
        return x.astype(dtype).astype(np.float64)
    if x.dtype.kind == "f" and dtype != "bool_":
        low, high = (getattr(np, dtype)(n) for n in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        return np.where(x >= high, high, np.where(x <= low, low, np.nan_to_num(x).astype(dtype)))
    return x.astype(getattr(np, dtype))


def to_ferrule(x, dtype):
    if dtype == "bfloat16":
        return mx.array(x.astype(np.float32)).astype(mx.bfloat16)
    return mx.array(x.astype(getattr(np, dtype)), dtype=getattr(mx, dtype))


def to_numpy(array):
    return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)
