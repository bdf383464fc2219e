"""npy and npz files, both ways with NumPy, and damaged ones."""

import io
import struct
import zipfile

import numpy as np
import pytest

import ferrule.core as mx
from arrays import DTYPES, assert_matches, name_of, sample

NUMPY_DTYPES = [dtype for dtype in DTYPES if dtype != mx.bfloat16]
TABLE = np.arange(6000, dtype=np.float32).reshape(20, 30, 10)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=name_of)
def test_npy_goes_both_ways(device, tmp_path, dtype):
    path = tmp_path / "données.npy"
    for shape in [(), (0, 3), (3, 4, 5)]:
        a, values = sample(shape, dtype)
        values = values.astype(name_of(dtype))
        for stored in (values, values.astype(values.dtype.newbyteorder(">"), order="F")):
            np.save(path, stored)
            assert_matches(mx.load(path), values, dtype)
        mx.save(path.with_suffix(""), a.T)
        np.testing.assert_array_equal(np.load(path), values.T, strict=True)


def test_bfloat16_is_stored_raw_and_complex128_narrows():
    a, values = sample((5,), mx.bfloat16)
    assert np.load(io.BytesIO(saved(mx.save, a))).dtype == "V2"
    assert_matches(mx.load(io.BytesIO(saved(mx.save, a))), values, mx.bfloat16)
    wide = np.array([[1 + 2j, 0.1]], ">c16")
    assert_matches(mx.load(io.BytesIO(saved(np.save, wide))), wide, mx.complex64)


def npy(header, data=bytes(8), version=1):
    length = struct.pack("<H" if version == 1 else "<I", len(header))
    return b"\x93NUMPY" + bytes([version, 0]) + length + header.encode() + data


@pytest.mark.parametrize("version", [1, 2, 3])
def test_headers_as_other_programs_write_them(tmp_path, version):
    header = '{"shape":(20L, 300L),\t"fortran_order":False,"descr":"=f4"}\n'
    (tmp_path / "a.npy").write_bytes(npy(header, TABLE.tobytes(), version))
    assert_matches(mx.load(tmp_path / "a.npy") + 1, TABLE.reshape(20, 300) + 1)


def described(descr="'<f4'", shape="(2,)"):
    return npy(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut off"),
        (bytes(99), "does not start"),
        (npy("{}", version=9), "version 9"),
        (npy("{'descr': '<f4'}"), "damaged"),
        (npy("{'descr"), "damaged"),
        (npy(" " * 2_000_000, version=2), "limit"),
        (described(shape="(3,)"), "cut off"),
        (described(shape="(-1,)"), "damaged"),
        (described(shape=f"({2**40}, {2**40})"), "impossible"),
        (described(shape=f"({2**40},)"), "cut off"),
        (described(shape=str((1,) * 33)), "33 axes"),
        (described("'|O'"), "dtype"),
        (described("[('a', '<f4')]"), "structure"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_npy_file_is_refused(content, message):
    with pytest.raises(RuntimeError, match=message):
        mx.load(io.BytesIO(content), "npy")


@pytest.mark.parametrize("save", ["savez", "savez_compressed"])
def test_npz_goes_both_ways(device, tmp_path, save):
    path = tmp_path / "a.npz"
    named = {"größe/ü": TABLE.T, "empty": TABLE[:0], "one": np.array(True)}
    getattr(np, save)(path, TABLE.astype(">i8"), **named)
    loaded = mx.load(path)
    assert loaded["arr_0"][3, 2, 1].item() == TABLE[3, 2, 1]
    getattr(mx, save)(path.with_suffix(""), loaded.pop("arr_0"), **loaded)
    with np.load(path) as back:
        assert set(back) == {"arr_0", *named}
        for name, values in {"arr_0": TABLE.astype(np.int64), **named}.items():
            np.testing.assert_array_equal(back[name], values, strict=True)
    assert_matches(loaded["größe/ü"], TABLE.T)
    assert_matches(mx.load(path)["größe/ü"] + 1, TABLE.T + 1)
    assert (path.stat().st_size < TABLE.nbytes * 2) == (save == "savez_compressed")
    assert dict(np.load(io.BytesIO(saved(getattr(mx, save))))) == {}


@pytest.mark.parametrize("save", [mx.savez, mx.savez_compressed])
def test_thousands_of_arrays_by_name(tmp_path, save):
    save(file=tmp_path / "a", **{f"w.{i}": mx.array(np.int32(i)) for i in range(2000)})
    with np.load(tmp_path / "a.npz") as back:
        assert (len(back), back["w.1999"]) == (2000, 1999)
    with pytest.raises(TypeError, match="file"):
        save(a=mx.ones(1))


def test_zip64_comments_and_other_members(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("notes.txt", "x")
        archive.writestr("a.npy", saved(np.save, TABLE))
        archive.comment = b"a comment"
    assert b"PK\x06\x06" in file.getvalue()
    file.seek(0)
    (name, a), *others = mx.load(file).items()
    assert (name, others) == ("a", [])
    assert_matches(a, TABLE)


@pytest.mark.heavy
def test_more_members_than_plain_zip_counts(tmp_path):
    mx.savez(tmp_path / "a.npz", *[mx.arange(2, stream=mx.cpu)] * 66_000)
    with np.load(tmp_path / "a.npz") as back:
        assert (len(back), back["arr_65999"].tolist()) == (66_000, [0, 1])
    assert len(mx.load(tmp_path / "a.npz")) == 66_000


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_file_never_gives_wrong_values(save):
    values = TABLE[0, :2]
    content = saved(save, a=values)
    for length in range(len(content)):
        with pytest.raises(RuntimeError, match="cannot load"):
            mx.load(io.BytesIO(content[:length]), "npz")
    refused = 0
    for place in range(len(content)):
        changed = bytearray(content)
        changed[place] ^= 0x44
        try:
            assert mx.load(io.BytesIO(changed), "npz")["a"].tolist() == values.tolist()
        except RuntimeError:
            refused += 1
    assert refused > len(content) / 2


def test_an_npz_file_is_read_only_where_it_is_needed(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", large=np.zeros(2**22), small=TABLE)
    before = mx.get_active_memory()
    assert mx.load(tmp_path / "a.npz")["small"].sum().item() == pytest.approx(TABLE.sum())
    loaded = mx.load(tmp_path / "a.npz")
    assert (len(loaded), mx.get_active_memory() - before < 2**20) == (2, True)


def test_a_member_that_cannot_be_read_spoils_only_itself(device, tmp_path):
    path = tmp_path / "a.npz"
    odd = {
        "objects": np.array([{}, None]),
        "words": np.array([["a", "bc"]]),
        "no words": np.array([], "U1"),
        "dates": np.array(["2020"], "datetime64[D]"),
        "records": np.zeros(2, [("a", "f4", (2,)), ("b", [("c", "i1")])]),
    }
    np.savez(path, first=TABLE, **odd, changed=np.full(9, 0x55555555), last=TABLE)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("empty.npy", b"")
        archive.writestr("short.npy", described(shape="(3,)"))
        archive.writestr("bzip.npy", described(), zipfile.ZIP_BZIP2)
        archive.writestr("lost.npy", described())
        lost_at = archive.getinfo("lost.npy").header_offset
    content = bytearray(path.read_bytes().replace(b"UUUU", b"UUUV", 1))
    content[lost_at] = 0
    path.write_bytes(content)
    causes = dict.fromkeys(odd, "has the dtype") | {"bzip": "another method"}
    causes |= dict.fromkeys(["changed", "empty", "short", "lost"], "is damaged")
    for file in (path, io.BytesIO(content)):
        loaded = mx.load(file)
        assert (set(loaded), loaded["words"].shape) == ({"first", "last", *causes}, (1, 2))
        for name, cause in causes.items():
            for use in (mx.eval, np.array, mx.array.tolist, lambda a: mx.eval(a + 1)):
                with pytest.raises(RuntimeError, match=f'"{name}.npy" .*{cause}'):
                    use(loaded[name])
        with pytest.raises(RuntimeError, match="cannot load"):
            mx.eval(loaded)
        assert_matches(loaded["first"] + loaded["last"], 2 * TABLE)
