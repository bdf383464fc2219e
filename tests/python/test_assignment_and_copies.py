"""Which array an assignment or a write through a view reaches, and what a copy keeps alive."""

import copy
import operator
import types

import numpy as np
import pytest

import ferrule.core as mx

pytestmark = pytest.mark.usefixtures("device")

MiB = 1 << 20


@pytest.mark.parametrize(
    "statement",
    [
        "a[0][1] = 5",
        "a[0][1] += 5",
        "a[0][1:] = 5",
        "a.T[0] = 1",
        "a[1:][0] = 1",
        "a[:][0] = 1",
        "a.reshape(-1)[0] = 1",
        "a[mx.array([0])][0] = 1",
        "a[0].__setitem__(1, 5)",
    ],
)
def test_an_assignment_to_a_temporary_is_refused(statement):
    scope = {"mx": mx}
    exec(f"def change(a):\n    {statement}", scope)
    a = mx.zeros((2, 2))
    with pytest.raises(TypeError, match=r"a\[i, j\] = v"):
        scope["change"](a)
    assert not a.any().item()


def test_an_assignment_to_what_has_a_name_or_an_owner_works():
    a = mx.zeros((2, 2))
    row = a[0]
    row[1] = 5
    a[1] += 1
    a[0, 0], a[0, 1] = 2, 3
    assert (row.tolist(), a.tolist()) == ([0, 5], [[2, 3], [1, 1]])

    owner = types.SimpleNamespace(caches=[mx.zeros((1, 2))], only=mx.zeros(2))
    owner.caches[0][..., 1] = 4
    owner.only[1:] += 6
    assert (owner.caches[0].tolist(), owner.only.tolist()) == ([[0, 4]], [0, 6])

    # As in compiled code, the only reference is passed on.
    arguments = (mx.zeros(2), 0, 7)
    operator.setitem(*arguments)
    assert arguments[0].tolist() == [7, 0]


def overwritten(a):
    result = mx.zeros_like(a)
    result[:] = a
    return result


MADE_FROM = {
    "array": mx.array,
    "asarray": mx.asarray,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "contiguous": mx.contiguous,
    "astype": lambda a: a.astype(a.dtype),
    "everything": lambda a: a[:],
    "row": lambda a: a[5],
    "backwards": lambda a: a[2:0:-1, ::-2],
    "column": lambda a: a[:, 1],
    "transpose": lambda a: a.T,
    "reshape": lambda a: a.reshape(-1),
    "bits": lambda a: a.view(mx.int32),
    "gather": lambda a: a[mx.array([3, 1])],
    "sum": lambda a: (a * a).sum(0),
    "product": lambda a: a @ a.T,
    "stack": lambda a: mx.stack([a, a]),
    "assigned": overwritten,
    "compiled": mx.compile(lambda a: a + 1),
    "gradient": mx.grad(lambda a: (a * a).sum()),
}


@pytest.mark.parametrize("name", MADE_FROM)
def test_a_write_through_a_view_reaches_its_array_alone(name):
    make = MADE_FROM[name]
    values = np.arange(32, dtype=np.float32).reshape(8, 4)
    a = mx.array(values)
    before = make(a)
    view = np.asarray(a)
    lazy, evaluated = make(a), make(a)
    mx.eval(evaluated)
    view += 1
    later = make(a)
    view += 1
    assert a.tolist() == (values + 2).tolist()
    assert before.tolist() == lazy.tolist() == evaluated.tolist() == make(mx.array(values)).tolist()
    assert later.tolist() == make(mx.array(values + 1)).tolist()


def test_a_write_through_dlpack_reaches_its_array_alone(device):
    a = mx.arange(4.0) + 0
    if device == mx.gpu and mx.cuda.is_available():
        view = pytest.importorskip("torch").from_dlpack(a)
    else:
        view = np.from_dlpack(a)
    made = [mx.array(a), a[3:], a * 2]
    view += 1
    assert view.sum().item() == 10
    assert [x.tolist() for x in (a, *made)] == [[1, 2, 3, 4], [0, 1, 2, 3], [3], [0, 2, 4, 6]]


def test_a_view_of_a_copy_does_not_reach_the_original():
    a = mx.arange(3.0)
    first = np.asarray(a)
    b, c = mx.array(a), mx.array(a)
    np.asarray(b)[0] = 7
    assert (first[0], a[0].item(), b[0].item(), c[0].item()) == (0, 0, 7, 0)


def settled_memory():
    mx.synchronize()
    return mx.get_active_memory()


@pytest.mark.usefixtures("no_garbage")
def test_ops_on_a_viewed_array_share_one_snapshot():
    a = mx.array(np.ones(MiB // 4, np.float32))
    view = np.asarray(a)
    before = settled_memory()
    results = [a + i for i in range(20)] + [a[i] for i in range(20)]
    assert settled_memory() - before < 2 * MiB
    del results, view
    assert settled_memory() <= before


COPIES = [mx.contiguous, mx.array, copy.copy, copy.deepcopy, lambda a: mx.asarray(a, copy=True)]


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("is_evaluated", [False, True])
@pytest.mark.parametrize("key", [np.s_[:2], np.s_[-3:], np.s_[:, 1]], ids=str)
def test_a_copy_of_a_slice_frees_the_rest(key, is_evaluated):
    values = np.arange(MiB // 4, dtype=np.int32).reshape(512, -1)
    for make in COPIES:
        before = settled_memory()
        whole = mx.array(values) + 1
        part = whole[key].reshape(1, -1)
        if is_evaluated:
            mx.eval(part)
        kept = make(part)
        mx.eval(whole, kept)
        del whole, part
        assert settled_memory() - before < MiB // 8
        np.testing.assert_array_equal(kept[0], values[key].ravel() + 1)


@pytest.mark.usefixtures("no_garbage")
def test_nothing_is_copied_where_nothing_would_be_freed():
    whole = mx.array(np.ones((512, 512), np.float32))
    mx.eval(whole)
    before = settled_memory()
    kept = [make(a) for make in COPIES for a in (whole, whole.reshape(-1), whole[1:])]
    kept += [mx.array(whole.T), mx.contiguous(whole.T, allow_col_major=True)]
    mx.eval(kept)
    assert settled_memory() == before
