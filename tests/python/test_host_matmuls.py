"""With spilling on, a discrete GPU shares matmuls of a few rows with the CPU."""

import numpy as np
import pytest

import ferrule.core as mx
from ferrule import memory
from pressure import MIB, counting, room

pytestmark = [
    pytest.mark.skipif(not mx.cuda.is_available(), reason="it needs a discrete GPU"),
    pytest.mark.usefixtures("no_garbage", "spilling_on_gpu"),
]


@pytest.fixture
def spilling_on_gpu(tmp_path):
    previous = memory.set_spill(True, tmp_path)
    with mx.stream(mx.gpu):
        yield
    memory.set_spill(previous)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 16


def quantized(values, **how):
    """Its parts, on the host, and what they stand for."""
    parts = mx.quantize(mx.array(values), **how)
    values = np.array(mx.dequantize(*parts, **how).astype(mx.float32))
    return [mx.array(np.array(part)) for part in parts], values


PRODUCTS = {
    "rows": (lambda x, w: x @ w.T, (1, 1024)),
    "columns": (lambda x, w: x @ w, (3, 1000)),
    "left": (lambda x, w: w @ x, (1024,)),
    "left of several": (lambda x, w: w.T @ x, (2, 1000, 3)),
    "last token": (lambda x, w: x[:, -1] @ w.T, (5, 7, 1024)),
    "batch": (lambda x, w: x[:, :2] @ w[1:].T, (2, 3, 1024)),
    "fused": (lambda x, w: ((2 * x + 1) @ w.T + 3).max(-1), (16, 1024)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_absent_matrices_stay_on_the_host(name):
    product, shape = PRODUCTS[name]
    values = [normal(seed, 1000, 1024) for seed in range(12)]
    weights = [mx.array(each) for each in values]
    with room(32 * MIB):
        mx.eval(weights)
        for seed in range(5):
            x = normal(seed, *shape)
            with counting() as rises:
                found = [product(mx.array(x), w) for w in weights]
                mx.eval(found)
            np.testing.assert_allclose(found, [product(x, w) for w in values], atol=2e-4)
        assert memory.peak_memory() <= memory.stats().memory_limit
    assert 4 <= rises["host_matmuls"] < 12
    assert rises["bytes_spilled"] == 0


@pytest.mark.parametrize("how", [{"bits": 4}, {"bits": 3}, {"mode": "mxfp4"}], ids=str)
@pytest.mark.parametrize("tokens", [1, 5])
def test_absent_quantized_matrices_do_too(how, tokens):
    parts, values = quantized(normal(0, 4000, 2048), **how)
    copies = [[mx.array(np.array(part)) for part in parts] for _ in range(12)]
    x = normal(1, tokens, 2048)
    with room(28 * MIB), counting() as rises:
        mx.eval(copies)
        for _ in range(3):
            found = [1 + mx.quantized_matmul(mx.array(x), *copy, **how) for copy in copies]
            mx.eval(found)
            np.testing.assert_allclose(found, [1 + x @ values.T] * 12, atol=5e-3)
    assert rises["host_matmuls"] >= 9


@pytest.mark.parametrize("bits", [None, 4])
def test_the_cpu_takes_cold_experts_and_hot_ones_stay(bits):
    values = normal(0, 32, 512 if bits else 128, 1024)
    parts, values = quantized(values, bits=bits) if bits else ([mx.array(values)], values)
    stacks = [[mx.array(np.array(part)) for part in parts] for _ in range(8)]
    stack_bytes = sum(part.nbytes for part in parts)
    random = np.random.default_rng(0)

    def fetched_for(picks):
        x = normal(len(picks), len(picks), 1, 1, 1024)
        operands = {"rhs_indices": mx.array(picks, mx.uint32) * 1}
        with counting() as rises:
            if bits:
                found = [mx.gather_qmm(mx.array(x), *each, **operands) for each in stacks]
            else:
                found = [mx.gather_mm(mx.array(x), w.swapaxes(1, 2), **operands) for (w,) in stacks]
            mx.eval(found)
        np.testing.assert_allclose(found, [x @ values[picks].swapaxes(2, 3)] * 8, atol=5e-3)
        assert rises["host_matmuls"] == 8
        return rises["bytes_fetched"]

    with room(5 * stack_bytes):
        mx.eval(stacks)
        for tokens in (1, 1, 6, 2, 1):
            fetched_for(random.integers(0, 32, (tokens, 4)))
        for cold in range(4, 30):
            fetched_for([[3, 30, cold]])
        assert fetched_for([[30, 3, 3]]) < stack_bytes / 32
        assert memory.peak_memory() <= memory.stats().memory_limit


def test_rows_are_gathered_where_they_lie_and_the_eval_repeats():
    values = [normal(seed, 1024, 1024) for seed in range(12)]
    tables = [mx.array(each) for each in values]
    with room(32 * MIB):
        mx.eval(tables)
        for row in range(6):
            with counting() as rises:
                found = sum(table[mx.array([row, -1])] for table in tables)
                np.testing.assert_allclose(found, sum(x[[row, -1]] for x in values), atol=1e-6)
    assert rises["bytes_fetched"] < MIB
    assert rises["executable_hits"] == 1
