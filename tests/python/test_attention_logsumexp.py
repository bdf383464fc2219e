"""Attention's gradient in 16-bit floats, to which a GPU hands what the forward pass found."""

from collections import Counter

import numpy as np
import pytest

import ferrule.core as mx
import references
from arrays import assert_matches, sample
from ferrule import profile
from pressure import peak_of, room

pytestmark = pytest.mark.usefixtures("device")

SCALE = 0.25
DTYPE = mx.bfloat16


def attend(q, k, v):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=SCALE, mask="causal")


def pull(q, k, v, cotangent):
    outputs, gradients = mx.vjp(attend, [q, k, v], [cotangent])
    return outputs + gradients


def expected(q, k, v, cotangent):
    every_key = np.broadcast_to(np.eye(k.shape[2]), (*k.shape[:3], k.shape[2]))
    weights = references.masked_attention(q, k, every_key, SCALE, "causal")
    of_weights = cotangent @ v.mT
    of_products = SCALE * weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    return [weights @ v, of_products @ k, of_products.mT @ q, weights.mT @ cotangent]


def operands(shape=(2, 3, 21, 16)):
    arrays, values = zip(*(sample(shape, DTYPE, -1, 1, seed) for seed in range(4)), strict=True)
    mx.eval(arrays)
    return arrays, values


def assert_all_match(found, wanted):
    for got, want in zip(found, wanted, strict=True):
        assert_matches(got, want, DTYPE, 64, 2 * np.abs(want).max())


def launches_of(arrays):
    profile.reset()
    profile.enable(True)
    try:
        mx.eval(arrays)
    finally:
        profile.enable(False)
    return Counter({name: count for name, count, _ in profile.report()})


def test_the_forward_pass_runs_once():
    arrays, values = operands()
    found = pull(*arrays)
    launches = launches_of(found)
    assert_all_match(found, expected(*values))
    assert sum(count for name, count in launches.items() if "attention_bfloat16" in name) == 1
    assert not any("log" in name for name in launches)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0)])
def test_the_results_may_be_evaluated_one_at_a_time(order, fusion):
    arrays, values = operands()
    found = pull(*arrays)
    for index in order:
        mx.eval(found[index])
    assert_all_match(found, expected(*values))


def test_two_cotangents_may_be_pulled_through_one_attention():
    (*primals, cotangent), values = operands()

    def twice(q, k, v):
        result = attend(q, k, v)
        return [result, 2 * result]

    _, found = mx.vjp(twice, primals, [cotangent, cotangent])
    assert_all_match(found, [3 * gradient for gradient in expected(*values)[1:]])


def test_the_gradient_is_batched():
    arrays, values = operands()
    found = mx.vmap(pull)(*(x[:, None] for x in arrays))
    assert_all_match([x[:, 0] for x in found], expected(*values))


@pytest.mark.parametrize("where", ["there", "cpu"])
def test_the_gradient_is_exported(where, device, tmp_path):
    arrays, values = operands()
    path = str(tmp_path / "pull.function")
    mx.export_function(path, pull, *arrays)
    with mx.stream(mx.cpu if where == "cpu" else device):
        assert_all_match(mx.import_function(path)(*arrays), expected(*values))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_gradient_has_a_derivative(mode):
    (q, k, v, cotangent), (q0, k0, v0, cotangent0) = operands()
    # The second derivative is symmetric, so both modes give the same.
    transform = mx.jvp if mode == "forward" else mx.vjp
    _, found = transform(lambda q: pull(q, k, v, cotangent)[1], [q], [v])
    above, below = (expected(q0 + step * v0, k0, v0, cotangent0)[1] for step in (1e-5, -1e-5))
    assert_all_match(found, [(above - below) / 2e-5])


def test_the_heads_of_a_position_lie_side_by_side():
    (q, k, v, _), values = operands()
    merged = attend(q, k, v).swapaxes(1, 2).reshape(2, 21, -1)
    assert all("attention" in name for name in launches_of(merged))
    assert_all_match([merged], [expected(*values)[0].swapaxes(1, 2).reshape(2, 21, -1)])


@pytest.mark.heavy
@pytest.mark.usefixtures("no_garbage")
def test_the_gradient_of_a_stack_fits_in_half_its_memory(device):
    (q, k, v, _), _ = operands((5, 3, 333, 64) if device == mx.cpu else (37, 7, 333, 64))

    def loss(q):
        for _ in range(12):
            q = attend(q, k, q + v)
        return q.astype(mx.float32).square().sum()

    free = mx.grad(loss)(q)
    peak = peak_of(free)
    tight = mx.grad(loss)(q)
    with room(peak / 2):
        mx.eval(tight)
    assert_all_match([tight], [np.array(free.astype(mx.float32))])
