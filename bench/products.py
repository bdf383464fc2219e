"""Times matrix products of seeded random shapes, layouts and dtypes against eager PyTorch.

    products.py --device gpu [--count 300] [--seed 0]

Times are wall clock from the call to the finished result, the least of some repeats. The two sides
get the same inputs, and their results must agree. It lists the worst products, and fails if one
takes more than --limit times PyTorch's time. PEER_PYTHON names another interpreter for PyTorch.
"""

import argparse
import json
import math
import random
import statistics
import subprocess
import sys
from dataclasses import dataclass

import frameworks
import peers
import yardstick

# The most multiply-adds of a product, and the most elements of its three arrays.
BOUNDS = {"cpu": (2e8, 4e6), "gpu": (2e11, 1e8)}
DTYPES = {
    "cpu": 5 * ["float32"] + ["bfloat16", "float16", "float64", "complex64"],
    "gpu": 4 * ["bfloat16"] + 3 * ["float32"] + ["float16", "float64", "complex64"],
}
LAYOUTS = 3 * ["rows"] + 3 * ["columns"] + ["sliced", "shared"]


@dataclass(frozen=True)
class Product:
    dtype: str
    batch: tuple[int, ...]
    m: int
    k: int
    n: int
    layouts: tuple[str, str]
    """A sliced operand has longer rows. A shared one lacks the batch's last axis."""

    def __str__(self) -> str:
        sizes = f"{self.batch or ''} {self.m} x {self.k} x {self.n}"
        return f"{self.dtype:10}{sizes:36}{', '.join(self.layouts):18}"


def draw_size(numbers: random.Random) -> int:
    size = int(2 ** numbers.choice([numbers.uniform(0, 12), numbers.uniform(5, 19)]))
    step = numbers.choice([1, 8, 64])
    return size if size < step else size // step * step


def draw_product(numbers: random.Random, device: str) -> Product:
    most_work, most_elements = BOUNDS[device]
    while True:
        axes = numbers.choice([0, 0, 0, 1, 2, 3])
        batch = tuple(int(2 ** numbers.uniform(1, 14 / axes)) for _ in range(axes))
        m, k, n = (draw_size(numbers) for _ in range(3))
        dtype, count = numbers.choice(DTYPES[device]), math.prod(batch)
        work = count * m * k * n * (1 if "16" in dtype and device == "gpu" else 8)
        if work <= most_work and count * (m * k + k * n + m * n) <= most_elements:
            layouts = numbers.choice(LAYOUTS), numbers.choice(LAYOUTS)
            return Product(dtype, batch, m, k, n, layouts)


class Operands:
    """Cuts them from one pool of values on the device."""

    def __init__(self, framework: frameworks.Framework) -> None:
        self.framework = framework
        self.pool = framework.randn((1_048_573,), framework.float32)

    def dense(self, shape: frameworks.Shape, dtype: str) -> frameworks.Array:
        xp, size = self.framework.xp, math.prod(shape)
        values = xp.tile(self.pool, (size // len(self.pool) + 2,))
        x = values[:size] + 1j * values[7 : size + 7] if dtype == "complex64" else values[:size] + 0
        x = self.framework.cast(x, getattr(xp, dtype)).reshape(shape)
        self.framework.finish(x)
        return x

    def operand(self, product: Product, side: int) -> frameworks.Array:
        rows, columns = (product.m, product.k) if side == 0 else (product.k, product.n)
        batch, layout = product.batch, product.layouts[side]
        if layout == "columns":
            return self.dense((*batch, columns, rows), product.dtype).swapaxes(-1, -2)
        if layout == "sliced":
            return self.dense((*batch, rows, columns + 8), product.dtype)[..., 8:]
        if layout == "shared" and batch:
            batch = (*batch[:-1], 1)
        return self.dense((*batch, rows, columns), product.dtype)


def draw_products(options: argparse.Namespace) -> list[Product]:
    numbers = random.Random(options.seed)
    return [draw_product(numbers, options.device) for _ in range(options.count)]


def measure(operands: Operands, product: Product) -> tuple[float, list[float]]:
    """Gives milliseconds, and a sample of the result."""
    framework = operands.framework
    a, b = operands.operand(product, 0), operands.operand(product, 1)
    sample = framework.sample(a @ b)[0]
    first = yardstick.once(framework, lambda: a @ b)
    repeats = max(5, min(30, int(3 / first)))
    return min(yardstick.once(framework, lambda: a @ b) for _ in range(repeats)), sample


def run_framework(name: str) -> list[tuple[float, list[float]]]:
    command = [peers.interpreter(name), *sys.argv, "--child", name]
    found: list[tuple[float, list[float]]] = json.loads(
        subprocess.check_output(command, env=peers.environment(name))
    )
    return found


def report(options: argparse.Namespace) -> str | None:
    rows, faults = [], []
    sides = draw_products(options), run_framework("ferrule"), run_framework("torch")
    for product, (ours, sample), (theirs, expected) in zip(*sides, strict=True):
        rows.append((ours / theirs, f"{product}{ours:10.3f}{theirs:10.3f}"))
        if not math.dist(sample, expected) <= 0.02 * math.hypot(*expected):
            faults.append(f"{' '.join(str(product).split())} differs")
    print(f"{'dtype':10}{'batch, m x k x n':36}{'layouts':18}{'ms':>10}{'PyTorch':>10}{'ratio':>7}")
    for ratio, line in sorted(rows, reverse=True)[: options.show]:
        print(f"{line}{ratio:7.2f}")
    mean = statistics.geometric_mean(ratio for ratio, _ in rows)
    print(f"{mean:.2f} of PyTorch's time, geometric mean of {len(rows)}")
    if slow := sum(ratio > options.limit for ratio, _ in rows):
        faults.append(f"{slow} take over {options.limit} times as long")
    return "; ".join(faults) or None


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=BOUNDS, default="cpu")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=1.3)
    parser.add_argument("--show", type=int, default=20, help="how many of the worst to list")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.child:
        return report(options)
    operands = Operands(frameworks.open_framework(options.child, options.device))
    print(json.dumps([measure(operands, product) for product in draw_products(options)]))
    return None


if __name__ == "__main__":
    sys.exit(main())
