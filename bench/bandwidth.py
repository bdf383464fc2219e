"""How near the yardstick's memory-bound rows come to the bandwidth of a copy.

    bandwidth.py --device cpu|gpu [--skew 1]

A row must move its inputs and its result once. The copy is ferrule's negation of an array. All
times are from the call to the finished result.
"""

import argparse

import frameworks
import workloads
from frameworks import Array, Dtype, Shape
from yardstick import measure

ROWS = ("add", "gelu", "softmax", "layer_norm", "sum_rows", "sum_columns", "transpose", "cumsum")


class Counting(frameworks.Mlx):
    input_bytes = 0

    def randn(self, shape: Shape, dtype: Dtype, scale: float = 1.0) -> Array:
        x = super().randn(shape, dtype, scale)
        self.input_bytes += x.nbytes
        return x

    def bytes_per_second(self, run: workloads.Timed) -> float:
        """Of a call on the inputs that were made since the last one."""
        moved: int = self.input_bytes + run().nbytes
        self.input_bytes = 0
        return moved / measure(self, run).median_ms * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--skew", type=int, default=0)
    options = parser.parse_args()
    framework = Counting("ferrule", options.device)
    suite = workloads.Workloads(framework, options.device == "gpu", options.skew)
    copy = framework.bytes_per_second(
        framework.randn((suite.rows, suite.columns), suite.single).__neg__
    )
    print(f"{'copy':12}{copy / 1e9:8.1f} GB/s")
    for row in ROWS:
        print(f"{row:12}{framework.bytes_per_second(getattr(suite, row)()) / copy:8.0%}")


if __name__ == "__main__":
    main()
