"""What generation costs: steady decoding, the peak, and a limit that is too small."""

import gc

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
import reference_models
from ferrule import llm, memory
from ferrule.llm.cache import GROWTH_STEP
from tiny_models import CONFIGS, GPT2, LLAMA, seeded_tensors, write_model

PROMPT = [5, 299, 17, 0, 123, 64, 200]
# About 30 MB each, so that whole pages and a step's temporaries weigh little.
LARGER = {
    "gpt2": GPT2 | {"n_embd": 384, "n_head": 6, "n_layer": 4, "vocab_size": 2000},
    "llama": LLAMA
    | {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 2000},
}


@pytest.fixture(scope="module", params=LARGER)
def larger(request, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("model"), LARGER[request.param]
    tensors = write_model(folder, config)
    return folder, reference_models.greedy(config, tensors, PROMPT, 4)


def start_measuring():
    gc.collect()
    mx.synchronize()
    memory.reset_peak_memory()
    return memory.active_memory()


def slow_events():
    counters = ferrule.counters()
    return {
        "plans": counters.plans_built,
        "kernels": counters.kernels_built,
        "copies": counters.update_copies,
        "system allocations": memory.stats().system_allocations,
    }


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["gpt2", "llama3", "qwen2"])
@pytest.mark.heavy
def test_a_steady_step_plans_compiles_copies_and_allocates_nothing(device, tmp_path, name, dtype):
    write_model(tmp_path, CONFIGS[name])
    model = llm.load_model(tmp_path, dtype)
    memory.clear_cache()
    events = [slow_events() for _ in llm.generate(model, PROMPT, 2 * GROWTH_STEP - len(PROMPT))]
    growth = GROWTH_STEP - len(PROMPT)
    assert events[4] == events[growth - 1]
    assert events[growth + 4] == events[-1]
    assert events[0]["copies"] == events[-1]["copies"]


@pytest.mark.heavy
def test_the_peak_is_near_the_weights_plus_the_cache(device, larger):
    before = start_measuring()
    model = llm.load_model(larger[0])
    cache = model.new_cache()
    assert list(llm.generate(model, PROMPT, 16, cache=cache))[:4] == larger[1]
    assert model.nbytes <= memory.peak_memory() - before <= 1.1 * (model.nbytes + cache.nbytes)


def test_converting_lets_go_of_the_originals_one_by_one(device, larger):
    before = start_measuring()
    model = llm.load_model(larger[0], mx.bfloat16)
    assert memory.peak_memory() - before <= 1.15 * model.nbytes
    assert memory.active_memory() - before <= 1.02 * model.nbytes


def test_unused_tensors_take_no_memory(device, tmp_path):
    unused = np.zeros(4 << 20, np.float32)
    write_model(tmp_path, LLAMA, seeded_tensors(LLAMA) | {"model.rotary_emb.inv_freq": unused})
    before = start_measuring()
    assert len(list(llm.generate(llm.load_model(tmp_path), PROMPT, 4))) == 4
    assert memory.peak_memory() - before < unused.nbytes / 4


@pytest.mark.heavy
def test_the_same_eval_succeeds_once_the_limit_is_raised(device, larger):
    before = start_measuring()
    model = llm.load_model(larger[0], lazy=True)
    token = mx.argmax(llm.process_prompt(model, PROMPT, model.new_cache()))
    limit = before + 64 * 1024  # With much more, the weights would be read as they are needed.
    with memory.limit(limit), pytest.raises(ferrule.OutOfMemory):
        mx.eval(token)
    assert memory.peak_memory() <= limit
    mx.eval(token)
    assert token.item() == larger[1][0]


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{"bits": 4}, {"dtype": mx.bfloat16}], ids=["bits", "dtype"])
def test_a_dry_run_foresees_a_model_that_is_converted_a_tensor_at_a_time(device, larger, options):
    before = start_measuring()
    needs = llm.predict_needs(larger[0], len(PROMPT), **options)
    model = llm.load_model(larger[0], mapped=True, **options)
    mx.eval(llm.process_prompt(model, PROMPT, model.new_cache(len(PROMPT))))
    assert memory.peak_memory() - before == pytest.approx(needs.prediction.peak - before, rel=0.03)
    assert memory.peak_memory() - before < model.nbytes + 8_000_000


def test_a_model_gives_all_its_memory_back(device, larger):
    before = start_measuring()
    tokens = llm.generate(llm.load_model(larger[0]), PROMPT, 16)
    assert next(tokens) == larger[1][0]
    del tokens
    mx.synchronize()
    assert memory.active_memory() == before
