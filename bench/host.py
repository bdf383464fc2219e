"""Times making one node from Python, and importing the package, in ferrule and in MLX.

A node's time includes freeing it. Each figure is the least of several tries, taken in turn.
"""

import importlib
import subprocess
import sys
import timeit

MODULES = ("ferrule.core", "mlx.core")
CALLS = ("x + x", "x * 2.0", "mx.exp(x)", "x @ x", "x.sum(-1)", "x.reshape(64)", "x.T", "x[2:5]")
COUNT = 5_000


def node_nanoseconds(call: str) -> list[float]:
    timers = []
    for mx in map(importlib.import_module, MODULES):
        x = mx.ones((8, 8))
        mx.eval(x)
        timers.append(timeit.Timer(call, globals={"mx": mx, "x": x}))
    tries = [[timer.timeit(COUNT) for timer in timers] for _ in range(20)]
    return [min(seconds) / COUNT * 1e9 for seconds in zip(*tries, strict=True)]


def import_milliseconds(module: str) -> float:
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return 1e3 * min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main() -> None:
    print(f"{'':20}{'ferrule':>10}{'mlx':>10}{'ratio':>10}")
    rows = {f"{call}, ns": node_nanoseconds(call) for call in CALLS}
    rows["import, ms"] = [import_milliseconds(each) for each in MODULES]
    for name, (ours, theirs) in rows.items():
        print(f"{name:20}{ours:10.0f}{theirs:10.0f}{ours / theirs:10.2f}")


if __name__ == "__main__":
    main()
