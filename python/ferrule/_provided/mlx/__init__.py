"""Gives its place to ferrule. `ferrule provide-mlx` installs it, and its `--undo` removes it."""

import sys

import ferrule

del sys.modules[__name__]
ferrule.stand_in_for_mlx()
sys.modules[__name__] = ferrule
