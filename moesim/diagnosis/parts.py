"""Measured beside predicted, in the parts that a profile can tell apart."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from moesim.interop.profiles import Profile
from moesim.results.result import PARTS, Result
from moesim.sim.streams import COMPUTE, mean_s
from moesim.train.chunks import ChunkTime
from moesim.train.plan.fields import Plan

TENSOR_CORE_PARTS = ("attention", "dense_gemm", "expert_gemm")
KERNEL_PARTS = (*TENSOR_CORE_PARTS, "elementwise")
TITLES = PARTS | {
    "unsorted": "unsorted kernels",
    "collective": "exposed collectives",
    "send_receive": "exposed sends and receives",
    "host": "idle (host)",
}


@dataclass(frozen=True)
class Part:
    """Seconds in one step of the average profiled rank."""

    part: str
    """As in `breakdown_s`; joined by + where the profile cannot tell them apart."""
    title: str
    measured_s: float | None
    predicted_s: float | None
    gap_s: float | None


def predicted_by_stage(result: Result) -> list[dict[str, float]]:
    """For each pipeline rank, as a profile would show it: recomputation and lost SMs are within their kernels."""
    step, pp = result.step, result.step.job.plan.pp
    own = [defaultdict[str, float](float) for _ in range(pp)]
    rerun = [defaultdict[str, float](float) for _ in range(pp)]
    chunks = step.chunks_of(step.run.pipeline, explain=True)
    for kind, count, chunk in zip(step.program.kinds, step.program.counts, chunks, strict=True):
        for part, seconds in chunk.parts_s.items():
            own[kind.rank][part] += count * seconds
        for part, seconds in _recomputed_s(result, kind.rank, chunk):
            rerun[kind.rank][part] += count * seconds
    stages = []
    for in_chunks_s, rerun_s, done_s in zip(own, rerun, step.run.own_reduced_s, strict=True):
        above_s = {part: in_chunks_s[part] - fmean(each[part] for each in own) for part in PARTS}
        parts_s = {part: result.breakdown_s[part] + above_s[part] for part in PARTS}
        parts_s["bubble"] -= sum(above_s.values())
        # A stage that has finished waits for the others inside a collective: that of the gradients' norm.
        drained_s = max(step.run.own_reduced_s) - done_s
        parts_s["waiting"] += drained_s
        parts_s["bubble"] -= drained_s
        _share_out(parts_s, "recompute", rerun_s)
        _share_out(parts_s, "sm_contention", {part: parts_s[part] for part in TENSOR_CORE_PARTS})
        stages.append(parts_s)
    return stages


def _recomputed_s(result: Result, rank: int, chunk: ChunkTime) -> Iterable[tuple[str, float]]:
    pricer = result.step.job.costs(result.step.run.pipeline.groups[rank]).pricer
    for launch, *_ in chunk.spans or ():
        if launch.stream == COMPUTE and launch.detail.work.phase == "R":
            prices = (pricer.price(task) for _, tasks in launch.detail.work.steps for task in tasks)
            yield from ((price.part, mean_s(price.seconds)) for price in prices if price.part in KERNEL_PARTS)


def _share_out(parts_s: dict[str, float], part: str, weights: Mapping[str, float]) -> None:
    seconds, total = parts_s.pop(part), sum(weights.values())
    for name, weight in weights.items():
        parts_s[name] += seconds * weight / total if total else 0.0


def mixed_parts(profile: Profile, plan: Plan) -> list[set[str]]:
    """The sets of parts that this profile of this plan cannot tell apart."""
    has = {part for part, seconds in profile.mean.breakdown_s.items() if seconds}
    mixed = [{"elementwise", "unsorted"}, {"pp", "bubble"}]
    if "expert_gemm" not in has:
        mixed.append({"dense_gemm", "expert_gemm"})
    if "optimizer" not in has:
        mixed.append({"elementwise", "optimizer"})
    if not plan.offload:
        mixed.append({"elementwise", "offload"})
    if "collective" in has:
        uses = {"tp": plan.tp * plan.etp > 1, "cp": plan.cp > 1, "all_to_all": plan.dispatcher == "allgather"}
        mixed.append({"collective", "dp", *(part for part, used in uses.items() if used)})
    if "send_receive" in has:
        uses = {"pp": plan.pp > 1, "cp": plan.cp > 1, "all_to_all": plan.ep > 1 and "all_to_all" not in has}
        mixed.append({"send_receive", *(part for part, used in uses.items() if used)})
    elif plan.pp > 1 and "pp" not in has:
        mixed.append({"host", "bubble"})
    if not profile.collectives:  # waiting is inside the collectives, first of all those that follow the experts
        mixed.append({"waiting", "all_to_all" if plan.ep > 1 else "tp" if plan.tp > 1 else "dp"})
        if plan.pp > 1:
            mixed.append({"waiting", "dp"})
    return mixed


def side_by_side(
    measured_s: Mapping[str, float] | None, predicted_s: Mapping[str, float] | None, mixed: Iterable[set[str]] = ()
) -> list[Part]:
    """The largest gap first; with one side alone, the largest part."""
    group_of = {part: frozenset([part]) for part in TITLES}
    for parts in mixed:
        joined = frozenset(name for part in parts for name in group_of[part])
        group_of |= dict.fromkeys(joined, joined)
    found = []
    for group in dict.fromkeys(group_of.values()):
        measured, predicted = (
            sum(side.get(part, 0.0) for part in group) if side else None for side in (measured_s, predicted_s)
        )
        if measured or predicted:
            names = [part for part in PARTS if part in group and (predicted_s or measured_s or {}).get(part)]
            names = names or [part for part in TITLES if part in group][:1]
            gap_s = measured - predicted if measured is not None and predicted is not None else None
            found.append(Part("+".join(names), " + ".join(TITLES[name] for name in names), measured, predicted, gap_s))
    return sorted(
        found, key=lambda part: -(part.gap_s if part.gap_s is not None else part.measured_s or part.predicted_s or 0)
    )
