"""Loaded arrays and their files: what is evaluated owns its values, and the rest is checked."""

import contextlib
import os
import resource
import shutil
import stat
import sys
import threading
import time

import numpy as np
import pytest

import ferrule.core as mx
from ferrule import memory
from pressure import MIB, peak_of, room, unit

pytestmark = pytest.mark.usefixtures("device", "no_garbage")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

RAMP = np.arange(50_000, dtype=np.float32)
SAVES = {
    "npy": mx.save,
    "npz": lambda file, a: mx.savez(file, a=a),
    "safetensors": lambda file, a: mx.save_safetensors(file, {"a": a}),
    "gguf": lambda file, a: mx.save_gguf(file, {"a": a}),
}
CHANGED = "has changed since it was loaded"


@pytest.fixture(params=SAVES)
def path(request, tmp_path):
    return save(tmp_path / f"a.{request.param}", RAMP)


@pytest.fixture
def few_descriptors():
    """Leaves room for some tens more."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * highest + 40, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def spilling(tmp_path):
    previous = memory.set_spill(True, tmp_path)
    yield
    memory.set_spill(previous)


def save(path, values):
    SAVES[path.suffix[1:]](path, mx.array(values))
    return path


def load(path, **options):
    loaded = mx.load(path, **options)
    return loaded["a"] if isinstance(loaded, dict) else loaded


def write_over(path, values):
    """In place, as `cp` does."""
    shutil.copyfile(save(path.with_stem("other"), values), path)


def numbered_files(folder, count, size=10):
    paths = [folder / f"{i}.npy" for i in range(count)]
    for i, path in enumerate(paths):
        np.save(path, np.full(size, i, np.int32))
    return paths


def mappings_in(folder):
    with open("/proc/self/maps") as maps:
        return sum(str(folder) in line for line in maps)


@pytest.mark.parametrize(
    "use",
    [
        mx.eval,
        mx.async_eval,
        mx.array.tolist,
        lambda a: a[5].item(),
        lambda a: mx.eval(a[::-3], a.reshape(50, -1).T),
        lambda a: (a + 1).sum().item(),
    ],
    ids=["eval", "async_eval", "tolist", "item", "views", "op"],
)
def test_an_array_that_was_used_does_not_depend_on_its_file(path, use):
    a = load(path)
    view = a[10:]
    use(a)
    write_over(path, -RAMP)
    np.testing.assert_array_equal(view * 1, RAMP[10:])
    os.truncate(path, 0)
    np.testing.assert_array_equal(mx.add(a, 0, stream=mx.cpu), RAMP)
    assert a[7].item() == 7


def test_an_array_can_be_saved_over_its_file_through_a_file_object(path):
    a = load(path)
    mx.eval(a)
    with path.open("wb") as file:
        SAVES[path.suffix[1:]](file, a)
    np.testing.assert_array_equal(load(path), RAMP)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_lazy_array_never_takes_another_files_values(path, keeps_time, mapped):
    time.sleep(0.02)  # Past the tick in which a file is known by its digest.
    a, before = load(path, mapped=mapped), path.stat()
    write_over(path, -RAMP)
    if keeps_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for use in (mx.eval, mx.array.tolist, lambda a: mx.eval(a + 1)):
        with pytest.raises(RuntimeError, match=f"{path.name}: the file {CHANGED}"):
            use(a)
    np.testing.assert_array_equal(load(path), -RAMP)


@pytest.mark.parametrize("size", [10, 300_000])
def test_a_write_within_the_tick_of_the_last_is_seen(tmp_path, size):
    path = tmp_path / "a.npy"
    for i in range(20):
        np.save(path, np.full(size, i, np.int32))
        a = mx.load(path)
        np.save(path, np.full(size, -1, np.int32))
        with pytest.raises(RuntimeError, match=CHANGED):
            mx.eval(a)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.chmod(0o400),
        lambda path: os.link(path, path.with_stem("twin")),
        lambda path: path.rename(path.with_stem("moved")),
        lambda path: path.unlink(),
        lambda path: save(path, -RAMP),
    ],
    ids=["chmod", "link", "rename", "remove", "save"],
)
def test_a_lazy_array_keeps_its_values_while_its_bytes_stay(path, change):
    a = load(path)
    change(path)
    np.testing.assert_array_equal(a, RAMP)


def test_an_imported_function_does_not_depend_on_its_file(tmp_path):
    path, weights = tmp_path / "f.mlxfn", mx.array(RAMP)
    mx.export_function(str(path), lambda x: x + weights, weights)
    function = mx.import_function(str(path))
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(function(weights)[0], 2 * RAMP)


def test_a_look_at_a_tensor_that_is_larger_than_the_limit(tmp_path):
    path = save(tmp_path / "a.npy", np.arange(2 * MIB, dtype=np.int32))
    with memory.limit(memory.active_memory(mx.cpu) + 2 * MIB, device=mx.cpu):
        assert load(path)[-2:].tolist() == [2 * MIB - 2, 2 * MIB - 1]


@pytest.mark.usefixtures("few_descriptors")
def test_many_files_can_be_held_and_are_found_again(tmp_path, monkeypatch):
    paths = numbered_files(tmp_path, 400)
    monkeypatch.chdir(tmp_path)
    lazy = [mx.load(path.name) for path in paths]
    monkeypatch.chdir("/")
    mx.eval(lazy[::2])
    assert [a[3].item() for a in lazy] == list(range(400))


@pytest.mark.usefixtures("few_descriptors")
def test_files_that_leave_their_paths_keep_their_values(tmp_path):
    paths = numbered_files(tmp_path, 120)
    saved_over = [mx.load(path) for path in paths[:60]]
    removed = []
    for path in paths[60:]:
        removed.append(mx.load(path))
        path.unlink()
    for path in paths[:60]:
        mx.save(path, mx.full(10, -1))
    assert [a[3].item() for a in saved_over + removed] == list(range(120))


@pytest.mark.usefixtures("few_descriptors")
def test_a_closed_file_that_was_replaced_is_an_error(tmp_path):
    paths = numbered_files(tmp_path, 70)
    lazy = [mx.load(path) for path in paths]
    paths[1].unlink()
    np.save(paths[1], np.full(10, -1, np.int32))  # It may get the same inode.
    paths[2].replace(paths[0])
    for a in lazy[:3]:
        with pytest.raises(RuntimeError, match=f"removed or replaced|{CHANGED}"):
            mx.eval(a)
    assert lazy[3][0].item() == 3


def test_threads_load_and_save_the_same_files(tmp_path):
    paths, failures = numbered_files(tmp_path, 80), []

    def work():
        try:
            lazy = [mx.load(path) for path in paths]
            for i in range(0, 80, 16):
                mx.save(paths[i], lazy[i])
            assert [a.tolist() for a in lazy] == [[i] * 10 for i in range(80)]
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


@on_linux
def test_evaluated_arrays_hold_no_descriptor_and_no_mapping(tmp_path):
    held = [mx.load(path) for path in numbered_files(tmp_path, 100, 5000)]
    mx.eval(held)
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    assert not any(str(tmp_path) in os.path.realpath(link) for link in links)
    assert mappings_in(tmp_path) == 0


@on_linux
def test_one_mapping_serves_a_file_and_only_live_tensors_count(tmp_path):
    path = tmp_path / "a.safetensors"
    with mx.stream(mx.cpu):
        mx.save_safetensors(path, {f"{i}": mx.array(RAMP + i) for i in range(40)})
        before = memory.stats()
        held = [mx.load(path, mapped=True)[f"{i}"] for i in range(0, 40, 2)]
        assert memory.stats().mapped == before.mapped
        mx.eval(held)
        assert mappings_in(tmp_path) == 1
        assert memory.stats().mapped - before.mapped == pytest.approx(20 * RAMP.nbytes, rel=0.05)
        assert memory.stats().active == before.active
        del held[1::2]
        assert memory.stats().mapped - before.mapped == pytest.approx(10 * RAMP.nbytes, rel=0.05)
        assert [a[-1].item() for a in held] == [RAMP[-1] + i for i in range(0, 40, 4)]
        del held
        assert (mappings_in(tmp_path), memory.stats().mapped) == (0, before.mapped)


@pytest.mark.parametrize("mapped", [False, True])
def test_the_peak_of_loaded_arrays_is_predicted(tmp_path, mapped):
    path = tmp_path / "a.safetensors"
    mx.save_safetensors(path, {name: mx.ones(MIB) for name in "abc"})
    a, b, c = mx.load(path, mapped=mapped).values()
    results = [a, (b * c).sum()]
    mx.synchronize()
    predicted = memory.predict(results).peak - memory.active_memory()
    assert peak_of(results) == pytest.approx(predicted, rel=0.01)


@pytest.mark.usefixtures("spilling")
def test_spilling_writes_out_a_weight_whose_file_has_changed(tmp_path):
    values = np.arange(MIB // 4 * unit(), dtype=np.int32)
    path = save(tmp_path / "a.npy", values)
    a = load(path)
    mx.eval(a)
    write_over(path, -values)
    with room(3 * a.nbytes):
        others = [mx.arange(a.size) + i for i in range(8)]
        for other in others:
            mx.eval(other)
    np.testing.assert_array_equal(a * 1, values)


@pytest.mark.usefixtures("spilling")
def test_a_dropped_weight_never_takes_another_files_values(tmp_path):
    size = MIB // 4 * unit()
    paths = numbered_files(tmp_path, 8, size)
    weights = [mx.load(path) for path in paths]
    with room(4 * weights[0].nbytes):
        for _ in range(2):
            assert [weight.max().item() for weight in weights] == list(range(8))
        for path in paths:
            np.save(path, np.full(size, -1, np.int32))
        for i, weight in enumerate(weights):
            with contextlib.suppress(RuntimeError):
                assert weight.max().item() == i


@pytest.mark.parametrize("exists", [False, True])
def test_a_save_goes_through_links(path, exists):
    folder = path.parent / "links"
    folder.mkdir()
    first, second = folder / path.name, folder / "second"
    first.symlink_to("second")
    second.symlink_to(f"../{path.name}")
    path.chmod(0o640)
    old = load(first)
    if not exists:
        path.unlink()
    save(first, -RAMP)
    assert sorted(folder.iterdir()) == [first, second]
    assert first.is_symlink() and second.is_symlink()
    assert not exists or stat.S_IMODE(path.stat().st_mode) == 0o640
    np.testing.assert_array_equal(load(path), -RAMP)
    np.testing.assert_array_equal(old, RAMP)


def test_a_save_replaces_only_a_regular_file(tmp_path):
    circle, folder, pipe = (tmp_path / f"{name}.npy" for name in ("circle", "folder", "pipe"))
    circle.symlink_to(circle.name)
    folder.mkdir()
    for path, cause in [(circle, "symbolic links"), (folder, "directory")]:
        with pytest.raises(RuntimeError, match=f"cannot save {path}: .*{cause}"):
            mx.save(path, mx.ones(2))
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        mx.save(pipe, mx.ones(2))
        assert reader.read().endswith(np.ones(2, np.float32).tobytes())
    assert (circle.is_symlink(), pipe.is_fifo()) == (True, True)
