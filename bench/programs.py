"""Times whole programs, as people write them, against the best that PyTorch and JAX can do.

    programs.py --device gpu --jobs 15 ferrule torch jax
    programs.py --device cpu --only science,kmeans --profile 9 ferrule

ferrule runs each with no decorator. PyTorch runs it eagerly, under torch.compile, and on a GPU as a
CUDA graph of the compiled call, and counts with its fastest. JAX runs it under jit. It prints the
median milliseconds, with the first call's in brackets, and fails unless ferrule agrees with a peer.
Processes compile side by side, but only one times at once, while none compiles. The programs are in
suites/. PEER_PYTHON names another interpreter for every framework but ferrule.
"""

import argparse
import fcntl
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import peers
import suites
import yardstick
from suites.kit import Kit, Ways, open_kit
from yardstick import Timing

TIMED_MS = 200
PROGRAMS = {suite: suites.programs_of(suite) for suite in suites.NAMES}
PEER_SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}

# For each way in which a framework ran a program.
Outcome = dict[str, Timing]


def warm_up(kit: Kit, ways: Ways) -> Outcome:
    """Leaves out the ways that fail."""
    outcome = {}
    for way, run in ways.items():
        try:
            first_ms = yardstick.once(kit.framework, run)
            outcome[way] = Timing(first_ms, 0, None, kit.framework.sample(run()))
            for _ in range(3):
                yardstick.once(kit.framework, run)
        except Exception as error:
            print(f"{sys.argv[-1]} {way}: {error!r:.300}", file=sys.stderr)
    return outcome


def time_ways(kit: Kit, ways: Ways, outcome: Outcome) -> None:
    """Prints each as soon as it is known, as a later way may bring the process down."""
    for way, timing in outcome.items():
        timing.median_ms = statistics.median(yardstick.repeat(kit.framework, ways[way], TIMED_MS))
        print(json.dumps([way, asdict(timing)]), flush=True)


def run_child(options: argparse.Namespace) -> None:
    lock_path, framework, name = options.child
    program = next(suite[name] for suite in PROGRAMS.values() if name in suite)
    with Path(lock_path).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        kit = open_kit(framework, options.device, options.size == "large")
        ways = program(kit)
        outcome = warm_up(kit, ways)
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        time_ways(kit, ways, outcome)
        later = kit.later_ways({way: ways[way] for way in outcome})
        time_ways(kit, later, warm_up(kit, later))
        if options.profile and framework == "ferrule":
            profile = importlib.import_module("ferrule.profile")
            profile.enable()
            kit.framework.finish(ways[""]())
            lines = profile.table().splitlines()[: options.profile]
            print(name, *lines, sep="\n", file=sys.stderr, flush=True)
        os._exit(0)  # Or the next would be timed while this one lets go of its device.


def measure(options: argparse.Namespace, lock_path: str, framework: str, name: str) -> Outcome:
    command = [peers.interpreter(framework), __file__, *sys.argv[1:], "--child", lock_path]
    try:
        output = subprocess.run(
            [*command, framework, name],
            env=PEER_SETTINGS | peers.environment(framework),
            stdout=subprocess.PIPE,
            timeout=options.seconds,
        ).stdout
    except subprocess.TimeoutExpired as late:
        output = late.stdout or b""
    rows = (json.loads(line) for line in output.splitlines() if line.startswith(b'["'))
    return {way: Timing(**timing) for way, timing in rows}


def report(suite: str, rows: dict[str, dict[str, Outcome]]) -> list[str]:
    """Prints a suite's table, and returns its faults. The first framework is the one judged."""
    ratios: dict[str, float] = {}
    faults = []
    for name, outcomes in rows.items():
        ours, *others = outcomes.values()
        rivals = [timing for outcome in others for timing in outcome.values()]
        if not ours or (others and not rivals):
            faults.append(f"{name} did not run")
        elif rivals:
            best = min(ours.values(), key=lambda timing: timing.median_ms)
            ratios[name] = min(rival.median_ms for rival in rivals) / best.median_ms
            if not any(yardstick.agree(best, rival) for rival in rivals):
                faults.append(f"{name} agrees with no peer")
        cells = [
            f"{way or framework} {yardstick.cell(timing)}"
            for framework, outcome in outcomes.items()
            for way, timing in outcome.items()
        ]
        ratio = f"{ratios[name]:6.2f}x" if name in ratios else ""
        print(f"{name:20}{ratio:8}", " | ".join(cells))
    if ratios:
        mean, worst = (
            statistics.geometric_mean(ratios.values()),
            min(ratios, key=ratios.__getitem__),
        )
        print(
            f"{suite}: {mean:.2f}x geometric mean, worst {worst} {ratios[worst]:.2f}x", flush=True
        )
    return faults


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("frameworks", nargs="+", choices=["ferrule", "torch", "jax"])
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--only", default=",".join(PROGRAMS), help="suites or programs, with commas")
    add("--size", choices=["small", "large"], help="by default, large on a GPU only")
    add("--jobs", type=int, default=1, help="processes at once")
    add("--profile", type=int, default=0, help="lines of ferrule's profile to show")
    add("--seconds", type=int, default=300, help="the limit for one process")
    add("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.size = options.size or ("large" if options.device == "gpu" else "small")
    if options.child:
        run_child(options)
    wanted = set(options.only.split(","))
    if unknown := wanted.difference(PROGRAMS, *PROGRAMS.values()):
        parser.error(f"there is no suite or program {', '.join(sorted(unknown))}")

    faults = []
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(options.jobs) as pool:
        jobs = {
            suite: {
                name: {
                    f: pool.submit(measure, options, lock.name, f, name) for f in options.frameworks
                }
                for name in programs
                if wanted & {suite, name}
            }
            for suite, programs in PROGRAMS.items()
        }
        for suite, rows in jobs.items():
            done = {name: {f: job.result() for f, job in row.items()} for name, row in rows.items()}
            faults += report(suite, done)
    return "; ".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
