"""Groups of processes. The checks that ranks make among themselves are in ranks/."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ferrule.core as mx
import reference_models
import tiny_models
from command_line import environment
from ferrule import nn
from ferrule.nn.layers.distributed import shard_inplace, shard_linear, sum_gradients
from launching import PROGRAMS, launch, needs_mpi

heavy = pytest.mark.heavy


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"no {package}")


def test_with_no_launcher_a_group_of_one_keeps_everything():
    group, x = mx.distributed.init().split(0), mx.arange(3)
    assert (group.rank(), group.size(), group.backend()) == (0, 1, "none")
    for name in ("all_sum", "all_max", "all_min", "all_gather", "sum_scatter"):
        assert getattr(mx.distributed, name)(x, group=group).tolist() == [0, 1, 2]
    whole = nn.Linear(3, 4)
    layer = shard_linear(whole, "all-to-sharded", group=group)
    shard_inplace(layer, "sharded-to-all", group=group)
    assert mx.array_equal(layer(sum_gradients(group)(x)), whole(x))
    assert nn.fully_shard(whole) is whole
    assert nn.average_gradients({"x": x})["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: mx.distributed.send(1, 1), "one member"),
        (lambda: mx.distributed.init(backend="gloo"), "must be 'any', 'mpi' or 'nccl'"),
        (lambda: shard_linear(nn.Linear(2, 2), "rows"), "must be 'all-to-sharded'"),
        (lambda: shard_linear(nn.ReLU(), "all-to-sharded"), "cannot be made of a ReLU"),
        (lambda: shard_linear(nn.QQLinear(32, 2), "all-to-sharded"), "made of a QQLinear"),
        (lambda: shard_linear(nn.Linear(2, 4), "all-to-sharded", segments=3), "do not divide"),
        (lambda: shard_linear(nn.Linear(2, 4), "all-to-sharded", segments=[5]), "do not divide"),
        (lambda: shard_inplace(nn.Linear(2, 4), "all-to-sharded", segments=0), "positive"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises(ValueError, match=text):
        call()


def run_alone(code, **variables):
    command = [sys.executable, "-c", f"from ferrule.core import *\n{code}"]
    variables = environment(CUDA_VISIBLE_DEVICES="", FERRULE_DEVICE="cpu", **variables)
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("variables", "texts"),
    [
        ({}, ["with strict", "apt install openmpi-bin", "pip install 'ferrule[cuda]'"]),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, ["OMPI_COMM_WORLD_SIZE is 2", "Install Open MPI or MPICH"]),
        ({"SLURM_STEP_NUM_TASKS": "3"}, ["SLURM_STEP_NUM_TASKS is 3", "Install Open MPI or MPICH"]),
        ({"WORLD_SIZE": "2", "RANK": "1"}, ["WORLD_SIZE is 2", "needs NCCL", "NVIDIA GPU"]),
    ],
)
def test_with_no_engine_init_says_what_to_install(variables, texts):
    code = f"assert not distributed.is_available(); distributed.init(strict={not variables})"
    errors = run_alone(code, FERRULE_MPI_LIBRARY="libabsent.so", **variables).stderr
    assert all(text in errors for text in texts), errors


def test_the_processes_of_a_machine_share_out_its_processors(monkeypatch):
    monkeypatch.delenv("FERRULE_THREADS", raising=False)
    code = "from ferrule.core import _runtime; print(_runtime.device_facts(cpu).compute_units)"
    count = str(os.cpu_count())
    assert run_alone(code, WORLD_SIZE="4096", LOCAL_WORLD_SIZE=count).stdout == "1\n"


@heavy
@needs_mpi
def test_an_mpi_that_does_not_see_the_launcher_is_refused():
    errors = run_alone("distributed.init()", SLURM_STEP_NUM_TASKS="2").stderr
    assert "sees 1 of those processes" in errors


@heavy
@needs_mpi
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_collectives_their_derivatives_and_the_layers(ranks):
    job = launch(ranks, PROGRAMS / "everything.py", FERRULE_DEBUG=str(int(ranks == 3)))
    assert job.returncode == 0, job.stderr
    assert re.match(rf"\d\d checks passed on .*size={ranks}", job.stdout)


@heavy
@pytest.mark.skipif(not mx.distributed.is_available("nccl"), reason="there is no NCCL, or no GPU")
def test_nccl_on_one_gpu():
    command = [sys.executable, PROGRAMS / "everything.py", "--backend", "nccl"]
    output = subprocess.check_output(command, env=environment(FERRULE_DEBUG="0"), text=True)
    assert "checks passed on gpu: Group(rank=0, size=1, backend='nccl')" in output


@heavy
@needs_mpi
@pytest.mark.skipif("FERRULE_HUGE" not in os.environ, reason="it takes 14 GB; set FERRULE_HUGE=1")
def test_more_elements_than_mpi_can_count():
    job = launch(2, PROGRAMS / "huge.py")
    assert job.returncode == 0, job.stderr


@heavy
@needs_mpi
@pytest.mark.parametrize(
    ("way", "texts"),
    [
        ("raise", ["KeyError: 'the cause'", "rank 1 ends the job"]),
        pytest.param("raise beside mpi4py", ["'the cause'", "has ended"], marks=needs("mpi4py")),
        ("never join", ["rank 0 ends the job: not all processes called distributed.init"]),
        ("die", ["signal 9"]),
        ("return", ["all_sum: rank 1 of 2 has ended without taking part"]),
        ("leave a message unsent", ["recv: rank 1 of 2 has ended without taking part"]),
        ("send too little", ["rank 0 has int32 of shape (3,), but rank 1 has int32 of shape ()"]),
        ("sum other dtypes", ["rank 0 has all_sum of int32", "rank 1 has all_sum of float32"]),
        ("average other shapes", ["all_sum: the ranks disagree"]),
        (
            "disagree",
            ["recv: the ranks disagree: rank 0 has int32 of shape (2,), but rank 1 has f"],
        ),
    ],
)
def test_a_rank_that_fails_ends_the_job(way, texts):
    special = {
        "disagree": {"FERRULE_DEBUG": "1"},
        "never join": {"FERRULE_DISTRIBUTED_TIMEOUT": "1"},
    }
    job = launch(2, PROGRAMS / "failures.py", way, **{"FERRULE_DEBUG": "0"} | special.get(way, {}))
    assert job.returncode != 0
    assert all(text in job.stdout + job.stderr for text in texts), job.stderr


@heavy
@needs_mpi
def test_training_on_two_ranks_follows_one_process_with_twice_their_batch(tmp_path, monkeypatch):
    folder = Path(__file__).parents[2] / "examples/gpt"
    monkeypatch.syspath_prepend(folder)
    import gpt

    text = (folder / "gpt.py").read_bytes()
    settings = gpt.Settings(layers=1, width=32, context=16, batch=8, learning_rate=0.01)
    model = gpt.Gpt(settings)
    step = gpt.stepper(model, gpt.optimizer_for(model, settings))
    expected = [step(mx.array(gpt.batch_of(text, settings, count))) for count in range(40)]

    options = "--layers 1 --width 32 --context 16 --batch 8 --learning-rate 0.01 --steps 40"
    job = launch(2, folder / "train.py", folder / "gpt.py", *options.split(), "--out", tmp_path)
    assert job.returncode == 0 and job.stdout.count("Saved step 40") == 1, job.stderr
    losses = mx.load(tmp_path / "checkpoint.safetensors")["losses"]
    np.testing.assert_allclose(
        losses, expected, rtol=1e-5 if mx.default_device() == mx.cpu else 1e-3
    )
    assert expected[-1] < 0.7 * expected[0]


@heavy
@needs_mpi
@needs("mlx_lm")
def test_a_llama_that_mlx_lm_shards_gives_the_same_tokens_from_half_the_weights(tmp_path):
    config = tiny_models.LLAMA | {"intermediate_size": 4096, "rope_theta": 1000}
    tensors = tiny_models.seeded_tensors(config)
    tiny_models.write_model(tmp_path, config, tensors)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    tiny_models.write_json(tmp_path / "tokenizer_config.json", settings)
    job = launch(2, PROGRAMS / "llama.py", tmp_path, "Hello")
    assert job.returncode == 0, job.stderr

    sharded = sum(x.nbytes for name, x in tensors.items() if "_proj" in name)
    whole = sum(x.nbytes for x in tensors.values()) - sharded
    expected = reference_models.greedy(config, tensors, list(b"Hello"), 8)
    results = json.loads(job.stdout)
    assert [tokens for _, *tokens in results] == [expected, expected]
    assert all(0.48 < (held - whole) / sharded < 0.52 for held, *_ in results), results
