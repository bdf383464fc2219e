"""The sizes, weights and inputs of networks.py, which are the same in every framework."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
# Runs the round of that number to its end, and gives a few of its results.
Round = Callable[[int], Floats]

NAMES = ("resnet", "bert", "stencil", "nbody")
# The first few make plans and graphs, and the median should not be among them.
ROUNDS = 15

CLASSES, RESNET_WIDTHS = 1000, (64, 128, 256, 512)
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.002, 0.9, 1e-4
VOCABULARY, POSITIONS, LAYERS, WIDTH, HEADS = 30522, 512, 12, 768, 12
STENCIL_STEPS, COURANT = 10, 0.2
NBODY_STEPS, TIME_STEP, SOFTENING = 4, 0.05, 0.01

# Of a prime length, so that no two rows are alike.
_POOL = np.random.default_rng(0).standard_normal(1_048_573, np.float32)


def normal(name: str, shape: tuple[int, ...], scale: float = 1.0) -> Floats:
    start = zlib.crc32(name.encode()) % _POOL.size
    values = _POOL.take(np.arange(start, start + min(math.prod(shape), _POOL.size)), mode="wrap")
    return np.resize(values * np.float32(scale), shape)


def parameter(name: str, shape: tuple[int, ...]) -> Floats:
    """Filters have their channels last."""
    if len(shape) > 1:
        return normal(name, shape, math.prod(shape[1:]) ** -0.5)
    return normal(name, shape, 0.1) + np.float32(name.endswith("weight"))


@dataclass
class Cases:
    """`dtype` is the networks'. The simulations are in float32."""

    gpu: bool
    dtype: str

    def images(self) -> tuple[Floats, NDArray[np.int64]]:
        batch, side = (128, 224) if self.gpu else (16, 128)
        labels = np.random.default_rng(0).integers(0, CLASSES, batch)
        return normal("images", (batch, side, side, 3)), labels

    def sentences(self, number: int) -> list[NDArray[np.int64]]:
        """The batches of one round, padded with token 0. No length comes in two rounds."""
        batch, lengths = (32, (61, 130, 247, 384)) if self.gpu else (2, (20, 61, 120))
        rng = np.random.default_rng(number)
        batches = []
        for length in lengths:
            tokens = rng.integers(1, VOCABULARY, (batch, length + number))
            ends = rng.integers(length // 2, length + number, (batch, 1), endpoint=True)
            batches.append(tokens * (np.arange(length + number) < ends))
        return batches

    def membrane(self) -> Floats:
        side = 4096 if self.gpu else 1024
        return normal("membrane", (side, side))

    def bodies(self) -> tuple[Floats, Floats, Floats]:
        """Positions, velocities and masses."""
        count = 8192 if self.gpu else 1024
        masses = np.abs(normal("masses", (count,), 1 / count))
        return normal("positions", (count, 3)), normal("velocities", (count, 3), 0.1), masses
