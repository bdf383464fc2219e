"""safetensors files, both ways with the `safetensors` package, and damaged ones."""

import json
import struct

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import ferrule
import ferrule.core as mx
from arrays import DTYPES, assert_matches, name_of, sample


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.safetensors"


def tensors():
    """Odd lengths, so that one tensor would misalign the next."""
    values = {
        name_of(dtype): sample((3, 5), dtype)[1].astype(name_of(dtype))
        for dtype in DTYPES
        if dtype != mx.bfloat16
    }
    return {**values, 'no "axes" ✓': np.array(2.5, np.float32), "empty": np.zeros((0, 3), np.int32)}


def file_bytes(header, data=bytes(16), skew=0):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * ((skew - len(text)) % 8)
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype="F32", shape=(4,), offsets=(0, 16)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_loading(device, path):
    safetensors.numpy.save_file(tensors(), path, {"format": "pt"})
    loaded, metadata = mx.load(path, return_metadata=True)
    assert metadata == {"format": "pt"}
    assert loaded.keys() == tensors().keys()
    for name, values in tensors().items():
        assert name_of(loaded[name].dtype) == values.dtype.name
        assert_matches(loaded[name], values)


def test_saving(device, path):
    arrays = {
        name: mx.array(v, getattr(mx, v.dtype.name, mx.bool_)).T for name, v in tensors().items()
    }
    mx.save_safetensors(str(path.with_suffix("")), arrays, {"note": "é\n"})
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"note": "é\n"}
        for name, values in tensors().items():
            np.testing.assert_array_equal(file.get_tensor(name), values.T, strict=True)
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    for name, a in arrays.items():
        assert (start + header[name]["data_offsets"][0]) % a.itemsize == 0


def test_bfloat16_both_ways(path):
    data = bytes.fromhex("803f20c0")
    path.write_bytes(file_bytes({"w": entry("BF16", [2], [0, 4])}, data))
    assert_matches(mx.load(path)["w"], [1, -2.5], mx.bfloat16)
    mx.save_safetensors(path, {"w": mx.array([1, -2.5], mx.bfloat16)})
    [(_, saved)] = safetensors.deserialize(path.read_bytes())
    assert (saved["dtype"], saved["data"]) == ("BF16", data)


def test_data_at_an_odd_offset(device, path):
    w = np.arange(12, dtype=np.float32).reshape(3, 4)
    header = {"__metadata__": None, "w": entry(shape=[3, 4], offsets=[0, 48])}
    path.write_bytes(file_bytes(header, w.tobytes(), skew=1))
    loaded = mx.load(path)["w"]
    assert_matches(loaded @ loaded.T, w @ w.T)


def test_a_tensor_is_read_when_it_is_first_needed(no_garbage, path):
    safetensors.numpy.save_file({name: np.ones(2**18, np.float32) for name in "ab"}, path)
    with mx.stream(mx.cpu):
        before = ferrule.memory.stats()
        loaded = mx.load(path)
        assert ferrule.memory.stats().active == before.active
        mx.eval(loaded["a"])
        after = ferrule.memory.stats()
    assert (after.active - before.active, after.mapped) == (2**20, before.mapped)


def test_8_bit_floats_load_as_their_bytes(device, path):
    header = {"w": entry("F8_E4M3", [2, 2], [0, 4]), "scales": entry("F8_E8M0", [2], [4, 6])}
    path.write_bytes(file_bytes(header, bytes([0x38, 0x40, 0xBC, 0, 127, 130])))
    loaded = mx.load(path)
    assert_matches(loaded["scales"], [127, 130], mx.uint8)
    assert mx.from_fp8(loaded["w"]).tolist() == [[1, 2], [-1.5, 0]]


def test_no_write_reaches_the_file_or_its_arrays(device, path):
    mx.save_safetensors(path, {"a": mx.arange(5000), "b": mx.ones(3)})
    old = mx.load(path)
    mx.eval(old["a"])
    changed = mx.load(path)
    changed["a"][0] = -1
    np.asarray(changed["b"])[0] = -1
    mx.save_safetensors(path, changed)
    new = mx.load(path)
    assert (new["a"][:2].tolist(), new["b"].tolist()) == ([-1, 1], [-1, 1, 1])
    assert (old["a"][:2].tolist(), old["b"].tolist()) == ([0, 1], [1, 1, 1])


def test_a_failed_save_leaves_the_old_file_and_nothing_else(device, path):
    mx.save_safetensors(path, {"a": mx.ones(3)})
    path.chmod(0o600)
    content = path.read_bytes()
    with ferrule.memory.limit(mx.get_active_memory() + 2**22), pytest.raises(MemoryError):
        mx.save_safetensors(path, {"a": mx.ones(3), "b": mx.sort(mx.arange(2**22))})
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], content)
    mx.save_safetensors(path, {})
    assert (mx.load(path), path.stat().st_mode & 0o777) == ({}, 0o600)


def test_many_tensors(path):
    count = 20_000
    header = {f"t{i}": entry("I32", [], [4 * i, 4 * i + 4]) for i in range(count)}
    path.write_bytes(file_bytes(header, np.arange(count, dtype=np.int32).tobytes()))
    loaded = mx.load(path)
    assert (len(loaded), loaded["t12345"].item()) == (count, 12345)


DAMAGED = {
    "empty": (b"", "only 0 bytes"),
    "half a header": (file_bytes({"w": entry()})[:30], "cut off"),
    "half the data": (file_bytes({"w": entry()})[:-8], "cut off"),
    "a text file": (b"version https://git-lfs.github.com/spec/v1\n", "no safetensors file"),
    "a huge header": (b"\xff" * 64, "claims"),
    "no JSON": (file_bytes(b'{"w": \xff'), "not a JSON object"),
    "a list": (file_bytes([]), "not a JSON object"),
    "deep": (file_bytes(b"[" * 100_000), "nested"),
    "no entry": (file_bytes({"w": 3}), '"w" lacks'),
    "no dtype": (file_bytes({"w": entry(dtype=None)}), "lacks"),
    "a negative size": (file_bytes({"w": entry(shape=[-4])}), "lacks"),
    "a fractional size": (file_bytes({"w": entry(shape=[4.5])}), "lacks"),
    "one offset": (file_bytes({"w": entry(offsets=[16])}), "lacks"),
    "an unknown dtype": (file_bytes({"w": entry("F8_E5M2", [16])}), "F8_E5M2"),
    "a wider shape": (file_bytes({"w": entry(shape=[5])}), "takes 20 bytes"),
    "backward offsets": (file_bytes({"w": entry(offsets=[16, 0])}), "takes 16 bytes"),
    "a shape that wraps": (file_bytes({"w": entry(shape=[2**62 + 4])}), "impossible"),
    "a huge empty shape": (file_bytes({"w": entry("U8", [0, 2**62, 8], [0, 0])}), "impossible"),
    "too many axes": (file_bytes({"w": entry(shape=[4] + [1] * 40)}), "41 axes"),
    "an overlap": (file_bytes({"a": entry(), "b": entry("U8", [2], [3, 5])}), "overlap"),
    "bad metadata": (file_bytes({"__metadata__": [1]}), "metadata"),
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_file_is_refused_at_once(path, kind):
    content, message = DAMAGED[kind]
    path.write_bytes(content)
    with pytest.raises(RuntimeError, match=f"{path.name}: .*{message}"):
        mx.load(path)


def test_bad_arguments(path):
    with pytest.raises(RuntimeError, match=path.name):
        mx.load(path)
    with pytest.raises(RuntimeError):
        mx.load(path.parent, format="safetensors")
    with pytest.raises(ValueError, match="unknown file format"):
        mx.load(path.with_suffix(".bin"))
    with pytest.raises(RuntimeError, match="No such file"):
        mx.save_safetensors(path / "inside", {})
    for arrays, metadata in [
        ({"a": 1}, None),
        ({"__metadata__": mx.ones(1)}, None),
        ({}, {"a": 1}),
    ]:
        with pytest.raises(ValueError, match="save_safetensors"):
            mx.save_safetensors(path, arrays, metadata)
    assert not path.exists()
