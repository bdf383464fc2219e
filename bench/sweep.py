"""Times every op and layer against eager PyTorch, with its gradient, on small and large inputs.

    sweep.py --device gpu [--only 'sort|topk'] [--peer torch.json]

The rows are in sweep.toml, and a public op or layer that none of them uses is an error. Times are
the least of a few calls, in wall clock to the finished result. Both sides get the same inputs, and
their results must agree. It prints the slowest rows, and fails if any takes more than --limit times
PyTorch's time. PEER_PYTHON names another interpreter for PyTorch.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import peers
import sweep_rows

BUDGET_MS = 4


class Timing(NamedTuple):
    ms: float
    magnitude: float


Timings = dict[str, Timing]


def least_ms(run: Callable[[], object]) -> float:
    """After the calls that compile and plan it."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < BUDGET_MS and len(times) < 50):
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e3)
    return min(times[1:])


def measure(name: str, device: str, cases: list[str]) -> Iterator[tuple[str, Timing]]:
    """A case is a size and a row, with " grad" after it for the gradient."""
    benches: dict[str, sweep_rows.Bench] = {}
    for case in cases:
        size, row, *gradient = case.split()
        if size not in benches:
            benches = {size: sweep_rows.open_bench(name, device, size)}
        bench = benches[size]
        try:
            run = bench.prepare(row, bool(gradient))
            yield case, Timing(least_ms(run), bench.magnitude(run()))
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            print(f"{name} {case}: {error!r:.200}", file=sys.stderr)


def run_framework(name: str, device: str, cases: list[str]) -> Timings:
    output = subprocess.check_output(
        [peers.interpreter(name), __file__, "--child", name, "--device", device],
        input=json.dumps(cases).encode(),
        env=peers.environment(name),
    )
    return {case: Timing(*found) for case, found in json.loads(output).items()}


def peer_timings(options: argparse.Namespace, cases: list[str]) -> Timings:
    """Only those that the file lacks are measured."""
    kept: Any = (
        json.loads(options.peer.read_text()) if options.peer and options.peer.exists() else {}
    )
    timings = {case: Timing(*found) for case, found in kept.items()}
    if missing := [case for case in cases if case not in timings]:
        timings |= run_framework("torch", options.device, missing)
        if options.peer:
            options.peer.write_text(json.dumps(timings, indent=0))
    return timings


def report(
    cases: list[str], ours: Timings, theirs: Timings, options: argparse.Namespace
) -> str | None:
    ratios = {case: ours[case].ms / theirs[case].ms for case in ours if case in theirs}
    print(f"{'ms':48}{'ferrule':>9}{'PyTorch':>9}{'ratio':>7}")
    for case in sorted(ratios, key=ratios.__getitem__, reverse=True)[: options.show]:
        print(f"{case:48}{ours[case].ms:9.3f}{theirs[case].ms:9.3f}{ratios[case]:7.2f}")
    slow = sum(ratio > options.limit for ratio in ratios.values())
    print(f"{len(ratios)} cases, geometric mean {statistics.geometric_mean(ratios.values()):.2f}")
    faults = [f"{slow} take over {options.limit} times as long"] if slow else []
    faults += [f"{case} did not run" for case in cases if case not in ratios]
    faults += [
        f"{case} differs"
        for case in ratios
        if sweep_rows.is_compared(case.split()[1])
        and not math.isclose(ours[case].magnitude, theirs[case].magnitude, rel_tol=0.05)
    ]
    return "; ".join(faults) or None


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--only", default="", help="a pattern for cases, such as 'large sum grad'")
    parser.add_argument("--part", default="0/1", help="one of so many shares of those")
    parser.add_argument("--peer", type=Path, help="a file that keeps PyTorch's times")
    parser.add_argument("--limit", type=float, default=2)
    parser.add_argument("--show", type=int, default=40, help="how many cases to print")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(dict(measure(options.child, options.device, json.load(sys.stdin)))))
        return None
    if unused := sweep_rows.unused_names():
        return f"no row uses {', '.join(unused)}"
    part, parts = map(int, options.part.split("/"))
    cases = [case for case in sweep_rows.cases() if re.search(options.only, case)]
    cases = cases[len(cases) * part // parts : len(cases) * (part + 1) // parts]
    if not cases:
        return f"no case matches {options.only!r}"
    theirs = peer_timings(options, cases)
    return report(cases, run_framework("ferrule", options.device, cases), theirs, options)


if __name__ == "__main__":
    sys.exit(main())
