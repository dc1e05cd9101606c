"""Advice: single changes that aim at a step's largest losses. Each is simulated, and offered only if it works."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from moesim.base import units
from moesim.base.errors import InputError
from moesim.model.layout import AUTO
from moesim.results.explain import better_fabrics
from moesim.results.result import Result
from moesim.results.simulate import ScenarioSource, simulate
from moesim.results.unexplained import assured_seconds
from moesim.search.space import Fields
from moesim.search.switches import switched_plan, wider_graphs
from moesim.train.job import Job
from moesim.train.plan.defaults import chooses_degrees, holds_degrees
from moesim.train.step import Step

LEAST_LOSS_SHARE = 0.05
LEAST_SPEEDUP = 1.02
MOST_SIMULATED = 6
MOST_OFFERED = 3
_CHANGE_THE_TRAINING = ("global_batch", "grad_precision", "optimizer_precision")


@dataclass(frozen=True)
class Advice:
    changes: dict[str, Any]
    """Dotted fields, as `--set` takes them."""
    step_time_s: float
    """Where a calibration leaves several causes open, under the one that favours the change least."""
    speedup: float
    """In tokens a second."""
    peak_reserved_gib: float
    changes_training: bool
    """It changes the batch or the numerics, and so what the model learns."""

    def __str__(self) -> str:
        settings = " ".join(f"{name}={units.setting(value)}" for name, value in self.changes.items())
        caution = " (alters training)" if self.changes_training else ""
        return f"{settings}: {self.speedup - 1:+.0%} tokens/s in {self.peak_reserved_gib:.1f} GiB{caution}"


def advise(scenario: ScenarioSource | Result) -> list[Advice]:
    """Changes after which the plan fits and, if it did before, is faster. The best come first."""
    result = scenario if isinstance(scenario, Result) else simulate(scenario)
    found = []
    for changes, job in islice(_changed_jobs(result), MOST_SIMULATED):
        try:
            if not (step := Step(job)).fits:
                continue
        except InputError:  # a placement or a trace was made for the plan as it is
            continue
        seconds = assured_seconds(step, result.step)
        speedup = job.plan.global_batch * job.plan.seq_len / seconds / result.tokens_per_s
        if speedup >= LEAST_SPEEDUP or not result.fits:
            changes_training = any(f"plan.{name}" in changes for name in _CHANGE_THE_TRAINING)
            found.append(Advice(changes, seconds, speedup, step.peak_reserved_gib, changes_training))
    return sorted(found, key=lambda each: (each.changes_training, -each.speedup))[:MOST_OFFERED]


def _changed_jobs(result: Result) -> Iterator[tuple[Fields, Job]]:
    job, link, seen = result.step.job, result.bottleneck_link, []
    if result.fits and link and link.kind == "uplink":
        for fields in better_fabrics(job.topology).values():
            setup = replace(job.setup, topology=job.topology.model_copy(update=fields))
            yield {f"topology.{name}": value for name, value in fields.items()}, Job(setup, job.plan, job.shared)
    # Trainers that spread no experts unless asked may not be able to.
    held = ("tp", "pp", "ep") if holds_degrees(job.plan) else ()
    for fields in _for_time(result) if result.fits else _for_memory(job):
        changed = {name: value for name, value in fields.items() if value != getattr(job.plan, name)}
        if changed and changed not in seen and not any(getattr(job.plan, name) == 1 for name in changed.keys() & held):
            seen.append(changed)
            try:
                plan = switched_plan(job, **changed)
            except InputError:  # out of a field's range
                continue
            if plan:
                typed = _with_chosen_degrees(changed, job)
                yield {f"plan.{name}": value for name, value in typed.items()}, Job(job.setup, plan, job.shared)


def _with_chosen_degrees(changed: Fields, job: Job) -> Fields:
    """Where tp and pp were chosen to fit memory, a change would have them chosen again, or not at all."""
    if not chooses_degrees(job.setup.plan):
        return changed
    chosen = {name: getattr(job.plan, name) for name in ("tp", "pp") if getattr(job.plan, name) > 1}
    return chosen | changed


def _for_time(result: Result) -> Iterator[Fields]:
    for part, seconds in sorted(result.breakdown_s.items(), key=lambda each: -each[1]):
        if seconds >= LEAST_LOSS_SHARE * result.step_time_s:
            yield from _against(part, result.step.job)


def _against(part: str, job: Job) -> list[Fields]:
    plan = job.plan
    larger_micro_batch, larger_batch = {"micro_batch": 2 * plan.micro_batch}, {"global_batch": 2 * plan.global_batch}
    smaller_ep = {"ep": max(plan.ep // 2, 1)}
    match part:
        case "elementwise":
            return [{"compile": True}, {"unfused": (), "permute_fusion": True}]
        case "recompute":
            return [{"recompute": ()}, {"recompute": ("selective",)}]
        case "all_to_all":
            return [{"a2a_overlap": True}, {"dispatcher": "deepep"}, {"dispatcher": "hybridep"}, smaller_ep]
        case "tp":
            return [{"tp_overlap": True}, {"tp": max(plan.tp // 2, 1)}]
        case "cp":
            return [{"cp": max(plan.cp // 2, 1)}, {"cp_comm": "a2a" if plan.cp_comm == "ring" else "ring"}]
        case "dp" | "offload" if plan.scatters_every_micro_batch:
            in_node = {"fsdp": min(plan.fsdp, job.gpus_per_node)}
            return [larger_micro_batch, {"ep": 2 * plan.ep}, in_node, {"grad_precision": "bf16"}]
        case "dp":
            return [{"dp_overlap": True}, {"grad_precision": "bf16"}, larger_batch]
        case "pp":
            return [{"vp": max(plan.vp // 2, 1)}]
        case "bubble":
            return [{"layout": AUTO}, {"vp": 2 * plan.vp}, {"micro_batch": max(plan.micro_batch // 2, 1)}, larger_batch]
        case "waiting":
            return [larger_micro_batch, smaller_ep]
        case "host":
            return [
                {"cuda_graphs": wider_graphs(job) or plan.cuda_graphs},
                larger_micro_batch,
                {"expert_kernel": "grouped"},
            ]
        case "optimizer":
            return [{"offload_share": plan.host_share / 2 or 1}, larger_batch]
    return []


def _for_memory(job: Job) -> list[Fields]:
    plan = job.plan
    return [
        {"micro_batch": 1},
        {"loss_kernel": "chunked"},
        {"recompute": ("full",)},
        {"ep": 2 * plan.ep},
        {"pp": 2 * plan.pp},
        {"tp": 2 * plan.tp},
    ]
