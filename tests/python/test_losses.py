"""Losses against float64 NumPy: in 16 bits, at infinities and ties, and with labels to ignore."""

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from arrays import sample, to_numpy
from ferrule.nn import losses
from pressure import peak_of

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]

INF = np.inf
LABELS = np.array([4, 0, 2, 2])


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def huber(error, delta):
    return np.where(abs(error) < delta, error**2 / 2, delta * (abs(error) - delta / 2))


def length(x, p=2):
    return ((abs(x) ** p).sum(-1) + 1e-6) ** (1 / p)


def binary(logs_of_yes, logs_of_no, targets):
    return -(targets * logs_of_yes + (1 - targets) * logs_of_no)


# The loss, its options, the range of each array, and its formula.
CASES = [
    (
        "cross_entropy",
        {"targets": LABELS},
        [(90, 100)],
        lambda x: -log_softmax(x)[range(4), LABELS],
    ),
    (
        "cross_entropy",
        {"targets": LABELS, "label_smoothing": 0.1},
        [(90, 100)],
        lambda x: -(log_softmax(x) * (0.9 * np.eye(5)[LABELS] + 0.02)).sum(-1),
    ),
    ("cross_entropy", {}, [(90, 100), (0, 0.4)], lambda x, t: -(t * log_softmax(x)).sum(-1)),
    ("nll_loss", {"targets": LABELS}, [(-9, 0)], lambda x: -x[range(4), LABELS]),
    (
        "binary_cross_entropy",
        {},
        [(-12, 12), (0.9, 1)],
        lambda x, t: binary(-np.logaddexp(0, -x), -np.logaddexp(0, x), t),
    ),
    (
        "binary_cross_entropy",
        {"with_logits": False},
        [(1e-4, 2e-3), (0, 1e-3)],
        lambda p, t: binary(np.log(p), np.log1p(-p), t),
    ),
    ("l1_loss", {}, [(-9, 9)] * 2, lambda a, b: abs(a - b)),
    ("mse_loss", {}, [(-20, 20)] * 2, lambda a, b: (a - b) ** 2),
    ("huber_loss", {"delta": 3.3}, [(-9, 9)] * 2, lambda a, b: huber(a - b, 3.3)),
    ("smooth_l1_loss", {"beta": 900}, [(-900, 900)] * 2, lambda a, b: huber(a - b, 900) / 900),
    ("log_cosh_loss", {}, [(-30, 30)] * 2, lambda a, b: np.log(np.cosh(a - b))),
    ("log_cosh_loss", {}, [(-0.02, 0.02)] * 2, lambda a, b: np.log(np.cosh(a - b))),
    (
        "gaussian_nll_loss",
        {},
        [(-400, 400), (-400, 400), (500, 900)],
        lambda a, b, v: (np.log(v) + (a - b) ** 2 / v) / 2,
    ),
    ("kl_div_loss", {}, [(-4, -1)] * 2, lambda x, t: (np.exp(t) * (t - x)).sum(-1)),
    ("hinge_loss", {}, [(-2, 2)] * 2, lambda x, t: np.maximum(1 - x * t, 0)),
    (
        "margin_ranking_loss",
        {"margin": 0.3},
        [(-2, 2)] * 3,
        lambda a, b, t: np.maximum(0.3 - t * (a - b), 0),
    ),
    *[
        (
            "triplet_loss",
            {"p": p},
            [(-900, 900), (-3000, 3000), (-900, 900)],
            lambda a, b, c, p=p: np.maximum(length(a - b, p) - length(a - c, p) + 1, 0),
        )
        for p in (1, 2, 12)
    ],
    (
        "cosine_similarity_loss",
        {},
        [(-900, 900)] * 2,
        lambda a, b: (a * b).sum(1) / length(a) / length(b),
    ),
]


def differences(function, x):
    steps = 1e-6 * abs(x).max() * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(function(x + h) - function(x - h)) / (2 * h.max()) for h in steps]
    return np.reshape(slopes, x.shape)


def assert_rounded_once(got, want, dtype):
    assert got.dtype == dtype
    limits = mx.finfo(dtype)
    floor = 2e-6 * abs(want).max() + limits.eps * limits.smallest_normal
    np.testing.assert_allclose(to_numpy(got), want, rtol=0.51 * limits.eps, atol=floor)


@pytest.mark.parametrize(("name", "options", "ranges", "formula"), CASES, ids=[c[0] for c in CASES])
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16, mx.float32], ids=str)
def test_values_and_gradients_are_rounded_once(name, options, ranges, formula, dtype):
    pairs = [sample((4, 5), dtype, *bounds, seed) for seed, bounds in enumerate(ranges)]
    (first, *rest), (x, *others) = zip(*pairs, strict=True)
    options = {key: mx.array(v) if key == "targets" else v for key, v in options.items()}

    def loss(first, reduction):
        return getattr(losses, name)(first, *rest, **options, reduction=reduction)

    want = formula(x, *others)
    for reduction, expected in [("none", want), ("mean", want.mean()), ("sum", want.sum())]:
        assert_rounded_once(loss(first, reduction), expected, dtype)
    slopes = differences(lambda x: formula(x, *others).mean(), x)
    assert_rounded_once(mx.grad(loss)(first, "mean"), slopes, dtype)


def test_a_result_that_fits_is_not_lost_on_the_way():
    errors = mx.array([1000] + [0] * 99, mx.float16)
    assert losses.mse_loss(errors, mx.zeros_like(errors)).item() == 10000
    for size in (2.0**100, 2.0**-100):
        x = mx.array([[3 * size, 4 * size]], mx.bfloat16)
        assert losses.cosine_similarity_loss(x, x, eps=0).item() == 1
    x = mx.array([[3 * 2.0**100, 4 * 2.0**100]], mx.bfloat16)
    assert losses.triplet_loss(x, x * 0, x).item() == 5 * 2.0**100
    pixels = mx.array([0, 200], mx.uint8)
    assert losses.l1_loss(pixels, pixels[::-1]).item() == 200


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_impossible_classes(as_probabilities):
    def run(label, **options):
        target = mx.eye(3)[label : label + 1] if as_probabilities else mx.array([label])
        loss = mx.value_and_grad(lambda x: losses.cross_entropy(x, target, **options).sum())
        value, slopes = loss(mx.array([[1.0, 1.0, -INF]]))
        return [value.item(), *slopes[0].tolist()]

    np.testing.assert_allclose(run(0), [np.log(2), -0.5, 0.5, 0], rtol=1e-6)
    assert run(2) == [INF, 0.5, 0.5, -1]
    assert run(2, weights=mx.zeros(1)) == [0, 0, 0, 0]
    np.testing.assert_allclose(run(0, label_smoothing=0.3), [INF, -0.3, 0.4, -0.1], rtol=1e-5)


def test_certain_logits_and_log_probabilities():
    logits, targets = mx.array([-INF, INF, -INF]), mx.array([0.0, 1.0, 1.0])
    assert losses.binary_cross_entropy(logits, targets, reduction="none").tolist() == [0, 0, INF]
    slopes = mx.grad(losses.binary_cross_entropy)(logits, targets, reduction="sum")
    assert slopes.tolist() == [0, 0, -1]
    logs = mx.array([0.0, -INF])
    value, slopes = mx.value_and_grad(losses.kl_div_loss, (0, 1))(logs, logs)
    assert (value.item(), slopes[0].tolist(), slopes[1].tolist()) == (0, [-1, 0], [1, 0])


def test_gradients_at_lengths_of_zero():
    zero, other = mx.zeros((1, 2), mx.float16), mx.array([[3, 4]], mx.float16)
    cosine = mx.grad(lambda a, b: losses.cosine_similarity_loss(a, b).sum(), (0, 1))
    assert [slopes.tolist() for slopes in cosine(zero, other)] == [[[0, 0]]] * 2
    for p in (1, 2, 3):
        triplet = mx.grad(lambda a, p=p: losses.triplet_loss(a, zero, zero, p=p, eps=0).sum())
        assert triplet(zero).tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("loss", "derivatives"),
    [
        (lambda x: losses.binary_cross_entropy(x, mx.array(0.25)), [0.25, 0.25, 0, -0.125]),
        (lambda x: losses.huber_loss(x, mx.array(0.0)), [0, 1, 0, 0]),
        (lambda x: losses.smooth_l1_loss(x, mx.array(0.0), 0.5), [0, 2, 0, 0]),
        (lambda x: losses.log_cosh_loss(x, mx.array(0.0)), [0, 1, 0, -2]),
        (lambda x: losses.cross_entropy(x * mx.arange(2), mx.array(0)), [0.5, 0.25, 0, -0.125]),
    ],
)
def test_higher_derivatives_at_zero(loss, derivatives):
    for want in derivatives:
        loss = mx.grad(loss)
        assert loss(mx.array(0.0)).item() == pytest.approx(want, abs=1e-6)


LABELLED = {
    "plain": losses.cross_entropy,
    "smoothed": lambda x, y, **more: losses.cross_entropy(x, y, label_smoothing=0.2, **more),
    "weighted": lambda x, y, **more: losses.cross_entropy(x, y, mx.full(y.shape, 2.0), **more),
    "first axis": lambda x, y, **more: losses.cross_entropy(x.T, y, axis=0, **more),
    "nll": losses.nll_loss,
}


@pytest.mark.parametrize("name", LABELLED)
@pytest.mark.parametrize("classes", [5, 500])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_label_minus_100_is_as_if_its_example_were_absent(name, classes, reduction):
    loss = mx.value_and_grad(lambda x, y: LABELLED[name](x, y, reduction=reduction))
    x, labels = sample((5, classes))[0], mx.array([1, 3, -100, -100, -100], mx.int8)
    x[3], x[4] = np.nan, -INF
    (value, slopes), (want, wanted_slopes) = loss(x, labels), loss(x[:2], labels[:2])
    assert value.item() == pytest.approx(want.item())
    np.testing.assert_allclose(slopes, np.pad(wanted_slopes, [(0, 3), (0, 0)]), atol=1e-6)
    value, slopes = loss(x[2:], labels[2:])
    assert value.item() == 0 and not slopes.any()


@pytest.mark.parametrize("name", LABELLED)
def test_any_other_label_out_of_range_gives_nan(name):
    x = mx.zeros((2, 150))
    for label, dtype in [
        (-1, mx.int32),
        (150, mx.int32),
        (156, mx.uint8),
        (2**32 - 100, mx.uint32),
        (2**32 + 1, mx.int64),
        (2**64 - 100, mx.uint64),
    ]:
        labels = mx.array([0, label], dtype)
        assert mx.isnan(LABELLED[name](x, labels)).tolist() == [False, True]
        assert mx.isnan(LABELLED[name](x, labels, reduction="mean"))
    with pytest.raises(ValueError, match="integers"):
        LABELLED[name](x, mx.zeros(2))


def test_an_ignored_label_is_no_fault_to_the_checker():
    previous = ferrule.set_checking(True)
    try:
        assert losses.cross_entropy(mx.zeros((1, 5)), mx.array([-100])).item() == 0
    finally:
        ferrule.set_checking(previous)


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize(("name", "options", "ranges", "formula"), CASES, ids=[c[0] for c in CASES])
def test_no_float32_copy_of_16_bit_inputs_is_stored(name, options, ranges, formula):
    arrays = [mx.random.uniform(*bounds, (1024, 2048), mx.bfloat16) for bounds in ranges]
    options = options | ({"targets": mx.arange(1024)} if "targets" in options else {})
    mx.eval(arrays)
    loss = mx.value_and_grad(getattr(losses, name))
    assert peak_of(loss(*arrays, **options, reduction="mean")) < 2 * arrays[0].nbytes
