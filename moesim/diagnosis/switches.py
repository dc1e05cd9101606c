"""The switches that a job leaves off, each with its simulated gain."""

from collections.abc import Iterator, Mapping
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
    """The least that any of the possible causes would give."""
    most_gain_s: float
    gain_by_cause_s: dict[str, float]
    peak_reserved_gib: float
    fits: bool


def switches_left_off(step: Step, faults: Mapping[str, float], is_short_of_memory: bool) -> list[Switch]:
    """The largest gain first. Overlaps and graphs are always listed, and others if they gain time or memory.

    `faults` are the sizes of those that may each be what slows the job.
    """
    job, overlaps, found = step.job, list(overlap_changes(step.job)), []
    before_s = {fault: step.with_fault(fault, size).seconds for fault, size in faults.items()}
    for title, change in _changes(job, is_short_of_memory):
        if not (plan := switched_plan(job, **change)):
            continue
        try:
            changed = Step(Job(job.setup, plan, job.shared))
            if not (gains(changed, step) or change in overlaps):
                continue
        except InputError:  # a placement or a trace was made for the plan as it is
            continue
        by_cause_s = {
            fault: before_s[fault] - changed.with_fault(fault, size).seconds for fault, size in faults.items()
        }
        gains_s = list(by_cause_s.values()) or [step.seconds - changed.seconds]
        ((name, value),) = change.items()
        setting = f"plan.{name}={units.setting(value)}"
        found.append(
            Switch(title, setting, min(gains_s), max(gains_s), by_cause_s, changed.peak_reserved_gib, changed.fits)
        )
    return sorted(found, key=lambda switch: -switch.gain_s - switch.most_gain_s)


def _changes(job: Job, is_short_of_memory: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    plan = job.plan
    yield from switch_changes(plan)
    changes = [*overlap_changes(job), *({"dispatcher": name} for name in _FUSED_DISPATCHERS if plan.ep > 1)]
    if is_short_of_memory:
        changes += [{"micro_batch": max(plan.micro_batch // 2, 1)}, {"recompute": ("full",)}]
    for change in changes:
        yield from ((f"{name}={units.setting(value)}", change) for name, value in change.items())
