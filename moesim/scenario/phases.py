"""A scenario's phases and its batch ramp, each as a scenario of its own."""

from dataclasses import replace

from moesim.base.errors import InputError
from moesim.scenario.scenario import Scenario, errors_within
from moesim.train.plan.fields import Plan

MAX_RAMP_BATCHES = 128
_ONE_PLAN = {"budget.ramp": None, "budget.phases": None}


def phases_of(scenario: Scenario) -> dict[str, Scenario]:
    """By the field that holds each. Without phases the whole run is one, which no field holds."""
    budget = scenario.budget
    if not budget.phases:
        return {"": replace(scenario, name="training", budget=budget.model_copy(update={"ramp": None}))}
    found = {}
    for at, (phase, tokens) in enumerate(zip(budget.phases, budget.phase_tokens(scenario.train_tokens), strict=True)):
        with errors_within(where := f"budget.phases.{at}"):
            changed = scenario.override(phase.changes | _ONE_PLAN)
        found[where] = replace(changed, name=phase.name or f"phase {at}", train_tokens=tokens)
    return found


def ramp_of(scenario: Scenario, first: Scenario, resolved: Plan) -> list[Scenario]:
    """The start of the `first` phase: equal tokens at each batch, as in Megatron, with that phase's own degrees."""
    if not (ramp := scenario.budget.ramp):
        return []
    batches = range(ramp.start_batch, resolved.global_batch, ramp.increment or ramp.start_batch)
    if not batches:
        raise InputError(f"start_batch must be under the plan's global_batch of {resolved.global_batch:,}. Lower it.")
    if len(batches) > MAX_RAMP_BATCHES:
        raise InputError(f"{len(batches):,} batch sizes are over the limit of {MAX_RAMP_BATCHES}. Raise increment.")
    if ramp.tokens >= first.train_tokens:
        raise InputError(f"it must end within the first {first.train_tokens:g} tokens. Lower its tokens.")
    plan = first.plan.replace(tp=resolved.tp, pp=resolved.pp, schedule=resolved.schedule)
    stage = replace(first, train_tokens=ramp.tokens / len(batches))
    return [replace(stage.with_plan(plan.replace(global_batch=size)), name=f"ramp at {size:,}") for size in batches]
