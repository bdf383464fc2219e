"""Einstein summation against NumPy."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, sample

EQUATIONS = {
    "ij,jk": [(3, 4), (4, 5)],
    "bij, bjk -> kbi": [(2, 3, 4), (2, 4, 5)],
    "ba": [(3, 4)],
    "Ab,a": [(3, 4), (2,)],
    "ii": [(4, 4)],
    "iji->ji": [(3, 2, 3)],
    "iii,ijj->j": [(3, 3, 3), (3, 2, 2)],
    "bi,bi->b": [(5, 7), (5, 7)],
    "ij,kl->i": [(2, 3), (4, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "i...,i...->...": [(3, 2), (3, 4, 1)],
    "ij,ij->i": [(3, 1), (1, 4)],
    ",i->i": [(), (3,)],
    "ij,jk->ik": [(3, 0), (0, 2)],
    "ab,bc,cd,da,a->a": [(2, 3), (3, 4), (4, 5), (5, 2), (2,)],
}


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("equation", EQUATIONS)
@pytest.mark.parametrize("dtype", [mx.int32, mx.float32], ids=str)
def test_einsum_agrees_with_numpy(equation, dtype):
    pairs = [sample(shape, mx.int32, seed=i) for i, shape in enumerate(EQUATIONS[equation])]
    got = mx.einsum(equation, *(a.astype(dtype) for a, _ in pairs))
    assert_matches(got, np.einsum(equation, *(values for _, values in pairs)), dtype)


def test_the_path_keeps_products_small():
    chain = [mx.ones(shape) for shape in ((100, 100), (100, 100), (100, 1))]
    path, text = mx.einsum_path("ij,jk,kl", *chain)
    assert path == [(1, 2), (0, 1)]
    assert "20000 multiplications" in text


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "1 terms, and there are 2"),
        ("ij,jk", "meets an axis of size 3"),
        ("ii,jk", "meets an axis"),
        ("ijk,ij", "does not fit"),
        ("i,ij", "does not fit"),
        ("i1,ij", "only letters"),
        ("......,ij", "only letters"),
        ("ij,ij->ii", "repeats a letter"),
        ("ij,ij->k", "no operand has"),
    ],
)
def test_a_bad_equation_is_refused(equation, message):
    with pytest.raises(ValueError, match=f"einsum: .*{message}"):
        mx.einsum(equation, mx.ones((2, 3)), mx.ones((2, 3)))
