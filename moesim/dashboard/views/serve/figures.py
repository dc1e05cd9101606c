"""A deployment's figures: how a tab gets them, and how they are written."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from moesim.base import units
from moesim.dashboard import outcomes
from moesim.dashboard.jobs import Job
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.tasks.serving import SimulateService
from moesim.dashboard.tasks.task import Task

HEADERS = ("Tokens/s per GPU", "TTFT", "TPOT", "$ per million")


def cells(figures: Mapping[str, Any], p99: bool = False) -> list[str]:
    ttft, tpot = (units.milliseconds(figures[f"{name}{'_p99' if p99 else ''}_ms"]) for name in ("ttft", "tpot"))
    return [
        units.rounded(figures["tokens_per_s_per_gpu"]) if figures["fits"] else "does not fit",
        "overloaded" if figures["overloaded"] else ttft,
        tpot,
        units.rounded(figures["usd_per_million_tokens"]),
    ]


def kept_current(visit: ServingVisit, task: Task, patience_s: float = 0) -> AbstractContextManager[Job | None]:
    """The outcome of a task that needs no button. A deployment that cannot run starts none."""
    if not visit.error:
        outcomes.keep_current(visit, task, visit.scenario, patience_s)
    return outcomes.outcome(visit, task, visit.scenario)


def of_open_scenario(visit: ServingVisit) -> dict[str, Any] | None:
    """None until its simulation has ended."""
    if not visit.error:
        outcomes.keep_current(visit, SimulateService(), visit.scenario)
    job = outcomes.current(visit, SimulateService(), visit.scenario)
    return job.value.figures if job else None
