"""Plain words about a placement: what it gains, or why there is nothing to gain."""

from moesim.base import units
from moesim.placement.scoring import Score
from moesim.routing.spec import Routing
from moesim.train.job import Job

LEAST_GAIN = 1e-3


def name_of(routing: Routing) -> str:
    return routing.trace.name if routing.trace else f"{routing.policy} routing"


def is_worse(before: Score, after: Score) -> bool:
    return after.step_time_s >= (1 + LEAST_GAIN) * before.step_time_s or (before.fits and not after.fits)


def verdict_of(before: Score, after: Score, unchanged: bool, lasting: bool, job: Job, objective: str) -> str:
    gain = 1 - after.step_time_s / before.step_time_s
    if unchanged:
        if lasting:
            why = "no other that was tried is faster on this routing, short of running out of memory."
        elif job.plan.ep == 1:
            why = "with ep = 1, every GPU holds every expert."
        elif job.padded_rows:
            why = "every expert is padded to the same capacity."
        else:
            why = f"{name_of(job.routing)} has no expert that stays busier than the others. Set routing to a trace."
        return f"There is nothing to gain, so the {before.placement} placement is kept: {why}"
    if is_worse(before, after):
        why = "does not fit in memory" if before.fits and not after.fits else f"makes a step {-gain:.1%} longer"
        if objective != "time":
            return f"This is the most even placement, as asked, but it {why}. The time objective seeks the fastest."
        return f"Keep the {before.placement} placement: on this routing the new one {why}."
    if gain < LEAST_GAIN:
        return "The step does not get shorter: something other than the placement sets its pace."
    return (
        f"A step gets {gain:.1%} shorter than with the {before.placement} placement, from "
        f"{units.seconds(before.step_time_s)} to {units.seconds(after.step_time_s)}."
    )


def notes_of(job: Job, slots_left_out: int, scored_on_fitted: bool) -> list[str]:
    notes = []
    if scored_on_fitted and job.routing.trace:
        notes.append("The scores come from the fitted data, so they flatter. Give another trace as the test.")
    if slots_left_out > 0:
        notes.append("The redundant experts cost more time or memory than they save, and are left out. Try with fewer.")
    if not job.setup.plan.names_a_degree:
        plan = job.plan
        notes.append(f"The scenario names no degree. Name tp: {plan.tp}, pp: {plan.pp} and ep: {plan.ep} to keep them.")
    return notes
