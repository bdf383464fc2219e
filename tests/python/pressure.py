"""Measuring peaks, and setting limits above what is in use."""

import contextlib

import ferrule
import ferrule.core as mx
import ferrule.nn as nn
from ferrule import memory

MIB = 1 << 20


def settle():
    """Returns what is in use, which is also the peak now. Tests use the fixture `no_garbage`."""
    mx.synchronize()
    memory.reset_peak_memory()
    return memory.active_memory()


def unit():
    """How many times larger arrays must be, for the device's granules to weigh as little."""
    return 1 if mx.default_device() == mx.cpu else 8 if not mx.metal.is_available() else 2


def peak_of(*arrays):
    """Of evaluating them, above what is in use."""
    before = settle()
    mx.eval(arrays)
    return memory.peak_memory() - before


def room(size_bytes):
    settle()
    memory.clear_cache()
    return memory.limit(memory.active_memory() + memory.stats().fragmented + int(size_bytes))


@contextlib.contextmanager
def counting():
    """Gives a dict that is filled with how far each counter has risen."""
    rises, before = {}, ferrule.counters()
    yield rises
    names = (
        "bytes_fetched",
        "bytes_spilled",
        "evals_fitted",
        "plans_built",
        "executable_hits",
        "stages",
        "dispatches",
        "executable_hits",
        "host_matmuls",
    )
    for name in names:
        rises[name] = getattr(ferrule.counters(), name) - getattr(before, name)


class Transformer(nn.Module):
    def __init__(self, layers, width, vocabulary):
        super().__init__()
        mx.random.seed(0)
        self.table = nn.Embedding(vocabulary, width)
        self.blocks = [nn.TransformerEncoderLayer(width, 2) for _ in range(layers)]
        self.vocabulary = vocabulary
        mx.eval(self.parameters())

    def loss(self, tokens):
        x = self.table(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, "causal")
        return nn.losses.cross_entropy(self.table.as_linear(x), tokens[:, 1:], reduction="mean")

    def step(self, batch, length):
        """The lazy loss and gradients."""
        tokens = mx.random.randint(0, self.vocabulary, (batch, length + 1), key=mx.random.key(1))
        mx.eval(tokens)
        return nn.value_and_grad(self, self.loss)(tokens)
