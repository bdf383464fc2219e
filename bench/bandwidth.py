"""How near the yardstick's memory-bound rows come to the bandwidth of a copy.

    bandwidth.py --device cpu|gpu [--skew 1]

A row must move its inputs and its result once. The copy is ferrule's negation of an array, and
takes turns with each row, as the bandwidth of a shared processor drifts. All times are from the
call to the finished result.
"""

import argparse
import statistics
from collections.abc import Callable

import frameworks
import workloads
from frameworks import Array, Dtype, Shape
from yardstick import ROW_MS, repeat

ROWS = ("add", "gelu", "softmax", "layer_norm", "sum_rows", "sum_columns", "transpose", "cumsum")
TURNS = 8


class Counting(frameworks.Mlx):
    input_bytes = 0

    def randn(self, shape: Shape, dtype: Dtype, scale: float = 1.0) -> Array:
        x = super().randn(shape, dtype, scale)
        self.input_bytes += x.nbytes
        return x

    def meter(self, run: workloads.Timed) -> Callable[[], float]:
        """It gives the bytes a second of a call on the inputs that were made since the last one."""
        moved: int = self.input_bytes + run().nbytes
        self.input_bytes = 0
        return lambda: moved / statistics.median(repeat(self, run, ROW_MS / TURNS)) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--skew", type=int, default=0)
    options = parser.parse_args()
    framework = Counting("ferrule", options.device)
    suite = workloads.Workloads(framework, options.device == "gpu", options.skew)
    copy = framework.meter(framework.randn((suite.rows, suite.columns), suite.single).__neg__)
    copies = []
    for row in ROWS:
        own = framework.meter(getattr(suite, row)())
        turns = [(own(), copy()) for _ in range(TURNS)]
        copies += [copied for _, copied in turns]
        print(f"{row:12}{statistics.median(moved / copied for moved, copied in turns):8.0%}")
    print(f"{'copy':12}{statistics.median(copies) / 1e9:8.1f} GB/s")


if __name__ == "__main__":
    main()
