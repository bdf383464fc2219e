"""Modules and other subclasses of dict, list and tuple, on their way through transforms."""

import collections

import pytest

import ferrule.core as mx
from ferrule import nn, optimizers, utils


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))

    def product(self):
        return self[0] * self[1]


class Namespace(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


def test_a_module_can_be_called_inside_every_transform():
    layer, x = nn.Conv1d(2, 1, 1), mx.array([[[3.0, -2.0]]])
    weight = layer.weight
    assert mx.grad(lambda m: m(x).sum())(layer)["weight"].tolist() == [[[3, -2]]]
    for transform in (mx.compile, mx.checkpoint, mx.custom_function):
        assert mx.allclose(transform(lambda m, v: m(v))(layer, x), layer(x))
    assert layer.weight is weight


def test_compile_follows_the_attributes_of_a_module_that_it_is_given():
    layer, run = nn.Dropout(0.5), mx.compile(lambda m, x: m(x))
    assert set(run(layer, mx.ones(64)).tolist()) == {0, 2}
    assert set(run(layer.eval(), mx.ones(64)).tolist()) == {1}


def test_subclasses_keep_their_class_and_their_order():
    pair = Pair(mx.array([2.0, 3.0]), mx.array([5.0, 7.0]))
    assert mx.vmap(Pair.product)(pair).tolist() == [10, 21]
    assert mx.compile(lambda x: Pair(x, x + 1))(pair[0]).product().tolist() == [6, 12]

    def reordered(x):
        entries = collections.OrderedDict(a=x, b=x * 2)
        entries.move_to_end("a")
        return entries

    found = mx.compile(reordered)(mx.array(4))
    assert [(key, value.item()) for key, value in found.items()] == [("b", 8), ("a", 4)]
    counts = collections.defaultdict(lambda: 3.0, w=mx.array(2.0))
    assert mx.grad(lambda d: d["w"] * d["absent"])(counts)["w"].item() == 3
    assert mx.grad(lambda n: n.w * n.w)(Namespace(w=mx.array(4.0))).w.item() == 8


def test_what_a_differentiated_function_stores_reaches_the_caller():
    def loss(state):
        state["steps"] += 1
        state["log"].append(state.pop("old"))
        return state["w"] * 3

    w = mx.array(1.0)
    state = {"w": w, "steps": mx.array(6.0), "log": [], "old": mx.array(5.0)}
    gradient = mx.grad(loss)(state)
    assert utils.tree_map(float, gradient) == {"w": 3, "steps": 0, "log": [], "old": 0}
    assert utils.tree_map(float, state) == {"w": 1, "steps": 7, "log": [5]}
    assert state["w"] is w


def test_a_second_use_of_a_differentiated_argument_is_a_constant():
    weights = {"w": mx.array(3.0)}
    assert mx.grad(lambda a, b: a["w"] * b["w"])(weights, weights)["w"].item() == 3


def test_a_read_only_property_does_not_refuse_an_item():
    class Model(nn.Module):
        layers = property(lambda self: self.inner.layers)

    model = Model()
    model.layers = [nn.Linear(1, 1)]
    assert list(model.parameters()) == ["layers"]


def test_trees_lose_nothing():
    assert utils.tree_unflatten({"1": "a", "01": "b"}) == {"1": "a", "01": "b"}
    with pytest.raises(ValueError, match="a dict where"):
        utils.tree_merge([{}], [[]])
    clipped, _ = optimizers.clip_grad_norm([mx.array([3, 4])], 1.0)
    assert clipped[0].tolist() == pytest.approx([0.6, 0.8], rel=1e-5)
