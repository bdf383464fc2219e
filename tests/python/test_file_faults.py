"""Saves that are cut off, and checkpoints that another program changes."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import ferrule.core as mx
from command_line import environment

RAMP = np.arange(50_000, dtype=np.float32)
SAVES = {
    "safetensors": "mx.save_safetensors(path, {'a': a})",
    "npy": "mx.save(path, a)",
    "npz": "mx.savez(path, a=a)",
    "gguf": "mx.save_gguf(path, {'a': a})",
    "function": "mx.export_function(path, lambda x: x + a, a)",
}


@pytest.mark.parametrize("ending", ["full", "killed"])
@pytest.mark.parametrize("suffix", SAVES)
def test_a_save_that_is_cut_off_leaves_the_old_file(tmp_path, suffix, ending):
    """At the limit on a file's size, a write fails as on a full disk, or a signal kills."""
    path = tmp_path / f"old.{suffix}"
    path.write_bytes(b"the old file")
    program = f"""
import resource, signal, sys
import ferrule.core as mx
path, a = sys.argv[1], mx.arange(50_000.0)
mx.eval(a)
signal.signal(signal.SIGXFSZ, signal.{"SIG_IGN" if ending == "full" else "SIG_DFL"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
{SAVES[suffix]}
"""
    done = subprocess.run(
        [sys.executable, "-B", "-c", program, path],
        env=environment(FERRULE_DEVICE="cpu"),
        capture_output=True,
        text=True,
        timeout=120,
    )
    if ending == "full":
        assert f"RuntimeError: cannot save {path}: File too large" in done.stderr
    else:
        assert done.returncode == -signal.SIGXFSZ
    assert path.read_bytes() == b"the old file"
    if ending == "full" or has_unnamed_files(tmp_path):
        assert list(tmp_path.iterdir()) == [path]


def has_unnamed_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        return False
    return True


@pytest.fixture
def checkpoint(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a": RAMP, "b": -RAMP}, path)
    return path


def test_a_checkpoint_that_is_replaced_or_removed_changes_nothing(device, checkpoint):
    loaded = mx.load(checkpoint)
    mx.eval(loaded["a"])
    save_file({"a": RAMP[:3]}, checkpoint.with_suffix(".new"))
    checkpoint.with_suffix(".new").replace(checkpoint)
    np.testing.assert_array_equal(loaded["a"] * 1, RAMP)
    checkpoint.unlink()
    np.testing.assert_array_equal(loaded["b"] * 1, -RAMP)


def test_a_checkpoint_that_is_cut_before_its_first_use_gives_an_error(device, checkpoint):
    loaded = mx.load(checkpoint)
    os.truncate(checkpoint, 1000)
    with pytest.raises(RuntimeError, match="shorter than it was"):
        mx.eval(loaded["b"] + 1)


def test_a_file_object_is_loaded_by_copy(device, checkpoint):
    with checkpoint.open("rb") as file:
        loaded = mx.load(file)
    os.truncate(checkpoint, 0)
    np.testing.assert_array_equal(loaded["b"] * 1, -RAMP)


@pytest.mark.parametrize("use", [mx.sum, mx.array.tolist, np.array, lambda a: a[::-2].tolist()])
def test_a_checkpoint_that_is_cut_while_it_is_mapped_gives_an_error(checkpoint, use):
    with mx.stream(mx.cpu):
        loaded = mx.load(checkpoint, mapped=True)
        mx.eval(loaded)
        os.truncate(checkpoint, RAMP.nbytes + 5000)
        with pytest.raises(RuntimeError, match="shorter than it was"):
            mx.eval(use(loaded["b"]))
