"""DeepSeek's profile of one overlapped chunk pair, phase by phase."""

from collections import defaultdict
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Annotated

import numpy as np

from moesim.accuracy.tables.kind import Predictor, TableKind
from moesim.base.errors import InputError, suggest_name
from moesim.base.files import shipped
from moesim.base.schema import AnyCase, CountOrZero, Record
from moesim.cost.limits import US
from moesim.hardware.topology import Topology
from moesim.scenario.scenario import Scenario, load
from moesim.sim.streams import COMPUTE
from moesim.train.shared import Shared
from moesim.train.step import prepare

_COLUMN_OF_PART = {"dense_gemm": "gemm_busy_us", "expert_gemm": "gemm_busy_us", "attention": "flash_us"}


class PhaseRow(Record):
    slot: CountOrZero
    phase: Annotated[str, AnyCase]


@cache
def profiled_scenario() -> tuple[Scenario, Shared]:
    return load(shipped("examples") / "deepseek-v3.yaml"), Shared()


@lru_cache(maxsize=64)
def phases_us(topology: Topology) -> dict[str, dict[str, float]]:
    """Means for one layer of a pair in the middle of the pipeline."""
    scenario, shared = profiled_scenario()
    step = prepare(replace(scenario, topology=topology), shared)
    rank = step.job.plan.pp // 2
    kind = next(kind for kind in step.program.kinds if kind.rank == rank and kind.name == "F&B")
    group = step.job.pipelines[0].groups[rank]
    chunk = step.chunks.time(kind, group, step.weights[rank], explain=True)
    layers = len(step.job.stage_blocks[rank])
    phases: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def add(phase: str, column: str, seconds: object) -> None:
        phases[phase][column] += float(np.mean(seconds)) / layers / US  # type: ignore[call-overload]

    for task, ready_s, start_s, end_s in chunk.spans or ():
        if task.stream != COMPUTE:
            phase = "{}({})".format(*task.name.lower().split())
            add(phase, "span_us", end_s - ready_s)
            add(phase, "transfer_us", end_s - start_s)
            continue
        work = task.detail.work
        phase = f"{'mlp' if work.name in ('experts', 'shared') else 'attn'}({work.phase.replace('R', 'B').lower()})"
        add(phase, "span_us", end_s - start_s)
        stretch = 1 + (np.mean(task.seconds) - np.mean(work.seconds)) / (np.mean(work.tensor_core_s) or 1)
        for part, seconds in step.job.costs(group).parts(work).items():
            if part in _COLUMN_OF_PART:
                add(phase, _COLUMN_OF_PART[part], seconds * stretch)
        if work.phase == "R":
            add(phase, "gemm_busy_us", work.tensor_core_s * stretch)
    return {phase: dict(columns) for phase, columns in phases.items()}


def _phase(row: PhaseRow, topology: Topology) -> dict[str, float]:
    phases = phases_us(topology)
    if row.phase not in phases:
        raise InputError(f"phase {row.phase!r} is not known. {suggest_name(row.phase, phases)}")
    return phases[row.phase]


def _fitted(row: PhaseRow) -> tuple[str, ...]:
    """A transfer's span holds its wait for other ranks, which the simulation must produce by itself."""
    return ("span_us", "gemm_busy_us", "flash_us") if row.phase.startswith(("attn", "mlp")) else ("transfer_us",)


KINDS = (
    TableKind(
        "dualpipe_profile",
        PhaseRow,
        ("span_us", "gemm_busy_us", "flash_us", "transfer_us"),
        lambda row, topology, folder: Predictor(partial(_phase, row), framework="deepseek"),
        fitted=_fitted,
        noise=0.05,
    ),
)
