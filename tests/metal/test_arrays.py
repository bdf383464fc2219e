"""What arrays do on Metal and nowhere else."""

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from ferrule import llm
from tiny_models import LLAMA, write_model


def test_the_gpu_is_metal_and_the_default():
    assert mx.metal.is_available() and not mx.cuda.is_available()
    assert mx.default_device() == mx.gpu
    assert mx.metal.device_info() == mx.device_info(mx.gpu)
    assert mx.metal.device_info()["architecture"] == "applegpu_g16s"


def test_a_seeded_llama_gives_the_cpus_tokens(tmp_path):
    write_model(tmp_path, LLAMA)
    tokens = []
    for device in (mx.cpu, mx.gpu):
        with mx.stream(device):
            tokens.append(list(llm.generate(llm.load_model(tmp_path), list(range(40)), 32)))
    assert tokens[0] == tokens[1]
    assert len(set(tokens[0])) > 4


def test_float64_is_computed_on_the_cpu():
    x = mx.arange(3.0).astype(mx.float64) + 1e-12
    assert ((x - mx.arange(3.0)).astype(mx.float32) * 1e12).tolist() == pytest.approx([1] * 3, 1e-3)


def test_the_cpu_and_the_gpu_count_one_memory_once():
    before = ferrule.memory.stats().active
    x = mx.ones(1 << 20, stream=mx.cpu)
    total = mx.sum(x, stream=mx.gpu)
    view = np.asarray(x)
    assert total.item() == view.sum() == 1 << 20
    assert 4 << 20 <= ferrule.memory.stats().active - before < 5 << 20
    assert ferrule.memory.stats(mx.cpu).active == ferrule.memory.stats(mx.gpu).active
