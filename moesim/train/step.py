"""One training step: the schedule on the event simulation, then the gradient traffic and the optimizer."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from moesim.base.errors import InputError
from moesim.base.units import GIB
from moesim.routing.placement import count_slots
from moesim.train.allocator import Unallocated, unallocated_bytes
from moesim.train.chunks import Chunks, ChunkTime
from moesim.train.estimate import Estimate
from moesim.train.faults import FAULTS, without_unexplained
from moesim.train.job import Job, Setup
from moesim.train.memory import StageMemory, buffer_bytes, stage_memory
from moesim.train.optimizer import optimizer_s
from moesim.train.plan.defaults import complete_plan, degree_candidates
from moesim.train.program import RankProgram, compile_program, peak_held
from moesim.train.rank_groups import Pipeline, RankGroup
from moesim.train.run import Run
from moesim.train.shared import Shared
from moesim.train.weights import RankWeights

NEAR_LIMIT = 0.03


class RankMemory(NamedTuple):
    """Of the most loaded GPU of one pipeline rank."""

    parts_bytes: dict[str, float]
    ep_rank: int
    unallocated: Unallocated
    host_bytes: float
    """What it offloads."""

    @property
    def gib(self) -> float:
        return sum(self.parts_bytes.values()) / GIB


class Step:
    def __init__(self, job: Job) -> None:
        self.job, plan = job, job.plan
        self.program = compile_program(plan.schedule, plan.pp, plan.vp, job.micro_batches, plan.a2a_overlap)
        self.weights = [RankWeights(job, rank, each.stages) for rank, each in enumerate(self.program.ranks)]
        self.chunks = Chunks(job)
        self._chunk_times: dict[tuple[RankGroup, ...], list[ChunkTime]] = {}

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
                key = job.stage_blocks[stage] if job.layers_share_samples else stage
                if key not in by_content:
                    by_content[key] = stage_memory(job, stage, rows)
                stages.append(by_content[key])
            found.append(self._rank_memory(rank, weights, stages))
        return found

    def _rank_memory(self, rank: RankProgram, weights: RankWeights, stages: list[StageMemory]) -> RankMemory:
        job, state = self.job, weights.state_bytes()
        one_layer, scratch, restored, layer_scratch = np.max([each[3:] for each in stages], 0)
        holdings = [size for each in stages for size in (each.kept, each.deferred)]
        activations = peak_held(rank, holdings, one_layer, restored)
        passing = activations + scratch
        if job.software.fsdp2 and job.plan.gathers_every_micro_batch and job.micro_batches == 1 and job.plan.pp == 1:
            # Gradients fill up while activations drain, so the peak is at one end of backward.
            shards = 0 if weights.has_gradients_on_host else weights.shard * job.grad_bytes
            if passing.max() > (one_layer + layer_scratch).max() + shards:
                state["gradients"] = max(state["gradients"] - shards, 0)
            else:
                activations, scratch = one_layer, layer_scratch
        at = int((activations + scratch).argmax())
        blocks = [block for stage in rank.stages for block in job.stage_blocks[stage]]
        parts = {"activations": float(activations[at]), "workspace": float(scratch[at]) + buffer_bytes(job, blocks)}
        unallocated = unallocated_bytes(job, float(passing[at]), any(block.moe for block in blocks))
        host_bytes = weights.host_bytes()
        if "activations" in job.plan.offload:
            on_host = [size for each in stages for size in (each.offloaded, 0 * each.offloaded)]
            host_bytes += float(peak_held(rank, on_host, 0 * restored, 0 * restored).mean())
        return RankMemory(state | parts, at, unallocated, host_bytes)

    @property
    def peak_memory_gib(self) -> float:
        """Allocated."""
        return max(rank.gib for rank in self.memory)

    def reserved_gib(self, rank: RankMemory) -> float:
        wanted_gib, least_gib = (rank.gib + size / GIB for size in rank.unallocated)
        return max(min(wanted_gib, self.memory_limit_gib), least_gib)

    @property
    def peak_reserved_gib(self) -> float:
        return max(map(self.reserved_gib, self.memory))

    @property
    def memory_limit_gib(self) -> float:
        return max(self.job.topology.memory_gib - self.job.constants.runtime_reserve_gib, 0)

    @property
    def fits(self) -> bool:
        return self.peak_reserved_gib <= self.memory_limit_gib and self.fits_host

    @property
    def host_memory_gib(self) -> float:
        """What the GPUs of one node offload. A node that holds several pipeline ranks is taken to hold the fullest."""
        job, sizes = self.job, sorted((rank.host_bytes for rank in self.memory), reverse=True)
        ranks = max(job.gpus_per_node // (job.gpus // job.plan.pp), 1)
        return job.gpus_per_node * sum(sizes[:ranks]) / ranks / GIB

    @property
    def fits_host(self) -> bool:
        return not self.job.plan.offload or self.host_memory_gib <= self.job.topology.host_memory_gib

    @property
    def is_near_limit(self) -> bool:
        """It fits only if the allocator keeps emptying its cache, or by less than the error of this prediction."""
        return self.fits and self.peak_reserved_gib > (1 - NEAR_LIMIT) * self.memory_limit_gib

    def chunks_of(self, pipeline: Pipeline, explain: bool = False) -> list[ChunkTime]:
        """For each kind of action in the program."""
        known = self._chunk_times.get(pipeline.groups)
        if known is None or (explain and any(chunk.spans is None for chunk in known)):
            known = self._chunk_times[pipeline.groups] = [
                self.chunks.time(kind, pipeline.groups[kind.rank], self.weights[kind.rank], explain)
                for kind in self.program.kinds
            ]
        return known

    @cached_property
    def run(self) -> Run:
        """The pipeline that finishes last; the others wait for it."""
        job = self.job
        runs = (Run(job, self.program, self.weights, each, self.chunks_of(each)) for each in job.pipelines)
        return max(runs, key=lambda run: max(run.reduced_s))

    @property
    def host_busy_s(self) -> float:
        """Launching kernels, on the pipeline rank that launches the most."""
        kinds, chunks = self.program.kinds, self.run.chunks
        launches_s = [runs * chunk.host_s for runs, chunk in zip(self.program.counts, chunks, strict=True)]
        return float(np.bincount([kind.rank for kind in kinds], launches_s).max())

    @cached_property
    def optimizer_s(self) -> float:
        """Clipping needs the norm of every gradient, so all ranks start together and the slowest counts."""
        job = self.job
        slowdowns = [
            max(max(each.groups[rank].slowdown, default=1) for each in job.pipelines) for rank in range(job.plan.pp)
        ]
        return max(optimizer_s(weights) * slowdown for weights, slowdown in zip(self.weights, slowdowns, strict=True))

    @cached_property
    def last_gather_s(self) -> float:
        """Gathering the updated weights, where nothing hides it."""
        if self.job.plan.dp_overlap or self.job.plan.gathers_every_micro_batch:
            return 0.0
        return max(weights.gather(weights.total).seconds for weights in self.weights)

    @property
    def overhead_s(self) -> float:
        return self.job.constants.step_overhead_ms * 1e-3

    @property
    def simulated_s(self) -> float:
        return max(self.run.reduced_s) + self.optimizer_s + self.last_gather_s + self.overhead_s

    @cached_property
    def estimate(self) -> Estimate | None:
        """None unless the topology holds measured steps."""
        unexplained = self.job.topology.unexplained
        return Estimate(self, unexplained) if unexplained else None

    @property
    def seconds(self) -> float:
        return self.estimate.seconds if self.estimate else self.simulated_s

    @property
    def unexplained_s(self) -> float:
        return self.seconds - self.simulated_s

    def with_fault(self, name: str, size: float) -> "Step":
        """The same plan, or this step if the fault cannot touch it."""
        if FAULTS[name].ruled_out(self):
            return self
        return Step(self.job.with_setup(FAULTS[name].apply(without_unexplained(self.job.setup), size)))


def prepare(setup: Setup, shared: Shared | None = None, fold: bool = True) -> Step:
    """Resolve the plan. With no degree named, take the least model parallelism that fits, or else the closest."""
    steps, errors, shared = [], [], shared or Shared()
    slots = count_slots(setup.placement, setup.model)
    for candidate in degree_candidates(setup.plan, setup.model, setup.topology, setup.gpus):
        try:
            plan = complete_plan(candidate, setup.model, setup.topology, setup.gpus, slots)
            step = Step(Job(setup, plan, shared, fold))
        except InputError as error:
            errors.append(error)
            continue
        if candidate is setup.plan or step.fits:
            return step
        steps.append(step)
    if not steps:
        raise errors[0]
    return min(steps, key=lambda step: step.peak_reserved_gib)
