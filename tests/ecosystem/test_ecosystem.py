"""Packages from PyPI, unchanged, on ferrule and on the real MLX. `make test-ecosystem` runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import programs

HERE = Path(__file__).parent
COMMANDS = Path(sys.executable).parent
REAL_MLX = Path(sys.prefix, "real-mlx")


def output(*command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def on_real_mlx():
    """It is a namespace package, which would lose to the `mlx` that ferrule provides."""
    extend = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)"
    (REAL_MLX / "mlx" / "__init__.py").write_text(extend)
    # Its compiler for the CPU would need a C++ compiler, and much time.
    return {"PYTHONPATH": str(REAL_MLX), "MLX_DISABLE_COMPILE": "1"}


@pytest.mark.parametrize("name", [program.__name__ for program in programs.PROGRAMS])
def test_the_results_are_those_of_mlx(name, on_real_mlx, tmp_path):
    results = []
    for library, variables in [("ferrule.core", {}), ("mlx.core", on_real_mlx)]:
        output(sys.executable, HERE / "programs.py", name, tmp_path / library, **variables)
        results.append(dict(np.load(tmp_path / f"{library}.npz")))
        assert results[-1].pop("library") == library
    ours, theirs = results
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        assert np.isfinite(expected).all()
        tolerance = (2e-2 if name == "mflux" else 1e-4) * np.abs(expected).max()  # It has bfloat16.
        np.testing.assert_allclose(ours[key], expected, 0, tolerance, strict=True)


def test_no_installer_brought_the_real_mlx():
    assert metadata.distribution("mlx").read_text("INSTALLER") == "ferrule\n"
    broken = subprocess.run([sys.executable, "-m", "pip", "check"], capture_output=True, text=True)
    assert [
        line for line in broken.stdout.splitlines() if not line.startswith(("mflux", "No broken"))
    ] == []


def test_a_jupyter_kernel_runs_on_ferrule():
    from jupyter_client.manager import run_kernel

    with run_kernel(kernel_name="python3") as client:
        code = "import mlx.core as mx"
        asked = {"it": "mx.__name__, mx.arange(2) + 1"}
        reply = client.execute(code, user_expressions=asked, reply=True, timeout=120)
    shown = reply["content"]["user_expressions"]["it"]["data"]["text/plain"]
    assert shown == "('ferrule.core', array([1, 2], dtype=int32))"


WHISPER_NAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"self_attn_layer_norm": "attn_ln",
    r"encoder_attn_layer_norm": "cross_attn_ln",
    r"final_layer_norm": "mlp_ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"\.fc": ".mlp",
    r"embed_tokens": "token_embedding",
    r"embed_positions\.weight": "positional_embedding",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
}


def write_whisper_tiny(folder):
    """OpenAI's checkpoint, under the names that mlx-whisper has for its weights."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file, save_file

    weights = {}
    for name, tensor in load_file(
        hf_hub_download("openai/whisper-tiny", "model.safetensors")
    ).items():
        for pattern, replacement in WHISPER_NAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = np.ascontiguousarray(
            tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor, np.float16
        )
    del weights["encoder.positional_embedding"]
    save_file(weights, folder / "weights.safetensors")
    config = {"n_mels": 80, "n_vocab": 51865, "n_audio_ctx": 1500, "n_text_ctx": 448}
    for part in ("audio", "text"):
        config |= {f"n_{part}_state": 384, f"n_{part}_head": 6, f"n_{part}_layer": 4}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.skipif(
    not all(map(shutil.which, ["espeak-ng", "ffmpeg"])), reason="it needs espeak-ng and ffmpeg"
)
def test_mlx_whisper_transcribes_speech_under_a_limit(tmp_path):
    write_whisper_tiny(tmp_path)
    speech = tmp_path / "speech.wav"
    sentence = "Hello, how are you today? The weather is very nice."
    output("espeak-ng", "-v", "en-us", "-s", "140", "-w", speech, sentence)
    options = ["--model", tmp_path, "--output-dir", tmp_path, "--language", "en"]
    output(COMMANDS / "mlx_whisper", speech, *options, FERRULE_MEMORY_LIMIT="200MiB")
    assert (tmp_path / "speech.txt").read_text().split() == sentence.split()


def test_mlx_vlm_describes_a_picture_under_a_limit(tmp_path):
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(picture).ellipse((48, 48, 208, 208), "red")
    picture.save(tmp_path / "picture.png")
    options = [
        "--model",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "--image",
        tmp_path / "picture.png",
    ]
    options += ["--prompt", "Describe the picture.", "--max-tokens", "16", "--temperature", "0"]
    options += ["--processor-kwargs", '{"do_image_splitting": false}']
    said = output(COMMANDS / "mlx_vlm.generate", *options, FERRULE_MEMORY_LIMIT="800MiB")
    assert "red" in said and "circle" in said
