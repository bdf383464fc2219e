"""Transforms over trees, nested, and with rules of the user's own."""

import gc
import math
import threading
from collections import namedtuple

import numpy as np
import pytest

import ferrule.core as mx
import references
from arrays import assert_matches, sample

pytestmark = pytest.mark.usefixtures("device")


def assert_near(got, want, tolerance=1e-5):
    np.testing.assert_allclose(np.array(got), want, rtol=tolerance, atol=tolerance)


def test_gradients_have_the_tree_of_the_arguments_that_are_named():
    Pair = namedtuple("Pair", "left right")

    def f(tree, scale, *, shift):
        return (tree["a"][0] * tree["b"].left * scale + shift * shift).sum(), "more"

    one = mx.ones(2)
    tree = {"a": [2 * one], "b": Pair(3 * one, one)}
    (value, more), (by_place, by_name) = mx.value_and_grad(f, (0, 1), "shift")(
        tree, mx.array(5.0), shift=7 * one
    )
    assert (value.item(), more) == (158, "more")
    assert by_place[0]["a"][0].tolist() == [15, 15]
    assert [part.tolist() for part in by_place[0]["b"]] == [[10, 10], [0, 0]]
    assert (by_place[1].item(), by_name["shift"].tolist()) == (12, [14, 14])


def test_derivatives_to_any_depth():
    f = mx.sin
    for order in range(1, 7):
        f = mx.grad(f) if order % 2 else (lambda x, g=f: mx.jvp(g, [x], [mx.ones(())])[1][0])
        assert_near(f(mx.array(0.3)), math.sin(0.3 + order * math.pi / 2))


def test_an_inner_gradient_does_not_confuse_its_variable_with_the_outer_one():
    assert mx.grad(lambda x: x * mx.grad(lambda y: x + y)(x))(mx.array(3.0)).item() == 1
    assert mx.grad(lambda x: x * mx.grad(lambda y: x * y)(x))(mx.array(3.0)).item() == 6


WRAPPERS = {
    "compile": mx.compile,
    "checkpoint": mx.checkpoint,
    "custom_function": mx.custom_function,
    "vmap": lambda f: lambda x: mx.vmap(f)(mx.stack([x, x])).mean(0),
    "scan": lambda f: lambda x: mx.scan(lambda c, y: (c, f(y)), x, x[None])[1][0],
}


@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.parametrize("inner", WRAPPERS)
def test_transforms_nest_in_any_order(outer, inner):
    a, x = sample((3,), low=-1, high=1)
    slope = WRAPPERS[outer](mx.grad(WRAPPERS[inner](lambda y: (mx.sin(y) * y).sum())))
    assert_near(slope(a), np.cos(x) * x + np.sin(x))
    bend = 2 * np.cos(x) - x * np.sin(x)
    assert_near(mx.grad(lambda y: slope(y).sum())(a), bend)
    assert_near(mx.jvp(slope, [a], [mx.ones(3)])[1][0], bend)


def test_updates_in_place_and_evaluation_inside_a_gradient():
    def f(x):
        y = x * 2
        y[1:] *= x[:2]
        y[0] = y[2]
        return y.sum() if y[0].item() > 0 else -y.sum()

    x = mx.array([1.0, 2.0, 3.0])
    assert mx.grad(f)(x).tolist() == [4, 14, 8]
    assert x.tolist() == [1, 2, 3]


def test_of_writes_to_one_place_only_one_has_a_gradient():
    def f(values):
        x = mx.zeros(2)
        x[mx.array([0, 0, 1, 0])] = values
        return x.sum()

    gradient = mx.grad(f)(mx.ones(4))
    assert (gradient[2].item(), gradient.sum().item()) == (1, 2)


def test_stop_gradient_and_depends():
    x = mx.array(3.0)
    assert mx.grad(lambda y: y * mx.stop_gradient(y))(x).item() == 3
    assert mx.grad(lambda y: mx.depends(y * y, mx.exp(y)))(x).item() == 6
    assert [a.item() for a in mx.depends([x, x + 1], [x * 2])] == [3, 4]


def test_jacobians_and_hessians():
    (m, matrix), (a, x) = sample((2, 3)), sample((3,), seed=1)
    want = np.cos(matrix @ x)[:, None] * matrix
    for jacobian in (mx.jacfwd, mx.jacrev):
        assert_near(jacobian(lambda y: mx.sin(m @ y))(a), want)
        blocks = jacobian(lambda y, w: {"out": w @ y}, argnums=(0, 1))(a, m)["out"]
        assert_near(blocks[0], matrix)
        assert_near(blocks[1], np.einsum("ij,k->ijk", np.eye(2), x))
    assert_near(mx.hessian(lambda y: mx.square(m @ y).sum())(a), 2 * matrix.T @ matrix)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_and_its_gradient(reverse):
    a, x = sample((5, 2), low=0.5, high=1.5)

    def step(carry, item):
        product = carry["product"] * item
        return {"product": product}, (product, -item)

    def run(y):
        return mx.scan(step, {"product": mx.ones(2)}, y, reverse=reverse)

    last, (products, negated) = run(a)
    order = slice(None, None, -1 if reverse else 1)
    assert_near(products, np.cumprod(x[order], 0)[order])
    assert_near(negated, -x)
    assert_near(last["product"], x.prod(0))
    assert_near(mx.grad(lambda y: run(y)[0]["product"].sum())(a), x.prod(0) / x)
    assert mx.scan(lambda c, _: (2 * c, None), mx.array(1), None, length=4)[0].item() == 16


def test_vmap_takes_trees_of_axes():
    (a, x), (b, y) = sample((3, 4)), sample((4, 3), seed=1)
    got = mx.vmap(
        lambda tree, c: {"sum": tree["a"] + tree["b"] + c, "c": c},
        in_axes=({"a": 0, "b": -1}, None),
        out_axes={"sum": 1, "c": 0},
    )({"a": a, "b": b}, a[0])
    assert_near(got["sum"], (x + y.T + x[0]).T)
    assert_near(got["c"], np.tile(x[0], (3, 1)))
    assert_near(mx.vmap(mx.vmap(mx.multiply, (None, 0)), (0, None))(a[0], a[1]), np.outer(*x[:2]))


def test_vmap_over_random_keys():
    keys = mx.random.split(mx.random.key(3), 4)

    def draw(key):
        return mx.random.normal((5,), key=key)

    assert mx.array_equal(mx.vmap(draw)(keys), mx.stack([draw(key) for key in keys]))


def test_custom_rules_are_used_by_each_transform():
    @mx.custom_function
    def f(x, y):
        return x * y

    f.vjp(lambda primals, cotangent, output: (10 * cotangent, output * cotangent))
    f.jvp(lambda primals, tangents: 100 * tangents[0])
    f.vmap(lambda inputs, axes: (inputs[0] + inputs[1], axes[0]))
    x, y, one = mx.array(2.0), mx.array(3.0), mx.array(1.0)
    assert f(x, y).item() == 6
    for same in (f, mx.compile(f)):
        assert [g.item() for g in mx.grad(same, (0, 1))(x, y)] == [10, 6]
        assert mx.jvp(same, [x, y], [one, one])[1][0].item() == 100
        assert mx.vmap(same)(x[None], y[None]).tolist() == [5]


def peak_of(function, *arguments):
    gc.collect()
    mx.eval(arguments)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    result = function(*arguments)
    mx.eval(result)
    return mx.get_peak_memory() - before, result


@pytest.mark.heavy
def test_checkpoint_lowers_the_peak_and_keeps_the_gradient():
    def block(x, w):
        for _ in range(6):
            x = mx.tanh(x @ w)
        return x

    def gradient(layer):
        def loss(w, x):
            for _ in range(8):
                x = layer(x, w)
            return x.sum()

        return mx.grad(loss)

    w, x = sample((32, 32), low=-0.3, high=0.3)[0], sample((8192, 32))[0]
    plain, want = peak_of(gradient(block), w, x)
    saving, got = peak_of(gradient(mx.checkpoint(block)), w, x)
    assert saving < plain / 2
    assert_near(got, np.array(want), 1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("extra", ["none", "causal", "array", "sinks"])
def test_attention_never_holds_all_scores(device, dtype, extra):
    length = 2048 if device == mx.cpu else 16384
    q, k, v = (sample((1, 2, length, 16), dtype, -1, 1, seed)[0] for seed in range(3))
    options = {
        "none": {},
        "causal": {"mask": "causal"},
        "array": {"mask": mx.arange(length) % 3 > 0},
        "sinks": {"sinks": mx.ones(2, dtype)},
    }[extra]

    def loss(operands):
        return mx.fast.scaled_dot_product_attention(*operands, scale=0.25, **options).sum()

    assert peak_of(mx.value_and_grad(loss), [q, k, v])[0] < 2 * length * length * 4 / 4


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("mask", [None, "causal", "bool", "additive", "sinks"])
@pytest.mark.parametrize(
    "sizes", [(4, 2, 200, 200, 64), (2, 2, 77, 333, 128), (3, 1, 130, 70, 32), (2, 2, 700, 700, 24)]
)
def test_gradients_of_long_attention(dtype, mask, sizes):
    heads, key_heads, queries, keys, width = sizes
    (q, q0), (g, g0) = (
        [t.swapaxes(1, 2) for t in sample((2, queries, heads, width), dtype, -1, 1, seed)]
        for seed in (0, 3)
    )
    (k, k0), (v, v0) = (sample((2, key_heads, keys, width), dtype, -1, 1, seed) for seed in (1, 2))
    own, plain = {
        "bool": sample((2, 1, queries, keys), mx.bool_),
        "additive": sample((queries, keys), dtype),
        "sinks": sample((heads,), dtype),
    }.get(mask, (mask, mask))
    name = "sinks" if mask == "sinks" else "mask"

    def attend(*operands):
        return mx.fast.scaled_dot_product_attention(*operands, scale=0.25, **{name: own})

    (output,), gradients = mx.vjp(attend, [q, k, v], [g])
    assert_matches(
        output, references.masked_attention(q0, k0, v0, 0.25, **{name: plain}), dtype, 64, 2
    )
    every_key = np.broadcast_to(np.eye(keys), (2, key_heads, keys, keys))
    p = references.masked_attention(q0, k0, every_key, 0.25, **{name: plain})
    k1, v1 = (np.repeat(t, heads // key_heads, 1) for t in (k0, v0))
    dp = g0 @ v1.mT
    ds = 0.25 * p * (dp - (p * dp).sum(-1, keepdims=True))
    by_key = [t.reshape(2, key_heads, -1, keys, width).sum(2) for t in (ds.mT @ q0, p.mT @ g0)]
    for got, want in zip(gradients, [ds @ k1, *by_key], strict=True):
        assert_matches(got, want, dtype, 64, 2 * np.abs(want).max())


@pytest.mark.heavy
@pytest.mark.parametrize("mask", [None, "causal", "rows", "keys", "lowest", "sinks"])
def test_attention_of_a_large_batch_agrees_with_float32(device, mask):
    batch, length = (3, 150) if device == mx.cpu else (18, 1001)
    shapes = [(batch, heads, length, 64) for heads in (16, 4, 4, 16)]
    *operands, cotangent = (mx.random.normal(s, key=mx.random.key(i)) for i, s in enumerate(shapes))
    sinks, places = mx.linspace(-2, 6, 16), mx.arange(length)
    rows = (places[:, None] >= places) & (places > 2)  # The first queries see nothing.
    options = {
        "rows": rows,
        "keys": places < mx.arange(batch)[:, None, None, None] * 50,
        "lowest": mx.where(places[:, None] >= places, 0, mx.finfo(mx.bfloat16).min).astype(
            mx.bfloat16
        ),
        "sinks": "causal",
    }.get(mask, mask)

    def run(dtype):
        def attend(q, k, v, s):
            s = s if mask == "sinks" else None
            return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, mask=options, sinks=s)

        *primals, g = (x.astype(mx.bfloat16).astype(dtype) for x in (*operands, sinks, cotangent))
        outputs, gradients = mx.vjp(attend, primals, [g])
        return outputs + gradients

    for got, want in zip(run(mx.bfloat16), run(mx.float32), strict=True):
        assert float(mx.abs(got - want).max()) <= 0.02 * float(mx.abs(want).max()), got.shape


@pytest.mark.heavy
def test_deep_graphs():
    def chain(x):
        for _ in range(30_000):
            x = x + 1
        return x

    x = mx.array(1.0)
    assert mx.grad(chain)(x).item() == 1
    assert mx.vmap(chain)(x[None]).item() == mx.compile(chain)(x).item() == 30_001


def test_threads_transform_at_once(device):
    results = {}

    def work(number):
        with mx.stream(device):
            slope = mx.compile(mx.grad(lambda x: number * x * x))
            results[number] = [slope(mx.array(float(x))).item() for x in range(20)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: [2 * number * x for x in range(20)] for number in range(4)}


X = np.ones((2, 3), np.float32)
REFUSED = {
    "(2, 3)": lambda x: mx.grad(lambda y: y)(x),
    "argument 2": lambda x: mx.grad(mx.sum, argnums=2)(x),
    "cotangent": lambda x: mx.vjp(mx.sin, [x], [x.T]),
    "tangent": lambda x: mx.jvp(mx.sin, [x], [x, x]),
    "batch": lambda x: mx.vmap(mx.add)(x, x.T),
    "in_axes": lambda x: mx.vmap(mx.add, (0, 0, 0))(x, x),
    "vmap": lambda x: mx.vmap(lambda y: y * y.sum().item())(x),
    "compile": lambda x: mx.compile(lambda y: y * y.sum().item())(x),
    "carry": lambda x: mx.scan(lambda c, y: (c + y, y), mx.array(0.0), x),
    "complex": lambda x: mx.grad(lambda y: mx.abs(mx.max(y * 1j)))(x),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_calls_name_their_cause(cause):
    with pytest.raises(ValueError) as error:
        REFUSED[cause](mx.array(X))
    assert cause in str(error.value)


@pytest.mark.parametrize("transform", [mx.grad, *WRAPPERS.values()])
def test_an_exception_leaves_nothing_behind(transform):
    def fails(x):
        raise KeyError((x * 2).shape)

    x = mx.array(X) * 1
    mx.eval(x)
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    with pytest.raises(KeyError):
        transform(fails)(x)
    y = mx.exp(x + 1)
    mx.eval(y)
    del y
    gc.collect()
    mx.synchronize()
    assert mx.get_active_memory() == before
    assert mx.grad(mx.sum)(x).tolist() == X.tolist()
