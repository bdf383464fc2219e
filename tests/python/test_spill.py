"""Spilling: running work that is larger than the limit."""

import json
import os
import resource
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

import ferrule.core as mx
import reference_models
import tiny_models
from command_line import assert_one_line, environment
from command_line import ferrule as run_command
from ferrule import memory
from pressure import MIB, Transformer, counting, room, unit

pytestmark = pytest.mark.usefixtures("device", "no_garbage")


@pytest.fixture
def spilling(tmp_path):
    previous = memory.set_spill(True, tmp_path)
    yield tmp_path
    memory.set_spill(previous)


def ramp(start):
    array = mx.arange(MIB // 4 * unit(), dtype=mx.int32) + start
    mx.eval(array)
    return array


def assert_ramps(arrays):
    for start, array in enumerate(arrays):
        assert mx.array_equal(array, mx.arange(array.size) + start).item()


def stored(folder, count, *shape):
    """Seeded tensors in NumPy, and the same from a file."""
    random = np.random.default_rng(count)
    tensors = [random.standard_normal(shape, np.float32) / 16 for _ in range(count)]
    path = folder / f"{count}.safetensors"
    save_file({f"{i:03}": tensor for i, tensor in enumerate(tensors)}, path)
    return tensors, [array for _, array in sorted(mx.load(path).items())]


def test_idle_arrays_make_way_and_come_back(spilling):
    with room(6 * MIB * unit()), counting() as rises:
        arrays = [ramp(start) for start in range(16)]
        assert_ramps(arrays)
        np.testing.assert_array_equal(arrays[1][5:8], [6, 7, 8])
        arrays[0][3] = -1
        assert arrays[0][2:5].tolist() == [2, -1, 4]
        assert memory.peak_memory() <= memory.stats().memory_limit
    assert rises["bytes_spilled"] >= 10 * arrays[0].nbytes
    assert list(spilling.iterdir()) == []


def test_what_leaves_a_gpu_leaves_a_full_host_too(spilling):
    size = MIB * unit()
    host = memory.limit(memory.active_memory(mx.cpu) + 6 * size, device=mx.cpu)
    with room(6 * size), host:
        assert_ramps([ramp(start) for start in range(24)])


def test_a_prediction_for_the_cpu_of_an_array_on_another_device(spilling):
    array = ramp(3)
    total = mx.max(array, stream=mx.cpu)
    assert memory.predict(total).fits
    assert total.item() == array.size + 2


def test_an_exported_array_stays_where_it_is(spilling):
    array = ramp(0)
    view = np.asarray(array)
    with room(5 * array.nbytes):
        others = [ramp(start) for start in range(8)]
        view[0] = 77
        assert array[0].item() == 77
        assert_ramps(others)


def test_a_cycle_of_weights_keeps_a_fixed_part_and_writes_nothing(spilling):
    tensors, weights = stored(spilling, 24, 256 * unit(), 1024)
    x = np.ones(1024, np.float32)
    expected = sum((tensor @ x).sum() for tensor in tensors)
    with room(16.5 * weights[0].nbytes):
        mx.eval(weights)
        for _ in range(5):
            with counting() as rises:
                total = mx.array(0.0)
                for weight in weights:
                    total = total + (weight @ (mx.array(x) + 0 * total)).sum()
                assert total.item() == pytest.approx(expected, rel=1e-3, abs=0.05)
            assert rises["bytes_spilled"] == 0
    # Evicting the least recently used would fetch all 24.
    assert 8 <= (rises["host_matmuls"] or rises["bytes_fetched"] // weights[0].nbytes) <= 12


@pytest.mark.heavy
def test_an_eval_that_streams_its_weights_has_an_executable(spilling):
    np.save(spilling / "ones.npy", np.ones((1024, 2048), np.float32))
    weights = [mx.load(spilling / "ones.npy") for _ in range(14)]
    with room(96 * MIB):
        for _ in range(5):
            with counting() as rises:
                assert sum(mx.ones(1024) @ weight for weight in weights)[0].item() == 14 * 1024
    assert rises["executable_hits"] == 1


def test_weights_that_are_stacked_or_cut_at_load_stay_in_their_file(spilling):
    tensors, weights = stored(spilling, 12, 256 * unit(), 512)

    def derive(xp, w):
        copy = mx.contiguous if xp is mx else np.array
        joined = xp.concatenate([xp.stack(w[:2]), xp.stack(w[2:4])], axis=2)
        return [xp.stack(w[4:7]), joined, copy(w[7][:, 256:]), copy(w[8][::-2]), w[9][1:], *w[10:]]

    with room(9 * weights[0].nbytes), counting() as rises:
        derived = derive(mx, weights)
        mx.eval(derived)
        for _ in range(2):
            for found, wanted in zip(derived, derive(np, tensors), strict=True):
                np.testing.assert_array_equal(found.max(-2), wanted.max(-2))
    assert rises["bytes_spilled"] < 64 * 1024


@pytest.mark.parametrize("bits", [None, pytest.param(8, marks=pytest.mark.heavy)])
def test_only_the_picked_experts_are_fetched_and_the_hot_ones_stay(spilling, bits):
    tensors, parts = stored(spilling, 32, (256 if bits else 128) * unit(), 1024)
    if bits:
        packed = mx.quantize(mx.array(np.stack(tensors)), bits=bits)
        tensors = np.array(mx.dequantize(*packed, bits=bits))
        mx.save_safetensors(spilling / "q.safetensors", dict(zip("abc", packed, strict=True)))
        packed = [array for _, array in sorted(mx.load(spilling / "q.safetensors").items())]
    stacks = packed if bits else [mx.stack(parts)]
    expert_bytes = sum(stack.nbytes for stack in stacks) // 32
    x = np.random.default_rng(0).standard_normal((1, 1024), np.float32)

    def fetched_for(picks):
        with counting() as rises:
            indices = mx.array(picks, mx.uint32) * 1
            if bits:
                y = mx.gather_qmm(mx.array(x), *stacks, rhs_indices=indices, bits=bits)
            else:
                y = mx.gather_mm(mx.array(x), stacks[0].swapaxes(-1, -2), rhs_indices=indices)
            np.testing.assert_allclose(y, [x @ tensors[i].T for i in picks], atol=1e-4)
        return round(rises["bytes_fetched"] / expert_bytes)

    with room(20 * expert_bytes):
        mx.eval(stacks)
        assert fetched_for([3, 30, 3]) <= 2
        fetched = [fetched_for([3, 30, cold]) for cold in range(4, 30)]
    # A discrete GPU leaves some to the CPU, and so may fetch the hot ones later.
    assert max(fetched) == 1 or (mx.cuda.is_available() and sum(fetched) <= 28)


def test_only_the_picked_rows_of_a_table_are_read(spilling):
    (tensor,), (table,) = stored(spilling, 1, 8192 * unit(), 256)
    with room(table.nbytes / 2), counting() as rises:
        np.testing.assert_array_equal(
            table[mx.array([[5, -1], [5, 0]])], tensor[[[5, -1], [5, 0]],]
        )
        got = table[mx.array([10**8, 9, 2**32 + 9, -(10**8)])]
        np.testing.assert_array_equal(got, tensor[9] * [[np.nan], [1], [np.nan], [np.nan]])
    assert rises["bytes_fetched"] < 8 * 1024


def test_a_matrix_larger_than_the_limit_is_read_in_bands(spilling):
    (tensor,), (matrix,) = stored(spilling, 1, 8190 * unit(), 256)
    with room(matrix.nbytes / 2):
        product = mx.ones((2, 256)) @ matrix.T
        assert memory.predict(product).fits
        np.testing.assert_allclose(product, np.ones((2, 256)) @ tensor.T, atol=1e-4)


@pytest.mark.heavy
def test_training_with_weights_and_gradients_larger_than_the_limit(spilling):
    model = Transformer(12, 128 if unit() == 1 else 384, 256)
    expected = np.array(model.step(2, 32)[1]["table"]["weight"])
    limit = memory.limit(memory.active_memory() * 2 // 3)
    with limit, counting() as rises:
        result = model.step(2, 32)
        assert memory.predict(result).fits
        mx.eval(result)
    np.testing.assert_allclose(result[1]["table"]["weight"], expected, atol=1e-6)
    assert rises["bytes_spilled"] > 0


@pytest.mark.heavy
def test_threads_spill_each_others_arrays(spilling, device):
    failures = []

    def work():
        try:
            with mx.stream(device):
                arrays = [ramp(start) for start in range(6)]
                for _ in range(10):
                    arrays = [array + 0 for array in arrays]
                    assert_ramps(arrays)
        except Exception as error:
            failures.append(error)

    with room(14 * MIB * unit()):
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert failures == []


def test_a_full_disk_is_an_error_that_loses_nothing(spilling):
    with mx.stream(mx.cpu):
        arrays = [ramp(start) for start in range(4)]
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 2, limits[1]))
        try:
            with room(0), pytest.raises(RuntimeError, match=f"spill file in {spilling}: File too"):
                arrays += [ramp(start) for start in range(4, 8)]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_ramps(arrays)


CUT_WHILE_READ = """
import os, sys, numpy as np, ferrule.core as mx
mx.save(sys.argv[1], mx.ones(1 << 20))
mapped, other = mx.load(sys.argv[1], mapped=True), mx.arange(1 << 20) + 1
mx.eval(mapped, other)
square = mx.ones((1024, 1024))
for _ in range(8):  # It keeps the queue busy while the file is cut.
    square = square @ square / 1024
    mx.async_eval(square)
total = mapped.sum()
mx.async_eval(total)
os.truncate(sys.argv[1], 0)
try:
    print(total.item())
except RuntimeError as error:
    print(error)
print(other[-1].item(), square[0, 0].item())
"""


@pytest.mark.heavy
def test_a_mapped_file_that_is_cut_under_queued_work_is_an_error(tmp_path, device):
    if device != mx.cpu:
        pytest.skip("a GPU reads a copy")
    command = [sys.executable, "-c", CUT_WHILE_READ, tmp_path / "cut.npy"]
    first, rest = subprocess.check_output(
        command, env=environment(FERRULE_DEVICE="cpu")
    ).splitlines()
    assert b"cut.npy" in first or first == b"1048576.0"
    assert rest == b"1048576 1.0"


@pytest.mark.heavy
def test_a_stage_does_not_hold_the_inputs_of_the_step_after_it(spilling):
    count = 2 * MIB * unit()
    a, b = mx.arange(count) + 1, mx.arange(count) + 2
    mx.eval(a, b)
    with room(a.nbytes / 2):
        found = [mx.arange(count - 1) * 3, (a - b).max()]
        mx.eval(found)
    assert [found[0][5].item(), found[1].item()] == [15, -1]


@pytest.mark.heavy
def test_a_training_step_writes_its_state_out_about_once(spilling):
    weights = [ramp(start).astype(mx.float32) * 0 for start in range(16)]
    means = [mx.array(weight) + 0 for weight in weights]
    mx.eval(weights, means)
    size = weights[0].nbytes
    with memory.limit(memory.active_memory() - 24 * size):
        for _ in range(3):
            with counting() as rises:
                scale = 1 + 0 * sum(mx.sort(weight[:9]) for weight in weights).max()
                means = [mean + scale for mean in means]
                weights = [weight + mean for weight, mean in zip(weights, means, strict=True)]
                mx.eval(weights, means)
    assert [weight[-1].item() for weight in weights] == [6] * 16
    assert rises["bytes_spilled"] <= 32 * size


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"cannot make a spill file in .*missing: No such"):
        memory.set_spill(True, tmp_path / "missing")
    assert not memory.is_spilling()
    result = run_command("generate", tmp_path, env={"FERRULE_SPILL": str(tmp_path / "missing")})
    assert_one_line(result, "FERRULE_SPILL", "missing")
    assert_one_line(run_command("generate", tmp_path, "--spill-dir", "/dev/null"), "/dev/null")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_file_is_private_has_no_name_and_shrinks(spilling):
    def spill_file():
        links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
        (link,) = (x for x in links if os.path.exists(x) and str(spilling) in os.readlink(x))
        return os.stat(link)

    with mx.stream(mx.cpu), room(3 * MIB):
        arrays = [ramp(start) for start in range(8)]
        assert (spill_file().st_mode & 0o777, spill_file().st_nlink) == (0o600, 0)
        assert spill_file().st_size >= 5 * MIB
        for _ in range(3):
            arrays.clear()
            arrays = [ramp(start) for start in range(8)]
        assert spill_file().st_size <= 8 * MIB


MEASURED = """
import json, sys, ferrule
from ferrule import llm
def resident():
    return int(next(x for x in open("/proc/self/status") if "VmHWM" in x).split()[1]) * 1024
list(llm.generate(llm.load_model(sys.argv[2]), [1, 2, 3], 4))
idle = resident()
tokens = list(llm.generate(llm.load_model(sys.argv[1]), [5, 299, 17], 6))
print(json.dumps([tokens, resident() - idle, ferrule.counters().bytes_spilled]))
"""


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_model_three_times_the_limit_gives_the_same_tokens(tmp_path, device):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4 + unit()}
    config = tiny_models.LLAMA | sizes | {"vocab_size": 12000, "tie_word_embeddings": True}
    tensors = tiny_models.write_model(tmp_path / "large", config)
    tiny_models.write_model(tmp_path / "small", tiny_models.LLAMA)
    limit = sum(tensor.nbytes for tensor in tensors.values()) // 3
    variables = {"FERRULE_SPILL": str(tmp_path), "FERRULE_MEMORY_LIMIT": str(limit)}
    printed = subprocess.check_output(
        [sys.executable, "-c", MEASURED, tmp_path / "large", tmp_path / "small"],
        env=environment(FERRULE_DEVICE=device.type.name, **variables),
    )
    tokens, resident, spilled = json.loads(printed)
    assert tokens == reference_models.greedy(config, tensors, [5, 299, 17], 6)
    assert spilled < limit / 10
    assert device != mx.cpu or resident <= limit + MIB

    command = ["generate", tmp_path / "large", "--max-tokens", 6]
    tight = run_command(*command, "--memory-limit", limit, "--spill")
    assert (tight.returncode, tight.stdout) == (0, run_command(*command).stdout)


def test_run_exits_when_a_thread_runs_out_of_memory(tmp_path):
    (tmp_path / "main.py").write_text(
        "import threading, time, mlx.core as mx\n"
        "threading.Thread(target=lambda: mx.eval(mx.arange(1 << 26) + 1)).start()\n"
        "time.sleep(100)\n"
    )
    options = ["--memory-limit", "64MiB", "--capture", "report.html"]
    result = run_command("run", *options, "main.py", cwd=tmp_path)
    assert result.returncode == 1
    assert "ferrule: stopping, as a thread has died: out of memory" in result.stderr
    assert (tmp_path / "report.html").read_text().endswith("</html>\n")
