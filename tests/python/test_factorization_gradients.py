"""Gradients of factorizations at equal values and of singular matrices."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import to_numpy

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]


def assert_near(got, want, tolerance=1e-4):
    np.testing.assert_allclose(to_numpy(got), want, rtol=tolerance, atol=tolerance)


def turned(values):
    """A symmetric matrix with these eigenvalues, and its eigenvectors."""
    basis = np.linalg.qr(np.random.default_rng(1).standard_normal((len(values),) * 2))[0]
    return basis * values @ basis.T, basis


def by_eigh(function, x):
    values, vectors = mx.linalg.eigh((x + x.T) / 2)
    return vectors * function(values) @ vectors.T


def by_svd(function, x):
    u, values, vt = mx.linalg.svd(x)
    return u * function(values) @ vt


@pytest.mark.parametrize("apply", [by_eigh, by_svd])
@pytest.mark.parametrize("matrix", [np.eye(3), turned([1, 1, 2])[0]])
@pytest.mark.parametrize("shift", [0, 1])
def test_used_vectors_of_equal_values_give_nan(apply, matrix, shift):
    def function(x):
        return apply(lambda values: values - shift, x).sum()

    x = mx.array(matrix)
    assert mx.isnan(mx.grad(function)(x)).any()
    assert mx.isnan(mx.jvp(function, [x], [mx.ones_like(x)])[1][0])


def test_a_defective_matrix_gives_nan():
    slope = mx.grad(lambda x: mx.linalg.eigvals(x).real.sum())
    assert mx.isnan(slope(mx.array([[1.0, 1.0], [0.0, 1.0]]))).any()
    assert_near(slope(mx.eye(2)), np.eye(2))


@pytest.mark.parametrize(
    "matrix", [np.zeros((3, 3)), np.ones((5, 3)), np.ones((2, 4)), np.diag([1, 2e-20, 1e-20])]
)
def test_values_alone_have_finite_gradients(matrix):
    x = mx.array(matrix)
    assert_near(mx.grad(lambda x: mx.square(mx.linalg.svd(x)[1]).sum() / 2)(x), matrix)
    assert_near(mx.grad(lambda x: mx.linalg.eigh(x.T @ x)[0].sum() / 2)(x), matrix)


@pytest.mark.parametrize(
    "top",
    [
        lambda x: mx.linalg.eigh((x + x.T) / 2)[1][:, -1],
        lambda x: mx.linalg.svd((x + x.T) / 2)[0][:, 0],
        lambda x: mx.linalg.svd((x + x.T) / 2)[2][mx.array(0)],
    ],
)
def test_ties_among_unused_vectors_do_no_harm(top):
    matrix, basis = turned([1, 1, 3])
    v = basis[:, 2]
    across = (np.eye(3) - np.outer(v, v))[0] * v[0] / 2
    want = np.outer(across, v) + np.outer(v, across)
    x = mx.array(matrix)
    for transform in (mx.grad, mx.jacfwd):
        assert_near(transform(lambda x: mx.square(top(x)[0]))(x), want)
    assert_near(mx.vmap(mx.grad(lambda x: mx.square(top(x)[0])))(x[None])[0], want)


def cofactors(a):
    def minor(i, j):
        return np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) * (-1) ** (i + j)

    return np.array([[minor(i, j) for j in range(len(a))] for i in range(len(a))])


def test_the_gradient_of_any_determinant_is_its_cofactors():
    # Many of these are singular, with their zero pivots in every place.
    matrices = np.random.default_rng(0).choice([0, 0, 0, 1, -1, 2], (60, 4, 4)).astype(float)
    matrices[:3] = np.eye(4, k=1), np.ones((4, 4)), np.zeros((4, 4))
    slope = mx.grad(lambda x: mx.linalg.det(x).sum())
    assert_near(slope(mx.array(matrices)), [cofactors(a) for a in matrices])
    assert_near(slope(mx.zeros((1, 1))), [[1]])
    assert_near(slope(mx.diag(mx.array([1e-30, 1e-30, 1e30]))), np.diag([1, 1, 0]))


def test_the_hessian_of_a_singular_determinant():
    want = np.fliplr(np.diag([1, -1, -1, 1])).reshape(2, 2, 2, 2)
    for x in (mx.zeros((2, 2)), mx.ones((2, 2))):
        assert_near(mx.hessian(mx.linalg.det)(x), want)
        assert_near(mx.jacrev(mx.grad(mx.linalg.det))(x), want)
