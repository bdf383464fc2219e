"""`memory.predict` and `memory.snapshot`."""

import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import ferrule
import ferrule.core as mx
import tiny_models
from command_line import assert_one_line
from command_line import ferrule as run_command
from ferrule import llm, memory
from graph_tester.modes import run_plain
from graph_tester.runner import draw_cases
from pressure import MIB, Transformer, counting, room, settle, unit

pytestmark = pytest.mark.usefixtures("device", "no_garbage")


def assert_predicted(arrays):
    before = settle()
    with counting() as rises:
        prediction = memory.predict(arrays)
    assert (memory.peak_memory(), rises["dispatches"]) == (before, 0)
    mx.eval(arrays)
    assert prediction.fits
    assert prediction.peak == pytest.approx(memory.peak_memory(), rel=0.02)
    return prediction


def test_a_chain_needs_what_arithmetic_says():
    x = mx.ones((512, 512))
    mx.eval(x)
    before = settle()
    prediction = memory.predict(mx.concatenate([x, -x, x]).cumsum(1).sum(0) + 1)
    assert 4 * MIB <= prediction.peak - before <= 5.1 * MIB
    assert sum(buffer.bytes for buffer in prediction.largest) <= prediction.peak
    assert "which fits" in str(prediction)


def run_random_graph(seed, evaluate):
    with np.errstate(all="ignore"):
        for case, rng in draw_cases(seed, "limit", turns=1):
            run_plain(case, rng, evaluate)


@pytest.mark.heavy
def test_random_graphs(device):
    for seed in range(200 if device == mx.cpu else 30):
        run_random_graph(seed, assert_predicted)


@pytest.mark.heavy
def test_a_training_step():
    assert_predicted(Transformer(3, 64, 512).step(4, 128))


@pytest.mark.heavy
@pytest.mark.parametrize("bits", [None, 4])
def test_loading_a_prompt_and_decoding(tmp_path, bits):
    tiny_models.write_model(tmp_path, tiny_models.LLAMA | {"hidden_size": 256})
    model = llm.load_model(tmp_path, lazy=True, bits=bits)
    assert_predicted(model.weights[::2])
    cache = model.new_cache()
    for length in (500, 1, 1, 20):
        assert_predicted(model(mx.array([[7] * length]), cache))


def test_work_far_larger_than_the_machine():
    weights = [mx.full((1 << 17, 1 << 17), i, mx.bfloat16) for i in range(64)]
    prediction = memory.predict(weights)
    assert not prediction.fits
    assert prediction.peak - memory.active_memory() == pytest.approx(64 << 35, rel=1e-3)
    assert (prediction.largest[0].shape, prediction.largest[0].bytes) == (weights[0].shape, 1 << 35)


@pytest.mark.heavy
def test_what_is_said_to_fit_does_and_the_advised_limit_would_do(device):
    verdicts, limits = set(), np.random.default_rng(0)

    def evaluate(arrays):
        with room((memory.predict(arrays).peak - settle()) * limits.uniform(0.3, 1.6) + slack):
            fits = memory.predict(arrays).fits
            verdicts.add(fits)
            try:
                return mx.eval(arrays)
            except ferrule.OutOfMemory as error:
                assert not fits
                advice = re.search(r"A limit of .* \((\d+) bytes\) on .* would do", str(error))
        with memory.limit(int(advice[1])):
            mx.eval(arrays)

    for seed in range(150 if device == mx.cpu else 30):
        slack = limits.uniform(0, 1) * MIB * unit() ** 1.5
        run_random_graph(seed, evaluate)
    assert verdicts == {True, False}


@pytest.mark.heavy
def test_an_op_that_cannot_fit_is_named():
    x = mx.random.normal((4 * MIB * unit(),))
    named = r"The op that needs the most is (sort|argsort|gather) giving \w+ \(\d+,\)"
    with room(x.nbytes * 1.5), pytest.raises(ferrule.OutOfMemory, match=named):
        mx.eval(mx.sort(x))


def test_a_snapshot_names_every_live_buffer(device, tmp_path):
    save_file({"w": np.ones((700, 1024), np.float32)}, tmp_path / "w.safetensors")
    loaded = mx.load(tmp_path / "w.safetensors", mapped=True)["w"]
    made = mx.exp(mx.arange(900 * 1024.0).reshape(900, 1024))
    mx.eval(loaded, made)
    made = -made  # It takes the place of the other.
    mx.eval(made)
    mx.synchronize()
    buffers = memory.snapshot()
    assert sum(buffer.bytes for buffer in buffers) == memory.active_memory()
    assert [b.bytes for b in buffers] == sorted((b.bytes for b in buffers), reverse=True)
    by_shape = {buffer.shape: buffer for buffer in buffers}
    assert (by_shape[900, 1024].op, by_shape[900, 1024].dtype) == ("negative", mx.float32)
    if device == mx.cpu:
        assert by_shape[700, 1024].file == "w.safetensors"
    assert re.search(r"3.52 MiB +float32 \(900, 1024\) +negative", str(buffers))


def test_source_lines_are_traced_on_request(tmp_path):
    (tmp_path / "main.py").write_text(
        "import ferrule, ferrule.core as mx\n"
        "kept = mx.arange(1 << 20) + 1\n"
        "mx.eval(kept)\n"
        "print(ferrule.memory.snapshot()[0].where)\n"
        "ferrule.memory.set_memory_limit(1)\n"
        "mx.eval(kept * 2)\n"
    )
    result = run_command("run", "main.py", cwd=tmp_path, env={"FERRULE_TRACE_MEMORY": "1"})
    assert result.stdout == "main.py:2\n"
    assert "from add at main.py:2" in result.stderr
    assert "multiply giving int32 (1048576,) at main.py:6" in result.stderr


@pytest.mark.heavy
def test_a_dry_run_needs_only_the_config(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    config = tiny_models.LLAMA | sizes | heads | {"max_position_embeddings": 8192}
    tiny_models.write_json(tmp_path / "config.json", config | {"torch_dtype": "bfloat16"})
    needs = llm.predict_needs(tmp_path, 4096)
    assert needs.weights == 2 * 70_553_706_496  # Llama 3 70B's published count.
    assert needs.cache == 2 * 80 * 8 * 128 * 2 * (4096 + 1)
    assert 0 < needs.prediction.peak - settle() - needs.weights - needs.cache < 400 * MIB

    options = ["generate", tmp_path, "--dry-run", "--memory-limit", "8GiB"]
    refused = run_command(*options)
    assert (refused.returncode, "It does not fit." in refused.stdout) == (1, True)
    assert "It fits." in run_command(*options, "--spill").stdout
    assert_one_line(run_command(*options, "--context", 9000), "1 to 8192 tokens")
