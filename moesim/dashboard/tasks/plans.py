"""Searches, sweeps and the usual changes of a training scenario."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from moesim.base.errors import InputError
from moesim.dashboard.limits import check_sweep
from moesim.dashboard.tasks.task import Context, Task
from moesim.routing.placement import count_slots
from moesim.scenario.scenario import Scenario
from moesim.search.plans import HEADROOM, reopened, search_plans
from moesim.search.ranking import RankedPlan, Search
from moesim.search.space import SEARCHED, held_degrees
from moesim.search.sweeps import Sweep, parse_axes, sweep
from moesim.search.what_if import WhatIf, what_if
from moesim.train.plan.defaults import complete_plan

MAX_HEADROOM = 0.9
CHOSEN = (*SEARCHED, "dispatcher_sms")


def _searched(names: tuple[str, ...]) -> tuple[str, ...]:
    if unknown := set(names) - set(SEARCHED):
        raise InputError(f"{min(unknown)} is not a field that a search chooses. Leave it out.")
    return names


SearchedFields = Annotated[tuple[str, ...], AfterValidator(_searched)]


def _without(document: Mapping[str, Any], fields: set[str]) -> dict[str, Any]:
    return {**document, "plan": {name: value for name, value in document.get("plan", {}).items() if name not in fields}}


class SearchPlans(Task):
    title = "search"
    held: SearchedFields = ()
    also: SearchedFields = ()
    headroom: float = Field(HEADROOM, ge=0, le=MAX_HEADROOM)
    any_framework: bool = False
    full_front: bool = False
    exhaustive: bool = False
    keep_switches: bool = False

    def depends_on(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        return _without(document, set(SEARCHED if self.held else CHOSEN) - set(self.held))

    def run(self, scenario: Scenario, context: Context) -> Search:
        plan, model = scenario.plan, scenario.model
        with suppress(InputError):  # an illegal plan is as good a start as any
            plan = complete_plan(plan, model, scenario.topology, scenario.gpus, count_slots(scenario.placement, model))
        start = scenario.with_plan(scenario.plan.replace(**{name: getattr(plan, name) for name in self.held}))
        # By name, a degree is searched under any framework.
        optional = held_degrees(reopened(scenario, "all"))
        unasked = {name for name in optional if name not in self.also and getattr(plan, name) == 1}
        reopen = [name for name in SEARCHED if name not in {*self.held, *unasked}] + ([] if self.held else ["all"])
        return search_plans(
            reopened(start, unasked - set(self.held)) if self.held else start,
            reopen=reopen,
            progress=context.progress,
            best_so_far=context.say,
            **self.model_dump(exclude={"held", "also"}),
        )


class BestToLaunch(Task):
    title = "search for a plan to launch"
    framework: str

    def depends_on(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        return _without(document, {*CHOSEN, "framework"})

    def run(self, scenario: Scenario, context: Context) -> RankedPlan:
        start = scenario.override({"plan.framework": self.framework, "placement": "contiguous"})
        return search_plans(start, top=1, reopen="all", progress=context.progress, best_so_far=context.say).best


class RunSweep(Task):
    title = "sweep"
    vary: tuple[str, ...] = Field(max_length=2)
    """As `plan.ep=8, 16`."""

    def run(self, scenario: Scenario, context: Context) -> Sweep:
        for field, _, values in (each.partition("=") for each in self.vary):
            if not values.strip():
                raise InputError(f"there are no values for {field}. Type some, with commas between them.")
        try:
            axes = parse_axes(self.vary)
        except InputError as error:
            raise InputError(str(error).replace("--vary", "the values of")) from None
        check_sweep(scenario, axes)
        return sweep(scenario, axes, workers=1, progress=context.progress)


class TryChanges(Task):
    title = "trial of changes"
    is_saved = False

    def run(self, scenario: Scenario, context: Context) -> WhatIf:
        return what_if(scenario, progress=context.progress)


def with_choices(document: Mapping[str, Any], searched: Scenario, found: Scenario) -> dict[str, Any]:
    """`document` with what a search of `searched` chose or had to change, and with nothing else of either."""
    before, after = searched.plan.given(), found.plan.given()
    chosen = {name for name in before | after if before.get(name) != after.get(name)} | set(CHOSEN)
    changed = _without(document, chosen)
    changed["plan"] |= {name: value for name, value in after.items() if name in chosen}
    others = [key for key in ("gpus", "placement") if getattr(found, key) != getattr(searched, key)]
    return changed | {key: getattr(found, key) for key in others}
