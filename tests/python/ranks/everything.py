"""Runs the checks of the collectives and of the layers: everything.py [BACKEND]."""

import sys

import collectives
import layers
from checking import run_checks

run_checks(collectives, layers, backend=sys.argv[1] if sys.argv[1:] else "any")
