"""Times the same workloads in several frameworks in one run, and prints median milliseconds.

    yardstick.py --device gpu ferrule torch torch-compile jax
    yardstick.py --device cpu --only softmax,gelu ferrule mlx torch

Times are wall clock from the call to the finished result, so they include each framework's host
work. After each come the first call's time and the peak of memory, inputs included.

All get the same inputs, and the first framework's results must agree with a peer's. A row
that needs an op that a framework lacks says so, and is left out of the mean. PEER_PYTHON names
another interpreter for every framework but ferrule.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from types import ModuleType

import frameworks
import peers
import workloads


@dataclass
class Timing:
    first_ms: float
    median_ms: float
    peak_bytes: int | None
    sample: list[list[float]]


# For each workload, its timing or the name of the function that the framework lacks.
Column = dict[str, Timing | str]


def measure(framework: frameworks.Framework, run: workloads.Timed) -> Timing:
    def once() -> float:
        start = time.perf_counter()
        framework.finish(run())
        return (time.perf_counter() - start) * 1e3

    first = once()
    repeats = max(3, min(50, int(400 / once())))
    framework.take_peak_bytes()
    median = statistics.median(once() for _ in range(repeats))
    return Timing(first, median, framework.take_peak_bytes(), framework.sample(run()))


def run_child(options: argparse.Namespace) -> None:
    """Measures one framework, and prints a line of JSON for each workload."""
    name = options.frameworks[0]
    framework = frameworks.open_framework(name, options.device)
    suite = workloads.Workloads(framework, options.device == "gpu", options.skew)
    for workload in options.only:
        framework.drawn = 0
        try:
            outcome: object = asdict(measure(framework, getattr(suite, workload)()))
        except Exception as error:
            if not (isinstance(error, AttributeError) and isinstance(error.obj, ModuleType)):
                print(f"{name} {workload}: {error!r:.300}", file=sys.stderr)
                continue
            outcome = error.name
        print(json.dumps([workload, outcome]), flush=True)


def run_framework(name: str, options: argparse.Namespace) -> Column:
    command = [peers.interpreter(name), __file__, "--child", name, "--device", options.device]
    command += ["--skew", str(options.skew), "--only", ",".join(options.only)]
    try:
        output = subprocess.run(
            command, env=peers.environment(name), stdout=subprocess.PIPE, timeout=options.seconds
        ).stdout
    except subprocess.TimeoutExpired as expired:
        print(f"{name} was stopped after {options.seconds} s", file=sys.stderr)
        output = expired.stdout or b""
    rows = (json.loads(line) for line in output.splitlines() if line.startswith(b'["'))
    return {row: found if isinstance(found, str) else Timing(**found) for row, found in rows}


def agree(ours: Timing, theirs: Timing) -> bool:
    """Loose enough for bfloat16: it catches work that was skipped, not rounding."""
    return len(ours.sample) == len(theirs.sample) and all(
        len(a) == len(b) and math.dist(a, b) <= 0.05 * math.hypot(*b)
        for a, b in zip(ours.sample, theirs.sample, strict=True)
    )


def cell(outcome: Timing | str | None) -> str:
    if isinstance(outcome, Timing):
        peak = "" if outcome.peak_bytes is None else f" {outcome.peak_bytes / 2**20:.0f}"
        return f"{outcome.median_ms:.3f} ({outcome.first_ms:.0f}){peak}"
    return "failed" if outcome is None else f"no {outcome}"


def report(columns: dict[str, Column], rows: list[str], need: float | None) -> str | None:
    """Prints the table, and returns why the run fails, if it does."""
    name = next(iter(columns))
    ours, *others = columns.values()
    ratios: dict[str, float] = {}
    wrong = []
    print(f"{'ms (first) MiB':16}" + "".join(f"{title:>22}" for title in columns))
    for row in rows:
        line = f"{row:16}" + "".join(f"{cell(column.get(row)):>22}" for column in columns.values())
        timing = ours.get(row)
        rivals = [found for other in others if isinstance(found := other.get(row), Timing)]
        if isinstance(timing, Timing) and rivals:
            ratios[row] = min(rival.median_ms for rival in rivals) / timing.median_ms
            line += f"{ratios[row]:9.2f}x"
            if not any(agree(timing, rival) for rival in rivals):
                wrong.append(row)
        print(line)

    if failed := [row for row in rows if row not in ours]:
        return f"{name} failed on: {', '.join(failed)}"
    if wrong:
        return f"{name} agrees with no peer on: {', '.join(wrong)}"
    if not ratios:
        return "no row ran in both the first framework and a peer" if others else None
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(
        f"{name} against the best peer of each row: {mean:.2f}x geometric mean over "
        f"{len(ratios)} of {len(rows)} rows, worst {worst} {ratios[worst]:.2f}x"
    )
    if need is not None and (mean < need or len(ratios) < len(rows)):
        return f"--need asks for {need}x over all the rows"
    return None


def workload_names(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(workloads.NAMES):
        raise argparse.ArgumentTypeError(f"{sorted(unknown)}: not in {', '.join(workloads.NAMES)}")
    return text.split(",")


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("frameworks", nargs="+", choices=frameworks.NAMES)
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--only", type=workload_names, default=list(workloads.NAMES), help="rows, with commas")
    add("--skew", type=int, default=0, help="moves the sizes off their round values")
    add("--seconds", type=int, default=400, help="the limit for one framework")
    add("--need", type=float, help="fail unless the first one's mean speed-up reaches this")
    add("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_child(options)
        return None
    columns = {name: run_framework(name, options) for name in options.frameworks}
    return report(columns, options.only, options.need)


if __name__ == "__main__":
    sys.exit(main())
