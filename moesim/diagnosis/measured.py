"""The measured step and memory, from whichever inputs tell them."""

from dataclasses import dataclass, field
from math import isfinite

from moesim.base import units
from moesim.base.errors import InputError
from moesim.diagnosis.inputs import Inputs
from moesim.interop.profiles import Profile

STEP_TIMES_S = (1e-4, 1e5)
AGREEING_RATIO = 1.1
LEAST_SHARE_OF_STEP = 0.05  # a shorter profile says nothing of the rest of the step
WHOLE_STEP_RATIO = 2.0  # beyond it, the marks in a profile are not those of training steps


@dataclass(frozen=True)
class Measured:
    step_time_s: float | None = None
    step_time_from: str | None = None
    """`step`, `log` or `profile`: the first of these that is given."""
    step_time_spread_s: float | None = None
    peak_allocated_gib: float | None = None
    peak_reserved_gib: float | None = None
    allocator_retries: int | None = None
    timers_s: dict[str, float] = field(default_factory=dict)
    """Megatron's, by name."""


def require_step_time(step_time_s: float | None) -> None:
    least_s, most_s = STEP_TIMES_S
    if step_time_s is not None and not (isfinite(step_time_s) and least_s <= step_time_s <= most_s):
        raise InputError(f"step = {step_time_s:g}. Give the seconds of one step, from {least_s:g} to {most_s:,.0f}.")


def measured_of(inputs: Inputs, step_time_s: float | None) -> Measured:
    log, profile = inputs.log, inputs.profile
    told = {"step": step_time_s, "log": log and log.step_time_s, "profile": profile and profile.step_time_s}
    source, seconds = next(((source, seconds) for source, seconds in told.items() if seconds), (None, None))
    if not log:
        return Measured(seconds, source)
    spread_s = log.step_time_spread_s if source == "log" else None
    memory = log.peak_allocated_gib, log.peak_reserved_gib, log.allocator_retries
    return Measured(seconds, source, spread_s, *memory, log.timers_s)


def steps_in(profile: Profile, step_time_s: float | None) -> tuple[float | None, list[str]]:
    """How many steps the profile covers, if that can be told; and what the user should know about it."""
    own_s = profile.step_time_s
    if not step_time_s:
        return None, ["the profile marks no steps, so its seconds are those of its whole span"]
    if profile.marked_s < LEAST_SHARE_OF_STEP * step_time_s:
        return None, [
            f"the profile covers only {units.seconds(profile.marked_s)} of a step of {units.seconds(step_time_s)}, "
            "so it is shown as it is, and is no evidence"
        ]
    if not own_s or own_s * WHOLE_STEP_RATIO < step_time_s:
        steps = profile.marked_s / step_time_s
        return steps, [
            f"the profile marks no whole steps, and is taken to cover {steps:.3g} of {units.seconds(step_time_s)}"
        ]
    if max(own_s, step_time_s) < AGREEING_RATIO * min(own_s, step_time_s):
        return profile.first.step_count, []
    return profile.first.step_count, [
        f"a profiled step takes {units.seconds(own_s)} and a usual one {units.seconds(step_time_s)}. The parts are "
        "those of the profiled step" + (", in which the profiler itself slows the host" if own_s > step_time_s else "")
    ]
