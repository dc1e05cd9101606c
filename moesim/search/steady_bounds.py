"""A closer bound for one plan: the chunks that one rank runs most often, timed as the simulation would time them.

This sees what sums of operators cannot: the host falling behind, ranks waiting for one another, and slow parts.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np

from moesim.cost.kernels import Seconds
from moesim.model.operators import Operator
from moesim.search.bounds import ROUNDING, Bounds
from moesim.search.layer_bounds import PASSES, Floats
from moesim.search.schedule_bounds import outline, short_run
from moesim.search.space import Group
from moesim.train.chunks import Chunks
from moesim.train.job import Job
from moesim.train.plan.sites import Site
from moesim.train.program import Kind
from moesim.train.schedules import SCHEDULES
from moesim.train.weights import RankWeights
from moesim.train.work import SiteCosts, Work

CHUNKS_TIMED = 3
NEGLIGIBLE_SHARE = 0.1


@lru_cache(maxsize=4096)
def _written(rank: int, schedule: str, pp: int, vp: int, count: int, overlap: bool) -> Counter[Kind]:
    actions = SCHEDULES[schedule].write(rank, pp, vp, count, overlap).actions
    return Counter(Kind(rank, each.kind, *(chunk and chunk.stage for chunk in each), ()) for each in actions)  # type: ignore[call-arg, arg-type]


def least_actions(job: Job, rank: int) -> dict[Kind, int]:
    """How often the rank runs each kind of action at least, from two short runs of its schedule."""
    plan, count = job.plan, job.micro_batches
    short, period = short_run(plan.schedule, plan.pp, count)
    periods = (count - short) // period
    first, longer = (
        _written(rank, plan.schedule, plan.pp, plan.vp, n, plan.a2a_overlap)
        for n in (short, short + period * bool(periods))
    )
    return {kind: first[kind] + periods * (longer[kind] - first[kind]) for kind in longer | first}


def _lightest(seconds: Seconds) -> float:
    return float(seconds.mean(-1).min()) if np.ndim(seconds) else seconds


class _LightestCosts(SiteCosts):
    """The average rank in the lightest draw. Waiting only adds to that, and plain numbers are timed far faster."""

    def __init__(self, job: Job, site: Site, kept: dict[object, Any]) -> None:
        super().__init__(job, site)
        self.kept = kept
        if job.plan.ep > 1:
            if "all-to-all" not in kept:
                kept["all-to-all"] = tuple(map(_lightest, self.all_to_all_s))
            self.all_to_all_s = kept["all-to-all"]

    def work_of(self, name: str, phase: str, operators: Sequence[Operator]) -> Work | None:
        if (key := (phase, *map(id, operators))) not in self.kept:
            if work := super().work_of(name, phase, operators):
                lightest: dict[str, Any] = {
                    "seconds": _lightest(work.seconds),
                    "tensor_core_s": _lightest(work.tensor_core_s),
                }
                work = replace(work, **lightest, parts={}, kernels=[])
            self.kept[key] = work, operators  # which keeps their ids from being reused
        return self.kept[key][0]


class _LightestChunks(Chunks):
    def __init__(self, job: Job, kept: dict[object, Any]) -> None:
        super().__init__(job)
        self.kept = kept

    def costs(self, site: Site) -> SiteCosts:
        if site not in self._costs:
            self._costs[site] = _LightestCosts(self.job, site, self.kept)
        return self._costs[site]


def _reduced_s(job: Job, last_starts_s: float) -> float:
    """Without a pipeline, only the first forward can hide the weights' arrival, and the last backward the reduction."""
    weights = RankWeights(job, 0, [0])
    gather_s = 0.0 if job.gathers_every_micro_batch else weights.gather_s(weights.total)
    return max(last_starts_s, gather_s) + weights.final_reduce_s(weights.total)


class SteadyBounds:
    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self._kept: dict[object, dict[object, Any]] = defaultdict(dict)
        self._sorted_s: dict[object, Floats] = {}

    def seconds(self, group: Group, at: tuple[int, ...], job: Job, every_draw: bool) -> float:
        chains_s, passes_s, end_s = self.bounds.chains(group, at)
        places = [(site, rank) for each in job.pipelines for rank, site in enumerate(each.sites)]
        site, rank = max(places, key=lambda place: (max(place[0].slowdown, default=1), chains_s[place[1]]))

        def bound_s(kind: Kind) -> float:
            names = ("paired F", "paired BW") if kind.name == "F&B" else (kind.name, kind.name)
            stages = zip((kind.forward, kind.backward), names, strict=True)
            return sum(passes_s[stage, PASSES.index(name)] for stage, name in stages if stage is not None)

        alike: dict[object, list[tuple[Kind, int]]] = defaultdict(list)
        plan, (short, _) = job.plan, short_run(job.plan.schedule, group.pp, job.micro_batches)
        last_stage = outline(plan.schedule, plan.pp, plan.vp, short, plan.a2a_overlap).last_stage[rank]
        for kind, runs in least_actions(job, rank).items():
            count = runs - (kind.backward == last_stage)  # the last may run beside the gradient's way back
            if count > 0 and kind.name != "W":
                stages = (kind.forward, kind.backward)
                content: object = tuple(None if stage is None else job.stage_blocks[stage] for stage in stages)
                alike[kind.name, content if job.shares_draws else (stages, job.layout)].append((kind, count))
        weight_s = {key: bound_s(kinds[0][0]) * sum(count for _, count in kinds) for key, kinds in alike.items()}
        layer = (group.shape, *group.sharding.values(), job.batch, site, job.plan.a2a_overlap, job.plan.dispatcher)
        key = (layer, at[1:], job.plan.schedule, group.pp > 1, every_draw)
        chunks, total_s = Chunks(job) if every_draw else _LightestChunks(job, self._kept[layer]), float(chains_s[rank])
        for content in sorted(weight_s, key=weight_s.__getitem__, reverse=True)[:CHUNKS_TIMED]:
            if weight_s[content] < NEGLIGIBLE_SHARE * chains_s[rank]:
                break
            kind = alike[content][0][0]
            sorted_s = self._samples_s(chunks, (*key, content), site, kind)
            repeats = ceil(job.micro_batches / len(sorted_s))
            for _, count in alike[content]:  # its micro-batches differ, so they cannot all take the lightest sample
                total_s += count * max(sorted_s[: max(count // repeats, 1)].mean() - bound_s(kind), 0)
        if plan.pp == 1 and plan.schedule == "1f1b" and plan.dp_overlap:
            last_starts_s = total_s - end_s - passes_s[0, PASSES.index("BW")]
            total_s = max(total_s, _reduced_s(job, last_starts_s) + end_s)
        return total_s * ROUNDING

    def _samples_s(self, chunks: Chunks, key: tuple[object, ...], site: Site, kind: Kind) -> Floats:
        job = chunks.job
        # A chunk reads only the replicas and the blocks' sizes.
        weights: Any = RankWeights(job, kind.rank, [0]) if job.scatters_every_micro_batch else None
        if (key := (*key, weights and weights.replicas)) not in self._sorted_s:
            self._sorted_s[key] = np.sort(chunks.time(kind, site, weights).seconds)
        return self._sorted_s[key]
