"""Factorizations at sizes that reach each kind of kernel: a thread, a warp, a threadgroup or a
library for each matrix."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import name_of, to_numpy

pytestmark = pytest.mark.usefixtures("device")

linalg = mx.linalg


def heavy(*values):
    return [pytest.param(value, marks=pytest.mark.heavy) for value in values]


sizes = pytest.mark.parametrize(
    "size", [(3, 7), *heavy((256, 3), (70, 1), (40, 20), (20, 45), (2, 140), (1, 300))], ids=str
)
reals = pytest.mark.parametrize("dtype", [mx.float32, *heavy(mx.float64)], ids=name_of)


def drawn(shape, dtype):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(shape)
    if dtype == mx.complex64:
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(name_of(dtype))


def array(values):
    return mx.array(values, getattr(mx, values.dtype.name))


def assert_near(got, want, dtype, ulps=40):
    got = to_numpy(got) if isinstance(got, mx.array) else got
    tolerance = ulps * max((*got.shape[-1:], 9)) ** 0.5 * mx.finfo(dtype).eps
    np.testing.assert_allclose(got, want, 0, tolerance * np.max(abs(want), initial=1e-300))


def assert_orthonormal(q, dtype, ulps=40):
    gram = q.conj().mT @ q
    assert_near(gram, np.broadcast_to(np.eye(q.shape[-1]), gram.shape), dtype, ulps)


@sizes
@reals
def test_solutions_and_determinants(size, dtype):
    count, n = size
    noise = drawn((count, n, n), dtype)
    values = np.roll(noise / (4 * n**0.5) + np.eye(n, dtype=noise.dtype), 1, -2)
    a, b = array(values), drawn((count, n, 5), dtype)
    exact = values.astype(float)
    assert_near(linalg.inv(a), np.linalg.inv(exact), dtype)
    assert_near(linalg.solve(a.swapaxes(1, 2), array(b)), np.linalg.solve(exact.mT, b), dtype)
    assert_near(linalg.solve(a[0], array(b)), np.linalg.solve(exact[0], b), dtype)
    sign, logarithm = map(to_numpy, linalg.slogdet(a))
    assert_near((sign * np.exp(logarithm))[:, None] / n, np.linalg.det(exact)[:, None] / n, dtype)
    cofactors = np.linalg.inv(exact).mT * np.linalg.det(exact)[:, None, None]
    assert_near(mx.grad(lambda x: linalg.det(x).sum())(a), cofactors, dtype)


@sizes
@reals
def test_cholesky_and_triangles(size, dtype):
    count, n = size
    noise = drawn((count, n, n), dtype)
    whole = noise @ noise.mT / n + np.eye(n, dtype=noise.dtype)
    factor = np.linalg.cholesky(whole.astype(float))
    spoilt = np.triu(np.full_like(whole, np.nan), 1)
    assert_near(linalg.cholesky(array(whole + spoilt)), factor, dtype)
    a = array(factor.astype(whole.dtype) + spoilt)
    for b in (drawn((count, n, 1), dtype), drawn((count, n, 5), dtype), drawn((n, 70), dtype)):
        assert_near(linalg.solve_triangular(a, array(b)), np.linalg.solve(factor, b), dtype)
        for turned in (a.swapaxes(1, 2), mx.contiguous(a.swapaxes(1, 2))):
            got = linalg.solve_triangular(turned, array(b), upper=True)
            assert_near(got, np.linalg.solve(factor.mT, b), dtype)


@sizes
@reals
def test_lu_and_qr(size, dtype):
    count, n = size
    for shape in ((count, n + 2, n), (count, n, n + 1)):
        values = drawn(shape, dtype)
        rows, lower, upper = map(to_numpy, linalg.lu(array(values)))
        assert abs(lower).max() <= 1
        assert_near(
            np.take_along_axis(lower, rows[..., None].astype(int), -2) @ upper, values, dtype
        )
        q, r = map(to_numpy, linalg.qr(array(values)))
        assert_near(q @ r, values, dtype)
        assert_orthonormal(q, dtype)
        assert not np.tril(r, -1).any()


@sizes
@pytest.mark.parametrize("dtype", [mx.float32, *heavy(mx.float64, mx.complex64)], ids=name_of)
def test_eigh_and_svd(size, dtype):
    count, n = size
    values = drawn((count, n, n), dtype)
    whole = values + values.conj().mT
    a = array(whole + np.triu(np.full_like(whole, np.nan), 1))
    w, v = map(to_numpy, linalg.eigh(a))
    assert_near(v * w[..., None, :] @ v.conj().mT, whole, dtype)
    assert_orthonormal(v, dtype)
    assert_near(linalg.eigvalsh(a), np.linalg.eigvalsh(whole), dtype)
    for shape, is_square in (((count, n + 2, n), True), ((count, n, n + 1), False)):
        values = drawn(shape, dtype)
        u, s, vt = map(to_numpy, linalg.svd(array(values), full_matrices=is_square))
        assert (u.shape, vt.shape) == tuple(x.shape for x in np.linalg.svd(values, is_square)[::2])
        assert_near(u[..., :n] * s[..., None, :] @ vt[..., :n, :], values, dtype)
        assert_orthonormal(u, dtype)
        assert_orthonormal(vt.mT, dtype)
        assert_near(linalg.svd(array(values), False), np.linalg.svdvals(values), dtype)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [mx.float32, mx.float64, mx.complex64], ids=name_of)
def test_eig_of_a_large_matrix(dtype):
    values = drawn((256, 256), dtype)
    w, v = map(to_numpy, linalg.eig(array(values)))
    assert_near(values @ v, v * w, mx.complex64)
    assert_near(np.linalg.norm(v, axis=0), np.ones(256), mx.complex64)
    assert_near(
        np.sort(abs(to_numpy(linalg.eigvals(array(values))))), np.sort(abs(w)), mx.complex64
    )


@pytest.mark.parametrize("size", heavy((64, 4), (1, 300)), ids=str)
@pytest.mark.parametrize(("rank", "scale"), [(0, 1), (1, 1), (2, 1e-30), (2, 1e30), (300, 1e30)])
def test_low_ranks_and_extreme_scales(size, rank, scale):
    count, n = size
    root = drawn((count, n, rank), mx.float64)
    whole = root @ root.mT / n * scale
    a = mx.array(whole, mx.float32)
    u, s, vt = (to_numpy(x).astype(float) for x in linalg.svd(a))
    assert_near(u * s[..., None, :] @ vt, whole, mx.float32, 120)
    assert_orthonormal(u, mx.float32, 120)
    assert_near(linalg.eigvalsh(a), np.linalg.eigvalsh(whole), mx.float32)
    q, r = (to_numpy(x).astype(float) for x in linalg.qr(a))
    assert_near(q @ r, whole, mx.float32)
    if rank <= 1:
        factor = to_numpy(linalg.cholesky(mx.array(np.ones_like(whole) * rank, mx.float32)))
        assert_near(factor @ factor.mT, np.ones_like(whole) * rank, mx.float32)
        assert_near(linalg.pinv(a), np.linalg.pinv(whole, 1e-6), mx.float32)


@pytest.mark.parametrize("size", [(2, 9), *heavy((256, 2), (2, 300))], ids=str)
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("inv", 0.0, "inv: a matrix is singular"),
        ("tri_inv", 0.0, "singular"),
        ("cholesky", -1.0, "not positive"),
        ("cholesky", np.nan, "not positive"),
        ("svd", np.nan, "NaN"),
        ("eigh", np.inf, "NaN"),
        ("eigvals", np.nan, "NaN"),
    ],
)
def test_one_bad_matrix_spoils_what_comes_from_it_and_no_more(size, name, value, message):
    count, n = size
    values = np.tile(np.eye(n, dtype=np.float32), (count, 1, 1))
    values[-1, n // 2, n // 2] = value
    a = mx.array(values)
    result = getattr(linalg, name)(a)
    later, other = (result[0] if isinstance(result, tuple) else result).sum(), a[0].sum()
    mx.async_eval(later, other)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            mx.eval(later + 1)
    assert other.item() == n
    mx.eval(getattr(linalg, name)(a[:1]))


@pytest.mark.parametrize("shape", [(6, 3), (3, 6), (4, 4)], ids=str)
def test_the_derivative_of_a_thin_svd(shape):
    def polar(m, x):
        u, s, vt = m.linalg.svd(x, full_matrices=False)
        return u * s**3 @ vt + u @ vt

    values, step = drawn((2, *shape), mx.float64)
    want = (polar(np, values + 1e-6 * step) - polar(np, values - 1e-6 * step)) / 2e-6
    x, t = mx.array(values, mx.float32), mx.array(step, mx.float32)
    np.testing.assert_allclose(mx.jvp(lambda x: polar(mx, x), [x], [t])[1][0], want, 0, 1e-3)
    slope = mx.grad(lambda x: polar(mx, x).sum())(x)
    assert (slope * t).sum().item() == pytest.approx(want.sum(), abs=1e-3)


def test_factorizations_are_batched_and_exported(tmp_path, fusion):
    def function(a, b):
        return linalg.solve(a, b), *linalg.lu(a), linalg.eigvalsh(a)

    a, b = mx.array(drawn((3, 5, 5), mx.float32)), mx.array(drawn((5,), mx.float32))
    want = function(a, b)
    mx.export_function(str(tmp_path / "f"), function, a, b)
    imported = mx.import_function(str(tmp_path / "f"))
    for got in (mx.vmap(function, (0, None))(a, b), imported(a, b)):
        for part, wanted in zip(got, want, strict=True):
            assert_near(part, to_numpy(wanted), mx.float32)
    with pytest.raises(ValueError, match="no derivative"):
        mx.grad(lambda a: imported(a, b)[0].sum())(a)
