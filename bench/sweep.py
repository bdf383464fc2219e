"""Times common ops one at a time against eager PyTorch, at an ordinary and an awkward size.

    sweep.py --device gpu [--only sort,topk]

Times are wall clock from the call to the finished result. The two sides take turns for some
rounds, and each keeps its lowest median. They get the same inputs, and their results must agree.
It fails if an op takes more than --limit times PyTorch's time.
PEER_PYTHON names another interpreter for PyTorch.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import frameworks
import peers
import yardstick
from sweep_ops import OPS, UNCOMPARED, Operands

SIZES = {"cpu": ((1024, 1024), (1021, 1031)), "gpu": ((4096, 4096), (4093, 4099))}
Timings = dict[tuple[str, int], yardstick.Timing]


def measure(name: str, device: str, only: list[str]) -> Iterator[tuple[str, int, yardstick.Timing]]:
    framework = frameworks.open_framework(name, device)
    for size, shape in enumerate(SIZES[device]):
        operands = Operands(framework, shape, name == "torch")
        for row in only:
            op = OPS[row][name == "torch"]
            yield row, size, yardstick.measure(framework, partial(op, framework.xp, operands))


def run_framework(name: str, options: argparse.Namespace) -> Timings:
    command = [peers.interpreter(name), __file__, "--child", name, "--device", options.device]
    command += ["--only", ",".join(options.only)]
    output = subprocess.check_output(command, env=peers.environment(name))
    return {(row, size): yardstick.Timing(**found) for row, size, found in json.loads(output)}


def report(ours: Timings, theirs: Timings, options: argparse.Namespace) -> str | None:
    print(
        f"{'ms':20}"
        + "".join(f"{shape!s:>14}{'PyTorch':>9}{'ratio':>7}" for shape in SIZES[options.device])
    )
    faults = []
    for row in options.only:
        line = f"{row:20}"
        for size in range(2):
            mine, peer = ours[row, size], theirs[row, size]
            ratio = mine.median_ms / peer.median_ms
            line += f"{mine.median_ms:14.3f}{peer.median_ms:9.3f}{ratio:7.2f}"
            if row not in UNCOMPARED and not yardstick.agree(mine, peer):
                faults.append(f"{row} differs")
            elif ratio > options.limit:
                faults.append(f"{row} takes {ratio:.2f} times as long")
        print(line)
    return "; ".join(faults) or None


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(OPS))
    parser.add_argument("--limit", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.only) - set(OPS):
        return f"{sorted(unknown)}: not in {', '.join(OPS)}"
    if options.child:
        rows = measure(options.child, options.device, options.only)
        print(json.dumps([(row, size, asdict(timing)) for row, size, timing in rows]))
        return None
    sides: dict[str, Timings] = {"ferrule": {}, "torch": {}}
    for _ in range(options.rounds):
        for name, best in sides.items():
            for key, timing in run_framework(name, options).items():
                best[key] = min(timing, best.get(key, timing), key=lambda found: found.median_ms)
    return report(sides["ferrule"], sides["torch"], options)


if __name__ == "__main__":
    sys.exit(main())
