"""The ops of the sweep, in MLX's words and in PyTorch's, and their operands."""

from collections.abc import Callable
from typing import Any

import numpy as np

from frameworks import Array, Framework


class Operands:
    def __init__(self, framework: Framework, shape: tuple[int, int], is_torch: bool) -> None:
        rows, columns = shape
        rng = np.random.default_rng(0)

        def floats(*sizes: int) -> Array:
            return framework.floats(rng.standard_normal(sizes, np.float32))

        def image(*sizes: int) -> Array:
            """With its channels last in memory, which is PyTorch's faster layout too."""
            return floats(*sizes).movedim(-1, 1) if is_torch else floats(*sizes)

        self.x, self.y, self.row = floats(*shape), floats(*shape), floats(columns)
        self.size, self.mask = abs(self.x) + 0.5, self.x > 0
        self.z = self.x + self.y * 1j
        self.picks = framework.ints(rng.integers(0, rows, rows))
        self.places = framework.ints(rng.integers(0, columns, shape))
        self.batch = floats(rows // 8, columns // 64 + 47, columns // 64 + 47)
        side = rows // 128 + 24
        self.image = image(rows // 128, side, side, 64)
        self.filters, self.depthwise = image(64, 3, 3, 64), image(64, 3, 3, 1)
        self.sound, self.taps = image(4, columns, 80), image(128, 3, 80)
        if is_torch:
            framework.xp.backends.cudnn.allow_tf32 = False
        framework.finish(list(vars(self).values()))


Op = Callable[[Any, Operands], Array]


def _both(op: Op) -> tuple[Op, Op]:
    return op, op


def _convolve(torch: Any, name: str, *operands: Array, **options: int) -> Array:
    return getattr(torch.nn.functional, name)(*operands, **options).movedim(1, -1)


OPS: dict[str, tuple[Op, Op]] = {
    "add": _both(lambda m, o: o.x + o.y),
    "multiply_by_row": _both(lambda m, o: o.x * o.row),
    "compare": _both(lambda m, o: o.x > o.y),
    "where": _both(lambda m, o: m.where(o.mask, o.x, o.y)),
    "exp": _both(lambda m, o: m.exp(o.x)),
    "log": _both(lambda m, o: m.log(o.size)),
    "sin": _both(lambda m, o: m.sin(o.x)),
    "tanh": _both(lambda m, o: m.tanh(o.x)),
    "erf": _both(lambda m, o: m.erf(o.x)),
    "power": _both(lambda m, o: o.size**o.y),
    "cast": (lambda m, o: o.x.astype(m.bfloat16), lambda m, o: o.x.to(m.bfloat16)),
    "sum": _both(lambda m, o: o.size.sum()),
    "sum_rows": _both(lambda m, o: o.x.sum(1)),
    "sum_columns": _both(lambda m, o: o.x.sum(0)),
    "max_rows": (lambda m, o: o.x.max(1), lambda m, o: o.x.amax(1)),
    "argmax_rows": _both(lambda m, o: o.x.argmax(1)),
    "var_rows": _both(lambda m, o: o.x.var(1)),
    "softmax": _both(lambda m, o: m.softmax(o.x, 1)),
    "logsumexp": _both(lambda m, o: m.logsumexp(o.x, 1)),
    "norm": _both(lambda m, o: m.linalg.norm(o.x, None, 1)),
    "cumsum_rows": _both(lambda m, o: o.x.cumsum(1)),
    "cumsum_columns": _both(lambda m, o: o.x.cumsum(0)),
    "sort_rows": (lambda m, o: m.sort(o.x), lambda m, o: m.sort(o.x).values),
    "argsort": (
        lambda m, o: m.argsort(o.x.flatten()),
        lambda m, o: m.argsort(o.x.flatten(), stable=True),
    ),
    "topk": (lambda m, o: m.topk(o.x, 8)[:, ::-1], lambda m, o: m.topk(o.x, 8).values),
    "transpose": (lambda m, o: m.contiguous(o.x.T), lambda m, o: o.x.T.contiguous()),
    "concatenate": _both(lambda m, o: m.concatenate([o.x, o.y], 1)),
    "pad": (lambda m, o: m.pad(o.x, 3), lambda m, o: m.nn.functional.pad(o.x, (3,) * 4)),
    "tril": _both(lambda m, o: m.tril(o.x)),
    "take_rows": _both(lambda m, o: o.x[o.picks]),
    "take_along_axis": (
        lambda m, o: m.take_along_axis(o.x, o.places, 1),
        lambda m, o: m.gather(o.x, 1, o.places),
    ),
    "add_at_rows": (
        lambda m, o: o.x.at[o.picks].add(o.y),
        lambda m, o: o.x.index_add(0, o.picks, o.y),
    ),
    "read_mask": _both(lambda m, o: o.x[o.mask]),
    "bincount": _both(lambda m, o: m.bincount(o.places.flatten())),
    "matmul": _both(lambda m, o: o.x @ o.y.T),
    "matvec": _both(lambda m, o: o.x @ o.row),
    "einsum": _both(lambda m, o: m.einsum("bij,bkj->bik", o.batch, o.batch)),
    "conv1d": (
        lambda m, o: m.conv1d(o.sound, o.taps),
        lambda m, o: _convolve(m, "conv1d", o.sound, o.taps),
    ),
    "conv2d": (
        lambda m, o: m.conv2d(o.image, o.filters, padding=1),
        lambda m, o: _convolve(m, "conv2d", o.image, o.filters, padding=1),
    ),
    "conv_depthwise": (
        lambda m, o: m.conv2d(o.image, o.depthwise, groups=64),
        lambda m, o: _convolve(m, "conv2d", o.image, o.depthwise, groups=64),
    ),
    "fft": _both(lambda m, o: m.fft.fft(o.z)),
    "rfft2": _both(lambda m, o: m.fft.rfft2(o.x)),
    "normal": (lambda m, o: m.random.normal(o.x.shape), lambda m, o: m.randn_like(o.x)),
}
# The two libraries draw different numbers.
UNCOMPARED = {"normal"}
