"""Optimizers and schedules against MLX's, and their state when it is compiled or saved."""

import importlib

import numpy as np
import pytest

import ferrule.core as mx
from ferrule import nn, optimizers
from ferrule.utils import tree_flatten, tree_map, tree_unflatten

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]

OPTIMIZERS = {
    "SGD": lambda o: o.SGD(0.1),
    "SGD with momentum": lambda o: o.SGD(0.1, 0.9, 0.01, 0.2),
    "Nesterov": lambda o: o.SGD(o.exponential_decay(0.1, 0.8), 0.9, nesterov=True),
    "RMSprop": lambda o: o.RMSprop(0.01, 0.9, 1e-3),
    "Adagrad": lambda o: o.Adagrad(0.1, 1e-2),
    "AdaDelta": lambda o: o.AdaDelta(1.0, 0.8, 1e-3),
    "Adam": lambda o: o.Adam(0.01),
    "Adam corrected": lambda o: o.Adam(0.01, [0.8, 0.9], 1e-2, True),
    "AdamW": lambda o: o.AdamW(o.cosine_decay(0.1, 4), weight_decay=0.3, bias_correction=True),
    "Adamax": lambda o: o.Adamax(0.01, [0.8, 0.9], 1e-2),
    "Lion": lambda o: o.Lion(0.01, weight_decay=0.3),
    "Adafactor": lambda o: o.Adafactor(),
    "Adafactor warmed": lambda o: o.Adafactor(beta_1=0.9, weight_decay=0.3, warmup_init=True),
    "Adafactor fixed": lambda o: o.Adafactor(0.1, (1e-3, 1e-3), 0.5, -0.5, 0.5, 0.3, False, False),
    "Muon": lambda o: o.Muon(0.1),
    "Muon plain": lambda o: o.Muon(0.1, 0.8, 0.0, False, 3),
    "MultiOptimizer": lambda o: o.MultiOptimizer(
        [o.Adam(0.01), o.SGD(0.1, 0.5)], [lambda path, weight: weight.ndim > 1]
    ),
}


def drawn_tree(core, seed):
    rng = np.random.default_rng(seed)
    w, tall, b, scalar = (
        core.array(np.float32(rng.normal(size=shape))) for shape in [(3, 5), (6, 2), (4,), ()]
    )
    return {"w": w, "blocks": [{}, {"tall": tall, "b": b}], "scalar": scalar}


def assert_same(got, want, tolerance=2e-5):
    got, want = dict(tree_flatten(got)), dict(tree_flatten(want))
    assert got.keys() == want.keys()
    for path, array in got.items():
        assert np.array(array).dtype == np.array(want[path]).dtype, path
        np.testing.assert_allclose(array, np.array(want[path]), tolerance, tolerance, err_msg=path)


def descend(core, optimizer, parameters, steps):
    for step in steps:
        parameters = optimizer.apply_gradients(drawn_tree(core, step), parameters)
    return parameters, optimizer.state


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_and_state_agree_with_mlx(mlx, name):
    pairs = (mx, optimizers), (mlx, importlib.import_module("mlx.optimizers"))
    assert_same(
        *[descend(core, OPTIMIZERS[name](o), drawn_tree(core, 9), range(6)) for core, o in pairs]
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_saved_state_resumes(tmp_path, name):
    first, second = (OPTIMIZERS[name](optimizers) for _ in range(2))
    parameters, state = descend(mx, first, drawn_tree(mx, 9), range(2))
    mx.save_safetensors(tmp_path / "s.safetensors", dict(tree_flatten(state)))
    second.state = tree_unflatten(mx.load(tmp_path / "s.safetensors"))
    assert_same(*[descend(mx, each, parameters, range(2, 4)) for each in (second, first)], 0)
    assert second.step.item() == 4


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_compiled_step_follows_a_plain_one(name):
    def train(wrap):
        mx.random.seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.relu, nn.BatchNorm(4), nn.Dropout(0.2))
        optimizer, x = OPTIMIZERS[name](optimizers), mx.random.normal((8, 3))
        optimizer.init(model.trainable_parameters())

        def step(y):
            loss, gradients = nn.value_and_grad(model, lambda: mx.sin(model(y)).mean())()
            optimizer.update(model, gradients)
            return loss

        step = wrap(step, [model.state, optimizer.state, mx.random.state])
        return [step(x) for _ in range(4)], model.parameters(), optimizer.state

    assert_same(train(lambda f, state: mx.compile(f, state, state)), train(lambda f, _: f), 1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_narrow_parameters_stay_narrow_and_finite_with_no_gradient(name, dtype):
    parameters = tree_map(lambda x: x.astype(dtype), drawn_tree(mx, 0))
    moved = OPTIMIZERS[name](optimizers).apply_gradients(
        tree_map(mx.zeros_like, parameters), parameters
    )
    assert all(x.dtype == dtype and mx.isfinite(x).all() for _, x in tree_flatten(moved))


SCHEDULES = [
    lambda s: s.exponential_decay(0.1, 0.9),
    lambda s: s.step_decay(0.1, 0.5, 3),
    lambda s: s.cosine_decay(0.1, 7, 0.01),
    lambda s: s.linear_schedule(0.0, 0.1, 4),
    lambda s: s.join_schedules(
        [s.linear_schedule(0, 1, 3), s.cosine_decay(1, 4), s.step_decay(2, 0.5, 1)], [3, 8]
    ),
]


@pytest.mark.parametrize("make", SCHEDULES)
def test_schedules_agree_with_mlx(mlx, make):
    own, theirs = make(optimizers.schedulers), make(importlib.import_module("mlx.optimizers"))
    for step in range(11):
        want = float(theirs(mlx.array(step, mlx.uint64)))
        assert (
            float(own(step))
            == float(own(mx.array(step, mx.uint64)))
            == pytest.approx(want, abs=1e-6)
        )


def test_clip_grad_norm():
    gradients = {"a": mx.array([300.0], mx.float16), "b": [mx.array([-400.0], mx.float16)]}
    clipped, norm = optimizers.clip_grad_norm(gradients, 5.0)
    assert (norm.item(), clipped["a"].item(), clipped["b"][0].item()) == (500, 3, -4)
    assert optimizers.clip_grad_norm(gradients, 1e3)[0]["a"].item() == 300


def test_an_optimizer_of_the_users_own_and_a_rate_that_is_set():
    class Counting(optimizers.Optimizer):
        def init_single(self, parameter, state):
            state["seen"] = mx.array(0)

        def apply_single(self, gradient, parameter, state):
            state["seen"] += 1
            return parameter - self.learning_rate * gradient

    optimizer, one = Counting(), mx.ones(1)
    optimizer.learning_rate = 0.25
    optimizer.apply_gradients({"a": one}, {"a": one, "b": one})
    assert optimizer.apply_gradients({"a": one, "b": one}, {"a": one, "b": one})["b"].item() == 0.75
    assert [optimizer.state[key]["seen"].item() for key in "ab"] == [2, 1]


def test_gradients_that_do_not_fit_are_named_and_change_nothing():
    model, optimizer = nn.Sequential(nn.Linear(2, 3)), optimizers.Adam(0.1)
    for gradient in ({"bias": mx.ones(1)}, {"bias": [mx.ones(3)]}, {"bias2": mx.ones(3)}):
        with pytest.raises(ValueError, match=r"layers\.0\.bias"):
            optimizer.update(model, {"layers": [gradient]})
    assert optimizer.step.item() == 0 and "layers" not in optimizer.state
    with pytest.raises(ValueError, match="betas"):
        optimizers.Adam(0.1, (0.9, 1.0))


def test_a_later_update_still_refuses_what_does_not_fit_and_starts_new_state():
    parameters = {"a": [mx.ones(2), mx.ones(3)], "b": {"c": mx.ones(1)}}
    optimizer = optimizers.SGD(0.5, momentum=0.5)
    optimizer.apply_gradients({"a": [mx.ones(2)]}, parameters)
    for gradients in ([mx.ones(1)], [[mx.ones(2)]], {"0": mx.ones(2)}, mx.ones(2), [1.0]):
        with pytest.raises(ValueError, match=r"for a\b"):
            optimizer.apply_gradients({"a": gradients}, parameters)
    assert optimizer.step.item() == 1
    moved = optimizer.apply_gradients(parameters, parameters)
    assert tree_map(mx.array.tolist, moved) == {"a": [[0.25] * 2, [0.5] * 3], "b": {"c": [0.5]}}
