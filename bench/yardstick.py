"""Times the same workloads in several frameworks in one run, and prints median milliseconds.

    yardstick.py --device gpu ferrule torch torch-compile jax
    yardstick.py --device cpu --only softmax,gelu ferrule mlx torch

Times are wall clock from the call to the finished result, so they include each framework's host
work. After each come the first call's time and the peak of memory, inputs included. The speed of
a shared processor drifts, so there the frameworks take turns at each row. With one turn, each has
the device's memory to itself.

All get the same inputs, and the first framework's results must agree with a peer's. A row
that needs an op that a framework lacks says so, and is left out of the mean. PEER_PYTHON names
another interpreter for every framework but ferrule.
"""

import argparse
import contextlib
import json
import math
import statistics
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

import frameworks
import peers
import workloads

ROW_MS = 400


@dataclass
class Timing:
    first_ms: float
    median_ms: float
    peak_bytes: int | None
    sample: list[list[float]]


# For each workload, its timing or the name of the function that the framework lacks.
Column = dict[str, Timing | str]


def once(framework: frameworks.Framework, run: workloads.Timed) -> float:
    start = time.perf_counter()
    framework.finish(run())
    return (time.perf_counter() - start) * 1e3


def repeat(framework: frameworks.Framework, run: workloads.Timed, budget_ms: float) -> list[float]:
    """The times of some calls, after one that warms the caches."""
    count = max(3, min(50, int(budget_ms / once(framework, run))))
    framework.take_peak_bytes()
    return [once(framework, run) for _ in range(count)]


def measure(framework: frameworks.Framework, run: workloads.Timed) -> Timing:
    first = once(framework, run)
    median = statistics.median(repeat(framework, run, ROW_MS))
    return Timing(first, median, framework.take_peak_bytes(), framework.sample(run()))


def serve(options: argparse.Namespace) -> None:
    """Gives a workload one turn for each line that names it, and answers with a line of JSON."""
    name = options.frameworks[0]
    framework = frameworks.open_framework(name, options.device)
    suite = workloads.Workloads(framework, options.device == "gpu", options.skew)
    current, run = "", None
    print(json.dumps(["ready", None]), flush=True)
    for workload in map(str.strip, sys.stdin):
        outcome: object = None
        try:
            if workload == current and run is not None:
                outcome = repeat(framework, run, ROW_MS / options.turns)
            else:
                current, run, framework.drawn = workload, None, 0
                run = getattr(suite, workload)()
                outcome = asdict(measure(framework, run))
        except Exception as error:
            if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
                outcome = error.name
            else:
                print(f"{name} {workload}: {error!r:.300}", file=sys.stderr)
        print(json.dumps([workload, outcome]), flush=True)


class Child:
    """The process of one framework."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        command = [peers.interpreter(name), __file__, "--child", name, "--device", options.device]
        command += ["--skew", str(options.skew), "--turns", str(options.turns)]
        self.name, self.seconds = name, options.seconds
        self.process = subprocess.Popen(
            command,
            env=peers.environment(name),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._answer()

    def ask(self, row: str) -> Any:
        """None if it failed, now or before."""
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{row}\n".encode())
        return self._answer()

    def _answer(self) -> Any:
        assert self.process.stdout is not None
        timer = threading.Timer(self.seconds, self._stop)
        timer.start()
        try:
            line = next((line for line in self.process.stdout if line.startswith(b'["')), None)
        finally:
            timer.cancel()
        return json.loads(line)[1] if line else None

    def _stop(self) -> None:
        print(f"{self.name} was stopped after {self.seconds} s", file=sys.stderr)
        self.process.kill()

    def close(self) -> None:
        self.process.communicate()


def run_in_turns(names: list[str], options: argparse.Namespace) -> dict[str, Column]:
    columns: dict[str, Column] = {name: {} for name in names}
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(contextlib.closing(Child(name, options))) for name in names]
        for row in options.only:
            timed: list[tuple[Child, Timing, list[float]]] = []
            for child in children:
                if isinstance(found := child.ask(row), dict):
                    timed.append((child, Timing(**found), []))
                    columns[child.name][row] = timed[-1][1]
                elif found is not None:
                    columns[child.name][row] = found
            # One that is far behind could not win the row, and its turns would be the longest.
            lowest = sorted(timing.median_ms for _, timing, _ in timed)[:2]
            close = [entry for entry in timed if entry[1].median_ms <= 3 * lowest[-1]]
            for _ in range(options.turns if options.turns > 1 else 0):
                for child, timing, times in close:
                    time.sleep(0.02)  # The last one's threads stop spinning.
                    times += child.ask(row) or []
                    timing.median_ms = statistics.median(times or [timing.median_ms])
    return columns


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
    add("--seconds", type=int, default=400, help="the limit for one answer of a framework")
    add(
        "--turns", type=int, help="how often each is timed: by default 8 on the CPU, and 1 on a GPU"
    )
    add("--need", type=float, help="fail unless the first one's mean speed-up reaches this")
    add("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.turns = options.turns or (8 if options.device == "cpu" else 1)
    if options.child:
        serve(options)
        return None
    columns: dict[str, Column] = {}
    names = options.frameworks
    for together in [names] if options.turns > 1 else [[name] for name in names]:
        columns |= run_in_turns(together, options)
    return report(columns, options.only, options.need)


if __name__ == "__main__":
    sys.exit(main())
