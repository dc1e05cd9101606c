"""Turns on the software switches that pay. They hardly depend on the degrees, so they are chosen on one plan."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from moesim.base import units
from moesim.scenario.scenario import Scenario
from moesim.search.preference import with_doubts
from moesim.search.ranking import Switch
from moesim.search.switches import LEAST_SPEEDUP, switch_changes, switched_plan, widest_graphs
from moesim.sim.streams import mean_s
from moesim.train.job import Job
from moesim.train.step import Step, prepare

BUSY_HOST_SHARE = 1 / 3  # of the step; a GPU hardly waits for a host that launches for less
LEAST_GRAPH_SPEEDUP = 1.01  # real graphs take memory that the model does not count


def _blocks_s(job: Job) -> np.ndarray:
    """What one micro-batch asks of the GPU and of the host."""
    costs, total_s = job.costs(job.first_group), np.zeros(2)
    for block in dict.fromkeys(job.blocks):
        for work in costs.works(block, job.plan.recompute).values():
            total_s += job.blocks.count(block) * np.array([mean_s(work.seconds), work.host_s])
    return total_s


def _switched(step: Step, change: dict[str, Any], cap_gib: float, explain: bool = False) -> Step | None:
    """The step after the change, if that launches, fits, and is faster by more than the doubt that it adds."""
    job = step.job
    if not switched_plan(job, **change):
        return None
    assert isinstance(job.setup, Scenario)
    new = prepare(job.setup.with_plan(job.setup.plan.replace(**change)), job.shared)
    saves_time = (_blocks_s(new.job) * LEAST_SPEEDUP < _blocks_s(job)).any()
    if not saves_time and "fp8_param_gather" not in change:  # which alone acts outside the blocks
        return None
    if new.peak_reserved_gib > cap_gib or not new.fits_host:
        return None
    if len(new.job.pipelines) == 1:  # so that a plan that is listed need not time its chunks again
        new.chunks_of(new.job.pipelines[0], explain=explain)
    pays = with_doubts(new.seconds, new.job) < with_doubts(step.seconds, job)
    return new if pays and new.seconds * LEAST_SPEEDUP <= step.seconds else None


def _graphed(step: Step, cap_gib: float) -> tuple[Step, Switch] | None:
    """Where the scenario leaves CUDA graphs open, and the GPU waits for the host."""
    if "cuda_graphs" in step.job.setup.plan.model_fields_set or step.host_busy_s < BUSY_HOST_SHARE * step.seconds:
        return None
    change = {"cuda_graphs": (scopes := widest_graphs(step.job))}
    new = _switched(step, change, cap_gib) if scopes else None
    if not new or (speedup := step.seconds / new.seconds) < LEAST_GRAPH_SPEEDUP:
        return None
    return new, Switch(f"cuda_graphs={units.setting(scopes)}", change, speedup)


def best_switches(step: Step, cap_gib: float) -> tuple[Step, tuple[Switch, ...]]:
    """One after another, each with its gain over those before it. What the scenario sets stays."""
    rivals, switches = defaultdict(list), []
    for name, change in switch_changes(step.job.plan):
        if not change.keys() & step.job.setup.plan.model_fields_set:
            rivals[name.partition("=")[0]].append(name)
    for names in rivals.values():
        changes = dict(switch_changes(step.job.plan))
        tried = {name: new for name in names if name in changes and (new := _switched(step, changes[name], cap_gib))}
        if tried:
            name, new = min(tried.items(), key=lambda each: with_doubts(each[1].seconds, each[1].job))
            switches.append(Switch(name, changes[name], step.seconds / new.seconds))
            step = new
    if graphed := _graphed(step, cap_gib):
        return graphed[0], (*switches, graphed[1])
    return step, tuple(switches)


def with_switches(step: Step, switches: Sequence[Switch], cap_gib: float) -> Step:
    """With all of another plan's switches at once, or else as it is."""
    change = {name: value for each in switches for name, value in each.change.items()}
    if change.pop("cuda_graphs", None) and (scopes := widest_graphs(step.job)):  # they depend on what it recomputes
        change["cuda_graphs"] = scopes
    return (_switched(step, change, cap_gib, explain=True) if change else None) or step
