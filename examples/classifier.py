"""Trains a convolutional network to classify images.

    python examples/classifier.py [--data mnist.npz]

The file has x_train, y_train, x_test and y_test, as Keras's copy of MNIST does: images of bytes,
(N, H, W) or (N, H, W, C), and class numbers. Without one it draws noisy shapes.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import ferrule.core as mx
from ferrule import nn, optimizers

Examples = tuple[mx.array, mx.array]
BATCH = 64


def drawn_shapes(count: int, size: int = 20) -> Examples:
    """Discs, squares, diamonds and crosses, of any size and in any place."""
    centres = mx.random.uniform(7, size - 7, (2, count, 1, 1))
    radii = mx.random.uniform(4, 7, (count, 1, 1))
    y = mx.abs(mx.arange(size)[:, None] - centres[0]) / radii
    x = mx.abs(mx.arange(size) - centres[1]) / radii
    box = mx.maximum(x, y)
    distances = mx.stack([x * x + y * y, box, x + y, mx.maximum(box, 3 * mx.minimum(x, y))])
    labels = mx.random.randint(0, len(distances), (count,))
    images = (distances[labels, mx.arange(count)] < 1) + mx.random.normal((count, size, size)) / 5
    return images[..., None], labels


def from_file(path: Path, part: str) -> Examples:
    arrays: Any = mx.load(path)
    if not isinstance(arrays, dict) or not {f"x_{part}", f"y_{part}"} <= arrays.keys():
        raise ValueError(f"{path} must have arrays named x_{part} and y_{part}.")
    images = arrays[f"x_{part}"]
    return images.reshape(*images.shape[:3], -1) / 255, arrays[f"y_{part}"].flatten()


def network(channels: int, classes: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm(outputs),
            nn.ReLU(),
        ]

    return nn.Sequential(
        *stage(channels, 16),
        nn.MaxPool2d(2),
        *stage(16, 32),
        nn.MaxPool2d(2),
        *stage(32, 64),
        lambda x: x.mean((1, 2)),
        nn.Linear(64, classes),
    )


def accuracy(model: nn.Module, images: mx.array, labels: mx.array) -> float:
    model.eval()
    guesses = [model(images[i : i + BATCH]).argmax(-1) for i in range(0, len(images), BATCH)]
    return float(mx.equal(mx.concatenate(guesses), labels).mean())


def train(training: Examples, test: Examples, epochs: int) -> None:
    images, labels = training
    model = network(images.shape[-1], int(labels.max()) + 1)
    starts = range(0, len(images), BATCH)
    optimizer = optimizers.Adam(
        optimizers.cosine_decay(1e-2, epochs * len(starts)), bias_correction=True
    )
    loss_and_gradients = nn.value_and_grad(
        model, lambda x, y: nn.losses.cross_entropy(model(x), y, reduction="mean")
    )
    for epoch in range(1, epochs + 1):
        model.train()
        order = mx.random.permutation(len(images))
        total = 0.0
        for start in starts:
            chosen = order[start : start + BATCH]
            loss, gradients = loss_and_gradients(images[chosen], labels[chosen])
            optimizer.update(model, gradients)
            mx.eval(loss, model.state, optimizer.state)
            total += float(loss)
        print(
            f"epoch {epoch}: loss {total / len(starts):.3f}, accuracy {accuracy(model, *test):.3f}"
        )


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    mx.random.seed(0)
    try:
        if options.data:
            train(from_file(options.data, "train"), from_file(options.data, "test"), options.epochs)
        else:
            train(drawn_shapes(4096), drawn_shapes(512), options.epochs)
    except (ValueError, RuntimeError, MemoryError) as error:
        return str(error)
    return None


if __name__ == "__main__":
    sys.exit(main())
