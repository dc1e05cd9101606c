"""Plain words about a placement: what it gains, or why there is nothing to gain."""

from typing import TYPE_CHECKING

from moesim.base import units
from moesim.routing.spec import Routing

if TYPE_CHECKING:
    from moesim.placement.scoring import Score
    from moesim.train.job import Job

LEAST_GAIN = 1e-3
FLATTERING = "The scores come from the fitted data, so they flatter. Give another trace as the test."
LEFT_OUT = "The redundant experts cost more time or memory than they save, and are left out. Try with fewer."


def name_of(routing: Routing) -> str:
    return routing.trace.name if routing.trace else f"{routing.policy} routing"


def nothing_to_gain(kept: str, routing: Routing, ep: int, lasting: bool, padded: bool = False) -> str:
    if lasting:
        why = "no other that was tried is faster on this routing, short of running out of memory."
    elif ep == 1:
        why = "with ep = 1, every GPU holds every expert."
    elif padded:
        why = "every expert is padded to the same capacity."
    else:
        why = f"{name_of(routing)} has no expert that stays busier than the others. Set routing to a trace."
    return f"There is nothing to gain, so the {kept} placement is kept: {why}"


def worse_than(kept: str, why: str, objective: str) -> str:
    if objective != "time":
        return f"This is the most even placement, as asked, but it {why}. The time objective seeks the fastest."
    return f"Keep the {kept} placement: on this routing the new one {why}."


def is_worse(before: "Score", after: "Score") -> bool:
    return after.step_time_s >= (1 + LEAST_GAIN) * before.step_time_s or (before.fits and not after.fits)


def verdict_of(before: "Score", after: "Score", unchanged: bool, lasting: bool, job: "Job", objective: str) -> str:
    gain = 1 - after.step_time_s / before.step_time_s
    if unchanged:
        return nothing_to_gain(before.placement, job.routing, job.plan.ep, lasting, bool(job.padded_rows))
    if is_worse(before, after):
        why = "does not fit in memory" if before.fits and not after.fits else f"makes a step {-gain:.1%} longer"
        return worse_than(before.placement, why, objective)
    if gain < LEAST_GAIN:
        return "The step does not get shorter: something other than the placement sets its pace."
    return (
        f"A step gets {gain:.1%} shorter than with the {before.placement} placement, from "
        f"{units.seconds(before.step_time_s)} to {units.seconds(after.step_time_s)}."
    )


def notes_of(job: "Job", slots_left_out: int, scored_on_fitted: bool) -> list[str]:
    notes = []
    if scored_on_fitted and job.routing.trace:
        notes.append(FLATTERING)
    if slots_left_out > 0:
        notes.append(LEFT_OUT)
    if not job.setup.plan.names_a_degree:
        plan = job.plan
        notes.append(f"The scenario names no degree. Name tp: {plan.tp}, pp: {plan.pp} and ep: {plan.ep} to keep them.")
    return notes
