"""Runs the functions `check_...` of the collectives and the layers, with the group of all ranks."""

import argparse

import collectives
import layers

import ferrule.core as mx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="any")
parser.add_argument("--share", nargs=2, type=int, default=(0, 1), help="I of N jobs, from 0")
options = parser.parse_args()

world = mx.distributed.init(strict=True, backend=options.backend)
members = [*vars(collectives).items(), *vars(layers).items()]
checks = [function for name, function in members if name.startswith("check_")]
checks = checks[options.share[0] :: options.share[1]]
for check in checks:
    check(world)
if mx.distributed.all_sum(1).item() == world.size() and world.rank() == 0:
    print(f"{len(checks)} checks passed on {mx.default_device().type.name}: {world}")
