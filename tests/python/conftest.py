"""Fixtures that run a test on every device, and with fusion on and off."""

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
