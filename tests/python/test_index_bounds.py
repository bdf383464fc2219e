"""An index out of range never passes for a valid one."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from arrays import SIGNED, UNSIGNED, name_of
from ferrule import memory, nn

pytestmark = pytest.mark.usefixtures("device")

NAN = float("nan")
INEXACT = [mx.float16, mx.bfloat16, mx.float32, mx.float64, mx.complex64]


def assert_spoiled(a):
    with pytest.raises(IndexError, match="out of bounds"):
        mx.eval(a)


@pytest.mark.parametrize("dtype", INEXACT, ids=name_of)
@pytest.mark.parametrize("width", [1, 3, 16])
def test_reading_floats_gives_nan(dtype, width):
    values = np.arange(3.0 * width).reshape(3, width)
    table, rows = mx.array(values).astype(dtype), mx.array([1, 3, -3, -4])
    want = np.stack([values[1], values[0] * NAN, values[0], values[0] * NAN])
    for got in (
        table[rows],
        mx.take(table.T, rows, 1).T,
        mx.take_along_axis(table, rows[:, None], 0),
        table[rows[:, None], mx.arange(width)],
        table[[[1, 3, -3, -4]]][0],
    ):
        np.testing.assert_array_equal(np.array(got.tolist()).real, want)


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED, ids=name_of)
def test_the_extremes_of_every_index_type(dtype):
    limits = mx.iinfo(dtype)
    wrapping = [2**32, 2**32 + 1] if dtype.size == 8 else []
    for bad in (limits.max, limits.min or 4, *wrapping):
        indices = mx.array([1, bad], dtype)
        np.testing.assert_array_equal(mx.arange(4.0)[indices], [1, NAN])
        assert_spoiled(mx.arange(4)[indices])
        assert_spoiled(mx.zeros(4).at[indices].add(1))
        slope = mx.grad(lambda t, i=indices: mx.nan_to_num(t[i]).sum())(mx.zeros(4))
        assert slope.tolist() == [0, 1, 0, 0]
        assert mx.isnan(mx.slice(mx.arange(4.0), indices[1:], (0,), (2,))).all().item()


def test_a_widened_table_of_integers_gives_nan(fusion):
    np.testing.assert_array_equal(
        mx.array(np.arange(9, dtype=np.int8)).astype(mx.float32)[mx.array([2, 9])], [2, NAN]
    )


def assigned(a, key, value):
    a = a[...]
    a[key] = value
    return a


@pytest.mark.parametrize(
    "dtype", [mx.bool_, mx.int8, mx.int32, mx.float16, mx.float32], ids=name_of
)
def test_writing_and_other_reads_raise(dtype):
    table, bad = mx.ones((3, 4), dtype), mx.array([1, 3])
    one = mx.ones((1, 4), dtype)
    results = [
        assigned(table, bad, one),
        assigned(table, (mx.array([0, 1]), bad + 1), one[0, 0]),
        assigned(table, [[1, 3]], one),
        table.at[bad].add(one),
        table.at[bad].maximum(one),
        table.at[bad].multiply(one),
        mx.put_along_axis(table, bad[:, None], one, 0),
        mx.slice_update(table, table[:2], mx.array([2]), (0,)),
        mx.slice_update(table, table[:2], mx.array([-1]), (0,)),
    ]
    if not mx.issubdtype(dtype, mx.inexact):
        results += [table[bad], mx.take(table, bad * 4), mx.slice(table, bad[1:], (0,), (1, 4))]
    for result in results:
        assert_spoiled(result)
    assert table.all().item()


def test_the_error_names_the_index_the_axis_and_the_shape():
    with pytest.raises(IndexError, match=r"index -9 .* axis 1 of the shape \(3, 4\)"):
        mx.eval(mx.zeros((3, 4), mx.int32)[mx.array([0, 2]), mx.array([1, -9])])


def test_a_block_does_not_wrap_around():
    a = mx.arange(4.0)
    assert mx.slice(a, mx.array([-2]), (0,), (2,)).tolist() == [2, 3]
    for start in (3, -1):
        np.testing.assert_array_equal(mx.slice(a, mx.array([start]), (0,), (2,)), [3, NAN])


def test_only_what_depends_on_it_is_spoiled(fusion):
    table = mx.array([5, 6, 7])
    doubled = table * 2
    good, bad = doubled[mx.array([0, 1, 2])], table[mx.array([0, 1, 3])]
    beside = good + 1
    mixed = beside + bad
    with pytest.raises(IndexError):
        mx.eval(mixed, beside, good)
    assert (beside.tolist(), doubled.tolist()) == ([11, 13, 15], [10, 12, 14])
    assert_spoiled(mixed)
    assert_spoiled(bad)
    mx.synchronize()


def test_every_later_read_raises(tmp_path):
    bad = mx.arange(3)[mx.array([0, 7])]
    mx.async_eval(bad)
    derived = bad[:1] + 1
    mx.async_eval(derived)
    readers = [
        mx.eval,
        np.array,
        str,
        pickle.dumps,
        lambda a: a.tolist(),
        lambda a: a[0].item(),
        lambda a: a.__dlpack__(),
        lambda a: (a * 1.5).sum(stream=mx.cpu).item(),
        lambda a: mx.save(str(tmp_path / "a.npy"), a),
        lambda a: mx.save_safetensors(str(tmp_path / "a.safetensors"), {"a": a}),
    ]
    for read in readers * 2:
        for a in (derived, bad):
            with pytest.raises(IndexError):
                read(a)


@pytest.mark.heavy
def test_one_fault_among_thousands_of_checks():
    counts, history = mx.zeros(4, mx.int32), []
    for step in range(3000):
        counts = counts.at[mx.array([step % 4, 4 if step == 2000 else 0])].add(1)
        history.append(counts)
        if step % 700 == 699:
            mx.async_eval(counts)
    assert_spoiled(counts)
    assert_spoiled(history[2000])
    assert history[1999].tolist() == [2500, 500, 500, 500]


def test_a_fault_in_a_python_loop_spares_the_turns_before_it():
    table = mx.array([1, 2, 3, 4, 5, 6, 7, 8, 9, 99])
    x, history = mx.zeros(64, mx.int32), []
    for _ in range(40):
        x = table[x] * 1 + 0
        history.append(x)
    assert_spoiled(x)
    assert history[8].tolist() == [9] * 64


def test_a_loop_that_is_replayed_still_finds_it():
    table = mx.array(np.arange(8))
    for step in range(12):
        x = mx.array([1, 8 if step in (6, 9) else 2])
        for _ in range(10):
            x = table[x]
        if step in (6, 9):
            assert_spoiled(x)
        else:
            assert x.tolist() == [1, 2]


def test_where_discards_it_under_every_transform():
    table, rows = mx.arange(6.0).reshape(3, 2), mx.array([1, 3])

    def kept(t):
        return mx.where(rows[:, None] < 3, t[rows], 0)

    def picked(t):
        labels = mx.array([[1], [2], [-3]])
        return mx.where(labels == 1, mx.take_along_axis(t, labels, 1), 0).sum()

    only_row_1 = [[0, 0], [1, 1], [0, 0]]
    assert mx.grad(lambda t: kept(t).sum())(table).tolist() == only_row_1
    assert mx.grad(lambda t: t[rows].sum())(table).tolist() == only_row_1
    assert mx.grad(picked)(table).tolist() == [[0, 1], [0, 0], [0, 0]]
    assert mx.jvp(kept, [table], [table + 1])[1][0].tolist() == [[3, 4], [0, 0]]
    assert mx.vmap(kept)(mx.stack([table, -table]))[1].tolist() == [[-2, -3], [0, 0]]
    slope = mx.grad(lambda t: (kept(t) ** 2).sum())
    assert (mx.grad(lambda t: slope(t).sum())(table) / 2).tolist() == only_row_1
    np.testing.assert_array_equal(mx.vmap(lambda i: table[i])(rows), [[2, 3], [NAN, NAN]])


def test_a_write_raises_under_every_transform():
    def write(u):
        return mx.zeros(3).at[mx.array([1, 3])].add(u)

    u = mx.ones(2)
    assert_spoiled(mx.grad(lambda u: write(u).sum())(u))
    assert_spoiled(mx.jvp(write, [u], [u])[1][0])
    assert_spoiled(mx.vmap(write)(mx.ones((4, 2))))
    assert_spoiled(mx.compile(write)(u))


def test_exported_functions(tmp_path):
    path = str(tmp_path / "f.mlxfn")
    mx.export_function(
        path,
        lambda t, i: (t[i], t.astype(mx.int32)[i], t.at[i].add(1)),
        mx.zeros(3),
        mx.array([0, 1]),
    )
    floats, integers, written = mx.import_function(path)(mx.arange(3.0), mx.array([2, 3]))
    np.testing.assert_array_equal(floats, [2, NAN])
    assert_spoiled(integers)
    assert_spoiled(written)


def test_a_function_that_was_exported_in_version_1():
    """Its own indices are checked, and those that ferrule's ops made are still clamped. It is:

    def f(table, rows, codes, scale, mask):
        w, ones = mx.dequantize(codes, scale, 0 * scale, 32, 3), mx.ones((64, 64))
        product = mx.block_masked_mm(ones, ones, 32, mask).sum()
        return table[rows], table.at[rows].add(1), w, product, mx.unique(rows, size=1)
    """
    function = mx.import_function(str(Path(__file__).with_name("indexing_version_1.function")))
    codes, one = mx.full((1, 3), 2**32 - 1, mx.uint32), mx.ones((1, 1))
    read, written, *rest = function(mx.arange(3.0), mx.array([2, 3]), codes, one, 2 * one)
    np.testing.assert_array_equal(read, [2, NAN])
    assert_spoiled(written)
    assert [a.tolist() for a in rest] == [[[7] * 32], 2 * 64**3, [2]]


def test_embeddings():
    layer, tokens = nn.Embedding(5, 64), mx.array([4, 5])
    assert mx.isnan(layer(tokens)).all(-1).tolist() == [False, True]
    assert_spoiled(layer.to_quantized()(tokens))


@pytest.mark.parametrize(
    "dtype",
    [
        mx.int32,
        *(pytest.param(d, marks=pytest.mark.heavy) for d in (mx.uint32, mx.int64, mx.uint64)),
    ],
    ids=name_of,
)
def test_gathered_products(dtype, fusion):
    x, w = mx.random.normal((3, 2, 64)), mx.random.normal((3, 64, 64))
    parts = mx.quantize(w)
    good, bad = mx.array([0, 2], dtype), mx.array([0, mx.iinfo(dtype).max], dtype)
    for multiply in (
        lambda x, left, right: mx.gather_mm(x, w, left, right),
        lambda x, left, right: mx.gather_qmm(x, *parts, left, right),
        lambda x, left, right: mx.gather_qmm(x, *parts, left, right, transpose=False),
    ):
        want = mx.grad(lambda x, f=multiply: f(x, good, good)[0].sum())(x)
        for pair in ((good, bad), (bad, good)):
            got = multiply(x, *pair)
            assert mx.isnan(got[1]).all().item()
            assert mx.allclose(got[0], multiply(x, good, good)[0], atol=1e-4).item()
            slope = mx.grad(lambda x, f=multiply, pair=pair: f(x, *pair)[0].sum())(x)
            assert mx.allclose(slope, want, atol=1e-4).item()


def test_bincount_refuses_what_would_wrap():
    for numbers in (mx.array([1, -1]), mx.array([1, 2**64 - 1], mx.uint64)):
        with pytest.raises(ValueError, match="bincount"):
            mx.bincount(numbers)


@pytest.mark.heavy
@pytest.mark.usefixtures("no_garbage")
def test_fitted_work():
    rows = np.arange(1 << 15) % 7
    rows[-5] = 7
    table, rows = mx.array(np.ones((7, 1024), np.float32)), mx.array(rows)
    mx.eval(table, rows)
    before = ferrule.counters().evals_fitted
    with memory.limit(memory.active_memory() + (32 << 20)):
        assert mx.isnan(table[rows].cumsum(1).sum(1)).tolist() == (rows == 7).tolist()
        assert_spoiled(table.astype(mx.int32)[rows].cumsum(1).sum(1))
    assert ferrule.counters().evals_fitted == before + 2
