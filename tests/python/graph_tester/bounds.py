"""How far ferrule's value of a step may be from NumPy's, given how far its operands may be.

A step's rule says how errors pass through it:

    move, pick       it copies or selects values
    jump             it is not continuous, so any error leaves it unchecked
    gentle, product  one rounding, which NumPy's side repeats exactly if the operands are exact
    smooth           a function of slope and size at most 1
    sum, mean        terms are added in any order; small whole numbers add exactly
    norm, attention  softmax and rms_norm; attention
"""

import math

import numpy as np

from graph_tester.expressions import PRECISION


def largest(x):
    """The largest finite magnitude."""
    return float(np.abs(x.astype(np.float64)).max(initial=0, where=np.isfinite(x)))


def error_bound(step, operands, errors, result, evaluate):
    """The most by which ferrule's value may differ from `result`. Infinite if that is unknown."""
    if any(map(math.isinf, errors)):
        return math.inf
    bound = finite_bound(step, operands, errors, result, evaluate)
    may_overflow = largest(result) + bound > (6e4 if step.dtype == "float16" else 1e18)
    if bound and (may_overflow or not all(np.isfinite(x).all() for x in [*operands, result])):
        return math.inf
    return bound


def finite_bound(step, operands, errors, result, evaluate):
    error = max(errors, default=0.0)
    if step.rule == "jump" or step.dtype not in PRECISION:
        return math.inf if error else 0.0
    if step.rule in ("move", "pick"):
        return error
    unit = 2.0 ** (1 - PRECISION[step.dtype])
    tiny = 2.0**-24 if step.dtype == "float16" else 2.0**-100
    size = largest(result)
    if step.rule == "gentle":
        return error and sum(errors) + unit * (size + sum(errors)) + tiny
    if step.rule == "smooth":
        return error + 4 * unit
    if step.rule in ("norm", "attention") and max(map(largest, operands)) > 1e15:
        return math.inf  # Its square may overflow.
    if step.rule == "norm":
        return 4 * error * (1 + size) + (2 * unit + 2.0**-17) * (size + 0.01)
    if step.rule == "attention":
        q, k, v, *biases = map(largest, operands)
        scores = (errors[0] + unit * q) * (k + errors[1]) + errors[1] * q
        # Written out, each step rounds the scores.
        scores += sum(errors[3] + 4 * unit * (q * k + bias + 2) for bias in biases)
        return errors[2] + (v + errors[2]) * (4 * scores + 4 * unit + 2.0**-17) + tiny
    floats = [x.dtype.kind == "f" for x in operands]
    operands = [np.nan_to_num(x, posinf=0, neginf=0) for x in operands]
    plain = evaluate([np.abs(x) if f else x for x, f in zip(operands, floats, strict=True)])
    triples = zip(operands, errors, floats, strict=True)
    wide = evaluate([np.abs(x) + e if f else x for x, e, f in triples]) if error else plain
    spread, total = largest(wide - plain), largest(wide)
    if step.rule == "product":
        return error and spread + unit * total + tiny
    are_whole = not any((x > np.floor(x)).any() for x in operands if x.dtype.kind == "f")
    if step.rule == "sum" and not error and are_whole and total <= 2 ** PRECISION[step.dtype]:
        return 0.0
    if step.dtype == "float16" and total > 6e4:
        return math.inf
    if "scatter" in step.text:  # It may round after each addition.
        unit *= operands[2].size
    return spread + (2 * unit + 2.0**-15) * total + tiny
