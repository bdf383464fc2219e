"""Random numbers are MLX's, and have the distributions that they claim."""

import json
import threading

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from arrays import assert_matches
from random_calls import CALLS, RECORD, result_of

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.usefixtures("fusion")
@pytest.mark.parametrize("name", CALLS)
def test_a_seed_gives_the_numbers_of_mlx(name):
    dtype, values = json.loads(RECORD.read_text())[name]
    result = result_of(mx, name)
    assert str(result.dtype) == dtype
    # MLX rounds each step of a 16-bit draw, and ferrule only the last.
    is_exact = name.startswith("uniform") and result.dtype == mx.float32
    assert_matches(result, values, ulps=0 if is_exact else 8, floor=1)


@pytest.mark.heavy
def test_the_moments_are_right():
    mx.random.seed(0)
    shape = (40_001,)
    for values, mean, variance in (
        (mx.random.uniform(2, 5, shape), 3.5, 0.75),
        (mx.random.normal(shape, mx.float64, -1, 2), -1, 4),
        (mx.random.gumbel(shape), np.euler_gamma, np.pi**2 / 6),
        (mx.random.laplace(shape), 0, 2),
        (mx.random.bernoulli(0.2, shape), 0.2, 0.16),
        (mx.random.randint(0, 4, shape), 1.5, 1.25),
    ):
        assert np.array(values).mean() == pytest.approx(mean, abs=0.04)
        assert np.array(values).var() == pytest.approx(variance, rel=0.05)


@pytest.mark.heavy
def test_a_class_with_no_weight_is_never_drawn():
    logits = mx.log(mx.array([0, 0.25, 0, 0.75, 0]))
    for rows in (logits, mx.stack([logits, logits])):
        samples = np.array(mx.random.categorical(rows, num_samples=4000, key=mx.random.key(0)))
        assert set(samples.flat) == {1, 3}
        assert (samples == 3).mean() == pytest.approx(0.75, abs=0.03)


def test_the_key_is_taken_at_the_call_and_each_thread_has_its_own():
    mx.random.seed(3)
    first, second = mx.random.uniform(), mx.random.uniform()
    expected = [second.item(), first.item()][::-1]
    mx.random.seed(3)
    other = threading.Thread(target=lambda: (mx.random.seed(9), mx.random.uniform()))
    other.start()
    other.join()
    with pytest.raises(ValueError):
        mx.random.uniform(dtype=mx.int32)
    assert [mx.random.uniform().item(), mx.random.uniform().item()] == expected


def test_dropout_is_one_kernel_and_plans_once():
    x = mx.arange(999.0) + 1
    mx.eval(x, mx.where(mx.random.bernoulli(0.5, x.shape), x * 2, 0))
    mx.eval(mx.where(mx.random.bernoulli(0.5, x.shape), x * 2, 0))
    before = ferrule.counters()
    mx.eval(mx.where(mx.random.bernoulli(0.5, x.shape), x * 2, 0))
    after = ferrule.counters()
    assert (after.dispatches - before.dispatches, after.plans_built - before.plans_built) == (1, 0)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("split: a key is uint32", lambda r: r.split(mx.array([1, 2]))),
        ("uniform: a parameter of shape", lambda r: r.uniform(mx.zeros(2), 1)),
        ("normal: the dtype", lambda r: r.normal(dtype=mx.int32)),
        ("randint: the dtype", lambda r: r.randint(0, 1, dtype=mx.float32)),
        ("bernoulli: the probability", lambda r: r.bernoulli(1)),
        ("categorical: there is no class", lambda r: r.categorical(mx.zeros((2, 0)))),
        ("does not broadcast", lambda r: r.categorical(mx.zeros((2, 3)), shape=(3,))),
        ("not both", lambda r: r.categorical(mx.zeros(3), shape=(3,), num_samples=3)),
        ("permutation", lambda r: r.permutation(-1)),
    ],
)
def test_bad_arguments_are_named(message, call):
    with pytest.raises(ValueError, match=message):
        call(mx.random)
