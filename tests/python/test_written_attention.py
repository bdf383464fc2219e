"""Attention that is written out of basic ops runs as one kernel, with the values of those ops.

NumPy gives the results. The gradients are those of the same program in float64, which no kernel of
attention takes.
"""

import numpy as np
import pytest

import ferrule.core as mx
from ferrule import profile
from graph_tester.graph import FIRST_SEED_WITH_PATTERNS
from graph_tester.runner import check_seed
from pressure import peak_of

# Each form of the steps is a kernel of its own. The selftest has some for the stand-in for Metal.
pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setenv("FERRULE_ALWAYS_FUSE_ATTENTION", "1")


INF = float("inf")
B, H, L, S, D = 2, 4, 19, 35, 16
QKV = [(B, H, L, D), (B, H, S, D), (B, H, S, D)]
CASES = {}


def case(*shapes):
    return lambda program: CASES.setdefault(program.__name__, (program, shapes))[0]


def softmax(xp, x, axis=-1):
    if xp is mx:
        return mx.softmax(x, axis=axis)
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def wide(xp, x):
    return x if xp is np or x.dtype == mx.float64 else x.astype(mx.float32)


def scores(q, k):
    return q @ k.swapaxes(-1, -2)


def distances(xp, q, k):
    queries, keys = q.shape[-2], k.shape[-2]
    return xp.arange(keys - queries, keys)[:, None] - xp.arange(keys)[None]


@case(*QKV)
def scaled(xp, q, k, v):
    return softmax(xp, scores(q * 0.5, k / 4) * 2 / xp.sqrt(xp.array(4.0)).astype(q.dtype)) @ v


@case((H, L, 7), (H, S, 7), (H, S, 21))
def odd_heads_of_rank_3(xp, q, k, v):
    return softmax(xp, scores(q, k)) @ v


@case(*QKV, (H, L, S))
def biased_then_scaled(xp, q, k, v, bias):
    return softmax(xp, (bias + scores(q, k)) * 0.25) @ v


@case(*QKV, (B, 1, 1, S), (L, S))
def two_biases_and_a_cap(xp, q, k, v, padding, bias):
    return softmax(xp, 3 * xp.tanh((scores(q, k) - padding) / 3) + bias) @ v


@case(*QKV)
def window_in_float32(xp, q, k, v):
    far = distances(xp, q, k)
    s = xp.where((far >= 0) & (far < 9), scores(wide(xp, q), wide(xp, k)) * 0.25, -INF)
    return softmax(xp, s).astype(v.dtype) @ v


@case(*QKV)
def rows_that_a_large_number_hides(xp, q, k, v):
    return softmax(xp, xp.where(distances(xp, q, k) < 20, -3e4, scores(q, k) * 0.25)) @ v


@case(*QKV)
def mask_before_the_cap(xp, q, k, v):
    return softmax(xp, xp.tanh(xp.where(distances(xp, q, k) >= 0, scores(q, k), -INF))) @ v


@case(*QKV, (H, 1, 1))
def learned_temperature(xp, q, k, v, temperature):
    return softmax(xp, scores(q, k) * temperature) @ v


@case(*QKV)
def softmax_by_hand(xp, q, k, v):
    s = wide(xp, scores(q, k) * 0.25)
    e = xp.exp(s - s.max(-1)[..., None])
    return (e / e.sum(-1, keepdims=True)).astype(v.dtype) @ v


@case(*QKV)
def division_last(xp, q, k, v):
    s = scores(q, k) * 0.25
    e = xp.exp(s - s.max(-1, keepdims=True))
    return (e @ v) / e.sum(-1, keepdims=True)


@case(*QKV)
def softmax_by_logsumexp(xp, q, k, v):
    s = scores(q, k) * 0.25
    return (softmax(np, s) if xp is np else mx.exp(s - mx.logsumexp(s, -1, keepdims=True))) @ v


@case((B, L, H, D), (B, S, H, D), (B, S, H, D), (L, S))
def einsum(xp, q, k, v, bias):
    s = xp.einsum("bqhd,bkhd->bhqk", q, k) * 0.25 + bias
    return xp.einsum("bhqk,bkhd->bqhd", softmax(xp, s - s.max(-1, keepdims=True)), v)


@case((B, L, 2, 3, D), (B, S, 2, D), (B, S, 2, D), (2, 3, S, L))
def grouped_einsum_with_keys_first(xp, q, k, v, bias):
    s = xp.einsum("bkhd,bqhgd->bhgkq", k, q) * 0.25 + bias
    return xp.einsum("bkhd,bhgkq->bqhgd", v, softmax(xp, s, -2))


@case((B, 2, 3, L, D), (B, 2, 1, S, D), (B, 2, 1, S, D))
def grouped_by_broadcast(xp, q, k, v):
    return softmax(xp, scores(q, k) * 0.25) @ v


@case((B, L, H, D), (B, S, 2, D), (B, S, 2, D))
def grouped_by_repeat(xp, q, k, v):
    k, v = (xp.repeat(x, 2, axis=2).swapaxes(1, 2) for x in (k, v))
    return softmax(xp, scores(q.swapaxes(1, 2), k) * 0.25) @ v


@case((6, 2, L, D), (6, 2, L, D), (6, 2, L, D), (2, L, L), (3, L, L))
def shifted_windows(xp, q, k, v, bias, mask):
    s = (scores(q * 0.25, k) + bias[None]).reshape(2, 3, 2, L, L) + mask[None, :, None]
    return softmax(xp, s.reshape(6, 2, L, L)) @ v


@case(*QKV, (9, H))
def table_of_relative_biases(xp, q, k, v, table):
    bias = table[xp.clip(distances(xp, q, k), -4, 4) + 4].transpose(2, 0, 1)
    return softmax(xp, scores(q, k) + bias) @ v


@case((2, 2, 70, 8), (2, 2, 70, 8), (2, 2, 70, 8))
def alibi_with_padding(xp, q, k, v):
    far = distances(xp, q, k)
    slopes = xp.array([0.5, 0.125]).astype(q.dtype)[:, None, None]
    is_there = xp.arange(70) < xp.array([70, 41])[:, None, None, None]
    s = scores(q, k) - xp.abs(far).astype(q.dtype) * slopes
    return softmax(xp, xp.where((far >= 0) & is_there, s, -INF)) @ v


def draw(shapes, dtype, seed=0):
    rng = np.random.default_rng(seed)
    arrays = [
        mx.array(rng.uniform(-1, 1, shape).astype(np.float32)).astype(dtype) for shape in shapes
    ]
    mx.eval(arrays)
    return arrays


def as_numpy(array):
    return np.array(array.astype(mx.float64, stream=mx.cpu))


def kernels_of(*arrays):
    profile.reset()
    profile.enable(True)
    try:
        mx.eval(arrays)
    finally:
        profile.enable(False)
    return " ".join(name for name, *_ in profile.report())


def assert_fused(*arrays):
    names = kernels_of(*arrays)
    assert "attention" in names and not any(word in names for word in ("matmul", "gem", "blas"))


def assert_close(found, wanted, dtype=mx.float32):
    tolerance = {mx.float32: 2e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}[dtype]
    size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    assert found.dtype == dtype
    np.testing.assert_allclose(as_numpy(found), wanted, rtol=0, atol=tolerance * size + 1e-7)


def expected_gradients(program, arrays, cotangent):
    with mx.stream(mx.cpu):
        doubles = [x.astype(mx.float64) for x in [*arrays, cotangent]]
        _, found = mx.vjp(lambda *xs: program(mx, *xs), doubles[:-1], doubles[-1:])
        return [np.array(x) for x in found]


def has_gradient_kernel():
    return mx.default_device() == mx.cpu or not mx.metal.is_available()


def check(program, shapes, dtype=mx.float32):
    arrays = draw(shapes, dtype)
    wanted = program(np, *map(as_numpy, arrays))
    (cotangent,) = draw([wanted.shape], dtype, 1)
    result = program(mx, *arrays)
    (again,), gradients = mx.vjp(lambda *xs: program(mx, *xs), arrays, [cotangent])
    if has_gradient_kernel():
        assert_fused(result)
        assert_fused(again, gradients)
    for found in (result, again):
        assert_close(found, wanted, dtype)
    for found, want in zip(gradients, expected_gradients(program, arrays, cotangent), strict=True):
        assert_close(found, want, dtype)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_it_is_one_kernel_each_way(name, dtype):
    check(*CASES[name], dtype)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "key_size", "value_size"),
    [
        (mx.float32, 130, 67, 256, 256),
        (mx.float16, 65, 200, 192, 128),
        (mx.bfloat16, 150, 150, 100, 33),
        (mx.float16, 340, 30, 99, 5),
        (mx.bfloat16, 40, 1100, 64, 64),
    ],
    ids=str,
)
def test_any_head_size(dtype, queries, keys, key_size, value_size):
    shapes = [(2, 1, queries, key_size), (2, 1, keys, key_size), (2, 1, keys, value_size)]
    check(biased_then_scaled, [*shapes, (queries, keys)], dtype)


def masked(kind, fill):
    def program(xp, q, k, v):
        # Two documents, and some padding whose queries see nothing.
        document = xp.arange(q.shape[-2]) // 140
        keeps = (document[:, None] == document) & (distances(xp, q, k) >= 0)
        keeps = keeps & (document < 2) if fill > -INF else keeps
        s = scores(q, k) * 0.25
        if kind == "added":
            return softmax(xp, s + xp.where(keeps, 0.0, fill).astype(s.dtype)) @ v
        return softmax(xp, xp.where(keeps, s, fill)) @ v

    return program


LONG = 3 * [(1, 2, 300, 16)]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "fill"), [("where", -INF), ("where", -1e9), ("added", -INF)])
def test_skipped_blocks_change_nothing(kind, fill, dtype):
    check(masked(kind, fill), LONG, dtype)


@pytest.mark.parametrize("kind", ["where", "added"])
@pytest.mark.parametrize(("operand", "value"), [(1, np.nan), (2, np.nan), (2, INF), (1, 1e12)])
def test_hidden_keys_have_their_written_effect(kind, operand, value):
    arrays = draw(LONG, mx.float32)
    arrays[operand][0, 1, 200, 3] = value
    mx.eval(arrays)
    program = masked(kind, -INF if value != 1e12 else -1e9)
    with np.errstate(invalid="ignore"):
        wanted = program(np, *map(as_numpy, arrays))
    # float32 loses the padding's scores beside the -1e9.
    assert_close(program(mx, *arrays)[:, :, :280], wanted[:, :, :280])


@pytest.mark.parametrize("queries", [1, L])
def test_a_row_of_minus_infinities_is_nan(queries):
    q, k, v = draw([(1, 2, queries, D), (1, 2, S, D), (1, 2, S, D)], mx.float32)
    keeps = mx.array([True, False])[:, None, None]
    result = mx.softmax(mx.where(keeps, scores(q, k), -INF), axis=-1) @ v
    assert mx.isnan(result[0, 1]).all() and mx.isfinite(result[0, 0]).all()


def test_weights_that_are_needed_are_left_alone():
    q, k, v = draw(QKV, mx.float32)
    weights = mx.softmax(scores(q, k), axis=-1)
    assert "attention" not in kernels_of(weights @ v)

    def with_penalty(xp, q):
        weights = softmax(xp, scores(q, k.astype(q.dtype)))
        return (weights @ v).sum() + (weights * weights).sum()

    gradient = mx.grad(lambda q: with_penalty(mx, q))(q)
    assert "attention" not in kernels_of(gradient)
    assert_close(gradient, expected_gradients(with_penalty, [q], mx.array(1.0))[0])


@pytest.mark.parametrize(("length", "is_fused"), [(5, False), (300, True)])
def test_it_is_fused_only_where_that_is_quicker(monkeypatch, length, is_fused):
    monkeypatch.delenv("FERRULE_ALWAYS_FUSE_ATTENTION")
    q, k, v = draw(3 * [(3, length, 24)], mx.float32)
    program = masked("where", -INF)
    assert ("attention" in kernels_of(program(mx, q, k, v))) == is_fused
    gradient = mx.grad(lambda q: program(mx, q, k, v).sum())(q)
    assert ("attention" in kernels_of(gradient)) == is_fused


def test_a_mask_that_is_stored_is_skipped_alike():
    for length in (304, 301):  # With rows that are aligned, and that are not.
        keeps = np.tri(length, dtype=bool) & ~np.tri(length, k=-70, dtype=bool)

        def program(xp, q, k, v, keeps=keeps):
            return softmax(xp, xp.where(xp.array(keeps), scores(q, k), -INF)) @ v

        check(program, 3 * [(1, 2, length, 16)], mx.float16)


def test_a_stopped_gradient_stays_stopped():
    q, k, v = draw(QKV, mx.float32)
    loss = lambda q: (mx.softmax(mx.stop_gradient(scores(q, k)), axis=-1) @ v).sum()  # noqa: E731
    assert not mx.grad(loss)(q).any()


def test_a_softmax_over_the_queries_is_no_attention():
    q, k, v = draw(3 * [(2, S, D)], mx.float32)
    wanted = softmax(np, scores(as_numpy(q), as_numpy(k)), -2) @ as_numpy(v)
    assert_close(mx.softmax(scores(q, k), axis=-2) @ v, wanted)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: mx.compile(mx.grad(f, (0, 3))),
        lambda f: mx.grad(mx.checkpoint(f), (0, 3)),
        lambda f: mx.vmap(mx.grad(f, (0, 3)), (0, 0, 0, None)),
        lambda f: mx.grad(lambda *xs: mx.vmap(f, (0, 0, 0, None))(*xs).sum(), (0, 3)),
        lambda f: mx.grad(lambda *xs: sum((g * g).sum() for g in mx.grad(f, (0, 3))(*xs)), (1, 3)),
        lambda f: lambda *xs: mx.jvp(f, xs, xs)[1],
        lambda f: lambda *xs: mx.jvp(mx.grad(f, (0, 3)), xs, xs)[1],
    ],
    ids=["compile", "checkpoint", "vmap_of_grad", "grad_of_vmap", "second", "jvp", "jvp_of_grad"],
)
def test_under_transforms(transform):
    def loss(q, k, v, bias):
        s = mx.where(distances(mx, q, k) >= 0, mx.tanh(scores(q, k) + bias), -1e9)
        return (mx.softmax(s, axis=-1) @ v).square().sum()

    arrays = draw([*QKV, (H, L, S)], mx.float32)
    with mx.stream(mx.cpu):
        wanted = [np.array(x) for x in transform(loss)(*(x.astype(mx.float64) for x in arrays))]
    for found, want in zip(transform(loss)(*arrays), wanted, strict=True):
        assert_close(found, want)


@pytest.mark.usefixtures("no_garbage")
def test_in_the_body_of_a_scan():
    def layers(xp, q, k, v):
        return xp.scan(lambda q, own: (scaled(xp, q, *own), None), q, (k, v))[0].sum()

    arrays = draw([(1024, 8), (9, 1024, 8), (9, 1024, 8)], mx.float32)
    gradient = mx.grad(lambda q: layers(mx, q, *arrays[1:]))(arrays[0])
    if has_gradient_kernel():
        assert peak_of(gradient) < 3 * 2**20  # The scores of one turn would take 4 MiB.
    arrays = [x[..., :30, :] for x in arrays]
    gradient = mx.grad(lambda k: layers(mx, arrays[0], k, arrays[2]))(arrays[1])
    assert_close(gradient, expected_gradients(layers, arrays, mx.array(1.0))[1])


def test_its_gradient_exports(tmp_path):
    program, shapes = CASES["alibi_with_padding"]
    gradient = mx.grad(lambda *xs: program(mx, *xs).sum(), (0, 1, 2))
    arrays = draw(shapes, mx.float32)
    mx.export_function(str(tmp_path / "f.mlxfn"), gradient, *arrays)
    found = mx.import_function(str(tmp_path / "f.mlxfn"))(*arrays)
    wanted = expected_gradients(program, arrays, mx.ones(shapes[0]))
    for got, want in zip(found, wanted, strict=True):
        assert_close(got, want)


@pytest.mark.usefixtures("no_garbage")
def test_formulas_of_positions_take_no_room():
    q, k, v = draw(3 * [(2, 2, 2048, 8)], mx.float32)

    def loss(q):
        far = distances(mx, q, k)
        is_there = mx.arange(2048) < mx.array([2048, 1000])[:, None, None, None]
        s = scores(q, k) - mx.abs(far) * mx.array([0.5, 0.125])[:, None, None]
        return (mx.softmax(mx.where((far >= 0) & is_there, s, -INF), axis=-1) @ v).sum()

    # One matrix of bools would take 4 MiB.
    assert peak_of(loss(q)) < 3 * 2**20
    assert "matmul" not in kernels_of(mx.grad(loss)(q))


@pytest.mark.parametrize("mode", ["plain", "grad"])
def test_in_random_graphs(device, mode):
    for seed in range(10 if device == mx.cpu else 2):
        check_seed(FIRST_SEED_WITH_PATTERNS + seed, mode, most_elements=20_000)


def quantized_attention(q, keys, values, mask, **coding):
    """As mlx-lm calls it for a quantized cache."""
    batch, heads, queries, size = q.shape
    q = (q * size**-0.5).reshape(batch, keys[0].shape[1], -1, queries, size)
    keys, values = ([part[:, :, None] for part in parts] for parts in (keys, values))
    s = mx.quantized_matmul(q, *keys, transpose=True, **coding)
    weights = mx.softmax(mx.where(mask, s, mx.finfo(s.dtype).min), axis=-1, precise=True)
    result = mx.quantized_matmul(weights, *values, transpose=False, **coding)
    return result.reshape(batch, heads, queries, size)


@pytest.mark.parametrize(
    ("bits", "queries", "keys", "dtype"),
    [
        (8, 1, 45, mx.bfloat16),
        (4, 2, 45, mx.float32),
        (3, 1, 45, mx.float16),
        (6, 20, 45, mx.float32),
        (4, 3, 3000, mx.bfloat16),
        (5, 2, 3000, mx.float32),
    ],
    ids=str,
)
def test_over_a_quantized_cache(bits, queries, keys, dtype):
    coding = {"bits": bits, "group_size": 32}
    q, *caches = draw([(2, 8, queries, 64), (2, 2, keys + 9, 64), (2, 2, keys + 9, 64)], dtype)
    caches = [[part[:, :, :keys] for part in mx.quantize(x, **coding)] for x in caches]
    mask = mx.array(np.tri(queries, keys, keys - queries, bool))
    mx.eval(caches)
    k, v = (as_numpy(mx.dequantize(*parts, **coding)).repeat(4, 1) for parts in caches)
    result = quantized_attention(q, *caches, mask, **coding)
    assert_fused(result)
    wanted = softmax(np, np.where(np.array(mask), scores(as_numpy(q), k) / 8, -INF)) @ v
    assert_close(result, wanted, dtype)
