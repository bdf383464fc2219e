"""Runs many random graphs in ferrule and in NumPy, and compares them.

    PYTHONPATH=tests/python python -m graph_tester --seed 1000 --count 20000 --processes 8
    PYTHONPATH=tests/python python -m graph_tester --seed 17 --count 1 --modes limit --show

The exit status is 1 after a mismatch, an unexpected error, a leak, a peak above the limit, a crash
or a hang.
"""

import argparse
import math
import multiprocessing
import sys

from graph_tester.modes import MODES
from graph_tester.runner import MOST_ELEMENTS, TURNS, run_share


def parse_arguments():
    parser = argparse.ArgumentParser(
        "graph_tester", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--seed", type=int, default=0, help="the first graph (%(default)s)")
    add("--count", type=int, default=100, help="how many graphs (%(default)s)")
    add("--seconds", type=float, default=math.inf, help="start no graph after this long")
    add("--processes", type=int, default=1, help="share the graphs among so many (%(default)s)")
    add("--modes", nargs="+", choices=MODES, default=list(MODES), help="by default all")
    add("--sizes", type=int, default=TURNS, help="runs of a graph in each mode (%(default)s)")
    add("--elements", type=int, default=MOST_ELEMENTS, help="the most in an array (%(default)s)")
    add("--show", action="store_true", help="print each graph before it runs")
    add("--quiet", action="store_true", help="do not print the graphs that fail")
    options = parser.parse_args()
    if options.seed < 0 or options.processes < 1:
        parser.error("--seed must be at least 0, and --processes at least 1")
    return options


def main():
    options = parse_arguments()
    context = multiprocessing.get_context("spawn")  # A GPU's driver does not survive a fork.
    seeds, workers = range(options.seed, options.seed + options.count), []
    for place in range(options.processes):
        share, current_seed = seeds[place :: options.processes], context.RawValue("q", -1)
        process = context.Process(target=run_share, args=(share, options, current_seed))
        process.start()
        workers.append((process, current_seed))
    for process, current_seed in workers:
        process.join()
        if current_seed.value >= 0:
            print(f"FAIL seed {current_seed.value}: the process ended with {process.exitcode}")
    return 1 if any(process.exitcode for process, _ in workers) else 0


if __name__ == "__main__":
    sys.exit(main())
