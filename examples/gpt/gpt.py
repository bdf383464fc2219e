"""A small GPT over bytes, and what one step of training it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

import ferrule.core as mx
from ferrule import nn, optimizers

VOCABULARY = 256
WARM_UP_STEPS = 20
WEIGHT_DECAY = 0.1
MOST_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Settings:
    """All that decides a run's curve, apart from its text."""

    layers: int = 4
    width: int = 128
    heads: int = 4
    context: int = 128
    batch: int = 16
    learning_rate: float = 1e-3
    seed: int = 0


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = nn.MultiHeadAttention(width, heads)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def __call__(self, x: mx.array) -> mx.array:
        y = self.attention_norm(x)
        x = x + self.attention(y, y, y, mask="causal")
        return mx.add(x, self.perceptron(x))


class Gpt(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        mx.random.seed(settings.seed)
        self.tokens = nn.Embedding(VOCABULARY, settings.width)
        self.positions = nn.Embedding(settings.context, settings.width)
        self.blocks = [Block(settings.width, settings.heads) for _ in range(settings.layers)]
        self.norm = nn.LayerNorm(settings.width)

    def __call__(self, tokens: mx.array) -> mx.array:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.tokens.as_linear(self.norm(x))


def batch_of(text: bytes, settings: Settings, step: int) -> npt.NDArray[np.int32]:
    """It depends only on the step, so that a resumed run gets what an unbroken one would."""
    rng = np.random.default_rng([settings.seed, step])
    starts = rng.integers(0, len(text) - settings.context, (settings.batch, 1))
    windows = np.frombuffer(text, np.uint8)[starts + np.arange(settings.context + 1)]
    return np.asarray(windows, np.int32)


def optimizer_for(model: Gpt, settings: Settings) -> optimizers.Optimizer:
    rate = optimizers.linear_schedule(0, settings.learning_rate, WARM_UP_STEPS)
    optimizer = optimizers.AdamW(rate, weight_decay=WEIGHT_DECAY, bias_correction=True)
    optimizer.init(model.trainable_parameters())
    return optimizer


def stepper(
    model: Gpt, optimizer: optimizers.Optimizer, group: mx.distributed.Group | None = None
) -> Callable[[mx.array], float]:
    """A function that trains on one batch, and gives its loss.

    Several processes each give the same batch, and each works on its own rows of it.
    """
    group = group or mx.distributed.init()

    def loss_of(tokens: mx.array) -> mx.array:
        return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

    def update(tokens: mx.array) -> Any:
        own_rows = mx.split(tokens, group.size())[group.rank()]
        loss, gradients = nn.average_gradients(nn.value_and_grad(model, loss_of)(own_rows), group)
        optimizer.update(model, optimizers.clip_grad_norm(gradients, MOST_GRADIENT_NORM)[0])
        return loss

    # The kernels are the same without `compile`. It saves running `update` in Python again.
    state = [model.state, optimizer.state]
    compiled = mx.compile(update, inputs=state, outputs=state)

    def step(tokens: mx.array) -> float:
        loss = compiled(tokens)
        mx.eval(loss, state)
        return float(loss)

    return step


def sample(model: Gpt, start: bytes, count: int, context: int) -> bytes:
    tokens = list(start)
    for _ in range(count):
        logits = model(mx.array([tokens[-context:]]))[0, -1]
        tokens.append(int(mx.random.categorical(logits / 0.7)))
    return bytes(tokens)
