"""Work that is cut into chunks to fit: files, scatters, images, and values that are read again."""

import os
import resource

import numpy as np
import pytest

import ferrule.core as mx
from ferrule import memory, nn
from pressure import counting, peak_of, room, unit

pytestmark = [pytest.mark.usefixtures("device", "no_garbage"), pytest.mark.heavy]

MIB = 1 << 20


def normal(*shape):
    return np.random.default_rng(shape[0]).standard_normal(shape, np.float32)


def evaluated(*arrays):
    arrays = [mx.array(each) for each in arrays]
    mx.eval(arrays)
    return arrays


def fitted(results, size_bytes):
    with room(size_bytes), counting() as rises:
        assert memory.predict(results).fits
        mx.eval(results)
    assert rises["evals_fitted"] == 1
    return results


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(np.array(expected)).max())


@pytest.fixture
def table(device, tmp_path):
    values = normal(80_003 * unit(), 64) + 1
    np.save(tmp_path / "table.npy", values)
    return values.astype(np.float64), mx.load(tmp_path / "table.npy")


OF_A_FILE = {
    "a column": lambda xp, x: x[:, 3],
    "some columns": lambda xp, x: x[:, 8:40].max(axis=0),
    "deviations": lambda xp, x: x.std(axis=0),
    "both axes": lambda xp, x: x.sum(axis=0)[:, None].max() + x.sum(axis=1),
    "covariance": lambda xp, x: (x - x.mean(axis=0)).T @ x,
    "differences": lambda xp, x: xp.abs(x[2:] - x[:-2]).sum(axis=1),
}


@pytest.mark.parametrize("function", OF_A_FILE.values(), ids=OF_A_FILE)
def test_a_file_is_read_a_chunk_at_a_time(table, function):
    values, array = table
    assert_close(fitted(function(mx, array), array.nbytes // 4), function(np, values))


@pytest.mark.parametrize("name", ["result.npy", "result.safetensors"])
def test_a_result_is_saved_a_chunk_at_a_time(table, tmp_path, name):
    values, array = table
    result = mx.tanh(array - array.mean(axis=0))[None]
    with room(array.nbytes // 4):
        if name.endswith("npy"):
            mx.save(tmp_path / name, result)
        else:
            mx.save_safetensors(tmp_path / name, {"result": result, "table": array})
    saved = mx.load(tmp_path / name)
    if isinstance(saved, dict):
        np.testing.assert_array_equal(saved["table"], values)
        saved = saved["result"]
    assert_close(saved[0], np.tanh(values - values.mean(axis=0)))


def test_a_result_that_cannot_be_streamed_leaves_no_file(table, tmp_path):
    _, array = table
    with room(array.nbytes // 4), pytest.raises(MemoryError):
        mx.save(tmp_path / "sorted.npy", mx.sort(array.reshape(-1)))
    assert [path.name for path in tmp_path.iterdir()] == ["table.npy"]


def test_a_stream_that_fails_leaves_no_file(table, tmp_path):
    _, array = table
    result = mx.tanh(array)
    sizes = resource.getrlimit(resource.RLIMIT_FSIZE)
    with room(array.nbytes // 4):
        resource.setrlimit(resource.RLIMIT_FSIZE, (array.nbytes // 2, sizes[1]))
        try:
            with pytest.raises(RuntimeError, match=r"result\.npy"):
                mx.save(tmp_path / "result.npy", result)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, sizes)
        os.truncate(tmp_path / "table.npy", array.nbytes // 2)
        for stream in (lambda: mx.save(tmp_path / "result.npy", result), result.sum().item):
            with pytest.raises(RuntimeError, match=r"table\.npy"):
                stream()
    assert [path.name for path in tmp_path.iterdir()] == ["table.npy"]


@pytest.mark.parametrize("name", ["add", "maximum"])
def test_a_scatter_takes_its_updates_in_turn(name):
    h, w = normal(500, 16), normal(16, 64)
    source, target = np.random.default_rng(0).integers(0, 500, (2, 60_000 * unit()))
    a, b, s, t = evaluated(h, w, source, target)
    result = getattr(mx.ones((500, 64)).at[t], name)(mx.tanh(a[s] @ b))
    expected = np.ones((500, 64))
    getattr(np, name).at(expected, target, np.tanh(h[source] @ w))
    assert_close(fitted(result, 4 * MIB * unit()), expected)


def test_a_few_columns_of_a_sort_do_not_keep_the_rest():
    x = np.random.default_rng(0).permutation(2200 * unit()).astype(np.float32)
    (array,) = evaluated(x)
    nearest = mx.argsort(mx.abs(array[:, None] - array[:2200] - 0.25), axis=1)[:, :3]
    expected = np.argsort(np.abs(x[:, None] - x[:2200] - 0.25), axis=1, kind="stable")[:, :3]
    np.testing.assert_array_equal(fitted(nearest, 6 * MIB * unit()), expected)


def test_a_matrix_is_computed_again_for_each_of_its_many_readers():
    def balanced(xp, x):
        weights, scale = xp.exp(x @ x.T / 16), xp.ones(x.shape[0])
        for _ in range(6):
            scale = 1 / (weights * (1 / (weights * scale[:, None]).sum(axis=0))).sum(axis=1)
        return scale

    x = normal(int(2000 * unit() ** 0.5), 16)
    assert_close(fitted(balanced(mx, *evaluated(x)), 4 * MIB * unit()), balanced(np, x))


class UNet(nn.Module):
    def __init__(self, padding):
        super().__init__()
        mx.random.seed(0)
        self.first = nn.Conv2d(3, 16, 3, padding=padding)
        self.down = nn.Conv2d(16, 16, 4, stride=2, padding=1)
        self.middle = nn.Conv2d(16, 16, 3, padding=2, dilation=2)
        self.up = nn.ConvTranspose2d(16, 16, 2, stride=2)
        self.last = nn.Conv2d(32, 1, 5, padding=padding)
        mx.eval(self.parameters())

    def __call__(self, x):
        skip = mx.tanh(self.first(x))
        deep = self.up(mx.tanh(self.middle(mx.tanh(self.down(skip)))))
        return self.last(mx.pad(mx.concatenate([skip, deep], -1), [(0, 0), (1, 2), (0, 0), (0, 0)]))


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_one_image_goes_through_in_bands(padding, trains):
    model = UNet(padding)
    (image,) = evaluated(normal(1, 700 * unit(), 96, 3))

    def make():
        if not trains:
            return [model(image)]
        _, gradients = nn.value_and_grad(model, lambda: (model(image) ** 2).mean())()
        return [gradients[name]["weight"] for name in gradients]

    free = make()
    for found, expected in zip(fitted(make(), peak_of(free) * 0.45), free, strict=True):
        assert_close(found, expected)
