"""The switches that a job leaves off, each with its simulated gain."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from moesim.base import units
from moesim.base.errors import InputError
from moesim.search.switches import gains, overlap_changes, switch_changes, switched_plan
from moesim.train.job import Job
from moesim.train.step import Step

_FUSED_DISPATCHERS = ("deepep", "hybridep")


@dataclass(frozen=True)
class Switch:
    name: str
    setting: str
    """As `--set` takes it."""
    gain_s: float
    step_time_s: float
    peak_reserved_gib: float
    fits: bool


def switches_left_off(step: Step) -> list[Switch]:
    """The largest gain first. Overlaps and graphs are always listed, and others if they gain time or memory."""
    job, overlaps, found = step.job, list(overlap_changes(step.job)), []
    for title, change in _changes(job):
        ((name, value),) = change.items()
        if not (plan := switched_plan(job, **change)):
            continue
        try:
            changed = Step(Job(job.setup, plan, job.shared))
            is_listed = gains(changed, step) or change in overlaps
        except InputError:  # a placement or a trace was made for the plan as it is
            continue
        if is_listed:
            setting, gain_s = f"plan.{name}={units.setting(value)}", step.seconds - changed.seconds
            found.append(Switch(title, setting, gain_s, changed.seconds, changed.peak_reserved_gib, changed.fits))
    return sorted(found, key=lambda switch: -switch.gain_s)


def _changes(job: Job) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from switch_changes(job.plan)
    dispatchers = [{"dispatcher": name} for name in _FUSED_DISPATCHERS if job.plan.ep > 1]
    for change in (*overlap_changes(job), *dispatchers):
        yield from ((f"{name}={units.setting(value)}", change) for name, value in change.items())
