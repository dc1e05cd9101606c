"""Turns a pipeline action into tasks, runs them on the streams, and keeps the outcome for equal actions."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from moesim.cost.kernels import Seconds
from moesim.sim.streams import COMPUTE, Streams, Task
from moesim.train.job import Job
from moesim.train.order import ALL_TO_ALLS, BACKWARD, FORWARD, WEIGHT_TRAFFIC, Habits, Item, issue_order
from moesim.train.plan.sites import Site
from moesim.train.program import Kind
from moesim.train.schedules import sends_block
from moesim.train.weights import RankWeights
from moesim.train.work import SiteCosts, Work


@dataclass(frozen=True, eq=False)
class ChunkTime:
    """Lists have an entry for each sampled micro-batch."""

    seconds: list[float]
    activations_ready_s: list[float]
    gradients_ready_s: list[float]
    parts_s: dict[str, float]
    """Means over samples and ranks, which sum to the mean of `seconds`."""
    all_to_all_s: float
    """Hidden or not."""
    streams: Streams


def _mean(seconds: Seconds) -> float:
    return float(seconds.sum()) / seconds.size if isinstance(seconds, np.ndarray) else seconds


def _pick(seconds: Seconds, draws: Any) -> Seconds:
    """The sampled draws of one layer."""
    return seconds[draws] if isinstance(seconds, np.ndarray) and len(seconds) > 1 else seconds


def _listed(seconds: Seconds, samples: int) -> list[float]:
    values = seconds.ravel().tolist() if isinstance(seconds, np.ndarray) else [seconds]
    return values * (samples // len(values))


class Chunks:
    def __init__(self, job: Job) -> None:
        self.job, plan = job, job.plan
        self.habits = Habits(
            all_to_all=plan.ep > 1,
            a2a_overlap=plan.a2a_overlap,
            shared_overlap=plan.shared_expert_overlap,
            recompute=plan.recompute,
            gathers=job.gathers_every_micro_batch,
            scatters=job.scatters_every_micro_batch,
            prefetches=plan.dp_overlap,
            stops_early=job.software.recompute_stops_early,
        )
        self._costs: dict[Site, SiteCosts] = {}
        self._times: dict[tuple[object, ...], ChunkTime] = {}

    def costs(self, site: Site) -> SiteCosts:
        if site not in self._costs:
            self._costs[site] = SiteCosts(self.job, site)
        return self._costs[site]

    def time(self, kind: Kind, site: Site, weights: RankWeights, record: bool = False) -> ChunkTime:
        job = self.job
        stages = (kind.forward, kind.weight if kind.backward is None else kind.backward)
        content = stages
        if job.shares_draws and job.fold:
            content = tuple(None if stage is None else job.stage_blocks[stage] for stage in stages)  # type: ignore[assignment]
        key = (site, kind.name, content, self.habits.scatters and weights.replicas, record)
        if key not in self._times:
            self._times[key] = self._run(kind, stages, self.costs(site), weights, record)
        return self._times[key]

    def _run(
        self, kind: Kind, stages: tuple[int | None, ...], costs: SiteCosts, weights: RankWeights, record: bool
    ) -> ChunkTime:
        job = self.job
        blocks: list[Any] = [None if stage is None else job.stage_blocks[stage] for stage in stages]
        items = issue_order(blocks[FORWARD], blocks[BACKWARD], kind.name.replace("F&B", "BW"), self.habits)
        paired = kind.name == "F&B"
        draws = self._draws(stages, paired)
        parts_s: dict[str, float] = defaultdict(float)
        tasks, works = [], []
        for item in items:
            block, layer_draws = blocks[item.chain][item.block], draws.get((item.chain, item.block))
            if item.what in ALL_TO_ALLS:
                tasks.append(self.all_to_all(item, costs, layer_draws, paired))
            elif item.what in WEIGHT_TRAFFIC:
                tasks.append(self._weight_traffic(item, weights, block))
            elif work := costs.works(block).get((item.what, item.phase)):
                works.append((len(tasks), item, work, layer_draws))
                awaits = [("gather", item.chain, item.block)] * self.habits.gathers + [item.chain] * (
                    not item.independent
                )
                if self.habits.scatters and not self.habits.prefetches:
                    awaits.append(("scatter", item.chain, item.block + 1))
                seconds = _pick(work.seconds, layer_draws)
                tasks.append(
                    Task(
                        work.name, COMPUTE, item.chain, seconds, work.host_s, tuple(awaits), detail=(work, layer_draws)
                    )
                )
                for part, part_s in work.parts.items():
                    parts_s[part] += _mean(part_s if job.shares_draws else _pick(part_s, layer_draws))
        self._slow_down(tasks, works, paired, parts_s)

        arrays = any(isinstance(task.seconds, np.ndarray) for task in tasks)
        # Unless a blocking send has just stopped it, the host is ahead of the GPU when a chunk begins. It cannot be so
        # for ever, so a chunk still takes at least its launches' time.
        launches_s = sum(task.host_s for task in tasks)
        stopped = job.plan.pp > 1 and sends_block(job.plan.schedule, job.plan.a2a_overlap)
        streams = Streams(arrays, 0.0 if stopped else launches_s, job.constants.host_serial_share, record)
        last_input_gradient = max((at for at, item, _, _ in works if item.phase == "B"), default=-1)
        gradients_s = None
        for at, task in enumerate(tasks):
            streams.run(task)
            if at == last_input_gradient and job.plan.a2a_overlap:  # the last weight gradients hide the send
                gradients_s = streams.produced_s(BACKWARD)
        seconds = streams.finish(launches_s)
        for part, idle_s in streams.idle_s.items():
            parts_s[part] += _mean(idle_s)
        samples = np.size(seconds)
        return ChunkTime(
            seconds=_listed(seconds, samples),
            activations_ready_s=_listed(streams.latest(streams.produced_s(FORWARD), launches_s), samples),
            gradients_ready_s=_listed(
                seconds if gradients_s is None else streams.latest(gradients_s, launches_s), samples
            ),
            parts_s=parts_s,
            all_to_all_s=sum(_mean(task.seconds) for task in tasks if task.part == "all_to_all"),
            streams=streams,
        )

    def _draws(self, stages: tuple[int | None, ...], paired: bool) -> dict[tuple[int, int], Any]:
        """For each (chain, block) that routes. The two halves of a pair are different micro-batches."""
        found: dict[tuple[int, int], Any] = {}
        for chain, stage in enumerate(stages):
            if stage is not None:
                draws = self.job.stage_draws(stage)
                if paired and chain == BACKWARD and draws.shape[1] > 1:
                    draws = np.roll(draws, draws.shape[1] // 2, axis=1)
                routed = [(chain, at) for at, block in enumerate(self.job.stage_blocks[stage]) if block.moe]
                found.update(zip(routed, draws, strict=True))
        return found

    def all_to_all(self, item: Item, costs: SiteCosts, draws: Any, paired: bool) -> Task:
        slowdown = self.job.constants.overlapped_transfer_slowdown if paired else 1
        return Task(
            name=f"{item.what} {item.phase}",
            stream="all-to-all",
            chain=item.chain,
            seconds=_pick(costs.all_to_all_s[item.returns], draws) * slowdown,
            host_s=costs.host.all_to_all_s,
            key=item.chain,
            part="all_to_all",
            sync_s=costs.host.sync_s if item.what == "dispatch" and item.phase != "B" else None,
        )

    def _weight_traffic(self, item: Item, weights: RankWeights, block: Any) -> Task:
        time_of = weights.gather_s if item.what == "gather" else weights.scatter_s
        # Flows that meet on the NICs take turns; otherwise each has its own stream.
        stream = "all-to-all" if weights.shares_nics_with_tokens else "data-parallel"
        key = (item.what, item.chain, item.block)
        return Task(
            f"{item.what} {block.name}", stream, item.chain, time_of(weights.of_block(block)), 0.0, key=key, part="dp"
        )

    def _slow_down(
        self, tasks: list[Task], works: list[tuple[int, Item, Work, Any]], paired: bool, parts_s: dict[str, float]
    ) -> None:
        """Tensor-core kernels lose the SMs that communication holds, for the share of their time that it runs."""
        job, plan = self.job, self.job.plan

        def loss(sms: float, part: str, beneath: list[tuple[int, Item, Work, Any]], always: bool = False) -> float:
            transfer_s = sum(_mean(task.seconds) for task in tasks if task.part == part)
            compute_s = sum(_mean(tasks[at].seconds) for at, *_ in beneath)
            share = 1 if always else min(transfer_s / compute_s, 1) if compute_s else 0
            return share * job.sm_loss(sms)

        reserved = job.software.reserves_sms and plan.ep > 1 and plan.a2a_overlap
        # Outside a pair, only these run beneath their own chunk's all-to-all.
        hidden = ("shared", "experts") if plan.a2a_overlap else ("shared",) if plan.shared_expert_overlap else ()
        beneath = [
            (at, item, work, draws)
            for at, item, work, draws in works
            if work.in_layer and (paired or reserved or (item.independent and item.what in hidden))
        ]
        tokens_loss = loss(job.dispatcher_sms, "all_to_all", beneath, reserved) if beneath else 0
        nccl_sms = min(job.constants.ring_sms, job.topology.sms / 2)
        weights_loss = loss(nccl_sms, "dp", works) if self.habits.scatters and plan.dp_overlap else 0
        slowed = {at for at, *_ in beneath}
        for at, _, work, draws in works if weights_loss else beneath:
            lost_s = _pick(work.tensor_core_s, draws) * (weights_loss + tokens_loss * (at in slowed))
            parts_s["sm_contention"] += _mean(lost_s)
            tasks[at] = tasks[at]._replace(seconds=tasks[at].seconds + lost_s)
