"""`nn.Module` as a tree, and the functions on trees."""

import copy
import gc
import importlib
import pickle
import weakref
from collections import OrderedDict, namedtuple

import pytest

import ferrule.core as mx
from ferrule import nn, utils
from ferrule.nn.layers import (
    base,
    containers,
    convolution,
    convolution_transpose,
    dropout,
    embedding,
    linear,
    normalization,
    pooling,
    positional_encoding,
    recurrent,
    transformer,
    upsample,
)
from ferrule.utils import tree_flatten


def model_of(core, layers):
    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.first = layers.Linear(2, 3)
            self.blocks = [
                layers.Sequential(layers.BatchNorm(3), layers.relu),
                "text",
                layers.GELU(),
            ]
            self.table = {"scale": core.ones(3), "inner": layers.Linear(3, 1, bias=False), "n": 4}
            self.counts = [core.zeros(2, core.int32)]
            self._hidden = core.ones(1)
            self.sizes = (1, 2)

        def __call__(self, x):
            return self.table["inner"](self.blocks[0](self.first(x)) * self.table["scale"])

    return Model()


@pytest.fixture
def model():
    return model_of(mx, nn)


def outline(tree):
    if hasattr(tree, "parameters"):
        return type(tree).__name__
    if isinstance(tree, dict):
        return {key: outline(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [outline(value) for value in tree]
    return (tree.shape, str(tree.dtype).split(".")[-1]) if hasattr(tree, "shape") else tree


def retyped(m, *predicate):
    m.set_dtype(m.first.weight.__array_namespace__().float16, *predicate)
    return m.parameters()


VIEWS = {
    "parameters": lambda m: m.parameters(),
    "trainable": lambda m: m.trainable_parameters(),
    "children": lambda m: m.children(),
    "leaves": lambda m: m.leaf_modules(),
    "named": lambda m: m.named_modules(),
    "modules": lambda m: m.modules(),
    "frozen": lambda m: tree_flatten(m.freeze().trainable_parameters()),
    "frozen here": lambda m: tree_flatten(m.freeze(recurse=False).trainable_parameters()),
    "frozen biases": lambda m: m.freeze(keys="bias").trainable_parameters(),
    "thawed biases": lambda m: tree_flatten(
        m.freeze().unfreeze(keys=["bias"]).trainable_parameters()
    ),
    "thawed": lambda m: (m.blocks[0].layers[0].freeze().unfreeze(), m.trainable_parameters())[1],
    "applied": lambda m: m.apply(lambda x: x[None]).parameters(),
    "retyped": retyped,
    "all retyped": lambda m: retyped(m, None),
    "filtered": lambda m: m.filter_and_map(m.trainable_parameter_filter, lambda x: x.size),
    "modes": lambda m: [each.training for each in m.eval().modules()] + [m.train().training],
    "swapped": lambda m: m.update_modules({"blocks": [{}, {}, m.first]}).children(),
    "printed": repr,
    "items": lambda m: [list(m), m.state is m, m.is_module(m), m.is_module({})],
    "filters": lambda m: [
        accepts(m, key, value)
        for accepts in (m.valid_child_filter, m.valid_parameter_filter)
        for key, value in m.items()
    ],
}


@pytest.mark.parametrize("view", VIEWS)
def test_modules_look_as_in_mlx(mlx, model, view):
    theirs = model_of(mlx, importlib.import_module("mlx.nn"))
    assert outline(VIEWS[view](model)) == outline(VIEWS[view](theirs))


def test_attributes_move_between_items_and_plain_attributes(model):
    model.first = None
    assert "first" not in model and model.first is None
    model.first = mx.ones(1)
    assert model.first is model["first"]
    del model.first
    with pytest.raises(AttributeError, match="first"):
        _ = model.first


def test_layers_are_in_the_modules_that_mlx_has_them_in():
    homes = {
        base: "Module",
        containers: "Sequential",
        convolution: "Conv2d",
        convolution_transpose: "ConvTranspose2d",
        dropout: "Dropout",
        embedding: "Embedding",
        linear: "Linear",
        normalization: "RMSNorm",
        pooling: "MaxPool2d",
        positional_encoding: "RoPE",
        recurrent: "GRU",
        transformer: "Transformer",
        upsample: "Upsample",
    }
    assert all(getattr(home, name) is getattr(nn, name) for home, name in homes.items())


def values_of(module):
    return {path: weight.tolist() for path, weight in tree_flatten(module.parameters())}


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
def test_weights_go_both_ways_with_mlx(mlx, model, tmp_path, name):
    theirs = model_of(mlx, importlib.import_module("mlx.nn"))
    theirs.save_weights(str(tmp_path / name))
    assert values_of(model.load_weights(tmp_path / name)) == values_of(theirs)
    model.apply(lambda x: x + 1).save_weights(tmp_path / name)
    assert values_of(theirs.load_weights(str(tmp_path / name))) == values_of(model)


def test_copies_and_pickles():
    layer = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5)).eval().freeze(keys="bias")
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert values_of(twin) == values_of(layer) and not twin.training
        assert outline(twin.trainable_parameters()) == outline(layer.trainable_parameters())


def test_wrong_weights_are_named_and_change_nothing(model):
    before = values_of(model)
    weights = {path: weight + 1 for path, weight in tree_flatten(model.parameters())}
    faults = {
        "table.scale": {path: w for path, w in weights.items() if path != "table.scale"},
        "extra": weights | {"extra": mx.ones(1)},
        r"counts.0 has shape \(2,\)": weights | {"counts.0": mx.ones(3)},
        "counts.0 is a list": weights | {"counts.0": [1, 2]},
    }
    for cause, given in faults.items():
        with pytest.raises(ValueError, match=cause):
            model.load_weights(list(given.items()))
    with pytest.raises(ValueError, match=r"first\.wait"):
        model.update({"first": {"bias": mx.ones(3), "wait": mx.ones(1)}})
    with pytest.raises(KeyError, match="wait"):
        model.freeze(keys="wait", strict=True)
    assert values_of(model) == before
    model.load_weights([("first.bias", mx.ones(3)), ("extra", mx.ones(1))], strict=False)
    assert model.first.bias.tolist() == [1, 1, 1]


def test_an_update_names_the_place_that_it_refuses(model):
    before = values_of(model)
    one = mx.ones(3)
    faults = {
        'no parameter named "counts.1"': {"counts": [one, one]},
        'no parameter named "table.n"': {"table": {"scale": one, "n": one}},
        'no parameter named "blocks.first"': {"blocks": {"first": {"bias": one}}},
        '"first.bias" cannot be replaced by a float': {"first": {"bias": 1.0}},
        '"first.bias" cannot be replaced by a list': {"first": {"bias": [one]}},
        "must be a dict, not a NoneType": None,
    }
    for cause, tree in faults.items():
        with pytest.raises(ValueError, match=cause):
            model.update(tree)
    with pytest.raises(ValueError, match=r'no module named "table\.scale"'):
        model.update_modules({"table": {"scale": nn.ReLU()}})
    model.itself = model
    with pytest.raises(ValueError, match="contain themselves"):
        model.update(model, strict=False)
    del model.itself
    assert values_of(model) == before


def test_gradients_leave_the_parameters_but_keep_running_statistics(model):
    x = mx.arange(8.0).reshape(4, 2)
    weight, norm = model.first.weight, model.blocks[0].layers[0]
    _, plain = nn.value_and_grad(model, lambda: model(x).sum())()
    assert model.first.weight is weight and norm.running_mean.any()
    _, again = nn.utils.value_and_grad(model, lambda: nn.utils.checkpoint(model)(x).sum())()
    assert mx.allclose(plain["first"]["weight"], again["first"]["weight"], atol=1e-4)
    assert mx.isfinite(norm.running_var).all()
    with pytest.raises(ZeroDivisionError):
        mx.compile(nn.value_and_grad(model, lambda y: model.first(y).size / 0))(x)
    assert model.first.weight is weight
    seen = []
    assert model.apply_to_modules(lambda path, _: seen.append(path)) is model and "first" in seen


def reordered():
    tree = OrderedDict(a=1, b=2)
    tree.move_to_end("a")
    return tree


Pair = namedtuple("Pair", "left right")
TREE = {"a": [1, (2, 3), {}], "b": {"c": Pair(4, None)}}
TREE_CALLS = [
    lambda u: u.tree_flatten(TREE),
    lambda u: u.tree_flatten(TREE, ".top", lambda x: isinstance(x, tuple), {"z": 0}),
    lambda u: u.tree_flatten(7),
    lambda u: u.tree_unflatten([("a.2.x", 1), ("a.0", 2), ("b", 3)]),
    lambda u: u.tree_unflatten({"0.0": 1, "1": 2}),
    lambda u: u.tree_unflatten([("a.0", 1), ("a.x", 2)]),
    lambda u: u.tree_unflatten([("", 1)]),
    lambda u: u.tree_map(lambda x, y: (x, y), TREE, TREE),
    lambda u: u.tree_map(len, TREE["a"][1:], is_leaf=lambda x: isinstance(x, tuple)),
    lambda u: u.tree_map(str, TREE, is_leaf=lambda x: x if isinstance(x, list) else None),
    lambda u: u.tree_map(lambda *xs: xs, None, 1, 2, 3, 4, 5),
    lambda u: u.tree_map(lambda x, y: x + y, {"a": (1,)}, {"a": [2, 3], "b": 4}),
    lambda u: u.tree_map(abs, type("Row", (list,), {"__repr__": lambda row: f"<{row[0]}>"})([-1])),
    lambda u: u.tree_map(abs, reordered()),
    lambda u: u.tree_map_with_path(lambda path, x: path, {"a": TREE["a"]}),
    lambda u: u.tree_reduce(lambda x, y: 10 * x + y, TREE["a"]),
    lambda u: u.tree_reduce(lambda x, y: [*x, y], TREE, []),
    lambda u: sorted(u.tree_merge({"a": [1, {}], "b": 2}, {"a": [{}, 3, 4], "c": 5}).items()),
    lambda u: u.tree_merge({"a": 1}, {"a": 2}, max),
]


@pytest.mark.parametrize("call", TREE_CALLS)
def test_tree_functions_agree_with_mlx(mlx, call):
    assert repr(call(utils)) == repr(call(importlib.import_module("mlx.utils")))


def test_mapping_passes_errors_on_and_refuses_a_tree_that_contains_itself():
    with pytest.raises(KeyError, match="b"):
        utils.tree_map(max, {"a": 1, "b": 2}, {"a": 1})
    with pytest.raises(ZeroDivisionError):
        utils.tree_map(lambda x: 1 / x, [1, [0]])
    tree = [1]
    tree.append(tree)
    with pytest.raises(ValueError, match="contain themselves"):
        utils.tree_map(abs, tree)


def test_mapping_survives_a_function_that_empties_the_tree():
    tree = {"a": [1.5, 2.5], "b": 3.5}
    assert utils.tree_map(lambda x: tree.clear() or -x, tree) == {"a": [-1.5, -2.5], "b": -3.5}


@pytest.mark.parametrize("frozen", [[], ["table.scale"], ["counts.0", "first"], ["blocks.0"]])
def test_parameters_are_what_their_filters_keep(model, frozen):
    class Own(nn.Linear):
        def filter_and_map(self, *arguments, **keywords):
            return {"own": super().filter_and_map(*arguments, **keywords)}

    model.table["inner"] = Own(3, 1).freeze(keys="bias")
    model.freeze(recurse=False, keys=frozen)
    for found, keeps in [
        (model.parameters(), model.valid_parameter_filter),
        (model.trainable_parameters(), model.trainable_parameter_filter),
    ]:
        assert outline(found) == outline(model.filter_and_map(keeps, lambda x: x))
        assert "weight" in found["table"]["inner"]["own"]


def test_merging_reaches_into_lists_and_refuses_clashes():
    assert utils.tree_merge([[1]], [[2], 3], max) == [[2], 3]
    with pytest.raises(ValueError, match="merge_fn"):
        utils.tree_merge([1], [2])


def test_a_dropped_module_frees_its_weights_without_the_collector():
    gc.disable()
    try:
        model = nn.Sequential(nn.Linear(4, 4))
        model.update(model.parameters()).freeze().eval()
        layer = weakref.ref(model.layers[0])
        del model
        assert layer() is None
    finally:
        gc.enable()
