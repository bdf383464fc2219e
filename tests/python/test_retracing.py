"""A compiled or exported function gives what the plain one gives, or is refused."""

import gc
import io
import weakref

import pytest

import ferrule.core as mx
from ferrule import nn

pytestmark = pytest.mark.usefixtures("device")


def through_a_file(function, *examples, **options):
    file = io.BytesIO()
    mx.export_function(file, function, *examples, **options)
    file.seek(0)
    return mx.import_function(file)


# Each leaves only element-wise nodes for the shape (1, 2).
HIDDEN_SIZES = {
    "mean": lambda x: x - x.mean(axis=0, keepdims=True),
    "max": lambda x: x.max(axis=0, keepdims=True),
    "softmax": lambda x: mx.softmax(x, axis=0),
    "slice": lambda x: x[:2] + 1,
    "flip": lambda x: x[::-1] + 1,
    "roll": lambda x: mx.roll(x, 1, axis=0) + 1,
    "reshape": lambda x: x.reshape(1, -1) + 1,
    "shape": lambda x: x * x.shape[0],
    "size": lambda x: x / (x + 1).size,
    "len": lambda x: x if len(x) == 1 else -x,
    "grad": mx.grad(lambda x: (x * x).sum(axis=0, keepdims=True).square().sum()),
}


@pytest.mark.parametrize("name", HIDDEN_SIZES)
def test_shapeless_follows_sizes(name):
    function = HIDDEN_SIZES[name]
    compiled = mx.compile(function, shapeless=True)
    for rows in (1, 3, 1, 4):
        x = mx.arange(2.0 * rows).reshape(rows, 2)
        assert compiled(x).tolist() == function(x).tolist()
    exported = through_a_file(function, mx.ones((1, 2)), shapeless=True)
    for shape in [(1, 2), (1, 5), (3, 2), (4, 7)]:
        x = mx.arange(float(shape[0] * shape[1])).reshape(shape)
        try:
            (found,) = exported(x)
        except ValueError:  # It may hold an axis fixed, but never gives other values.
            assert shape != (1, 2)
        else:
            assert found.tolist() == function(x).tolist()


def test_shapeless_follows_broadcasts():
    compiled = mx.compile(lambda x: mx.broadcast_to(x, (3,)) + 1, shapeless=True)
    assert [compiled(mx.ones(size)).shape for size in (3, 1)] == [(3,), (3,)]


def test_element_wise_functions_are_still_traced_once():
    def function(x):
        traces.append(x.ndim)
        y = mx.where(x > 0, nn.gelu(x), nn.silu(x)).astype(mx.float16) * 1e5
        return nn.softplus(mx.stop_gradient(mx.clip(y, -1, 1))) + mx.abs(x + 1j)

    traces = []
    compiled = mx.compile(function, shapeless=True)
    found = [compiled(mx.arange(size - 2.0, -2, -1)) for size in (2, 5, 1)]
    assert traces == [1]
    x = mx.arange(3.0, -2, -1)
    assert mx.array_equal(found[1], function(x))
    assert mx.array_equal(through_a_file(function, x[:1], shapeless=True)(x)[0], function(x))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.factor, self.activation = mx.array(2.0), 3, mx.abs

    def __call__(self, x):
        return self.activation(x) * self.weight * (self.factor if self.training else 1)


CHANGES = [
    lambda model: model.eval(),
    lambda model: model.train(),
    lambda model: setattr(model.layers[0], "factor", 4),
    lambda model: setattr(model.layers[0], "factor", 0.5),
    lambda model: setattr(model.layers[0], "activation", lambda x: x),
    lambda model: setattr(model.layers[0], "activation", None),
    lambda model: setattr(model.layers[0], "activation", lambda x: x * x),
    lambda model: model.update({"layers": [{"weight": mx.array(5.0)}]}),
    lambda model: model.layers.append(Scaled()),
]


@pytest.mark.parametrize("how", ["inputs", "closure", "itself", "method"])
def test_a_module_is_seen_as_it_is_now(how):
    model, x = nn.Sequential(Scaled()), mx.array(-7.0)
    compiled = {
        "inputs": lambda: mx.compile(lambda x: model(x), inputs=model.state),
        "closure": lambda: mx.compile(lambda x: model(x)),
        "itself": lambda: mx.compile(model),
        "method": lambda: mx.compile(model.__call__),
    }[how]()
    assert compiled(x).item() == 42
    for change in CHANGES:
        change(model)
        if model.layers[0].activation is not None:
            assert compiled(x).item() == model(x).item()


def test_frozen_keys_and_plain_leaves_are_seen_and_nothing_else_traces_again():
    model, settings, traces = nn.Linear(1, 1), {"scale": 2}, []

    def count():
        traces.append(None)
        return mx.array(len(model.trainable_parameters()) * settings["scale"])

    compiled = mx.compile(count, inputs=[model.state, settings])
    assert compiled().item() == 4
    model.freeze(keys="bias")
    assert compiled().item() == 2
    settings["scale"] = 5
    assert compiled().item() == 5
    model.weight += 1
    settings["scale"] = 2
    model.unfreeze()
    assert (compiled().item(), len(traces)) == (4, 3)


def test_a_gradient_reaches_a_module_that_a_compiled_function_names():
    model = Scaled()
    loss = mx.compile(lambda x: model(x))
    loss(mx.array(1.0))
    assert nn.value_and_grad(model, loss)(mx.array(1.0))[1]["weight"].item() == 3


def test_a_compiled_method_does_not_keep_its_module_alive():
    model = Scaled()
    model.activation = lambda x, own=model: x
    model.step = mx.compile(model.__call__, inputs=model.state)
    model.step(mx.array(1.0))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("wrap", [lambda f: f, mx.vmap])
def test_an_exported_custom_function_refuses_derivatives(wrap):
    rounded = mx.custom_function(lambda x: x.astype(mx.int32).astype(mx.float32))
    rounded.vjp(lambda x, cotangent, y: cotangent)
    x = mx.array([1.5, 2.5])
    imported = through_a_file(wrap(lambda x: rounded(x) * 2), x)
    for function in (imported, through_a_file(imported, x)):
        assert function(x)[0].tolist() == [2, 4]
        with pytest.raises(ValueError, match="custom_function"):
            mx.grad(lambda x, function=function: function(x)[0].sum())(x)
    gradient = through_a_file(mx.grad(lambda x: rounded(x).sum()), x)
    assert gradient(x)[0].tolist() == [1, 1]


def test_an_exported_pooling_layer_keeps_its_derivative():
    x = mx.array([1.0, 5.0, 2.0, 3.0]).reshape(1, 4, 1)
    imported = through_a_file(nn.MaxPool1d(2, 1), x)
    assert mx.grad(lambda x: imported(x)[0].sum())(x).flatten().tolist() == [0, 2, 0, 1]


def test_an_exported_smooth_maximum_keeps_its_derivative_at_a_tie():
    imported = through_a_file(lambda x: mx.logaddexp(x, 0), mx.array(1.0))
    assert mx.grad(lambda x: imported(x)[0])(mx.array(0.0)).item() == 0.5
