"""scan, while_loop and cond."""

import io
import os
import signal
import threading

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from loop_bodies import BODIES, assert_close, in_python, normal

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]


def collatz(n):
    def turn(state):
        n, count = state
        return mx.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return mx.while_loop(lambda state: state[0] != 1, turn, (n, 0))[1]


def root(a):
    return mx.while_loop(lambda x: mx.abs(x * x - a) > 1e-5 * a, lambda x: (x + a / x) / 2, a)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize(("rows", "turns", "reverse"), [(3, 4, False), (1, 5, True)])
def test_a_scan_is_its_loop(name, rows, turns, reverse, fusion):
    first, sequence, step = BODIES[name](mx, rows, turns)
    want = in_python(np, *BODIES[name](np, rows, turns), reverse)
    assert_close(mx.scan(step, first, sequence, reverse=reverse), want)


@pytest.mark.parametrize("name", BODIES)
def test_a_scan_of_many_rows(name):
    first, sequence, step = BODIES[name](mx, 2051, 12)
    assert_close(mx.scan(step, first, sequence), in_python(np, *BODIES[name](np, 2051, 12)), 2e-3)


@pytest.mark.parametrize("name", sorted(set(BODIES) - {"agents"}))
@pytest.mark.parametrize("reverse", [False, True])
def test_the_derivatives_of_a_scan_are_those_of_its_loop(name, reverse):
    first, sequence, step = BODIES[name](mx, 3, 4)

    def loss(run):
        def of(first, sequence):
            results = ferrule.utils.tree_flatten(run(first, sequence))
            return sum(mx.sin(leaf).sum() for _, leaf in results)

        return of

    scanned = loss(lambda first, xs: mx.scan(step, first, xs, reverse=reverse))
    unrolled = loss(lambda first, xs: in_python(mx, first, xs, step, reverse))
    assert_close(*(mx.grad(f, (0, 1))(first, sequence) for f in (scanned, unrolled)), 1e-3)
    along = [
        mx.jvp(lambda xs, f=f: f(first, xs), [sequence], [mx.cos(sequence)])[1]
        for f in (scanned, unrolled)
    ]
    assert_close(*along, 1e-3)


def network(run, p, xs):
    def step(h, x):
        h = mx.tanh(h @ p["w"].T + p["table"][x] + p["b"]) * p["gain"]
        return h, (h @ p["w"]).sum(-1)

    last, rows = run(step, mx.zeros((3, 4)), xs)
    return mx.square(last).sum() + mx.sin(rows).sum()


def unrolled(step, first, xs):
    last, (rows,) = in_python(mx, first, xs, step)
    return last, rows


def test_gradients_of_what_a_scan_captures():
    shapes = {"w": (4, 4), "table": (5, 4), "b": (4,), "gain": ()}
    p = {name: normal(mx, i, *shape) / 2 for i, (name, shape) in enumerate(shapes.items())}
    xs = mx.array([[0, 1, 1], [4, 2, 0], [3, 3, 3]])
    first = [mx.grad(lambda p, run=run: network(run, p, xs)) for run in (mx.scan, unrolled)]
    assert_close(*(f(p) for f in first))
    assert_close(*(mx.grad(lambda p, f=f: mx.square(f(p)["w"]).sum())(p) for f in first), 2e-3)


def test_a_gradient_runs_a_scan_once_each_way_and_one_product_for_its_weights(tmp_path):
    def loss(w, u, xs):
        return mx.scan(lambda h, x: (mx.tanh(h @ w + x @ u), h), xs[0], xs)[1].sum()

    ones = mx.ones((4, 4))
    mx.export_to_dot(tmp_path / "g.dot", *mx.value_and_grad(loss)(ones, ones, mx.ones((9, 2, 4))))
    text = (tmp_path / "g.dot").read_text()
    assert (text.count("scan"), text.count("matmul")) == (2, 2)


def test_a_state_that_no_gradient_reaches_spoils_none():
    def f(x):
        return mx.scan(lambda s, _: ((s[0] * x, mx.sqrt(s[1] * x)), None), (x, 0.0), length=2)[0][0]

    assert mx.grad(f)(mx.array(2.0)).item() == 12


def test_a_long_scan_is_one_node():
    before = ferrule.counters().dispatches
    total, _ = mx.scan(lambda s, _: (s + 3, None), 0, length=1_000_001)
    assert total.item() == 3_000_003
    assert ferrule.counters().dispatches - before < 10


def test_rows_that_start_anywhere_in_a_vector():
    def run(xp, loop):
        def step(total, row):
            total = xp.sort(total + row[3:] - row[:-3].mean())
            return total, total[1:] + xp.fft.fft(row[4:]).real.astype(xp.float32) / 64

        return loop(step, normal(xp, 0, 4098)[1:], normal(xp, 1, 7, 4101)[:, 1:])

    assert_close(run(mx, mx.scan), run(np, lambda step, x, ys: in_python(np, x, ys, step)))


def test_scans_of_nothing():
    last, rows = mx.scan(lambda c, x: (c + x, x), mx.ones(2), mx.ones((0, 2)))
    assert (last.tolist(), rows.shape) == ([1, 1], (0, 2))
    (none, count), rows = mx.scan(
        lambda c, x: ((c[0] + x, c[1] + 1), x * 2), (mx.ones(0), 0), mx.ones((3, 0))
    )
    assert (none.shape, count.item(), rows.shape) == ((0,), 3, (3, 0))
    assert mx.scan(lambda c, x: (c, x + 1), None, mx.arange(3))[1].tolist() == [1, 2, 3]


def test_while_loops_and_branches(fusion):
    assert [collatz(mx.array(n)).item() for n in (1, 6, 7)] == [0, 8, 16]
    assert mx.vmap(collatz)(mx.array([1, 6, 7])).tolist() == [0, 8, 16]
    assert mx.vmap(mx.vmap(collatz))(mx.array([[1, 6], [7, 2]])).tolist() == [[0, 8], [16, 1]]
    assert mx.scan(lambda c, n: (c, collatz(n)), None, mx.array([6, 7]))[1].tolist() == [8, 16]
    assert mx.compile(collatz)(mx.array(7)).item() == 16


def test_a_while_loop_takes_trees_and_updates_in_place():
    def turn(state):
        state["squares"][state["i"]] = state["i"] ** 2
        return {"squares": state["squares"], "i": state["i"] + 1, "none": None}

    first = {"i": 0, "squares": mx.zeros(5, mx.int32), "none": None}
    last = mx.while_loop(lambda state: state["i"] < 4, turn, first)
    assert last["squares"].tolist() == [0, 1, 4, 9, 0]
    assert first["squares"].tolist() == [0] * 5


def test_loops_and_large_branches_within_a_while_loop():
    w = mx.eye(8) * 2

    def turn(state):
        x, i = state
        x = mx.cond(i % 2 == 0, lambda: mx.fft.ifft(mx.fft.fft(x @ w)).real, lambda: x + 1)
        inner = mx.while_loop(lambda s: s[1] < i, lambda s: (s[0] + 1, s[1] + 1), (x, 0))
        return inner[0], i + 1

    assert_close(mx.while_loop(lambda s: s[1] < 4, turn, (mx.ones(8), 0))[0], np.full(8, 14.0))


def test_the_derivatives_of_while_loop():
    assert_close(mx.jvp(root, [mx.array(4.0)], [mx.array(1.0)]), [[2.0], [0.25]])
    assert_close(mx.vmap(mx.jacfwd(root))(mx.array([4.0, 25.0])), [np.array([0.25, 0.1])])
    with pytest.raises(ValueError, match=r"while_loop.*scan"):
        mx.grad(root)(mx.array(4.0))


def test_the_derivatives_of_cond():
    def f(x, scale):
        return mx.cond(x > 0, lambda y: mx.sqrt(y) * scale, lambda y: y * y, x)

    xs, scale = mx.array([4.0, -3.0]), mx.array(2.0)
    assert [mx.grad(f)(x, scale).item() for x in xs] == [0.5, -6]
    assert [mx.jvp(f, [x, scale], [0 * x, 1 + 0 * x])[1][0].item() for x in xs] == [2, 0]
    assert mx.vmap(mx.grad(f), (0, None))(xs, scale).tolist() == [0.5, -6]
    assert mx.grad(lambda xs: mx.vmap(f, (0, None))(xs, scale).sum())(xs).tolist() == [0.5, -6]
    assert mx.vmap(f, (None, 0))(xs[0], mx.array([1.0, 3.0])).tolist() == [2, 6]


def test_only_the_chosen_branch_has_effects():
    table = mx.arange(3)

    def f(i):
        endless = lambda: mx.while_loop(lambda j: j != i - 1, lambda j: j + table[i], 0)  # noqa: E731
        return mx.cond(i == 1, endless, lambda: mx.cond(i < 3, lambda: table[i], lambda: -i))

    assert [f(mx.array(i)).item() for i in (0, 2, 7)] == [0, 2, -7]
    assert mx.vmap(f)(mx.array([0, 1, 7])).tolist() == [0, 0, -7]


def test_an_index_out_of_range_in_a_loop_raises():
    table = mx.arange(3)
    with pytest.raises(IndexError, match="scan: index 3"):
        mx.eval(mx.scan(lambda i, _: (i + 1, table[i]), 0, length=4))
    assert mx.scan(lambda i, _: (i + 1, table[i]), 0, length=3)[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_a_batch_of_scans(axes):
    def f(first, xs, w):
        return mx.scan(lambda s, x: ((s[0] * w + x, s[1] + 1), s[0] + s[1]), (first, 0), xs)

    arrays = normal(mx, 0, 2, 3), normal(mx, 1, 2, 4, 3), normal(mx, 2, 2, 3)
    items = [
        f(*(a[i if axis == 0 else 0] for a, axis in zip(arrays, axes, strict=True))) for i in (0, 1)
    ]
    given = (a if axis == 0 else a[0] for a, axis in zip(arrays, axes, strict=True))
    assert_close(mx.vmap(f, axes)(*given), ferrule.utils.tree_map(lambda *a: mx.stack(a), *items))


def test_every_turn_draws_other_numbers():
    def inner(carry, _):
        return carry, (mx.random.uniform(shape=(2,)), mx.random.uniform(shape=(2,)))

    def draws():
        return mx.stack(mx.scan(lambda c, _: mx.scan(inner, c, length=5), None, length=6)[1])

    mx.random.seed(1)
    compiled = mx.compile(draws)
    all_draws = np.array([draws(), draws(), compiled(), compiled()])
    assert len(np.unique(all_draws)) == all_draws.size
    assert abs(all_draws.mean() - 0.5) < 0.05
    mx.random.seed(1)
    np.testing.assert_array_equal(draws(), all_draws[0])
    assert mx.while_loop(lambda n: mx.random.uniform() < 0.9, lambda n: n + 1, 0).item() < 200


def test_they_are_exported():
    w = normal(mx, 0, 3, 3)

    def f(n, xs):
        return collatz(n), *mx.scan(lambda h, x: (mx.tanh(h @ w + x), h), xs[0], xs, reverse=True)

    file, arguments = io.BytesIO(), (mx.array(6), normal(mx, 1, 4, 3))
    mx.export_function(file, f, *arguments)
    imported = mx.import_function(io.BytesIO(file.getvalue()))
    assert_close(imported(*arguments), f(*arguments))
    gradients = (mx.grad(lambda xs, g=g: g(arguments[0], xs)[1].sum()) for g in (imported, f))
    assert_close(*(gradient(arguments[1]) for gradient in gradients))


def test_a_body_may_span_devices():
    def turn(x):
        return mx.linalg.inv(mx.add(x, mx.eye(2), stream=mx.cpu))

    last, rows = mx.scan(lambda x, _: (turn(x), x[0, 0]), mx.eye(2), length=3, reverse=True)
    assert_close([last, rows], [np.eye(2) * 0.6, np.array([2 / 3, 0.5, 1])])
    assert_close(mx.while_loop(lambda x: x[0, 0] > 0.55, turn, mx.eye(2)), np.eye(2) / 2)


def test_checks_name_the_op_within_a_loop():
    previous = ferrule.set_checking(True)
    try:
        assert collatz(mx.array(6)).item() == 8
        with pytest.raises(Exception, match="sqrt"):
            mx.eval(mx.scan(lambda x, _: (mx.sqrt(x) - 2, None), 4.0, length=4))
    finally:
        ferrule.set_checking(previous)


REFUSED = {
    r"state\['x'\]\[1\] is float32 of shape \(2,\).*as float32 of shape \(\)": lambda x: (
        mx.while_loop(lambda _: True, lambda s: {"x": [x, s["x"][1].sum()]}, {"x": [x, x]})
    ),
    r"state\[0\] is int32.*float32": lambda x: mx.while_loop(lambda _: True, lambda _: [1.0], [1]),
    r"carry is a tuple of 2.*float32": lambda x: mx.scan(lambda c, y: (y, y), (x, x), x),
    r"keys \['a'\].*keys \['b'\]": lambda x: mx.scan(lambda c, y: ({"b": x}, y), {"a": x}, x),
    r"result\[1\] is float32 .* true, but None": lambda x: mx.cond(
        True, lambda: (x, x), lambda: (x, None)
    ),
    r"predicate must be one number": lambda x: mx.cond(x, lambda: x, lambda: x),
    r"condition's result must be one": lambda x: mx.while_loop(lambda y: y > 0, mx.sin, x),
    r"has a str": lambda x: mx.while_loop(lambda _: True, lambda s: s, (x, "text")),
    r"while_loop traces": lambda x: mx.while_loop(lambda y: y.sum().item() > 0, mx.sin, x),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_calls_name_their_cause(cause):
    with pytest.raises(ValueError, match=cause):
        REFUSED[cause](mx.ones(2))


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_ctrl_c_stops_a_loop_that_never_ends(size):
    def count_to(end):
        turn = lambda s: (s[0] + 1.0, s[1] - s[1].mean())  # noqa: E731
        return mx.while_loop(lambda s: s[0] != end, turn, (0.0, mx.ones(size)))[0]

    assert count_to(mx.array(3.0)).item() == 3
    endless = count_to(mx.array(0.5))
    press = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        press.start()
        with pytest.raises(KeyboardInterrupt):
            mx.eval(endless)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert count_to(mx.array(4.0)).item() == 4


@pytest.mark.usefixtures("no_garbage")
def test_memory_is_foreseen_and_limited():
    x = normal(mx, 0, 1024, 8)
    mx.eval(x)

    def run(turns):
        return mx.scan(lambda y, _: (mx.softmax(y @ y.T * 0.1) @ x, y), x, length=turns)

    ferrule.memory.reset_peak_memory()
    results = run(3)
    foreseen = ferrule.memory.predict(results).peak
    mx.eval(results)
    assert abs(ferrule.memory.peak_memory() - foreseen) <= 1 << 16
    long = mx.scan(lambda y, _: (y + 1, y), 0 * x, length=1000)[1]
    limit = ferrule.memory.active_memory() + (12 << 20)
    with ferrule.memory.limit(limit), pytest.raises(ferrule.OutOfMemory):
        mx.eval(long)
    assert long[-1, 0, 0].item() == 999
    del long
    with ferrule.memory.limit(limit):
        wide = mx.concatenate([x] * 4)
        last = mx.scan(
            lambda y, _: (mx.sin(y @ y.T).sum(1, keepdims=True) * 0 + y, None), wide, length=2
        )
        assert_close(last[0], wide)


@pytest.mark.parametrize("size", [3, 100, 1100])
def test_an_iterative_solver(size):
    a, b = normal(np, 0, size, size) / size**0.5, normal(np, 1, size)
    a = a @ a.T + np.eye(size, dtype=np.float32)

    def turn(state, matrix):
        x, r, p, square = state
        ap = matrix @ p
        rate = square / (p * ap).sum()
        r = r - rate * ap
        return x + rate * p, r, r + (r * r).sum() / square * p, (r * r).sum()

    matrix, right = mx.array(a), mx.array(b)
    first = 0 * right, right, right, (right * right).sum()
    found = mx.while_loop(lambda state: state[3] > 1e-10, lambda state: turn(state, matrix), first)
    assert_close(found[0], np.linalg.solve(a, b))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.int64, mx.complex64])
@pytest.mark.parametrize("rows", [2, 3000])
def test_maps_give_the_same_bits_in_a_loop(dtype, rows):
    def step(state, x):
        a, b = state
        return (b, mx.where(a.real > 0, a * x, b[:, ::-1] - x + 3)), a + b

    first = tuple((4 * normal(mx, seed, rows, 3)).astype(dtype) for seed in (0, 1))
    xs = (2 * normal(mx, 2, 9, 3)).astype(dtype)
    last, stacked = mx.scan(step, first, xs)
    want, (want_stacked,) = in_python(mx, first, xs, step)
    assert mx.array_equal(mx.stack(last), mx.stack(want)).item()
    assert mx.array_equal(stacked, want_stacked).item()
