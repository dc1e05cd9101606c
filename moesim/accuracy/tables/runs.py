"""Tables of whole training steps."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from moesim.accuracy.runs import MODEL_COLUMNS, RunRow, is_tuned, written_scenario
from moesim.accuracy.tables.kind import Predictor, TableKind
from moesim.accuracy.tuned import tuned_step
from moesim.base.units import setting
from moesim.hardware.topology import Topology
from moesim.results.confidence import exposures_of
from moesim.results.simulate import summarise
from moesim.scenario.scenario import Scenario
from moesim.train.job import Job
from moesim.train.shared import Shared
from moesim.train.step import Step, prepare

MEASURED = ("step_time_s", "peak_allocated_gib", "peak_reserved_gib")


def job_of(row: Any, topology: Topology, folder: Path) -> Job:
    return (tuned_step if is_tuned(row) else prepare)(written_scenario(row, topology, folder), Shared()).job


def _run(row: Any, topology: Topology, folder: Path) -> Predictor:
    job = job_of(row, topology, folder)
    filled = [name for name in job.setup.plan.given() if not getattr(row, name)]
    notes = [f"plan.{name} = {setting(getattr(job.plan, name))}, as a tuned run would have it" for name in filled]
    if job.model.experts and not row.routing and job.routing.policy == "balanced":
        notes.append("routing is balanced, as published benchmarks force it")
    sizes = (f"{name}={getattr(row, name)}" for name in MODEL_COLUMNS[:-1] if getattr(row, name))
    return _predictor(job, " ".join([row.model, *sizes]), notes)


def _scenario(scenario: Scenario, topology: Topology, folder: Path) -> Predictor:
    return _predictor(prepare(replace(scenario, topology=topology)).job, scenario.model.name, [])


@lru_cache(maxsize=1)  # a row's details follow its values
def _step_on(job: Job, hardware: Topology) -> Step:
    return Step(Job(replace(job.setup, topology=hardware), job.plan, job.shared))


def _predictor(job: Job, model: str, notes: list[str]) -> Predictor:
    def values(hardware: Topology) -> dict[str, float]:
        step = _step_on(job, hardware)
        return dict(zip(MEASURED, (step.seconds, step.peak_memory_gib, step.peak_reserved_gib), strict=True))

    def details(hardware: Topology) -> dict[str, Any]:
        result = summarise(_step_on(job, hardware))
        shown = (
            "step_time_interval_s",
            "fits",
            "tokens_per_s_per_gpu",
            "breakdown_s",
            "schedule_s",
            "uncalibrated",
            "caveats",
            "plan",
        )
        return {name: getattr(result, name) for name in shown} | {
            "model": model,
            "exposures": exposures_of(result.step, result.breakdown_s),
            "assumptions": notes + result.assumptions,
        }

    return Predictor(values, details, job.plan.framework)


def _fitted(row: Any) -> tuple[str, ...]:
    """The steps that `moesim measure` times are composed from its kernels, so they stay tests."""
    return () if row.framework.lower() == "pytorch" else ("step_time_s", "peak_reserved_gib")


KINDS = (
    TableKind(
        "runs",
        RunRow,
        MEASURED,
        _run,
        section=lambda row: row.set.lower(),
        fitted=_fitted,
        noise=0.05,
        labels=("document", "doubt", "fits"),
    ),
)
# A step time measured for a scenario, given without a table.
SCENARIO_RUN = KINDS[0]._replace(
    predictor=_scenario, section=lambda scenario: "", fitted=lambda scenario: ("step_time_s",)
)
