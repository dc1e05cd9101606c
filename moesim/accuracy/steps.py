"""From measured step times to a topology's `unexplained` section. A constant fitted to them would be a guess."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import log
from typing import NamedTuple

from moesim.accuracy.causes import CAUSES, explain_step, step_to_explain_s
from moesim.accuracy.rows import Row
from moesim.accuracy.tables.runs import job_of
from moesim.base.documents import parse_yaml
from moesim.base.errors import InputError
from moesim.hardware.topology import Topology
from moesim.hardware.unexplained import Candidate, MeasuredRun, Unexplained
from moesim.model.load import load_model, model_presets
from moesim.routing.trace import Trace
from moesim.scenario.scenario import Scenario, load
from moesim.train.breakdown import time_of
from moesim.train.job import Setup
from moesim.train.likeness import run_traits
from moesim.train.step import Step, prepare

CLEAR_MISS = 0.05  # in logarithms: the simulation's own error makes a true cause miss by this much


class TimedStep(NamedTuple):
    name: str
    step: Step
    """On the topology without its `unexplained` section."""
    measured_s: float

    @property
    def gap(self) -> float:
        return log(self.measured_s / self.step.simulated_s)


def timed_step(row: Row, topology: Topology) -> TimedStep:
    if isinstance(row.inputs, Scenario):
        step = prepare(replace(row.inputs, topology=topology))
    else:
        job = job_of(row.inputs, row.topology, row.path.parent)
        step = Step(job.with_setup(replace(job.setup, topology=topology)))
    return TimedStep(row.id, step, row.measured["step_time_s"])


def with_stored_steps(
    timed: Sequence[TimedStep], earlier: Unexplained, topology: Topology, notes: list[str]
) -> list[TimedStep]:
    """Those of an earlier calibration are simulated again. A new time for a scenario replaces the old one."""
    found, timed_again = [], {_as_json(each.step.job.setup) for each in timed} - {""}
    for run in earlier.runs:
        if run.scenario in timed_again:
            continue
        try:
            if not isinstance(document := parse_yaml(run.scenario, run.name), dict):
                raise InputError("its trace or placement was made in memory.")
            found.append(TimedStep(run.name, prepare(load(document | {"topology": topology})), run.step_time_s))
        except InputError as error:
            notes.append(f"the earlier step of {run.name} was left out, so give it again: {error}")
    return [*found, *timed]


def unexplained_of(timed: Sequence[TimedStep], benchmarked: Collection[str] = ()) -> Unexplained:
    """Each cause is sized on the run that is furthest from its prediction, and kept if it suits the others too."""

    def miss(candidate: Candidate) -> float:
        return max(abs(log(each.measured_s / s)) for each, s in zip(timed, candidate.predicted_s, strict=True))

    furthest = max(timed, key=lambda each: abs(each.gap))
    sized = sorted(_sized_causes(furthest, timed, benchmarked), key=miss if len(timed) > 1 else lambda each: 0)
    least = min(map(miss, sized), default=0)
    kept = [each for each in sized if miss(each) <= min(least + CLEAR_MISS, max(abs(furthest.gap) / 2, CLEAR_MISS))]
    return Unexplained(
        runs=tuple(map(_measured_run, timed)),
        candidates=tuple(kept),
        narrowed=0 < len(kept) < len(sized) and least < min(CLEAR_MISS, abs(furthest.gap) / 3),
        benchmarked=tuple(sorted(benchmarked)),  # type: ignore[arg-type]
    )


def _sized_causes(furthest: TimedStep, timed: Sequence[TimedStep], benchmarked: Collection[str]) -> list[Candidate]:
    step, target_s, sized = furthest.step, step_to_explain_s(furthest.step, furthest.measured_s), []
    for cause in CAUSES.values():
        if (fault := cause.fault(step.job.setup)) in benchmarked:
            continue
        if (size := (found := explain_step(cause, step, target_s)).size) is not None:
            predicted_s = [_rounded(each.step.with_fault(fault, size).simulated_s) for each in timed]
            fields = {"cause": fault, "size": _rounded(size), "words": found.words, "predicted_s": predicted_s}
            sized.append(Candidate.model_validate(fields))
    return sized


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def _measured_run(timed: TimedStep) -> MeasuredRun:
    step = timed.step
    return MeasuredRun(
        name=timed.name,
        step_time_s=timed.measured_s,
        predicted_s=_rounded(step.simulated_s),
        traits=run_traits(step.job, time_of(step).breakdown_s),
        scenario=_as_json(step.job.setup),
    )


def _as_json(setup: Setup) -> str:
    """Empty if a part of it was made in memory."""
    if isinstance(setup.routing.trace, Trace) or not isinstance(setup.placement, str):
        return ""
    model, plan = setup.model, setup.plan
    is_preset = model.name in model_presets() and load_model(model.name) == model
    document = {
        "model": model.name if is_preset else model.given(),
        "gpus": setup.gpus,
        "plan": plan.model_dump(mode="json", include=plan.model_fields_set),
        "routing": setup.routing.given(),
        "placement": setup.placement,
    }
    return json.dumps(document)
