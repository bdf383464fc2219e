"""Every collective on more than 2^31 elements, on 2 ranks. Each needs about 7 GB."""

import ferrule.core as mx
from ferrule.core import distributed as d

ROWS, COLUMNS = 2**16 + 2, 2**15
rank = d.init(strict=True).rank()


def pattern(of_rank):
    """Its periods are primes, so that a piece in the wrong place shows."""
    down, across = (mx.arange(ROWS) % 59).astype(mx.uint8), mx.arange(COLUMNS) % 61
    return down[:, None] * (1 + of_rank) + across.astype(mx.uint8) * (2 - of_rank)


def check(name, got, *expected):
    parts = zip(mx.split(got, len(expected)), expected, strict=True)
    assert mx.stack([mx.array_equal(*pair) for pair in parts]).all().item(), name


check("all_sum", d.all_sum(pattern(rank)), pattern(0) + pattern(1))
check("all_max", d.all_max(pattern(rank)), mx.maximum(pattern(0), pattern(1)))
check("all_min", d.all_min(pattern(rank)), mx.minimum(pattern(0), pattern(1)))
check("all_gather", d.all_gather(pattern(rank)), pattern(0), pattern(1))
check("sum_scatter", d.sum_scatter(pattern(rank)), mx.split(pattern(0) + pattern(1), 2)[rank])
check("send", d.recv((ROWS, COLUMNS), mx.uint8, 0) if rank else d.send(pattern(0), 1), pattern(0))
