"""The values and the derivatives of the collectives, against NumPy and mathematics."""

import copy
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from checking import assert_close, assert_refused, drawn, of_all

import ferrule
import ferrule.core as mx
from ferrule.core import distributed as d

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]


def sample(name, shape, rank):
    """Integers over their whole range, and floats whose sums are exact, with the special ones."""
    rng = np.random.default_rng([1, rank])
    if name in INTEGERS:
        return rng.integers(np.iinfo(name).min, np.iinfo(name).max, shape, name, endpoint=True)
    x = rng.integers(-30, 30, shape) / 4
    if name == "bool_":
        return x > 0
    if name == "complex64":
        return (x // 4 + 1j * rng.integers(-9, 9, shape)).astype(name)
    x[rank, :3] = np.nan, np.inf, -np.inf
    return x.astype(name.replace("bfloat16", "float32"))


def assert_same(got, expected, dtype):
    assert (got.dtype, got.shape) == (dtype, expected.shape)
    np.testing.assert_array_equal(got.astype(mx.float32) if dtype == mx.bfloat16 else got, expected)


def passed_on(x, group):
    """What the rank before has, round a ring."""
    rank, size = group.rank(), group.size()
    sent = d.send(x, (rank + 1) % size, group=group)
    received = d.recv(x.shape, x.dtype, (rank - 1) % size, group=group)
    mx.eval((sent, received) if rank == 0 else (received, sent))
    assert mx.array_equal(sent, x, equal_nan=True)
    return received


def compare_all(name, shape, group):
    rank, size, dtype = group.rank(), group.size(), getattr(mx, name)
    every = np.stack([sample(name, shape, other) for other in range(size)])
    x = mx.array(every[rank], dtype)
    total = every.sum(0, dtype=every.dtype)
    assert_same(d.all_sum(x, group=group), total, dtype)
    assert_same(d.all_max(x, group=group), every.max(0), dtype)
    assert_same(d.all_min(x, group=group), every.min(0), dtype)
    assert_same(d.all_gather(x, group=group), np.concatenate(every), dtype)
    assert_same(d.sum_scatter(x, group=group), np.split(total, size)[rank], dtype)
    bucketed = d._all_sum_in_buckets([x, x[:0], x[1], x.T], x.nbytes, group=group)
    for got, expected in zip(bucketed, (total, total[:0], total[1], total.T), strict=True):
        assert_same(got, expected, dtype)
    if size > 1:
        assert_same(passed_on(x, group), every[rank - 1], dtype)


def check_integers(world):
    for name in INTEGERS:
        compare_all(name, (12, 37), world)


def check_floats(world):
    for name in FLOATS:
        compare_all(name, (12, 37), world)


def check_bools_and_complex_numbers(world):
    for name in ("bool_", "complex64"):
        compare_all(name, (12, 37), world)


def check_arrays_of_several_pieces(world):
    compare_all("int64", (2 * world.size(), 270_001), world)
    compare_all("bfloat16", (2 * world.size(), 9001), world)  # One piece, but too much to poll.


def check_views_numbers_and_empty_arrays(world):
    rank, size = world.rank(), world.size()
    every = of_all((5, 7), world)
    x = mx.array(every[rank])
    assert_close(d.all_sum(x.T[::-2]), every.sum(0).T[::-2])
    assert_close(d.all_gather(x[1:3]), every[:, 1:3].reshape(-1, 7))
    assert_close(d.all_max(mx.broadcast_to(x[0], (2, 7))), every.max(0)[[0, 0]])
    assert_close(d.all_sum(x, stream=mx.cpu), every.sum(0))
    assert d.all_sum(1).item() == size and d.all_min(rank + 0.5).item() == 0.5
    assert d.all_gather(mx.array(rank)).tolist() == list(range(size))
    assert d.all_gather(mx.zeros((2, 0))).shape == (2 * size, 0)
    assert d.sum_scatter(mx.zeros((2 * size, 0))).shape == (2, 0)
    assert d.all_max(mx.zeros((0,))).shape == (0,)


def check_split(world):
    rank, size = world.rank(), world.size()
    alike = [other for other in range(size) if other % 2 == rank % 2]
    half = world.split(rank % 2)
    assert (half.rank(), half.size()) == (rank // 2, len(alike))
    assert d.all_gather(mx.array([rank]), group=copy.deepcopy(half)).tolist() == alike
    backwards = half.split(7, size - rank)
    assert d.all_gather(mx.array([rank]), group=backwards).tolist() == alike[::-1]
    compare_all("float16", (12, 5), half)
    assert (d.init().rank(), d.init().size()) == (rank, size)


def check_bad_arguments(world):
    assert_refused(lambda: world.split(-1), "negative")
    if world.size() > 1:
        assert_refused(lambda: d.sum_scatter(mx.ones(world.size() + 1)), "does not divide")
        assert_refused(lambda: d.sum_scatter(mx.array(1)), "does not divide")
        assert_refused(lambda: d.send(mx.ones(2), world.size()), "there is no rank")
        assert_refused(lambda: d.recv_like(mx.ones(2), world.rank()), "itself")
        assert_refused(lambda: d.recv((-1,), mx.int8, 0), "recv")


def check_derivatives(world):
    rank, size = world.rank(), world.size()
    xs, ts = of_all((12, 3), world), of_all((12, 3), world, seed=1)
    xs[:, 0] = xs[0, 0]  # Ties.
    shared, gathered = drawn((12, 3), 0, seed=2), drawn((12 * size, 3), 0, seed=3)
    highest, lowest = ((xs == e) / (xs == e).sum(0) for e in (xs.max(0), xs.min(0)))
    cases = [  # The op, its tangent, a cotangent, and what that gives.
        (d.all_sum, ts.sum(0), shared, shared),
        (d.all_max, (highest * ts).sum(0), shared, highest[rank] * shared),
        (d.all_min, (lowest * ts).sum(0), shared, lowest[rank] * shared),
        (d.all_gather, np.concatenate(ts), gathered, np.split(gathered, size)[rank]),
        (d.sum_scatter, np.split(ts.sum(0), size)[rank], np.split(shared, size)[rank], shared),
        (d._sum_gradients, ts[rank], ts[rank], ts.sum(0)),
        (lambda x: d._all_sum_in_buckets([x, 2 * x], 0)[0], ts.sum(0), shared, shared),
    ]
    x, t = mx.array(xs[rank]), mx.array(ts[rank])
    for op, tangent, cotangent, gradient in cases:
        for function in (op, mx.compile(op), mx.checkpoint(op)):
            assert_close(mx.jvp(function, [x], [t])[1][0], tangent)
            assert_close(mx.vjp(function, [x], [mx.array(cotangent)])[1][0], gradient)
        one_by_one = mx.stack([op(x), op(t)])
        assert_close(mx.vmap(op, in_axes=1)(mx.stack([x, t], 1)), one_by_one)


def check_second_derivatives(world):
    xs, vs = of_all(4, world), of_all(4, world, seed=1)
    x, v = mx.array(xs[world.rank()]), mx.array(vs[world.rank()])
    first = mx.grad(lambda x: (d.all_sum(x) ** 3).sum())
    expected = 6 * xs.sum(0) * vs.sum(0)
    assert_close(mx.jvp(first, [x], [v])[1][0], expected, 1e-4)
    assert_close(mx.grad(lambda x: d.all_sum((first(x) * v).sum()))(x), expected, 1e-4)


def check_a_pipeline_and_its_derivatives(world):
    """Each rank multiplies by its own weights, and the last has the loss."""
    rank, last = world.rank(), world.size() - 1
    ws, ts = of_all(5, world), of_all(5, world, seed=1)

    def stage(w):
        h = w if rank == 0 else d.recv_like(w, rank - 1) * w
        return h if rank == last else d.send(h, rank + 1)

    w, t = mx.array(ws[rank]), mx.array(ts[rank])
    so_far = ws[: rank + 1].prod(0)
    gradient = mx.grad(lambda w: stage(w).sum() * (rank == last))
    for function in (gradient, mx.compile(gradient)):
        assert_close(function(w), ws.prod(0) / ws[rank])
    assert_close(mx.jvp(stage, [w], [t])[1][0], so_far * (ts / ws)[: rank + 1].sum(0), 1e-4)
    assert_close(mx.vmap(stage)(mx.stack([w, t])), [so_far, ts[: rank + 1].prod(0)])


def check_that_the_order_does_not_depend_on_the_plan(world):
    """Ranks differ in fusion, in what they hold, in the sizes they planned for, and in limit."""
    rank, size = world.rank(), world.size()

    def graph(lengths, exchange):
        sums = []
        for i, length in enumerate(lengths):
            x = mx.sin(mx.arange(length) * 0.0) + i
            for _ in range(i % 3):
                x = mx.cumsum(x) * 0 + i
            sums.append(exchange(x[:2000] * 1))
        return mx.stack(sums), sums

    previous = ferrule.set_fusion(rank != 1)
    mx.eval(graph([2000 * (1 + (i + rank) % 4) ** 3 for i in range(12)], d.all_sum)[0])
    total, held = graph([60_000] * 12, d.all_sum)
    del held[rank % 2 :: 2]
    room = 2**21 if rank == 0 and mx.default_device() == mx.cpu else 2**30
    mx.synchronize()
    limit = mx.set_memory_limit(mx.get_active_memory() + room)
    mx.eval(total)
    mx.set_memory_limit(limit)
    ferrule.set_fusion(previous)
    assert_close(total, np.broadcast_to(size * np.arange(12.0)[:, None], (12, 2000)))


def check_that_the_order_does_not_depend_on_a_fast_kernel(world):
    """Only rank 1 decomposes attention, which then reads its mask before its values."""
    previous = ferrule.set_fusion(world.rank() != 1)
    q, k, v, mask = (d.all_sum(mx.full((1, 1, 16, 16), x)) for x in (0.1, 0.2, 0.3, 0.4))
    result = np.array(mx.fast.scaled_dot_product_attention(q, k, v, scale=1, mask=mask))
    ferrule.set_fusion(previous)
    assert_close(result, np.full(v.shape, 0.3 * world.size()))


def check_that_a_bucket_travels_while_later_arrays_are_computed(world):
    """The others do not join in until rank 0 has computed what comes after the first bucket."""
    with tempfile.TemporaryDirectory() as own:
        name = mx.array(list(own.encode().ljust(1000)), mx.uint8)
        sign = Path(bytes(d.all_gather(name)[:1000].tolist()).decode().strip()) / "computed"
        # Each is large enough to be a stage of its own.
        first = mx.cumsum(mx.ones(1_100_000))
        later = mx.cumsum(first * 0 + 1)
        sums = d._all_sum_in_buckets([first, later], 0)
        # With FERRULE_DEBUG the ranks meet before a bucket starts. A GPU's results wait for it.
        is_free = mx.default_device() == mx.cpu and os.environ.get("FERRULE_DEBUG") != "1"
        if world.rank() == 0 and is_free:
            mx.async_eval(sums)
            mx.eval(later)
        if world.rank() == 0:
            sign.touch()
        while not sign.exists():
            time.sleep(0.005)
        for total in sums:
            assert_close(total, world.size() * np.arange(1, 1_100_001))
        mx.eval(d.all_sum(0))
