"""What holds for every format: file objects, and saves that are atomic."""

import gzip
import io

import pytest

import ferrule
import ferrule.core as mx

SAVES = {
    "npy": mx.save,
    "npz": lambda file, a: mx.savez_compressed(file, a=a),
    "safetensors": lambda file, a: mx.save_safetensors(file, {"a": a}),
    "gguf": lambda file, a: mx.save_gguf(file, {"a": a}),
}
pytestmark = pytest.mark.parametrize("kind", SAVES)


def load(file, *arguments):
    loaded = mx.load(file, *arguments)
    return loaded if isinstance(loaded, mx.array) else loaded["a"]


class Pipe(io.RawIOBase):
    """It cannot seek, and moves a few bytes at a time."""

    def __init__(self):
        self.content = bytearray()

    def write(self, data):
        self.content += data[:7]
        return len(data[:7])

    def readinto(self, buffer):
        piece = self.content[: min(7, len(buffer))]
        buffer[: len(piece)] = piece
        del self.content[: len(piece)]
        return len(piece)


def test_file_objects_of_several_kinds(kind, tmp_path):
    a = mx.arange(300)
    SAVES[kind](pipe := Pipe(), a)
    assert load(pipe).tolist() == a.tolist()
    for opener in (open, gzip.open):
        with opener(tmp_path / "a", "wb") as file:
            file.write(b"before")
            SAVES[kind](file, a)
        with opener(tmp_path / "a", "rb") as file:
            file.read(6)
            loaded = load(file, kind)
        assert loaded.tolist() == a.tolist()


def test_a_file_objects_errors_come_through(kind):
    with pytest.raises(ValueError, match="binary mode"):
        SAVES[kind](io.StringIO(), mx.ones(2))
    with pytest.raises(ValueError, match="binary mode"):
        mx.load(3, kind)
    (closed := io.BytesIO()).close()
    with pytest.raises(ValueError, match="closed"):
        SAVES[kind](closed, mx.ones(2))


def test_saving_over_a_file_changes_no_loaded_array(device, kind, tmp_path):
    path = tmp_path / f"a.{kind}"
    SAVES[kind](path, mx.arange(9000))
    old = load(path)
    SAVES[kind](path, load(path) + 1)
    assert (old[-1].item(), load(path)[-1].item()) == (8999, 9000)


def test_a_failed_save_leaves_the_old_file(kind, tmp_path):
    path = tmp_path / f"a.{kind}"
    SAVES[kind](path, mx.arange(3))
    with ferrule.memory.limit(mx.get_active_memory() + 2**22), pytest.raises(MemoryError):
        SAVES[kind](path, mx.sort(mx.arange(2**22)))
    assert (load(path).tolist(), list(tmp_path.iterdir())) == ([0, 1, 2], [path])
