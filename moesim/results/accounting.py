"""Adds up a simulated step: where its time went, what its all-to-alls moved, and which ranks were hot."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from moesim.results.result import PARTS, AllToAll, HotRank, Imbalance, Link
from moesim.train.chunks import ChunkTime
from moesim.train.order import all_to_all_counts
from moesim.train.step import Step

HOT_RANKS_SHOWN = 5


class Time(NamedTuple):
    breakdown_s: dict[str, float]
    schedule_s: dict[str, float]
    """Both are means over the pipeline ranks."""
    all_to_all_s: list[float]
    exposed_s: list[float]
    """Of that, for each pipeline rank."""


def account(step: Step) -> Time:
    run, kinds, pp = step.run, step.program.kinds, step.job.plan.pp
    spent_s = [0.0] * len(kinds)
    for program, spans in zip(step.program.ranks, run.spans, strict=True):
        for (number, _, _, _), (start_s, end_s) in zip(program.steps, spans, strict=True):
            spent_s[number] += end_s - start_s
    parts_s, actions_s = dict.fromkeys(PARTS, 0.0), defaultdict[str, float](float)
    all_to_all_s, exposed_s, runs = [0.0] * pp, [0.0] * pp, defaultdict[ChunkTime, float](float)
    for kind, count, chunk, send_s, seconds in zip(
        kinds, step.program.counts, run.chunks, run.send_s, spent_s, strict=True
    ):
        # Parts are means over the pool, so they are scaled to the samples that these actions took.
        times = (seconds - count * send_s) / (sum(chunk.parts_s.values()) or 1)
        runs[chunk] += times
        parts_s["pp"] += count * send_s / pp
        actions_s[kind.name] += seconds / pp
        all_to_all_s[kind.rank] += chunk.all_to_all_s * times
        exposed_s[kind.rank] += chunk.parts_s.get("all_to_all", 0) * times
    for chunk, times in runs.items():
        for part, seconds in chunk.parts_s.items():
            parts_s[part] += seconds * times / pp
    pipeline_end_s = max(spans[-1][1] for spans in run.spans)
    idle_s = pipeline_end_s - sum(spent_s) / pp
    gather_s = min(run.first_gather_s, idle_s)
    parts_s["bubble"] = actions_s["bubble"] = max(idle_s - gather_s, 0)
    parts_s["dp"] += gather_s + max(run.reduced_s) - pipeline_end_s + step.last_gather_s
    parts_s["optimizer"] = step.optimizer_s
    parts_s["host"] += step.overhead_s
    actions_s["optimizer"] = step.seconds - sum(actions_s.values())
    rounding_s = 1e-11 * step.seconds
    return Time(
        {part: s * (s > rounding_s) + 0.0 for part, s in parts_s.items()}, dict(actions_s), all_to_all_s, exposed_s
    )


def all_to_all_of(step: Step, time: Time) -> AllToAll:
    job, total_s = step.job, max(time.all_to_all_s)
    rank = time.all_to_all_s.index(total_s)
    if not total_s:
        return AllToAll()
    costs, stages = step.chunks.costs(step.run.pipeline.sites[rank]), step.program.ranks[rank].stages
    calls = np.zeros((2, len(job.traffic().slot_rows)))  # how often each draw travels out, and back
    for stage in stages:
        routed, draws = [block for block in job.stage_blocks[stage] if block.moe], job.stage_draws(stage)
        passes = np.array([all_to_all_counts(block, step.chunks.habits) for block in routed]).reshape(-1, 2)
        for back, own in enumerate(passes.T / draws.shape[1]):
            calls[back] += np.bincount(draws.ravel(), np.repeat(own, draws.shape[1]), calls.shape[1])
    calls *= job.micro_batches / (2 if job.plan.schedule == "dualpipe" else 1)

    pair = max(costs.exchanges, key=lambda pair: float((pair[0].link_copies / pair[0].routes.lanes).max()))
    routes = pair[0].routes
    on_nvlink = routes.kinds == "nvlink"
    rates = job.network.link_bytes_per_s(routes)
    sizes = [exchange.link_copies * costs.token_bytes(exchange.combine) for exchange in pair]
    link_bytes = calls[0] @ sizes[0] + calls[1] @ sizes[1]
    busiest = int((link_bytes / rates).argmax())
    leaves = np.array([start.split()[0] for start, _ in routes.links])

    def busy_s(links: np.ndarray) -> float:
        return sum(float(n @ (size / rates)[:, links].max(1, initial=0)) for n, size in zip(calls, sizes, strict=True))

    exposed_s = min(time.exposed_s[rank], total_s)
    running_s = max(total_s, link_bytes[busiest] / rates[busiest])
    return AllToAll(
        exposed_s=exposed_s,
        hidden_s=total_s - exposed_s if total_s - exposed_s > 1e-9 else 0.0,
        nvlink_bytes=float(link_bytes[leaves == "gpu"].sum()) / job.plan.ep,
        nic_bytes=float(link_bytes[leaves == "nic"].sum()) / job.plan.ep,
        nvlink_s=busy_s(on_nvlink),
        nic_s=busy_s(~on_nvlink),
        bottleneck_link=Link(
            name=" to ".join(routes.links[busiest]),
            kind=str(routes.kinds[busiest]),
            gb_per_s=float(link_bytes[busiest] / running_s) / 1e9,
            limit_gb_per_s=float(rates[busiest]) / 1e9,
        ),
    )


def imbalance_of(step: Step) -> Imbalance:
    job = step.job
    is_even = (
        job.routing.policy == "balanced" and not job.routing.capacity_factor and job.scenario.placement == "contiguous"
    )
    if not job.model.experts or is_even:
        return Imbalance(step.seconds, 0.0)
    balanced_s = Step(job.balanced()).seconds
    traffic = job.traffic()
    slot_rows = traffic.slot_rows.reshape(len(traffic.slot_rows), -1)
    rank_rows = traffic.slot_rows.sum(-1, dtype=float)
    load = (rank_rows / np.maximum(rank_rows.mean(-1, keepdims=True), 1e-9))[
        traffic.draw_of
    ]  # [layers, samples, ranks]
    return Imbalance(
        balanced_step_time_s=balanced_s,
        cost_s=step.seconds - balanced_s,
        expert_imbalance=float((slot_rows.max(1) / np.maximum(slot_rows.mean(1), 1e-9))[traffic.draw_of].mean()),
        rank_imbalance=float(load.max(-1).mean()),
        dropped_share=job.demand.dropped_share,
        hot_ranks=_hot_ranks(step, load) if job.has_hot_experts else (),
    )


def _hot_ranks(step: Step, load: np.ndarray) -> tuple[HotRank, ...]:
    job = step.job
    excess = np.bincount(load.argmax(-1).ravel(), load.max(-1).ravel() - 1, job.plan.ep)
    stage_of = {layer: stage for stage, layers in reversed(list(enumerate(job.stage_moe_layers))) for layer in layers}
    rank_of = {stage: rank for rank, each in reversed(list(enumerate(step.program.ranks))) for stage in each.stages}
    hot = []
    for ep_rank in np.argsort(-excess)[:HOT_RANKS_SHOWN].tolist():
        if excess[ep_rank] > 1e-6:
            by_layer = load[:, :, ep_rank].mean(1)
            layer = int(by_layer.argmax())
            gpu = rank_of[stage_of[layer]] * (job.gpus // job.plan.pp) + ep_rank * job.plan.etp
            share = float(excess[ep_rank] / excess.sum())
            hot.append(HotRank(ep_rank, share, job.model.moe_layer_ids[layer], float(by_layer[layer]), gpu))
    return tuple(hot)
