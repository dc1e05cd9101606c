"""A closer bound for one plan: one rank's most frequent chunks, run on the simulator's streams, and its links.

This sees what totals cannot: the host falling behind, ranks waiting for one another, shared links and slow parts.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from math import ceil

import numpy as np

from moesim.cost.price import Price
from moesim.search.bounds import ROUNDING, Bounds
from moesim.search.resource_totals import PASSES
from moesim.search.schedule_paths import outline, short_run
from moesim.search.space import Group
from moesim.train.chunks import Chunks
from moesim.train.job import Job
from moesim.train.program import Kind
from moesim.train.rank_groups import Pipeline
from moesim.train.run import send_price
from moesim.train.schedules import SCHEDULES
from moesim.train.weights import RankWeights

CHUNKS_TIMED = 3
NEGLIGIBLE_SHARE = 0.1


@lru_cache(maxsize=4096)
def written_actions(rank: int, schedule: str, pp: int, vp: int, count: int, overlap: bool) -> Counter[Kind]:
    actions = SCHEDULES[schedule].write(rank, pp, vp, count, overlap).actions
    return Counter(Kind(rank, each.kind, *(chunk and chunk.stage for chunk in each), ()) for each in actions)  # type: ignore[call-arg, arg-type]


def least_actions(rank: int, schedule: str, pp: int, vp: int, count: int, overlap: bool) -> dict[Kind, int]:
    """How often the rank runs each kind of action at least, from two short runs of its schedule."""
    short, period = short_run(schedule, pp, count)
    periods = (count - short) // period
    first, longer = (
        written_actions(rank, schedule, pp, vp, n, overlap) for n in (short, short + period * bool(periods))
    )
    return {kind: first[kind] + periods * (longer[kind] - first[kind]) for kind in longer | first}


def chunk_bound_s(bounds: Bounds, group: Group, at: tuple[int, ...], job: Job, every_sample: bool) -> float:
    plan, chunks = job.plan, Chunks(job)
    chains_s, passes_s, end_s = bounds.chains(group, at)
    pipeline, rank = max(
        ((each, rank) for each in job.pipelines for rank in range(plan.pp)),
        key=lambda place: (max(place[0].groups[place[1]].slowdown, default=1), chains_s[place[1]]),
    )

    def totalled_s(kind: Kind) -> float:
        names = ("paired F", "paired BW") if kind.name == "F&B" else (kind.name, kind.name)
        stages = zip((kind.forward, kind.backward), names, strict=True)
        return sum(passes_s[stage, PASSES.index(name)] for stage, name in stages if stage is not None)

    short, _ = short_run(plan.schedule, plan.pp, job.micro_batches)
    line = outline(plan.schedule, plan.pp, plan.vp, short, plan.a2a_overlap)
    weights = RankWeights(job, rank, np.flatnonzero(line.holds[rank]).tolist())
    alike: dict[object, list[tuple[Kind, int]]] = defaultdict(list)
    for kind, runs in least_actions(rank, plan.schedule, plan.pp, plan.vp, job.micro_batches, plan.a2a_overlap).items():
        count = runs - (kind.backward == line.last_stage[rank])  # the last may run beside the gradient's way back
        if count > 0 and kind.name != "W":
            alike[chunks.content(kind)].append((kind, count))
    weight_s = {key: totalled_s(kinds[0][0]) * sum(count for _, count in kinds) for key, kinds in alike.items()}
    total_s = float(chains_s[rank])
    for content in sorted(weight_s, key=weight_s.__getitem__, reverse=True)[:CHUNKS_TIMED]:
        if weight_s[content] < NEGLIGIBLE_SHARE * chains_s[rank]:
            break
        kind, lightest = alike[content][0][0], not every_sample and bounds.samples_vary
        sorted_s = np.sort(chunks.time(kind, pipeline.groups[rank], weights, lightest=lightest).seconds)
        repeats = ceil(job.micro_batches / len(sorted_s))
        for _, count in alike[content]:  # its micro-batches differ, so they cannot all take the lightest sample
            total_s += count * max(sorted_s[: max(count // repeats, 1)].mean() - totalled_s(kind), 0)
    if plan.stages == 1 and plan.dp_overlap and not plan.pipeline_schedule.defers_weights:
        # Only the last backward can hide the reduction.
        total_s += max(weights.final_reduce(weights.total).seconds - passes_s[0, PASSES.index("BW")], 0)
    sends = _sends(job, pipeline, rank, weights)
    if plan.pipeline_schedule.blocks_on_sends(plan.a2a_overlap):
        total_s += job.micro_batches * sum(send.seconds for send in sends)
    link_s = weights.final_reduce(weights.total).link_s + job.micro_batches * sum(send.link_s for send in sends)
    if plan.dp_overlap and not plan.gathers_every_micro_batch:
        link_s = link_s + weights.gather(weights.total).link_s
    return max(total_s, float(link_s.max()) + end_s) * ROUNDING


def _sends(job: Job, pipeline: Pipeline, rank: int, weights: RankWeights) -> list[Price]:
    """That the rank makes for each micro-batch. A mirrored schedule's depend on its direction, and are left out."""
    schedule = job.plan.pipeline_schedule
    rank_of = () if schedule.mirrored else schedule.ranks_of_stages(job.plan.pp, job.plan.vp)
    neighbours = (stage + step for stage in weights.by_stage for step in (-1, 1))
    return [send_price(job, pipeline, rank, rank_of[each]) for each in neighbours if 0 <= each < len(rank_of)]
