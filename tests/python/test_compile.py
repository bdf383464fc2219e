"""Compiled functions, and those that are exported to files."""

import io
import json
import struct

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from arrays import sample

pytestmark = pytest.mark.usefixtures("device")


def counting(function):
    def counted(*args, **kwargs):
        counted.calls += 1
        return function(*args, **kwargs)

    counted.calls = 0
    return counted


def test_a_function_is_traced_once_for_each_kind_of_call():
    function = counting(lambda x, power=1, **more: {"y": [x**power], "power": power})
    compiled = mx.compile(function)
    x = mx.array([2.0, 3.0])
    for arguments, calls in [((x,), 1), ((x + 1,), 1), ((x, 2), 2), ((x[:1],), 3), ((x, 2), 3)]:
        want = arguments[0] ** (power := (*arguments, 1)[1])
        got = compiled(*arguments)
        assert (got["y"][0].tolist(), got["power"], function.calls) == (want.tolist(), power, calls)
    assert compiled(x.astype(mx.int32))["y"][0].dtype == mx.int32
    with pytest.raises(ValueError, match="object"):
        compiled(x, more=object())


def test_shapeless():
    scaled, centred = (
        counting(lambda x: 2 * mx.abs(x)),
        mx.compile(lambda x: x - x.mean(), shapeless=True),
    )
    compiled = mx.compile(scaled, shapeless=True)
    for size in (2, 5, 3):
        a, x = sample((size,))
        assert compiled(a).tolist() == (2 * abs(x)).tolist()
        np.testing.assert_allclose(centred(a), x - x.mean(), atol=1e-6)
    assert scaled.calls == 1


def test_state_is_read_and_written():
    state, frozen = {"count": [mx.array(0)]}, [mx.array(10)]

    def step(x):
        state["count"][0] = state["count"][0] + x
        return frozen[0] + x

    compiled = mx.compile(step, inputs=state, outputs=state)
    assert compiled(mx.array(1)).item() == 11
    frozen[0] = mx.array(20)
    state["count"][0] += 100
    assert compiled(mx.array(2)).item() == 12
    assert state["count"][0].item() == 103


def test_each_call_draws_what_the_plain_function_would():
    def draw():
        return mx.random.uniform(shape=(3,))

    def seeded():
        mx.random.seed(5)
        return draw()

    mx.random.seed(5)
    want = [draw().tolist() for _ in range(3)]
    for state in (mx.random.state, None):
        compiled = mx.compile(draw, inputs=state, outputs=state)
        mx.random.seed(5)
        assert [compiled().tolist() for _ in range(3)] == want
    compiled = mx.compile(seeded)
    assert [compiled().tolist() for _ in range(2)] == [want[0]] * 2


def test_compiling_can_be_switched_off():
    compiled = mx.compile(lambda x: x.item())
    mx.disable_compile()
    try:
        assert compiled(mx.array(4)) == 4
    finally:
        mx.enable_compile()
    with pytest.raises(ValueError):
        compiled(mx.array(4))


def test_a_compiled_function_fuses_with_its_neighbours():
    activation = mx.compile(lambda x: x * mx.sigmoid(x), shapeless=True)
    x = sample((1000,))[0]
    mx.eval(x)
    before = ferrule.counters().dispatches
    mx.eval(activation(x + 1) * 2)
    assert ferrule.counters().dispatches - before == 1


@pytest.fixture
def exported(tmp_path):
    weight = mx.arange(6.0).reshape(2, 3)
    path = tmp_path / "fünf.function"
    mx.export_function(
        path,
        lambda x, shift: mx.tanh(x @ weight) + shift,
        mx.ones(2),
        shift=mx.ones(3),
        metadata="né",
    )
    return path


def test_an_exported_function_keeps_its_constants_and_can_be_transformed(exported):
    function, metadata = mx.import_function(exported, return_metadata=True)
    x, weight = np.float32([0.1, -0.2]), np.arange(6.0).reshape(2, 3)
    assert metadata == "né"
    np.testing.assert_allclose(
        function(mx.array(x), shift=mx.ones(3))[0], np.tanh(x @ weight) + 1, 1e-6
    )
    gradient = mx.grad(lambda y: function(y, shift=mx.ones(3))[0].sum())(mx.array(x))
    np.testing.assert_allclose(gradient, weight @ np.cosh(x @ weight) ** -2, 1e-5)
    with pytest.raises(ValueError, match=r"\(2,?\)"):
        function(mx.ones(4), shift=mx.ones(3))


def test_an_exporter_saves_several_traces(tmp_path):
    path = tmp_path / "several"
    with mx.exporter(path, lambda x, y=None: x.sum() if y is None else x * y) as exporter:
        assert isinstance(exporter, mx.FunctionExporter)
        exporter(mx.ones(2))
        exporter(mx.ones(3), y=mx.ones(3))
    exporter.close()
    function = mx.import_function(path)
    assert function(mx.array([1.0, 2.0]))[0].item() == 3
    assert function(mx.full(3, 2.0), y=mx.full(3, 4.0))[0].tolist() == [8] * 3


def test_a_shapeless_export(tmp_path):
    mx.export_function(tmp_path / "f", lambda x: -x, mx.ones(2), shapeless=True)
    assert mx.import_function(tmp_path / "f")(mx.ones(5))[0].tolist() == [-1] * 5
    with pytest.raises(ValueError, match="shapeless"):
        mx.export_function(tmp_path / "g", sum, mx.ones(2), shapeless=True)
    assert not (tmp_path / "g").exists()


@pytest.mark.heavy
def test_a_damaged_export_is_refused(exported):
    whole = exported.read_bytes()
    (length,) = struct.unpack("<Q", whole[:8])
    header = json.loads(whole[8 : 8 + length])
    header["__metadata__"]["version"] = "3"
    text = json.dumps(header).encode()
    with pytest.raises(RuntimeError, match="version"):
        mx.import_function(io.BytesIO(struct.pack("<Q", len(text)) + text + whole[8 + length :]))
    for size in range(0, len(whole), 13):
        with pytest.raises(RuntimeError):
            mx.import_function(io.BytesIO(whole[:size]))
    arguments = {"shift": mx.ones(3)}
    want = mx.import_function(exported)(mx.ones(2) / 9, **arguments)[0].tolist()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1
        try:
            function = mx.import_function(io.BytesIO(damaged))
        except RuntimeError:
            continue
        assert function(mx.ones(2) / 9, **arguments)[0].tolist() == want, place


def test_export_to_dot_keeps_names_as_text(tmp_path):
    x = mx.array([1.0])
    mx.export_to_dot(tmp_path / "graph.dot", mx.exp(x) + x, **{'a "b" \\': x})
    text = (tmp_path / "graph.dot").read_text()
    assert text.startswith("digraph") and "exp" in text and "add" in text
    assert r"a \"b\" \\" in text
