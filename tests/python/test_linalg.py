"""Factorizations, by the identities that define them and by NumPy's values."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, name_of, sample

pytestmark = pytest.mark.usefixtures("device")

linalg = mx.linalg
real_dtypes = pytest.mark.parametrize("dtype", [mx.float32, mx.float64], ids=name_of)
all_dtypes = pytest.mark.parametrize("dtype", [mx.float32, mx.float64, mx.complex64], ids=name_of)
RECTANGLES = [
    (1, 1),
    (5, 3),
    (2, 3, 7),
    (300, 4, 4),
    (150, 70),
    (70, 150),
    (0, 2, 2),
    (3, 0),
    (0, 3),
]
SQUARES = [(1, 1), (2, 3, 6, 6), (90, 90), (0, 2, 2), (0, 0)]


def assert_near(got, want, dtype):
    got = np.array(got)
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(
        got, want, 0, 200 * mx.finfo(dtype).eps * np.max(abs(want), initial=1)
    )


def assert_orthonormal(q, dtype):
    gram = q.conj().mT @ q
    assert_near(gram, np.broadcast_to(np.eye(q.shape[-1]), gram.shape), dtype)


@real_dtypes
def test_lu_and_qr(dtype):
    for shape in RECTANGLES:
        a, values = sample(shape, dtype)
        rows, lower, upper = map(np.array, linalg.lu(a))
        assert rows.dtype == np.uint32
        assert_near(
            np.take_along_axis(np.tril(lower), rows[..., None], -2) @ np.triu(upper), values, dtype
        )
        q, r = map(np.array, linalg.qr(a))
        assert_near(q @ np.triu(r), values, dtype)
        assert_orthonormal(q, dtype)


def test_lu_factor_lists_its_swaps():
    both, pivots = linalg.lu_factor(mx.array([[1.0, 2], [4, 4]]))
    assert (both.tolist(), pivots.tolist()) == ([[4, 4], [0.25, 1]], [1, 1])


@all_dtypes
def test_svd_and_pinv(dtype):
    for shape in RECTANGLES:
        a, values = sample(shape, dtype)
        u, s, vt = map(np.array, linalg.svd(a))
        least = min(shape[-2:])
        assert_near(u[..., :least] * s[..., None, :] @ vt[..., :least, :], values, dtype)
        assert_orthonormal(u, dtype)
        assert_orthonormal(vt, dtype)
        assert_near(linalg.svd(a, compute_uv=False), np.linalg.svd(values, compute_uv=False), dtype)
        if len(shape) == 2:
            assert_near(linalg.pinv(a), np.linalg.pinv(values), dtype)
    assert_near(linalg.pinv(mx.ones((3, 2), dtype)), np.full((2, 3), 1 / 6), dtype)


@all_dtypes
def test_eigenvalues(dtype):
    for shape in SQUARES:
        a, values = sample(shape, dtype)
        w, v = map(np.array, linalg.eig(a))
        assert_near(values @ v, v * w[..., None, :], mx.complex64)
        assert_near(np.linalg.norm(v, axis=-2), np.ones(shape[:-1]), mx.complex64)
        assert_near(np.sort(abs(np.array(linalg.eigvals(a)))), np.sort(abs(w)), mx.complex64)
        for side in "LU":
            assert_near(linalg.eigvalsh(a, side), np.linalg.eigvalsh(values, side), dtype)
        hermitian = values + values.conj().mT
        w, v = map(np.array, linalg.eigh(mx.array(hermitian, dtype), UPLO="U"))
        assert_near(v * w[..., None, :] @ v.conj().mT, hermitian, dtype)


@real_dtypes
@pytest.mark.parametrize("upper", [False, True])
def test_triangular_matrices(dtype, upper):
    for shape in SQUARES:
        _, values = sample(shape, dtype, -1, 1)
        whole = values @ values.mT + shape[-1] * np.eye(shape[-1])
        factor = linalg.cholesky(mx.array(whole, dtype), upper)
        want = np.linalg.cholesky(whole, upper=upper)
        assert_near(factor, want, dtype)
        assert_near(linalg.tri_inv(factor, upper), np.linalg.inv(want), dtype)
        assert_near(linalg.cholesky_inv(factor, upper), np.linalg.inv(whole), dtype)
        b, sides = sample(shape[-1:], dtype)
        assert_near(
            linalg.solve_triangular(factor, b, upper=upper), np.linalg.solve(want, sides), dtype
        )


def test_cholesky_of_a_semidefinite_matrix():
    root = np.arange(1.0, 10).reshape(3, 3)
    for whole in (root.T @ root / 81, np.diag([0.0, 4, 0])):
        factor = np.array(linalg.cholesky(mx.array(whole)))
        assert_near(factor @ factor.T, whole, mx.float32)


def test_determinants_of_singular_empty_and_integer_matrices():
    assert linalg.det(mx.array([[[1, 2], [3, 4]], [[1, 2], [2, 4]]])).tolist() == pytest.approx(
        [-2, 0]
    )
    assert [part.item() for part in linalg.slogdet(mx.zeros((2, 2)))] == [0, -np.inf]
    assert linalg.det(mx.zeros((0, 0))).item() == 1


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("inv", 0.0, "singular"),
        ("tri_inv", 0.0, "singular"),
        ("cholesky", -1.0, "not positive"),
        ("svd", np.nan, "NaN"),
        ("eig", np.inf, "NaN"),
        ("eigh", np.nan, "NaN"),
    ],
)
def test_a_matrix_with_no_factorization_raises_and_spoils_nothing(name, value, message):
    a = mx.full((50, 2, 2), value)
    other = mx.arange(3) + 1
    with pytest.raises(RuntimeError, match=message):
        mx.eval(other, getattr(linalg, name)(a))
    assert other.tolist() == [1, 2, 3]
    assert_matches(a, np.full(a.shape, value))


def test_multivariate_normal_scales_standard_numbers_by_the_symmetric_root():
    covariance, key = np.array([[2.0, 1], [1, 3]]), mx.random.key(1)
    w, v = np.linalg.eigh(covariance)
    want = np.array(mx.random.normal((5, 3, 2), key=key)) @ (v * w**0.5 @ v.T) + 7
    got = mx.random.multivariate_normal(mx.full((3, 2), 7), mx.array(covariance), (5, 1), key=key)
    assert_near(got, want, mx.float32)
