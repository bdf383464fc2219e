"""The programs of networks.py, in ferrule."""

import numpy as np

import ferrule.core as mx
import ferrule.nn as nn
import ferrule.optimizers as optim
import network_cases as cases
from ferrule.utils import tree_flatten
from network_cases import Cases, Floats, Round


def use_device(case: Cases) -> None:
    mx.set_default_device(mx.gpu if case.gpu else mx.cpu)


def _load(model: nn.Module, case: Cases) -> None:
    named = dict(tree_flatten(model.trainable_parameters()))
    weights = [(name, mx.array(cases.parameter(name, x.shape))) for name, x in named.items()]
    model.load_weights(weights, strict=False)
    model.set_dtype(getattr(mx, case.dtype))
    mx.eval(model.parameters())


def _floats(x: mx.array) -> Floats:
    return np.array(x.astype(mx.float32))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm1 = nn.BatchNorm(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm(outputs)
        if stride > 1:
            self.conv3 = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.norm3 = nn.BatchNorm(outputs)

    def __call__(self, x: mx.array) -> mx.array:
        y = self.norm2(self.conv2(nn.relu(self.norm1(self.conv1(x)))))
        return nn.relu(y + (self.norm3(self.conv3(x)) if "conv3" in self else x))


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [width for width in cases.RESNET_WIDTHS for _ in range(2)]
        self.conv = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False)
        self.norm = nn.BatchNorm(widths[0])
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.blocks = list(map(Residual, [widths[0], *widths], widths))
        self.head = nn.Linear(widths[-1], cases.CLASSES)

    def __call__(self, x: mx.array) -> mx.array:
        x = self.pool(nn.relu(self.norm(self.conv(x))))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


def resnet(case: Cases) -> Round:
    model = ResNet18()
    _load(model, case)
    optimizer = optim.SGD(cases.LEARNING_RATE, cases.MOMENTUM, cases.WEIGHT_DECAY)
    pixels, classes = case.images()
    images, labels = mx.array(pixels).astype(getattr(mx, case.dtype)), mx.array(classes)
    mx.eval(images)

    def loss_of(images: mx.array, labels: mx.array) -> mx.array:
        return nn.losses.cross_entropy(model(images).astype(mx.float32), labels, reduction="mean")

    loss_and_gradients = nn.value_and_grad(model, loss_of)

    def run(number: int) -> Floats:
        loss, gradients = loss_and_gradients(images, labels)
        optimizer.update(model, gradients)
        mx.eval(loss, model.parameters(), optimizer.state)
        return _floats(loss)

    return run


class BertLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiHeadAttention(cases.WIDTH, cases.HEADS, bias=True)
        self.norm1 = nn.LayerNorm(cases.WIDTH, 1e-12)
        self.up = nn.Linear(cases.WIDTH, 4 * cases.WIDTH)
        self.down = nn.Linear(4 * cases.WIDTH, cases.WIDTH)
        self.norm2 = nn.LayerNorm(cases.WIDTH, 1e-12)

    def __call__(self, x: mx.array, mask: mx.array) -> mx.array:
        x = self.norm1(x + self.attention(x, x, x, mask))
        return self.norm2(x + self.down(nn.gelu(self.up(x))))


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(cases.VOCABULARY, cases.WIDTH)
        self.positions = nn.Embedding(cases.POSITIONS, cases.WIDTH)
        self.norm = nn.LayerNorm(cases.WIDTH, 1e-12)
        self.layers = [BertLayer() for _ in range(cases.LAYERS)]

    def __call__(self, tokens: mx.array) -> mx.array:
        mask = (tokens != 0)[:, None, None]
        x = self.norm(self.words(tokens) + self.positions(mx.arange(tokens.shape[1])))
        for layer in self.layers:
            x = layer(x, mask)
        return x


def bert(case: Cases) -> Round:
    model = Bert()
    _load(model, case)
    rounds = [case.sentences(number) for number in range(cases.ROUNDS)]

    def encode(tokens: mx.array) -> Floats:
        states = model(tokens)
        mx.eval(states)
        return _floats(states[:, 0, :32])

    return lambda number: np.stack([encode(mx.array(tokens)) for tokens in rounds[number]])


def stencil(case: Cases) -> Round:
    before = now = mx.array(case.membrane())

    def run(number: int) -> Floats:
        nonlocal before, now
        for _ in range(cases.STENCIL_STEPS):
            inner = now[1:-1, 1:-1]
            curvature = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * inner
            after = 2 * inner - before[1:-1, 1:-1] + cases.COURANT * curvature
            before, now = now, mx.pad(after, 1)
        mx.eval(before, now)
        return _floats(now[100, :256])

    return run


def nbody(case: Cases) -> Round:
    positions, velocities, masses = map(mx.array, case.bodies())

    def run(number: int) -> Floats:
        nonlocal positions, velocities
        for _ in range(cases.NBODY_STEPS):
            apart = positions[None] - positions[:, None]
            inverse = mx.rsqrt((apart * apart).sum(-1) + cases.SOFTENING)
            pull = (apart * (masses * inverse**3)[..., None]).sum(1)
            velocities = velocities + cases.TIME_STEP * pull
            positions = positions + cases.TIME_STEP * velocities
        mx.eval(positions, velocities)
        return _floats(velocities[:64])

    return run
