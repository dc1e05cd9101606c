"""Adds up a simulated step: where its time went, what its all-to-alls moved, and which ranks were hot."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from moesim.cost.price import IDLE_LINKS, PRICED_LINKS, LinkSeconds
from moesim.hardware.fabric import LINKS, link_name
from moesim.results.result import PARTS, AllToAll, Bottleneck, HotRank, Imbalance, Link
from moesim.sim.events import Activity
from moesim.train.chunks import ChunkTime
from moesim.train.order import all_to_all_counts
from moesim.train.run import Run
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
    """Every part is measured by itself, so that their sum checks the simulation."""
    run, program, pp = step.run, step.program, step.job.plan.pp
    chunks, table = step.chunks_of(run.pipeline, explain=True), program.table
    starts_s, ends_s = np.concatenate(run.events.starts_s), np.concatenate(run.events.ends_s)
    number = {chunk: at for at, chunk in enumerate(dict.fromkeys(chunks))}
    pool = max(len(chunk.seconds) for chunk in number)
    pools_s = np.array([chunk.seconds * (pool // len(chunk.seconds)) for chunk in number])
    samples = (table.micro_batch + np.array([worker.first_sample for worker in run.workers])[table.rank]) % pool
    alone_s = np.bincount(table.kind, pools_s[np.array([number[chunk] for chunk in chunks])[table.kind], samples])
    spent_s, means_s = np.bincount(table.kind, ends_s - starts_s), pools_s.mean(1).tolist()

    parts_s, actions_s = dict.fromkeys(PARTS, 0.0), defaultdict[str, float](float)
    all_to_all_s, exposed_s, runs = [0.0] * pp, [0.0] * pp, defaultdict[ChunkTime, float](float)
    for kind, count, chunk, activity, alone, spent in zip(
        program.kinds, program.counts, chunks, run.activities, alone_s.tolist(), spent_s.tolist(), strict=False
    ):
        times = alone / (means_s[number[chunk]] or 1)  # parts are means over the pool, not over these samples
        held_s = count * activity.held_s
        shared_s = spent - alone - held_s
        traffic = _slowed_traffic(chunk, activity, run.link_s[kind.rank]) if shared_s > 1e-12 else "pp"
        runs[chunk] += times
        parts_s["pp"] += held_s / pp
        parts_s[traffic] += shared_s / pp
        actions_s[kind.name] += spent / pp
        slowed_s = shared_s if traffic == "all_to_all" else 0.0
        all_to_all_s[kind.rank] += chunk.all_to_all_s * times + slowed_s
        exposed_s[kind.rank] += chunk.parts_s.get("all_to_all", 0) * times + slowed_s
    for chunk, times in runs.items():
        for part, seconds in chunk.parts_s.items():
            parts_s[part] += seconds * times / pp

    bubble_s, sends_s, gathers_s = (seconds / pp for seconds in _idle_s(run, starts_s, ends_s))
    closing_s = gathers_s + max(run.reduced_s) - float(ends_s.max()) + step.last_gather_s
    parts_s["bubble"], parts_s["optimizer"] = bubble_s, step.optimizer_s
    parts_s["pp"] += sends_s
    parts_s["dp"] += closing_s
    parts_s["host"] += step.overhead_s
    actions_s["bubble"], actions_s["optimizer"] = bubble_s + sends_s, closing_s + step.optimizer_s + step.overhead_s
    rounding_s = 1e-10 * step.seconds
    parts_s = {part: seconds if abs(seconds) > rounding_s else 0.0 for part, seconds in parts_s.items()}
    return Time(parts_s, dict(actions_s), all_to_all_s, exposed_s)


def _slowed_traffic(chunk: ChunkTime, activity: Activity, rank_link_s: dict[str, LinkSeconds]) -> str:
    """Of the traffic that an action waits for: the kind that has most links in common with the rank's other flows."""
    held = [
        np.multiply(send.flow.use.shares, send.flow.seconds)
        for send in activity.sends
        if send.blocks and send.flow.seconds
    ]
    own, others_s = chunk.link_s | {"pp": sum(held, IDLE_LINKS)}, rank_link_s["dp"] + rank_link_s.get("pp", 0)
    return max(own, key=lambda traffic: own[traffic] @ others_s)


def _idle_s(run: Run, starts_s: np.ndarray, ends_s: np.ndarray) -> tuple[float, float, float]:
    """Over all ranks: waiting for another rank's work, for a send that is under way, and for weights."""
    program, table = run.program, run.program.table
    first = np.searchsorted(table.rank, np.arange(len(program.ranks)))
    free_s = np.roll(ends_s, 1)
    free_s[first] = 0
    sent_s = np.maximum(free_s, np.append(ends_s, 0)[table.senders].max(1))
    sent_s, arrived_s = np.minimum(sent_s, starts_s), starts_s.copy()
    for rank, action in run.gathered_for:
        at, needs = first[rank] + action, program.ranks[rank].steps[action].needs
        arrived_s[at] = max([sent_s[at], *(run.events.arrivals_s[message] for message in needs)])
    drained_s = sum(ends_s.max() - own[-1] for own in run.events.ends_s)
    # Later ranks wait for the first one's weights too.
    passed_on_s = np.minimum(sent_s[first], starts_s[first].min()).sum()
    return (
        float((sent_s - free_s).sum() + drained_s - passed_on_s),
        float((arrived_s - sent_s).sum()),
        float((starts_s - arrived_s).sum() + passed_on_s),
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


def all_to_all_of(step: Step, time: Time) -> AllToAll:
    job, total_s = step.job, max(time.all_to_all_s)
    rank = time.all_to_all_s.index(total_s)
    if not total_s:
        return AllToAll()
    group, stages = step.run.pipeline.groups[rank], step.program.ranks[rank].stages
    calls = np.zeros((2, len(job.traffic().slot_rows)))  # how often each routing sample travels out, and back
    for stage in stages:
        routed, samples = [block for block in job.stage_blocks[stage] if block.moe], job.stage_samples(stage)
        passes = np.array([all_to_all_counts(block, step.chunks.options) for block in routed]).reshape(-1, 2)
        for back, own in enumerate(passes.T / samples.shape[1]):
            calls[back] += np.bincount(samples.ravel(), np.repeat(own, samples.shape[1]), calls.shape[1])
    calls *= job.micro_batches / (2 if job.plan.pipeline_schedule.mirrored else 1)

    pair = max(map(job.exchanges, group.ep_groups), key=lambda pair: (pair[0].link_copies / pair[0].routes.lanes).max())
    routes = pair[0].routes
    on_nvlink = routes.kinds == "nvlink"
    rates = job.network.link_bytes_per_s(routes)
    sizes = [exchange.link_copies * job.token_bytes(exchange.returns) for exchange in pair]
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
        job.routing.policy == "balanced" and not job.routing.capacity_factor and job.setup.placement == "contiguous"
    )
    if not job.model.experts or is_even:
        return Imbalance(step.seconds, 0.0)
    balanced_s = Step(job.balanced()).seconds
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
