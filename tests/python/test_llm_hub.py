"""Finding models by name, with a stand-in for the download, and the real GPT-2."""

import fnmatch
import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest

import ferrule.core as mx
from ferrule import llm
from tiny_models import LLAMA, write_model

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class FakeHub:
    """Serves the folder `remote` into a cache that is laid out as Hugging Face's."""

    def __init__(self, root):
        self.remote = root / "remote"
        self.repository = root / "cache" / "models--someone--tiny"
        self.snapshot = self.repository / "snapshots" / COMMIT
        self.online = True

    def download(self, name, revision, allow_patterns):
        if not self.online:
            raise ConnectionError("no route to host")
        assert name == "someone/tiny"
        assert revision in (None, COMMIT)
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (self.repository / "refs").mkdir(exist_ok=True)
        (self.repository / "refs" / "main").write_text(COMMIT)
        for path in self.remote.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, self.snapshot)
        return str(self.snapshot)

    def downloaded(self):
        return {path.name for path in self.snapshot.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.repository.parent))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    return hub


def test_only_the_needed_files_are_downloaded(hub):
    write_model(hub.remote, LLAMA, shards=2)
    needed = {path.name for path in hub.remote.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "README.md"):
        (hub.remote / name).touch()
    assert llm.find_model("someone/tiny") == hub.snapshot
    assert hub.downloaded() == needed


def test_no_weights_are_downloaded_for_an_unknown_architecture(hub):
    write_model(hub.remote, LLAMA | {"model_type": "mamba"})
    with pytest.raises(llm.ModelError, match="mamba"):
        llm.find_model("someone/tiny")
    assert "model.safetensors" not in hub.downloaded()


def test_a_whole_cached_model_needs_no_network_and_a_partial_one_is_completed(hub):
    write_model(hub.remote, LLAMA, shards=2)
    llm.find_model("someone/tiny")
    hub.online = False
    assert llm.find_model("someone/tiny") == hub.snapshot

    shard = hub.snapshot / "model-00002-of-00002.safetensors"
    shard.unlink()
    with pytest.raises(llm.ModelError, match="could not be downloaded: no route to host"):
        llm.find_model("someone/tiny")
    hub.online = True
    llm.find_model("someone/tiny")
    assert shard.exists()


@pytest.mark.heavy
def test_real_gpt2_agrees_with_transformers(device):
    recorded = json.loads(Path(__file__).with_name("gpt2_recorded.json").read_text())
    try:
        folder = llm.find_model(recorded["model"])
    except llm.ModelError as error:
        pytest.skip(str(error))
    model, tokenizer = llm.load_model(folder), llm.Tokenizer(folder)
    prompt = tokenizer.encode(recorded["prompt"])
    assert prompt == recorded["prompt_tokens"]
    tokens = list(llm.generate(model, prompt, 64, tokenizer.end_tokens))
    assert tokens == recorded["tokens"]
    assert "".join(tokenizer.stream(tokens, after=prompt)) == recorded["text"]
    # The positions that chose the tokens. The one after them is so ill-conditioned that
    # transformers' own float32 and float64 differ there by 1.1e-3.
    logits = np.array(model(mx.array([prompt + tokens[:-1]])))[0]
    sampled = logits[np.ix_(recorded["positions"], recorded["columns"])]
    np.testing.assert_allclose(sampled, recorded["logits"], rtol=0, atol=1e-3)
