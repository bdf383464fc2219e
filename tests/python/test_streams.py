"""Devices, streams, threads, and evaluation of trees."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
import ferrule.core as mx


def in_a_thread(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


def test_a_device_equals_its_type():
    assert mx.Device(mx.cpu) == mx.cpu
    assert mx.cpu == mx.Device(mx.cpu)
    assert mx.Device(mx.gpu, 1) != mx.gpu
    assert {mx.cpu: "found"}[mx.Device(mx.cpu)] == "found"
    assert repr(mx.Device(mx.gpu, 1)) == "Device(gpu, 1)"


def test_device_facts(device):
    assert mx.is_available(device)
    assert mx.device_count(device.type) >= 1
    assert mx.device_info()["architecture"]
    assert mx.device_info(device.type)["device_name"]
    assert mx.cuda.is_available() + mx.metal.is_available() == mx.is_available(mx.gpu)


@pytest.mark.parametrize(
    "use", [mx.set_default_device, mx.new_stream, mx.device_info, lambda d: mx.ones(1, stream=d)]
)
def test_an_absent_device_is_refused(use):
    before = mx.default_device()
    for device in (mx.Device(mx.gpu, 99), mx.Device(mx.gpu, -1), mx.Device(mx.cpu, 1)):
        assert not mx.is_available(device)
        with pytest.raises(ValueError):
            use(device)
    assert mx.default_device() == before


def test_a_stream_context_restores_the_defaults(device):
    before, stream = mx.default_stream(mx.cpu), mx.new_stream(mx.cpu)
    assert stream != before
    with pytest.raises(KeyError), mx.stream(stream):
        assert (mx.default_device(), mx.default_stream(mx.cpu)) == (mx.cpu, stream)
        raise KeyError
    assert (mx.default_device(), mx.default_stream(mx.cpu)) == (device, before)


def test_a_thread_local_stream_is_a_separate_one_in_each_thread(device):
    token = mx.new_thread_local_stream(device)

    def resolved():
        with mx.stream(token):
            return mx.default_stream(device)

    assert resolved() == resolved() != in_a_thread(resolved)


def test_any_stream_works_from_any_thread(device):
    places = [device, mx.cpu, mx.new_stream(device), mx.new_thread_local_stream(device)]
    a = mx.arange(3)
    for place in places:
        a = mx.add(a, 1, stream=place)
    assert in_a_thread(a.tolist) == [4, 5, 6]
    for place in places:
        mx.synchronize(place)


@pytest.mark.parametrize("evaluate", [mx.eval, mx.async_eval])
def test_trees_are_evaluated_and_other_leaves_ignored(device, evaluate):
    a, b, c = (mx.arange(3) + i for i in range(3))
    evaluate({"x": [a, (None, b)], "y": "text"}, c, 5)
    mx.synchronize()
    dispatches = ferrule.counters().dispatches
    mx.eval(a, b, c)
    assert ferrule.counters().dispatches == dispatches
    assert c.tolist() == [2, 3, 4]


@pytest.mark.parametrize("module", [mx, mx.metal])
def test_memory_functions_by_the_names_of_mlx(device, module):
    mx.synchronize()
    before = module.get_active_memory()
    a = mx.arange(2**20) + 1
    mx.eval(a)
    assert module.get_peak_memory() >= module.get_active_memory() >= before + a.nbytes
    del a
    mx.synchronize()
    module.clear_cache()
    module.reset_peak_memory()
    assert module.get_cache_memory() == 0
    assert module.get_peak_memory() == module.get_active_memory()
    previous = module.set_memory_limit(2**33, relaxed=False)
    assert module.set_memory_limit(previous) == 2**33


@pytest.mark.parametrize("name", ["fast", "metal", "cuda"])
def test_submodules_can_be_imported(name):
    assert importlib.import_module(f"ferrule.core.{name}") is getattr(mx, name)
    assert importlib.util.find_spec(f"ferrule.core.{name}") is not None


def test_the_process_ends_cleanly_while_a_daemon_thread_computes():
    program = """
import threading
import ferrule.core as mx

busy = threading.Event()

def work():
    while True:
        (mx.ones((128, 128)) @ mx.ones((128, 128))).sum().item()
        busy.set()

threading.Thread(target=work, daemon=True).start()
busy.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_threads_default_stream_lasts_until_it_is_cleared():
    def job():
        first = mx.default_stream(mx.cpu)
        other = mx.new_thread_unsafe_stream(mx.cpu)
        mx.set_default_stream(other)
        assert mx.default_stream(mx.cpu) == other != first
        mx.clear_streams()
        assert mx.default_stream(mx.cpu) != other

    in_a_thread(job)


def test_the_classes_of_what_the_functions_give():
    for value, kind in [
        (mx.cpu, mx.DeviceType),
        (mx.new_stream(mx.cpu), mx.Stream),
        (mx.new_thread_local_stream(mx.cpu), mx.ThreadLocalStream),
        (mx.stream(mx.cpu), mx.StreamContext),
        (mx.int8, mx.Dtype),
        (iter(mx.ones(1)), mx.ArrayIterator),
    ]:
        assert isinstance(value, kind)
