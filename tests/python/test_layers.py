"""Layers, activations, losses and initialisers against MLX's: values, and gradients."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import ferrule.core as mx
from ferrule import nn
from ferrule.utils import tree_flatten, tree_unflatten

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def libraries(mlx):
    return SimpleNamespace(mx=mx, nn=nn), SimpleNamespace(
        mx=mlx, nn=importlib.import_module("mlx.nn")
    )


def draw(*shape, low=-2, high=2):
    rng = np.random.default_rng([len(shape), *shape, abs(int(10 * low))])
    return rng.uniform(low, high, shape).astype(np.float32)


def assert_same_trees(got, want, tolerance=3e-5):
    got, want = dict(tree_flatten(got)), dict(tree_flatten(want))
    assert list(got) == list(want)
    for path, array in got.items():
        expected = np.array(want[path])
        assert (np.array(array).dtype, array.shape) == (expected.dtype, expected.shape), path
        scale = max(1, np.abs(expected).max())
        np.testing.assert_allclose(array, expected, atol=tolerance * scale, rtol=0, err_msg=path)


def arrays_of(library, values):
    return [library.mx.array(each) if isinstance(each, np.ndarray) else each for each in values]


def values_and_gradients(library, layer, inputs):
    """For the layer's parameters, and for the first input if that is a float."""
    first, *rest = arrays_of(library, inputs)

    def loss(parameters, x):
        layer.update(parameters)
        outputs = layer(x, *rest)
        leaves = [leaf for _, leaf in tree_flatten(outputs)]
        return sum((y * library.mx.array(draw(*y.shape))).sum() for y in leaves), outputs

    library.mx.random.seed(1)
    wanted = (0, 1) if first.dtype == library.mx.float32 else 0
    (_, outputs), gradients = library.mx.value_and_grad(loss, wanted)(
        layer.trainable_parameters(), first
    )
    return outputs, gradients, layer.parameters()


X, IMAGE, VOLUME = draw(2, 5, 8), draw(2, 7, 6, 4), draw(2, 5, 4, 6, 4)
MEMORY = draw(2, 3, 8)
CAUSAL = np.triu(np.full((5, 5), -1e9, np.float32), 1)
PLAIN = """CELU ELU GELU GLU HardShrink HardTanh Hardswish Identity LeakyReLU LogSigmoid LogSoftmax
Mish PReLU ReLU ReLU2 ReLU6 SELU SiLU Sigmoid Softmax Softmin Softplus Softshrink Softsign Step
Tanh Dropout""".split()  # noqa: SIM905
LAYERS = [(name, (), [4 * X]) for name in PLAIN] + [
    ("CELU", (0.5,), [X]),
    ("ELU", (0.5,), [X]),
    ("GELU", ("precise",), [X]),
    ("GELU", ("tanh",), [X]),
    ("GELU", ("fast",), [X]),
    ("GLU", (0,), [X]),
    ("HardShrink", (1.0,), [X]),
    ("LeakyReLU", (0.3,), [X]),
    ("PReLU", (8, 0.1), [X]),
    ("Softshrink", (1.0,), [X]),
    ("Step", (0.7,), [X]),
    ("Dropout", (0.2,), [X]),
    ("Dropout2d", (0.4,), [IMAGE]),
    ("Dropout2d", (0.4,), [IMAGE[0]]),
    ("Dropout3d", (0.4,), [VOLUME]),
    ("Linear", (8, 3), [X]),
    ("Linear", (8, 3, False), [X[0, 0]]),
    ("Bilinear", (8, 4, 3), [X, draw(2, 5, 4)]),
    ("Embedding", (6, 4), [np.int32([[1, 5, 1], [0, 2, 1]])]),
    ("Conv1d", (8, 6, 3, 2, 1, 1, 2), [X]),
    ("Conv1d", (8, 8, 2, 1, 0, 2, 8, False), [X]),
    ("Conv2d", (4, 6, (3, 2), (2, 1), (1, 0)), [IMAGE]),
    ("Conv2d", (4, 6, 2, 1, 2, (2, 1), 2), [IMAGE]),
    ("Conv3d", (4, 3, (2, 3, 1), 2, 1, 1, False), [VOLUME]),
    ("ConvTranspose1d", (8, 3, 3, 2, 1, 1, 1), [X]),
    ("ConvTranspose2d", (4, 3, (2, 3), (2, 1), (0, 1), 2), [IMAGE]),
    ("ConvTranspose3d", (4, 2, 2, 2), [VOLUME]),
    ("LayerNorm", (8,), [X]),
    ("LayerNorm", (8, 0.1, True, False), [X]),
    ("LayerNorm", (8, 0.1, False), [X]),
    ("RMSNorm", (8, 0.1), [X]),
    ("InstanceNorm", (4, 0.1, True), [IMAGE]),
    ("InstanceNorm", (8,), [X]),
    ("GroupNorm", (2, 4), [IMAGE]),
    ("GroupNorm", (2, 8, 0.1, True, True), [X]),
    ("BatchNorm", (4, 0.1, 0.3), [IMAGE]),
    ("BatchNorm", (8, 0.1, 0.3, False, False), [X[0]]),
    ("MaxPool1d", (2,), [X]),
    ("MaxPool2d", ((3, 2), (2, 1), 1), [IMAGE]),
    ("MaxPool3d", (2,), [VOLUME]),
    ("AvgPool1d", (3, 1, 1), [X]),
    ("AvgPool2d", (2,), [IMAGE]),
    ("AvgPool3d", (2, (1, 3, 2), (1, 0, 0)), [VOLUME]),
    ("RoPE", (8,), [X]),
    ("RoPE", (4, True, 100, 0.5), [X, 3]),
    ("RoPE", (8, False, 100, 1.0, None, 0.5), [X]),
    ("RoPE", (8, True, 100, 1.0, None, 0.9), [X]),
    ("RoPE", (4, False, 100, 1.0, np.float32([2, 5])), [X]),
    ("SinusoidalPositionalEncoding", (6,), [X[0]]),
    ("SinusoidalPositionalEncoding", (8, 0.01, 2, 1.5, True, True), [X[0]]),
    ("ALiBi", (), [draw(2, 4, 5, 5)]),
    ("ALiBi", (), [draw(1, 6, 2, 5), 3, draw(2, 5)]),
    ("RNN", (8, 3), [X]),
    ("RNN", (8, 3, False), [X[0], draw(3)]),
    ("GRU", (8, 3), [X, draw(2, 3)]),
    ("GRU", (8, 3), [X]),
    ("GRU", (8, 3, False), [X[0]]),
    ("LSTM", (8, 3), [X]),
    ("LSTM", (8, 3, False), [X, draw(2, 3), draw(2, 3, low=0)]),
    ("MultiHeadAttention", (8, 2), [X, X, X, CAUSAL]),
    ("MultiHeadAttention", (4, 2, 8, 8, 8, 6, 3, True), [X, MEMORY, MEMORY]),
    ("TransformerEncoderLayer", (8, 2, 6, 0.2), [X, CAUSAL]),
    ("TransformerEncoderLayer", (8, 2, 6, 0.2, abs, False), [X, None]),
    ("TransformerDecoderLayer", (8, 2, 6, 0.2), [X, MEMORY, CAUSAL, None]),
    ("TransformerDecoderLayer", (8, 2, 6, 0.2, abs, False), [X, MEMORY, CAUSAL, None]),
    ("TransformerEncoder", (2, 8, 2, 6, 0.0, abs, True, True), [X, CAUSAL]),
    ("TransformerDecoder", (1, 8, 2), [X, MEMORY, CAUSAL, None]),
    ("Transformer", (8, 2, 1, 1), [MEMORY, X, None, CAUSAL, None]),
]
LAYERS += [
    ("Upsample", (factor, *options), [IMAGE])
    for factor in (2, (1.5, 0.5), (0.6, 2.7))
    for options in [
        ("nearest",),
        *[(mode, *flags) for mode in ("linear", "cubic") for flags in [(), (True,), (False, True)]],
    ]
]


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "arguments", "inputs"), LAYERS, ids=[row[0] for row in LAYERS])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_layers(libraries, name, arguments, inputs, training):
    starts, results = [], []
    for library in libraries:
        library.mx.random.seed(0)
        layer = getattr(library.nn, name)(*arrays_of(library, arguments)).train(training)
        starts.append(layer.parameters())
        moved = [
            (path, weight + library.mx.array(draw(*weight.shape, low=0, high=0.2)))
            for path, weight in tree_flatten(starts[-1])
        ]
        layer.update(tree_unflatten(moved))
        results.append(values_and_gradients(library, layer, inputs))
    assert_same_trees(*starts, 1e-6)
    assert_same_trees(*results)


def maxima_of_laid_out_windows(x, kernel, stride, padding):
    x = mx.pad(x, [(0, 0), *[(width, width) for width in padding], (0, 0)], constant_values=-np.inf)
    for axis, (size, step) in enumerate(zip(kernel, stride, strict=True)):
        starts = np.arange(0, x.shape[2 * axis + 1] - size + 1, step)
        x = mx.take(x, mx.array(starts[:, None] + np.arange(size)), 2 * axis + 1)
    return x.max(range(2, x.ndim - 1, 2))


def assert_same_derivatives(function, reference, *inputs):
    """Forward, in reverse, and of the second order."""
    tangents = [mx.array(draw(*x.shape, low=-1)) for x in inputs]

    def derivatives(f):
        def loss(*xs):
            y = f(*xs)
            return (y * y * mx.array(draw(*y.shape))).sum()

        def gradient(*xs):
            return mx.vjp(loss, xs, [mx.array(1.0)])[1]

        return [mx.jvp(f, inputs, tangents), mx.vjp(gradient, inputs, tangents)]

    assert_same_trees(derivatives(function), derivatives(reference))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, ((4,), (1,), (0,))),
        (X, ((1,), (3,), (0,))),
        (IMAGE, ((3, 3), (2, 2), (1, 1))),
        (IMAGE, ((5, 2), (3, 4), (2, 0))),
        (VOLUME, ((3, 2, 2), (2, 2, 1), (0, 1, 1))),
    ],
)
def test_equal_maxima_of_overlapping_windows_share_derivatives(x, options):
    layer = getattr(nn, f"MaxPool{x.ndim - 2}d")(*options)
    assert_same_derivatives(
        layer, lambda x: maxima_of_laid_out_windows(x, *options), mx.array(x).round()
    )


@pytest.mark.heavy
def test_derivatives_of_batch_norm():
    def layer(x, weight, bias):
        return nn.BatchNorm(4, 0.1).update({"weight": weight, "bias": bias})(x)

    def formula(x, weight, bias):
        return (x - x.mean((0, 1, 2))) / mx.sqrt(x.var((0, 1, 2)) + 0.1) * weight + bias

    assert_same_derivatives(layer, formula, *map(mx.array, (IMAGE, draw(4), draw(4, low=1))))


ACTIVATIONS = """celu elu gelu gelu_approx gelu_fast_approx glu hard_shrink hard_tanh hardswish
leaky_relu log_sigmoid log_softmax mish relu relu2 relu6 selu sigmoid silu softmax softmin softplus
softshrink softsign step tanh""".split()  # noqa: SIM905


@pytest.mark.heavy
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_their_dtype_and_have_finite_gradients(libraries, name):
    values = np.float32([-200, -7, -1.5, -0.25, 0.25, 2, 7, 200])
    own, theirs = (getattr(m.nn, name)(m.mx.array(values)) for m in libraries)
    assert_same_trees(own, theirs, 2e-6 if name == "selu" else 1e-7)  # MLX rounds its constants.
    function = getattr(nn, name)
    assert function(mx.array(values, mx.bfloat16)).dtype in (mx.bfloat16, mx.int32)
    assert mx.isfinite(mx.grad(lambda x: function(x).sum() * 1.0)(mx.array(values))).all()


def test_the_slope_of_relu_at_zero_is_zero():
    assert mx.grad(nn.relu)(mx.array(0.0)).item() == 0
    assert nn.prelu(mx.array([-2.0, 2.0]), mx.array(0.5)).tolist() == [-1, 2]
    assert nn.activations.sigmoid is nn.layers.activations.sigmoid


A, B, C = draw(4, 6), draw(4, 6, low=-1), draw(4, 6, low=-3)
SHARES, SIGNS = draw(4, 6, low=0.1, high=0.9), np.sign(B)
CLASSES = np.int32([5, 0, 2, 2])
LOSSES = [
    ("cross_entropy", [A, CLASSES], {}),
    ("cross_entropy", [A, CLASSES, SHARES[:, 0]], {"label_smoothing": 0.2}),
    ("cross_entropy", [A.T, CLASSES], {"axis": 0}),
    ("cross_entropy", [A, SHARES / SHARES.sum(1, keepdims=True)], {"label_smoothing": 0.2}),
    ("binary_cross_entropy", [A, SHARES, abs(B)], {}),
    ("binary_cross_entropy", [SHARES, 1 - SHARES**2], {"with_logits": False}),
    ("cosine_similarity_loss", [A, B], {"axis": 0}),
    ("gaussian_nll_loss", [A, B, SHARES], {"full": True, "eps": 0.3}),
    ("hinge_loss", [A, SIGNS], {}),
    ("huber_loss", [A, B], {"delta": 0.3}),
    ("kl_div_loss", [A, B], {}),
    ("l1_loss", [A, B], {}),
    ("log_cosh_loss", [A, B], {}),
    ("margin_ranking_loss", [A, C, SIGNS], {"margin": 0.5}),
    ("mse_loss", [A, B], {}),
    ("nll_loss", [A, CLASSES], {}),
    ("smooth_l1_loss", [A, B], {"beta": 0.3}),
    ("triplet_loss", [A, B, C], {}),
    ("triplet_loss", [A, B, C], {"p": 3, "margin": 2.0, "eps": 0.1}),
]


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "inputs", "options"), LOSSES, ids=[row[0] for row in LOSSES])
@pytest.mark.parametrize("reduction", [None, "none", "mean", "sum"])
def test_losses(libraries, name, inputs, options, reduction):
    options = options | ({"reduction": reduction} if reduction else {})

    def run(library):
        first, *rest = arrays_of(library, inputs)

        def loss(x):
            losses = getattr(library.nn.losses, name)(x, *rest, **options)
            return losses.sum(), losses

        return library.mx.value_and_grad(loss)(first)

    assert_same_trees(*map(run, libraries))


def test_losses_at_certainty():
    sure = mx.array([0.0, 1.0])
    loss = mx.value_and_grad(lambda p: nn.losses.binary_cross_entropy(p, sure, with_logits=False))
    assert loss(sure)[0].item() == 0 and loss(sure)[1].tolist() == [0.5, -0.5]
    assert loss(1 - sure)[0].item() == 100
    assert nn.losses.kl_div_loss(mx.log(sure), mx.log(sure)).item() == 0


INITIALIZERS = [
    ("constant", (0.5,), (3, 4), ()),
    ("normal", (1.0, 2.0), (3, 4), ()),
    ("uniform", (-1.0, 2.0), (3, 4), ()),
    ("identity", (), (3, 3), ()),
    ("glorot_normal", (), (3, 2, 4), (2.0,)),
    ("glorot_uniform", (), (3, 4), ()),
    ("he_normal", (), (3, 2, 2, 4), ("fan_out", 2.0)),
    ("he_uniform", (), (3, 2, 4), ()),
    ("orthogonal", (2.0,), (3, 5), ()),
]


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "arguments", "shape", "options"), INITIALIZERS)
def test_initializers(libraries, name, arguments, shape, options):
    def run(library):
        library.mx.random.seed(2)
        return getattr(library.nn.init, name)(*arguments)(library.mx.zeros(shape), *options)

    assert_same_trees(*map(run, libraries))


def test_sparse_zeroes_a_share_of_each_row():
    weight = np.array(nn.init.sparse(0.25, mean=5.0, std=0.1)(mx.zeros((40, 10))))
    assert (weight == 0).sum(1).tolist() == [3] * 40
    assert (weight == 0).any(0).all() and abs(weight[weight != 0].mean() - 5) < 0.05


def test_masks_and_shared_tables(libraries):
    def run(library):
        library.mx.random.seed(0)
        return [
            library.nn.MultiHeadAttention.create_additive_causal_mask(3, library.mx.float16),
            library.nn.ALiBi.create_alibi_slope(12),
            library.nn.ALiBi.create_alibi_matrix(4, 5, 3, 1),
            library.nn.Embedding(3, 8).as_linear(library.mx.array(X)),
        ]

    assert_same_trees(*map(run, libraries), 1e-6)


REFUSED = {
    "groups": lambda: nn.Conv2d(3, 4, 1, groups=2),
    "kernel_size": lambda: nn.Conv2d(3, 4, (1, 2, 3)),
    "p is 1": lambda: nn.Dropout(1),
    "spatial": lambda: nn.Dropout2d()(mx.ones((2, 2))),
    "approx": lambda: nn.GELU("slow"),
    "heads": lambda: nn.MultiHeadAttention(5, 2),
    "larger than x": lambda: nn.MaxPool1d(3)(mx.ones((1, 2, 1))),
    "more than one value": lambda: nn.BatchNorm(2)(mx.ones((1, 2))),
    "scale_factor": lambda: nn.Upsample((2, 2))(mx.ones((1, 2, 1))),
    "targets": lambda: nn.losses.cross_entropy(mx.ones((2, 3)), mx.array([0, 1, 2])),
    "predictions": lambda: nn.losses.mse_loss(mx.ones((2, 1)), mx.ones(2)),
    "reduction": lambda: nn.losses.l1_loss(mx.ones(2), mx.ones(2), "all"),
    "mode": lambda: nn.init.he_normal()(mx.ones((2, 2)), "fan"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_arguments_are_named(cause):
    with pytest.raises(ValueError, match=cause):
        REFUSED[cause]()
