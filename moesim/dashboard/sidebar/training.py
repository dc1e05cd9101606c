"""What becomes of a training scenario when its model, its cluster or its number of GPUs changes."""

from typing import Any

from moesim.dashboard.limits import TooLarge
from moesim.dashboard.sidebar.routing import reset_for
from moesim.dashboard.starting_plan import starting_plan
from moesim.dashboard.visit import Visit
from moesim.model.load import load_model
from moesim.scenario.overrides import apply_changes
from moesim.scenario.scenario import from_document


def change_scenario(visit: Visit, field: str, value: Any, control: str) -> None:
    with visit.attempt(control):
        if field == "model":
            _change_model(visit, value, control)
        elif field == "gpus":
            _change_gpus(visit, value, control)
        else:
            visit.change_and_repair(control, {field: value})


def _change_model(visit: Visit, entry: Any, control: str) -> None:
    before, reset = visit.scenario, reset_for(visit, load_model(entry, visit.folder))
    changes = {"model": entry, **reset}
    changed = from_document(apply_changes(before.document, changes), visit.folder)
    if all(changed.document[field] == visit.start.get(field) for field in ("model", "topology", "gpus")):
        plan, words = visit.start["plan"], "The plan is the opening one again."
    else:
        plan = starting_plan(changed, before).given()
        words = f"A first plan for this model, with a batch of {plan['global_batch']:,}; Search finds faster ones."
        if (framework := plan.get("framework", "megatron")) != before.plan.framework:
            words += f" The framework is now {framework}."
    visit.change_and_repair(control, changes | {"plan": plan})
    if lost := [field for field in reset if visit.scenario.document[field] != before.document[field]]:
        words += f" The last model's {' and '.join(lost)} was reset."
    visit.remark(control, f"{words} Undo goes back.")


def _change_gpus(visit: Visit, typed: Any, control: str) -> None:
    """The batch stays, unless far fewer GPUs would have too many micro-batches to simulate."""
    before = visit.scenario
    try:
        visit.change_and_repair(control, {"gpus": typed})
    except TooLarge:
        gpus = from_document(apply_changes(before.document, {"gpus": typed}), visit.folder).gpus
        if gpus >= before.gpus:
            raise
        batch = max(before.plan.global_batch * gpus // before.gpus, 1)
        visit.change_and_repair(control, {"gpus": gpus, "plan.global_batch": batch})
        batches = f"{before.plan.global_batch:,} to {visit.scenario.plan.global_batch:,}"
        visit.remark(control, f"The batch went from {batches}, which keeps each GPU's share.")
