"""GGUF files, both ways with the `gguf` package, and damaged ones."""

import io
import struct

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType

PLAIN = {
    name: np.arange(-9, 15).reshape(2, 3, 4).astype(name)
    for name in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.gguf"


def write(path, fill, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("order", gguf.GGUFEndian, ids=lambda order: order.name)
def test_loading(device, path, order):
    def fill(writer):
        writer.add_custom_alignment(64)
        writer.add_array("words", ["é", "", "b"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_array("scores", [0.5, -1.0])
        writer.add_uint64("large", 2**63)
        writer.add_bool("flag", True)
        for name, values in PLAIN.items():
            writer.add_tensor(name, values.copy())

    write(path, fill, endianess=order)
    arrays, metadata = mx.load(path, return_metadata=True)
    for name, values in PLAIN.items():
        np.testing.assert_array_equal(np.array(arrays[name]), values, strict=True)
    assert (metadata["general.architecture"], metadata["words"]) == ("llama", ["é", "", "b"])
    assert [row.tolist() for row in metadata["nested"]] == [[1, 2], [3]]
    assert [metadata[key].tolist() for key in ("scores", "large", "flag")] == [
        [0.5, -1],
        2**63,
        True,
    ]


def test_saving(device, path):
    arrays = {
        name: mx.array(values, getattr(mx, values.dtype.name)).T for name, values in PLAIN.items()
    }
    metadata = {
        "name": "é",
        "words": ["a", "b"],
        "count": mx.array(7, mx.uint32),
        "scores": mx.array([0.5, 2]),
        "general.alignment": mx.array(128, mx.uint32),
    }
    mx.save_gguf(path.with_suffix(""), {**arrays, "brain": mx.full(3, 1.5, mx.bfloat16)}, metadata)
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    for name, values in PLAIN.items():
        np.testing.assert_array_equal(tensors[name].data, values.T, strict=True)
    assert gguf.dequantize(tensors["brain"].data, Type.BF16).tolist() == [1.5] * 3
    assert [reader.fields[key].contents() for key in metadata] == [
        "é",
        ["a", "b"],
        7,
        [0.5, 2],
        128,
    ]


def test_empty_tensors_and_bytes_that_are_no_text_come_back(path):
    mx.save_gguf(
        path, {"none": mx.zeros((0, 2)), "one": mx.array(2)}, {"pieces": ["\udcff"], "no": []}
    )
    arrays, metadata = mx.load(path, return_metadata=True)
    assert (arrays["none"].shape, arrays["one"].tolist()) == ((0, 2), 2)
    assert metadata == {"pieces": ["\udcff"], "no": []}


@pytest.mark.parametrize(
    "name",
    [
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "IQ4_NL",
        "IQ4_XS",
        "TQ1_0",
        "TQ2_0",
        "MXFP4",
        "NVFP4",
    ],
)
def test_block_types(device, path, name):
    elements, size = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = np.random.default_rng(0).integers(0, 256, (60_000, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = abs(gguf.dequantize(blocks, Type[name])).max(1)
    blocks = blocks[(largest > 0.1) & (largest < 999)][:1200].reshape(150, -1)
    want = gguf.dequantize(blocks, Type[name])

    def fill(writer):
        writer.add_tensor("a.weight", blocks, raw_dtype=Type[name])
        writer.add_tensor("other", blocks, raw_dtype=Type[name])

    write(path, fill)
    loaded = mx.load(path)
    assert want.shape == (150, 8 * elements)
    assert_matches(loaded["other"][70, 3:-5], want[70, 3:-5], mx.float16, 1)
    assert_matches(loaded["other"] + 0, want, mx.float16, 1)
    assert ("a.scales" in loaded) == (name in ("Q4_0", "Q4_1", "Q8_0"))
    if "a.scales" in loaded:
        parts = (loaded[f"a.{part}"] for part in ("weight", "scales", "biases"))
        assert_matches(mx.dequantize(*parts, 32, int(name[1])), want, mx.float16, 1)


def values_of(loaded, name, bits):
    if f"{name}.scales" not in loaded:
        return loaded[name]
    parts = (loaded[f"{name}.{part}"] for part in ("weight", "scales", "biases"))
    return mx.dequantize(*parts, 32, bits)


@pytest.mark.parametrize(
    ("name", "largest"),
    [("Q8_0", 65_400), ("Q8_0", 8e6), ("Q4_0", 1e5), ("Q4_1", 1e5), ("Q5_0", 1e5), ("MXFP4", 1e9)],
)
def test_what_float16_cannot_hold_becomes_float32(device, path, name, largest):
    values = np.random.default_rng(0).random((4, 64), np.float32)
    values[-1, -1] = largest
    blocks = gguf.quantize(values, Type[name])
    want = gguf.dequantize(blocks, Type[name])

    def fill(writer):
        writer.add_tensor("a.weight", blocks, raw_dtype=Type[name])
        writer.add_tensor("other", blocks, raw_dtype=Type[name])
        writer.add_tensor("small", blocks[:3], raw_dtype=Type[name])

    write(path, fill)
    loaded = mx.load(path)
    assert loaded["small"].dtype == mx.float16
    for key in ("a" if "a.scales" in loaded else "a.weight", "other"):
        found = values_of(loaded, key, 8 if name == "Q8_0" else 4).astype(mx.float32)
        np.testing.assert_allclose(found, want, rtol=1e-3)


@pytest.mark.heavy
def test_an_overflow_in_a_large_file_is_an_error_with_a_way_out(path):
    blocks = np.zeros((500_000, 34), np.uint8)
    blocks[-1] = gguf.quantize(np.full(32, 127_000, np.float32), Type.Q8_0)
    write(path, lambda writer: writer.add_tensor("a.weight", blocks, raw_dtype=Type.Q8_0))
    with pytest.raises(RuntimeError, match=r'"a\.weight" has values that float16 cannot hold'):
        mx.eval(mx.load(path))
    with path.open("rb") as file:
        assert mx.load(file)["a.biases"][-1].item() == -128_000


def file_bytes(tensors=(), value=None, version=3, count=None):
    head = b"GGUF" + struct.pack("<IQQ", version, count or len(tensors), value is not None)
    if value is not None:
        head += struct.pack("<Q", 17) + b"general.alignment" + value
    for shape, code, offset in tensors:
        head += struct.pack(f"<QcI{len(shape)}QIQ", 1, b"a", len(shape), *shape, code, offset)
    return head + bytes(-len(head) % 32 + 320)


def test_q8_k_is_a_float_times_bytes():
    content = file_bytes([((256,), 15, 0)])[:-320] + struct.pack(
        "<f256b32x", 0.5, *range(-128, 128)
    )
    assert_matches(mx.load(io.BytesIO(content))["a"], np.arange(-128, 128) / 2, mx.float16)


def test_q1_0_is_a_half_and_signs():
    signs = np.random.default_rng(0).integers(0, 2, (3, 128))
    blocks = (struct.pack("<e", 0.25) + bytes(np.packbits(row, bitorder="little")) for row in signs)
    content = file_bytes([((128, 3), Type.Q1_0, 0)])[:-320] + b"".join(blocks)
    assert_matches(mx.load(io.BytesIO(content))["a"], signs / 2 - 0.25, mx.float16)


@pytest.mark.parametrize("count", [1, 3, 8, 100])
@pytest.mark.parametrize("floats", ["ee", "ff"], ids=["as in ggml", "as in the gguf package"])
def test_q8_1_is_a_scale_a_sum_and_bytes(floats, count):
    codes = np.random.default_rng(0).integers(-127, 128, (count, 32))
    data = b"".join(struct.pack(f"<{floats}32b", 0.5, row.sum() / 2, *row) for row in codes)
    content = file_bytes([((32, count), Type.Q8_1, 0)])[:-320] + data + bytes(-len(data) % 32)
    assert_matches(mx.load(io.BytesIO(content))["a"], codes / 2, mx.float16)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"GG", "does not start"),
        (file_bytes(version=1), "version 1"),
        (file_bytes(count=2**60), "claims"),
        (file_bytes(value=struct.pack("<IQ", 8, 2**62)), "claims"),
        (file_bytes(value=struct.pack("<IIQ", 9, 6, 2**62)), "claims"),
        (file_bytes(value=struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 20), "nested"),
        (file_bytes(value=struct.pack("<I", 99)), "unknown type"),
        (file_bytes(value=struct.pack("<II", 4, 0)), "alignment"),
        (file_bytes([((99,), 0, 0)]), "cut off"),
        (file_bytes([((1,), 0, 2**64 - 8)]), "cut off"),
        (file_bytes([((2**63,), 0, 0)]), "impossible"),
        (file_bytes([((33,), 2, 0)]), "blocks of 32"),
        (file_bytes([((256,), 16, 0)]), "type 16"),
        (file_bytes([((16,), 0, 0), ((1,), 0, 32)]), "overlap"),
        (file_bytes([((1,), 0, 0), ((1,), 0, 32)]), "two tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused(content, message):
    with pytest.raises(RuntimeError, match=message):
        mx.load(io.BytesIO(content), "gguf")
