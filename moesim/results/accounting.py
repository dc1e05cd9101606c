"""Adds up a simulated step: where its time went, what its all-to-alls moved, and which ranks were hot."""

from typing import NamedTuple

import numpy as np

from moesim.cost.price import PRICED_LINKS
from moesim.hardware.fabric import LINKS, link_name
from moesim.hardware.routes import Routes
from moesim.results.result import PARTS, AllToAll, Bottleneck, HotRank, Imbalance, Link
from moesim.train.breakdown import Time, time_of
from moesim.train.order import all_to_all_counts
from moesim.train.step import Step

HOT_RANKS_SHOWN = 5


def account(step: Step) -> Time:
    """With every part in its order, and what a calibration left unexplained."""
    time = time_of(step)
    extra_s = {"unexplained": step.unexplained_s} if step.estimate else {}
    return time._replace(
        breakdown_s=dict.fromkeys(PARTS, 0.0) | time.breakdown_s | extra_s, schedule_s=time.schedule_s | extra_s
    )


def bottleneck_of(step: Step, all_to_all: AllToAll) -> Bottleneck | None:
    job, by_rank = step.job, step.run.link_s
    totals_s = np.array([sum(own.values()) for own in by_rank])
    rank, link = np.unravel_index(totals_s.argmax(), totals_s.shape)
    if not (busy_s := float(totals_s[rank, link])):
        return None
    traffic_s = {traffic: float(link_s[link]) for traffic, link_s in by_rank[rank].items() if link_s[link]}
    traffic_s = dict(sorted(traffic_s.items(), key=lambda each: -each[1]))
    kind, of_tokens = PRICED_LINKS[link], all_to_all.bottleneck_link
    if kind not in LINKS:
        name, kind = f"gpu {job.gpu_of(int(rank), 0)} {kind}", "host"
    elif next(iter(traffic_s)) == "all_to_all" and of_tokens and of_tokens.kind == kind:
        name = of_tokens.name  # routing makes the links of one kind differ
    else:
        gpus = np.append(step.run.pipeline.gpus[rank], job.grid.pipeline_ranks()[rank])
        name = link_name(job.wiring, kind, int(gpus[job.wiring.speed(kind, gpus).argmin()]))
    kind = "pcie" if kind == "nvlink" and job.wiring.pcie else kind
    return Bottleneck(name, kind, busy_s, busy_s / step.seconds, traffic_s)


class TokenTraffic(NamedTuple):
    """A step's dispatches and combines, in the busiest expert-parallel group of the pipeline rank that has the most."""

    pipeline_rank: int
    gpus: range
    routes: Routes
    link_bytes: np.ndarray
    bytes_per_s: np.ndarray
    """Both for each link of `routes`."""
    nvlink_s: float
    nic_s: float
    running_s: float
    """For how long all-to-alls run."""


def token_traffic(step: Step, time: Time) -> TokenTraffic:
    job, total_s = step.job, max(time.all_to_all_s)
    rank = time.all_to_all_s.index(total_s)
    group, stages = step.run.pipeline.groups[rank], step.program.ranks[rank].stages
    calls = np.zeros((2, len(job.traffic().slot_rows)))  # how often each routing sample travels out, and back
    for stage in stages:
        routed, samples = [block for block in job.stage_blocks[stage] if block.moe], job.stage_samples(stage)
        passes = np.array([all_to_all_counts(block, step.chunks.options) for block in routed]).reshape(-1, 2)
        for back, own in enumerate(passes.T / samples.shape[1]):
            calls[back] += np.bincount(samples.ravel(), np.repeat(own, samples.shape[1]), calls.shape[1])
    calls *= job.micro_batches / (2 if job.plan.pipeline_schedule.mirrored else 1)

    def most_copies(gpus: range) -> float:
        dispatch = job.exchanges(gpus)[0]
        return (dispatch.link_copies / dispatch.routes.lanes).max()

    gpus = max(group.ep_groups, key=most_copies)
    pair = job.exchanges(gpus)
    routes = pair[0].routes
    on_nvlink = routes.kinds == "nvlink"
    rates = job.network.link_bytes_per_s(routes)
    sizes = [exchange.link_copies * job.token_bytes(exchange.returns) for exchange in pair]
    link_bytes = calls[0] @ sizes[0] + calls[1] @ sizes[1]

    def busy_s(links: np.ndarray) -> float:
        return sum(float(n @ (size / rates)[:, links].max(1, initial=0)) for n, size in zip(calls, sizes, strict=True))

    running_s = max(total_s, float((link_bytes / rates).max()))
    return TokenTraffic(rank, gpus, routes, link_bytes, rates, busy_s(on_nvlink), busy_s(~on_nvlink), running_s)


def all_to_all_of(step: Step, time: Time) -> AllToAll:
    if not (total_s := max(time.all_to_all_s)):
        return AllToAll()
    job, traffic = step.job, token_traffic(step, time)
    routes, link_bytes, rates = traffic.routes, traffic.link_bytes, traffic.bytes_per_s
    busiest = int((link_bytes / rates).argmax())
    leaves = np.array([start.split()[0] for start, _ in routes.links])
    exposed_s = min(time.exposed_s[traffic.pipeline_rank], total_s)
    return AllToAll(
        exposed_s=exposed_s,
        hidden_s=total_s - exposed_s if total_s - exposed_s > 1e-9 else 0.0,
        nvlink_bytes=float(link_bytes[leaves == "gpu"].sum()) / job.plan.ep,
        nic_bytes=float(link_bytes[leaves == "nic"].sum()) / job.plan.ep,
        nvlink_s=traffic.nvlink_s,
        nic_s=traffic.nic_s,
        bottleneck_link=Link(
            name=" to ".join(routes.links[busiest]),
            kind=str(routes.kinds[busiest]),
            gb_per_s=float(link_bytes[busiest] / traffic.running_s) / 1e9,
            limit_gb_per_s=float(rates[busiest]) / 1e9,
        ),
    )


def imbalance_of(step: Step) -> Imbalance:
    job = step.job
    is_even = (
        job.routing.policy == "balanced" and not job.routing.capacity_factor and job.setup.placement == "contiguous"
    )
    if not job.model.experts or is_even:
        return Imbalance(step.seconds, 0.0)
    balanced_s = Step(job.balanced()).simulated_s + step.unexplained_s
    traffic = job.traffic()
    slot_rows = traffic.slot_rows.reshape(len(traffic.slot_rows), -1)
    rank_rows = traffic.slot_rows.sum(-1, dtype=float)
    load = (rank_rows / np.maximum(rank_rows.mean(-1, keepdims=True), 1e-9))[
        traffic.sample_of
    ]  # [layers, samples, ranks]
    return Imbalance(
        balanced_step_time_s=balanced_s,
        cost_s=step.seconds - balanced_s,
        expert_imbalance=float((slot_rows.max(1) / np.maximum(slot_rows.mean(1), 1e-9))[traffic.sample_of].mean()),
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
            gpu = job.gpu_of(rank_of[stage_of[layer]], ep_rank)
            share = float(excess[ep_rank] / excess.sum())
            hot.append(HotRank(ep_rank, share, job.model.moe_layer_ids[layer], float(by_layer[layer]), gpu))
    return tuple(hot)
