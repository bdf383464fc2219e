"""`ferrule.memory`."""

import gc
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import ferrule
import ferrule.core as mx
from ferrule import memory

MIB = 1 << 20


def ramp(size_bytes):
    """A lazy array that takes that much memory once it is evaluated."""
    return mx.arange(size_bytes // 4, dtype=mx.int32) + 1


def evaluated(size_bytes):
    array = ramp(size_bytes)
    mx.eval(array)
    return array


@pytest.fixture
def idle(device):
    """What is in use before the test. The cache starts empty."""
    gc.collect()
    mx.synchronize()
    memory.clear_cache()
    memory.reset_peak_memory()
    return memory.active_memory()


def test_physical_memory_is_the_systems_figure():
    assert memory.physical_memory() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_statistics_follow_an_array(idle):
    array = evaluated(8 * MIB)
    assert memory.active_memory() == memory.peak_memory() == idle + 8 * MIB
    assert memory.active_memory() == mx.get_active_memory()
    del array
    assert (memory.active_memory(), memory.peak_memory()) == (idle, idle + 8 * MIB)
    assert memory.cache_memory() >= 6 * MIB
    memory.reset_peak_memory()
    memory.clear_cache()
    assert (memory.peak_memory(), memory.cache_memory()) == (idle, 0)
    assert f"active_with_mapped={idle}," in repr(memory.stats())


def test_the_cache_serves_the_next_request(idle):
    before = memory.stats().system_allocations
    evaluated(8 * MIB)
    after = memory.stats().system_allocations
    evaluated(8 * MIB)
    assert before < after == memory.stats().system_allocations


def test_the_cache_limit_trims_at_once(idle):
    evaluated(32 * MIB)
    previous = memory.set_cache_limit("8MiB")
    try:
        assert memory.cache_memory() <= 8 * MIB
        assert memory.set_cache_limit(0) == 8 * MIB
        evaluated(8 * MIB)
        assert memory.cache_memory() == 0
    finally:
        memory.set_cache_limit(previous)


def test_a_mapped_checkpoint_counts_from_its_evaluation_until_it_is_freed(tmp_path):
    save_file({"w": np.ones(MIB, np.float32)}, tmp_path / "w.safetensors")
    before = memory.stats(mx.cpu)
    weight = mx.load(str(tmp_path / "w.safetensors"), mapped=True, stream=mx.cpu)["w"]
    assert memory.stats(mx.cpu).mapped == before.mapped
    mx.eval(weight)
    during = memory.stats(mx.cpu)
    assert during.mapped - before.mapped == pytest.approx(4 * MIB, rel=0.05)
    assert during.active_with_mapped == during.active + during.mapped
    del weight
    assert memory.stats(mx.cpu).mapped == before.mapped


def test_the_limit_is_hard_and_the_error_can_be_recovered_from(idle):
    array = ramp(64 * MIB)
    with memory.limit(idle + 32 * MIB), pytest.raises(MemoryError, match="limit") as caught:
        mx.eval(array)
    assert caught.type is ferrule.OutOfMemory
    assert memory.peak_memory() == idle
    assert array[-1].item() == 16 * MIB


def test_limits_nest_and_restore_whether_they_were_relaxed(idle):
    original = memory.stats().memory_limit
    with memory.limit(idle + MIB, relaxed=True):
        with pytest.raises(ferrule.OutOfMemory), memory.limit(idle + 2 * MIB):
            evaluated(8 * MIB)
        assert memory.stats().memory_limit == idle + MIB
        assert evaluated(8 * MIB)[0].item() == 1
    assert memory.stats().memory_limit == original


def test_a_setter_returns_the_previous_limit_of_the_device_named():
    previous = memory.set_memory_limit("1.5G", device=mx.cpu)
    assert memory.set_memory_limit(previous, device=mx.Device(mx.cpu)) == 1536 * MIB


def test_wiring_follows_its_limit():
    with mx.stream(mx.cpu):
        array = evaluated(MIB)
        assert memory.set_wired_limit("4MiB") == 0
        try:
            wired = memory.stats().wired
            assert wired <= 4 * MIB
            assert (wired >= array.nbytes) == memory.can_wire()
        finally:
            assert memory.set_wired_limit(0) == 4 * MIB
        assert memory.stats().wired == 0
        with pytest.raises(ValueError, match="working set"):
            memory.set_wired_limit(2**60)


@pytest.mark.parametrize(
    ("size", "expected"),
    [("8GiB", 8 << 30), ("8 gb", 8 * 10**9), ("512", 512), (1e9, 10**9), (np.int64(7), 7)],
)
def test_sizes_are_read_as_people_write_them(size, expected):
    assert memory.parse_size(size) == expected


@pytest.mark.parametrize("size", ["", "8 parsecs", "-1G", -1, 2**64, float("nan"), float("inf")])
def test_a_bad_size_changes_nothing(size):
    before = memory.stats().memory_limit
    with pytest.raises(ValueError, match="size"):
        memory.set_memory_limit(size)
    assert memory.stats().memory_limit == before


@pytest.mark.heavy
def test_a_loop_that_clears_the_cache_at_every_step_stops_asking_the_system(device):
    def step():
        mx.eval(mx.ones(16 << 20) + 1)
        mx.synchronize()
        requests = memory.stats().system_allocations
        mx.clear_cache()
        return requests

    requests = [step() for _ in range(9)]
    assert requests[0] < requests[1] and requests[5] == requests[8]
    assert mx.get_cache_memory() == 0
