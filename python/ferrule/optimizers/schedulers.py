"""Schedules: functions from the number of steps taken to a value, such as a learning rate."""

import math
from collections.abc import Callable, Sequence

import ferrule.core as mx

Step = int | mx.array
Schedule = Callable[[Step], mx.array]


def _require_steps(schedule: str, name: str, steps: int) -> None:
    if steps < 1:
        raise ValueError(f"{schedule}: {name} is {steps}, but must be at least 1.")


def _progress(step: Step, steps: int) -> mx.array:
    return mx.minimum(step, steps) / steps


def exponential_decay(init: float, decay_rate: float) -> Schedule:
    """`init`, multiplied by `decay_rate` at every step."""
    return step_decay(init, decay_rate, 1)


def step_decay(init: float, decay_rate: float, step_size: int) -> Schedule:
    """`init`, multiplied by `decay_rate` after every `step_size` steps."""
    _require_steps("step_decay", "step_size", step_size)
    if 0.99 < decay_rate < 1.01:  # float32 would round away much of its distance from 1.
        return lambda step: init * mx.exp(mx.multiply(step // step_size, math.log(decay_rate)))
    return lambda step: init * mx.power(float(decay_rate), step // step_size)


def cosine_decay(init: float, decay_steps: int, end: float = 0.0) -> Schedule:
    """From `init` to `end` along half a cosine wave, and then `end`."""
    _require_steps("cosine_decay", "decay_steps", decay_steps)
    return lambda step: (
        end + (init - end) * 0.5 * (1 + mx.cos(math.pi * _progress(step, decay_steps)))
    )


def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """From `init` to `end` along a line, and then `end`."""
    _require_steps("linear_schedule", "steps", steps)
    return lambda step: init + (end - init) * _progress(step, steps)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Each schedule from its boundary on, counting its steps from there."""
    if len(schedules) != len(boundaries) + 1:
        raise ValueError(
            f"join_schedules: {len(boundaries)} boundaries need {len(boundaries) + 1} schedules, "
            f"but there are {len(schedules)}."
        )

    def joined(step: Step) -> mx.array:
        value = schedules[0](step)
        for boundary, schedule in zip(boundaries, schedules[1:], strict=True):
            since = mx.maximum(step, boundary) - boundary  # The step is unsigned.
            value = mx.where(step < boundary, value, schedule(since))
        return value

    return joined
