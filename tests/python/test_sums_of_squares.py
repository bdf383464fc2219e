"""Norms and standard deviations, whose squares the CPU sums in a wider type."""

import numpy as np
import pytest

import ferrule.core as mx

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.heavy]


@pytest.mark.parametrize("shape", [(4, 7, 3), (3, 9, 700), (70, 33, 5), (2, 50_000, 3)], ids=str)
@pytest.mark.parametrize("axes", [None, (0,), (1,), (2,), (0, 2), (1, 2)], ids=str)
def test_norms_of_views_take_every_tile(shape, axes):
    values = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    x = mx.array(values)
    for view in (lambda a: a, lambda a: a.T, lambda a: a[::-1], lambda a: a[:, ::2, :-1]):
        wide = view(values).astype(np.float64)
        np.testing.assert_allclose(
            mx.linalg.norm(view(x), axis=axes), np.sqrt((wide * wide).sum(axes)), rtol=1e-5
        )
        np.testing.assert_allclose(view(x).std(axes), wide.std(axes), rtol=1e-4, atol=1e-6)
