"""Every collective on more than 2^31 elements, on 2 ranks. Each needs about 7 GB."""

import numpy as np

import ferrule.core as mx
from ferrule.core import distributed as d

# A row's length has an odd factor, so that a piece in the wrong place shows.
ROWS, COLUMNS = 1112, 59 * 2**15
first, second = both = np.random.default_rng(0).integers(0, 256, (2, COLUMNS), np.uint8)
rank = d.init(strict=True).rank()


def words(row):
    return mx.array(row.view(np.int64))


def own():
    return mx.contiguous(mx.broadcast_to(words(both[rank]), (ROWS, COLUMNS // 8))).view(mx.uint8)


def check(name, got, rows, *expected):
    assert got.shape == (rows, COLUMNS), name
    for part, row in zip(mx.split(got.view(mx.int64), len(expected)), expected, strict=True):
        assert (part == words(row)).all().item(), name


check("all_sum", d.all_sum(own()), ROWS, first + second)
check("all_max", d.all_max(own()), ROWS, both.max(0))
check("all_min", d.all_min(own()), ROWS, both.min(0))
check("all_gather", d.all_gather(own()), 2 * ROWS, first, second)
check("sum_scatter", d.sum_scatter(own()), ROWS // 2, first + second)
check("send", d.recv((ROWS, COLUMNS), mx.uint8, 0) if rank else d.send(own(), 1), ROWS, first)
