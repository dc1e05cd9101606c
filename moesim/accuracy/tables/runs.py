"""Tables of whole training steps."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from moesim.accuracy.runs import MODEL_COLUMNS, RunRow, tuned_step, written_scenario
from moesim.accuracy.tables.kind import Predictor, TableKind
from moesim.cost.job import Job, Shared
from moesim.engine.simulate import summarise
from moesim.engine.step import Step
from moesim.hardware.topology import Topology
from moesim.units import setting


def _run(row: Any, topology: Topology, folder: Path) -> Predictor:
    written, shared = written_scenario(row, topology, folder), Shared()
    tuned = tuned_step(written, shared).job
    scenario, plan = tuned.scenario, tuned.plan
    filled = [name for name in scenario.plan.given() if name not in written.plan.model_fields_set]

    model = " ".join([row.model, *(f"{name}={getattr(row, name)}" for name in MODEL_COLUMNS[:3] if getattr(row, name))])

    def step_on(hardware: Topology) -> Step:
        return Step(Job(replace(scenario, topology=hardware), plan, shared))

    def values(hardware: Topology) -> dict[str, float]:
        step = step_on(hardware)
        return {"step_time_s": step.seconds, "peak_allocated_gib": step.peak_memory_gib}

    def details(hardware: Topology) -> dict[str, Any]:
        result = summarise(step_on(hardware))
        tuning = [f"plan.{name} = {setting(getattr(plan, name))}, as a tuned run would have it" for name in filled]
        shown = (
            "step_time_interval_s",
            "fits",
            "tokens_per_s_per_gpu",
            "breakdown_s",
            "schedule_s",
            "uncalibrated",
            "plan",
        )
        return {name: getattr(result, name) for name in shown} | {
            "model": model,
            "assumptions": tuning + result.assumptions,
        }

    return Predictor(values, details, tuned.software.scopes)


def _fitted(row: Any) -> tuple[str, ...]:
    """The steps that `moesim measure` times are composed from its kernels, so they stay tests."""
    return () if row.framework.lower() == "pytorch" else ("step_time_s",)


KINDS = (
    TableKind(
        "runs",
        RunRow,
        ("step_time_s", "peak_allocated_gib"),
        _run,
        group=lambda row: row.model,
        section=lambda row: row.set.lower(),
        fitted=_fitted,
        noise=0.03,
    ),
)
