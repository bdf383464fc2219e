"""Times making one node from Python, and importing the package, in ferrule and in MLX.

A node's time includes freeing it. Each figure is the least of several tries.
"""

import importlib
import subprocess
import sys
import timeit

MODULES = ("ferrule.core", "mlx.core")
CALLS = ("x + x", "x * 2.0", "mx.exp(x)", "x @ x", "x.sum(-1)", "x.reshape(64)", "x.T", "x[2:5]")
COUNT = 20_000


def node_nanoseconds(module: str, call: str) -> float:
    mx = importlib.import_module(module)
    x = mx.ones((8, 8))
    mx.eval(x)
    return min(timeit.repeat(call, globals={"mx": mx, "x": x}, number=COUNT)) / COUNT * 1e9


def import_milliseconds(module: str) -> float:
    code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return 1e3 * min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main() -> None:
    print(f"{'':20}{'ferrule':>10}{'mlx':>10}{'ratio':>10}")
    rows = {f"{call}, ns": [node_nanoseconds(each, call) for each in MODULES] for call in CALLS}
    rows["import, ms"] = [import_milliseconds(each) for each in MODULES]
    for name, (ours, theirs) in rows.items():
        print(f"{name:20}{ours:10.0f}{theirs:10.0f}{ours / theirs:10.2f}")


if __name__ == "__main__":
    main()
