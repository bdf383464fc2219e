"""The rewrite rules and common subexpressions, as a user sees them."""

import re
import subprocess
import sys

import numpy as np
import pytest

import ferrule.core as mx
from command_line import environment
from ferrule import profile
from pressure import counting, peak_of, unit

pytestmark = pytest.mark.usefixtures("device")

VALUES = np.arange(24, dtype=np.float32).reshape(2, 4, 3)


def test_a_gather_picks_before_it_widens(no_garbage):
    table = mx.broadcast_to(mx.arange(1024).astype(mx.float16), (1024, 1024)) + 0
    mx.eval(table)
    picked = table.astype(mx.float32)[mx.array([5, 7]), mx.array([9, 1000])]
    assert peak_of(picked) < table.nbytes
    assert picked.tolist() == [9, 1000]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::-1]])
def test_a_matmul_reads_its_operands_before_they_are_widened(view, no_garbage):
    values = np.arange(128 * 128).reshape(128, 128) % 251
    matrix = mx.array(values, mx.bfloat16)
    row = matrix[1:2] + 0
    mx.eval(matrix, row)
    result = row.astype(mx.float32) @ view(matrix.astype(mx.float32))
    peak = peak_of(result)
    np.testing.assert_array_equal(result, values[1:2] @ view(values))
    assert peak < matrix.nbytes or view(values).strides[0] < 0


def test_neighbours_are_joined_with_no_copy():
    x = mx.array(VALUES)
    mx.eval(x)
    with counting() as rises:
        joined = mx.concatenate(mx.split(x @ x[0, :3], [1, 3], axis=1), axis=1)
        mx.eval(joined)
    assert rises["dispatches"] == 1
    np.testing.assert_array_equal(joined, VALUES @ VALUES[0, :3])


@pytest.mark.parametrize(
    "parts",
    [
        lambda x: [x[:, 2:], x[:, :2]],
        lambda x: [x[:, :2], x[:, :2]],
        lambda x: [x[:, :1], x[:, 1:3]],
        lambda x: [x[:, ::2], x[:, 1::2]],
        lambda x: [x[:, :2], (-x)[:, 2:]],
        lambda x: [x[:, :2], x[:, 2:, ::-1]],
        lambda x: [x[:1], x[1:]],
        lambda x: [x.reshape(4, 6).T[:, :1], x.reshape(4, 6).T[:, 1:]],
        lambda x: [x.reshape(6, 4)[:, :1], x.reshape(6, 4)[:, 1:]],
    ],
)
def test_joins_of_views_of_one_array(parts):
    joined = mx.concatenate(parts(mx.array(VALUES) + 1), axis=1)
    np.testing.assert_array_equal(joined, np.concatenate(parts(VALUES + 1), axis=1))


@pytest.mark.parametrize("key_heads", [4, 2])
def test_the_gradient_of_one_projection_for_q_k_and_v(key_heads):
    values = np.random.default_rng(0).standard_normal((2, 9, 4 + 2 * key_heads, 16), np.float32)

    def gradient(attend):
        def loss(x):
            q, k, v = mx.split(x.swapaxes(1, 2), [4, 4 + key_heads], axis=1)
            return (attend(q, k, v) ** 2).sum()

        return mx.grad(loss)(mx.array(values))

    def written_out(q, k, v):
        k, v = (mx.repeat(x, 4 // key_heads, axis=1) for x in (k, v))
        return mx.softmax(q @ k.swapaxes(2, 3) / 4, axis=-1) @ v

    found = gradient(lambda q, k, v: mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25))
    np.testing.assert_allclose(found, gradient(written_out), atol=1e-4)


def test_common_subexpressions_are_found_through_scalars_and_reshapes():
    x, w = mx.array(VALUES), mx.array(VALUES[0].T.copy())
    mx.eval(x, w)

    def difference(a, b):
        with counting() as rises:
            result = (x * a).reshape(8, 3) @ w - (x * b).reshape(-1).reshape(8, 3) @ w
            np.testing.assert_array_equal(result, (a - b) * VALUES.reshape(8, 3) @ VALUES[0].T)
        return rises

    once, twice = difference(2, 2)["dispatches"], difference(2, 3)["dispatches"]
    assert once < twice
    assert sum(difference(a, b)["plans_built"] for a in range(3) for b in range(3)) == 0


@pytest.mark.parametrize("rows", [(3, 5), (4, 4), (5, 3)])
def test_one_value_spread_to_two_shapes(rows):
    value = mx.array([1.0, 2.0])
    arrays = [mx.full((count, 2), value) for count in rows]
    mx.eval(arrays)
    assert [a.tolist() for a in arrays] == [[[1, 2]] * count for count in rows]


def test_the_graph_can_be_printed_after_each_pass():
    program = (
        "import ferrule.core as mx; mx.eval(mx.sort(mx.array([3.0, 1.0, 2.0]), stream=mx.cpu))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=environment(FERRULE_DEBUG="graph"),
        capture_output=True,
        text=True,
    )
    passes = re.findall(r"ferrule: after (\w+)", done.stderr)
    assert passes == ["recording", "rewriting", "common", "vertical", "scheduling"], done.stderr
    assert 'rule "sort values" replaces %' in done.stderr
    assert "%1 = sort(%0): float32 (3,)" in done.stderr


def normal(*shape):
    return np.random.default_rng(len(shape) + shape[0]).standard_normal(shape, np.float32)


def kernels_of(result):
    profile.reset()
    profile.enable()
    try:
        mx.eval(result)
    finally:
        profile.enable(False)
    return profile.report()


PARTS_OF_A_PRODUCT = {
    "columns": lambda xp, p: p[..., 3:13] * 2,
    "last row": lambda xp, p: xp.tanh(p + p.mean(axis=-1, keepdims=True))[:, -1] + 1,
    "backwards": lambda xp, p: p.swapaxes(1, 2)[:, 200:160:-10].sum(axis=1),
    "split columns": lambda xp, p: p.reshape(2, -1, 8, 32)[:, :, 5] + 1,
    "diagonal": lambda xp, p: xp.diagonal(p, 1, 1, 2),
    "pairs": lambda xp, p: p[:, xp.array([5, -1, 5]), xp.array([0, 7, 255])],
}


@pytest.mark.heavy
@pytest.mark.parametrize("part", PARTS_OF_A_PRODUCT.values(), ids=PARTS_OF_A_PRODUCT)
def test_only_the_part_of_a_product_that_is_read_is_computed(part, no_garbage):
    a, b = normal(2, 1000 * unit(), 16), normal(16, 256)
    x, y = mx.array(a), mx.array(b)
    mx.eval(x, y)
    result = part(mx, x @ y)
    assert peak_of(result) < (a @ b).nbytes / 3
    np.testing.assert_allclose(result, part(np, a @ b), atol=1e-3, rtol=1e-4)


def test_a_product_that_is_held_stays_whole():
    a = normal(160, 16)
    product = mx.array(a) @ mx.array(a).T
    mx.eval(product[:3] + 1)
    np.testing.assert_allclose(product, a @ a.T, atol=1e-4)


@pytest.mark.heavy
def test_rows_of_a_file_are_read_by_themselves(tmp_path, no_garbage):
    table = np.arange(1 << 23, dtype=np.int32).reshape(-1, 64)
    np.save(tmp_path / "table.npy", table)
    rows = mx.load(tmp_path / "table.npy")[1000:1010] + 1
    assert peak_of(rows) < table.nbytes // 4
    np.testing.assert_array_equal(rows, table[1000:1010] + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a[:, None] * b[None]).sum(-1),
        lambda a, b: (a.T[:, :, None] * b.T[:, None]).sum(0),
        lambda a, b: (a.reshape(48, 1, 2, 20) * b.reshape(36, 2, 20)).sum(-1),
        lambda a, b: (b.reshape(36, 1, 4, 10) * a.reshape(48, 4, 10)).sum((2, 3)),
    ],
)
def test_a_sum_of_broadcast_products_is_a_matmul(function):
    a, b = normal(48, 40), normal(36, 40)
    result = function(mx.array(a), mx.array(b))
    assert not any("sum" in entry.kernel for entry in kernels_of(result))
    np.testing.assert_allclose(result, function(a, b), atol=1e-4)


@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_a_shallow_matmul_fuses_like_maps(depth, dtype):
    a, b = (np.round(4 * normal(*shape)) for shape in [(3, 40, depth), (depth, 32)])
    x, y = mx.array(a, dtype), mx.array(b, dtype)
    mx.eval(x, y)
    with counting() as rises:
        result = np.array((x @ y).astype(mx.float32).max(axis=2))
    assert rises["dispatches"] == 1
    np.testing.assert_array_equal(result, (a @ b).max(axis=2))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize("turn", [lambda w: w, lambda w: w.T])
def test_a_weights_gradient_over_a_loop_is_one_product(dtype, turn):
    inputs = [np.round(normal(2 + step % 3, 16) * 2) + step % 2 for step in range(12)]
    arrays = [mx.array(x, dtype) for x in inputs]
    mx.eval(arrays)
    gradient = mx.grad(lambda w: sum(((x @ turn(w)) * x[:, :1]).sum() for x in arrays))
    result = gradient(mx.ones((16, 16), dtype))
    products = [k.dispatches for k in kernels_of(result) if re.search("matmul|gem[mv]", k.kernel)]
    assert sum(products) == 1
    expected = turn(sum(x.T @ np.broadcast_to(x[:, :1], x.shape) for x in inputs))
    np.testing.assert_allclose(result.astype(mx.float32), expected, rtol=2**-8)


def test_only_the_rows_that_are_picked_are_computed(no_garbage):
    rows = mx.array([3, -1, 4000, 3])
    picked = (mx.maximum(mx.eye(4000), 0.5) * mx.arange(4000)[:, None])[rows]
    assert peak_of(picked) < 4000 * 4000
    expected = np.maximum(np.arange(4000) == np.array([[3], [3999], [0], [3]]), 0.5)
    np.testing.assert_array_equal(picked, expected * np.array([[3], [3999], [np.nan], [3]]))
