"""`place` for scenarios of either kind. Each kind's code is imported only when it is met."""

from typing import TYPE_CHECKING, Any, Union

from moesim.base.errors import InputError
from moesim.base.schema import parse
from moesim.placement.options import Options, Progress, TraceSource
from moesim.scenario.either import AnyScenario, as_any_scenario
from moesim.scenario.written import Source, is_serving

if TYPE_CHECKING:
    from moesim.placement.result import PlacementResult
    from moesim.placement.serving.result import ServingPlacementResult


def place(
    scenario: AnyScenario | Source,
    *,
    objective: str = "time",
    phase: str | None = None,
    redundant: int | None = None,
    max_moved: float | None = None,
    test: TraceSource | None = None,
    holdout: float | None = None,
    effort: float = 1,
    progress: Progress | None = None,
) -> Union["PlacementResult", "ServingPlacementResult"]:
    """Optimise the placement of experts for the scenario's routing, starting from the scenario's placement.

    `objective` is `time`, `balance`, or `balance-by-node`, which keeps the router's groups whole. In serving, `phase`
    is `decode` or `prefill`: the step to shorten, and so the pool. `redundant` counts extra experts in each layer.
    `max_moved` is the share of slots that may get an expert which their GPU lacks. Scores come from `test`, or else
    from the last `holdout` of the trace.
    """
    given: dict[str, Any] = {"objective": objective, "redundant": redundant, "max_moved": max_moved}
    given |= {"holdout": holdout, "effort": effort}
    scenario = as_any_scenario(scenario)
    if is_serving(scenario.document):
        from moesim.placement.serving.place import place_serving

        return place_serving(scenario, parse(Options, given | {"phase": phase}), test, progress)  # type: ignore[arg-type]
    if phase is not None:
        raise InputError("phase is for serving, and this scenario trains. Leave it out.")
    from moesim.placement.place import place as place_training

    return place_training(scenario, **given, test=test, progress=progress)  # type: ignore[arg-type]
