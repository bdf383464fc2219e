"""What the programs that run as ranks share. Each rank can work out any other's data."""

import numpy as np

from ferrule.utils import tree_flatten


def drawn(shape, rank, seed=0):
    return np.random.default_rng([seed, rank]).standard_normal(shape).astype(np.float32)


def of_all(shape, group, seed=0):
    return np.stack([drawn(shape, rank, seed) for rank in range(group.size())])


def assert_close(got, expected, tolerance=1e-5):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def assert_trees_close(got, expected):
    got, expected = dict(tree_flatten(got)), dict(tree_flatten(expected))
    assert got.keys() == expected.keys()
    for path, leaf in got.items():
        assert_close(leaf, expected[path])


def assert_refused(call, text, kind=ValueError):
    try:
        call()
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no error says {text!r}")
