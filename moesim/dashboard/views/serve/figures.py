"""A deployment's figures as cells of a table."""

from collections.abc import Mapping
from typing import Any

from moesim.base import units
from moesim.dashboard import outcomes
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.tasks.serving import SimulateService

HEADERS = ("Tokens/s per GPU", "TTFT", "TPOT", "$ per million")


def cells(figures: Mapping[str, Any], p99: bool = False) -> list[str]:
    ttft, tpot = (units.milliseconds(figures[f"{name}{'_p99' if p99 else ''}_ms"]) for name in ("ttft", "tpot"))
    return [
        f"{figures['tokens_per_s_per_gpu']:,.0f}" if figures["fits"] else "does not fit",
        "overloaded" if figures["overloaded"] else ttft,
        tpot,
        f"{figures['usd_per_million_tokens']:,.3g}",
    ]


def of_open_scenario(visit: ServingVisit) -> dict[str, Any] | None:
    """None until its simulation has ended."""
    job = visit.store.finished(SimulateService)
    return job.value.figures if job and not outcomes.differences(job, visit.scenario) else None
