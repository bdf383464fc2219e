"""Networks that fitting.py trains under limits."""

from collections.abc import Callable
from typing import Any

import ferrule.core as mx
from ferrule import nn, optimizers


class UNet(nn.Module):
    def __init__(self, width: int, depth: int, has_norms: bool) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            layers: list[nn.Module] = []
            for channels in (inputs, outputs):
                norm = [nn.BatchNorm(outputs)] if has_norms else []
                layers += [nn.Conv2d(channels, outputs, 3, padding=1), *norm, nn.ReLU()]
            return nn.Sequential(*layers)

        widths = [width << level for level in range(depth + 1)]
        self.down = list(map(block, [3, *widths], widths))
        self.widen = [nn.ConvTranspose2d(2 * each, each, 2, stride=2) for each in widths[-2::-1]]
        self.up = [block(2 * each, each) for each in widths[-2::-1]]
        self.head = nn.Conv2d(width, 1, 1)

    def __call__(self, x: mx.array) -> mx.array:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.MaxPool2d(2)(skips[-1])))
        x = skips.pop()
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(mx.concatenate([skips.pop(), widen(x)], -1))
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = [nn.LSTM(width, width) for _ in range(depth)]
        self.head = nn.Linear(width, 8)

    def __call__(self, x: mx.array) -> mx.array:
        for layer in self.layers:
            x = layer(x)[0]
        return self.head(x)


class ViT(nn.Module):
    def __init__(self, width: int, depth: int, patches: int) -> None:
        super().__init__()
        self.patch = nn.Conv2d(3, width, 8, stride=8)
        self.token = mx.random.normal((1, 1, width))
        self.places = mx.random.normal((patches + 1, width))
        heads = max(width // 64, 2)
        self.blocks = [
            nn.TransformerEncoderLayer(width, heads, activation=nn.gelu) for _ in range(depth)
        ]
        self.head = nn.Linear(width, 10)

    def __call__(self, x: mx.array) -> mx.array:
        x = self.patch(x).flatten(1, 2)
        token = mx.broadcast_to(self.token, (x.shape[0], 1, x.shape[2]))
        x = mx.concatenate([token, x], 1) + self.places
        for block in self.blocks:
            x = block(x, None)
        return self.head(x[:, 0])


class Training:
    """A model, its batch and AdamW."""

    def __init__(
        self, make: Callable[[], nn.Module], shape: tuple[int, ...], dtype: mx.Dtype = mx.float32
    ) -> None:
        mx.random.seed(0)
        self.model = make()
        self.model.set_dtype(dtype)
        self.batch = mx.random.normal(shape, dtype)
        self.optimizer = optimizers.AdamW(1e-4)
        self.optimizer.init(self.model.trainable_parameters())
        mx.eval(self.batch, self.model.state, self.optimizer.state)

    def gradients(self) -> Any:
        """With the loss."""

        def loss() -> mx.array:
            return mx.mean(mx.square(self.model(self.batch).astype(mx.float32) - 1))

        return nn.value_and_grad(self.model, loss)()

    def step(self) -> Any:
        """What to evaluate."""
        loss, gradients = self.gradients()
        self.optimizer.update(self.model, gradients)
        return loss, self.model.state, self.optimizer.state
