"""The values that a list offers, each of which is accepted when it is picked."""

from typing import Any, get_args

from moesim.base.errors import InputError
from moesim.dashboard.editor import AnyEditor
from moesim.dashboard.limits import check_size
from moesim.dashboard.visit import Visit, choices_of
from moesim.hardware.topology import NAMED_ALLOCATIONS
from moesim.routing.placement import resolve_placement
from moesim.scenario.overrides import apply_changes
from moesim.search.switches import switched_plan
from moesim.software.frameworks import FRAMEWORKS
from moesim.train.plan.choices import DEGREES
from moesim.train.plan.fields import SWITCHES

_SET_THE_SIZE = (*DEGREES, "vp", "micro_batch", "schedule")


def plan_values(visit: Visit, name: str) -> list[Any] | None:
    """None for a field that is typed. Of a software switch, only those that the framework runs with this plan."""
    plan = visit.plan
    if not (legal := choices_of(visit.scenario).legal_values(plan, name)):
        return legal
    if name in _SET_THE_SIZE:
        return [value for value in legal if _can_be_simulated(visit, name, value)]
    if name in SWITCHES and name != "unfused" and visit.result and not visit.error:
        return [value for value in legal if switched_plan(visit.result.step.job, **{name: value})]
    if name in ("offload", "base_weights", "optimizer"):
        runs = FRAMEWORKS[plan.framework].runs
        has = runs.offload if name == "offload" else runs.switches.get(name, legal)
        return [value for value in legal if value in has]
    return legal


def _can_be_simulated(visit: Visit, name: str, value: Any) -> bool:
    """Within the dashboard's limits, and with the scenario's placement."""
    scenario = visit.scenario
    if not (plan := choices_of(scenario).with_value(visit.plan, name, value)):
        return False
    try:
        check_size(scenario.with_plan(plan))
        if scenario.model.experts and "ep" in plan.model_fields_set and plan.ep != visit.plan.ep:
            resolve_placement(scenario.placement, scenario.model, plan.ep)
    except InputError:
        return False
    return True


def choose(visit: Visit, name: str, value: Any) -> None:
    """One of `plan_values`, or several. A name that stands alone, as `full` does, replaces the others or gives way."""
    if isinstance(value, list):
        try:
            visit.plan.replace(**{name: value})
        except InputError:
            value = value[-1:]
    visit.choose(name, value)


def record_values(visit: AnyEditor, section: str, name: str) -> list[Any] | None:
    """Of a field of the model, the topology, the routing, the budget or the workload. None for one that is typed."""
    record = getattr(visit.scenario, section)
    value = getattr(record, name)
    candidates: tuple[Any, ...]
    if isinstance(value, bool):
        candidates = (False, True)
    elif isinstance(value, str):
        candidates = NAMED_ALLOCATIONS if name == "allocation" else get_args(type(record).model_fields[name].annotation)
    else:
        return None
    return [each for each in candidates if each == value or _loads(visit, f"{section}.{name}", each)]


def _loads(visit: AnyEditor, field: str, value: Any) -> bool:
    try:
        visit.read(apply_changes(visit.scenario.document, {field: value}))
    except InputError:
        return False
    return True


def set_field(visit: AnyEditor, field: str, value: Any) -> None:
    """The plan gives way to a value from a list. To a typed one it does not, as that may be a slip."""
    if value in (record_values(visit, *field.split(".")) or ()):
        with visit.attempt(field):
            visit.change_and_repair(field, {field: value})
    elif (field, value) == ("budget.spare_nodes", None):
        visit.change(field, {field: None, "budget.repair_hours": None})
    else:
        visit.change(field, {field: value})
