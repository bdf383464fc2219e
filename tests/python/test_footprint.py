"""The process's own memory: what graphs, plans and executables hold."""

import json
import subprocess
import sys

import pytest

from command_line import environment
from pressure import MIB

MEASURED = """
import json, ferrule.core as mx
from ferrule import memory
def reading():
    resident = int(next(x for x in open("/proc/self/status") if "VmRSS" in x).split()[1]) * 1024
    stats = memory.stats()
    parts = {name: getattr(stats, name) for name in ("graphs", "plans", "executables")}
    return parts | {"resident": resident}
def chain(steps):
    x = mx.zeros(4)
    for step in range(steps):
        x = x.sum() * 0 + x + 1 if step.bit_count() % 2 else mx.maximum(x + 1, 0)
    return x
mx.eval(chain(10))
readings = {"idle": reading()}
x = chain(50_000)
readings["lazy"] = reading()
assert x.tolist() == [50_000] * 4
readings["evaluated"] = reading()
x = chain(50_000)
del x
readings["dropped"] = reading()
for _ in range(2):
    mx.eval(chain(8_000))
readings["repeated"] = reading()
memory.clear_cache()
readings["cleared"] = reading()
print(json.dumps(readings))
"""


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_is_shown_and_given_back():
    variables = environment(FERRULE_DEVICE="cpu", FERRULE_MEMORY_LIMIT="32MiB")
    readings = json.loads(subprocess.check_output([sys.executable, "-c", MEASURED], env=variables))
    rises = {
        name: {field: size - readings["idle"][field] for field, size in reading.items()}
        for name, reading in readings.items()
    }
    assert rises["lazy"]["graphs"] == pytest.approx(rises["lazy"]["resident"], rel=0.3)
    for name in ("evaluated", "dropped", "cleared"):
        assert rises[name]["graphs"] < MIB
    assert max(rises["evaluated"]["resident"], rises["dropped"]["resident"]) < 16 * MIB
    # A page goes back only if no live block lies in it.
    assert rises["cleared"]["resident"] < rises["repeated"]["resident"] - 20 * MIB
    assert rises["repeated"]["plans"] > 0
    assert rises["repeated"]["executables"] > MIB > rises["cleared"]["executables"]
