"""A serving scenario's rows in a sweep."""

from dataclasses import astuple
from functools import partial
from typing import Any

from moesim.base.errors import InputError
from moesim.results.serving.explain import describe_deployment
from moesim.results.serving.simulate import simulate_serving
from moesim.scenario.serving import ServingFile, ServingScenario
from moesim.search.serving.found import describe_choices
from moesim.search.serving.limits import Limits
from moesim.search.serving.search import best_deployment
from moesim.search.sweep_file import SERVING_FIGURES, SWITCHES, Row
from moesim.search.sweep_kind import SweepKind


def serving_sweep(base: ServingScenario, search: bool, also_search: list[str], **given: Any) -> SweepKind:
    (limits := Limits(**given)).check(base.serve.phase)
    if also_search:
        raise InputError("also_search is for training. In serving, leave the fields that a search chooses open.")
    if limits.given() and not search:
        raise InputError("the limits on TTFT and TPOT are those of a search at each point. Add --search, or drop them.")
    stated = ["placement" in base.document, "warmed_up" in base.workload.model_fields_set]  # or a search chooses them
    settings = [base.serve.given(), base.workload.given(), *stated, search, astuple(limits)]
    row_of = partial(_row, limits if search else None)
    return SweepKind(ServingFile, SERVING_FIGURES, "workload.concurrency=32,128,512", settings, row_of)


def _row(limits: Limits | None, scenario: ServingScenario) -> Row:
    result = best_deployment(scenario, limits) if limits else simulate_serving(scenario)
    figures = vars(result) | {"gpus_used": result.gpus}
    row: Row = {
        name: None if figures[name] is None else bool(figures[name]) if name in SWITCHES else float(figures[name])
        for name in SERVING_FIGURES
    }
    words = describe_choices(result) if limits else describe_deployment(result.service)
    if (users := result.scenario.workload.concurrency) != scenario.workload.concurrency:
        words += f", {users:,} users{', warmed up' if result.scenario.workload.warmed_up else ''}"
    return row | {"simulated_plan": words, "error": "", "caveats": result.caveats}
