"""The programs of networks.py, in eager PyTorch."""

# PyTorch is not installed for development, so mypy does not know its classes.
# mypy: allow-subclassing-any

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import network_cases as cases
from network_cases import Cases, Floats, Round

Tensor = Any


def use_device(case: Cases) -> None:
    torch.backends.cudnn.benchmark = True


def _tensor(values: Any, case: Cases) -> Tensor:
    return torch.from_numpy(values).to("cuda" if case.gpu else "cpu")


def _build(kind: Any, case: Cases) -> Any:
    with torch.device("cuda" if case.gpu else "cpu"):
        model = kind()
    for name, x in model.named_parameters():
        last = x.data.permute(0, 2, 3, 1) if x.ndim == 4 else x.data
        last.copy_(_tensor(cases.parameter(name, tuple(last.shape)), case))
    return model.to(getattr(torch, case.dtype), memory_format=torch.channels_last)


def _floats(x: Tensor) -> Floats:
    return np.asarray(x.detach().float().cpu(), np.float32)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, self.stride, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        if self.stride > 1:
            self.conv3 = nn.Conv2d(inputs, outputs, 1, self.stride, bias=False)
            self.norm3 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        y += self.norm3(self.conv3(x)) if self.stride > 1 else x
        return y.relu_()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [width for width in cases.RESNET_WIDTHS for _ in range(2)]
        self.conv = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False)
        self.norm = nn.BatchNorm2d(widths[0])
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.blocks = nn.Sequential(*map(Residual, [widths[0], *widths], widths))
        self.head = nn.Linear(widths[-1], cases.CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.pool(self.norm(self.conv(x)).relu_())).mean((2, 3)))


def resnet(case: Cases) -> Round:
    model = _build(ResNet18, case)
    optimizer = torch.optim.SGD(
        model.parameters(), cases.LEARNING_RATE, cases.MOMENTUM, weight_decay=cases.WEIGHT_DECAY
    )
    images, labels = (_tensor(values, case) for values in case.images())
    images = images.to(getattr(torch, case.dtype)).permute(0, 3, 1, 2)

    def run(number: int) -> Floats:
        loss = functional.cross_entropy(model(images).float(), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return _floats(loss)

    return run


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for part in ("query", "key", "value", "out"):
            self.add_module(f"{part}_proj", nn.Linear(cases.WIDTH, cases.WIDTH))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        heads = [
            project(x).unflatten(-1, (cases.HEADS, -1)).transpose(1, 2)
            for project in (self.query_proj, self.key_proj, self.value_proj)
        ]
        mixed = functional.scaled_dot_product_attention(*heads, mask)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class BertLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = Attention()
        self.norm1 = nn.LayerNorm(cases.WIDTH, 1e-12)
        self.up = nn.Linear(cases.WIDTH, 4 * cases.WIDTH)
        self.down = nn.Linear(4 * cases.WIDTH, cases.WIDTH)
        self.norm2 = nn.LayerNorm(cases.WIDTH, 1e-12)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.norm1(x + self.attention(x, mask))
        return self.norm2(x + self.down(functional.gelu(self.up(x))))


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(cases.VOCABULARY, cases.WIDTH)
        self.positions = nn.Embedding(cases.POSITIONS, cases.WIDTH)
        self.norm = nn.LayerNorm(cases.WIDTH, 1e-12)
        self.layers = nn.ModuleList(BertLayer() for _ in range(cases.LAYERS))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != 0)[:, None, None]
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.norm(self.words(tokens) + self.positions(places))
        for layer in self.layers:
            x = layer(x, mask)
        return x


def bert(case: Cases) -> Round:
    model = _build(Bert, case)
    rounds = [case.sentences(number) for number in range(cases.ROUNDS)]

    def encode(tokens: Tensor) -> Floats:
        with torch.inference_mode():
            return _floats(model(tokens)[:, 0, :32])

    return lambda number: np.stack([encode(_tensor(tokens, case)) for tokens in rounds[number]])


def stencil(case: Cases) -> Round:
    before = now = _tensor(case.membrane(), case)

    def run(number: int) -> Floats:
        nonlocal before, now
        for _ in range(cases.STENCIL_STEPS):
            inner = now[1:-1, 1:-1]
            curvature = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * inner
            after = 2 * inner - before[1:-1, 1:-1] + cases.COURANT * curvature
            before, now = now, functional.pad(after, (1, 1, 1, 1))
        return _floats(now[100, :256])

    return run


def nbody(case: Cases) -> Round:
    positions, velocities, masses = (_tensor(values, case) for values in case.bodies())

    def run(number: int) -> Floats:
        nonlocal positions, velocities
        for _ in range(cases.NBODY_STEPS):
            apart = positions[None] - positions[:, None]
            inverse = torch.rsqrt((apart * apart).sum(-1) + cases.SOFTENING)
            pull = (apart * (masses * inverse**3)[..., None]).sum(1)
            velocities = velocities + cases.TIME_STEP * pull
            positions = positions + cases.TIME_STEP * velocities
        return _floats(velocities[:64])

    return run
