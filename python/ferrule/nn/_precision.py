"""Formulas of 16-bit floats, computed in float32 and rounded once. The casts fuse with them."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import ferrule.core as mx

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")
_NARROW = frozenset({mx.float16, mx.bfloat16})


def is_narrow(x: object) -> bool:
    """Whether it is an array of 16-bit floats."""
    return isinstance(x, mx.array) and x.dtype in _NARROW


def widened(x: _Value) -> _Value:
    """16-bit floats as float32, and anything else as it is.

    Widen an array once for all its uses, so that their gradients add up before they are rounded.
    """
    return cast(Any, x).astype(mx.float32) if is_narrow(x) else x


def inexact(x: mx.array) -> mx.array:
    """Integers and bools as float32, in which they do not wrap, and anything else as it is."""
    is_exact = isinstance(x, mx.array) and not mx.issubdtype(x.dtype, mx.inexact)
    return x.astype(mx.float32) if is_exact else x


def rounded_like(result: mx.array, *operands: object) -> mx.array:
    """`result` in the dtype that the operands promote to, if that has 16 bits."""
    arrays = [x for x in operands if isinstance(x, mx.array)]
    dtype = arrays[0].dtype if len(arrays) == 1 else mx.result_type(*arrays)
    return result.astype(dtype) if dtype in _NARROW else result


def rounded_once(function: Callable[_Arguments, mx.array]) -> Callable[_Arguments, mx.array]:
    """The function gets its arguments widened, and its result is rounded to their dtype."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> mx.array:
        operands = (*args, *kwargs.values())
        if not any(map(is_narrow, operands)):
            return function(*args, **kwargs)
        named = {name: widened(value) for name, value in kwargs.items()}
        return rounded_like(function(*map(widened, args), **named), *operands)

    return run


def rematerialized(function: Callable[_Arguments, mx.array]) -> Callable[_Arguments, mx.array]:
    """`rounded_once`, for a formula of several large arrays: its gradient computes it again.

    A formula of one array gets that unasked. Of several, its float32 values would be stored.
    """
    rounded: Callable[..., mx.array] = rounded_once(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> mx.array:
        return cast(mx.array, mx.checkpoint(rounded)(*args, **kwargs))

    return run
