"""Where the time of a simulated step went."""

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from moesim.cost.price import IDLE_LINKS, LinkSeconds
from moesim.sim.events import Activity
from moesim.train.chunks import ChunkTime
from moesim.train.run import Run

if TYPE_CHECKING:
    from moesim.train.step import Step


class Time(NamedTuple):
    breakdown_s: dict[str, float]
    schedule_s: dict[str, float]
    """Both are means over the pipeline ranks."""
    all_to_all_s: list[float]
    exposed_s: list[float]
    """Of that, for each pipeline rank."""


def time_of(step: "Step") -> Time:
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

    parts_s, actions_s = defaultdict[str, float](float), defaultdict[str, float](float)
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
    rounding_s = 1e-10 * step.simulated_s
    breakdown_s = {part: seconds for part, seconds in parts_s.items() if abs(seconds) > rounding_s}
    return Time(breakdown_s, dict(actions_s), all_to_all_s, exposed_s)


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
