"""One training step: the schedule on the event simulation, then the gradient traffic and the optimizer."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moesim.base.errors import InputError
from moesim.base.units import GIB
from moesim.model.blocks import table_parameters
from moesim.model.kernels import BF16_BYTES
from moesim.routing.placement import count_slots
from moesim.scenario.scenario import Scenario
from moesim.sim.events import Timing, run_events
from moesim.train.chunks import Chunks, ChunkTime
from moesim.train.job import Job, Shared
from moesim.train.memory import StageMemory, buffer_bytes, stage_memory
from moesim.train.plan.defaults import complete_plan, degree_candidates
from moesim.train.plan.sites import Pipeline
from moesim.train.program import Kind, compile_program, peak_held
from moesim.train.schedules import sends_block
from moesim.train.weights import RankWeights

# Layers that share a pool of draws start at different places in it on each rank. A prime keeps those places apart.
SAMPLE_STRIDE = 37


class RankMemory(NamedTuple):
    """Of the fullest GPU of one pipeline rank."""

    parts_bytes: dict[str, float]
    ep_rank: int

    @property
    def gib(self) -> float:
        return sum(self.parts_bytes.values()) / GIB


@dataclass(frozen=True, eq=False)
class Run:
    """One pipeline through one step."""

    pipeline: Pipeline
    chunks: list[ChunkTime]
    """For each kind of action in the program."""
    send_s: list[float]
    """For each kind: how long its sends hold the rank."""
    spans: list[list[tuple[float, float]]]
    first_gather_s: float
    """What the first forward waits for its weights."""
    reduced_s: list[float]
    """For each rank: when its gradients are reduced."""


class Step:
    def __init__(self, job: Job) -> None:
        self.job, plan = job, job.plan
        self.program = compile_program(plan.schedule, plan.pp, plan.vp, job.micro_batches, plan.a2a_overlap)
        self.weights = [RankWeights(job, rank, each.stages) for rank, each in enumerate(self.program.ranks)]
        self.chunks = Chunks(job)

    @cached_property
    def memory(self) -> list[RankMemory]:
        job = self.job
        rows = job.traffic().slot_rows.sum(-1, dtype=float) if job.model.experts else np.zeros((1, 1))
        if job.fold and (rows == rows[:, :1]).all():
            rows = rows[:, :1]
        by_content: dict[object, StageMemory] = {}
        found = []
        for rank, weights in zip(self.program.ranks, self.weights, strict=True):
            stages = []
            for stage in rank.stages:
                key = job.stage_blocks[stage] if job.shares_draws else stage
                if key not in by_content:
                    by_content[key] = stage_memory(job, stage, rows)
                stages.append(by_content[key])
            activations = peak_held(
                rank,
                [size for each in stages for size in (each.kept, each.deferred)],
                np.max([each.one_layer for each in stages], 0),
            )
            scratch = np.max([each.scratch for each in stages], 0)
            fullest = int((activations + scratch).argmax())
            buffers = buffer_bytes(job, (block for stage in rank.stages for block in job.stage_blocks[stage]))
            parts = {"activations": float(activations[fullest]), "workspace": float(scratch[fullest]) + buffers}
            found.append(RankMemory(weights.state_bytes() | parts, fullest))
        return found

    @property
    def peak_memory_gib(self) -> float:
        return max(rank.gib for rank in self.memory)

    @property
    def memory_limit_gib(self) -> float:
        return max(self.job.topology.memory_gib - self.job.constants.runtime_reserve_gib, 0)

    @property
    def fits(self) -> bool:
        return self.peak_memory_gib <= self.memory_limit_gib

    @cached_property
    def run(self) -> Run:
        """The pipeline that finishes last; the others wait for it."""
        return max(map(self._simulate, self.job.pipelines), key=lambda run: max(run.reduced_s))

    @cached_property
    def optimizer_s(self) -> float:
        """Clipping needs the norm of every gradient, so all ranks start together and the slowest counts."""
        job = self.job
        slowdowns = [
            max(max(each.sites[rank].slowdown, default=1) for each in job.pipelines) for rank in range(job.plan.pp)
        ]
        return max(weights.optimizer_s() * slowdown for weights, slowdown in zip(self.weights, slowdowns, strict=True))

    @cached_property
    def last_gather_s(self) -> float:
        """Gathering the updated weights, where nothing hides it."""
        if self.job.plan.dp_overlap or self.job.gathers_every_micro_batch:
            return 0.0
        return max(weights.gather_s(weights.total) for weights in self.weights)

    @property
    def overhead_s(self) -> float:
        return self.job.constants.step_overhead_ms * 1e-3

    @property
    def seconds(self) -> float:
        return max(self.run.reduced_s) + self.optimizer_s + self.last_gather_s + self.overhead_s

    def sample_offset(self, rank: int) -> int:
        return rank * SAMPLE_STRIDE if self.job.shares_draws else 0

    def _simulate(self, pipeline: Pipeline) -> Run:
        job, kinds = self.job, self.program.kinds
        chunks = [self.chunks.time(kind, pipeline.sites[kind.rank], self.weights[kind.rank]) for kind in kinds]
        size = job.plan.tokens_per_rank * job.model.hidden * BF16_BYTES
        by_link = {link: job.network.collective_s("sendrecv", link, size) for link in set(pipeline.links)}
        link_s = [by_link[link] for link in pipeline.links]
        gates_s = self._weights_arrive_s(chunks)
        blocks = sends_block(job.plan.schedule, job.plan.a2a_overlap)
        timings, send_s, known = [], [], {}
        for kind, chunk in zip(kinds, chunks, strict=True):
            sends = tuple((gradient, self._flight_s(kind, to, link_s)) for gradient, to in kind.sends)
            send_s.append(sum(flight_s for _, flight_s in sends) if blocks else 0.0)
            if (key := (chunk, sends, self.sample_offset(kind.rank) % len(chunk.seconds))) not in known:
                known[key] = self._samples(*key, blocks)
            timings.append(Timing(known[key], gates_s.get((kind.rank, kind.forward), 0.0)))
        spans = run_events([rank.steps for rank in self.program.ranks], timings, self.program.messages)
        reduced_s = [self._reduced_s(rank, spans[rank], chunks) for rank in range(job.plan.pp)]
        holders = [rank for rank, weights in enumerate(self.weights) if weights.holds_embedding]
        # A tied head or MTP keeps a copy of the embedding. DualPipe's mirror image is already among the replicas.
        if len(holders) > 1 + (job.plan.schedule == "dualpipe"):
            size = table_parameters(job.model, job.plan.tp) * job.grad_bytes
            summed_s = max(reduced_s[rank] for rank in holders) + job.network.collective_s(
                "all_reduce", pipeline.links[-1], size
            )
            reduced_s = [summed_s if rank in holders else seconds for rank, seconds in enumerate(reduced_s)]
        return Run(pipeline, chunks, send_s, spans, gates_s.get((0, 0), 0.0), reduced_s)

    def _samples(
        self, chunk: ChunkTime, sends: tuple[tuple[bool, float], ...], first: int, blocks: bool
    ) -> list[tuple[float, list[float]]]:
        """For each micro-batch until the pool repeats: the action's length, and when each of its sends lands."""
        pool = len(chunk.seconds)
        taken = [(first + turn) % pool for turn in range(min(pool, self.job.micro_batches))]
        if blocks:
            held_s = sum(flight_s for _, flight_s in sends)
            return [(chunk.seconds[at] + held_s, [chunk.seconds[at] + held_s] * len(sends)) for at in taken]
        ready_s = (chunk.activations_ready_s, chunk.gradients_ready_s)
        return [(chunk.seconds[at], [ready_s[gradient][at] + s for gradient, s in sends]) for at in taken]

    @staticmethod
    def _flight_s(kind: Kind, to_rank: int, link_s: list[float]) -> float:
        if to_rank == kind.rank:
            return 0.0
        return link_s[min(kind.rank, to_rank) if abs(kind.rank - to_rank) == 1 else -1]

    def _bucket_share(self, stage: int) -> float:
        """Weights and gradients move a block at a time, so this share of a stage's traffic cannot hide."""
        return 1 / max(len(self.job.stage_blocks[stage]), 1)

    def _room_s(self, rank: int, chunk: ChunkTime, seconds: float) -> float:
        """How much of a chunk can hide weight traffic: not the time in which its tokens fill the same NICs."""
        shared = chunk.all_to_all_s and self.weights[rank].shares_nics_with_tokens
        return max(seconds - chunk.all_to_all_s, 0) if shared else seconds

    def _weights_arrive_s(self, chunks: list[ChunkTime]) -> dict[tuple[int, int | None], float]:
        """The earliest start of a forward, by (rank, stage), while weights are still being gathered."""
        job = self.job
        if not job.plan.dp_overlap or job.gathers_every_micro_batch:
            return {}
        forward_s = {
            (k.rank, k.forward): self._room_s(k.rank, c, c.seconds[0])
            for k, c in zip(self.program.kinds, chunks, strict=True)
            if k.name == "F"
        }
        gates_s: dict[tuple[int, int | None], float] = {}
        for rank, weights in enumerate(self.weights):
            done_s = 0.0
            for stage, parameters in weights.by_stage.items():
                gather_s, share = weights.gather_s(parameters), self._bucket_share(stage)
                hidden_s = (1 - share) * min(gather_s, forward_s.get((rank, stage), 0.0))
                done_s += gather_s
                gates_s[rank, stage] = done_s - hidden_s
        return gates_s

    def _reduced_s(self, rank: int, spans: list[tuple[float, float]], chunks: list[ChunkTime]) -> float:
        weights, end_s = self.weights[rank], spans[-1][1]
        if not self.job.plan.dp_overlap:
            return end_s + weights.final_reduce_s(weights.total)
        done_s = 0.0
        for stage, action in sorted(self.program.ranks[rank].last_weight.items(), key=lambda each: each[1]):
            reduce_s, (start_s, finish_s) = weights.final_reduce_s(weights.by_stage[stage]), spans[action]
            room_s = self._room_s(rank, chunks[self.program.ranks[rank].steps[action].kind], finish_s - start_s)
            hidden_s = (1 - self._bucket_share(stage)) * min(reduce_s, room_s)
            done_s = max(done_s, finish_s - hidden_s) + reduce_s
        return max(done_s, end_s)


def prepare(scenario: Scenario, shared: Shared | None = None, fold: bool = True) -> Step:
    """Settle the plan. With no degree named, take the least model parallelism that fits, or else that comes closest."""
    steps, refusals = [], []
    shared = {} if shared is None else shared
    slots = count_slots(scenario.placement, scenario.model)
    for candidate in degree_candidates(scenario.plan, scenario.model, scenario.topology, scenario.gpus):
        try:
            plan = complete_plan(candidate, scenario.model, scenario.topology, scenario.gpus, slots)
            step = Step(Job(scenario, plan, shared, fold))
        except InputError as refusal:
            refusals.append(refusal)
            continue
        if candidate is scenario.plan or step.fits:
            return step
        steps.append(step)
    if not steps:
        raise refusals[0]
    return min(steps, key=lambda step: step.peak_memory_gib)
