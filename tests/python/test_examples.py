"""The Python examples, run as their users run them."""

import gc
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ferrule.core as mx

pytestmark = pytest.mark.heavy

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "Pack my box with five dozen liquor jugs. Zwölf Boxkämpfer jagen Viktor. " * 20


def run(*command):
    return subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)


@pytest.fixture
def training(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    small = ["--layers", "1", "--width", "32", "--context", "16", "--learning-rate", "0.01"]
    return [EXAMPLES / "gpt/train.py", tmp_path / "text", *small, "--sample", "5", "--out"]


def losses_in(folder):
    return np.array(mx.load(folder / "checkpoint.safetensors")["losses"])


def test_the_gpt_learns_and_an_interrupted_run_goes_on_along_the_same_curve(training, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    command = [sys.executable, *training, broken, "--steps", "1000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        shown = b""
        while b"loss=" not in shown and process.poll() is None:
            shown += process.stderr.read1()
        process.send_signal(signal.SIGINT)
        process.stderr.read()
    assert process.returncode == 0
    steps = len(losses_in(broken)) + 60
    for folder in (whole, broken):
        assert run(*training, folder, "--steps", steps).returncode == 0
    # A GPU adds the gradients of an embedding in no fixed order.
    tolerance = 0 if mx.default_device() == mx.cpu else 1e-2
    np.testing.assert_allclose(losses_in(broken), losses_in(whole), rtol=tolerance)
    assert losses_in(whole)[-1] < 1 < 5 < losses_in(whole)[0]
    assert (whole / "loss.png").read_bytes().startswith(b"\x89PNG")

    refused = run(*training, whole, "--heads", "2")
    assert refused.returncode == 1 and "heads 4, not 2" in refused.stderr
    assert len(losses_in(whole)) == steps


def test_training_memory_is_flat_from_the_third_step(device, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "gpt")
    import gpt

    settings = gpt.Settings(layers=2, width=32, context=32)
    model = gpt.Gpt(settings)
    step = gpt.stepper(model, gpt.optimizer_for(model, settings))
    gc.collect()
    seen = []
    for count in range(12):
        mx.reset_peak_memory()
        step(mx.array(gpt.batch_of(TEXT.encode(), settings, count)))
        mx.synchronize()
        seen.append((mx.get_active_memory(), mx.get_peak_memory()))
    assert len(set(seen[2:])) == 1


def test_the_classifier_learns_shapes_and_reads_a_file(tmp_path):
    finished = run(EXAMPLES / "classifier.py", "--epochs", "2")
    assert float(finished.stdout.split()[-1]) > 0.95
    labels = np.arange(640, dtype=np.uint8) % 2
    images = np.broadcast_to(200 * labels[:, None, None], (640, 8, 8))
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    assert run(EXAMPLES / "classifier.py", "--data", tmp_path / "d.npz").stdout.endswith("1.000\n")
