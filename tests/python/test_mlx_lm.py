"""mlx-lm, as it is, through `ferrule run`."""

import importlib.util
import json
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ferrule.core as mx
import reference_models
import tiny_models
from command_line import command, environment, ferrule
from ferrule import llm

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        importlib.util.find_spec("mlx_lm") is None, reason="mlx-lm is not installed"
    ),
]

CONFIG = tiny_models.LLAMA | {"intermediate_size": 128, "rope_theta": 1000}
PROMPTS = ["Once upon a time", "Hello", "The quick brown fox jumps"]
BATCH = """
import json, sys, mlx_lm
model, tokenizer = mlx_lm.load(sys.argv[1])
prompts = [tokenizer.encode(prompt) for prompt in sys.argv[2:]]
print(json.dumps(mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=8).texts))
"""


def mlx_lm(*arguments):
    result = ferrule("run", "-m", "mlx_lm", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def write_model(folder, config, prompts):
    """Returns what NumPy makes of each prompt. The model writes only letters."""
    tensors = tiny_models.seeded_tensors(config)
    tensors["lm_head.weight"][: ord("a")] = tensors["lm_head.weight"][ord("z") + 1 :] = 0
    tiny_models.write_model(folder, config, tensors)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    tiny_models.write_json(folder / "tokenizer_config.json", settings)
    texts = [reference_models.greedy(config, tensors, list(p.encode()), 8) for p in prompts]
    return [bytes(tokens).decode() for tokens in texts]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, write_model(folder, CONFIG, PROMPTS)


def test_generate_alone_and_in_a_batch(model, tmp_path):
    folder, texts = model
    assert f"\n{texts[0]}\n" in mlx_lm(
        "generate", "--model", folder, "-m", 8, "--prompt", PROMPTS[0]
    )
    (tmp_path / "batch.py").write_text(BATCH)
    assert json.loads(ferrule("run", tmp_path / "batch.py", folder, *PROMPTS).stdout) == texts


def test_generate_hands_other_architectures_to_mlx_lm(tmp_path):
    (text,) = write_model(tmp_path, CONFIG, PROMPTS[:1])
    tiny_models.edit_json(tmp_path / "config.json", model_type="mistral")
    result = ferrule("generate", tmp_path, "--max-tokens", 8, stdin=PROMPTS[0])
    assert (result.stdout, "by mlx-lm" in result.stderr) == (text + "\n", True)


def test_convert_then_lora_then_fuse(model, tmp_path):
    packed, adapter, fused = (tmp_path / name for name in ("packed", "adapter", "fused"))
    mlx_lm("convert", "--hf-path", model[0], "--mlx-path", packed, "-q", "--q-bits", 8)
    tokens = mx.array([list(PROMPTS[0].encode())])
    stored, on_loading = llm.load_model(packed), llm.load_model(model[0], bits=8)
    assert stored.nbytes == on_loading.nbytes < llm.load_model(model[0]).nbytes / 3
    np.testing.assert_array_equal(stored(tokens), on_loading(tokens))
    np.testing.assert_allclose(stored(tokens), llm.load_model(model[0])(tokens), atol=0.1)

    for part in ("train", "valid"):
        (tmp_path / f"{part}.jsonl").write_text('{"text": "Hellozebra"}\n' * 4)
    places = ["--model", packed, "--adapter-path", adapter]
    steps = ["--iters", 40, "--num-layers", 2, "--learning-rate", 5e-4, "--grad-checkpoint"]
    mlx_lm("lora", "--train", "--data", tmp_path, *places, *steps)
    mlx_lm("fuse", *places, "--save-path", fused)
    assert "zebra" in ferrule("generate", fused, "--prompt", "Hello", "--max-tokens", 9).stdout


def served(folder, prompts, *options):
    """What the server makes of prompts that come together."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt):
        body = json.dumps({"prompt": prompt, "max_tokens": 8, "temperature": 0}).encode()
        for _ in range(300):
            try:
                with direct.open(f"http://127.0.0.1:{port}/v1/completions", body, 60) as reply:
                    return json.load(reply)["choices"][0]["text"]
            except urllib.error.URLError as error:
                assert isinstance(error.reason, ConnectionRefusedError) and server.poll() is None
                time.sleep(0.2)
        pytest.fail("the server did not start")

    start = command("serve", folder, "--port", port, *options)
    with subprocess.Popen(start, env=environment()) as server:
        try:
            with ThreadPoolExecutor(len(prompts)) as pool:
                return list(pool.map(complete, prompts))
        finally:
            server.kill()


def test_the_server_answers_requests_that_come_together(model):
    folder, texts = model
    assert served(folder, 2 * PROMPTS) == 2 * texts


def test_the_server_spills_caches_that_together_pass_the_limit(tmp_path):
    config = CONFIG | {"num_hidden_layers": 16, "num_key_value_heads": 4, "head_dim": 64}
    prompts = [(30 * prompt)[:140] for prompt in PROMPTS]
    texts = write_model(tmp_path, config, prompts)
    cache_bytes = 6 * 140 * 16 * 2 * 4 * 64 * 4
    limit = 3 * cache_bytes // 4
    assert served(tmp_path, 2 * prompts, "--spill", "--memory-limit", limit) == 2 * texts


def test_the_architectures_give_the_logits_of_mlx(mlx):
    script = Path(__file__).parents[2] / "scripts/mlx_lm_models.py"
    names = ["deepseek_v3", "gemma3_text", "gpt_oss", "mamba2", "qwen3_next", "rwkv7"]
    arguments = [sys.executable, script, "--device", mx.default_device().type.name, *names]
    assert "6 run on MLX, and 6 agree" in subprocess.check_output(arguments, text=True)
