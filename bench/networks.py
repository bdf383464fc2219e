"""Times whole programs in ferrule and in eager PyTorch, from the same weights and inputs.

    networks.py --device cpu|gpu [--profile] [resnet bert stencil nbody]

A round is a training step of ResNet-18, a few batches of new lengths through BERT-base, ten steps
of a wave on a membrane, or four steps of bodies under gravity. network_cases.py has the sizes. It
prints the milliseconds of the median round and of the first, and fails unless the results of the
first rounds agree. PEER_PYTHON names another interpreter for PyTorch.
"""

import argparse
import importlib
import json
import math
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass

import network_cases as cases
import peers

FRAMEWORKS = ("ferrule", "torch")
# After these, training has made too much of the differences in rounding.
CHECKED_ROUNDS = 3
LARGEST_GAP = {"float32": 0.01, "bfloat16": 0.1}


@dataclass
class Outcome:
    rounds_ms: list[float]
    results: list[float]

    @property
    def median_ms(self) -> float:
        return statistics.median(self.rounds_ms[1:])


def measure(run: cases.Round) -> Outcome:
    outcome = Outcome([], [])
    for number in range(cases.ROUNDS):
        start = time.perf_counter()
        results = run(number)
        outcome.rounds_ms.append((time.perf_counter() - start) * 1e3)
        if number < CHECKED_ROUNDS:
            outcome.results += results.ravel().tolist()
    return outcome


def print_profile(name: str, run: cases.Round) -> None:
    from ferrule import profile

    profile.reset()
    profile.enable()
    run(cases.ROUNDS - 1)
    profile.enable(False)
    print(f"{name}\n{profile.table()}", file=sys.stderr)


def run_child(options: argparse.Namespace) -> None:
    """Measures one framework, and prints a line of JSON for each program."""
    programs = importlib.import_module(f"networks_{options.child}")
    case = cases.Cases(options.device == "gpu", options.dtype)
    programs.use_device(case)
    for name in options.names:
        run = getattr(programs, name)(case)
        print(json.dumps([name, asdict(measure(run))]), flush=True)
        if options.profile and options.child == "ferrule":
            print_profile(name, run)


def run_framework(framework: str) -> dict[str, Outcome]:
    command = [peers.interpreter(framework), __file__, *sys.argv[1:], "--child", framework]
    output = subprocess.run(command, env=peers.environment(framework), stdout=subprocess.PIPE)
    rows = (json.loads(line) for line in output.stdout.splitlines() if line.startswith(b'["'))
    return {name: Outcome(**outcome) for name, outcome in rows}


def report(options: argparse.Namespace, columns: list[dict[str, Outcome]]) -> str | None:
    """Prints the table, and returns why the run fails, if it does."""
    print(f"{'ms (first)':12}{'ferrule':>20}{'torch':>20}{'ratio':>9}{'gap':>10}")
    faults = []
    for name in options.names:
        if not all(name in column for column in columns):
            faults.append(f"{name} did not run in both")
            continue
        ours, theirs = (column[name] for column in columns)
        gap = math.dist(ours.results, theirs.results) / math.hypot(*theirs.results)
        cells = (f"{each.median_ms:.2f} ({each.rounds_ms[0]:.0f})" for each in (ours, theirs))
        line = f"{name:12}" + "".join(f"{cell:>20}" for cell in cells)
        print(f"{line}{theirs.median_ms / ours.median_ms:8.2f}x{gap:10.1e}")
        if not gap <= LARGEST_GAP[options.dtype]:
            faults.append(f"the results of {name} differ")
    return "; ".join(faults) or None


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", default=cases.NAMES, help=f"of {', '.join(cases.NAMES)}")
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--dtype", choices=LARGEST_GAP, help="the networks': by default bfloat16 on the GPU only")
    add("--profile", action="store_true", help="print ferrule's kernels for one more round")
    add("--child", choices=FRAMEWORKS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(cases.NAMES):
        parser.error(f"{sorted(unknown)}: not in {', '.join(cases.NAMES)}")
    options.dtype = options.dtype or ("bfloat16" if options.device == "gpu" else "float32")
    if options.child:
        run_child(options)
        return None
    return report(options, [run_framework(framework) for framework in FRAMEWORKS])


if __name__ == "__main__":
    sys.exit(main())
