"""A quick run of the graph tester, and the seeds with which it has found faults."""

import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import ferrule
import ferrule.core as mx
from command_line import environment
from graph_tester.case import MismatchError, counts
from graph_tester.graph import Graph
from graph_tester.modes import MODES
from graph_tester.runner import check_seed, leaked_bytes

pytestmark = [pytest.mark.usefixtures("no_garbage"), pytest.mark.heavy]

# Each seed, the mode in which it failed, and a checksum of its steps.
OVERWRITTEN_CONSTANTS = [
    (5754, "plain", 0x07927AD5),
    (7752, "stages", 0x29CBC62B),
    (700167, "limit", 0x48C4DC32),
    (700934, "spill", 0x695DA36E),
]


@pytest.mark.parametrize("mode", MODES)
def test_random_graphs_agree_with_numpy(device, mode):
    count = 6 if mode == "crowd" else 50
    if device != mx.cpu:  # Each new kernel costs a GPU a compile.
        count = 3
    counts.clear()
    baseline, before = leaked_bytes(0), ferrule.counters()
    for seed in range(count):
        check_seed(seed, mode)
    assert leaked_bytes(baseline) == 0
    assert counts[mode] >= count
    if device == mx.cpu and mode in ("limit", "fit"):
        assert ferrule.counters().evals_fitted > before.evals_fitted + (5 if mode == "fit" else 0)
    if device == mx.cpu and mode in ("limit", "faults"):
        assert counts["refused, and tried again"] > 5


@pytest.mark.parametrize(("seed", "mode", "checksum"), OVERWRITTEN_CONSTANTS)
def test_an_update_leaves_constants_to_their_other_consumers(device, seed, mode, checksum):
    steps = [(step.text, step.is_held, step.evaluates) for step in Graph(seed).steps]
    assert zlib.crc32(repr(steps).encode()) == checksum, "the seed draws another graph"
    for each in dict.fromkeys([mode, "stages", "limit", "faults"]):
        check_seed(seed, each)


def test_a_slice_of_a_spilled_band_outlives_the_array_that_it_was_cut_from():
    for mode in ("limit", "spill", "fit", "spill") * 5:
        check_seed(512, mode)


def test_a_wrong_value_is_found_and_its_graph_is_listed(monkeypatch):
    monkeypatch.setattr(mx, "sum", mx.max)
    with pytest.raises(MismatchError, match=r"(?s)seed \d+, plain.*xp\.sum"):
        for seed in range(50):
            check_seed(seed, "plain")


def test_the_command_shares_seeds_among_processes():
    arguments = ["--seed", "3", "--count", "5", "--processes", "2", "--modes", "plain"]
    result = subprocess.run(
        [sys.executable, "-m", "graph_tester", *arguments],
        cwd=Path(__file__).parent,
        env=environment(FERRULE_DEVICE="cpu"),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "'graphs': 3" in result.stdout and "'graphs': 2" in result.stdout
