"""A pipeline rank's weights: the memory of their state, their data-parallel traffic, and the optimizer's time."""

from collections.abc import Sequence
from typing import NamedTuple

from moesim.model.blocks import Block, table_parameters
from moesim.model.kernels import BF16_BYTES, FP32_BYTES, Memory
from moesim.train.job import Job

ADAM_LAUNCHES = 8


class Parameters(NamedTuple):
    dense: int
    experts: int


class RankWeights:
    def __init__(self, job: Job, pipeline_rank: int, stages: Sequence[int]) -> None:
        self.job = job
        self.replicas = job.replicas(pipeline_rank)
        self._by_block = {block: self._own_parameters(block) for block in set(job.blocks)}
        self.by_stage: dict[int, Parameters] = {}
        tables: set[str] = set()
        for stage in stages:
            # MTP reads the embedding, and a tied head is the embedding; a rank holds each table once.
            letters = job.layout[stage]
            needed = {"embedding"} if "E" in letters or "m" in letters else set()
            needed |= {"embedding" if job.model.tied_embeddings else "head"} if "L" in letters else set()
            own = [self._by_block[block] for block in job.stage_blocks[stage]]
            dense = sum(each.dense for each in own) + len(needed - tables) * table_parameters(job.model, job.plan.tp)
            self.by_stage[stage] = Parameters(dense, sum(each.experts for each in own))
            tables |= needed
        self.holds_embedding = "embedding" in tables
        self.total = Parameters(*map(sum, zip(*self.by_stage.values(), strict=True)))
        self.shard = sum(count / group.shards.size for count, group in zip(self.total, self.replicas, strict=True))

    def _own_parameters(self, block: Block) -> Parameters:
        return Parameters(block.parameters(False), block.parameters(True) * self.job.local_experts)

    def of_block(self, block: Block) -> Parameters:
        """With the table that the embedding or the loss uses."""
        own = self._by_block[block]
        return own if block.is_layer else Parameters(own.dense + table_parameters(self.job.model, self.job.plan.tp), 0)

    @property
    def shares_nics_with_tokens(self) -> bool:
        return max(ring.domains for group in self.replicas for ring in group) > 1 and self.job.ep_ring.domains > 1

    def gather_s(self, parameters: Parameters) -> float:
        return self._traffic_s("all_gather", parameters, BF16_BYTES)

    def scatter_s(self, parameters: Parameters) -> float:
        return self._traffic_s("reduce_scatter", parameters, self.job.grad_bytes)

    def _traffic_s(self, op: str, parameters: Parameters, bytes_each: int) -> float:
        sizes = zip(parameters, self.replicas, strict=True)
        return sum(
            self.job.network.collective_s(op, group.shards, count * bytes_each) for count, group in sizes if count
        )

    def final_reduce_s(self, parameters: Parameters) -> float:
        """Gradient traffic that happens once a step."""
        job = self.job
        seconds = 0.0 if job.scatters_every_micro_batch else self.scatter_s(parameters)
        for count, group in zip(parameters, self.replicas, strict=True):
            if count:
                seconds += job.network.collective_s(
                    "all_reduce", group.copies, count / group.shards.size * job.grad_bytes
                )
        if parameters.experts and (spare := job.placement.slot_count - job.model.experts):
            # A redundant expert swaps gradients with its original; a rank does so for as many as it may hold.
            share = min(2 * spare / job.placement.slot_count, 1)
            seconds += job.network.collective_s("sendrecv", job.ep_ring, parameters.experts * share * job.grad_bytes)
        return seconds

    @property
    def moment_bytes(self) -> int:
        return 2 * (FP32_BYTES if self.job.plan.optimizer_precision == "fp32" else BF16_BYTES)

    def optimizer_s(self) -> float:
        """The gradient norm, Adam, the copy back to BF16, zeroing the gradients, and casting weights for FP8."""
        job = self.job
        updated = self.shard * (2 * (FP32_BYTES + self.moment_bytes) + 2 * job.grad_bytes + FP32_BYTES + BF16_BYTES)
        whole = sum(self.total) * (job.grad_bytes + (4 if job.plan.precision != "bf16" else 0))
        return job.gpu.memory_s(Memory(updated + whole, access="adam", launches=ADAM_LAUNCHES))

    def state_bytes(self) -> dict[str, float]:
        """FP8 recipes keep a row-wise and a column-wise copy in place of the BF16 weight, so the size is the same."""
        job, whole = self.job, sum(self.total)
        blocks = {block for stage in self.by_stage for block in job.stage_blocks[stage]}
        largest = max((sum(self.of_block(block)) for block in blocks), default=0)
        weights, gradients = whole * BF16_BYTES, float(whole * job.grad_bytes)
        if job.gathers_every_micro_batch:  # the block in use and the one prefetched; shards are the master weights
            weights = min(2 * largest, whole) * BF16_BYTES
        if job.scatters_every_micro_batch:
            gradients = min(self.shard + largest, whole) * job.grad_bytes
        return {"weights": weights, "gradients": gradients, "optimizer": self.shard * (FP32_BYTES + self.moment_bytes)}
