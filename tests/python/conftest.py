"""Fixtures that run a test on every device, and with fusion on and off."""

import gc
import os

import pytest

import ferrule
import ferrule.core as mx

DEVICES = [kind for kind in (mx.cpu, mx.gpu) if mx.is_available(kind)]


@pytest.fixture(params=DEVICES, ids=lambda kind: kind.name)
def device(request):
    """Each device present in turn, as the default device."""
    with mx.stream(request.param):
        yield mx.default_device()


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def fusion(request):
    previous = ferrule.set_fusion(request.param)
    yield request.param
    ferrule.set_fusion(previous)


@pytest.fixture
def no_garbage():
    """Arrays of earlier tests are not freed while memory is measured."""
    gc.collect()


@pytest.fixture(scope="session")
def mlx():
    """The real MLX as an oracle, on the CPU."""
    os.environ["MLX_DISABLE_COMPILE"] = "1"
    module = pytest.importorskip("mlx.core")
    module.set_default_device(module.cpu)
    return module


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="leave out the CPU and what is heavy")


def pytest_collection_modifyitems(config, items):
    def suits_stand_in(item):
        on_cpu = hasattr(item, "callspec") and item.callspec.params.get("device") is mx.cpu
        # MLX's own matrix products would land in the stand-in's Accelerate.
        return not (on_cpu or "mlx" in item.fixturenames or item.get_closest_marker("heavy"))

    if config.getoption("--stand-in"):
        items[:] = filter(suits_stand_in, items)
