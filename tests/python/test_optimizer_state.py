"""Optimizers' state: its precision, the names in it, and assigning it."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, rounded, sample, to_numpy
from ferrule import optimizers
from ferrule.utils import tree_flatten, tree_map, tree_unflatten
from pressure import peak_of
from test_optimizers import OPTIMIZERS, assert_same, drawn_tree

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]
narrow = pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)


def cast(tree, dtype):
    return tree_map(lambda x: x.astype(dtype), tree)


def saved_and_loaded(state, folder):
    mx.save_safetensors(folder / "state.safetensors", dict(tree_flatten(state)))
    return tree_unflatten(mx.load(folder / "state.safetensors"))


@narrow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_16_bit_parameters_take_the_steps_of_float32_ones(name, dtype, scale):
    own, wide = OPTIMIZERS[name](optimizers), OPTIMIZERS[name](optimizers)
    parameters = cast(drawn_tree(mx, 9), dtype)
    for step in range(3):
        gradients = cast(tree_map(lambda x: x * scale, drawn_tree(mx, step)), dtype)
        want = wide.apply_gradients(cast(gradients, mx.float32), cast(parameters, mx.float32))
        parameters = own.apply_gradients(gradients, parameters)
        tree_map(lambda got, x: assert_matches(got, to_numpy(x), dtype, ulps=1), parameters, want)
    tree_map(lambda got, x: assert_matches(got, to_numpy(x), x.dtype, 64), own.state, wide.state)


@narrow
def test_adam_follows_its_formula_for_hundreds_of_steps(dtype):
    optimizer, gradient = optimizers.Adam(1e-3), rounded(1e-4, dtype)
    for _ in range(600):
        moved = optimizer.apply_gradients([mx.array(gradient, dtype)], [mx.zeros((), dtype)])
    squares = (1 - 0.999**600) * gradient**2
    assert optimizer.state[0]["v"].item() == pytest.approx(squares, rel=1e-4, abs=0)
    assert moved[0].item() == pytest.approx(-1e-3 * gradient / np.sqrt(squares), rel=0.01)


def test_muon_rounds_the_matmuls_of_a_large_matrix_little():
    gradient, values = sample((512, 520), mx.bfloat16, -1e-6, 1e-6)
    x = 0.0975 * values / (np.linalg.norm(0.0975 * values) + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    (moved,) = optimizers.Muon(1.0).apply_gradients([gradient], [mx.zeros_like(gradient)])
    assert np.linalg.norm(to_numpy(moved) + x) < 0.01 * np.linalg.norm(x)


@narrow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_state_that_was_saved_in_16_bits_goes_on(tmp_path, name, dtype, is_compiled):
    def slots_as(dtype, state):
        pairs, own = tree_flatten(state), ("step", "learning_rate")
        return tree_unflatten([(k, x if k.endswith(own) else x.astype(dtype)) for k, x in pairs])

    first, second = OPTIMIZERS[name](optimizers), OPTIMIZERS[name](optimizers)
    parameters, gradients = (cast(drawn_tree(mx, seed), dtype) for seed in (0, 1))
    first.apply_gradients(gradients, parameters)
    second.state = saved_and_loaded(slots_as(dtype, first.state), tmp_path)
    first.state = slots_as(mx.float32, second.state)
    step = second.apply_gradients
    if is_compiled:
        step = mx.compile(step, second.state, second.state)
    for _ in range(3):
        moved = step(gradients, parameters), first.apply_gradients(gradients, parameters)
        assert_same(*cast(moved, mx.float32), 0.01)
    assert_same(second.state, first.state, 1e-3)


def test_saved_squares_that_float16_could_not_hold_neither_blow_up_nor_stop_adam():
    optimizer, zeros = optimizers.Adam(1e-3), {"w": mx.zeros(2, mx.float16)}
    slots = {"m": mx.array([1e-3, 500], mx.float16), "v": mx.array([0, np.inf], mx.float16)}
    optimizer.state = optimizer.state | {"w": slots}
    moved = to_numpy(optimizer.apply_gradients(zeros, zeros)["w"])
    assert ((moved < -5e-4) & (moved > -2e-3)).all()


@pytest.mark.usefixtures("no_garbage")
def test_plain_descent_takes_no_memory_for_its_state():
    optimizer, weight = optimizers.SGD(0.1), mx.zeros(1 << 22, mx.bfloat16)
    optimizer.init({"w": weight})
    assert peak_of(optimizer.state) < weight.nbytes / 2


@pytest.mark.parametrize("name", ["Adam", "Nesterov", "Adafactor", "MultiOptimizer"])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b: {"step": a, "learning_rate": b},
        lambda a, b: {"step": {"step": a}, "states": [{"learning_rate": b}]},
        lambda a, b: {"step": a, "parameter:step": b},
        lambda a, b: {"step.weight": a, "layers.0.m": b},
        lambda a, b: {"experts": {0: a, 7: b}},
        lambda a, b: [a, b],
    ],
)
def test_parameters_may_have_any_name_and_resume(tmp_path, name, arrange):
    def train(arrange, resumes):
        optimizer, start = OPTIMIZERS[name](optimizers), sample((2, 3))[0]
        parameters = arrange(start, start[0])
        for _ in range(3):
            parameters = optimizer.apply_gradients(tree_map(mx.sin, parameters), parameters)
            if resumes:
                state = saved_and_loaded(optimizer.state, tmp_path)
                optimizer = OPTIMIZERS[name](optimizers)
                optimizer.state = state
        assert optimizer.step.item() == 3
        return [leaf for _, leaf in tree_flatten(parameters)]

    want = train(lambda a, b: {"a": a, "b": b}, False)
    assert_same(train(arrange, False), want, 0)
    assert_same(train(arrange, True), want, 0)


@pytest.mark.parametrize("name", ["AdamW", "MultiOptimizer"])
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_state_that_is_assigned_after_compile_is_used(name, calls_before):
    plain, optimizer = OPTIMIZERS[name](optimizers), OPTIMIZERS[name](optimizers)
    trees, state = (drawn_tree(mx, 0), drawn_tree(mx, 1)), [optimizer.state]
    step = mx.compile(optimizer.apply_gradients, state, state)
    for _ in range(calls_before):
        step(*trees)
    plain.apply_gradients(*trees[::-1])
    optimizer.state = plain.state
    for _ in range(3):
        assert_same(step(*trees), plain.apply_gradients(*trees))
    assert optimizer.step.item() == plain.step.item() == 4


@pytest.mark.parametrize("wrap", [lambda f, *_: f, mx.compile], ids=["plain", "compiled"])
def test_states_can_be_swapped(wrap):
    optimizer, one = optimizers.SGD(1.0, momentum=0.5), {"w": mx.ones(1)}
    states = [optimizer.state]
    optimizer.state = optimizers.SGD(2.0, momentum=0.5).state
    states.append(optimizer.state)
    step = wrap(optimizer.apply_gradients, optimizer.state, optimizer.state)
    moves = []
    for turn in (0, 1, 0, 0, 1):
        optimizer.state = states[turn]
        moves.append(1 - step(one, one)["w"].item())
    assert moves == [1, 2, 1.5, 1.75, 3]
    assert [state["step"].item() for state in states] == [3, 2]


def test_a_state_that_is_refused_or_is_its_own_loses_nothing():
    optimizer = optimizers.SGD(0.5)
    with pytest.raises(ValueError, match="list"):
        optimizer.state = tree_flatten(optimizer.state)
    optimizer.state = optimizer.state
    assert optimizer.learning_rate.item() == 0.5


def test_several_optimizers_move_together_or_not_at_all():
    class Ascent(optimizers.SGD):
        def apply_gradients(self, gradients, parameters):
            return super().apply_gradients(tree_map(mx.negative, gradients), parameters)

    both = optimizers.MultiOptimizer([optimizers.SGD(1), Ascent(1)], [lambda path, _: path == "a"])
    ones = {"a": mx.ones(1), "b": mx.ones(1)}
    with pytest.raises(ValueError, match="for b has shape"):
        both.apply_gradients(ones | {"b": mx.ones(2)}, ones)
    assert both.step.item() == 0
    assert tree_map(mx.array.item, both.apply_gradients(ones, ones)) == {"a": 0, "b": 2}


def test_a_slow_decay_keeps_its_rate():
    schedule = optimizers.exponential_decay(1.0, 1 - 1e-7)
    for step in (10**7, mx.array(10**7, mx.uint64)):
        assert schedule(step).item() == pytest.approx(np.exp(-1), rel=1e-5)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
def test_gradients_whose_squares_overflow_are_clipped_not_zeroed(dtype):
    gradients = [mx.array([3 * 2.0**100], dtype), mx.array([[-4 * 2.0**100]], dtype)]
    clipped, norm = optimizers.clip_grad_norm(gradients, 5.0)
    assert [norm.item(), *(x.item() for x in clipped)] == pytest.approx([5 * 2.0**100, 3, -4])
