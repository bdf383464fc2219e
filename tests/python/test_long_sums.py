"""Derivatives in 16 bits that are sums over many uses."""

import functools
import operator

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, name_of

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]

USES = 600


def added(terms):
    return functools.reduce(operator.add, terms)


def running(x):
    return mx.scan(lambda total, _: (total + x, None), mx.zeros_like(x), length=USES)[0]


def carried(x):
    rows = mx.zeros((USES, *x.shape), x.dtype)
    return mx.scan(lambda total, row: (total + row, total), x, rows)[1].sum(axis=0)


SUMS = {
    "whole": lambda x: added([x] * USES),
    "widened": lambda x: added(x.astype(mx.float32) for _ in range(USES)).astype(x.dtype),
    "slices": lambda x: mx.concatenate([added(x[i : i + 1] for _ in range(USES)) for i in (0, 1)]),
    "scan": running,
    "carry": carried,
    "broadcast": lambda x: mx.broadcast_to(x, (USES, 2)).sum(axis=0),
    "gather": lambda x: x[mx.array([[0, 1]] * USES)].sum(axis=0),
    "strided": lambda x: mx.as_strided(x, (USES, 2), (0, 1)).sum(axis=0),
}


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=name_of)
@pytest.mark.parametrize("name", SUMS)
def test_many_uses_add_up(name, dtype):
    x, t = mx.ones(2, dtype), mx.array([1, 7], dtype)
    for transform in (mx.vjp, mx.jvp):
        assert_matches(transform(SUMS[name], [x], [t])[1][0], [USES, 7 * USES], dtype)


def test_reductions_count_and_multiply_in_float32():
    ties = mx.grad(lambda x: x.max() * 1024)(mx.zeros(1 << 17, mx.float16))
    assert_matches(ties, np.full(1 << 17, 2.0**-7), mx.float16)
    x = np.array([512, 512, 2.0**-9, 2.0**-9, 1])
    assert_matches(mx.grad(mx.prod)(mx.array(x, mx.float16)), 1 / x, mx.float16)


def test_a_residual_network_keeps_its_gradients_narrow(tmp_path):
    def loss(x):
        for _ in range(12):
            x = x + x @ weight
        return x.sum()

    weight = mx.zeros((64, 64), mx.bfloat16)
    mx.export_to_dot(tmp_path / "graph.dot", mx.grad(loss)(mx.ones((2048, 64), mx.bfloat16)))
    text = (tmp_path / "graph.dot").read_text()
    assert "bfloat16" in text and "float32" not in text
