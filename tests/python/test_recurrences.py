"""The gated delta rule, gated linear attention and Mamba's scans, against loops in NumPy."""

import numpy as np
import pytest

import ferrule
import ferrule.core as mx

KINDS = ["delta", "delta by channel", "linear", "linear by channel", "rwkv", "mamba2", "mamba1"]


def operands_of(kind, batch, length, key_heads, heads, key_size, value_size):
    random = np.random.default_rng(length + key_size)
    keys, by_head = (batch, length, key_heads, key_size), (batch, length, heads)

    def unit_vectors():
        vectors = random.normal(size=keys)
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    given = {"q": unit_vectors(), "k": unit_vectors()}
    given["v"] = random.normal(size=(*by_head, value_size))
    given["state"] = random.normal(size=(batch, heads, value_size, key_size))
    if "mamba" in kind:
        given["A"] = -0.3 * random.random((heads, key_size) if kind == "mamba1" else heads)
    else:
        has_channels = kind not in ("delta", "linear")
        given["decay"] = random.random((*by_head, key_size) if has_channels else by_head) ** 0.1
        given["decay"][-1, length // 2, 0] = 0  # As a gate does that underflows.
    if "mamba" in kind or "delta" in kind:
        given["rate"] = random.random(by_head)
    if kind == "rwkv":
        given["a"] = -unit_vectors()
        given["b"] = -given["a"] * random.random(keys)
    return {name: value.astype(np.float32) for name, value in given.items()}


def run(given, mask=None):
    q, k, v, state = (given.get(name) for name in ("q", "k", "v", "state"))
    if "A" in given:
        return mx.fast.state_space_scan(v, given["rate"], given["A"], k, q, state, mask)
    if "rate" in given:
        return mx.fast.gated_delta_update(q, k, v, given["decay"], given["rate"], state, mask)
    low_rank = (given["a"], given["b"]) if "a" in given else None
    return mx.fast.gated_linear_attention(q, k, v, given["decay"], state, mask, low_rank=low_rank)


def reference(given, mask=None):
    batch, length, heads, _ = given["v"].shape
    state, outputs = given["state"].astype(np.float64), []
    for t in range(length):
        now = {name: value[:, t] for name, value in given.items() if name not in ("A", "state")}
        rows = {n: np.repeat(x, heads // x.shape[1], 1)[:, :, None] for n, x in now.items()}
        rate = now.get("rate", np.ones((batch, heads)))[..., None, None]
        decay = np.exp(rate * given["A"].reshape(heads, 1, -1)) if "A" in given else rows["decay"]
        after = state * decay.reshape(batch, heads, 1, -1)
        update = now["v"][..., None]
        if "rate" in given and "A" not in given:
            update = update - (after * rows["k"]).sum(-1, keepdims=True)
        after = after + rate * update * rows["k"]
        if "a" in given:
            after += (state * rows["a"]).sum(-1, keepdims=True) * rows["b"]
        is_kept = np.ones(batch, bool) if mask is None else mask[:, t]
        state = np.where(is_kept[:, None, None, None], after, state)
        outputs.append(np.where(is_kept[:, None, None], (state * rows["q"]).sum(-1), 0))
    return np.stack(outputs, 1), state


def arrays_of(given, dtype=mx.float32):
    narrow = ("q", "k", "v", "a", "b")
    return {n: mx.array(x).astype(dtype if n in narrow else mx.float32) for n, x in given.items()}


def numbers_of(a):
    return np.array(a.astype(mx.float32))


def assert_close(found, expected, tolerance=1e-5):
    for got, wanted in zip(found, expected, strict=True):
        assert got.shape == wanted.shape
        assert np.abs(numbers_of(got) - wanted).max() <= tolerance * np.abs(wanted).max()


def heavy_but(kept):
    return [pytest.param(kind, marks=[] if kind == kept else pytest.mark.heavy) for kind in KINDS]


@pytest.mark.parametrize("kind", heavy_but("rwkv"))
def test_a_masked_prompt_whose_padding_is_not_a_number(device, kind):
    given = operands_of(kind, 2, 19, 2, 4, 5, 3)
    mask = np.random.default_rng(0).random((2, 19)) < 0.7
    expected = reference(given, mask)
    for name in given.keys() - {"A", "state"}:
        given[name][~mask] = np.nan
    assert_close(run(arrays_of(given), mx.array(mask)), expected)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("sizes", "dtype", "tolerance"),
    [
        ((3, 1, 2, 4, 128, 128), mx.bfloat16, 1e-2),
        ((2, 150, 2, 6, 128, 72), mx.bfloat16, 2e-2),
        ((1, 70, 1, 5, 40, 64), mx.bfloat16, 2e-2),
        ((1, 70, 1, 1, 256, 8), mx.bfloat16, 2e-2),
        ((2, 300, 1, 40, 16, 1), mx.float16, 2e-3),
        ((1, 70, 1, 2, 64, 16), mx.float16, 3e-3),
        ((2, 33, 1, 200, 1, 1), mx.float32, 1e-5),
        ((1, 18, 1, 2, 301, 7), mx.float32, 1e-5),
        ((1, 3, 1, 1, 600, 2), mx.float32, 1e-5),
    ],
)
def test_sizes_and_dtypes(device, kind, sizes, dtype, tolerance):
    arrays = arrays_of(operands_of(kind, *sizes), dtype)
    outputs, state = run(arrays)
    assert (outputs.dtype, state.dtype) == (dtype, mx.float32)
    expected = reference({name: numbers_of(a) for name, a in arrays.items()})
    assert_close((outputs, state), expected, tolerance)


def check_gradients(given):
    """Each against the reference's difference quotient in one random direction."""
    random = np.random.default_rng(1)
    weights = [random.normal(size=given[name].shape).astype(np.float32) for name in ("v", "state")]

    def loss(results, convert):
        return sum((a * convert(w)).sum() for a, w in zip(results, weights, strict=True))

    gradients = mx.grad(lambda arrays: loss(run(arrays), mx.array))(arrays_of(given))
    mx.eval(gradients)
    for name, value in given.items():
        way = random.normal(size=value.shape)
        ends = [loss(reference({**given, name: value + h * way}), np.array) for h in (1e-6, -1e-6)]
        terms = np.array(gradients[name]) * way
        assert abs(terms.sum() - (ends[0] - ends[1]) / 2e-6) < 1e-4 * np.linalg.norm(terms), name


@pytest.mark.parametrize("kind", heavy_but("rwkv"))
def test_gradients(device, kind):
    check_gradients(operands_of(kind, 2, 19, 2, 4, 5, 3))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "sizes", [(1, 270, 1, 2, 4, 2), (2, 20, 1, 2, 128, 70), (1, 3, 1, 2, 600, 2)]
)
def test_gradients_of_long_and_wide_layers(device, kind, sizes):
    check_gradients(operands_of(kind, *sizes))


@pytest.mark.heavy
def test_a_value_that_is_not_finite_spoils_no_earlier_output(device):
    arrays = arrays_of(operands_of("delta", 1, 100, 1, 2, 64, 64), mx.bfloat16)
    expected = numbers_of(run(arrays)[0])[:, :50]
    arrays["v"][0, 50, 1, 3] = float("inf")
    outputs = run(arrays)[0]
    assert_close([outputs[:, :50]], [expected], 2e-2)
    assert not mx.isfinite(outputs[0, 50:, 1, 3]).any()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["delta", "rwkv"])
def test_operands_that_are_reversed_or_not_aligned(device, kind):
    arrays = arrays_of(operands_of(kind, 2, 70, 1, 2, 16, 8), mx.bfloat16)
    expected = reference({name: numbers_of(a) for name, a in arrays.items()})
    backward = {name: mx.contiguous(a[::-1, ::-1]) for name, a in arrays.items()}
    longer = {name: mx.concatenate([a[..., :1], a], -1) for name, a in arrays.items()}
    mx.eval(backward, longer)
    assert_close(run({name: a[::-1, ::-1] for name, a in backward.items()}), expected, 2e-2)
    assert_close(run({name: a[..., 1:] for name, a in longer.items()}), expected, 2e-2)


def test_one_launch_gives_the_outputs_and_the_state(device):
    given = operands_of("delta", 2, 1, 1, 2, 8, 3)
    arrays = arrays_of(given)
    mx.eval(arrays)
    before = ferrule.counters().dispatches
    outputs, state = run(arrays)
    mx.eval(outputs)
    mx.eval(state)
    assert ferrule.counters().dispatches - before == 1
    assert_close((outputs, state), reference(given))


@pytest.mark.heavy
def test_transforms(device, tmp_path):
    given = operands_of("delta", 2, 5, 1, 2, 4, 3)
    arrays, expected = arrays_of(given), reference(given)

    def of_values(v):
        return run({**arrays, "v": v})

    doubled = reference({**given, "v": 2 * given["v"]})
    stacked = mx.vmap(of_values)(mx.stack([arrays["v"], 2 * arrays["v"]]))
    assert_close(stacked, [np.stack(pair) for pair in zip(expected, doubled, strict=True)])
    # The results are affine in v.
    tangents = mx.jvp(of_values, [arrays["v"]], [arrays["v"]])[1]
    assert_close(tangents, [b - a for a, b in zip(expected, doubled, strict=True)])
    gradient = mx.grad(lambda v: (of_values(v)[0] ** 2).sum() / 2)
    curvature = (
        mx.grad(lambda v: (gradient(v) * arrays["v"]).sum())(arrays["v"]) * arrays["v"]
    ).sum()
    assert curvature.item() == pytest.approx(((doubled[0] - expected[0]) ** 2).sum(), rel=1e-4)
    path = str(tmp_path / "layer.mlxfn")
    mx.export_function(path, lambda v: (*of_values(v), gradient(v)), arrays["v"])
    assert_close(
        mx.import_function(path)(arrays["v"]), [*expected, np.array(gradient(arrays["v"]))]
    )


@pytest.mark.heavy
def test_a_gradient_keeps_few_states(device):
    arrays = arrays_of(operands_of("delta", 1, 2048, 1, 1, 128, 128))
    mx.eval(arrays)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(mx.grad(lambda given: run(given)[0].sum())(arrays))
    assert mx.get_peak_memory() - before < 2048 * arrays["state"].nbytes / 2


@pytest.mark.parametrize("sizes", [(2, 0, 1, 2, 4, 3), (0, 3, 1, 2, 4, 3), (2, 3, 1, 2, 0, 3)])
def test_empty_operands_leave_the_state(sizes):
    batch, length, key_heads, heads, key_size, value_size = sizes
    k, v = (
        mx.ones((batch, length, key_heads, key_size)),
        mx.ones((batch, length, heads, value_size)),
    )
    state = mx.ones((batch, heads, value_size, key_size))
    outputs, last = mx.fast.gated_linear_attention(k, k, v, mx.ones(v.shape[:3]), state)
    assert mx.array_equal(outputs, mx.zeros_like(v)) and mx.array_equal(last, state)


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("mamba2", "A", r"state_space_scan: A must have shape \(4,\)"),
        ("mamba2", "k", "B must have shape"),
        ("rwkv", "b", "low_rank must have shape"),
        ("delta", "state", "gated_delta_update: the state must have shape"),
        ("linear", "decay", "gamma must have shape"),
    ],
)
def test_a_wrong_shape_is_named(kind, name, message):
    arrays = arrays_of(operands_of(kind, 2, 3, 2, 4, 5, 3))
    with pytest.raises(ValueError, match=message):
        run({**arrays, name: arrays[name][1:]})


@pytest.mark.heavy
@pytest.mark.parametrize(("length", "dilation", "padding"), [(1, 1, 0), (20, 2, 3)])
def test_the_short_convolution_before_a_recurrence(device, length, dilation, padding):
    random = np.random.default_rng(0)
    shapes = [(2, 3, 64), (2, length, 64), (64, 4, 1)]
    given = [random.normal(size=shape).astype(np.float32) for shape in shapes]
    arrays = list(map(mx.array, given))
    mx.eval(arrays)

    def convolve(window, x, weights):
        return mx.conv1d(mx.concatenate([window, x], 1), weights, 1, padding, dilation, 64)

    padded = np.pad(np.concatenate(given[:2], 1), [(0, 0), (padding, padding), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 3 * dilation + 1, 1)
    expected = (windows[..., ::dilation] * given[2][..., 0]).sum(-1)
    before = ferrule.counters().dispatches
    activated = mx.tanh(convolve(*arrays))
    mx.eval(activated)
    assert length > 1 or ferrule.counters().dispatches - before == 1
    assert_close([activated], [np.tanh(expected)])
    # It is linear in what it slides over.
    of_window, of_x = mx.grad(lambda *a: (convolve(*a) ** 2).sum() / 2, (0, 1))(*arrays)
    total = (of_window * arrays[0]).sum() + (of_x * arrays[1]).sum()
    assert total.item() == pytest.approx((expected**2).sum(), rel=1e-4)
