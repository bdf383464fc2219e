"""Loading and running the language models, against NumPy."""

import numpy as np
import pytest

import ferrule.core as mx
import reference_models
from ferrule import llm
from tiny_models import CONFIGS, GPT2, LLAMA, LLAMA3_ROPE, edit_json, seeded_tensors, write_model

PROMPT = [5, 299, 17, 0, 123, 64, 200]


def floats(array):
    return np.array(array.astype(mx.float32))


def assert_logits(model, config, tensors, tolerance=1e-4):
    expected = reference_models.logits(config, tensors, PROMPT)
    np.testing.assert_allclose(floats(model(mx.array([PROMPT])))[0], expected, atol=tolerance)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_greedy_tokens_match_numpy(device, tmp_path, name):
    config = CONFIGS[name]
    tensors = write_model(tmp_path, config)
    model = llm.load_model(tmp_path)
    assert_logits(model, config, tensors)
    expected = reference_models.greedy(config, tensors, PROMPT, 64)
    assert list(llm.generate(model, PROMPT, 64)) == expected


@pytest.mark.parametrize("name", ["gpt2", "llama3", "qwen2"])
def test_chunks_and_steps_agree_with_one_pass_as_the_cache_grows(device, tmp_path, name):
    tensors = write_model(tmp_path, CONFIGS[name], shards=3)
    tokens = np.random.default_rng(2).integers(0, 300, 516).tolist()
    expected = reference_models.logits(CONFIGS[name], tensors, tokens)
    model = llm.load_model(tmp_path)
    cache = model.new_cache()
    # The cache grows once among the chunks, and once among the steps.
    rows = [floats(llm.process_prompt(model, tokens[:509], cache, chunk=100))]
    rows += [floats(model(mx.array([[token]]), cache)) for token in tokens[509:]]
    np.testing.assert_allclose(np.concatenate(rows)[:, 0], expected[508:], atol=2e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float16, 0.03), (mx.bfloat16, 0.2)], ids=str)
def test_a_dtype_can_be_asked_for(device, tmp_path, name, dtype, tolerance):
    tensors = write_model(tmp_path, CONFIGS[name])
    model = llm.load_model(tmp_path, dtype)
    assert model(mx.array([PROMPT])).dtype == dtype
    assert_logits(model, CONFIGS[name], tensors, tolerance)


def test_the_checkpoint_decides_the_dtype_even_with_wider_norms(device, tmp_path):
    tensors = seeded_tensors(LLAMA)
    tensors = {n: t.astype(np.float16) if t.ndim == 2 else t for n, t in tensors.items()}
    write_model(tmp_path, LLAMA, tensors)
    model = llm.load_model(tmp_path)
    assert model.dtype == model(mx.array([PROMPT])).dtype == mx.float16
    assert_logits(model, LLAMA, tensors, 0.03)


def test_a_batch_runs_each_row_apart(device, tmp_path):
    tensors = write_model(tmp_path, LLAMA)
    rows = [PROMPT, PROMPT[::-1]]
    expected = [reference_models.logits(LLAMA, tensors, row) for row in rows]
    np.testing.assert_allclose(
        floats(llm.load_model(tmp_path)(mx.array(rows))), expected, atol=1e-4
    )


def test_old_gpt2_names_load(tmp_path):
    tensors = seeded_tensors(GPT2)
    old = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    old["h.0.attn.bias"] = np.tri(8, dtype=np.uint8)[None, None]
    old["h.0.attn.masked_bias"] = np.array(-1e4, np.float32)
    write_model(tmp_path, GPT2, old)
    assert_logits(llm.load_model(tmp_path), GPT2, tensors)


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_a_stored_head_is_used_although_the_config_ties_it(tmp_path, name):
    tensors = seeded_tensors(CONFIGS[name] | {"tie_word_embeddings": False})
    write_model(tmp_path, CONFIGS[name], tensors)
    assert_logits(llm.load_model(tmp_path), CONFIGS[name], tensors)


def test_of_a_tied_pair_the_head_alone_is_enough(tmp_path):
    config = CONFIGS["qwen2"]
    tensors = seeded_tensors(config)
    stored = dict(tensors)
    stored["lm_head.weight"] = stored.pop("model.embed_tokens.weight")
    write_model(tmp_path, config, stored)
    assert_logits(llm.load_model(tmp_path), config, tensors)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_loads(tmp_path, encoding):
    tensors = write_model(tmp_path, LLAMA)
    path = tmp_path / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_logits(llm.load_model(tmp_path), LLAMA, tensors)


def test_generation_stops_before_an_end_token(tmp_path):
    tensors = write_model(tmp_path, LLAMA)
    expected = reference_models.greedy(LLAMA, tensors, PROMPT, 10)
    model = llm.load_model(tmp_path)
    stopped = list(llm.generate(model, PROMPT, 10, stop={999, expected[5]}))
    assert stopped == expected[: expected.index(expected[5])]
    assert list(llm.generate(model, PROMPT, 0)) == []


@pytest.mark.parametrize(("context", "count"), [(7, 1), (12, 6)])
def test_generation_stops_when_the_context_is_full(tmp_path, context, count):
    config = GPT2 | {"n_positions": context}
    tensors = write_model(tmp_path, config)
    tokens = list(llm.generate(llm.load_model(tmp_path), PROMPT, 100))
    assert tokens == reference_models.greedy(config, tensors, PROMPT, count)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "empty"), ([1] * 601, "601 tokens.*600"), ([1, 300], "token 300"), ([-1], "token -1")],
)
def test_a_bad_prompt_is_refused(tmp_path, prompt, message):
    write_model(tmp_path, LLAMA)
    with pytest.raises(llm.ModelError, match=message):
        next(llm.generate(llm.load_model(tmp_path), prompt, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ({"rope_scaling": LLAMA3_ROPE | {"factor": None}}, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"hidden_size": "64"}, 'hidden_size is "64"'),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"num_hidden_layers": 10**12}, "no tensor layers.2"),
        ({"attention_bias": True}, "no tensor .*q_proj.bias"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, change, message):
    write_model(tmp_path, LLAMA)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(llm.ModelError, match=message):
        llm.load_model(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    tensors = seeded_tensors(LLAMA)
    tensors["lm_head.weight"] = tensors["lm_head.weight"].astype(np.int8)
    write_model(tmp_path, LLAMA, tensors)
    with pytest.raises(llm.ModelError, match="stored as int8"):
        llm.load_model(tmp_path)


def test_an_index_may_name_only_files_of_its_folder(tmp_path):
    write_model(tmp_path, LLAMA, shards=2)
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    with pytest.raises(llm.ModelError, match="same folder"):
        llm.load_model(tmp_path)


def test_sampling_repeats_with_a_seed_and_follows_the_logits(tmp_path):
    write_model(tmp_path, LLAMA)
    model = llm.load_model(tmp_path)

    def sampled(count, temperature, seed):
        return list(llm.generate(model, [1, 2], count, temperature=temperature, seed=seed))

    assert sampled(6, 1.0, 3) == sampled(6, 1.0, 3) != sampled(6, 1.0, 4)
    assert sampled(6, 1e-4, 3) == list(llm.generate(model, [1, 2], 6))
    with pytest.raises(ValueError, match="temperature"):
        sampled(1, -1.0, 0)
