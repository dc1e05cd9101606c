"""A pipeline rank's weights: the memory of their state, their data-parallel traffic, and the optimizer's time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from moesim.cost.price import IDLE_LINKS, Price, Pricer
from moesim.model.blocks import Block, table_parameters
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, Memory
from moesim.train.job import Job

ADAM_LAUNCHES = 8


class Parameters(NamedTuple):
    dense: int
    experts: int


class RankWeights:
    def __init__(self, job: Job, pipeline_rank: int, stages: Sequence[int]) -> None:
        self.job = job
        self.replicas = job.replicas(pipeline_rank)
        self.by_stage: dict[int, Parameters] = {}
        tables: set[str] = set()
        for stage in stages:
            # MTP reads the embedding, and a tied head is the embedding; a rank holds each table once.
            letters = job.layout[stage]
            needed = {"embedding"} if "E" in letters or "m" in letters else set()
            needed |= {"embedding" if job.model.tied_embeddings else "head"} if "L" in letters else set()
            own = [self._own_parameters(block) for block in job.stage_blocks[stage]]
            dense = sum(each.dense for each in own) + len(needed - tables) * table_parameters(job.model, job.plan.tp)
            self.by_stage[stage] = Parameters(dense, sum(each.experts for each in own))
            tables |= needed
        self.holds_embedding = "embedding" in tables
        self.total = Parameters(*map(sum, zip(*self.by_stage.values(), strict=True)))
        self.shard = sum(count / group.shards.size for count, group in zip(self.total, self.replicas, strict=True))

    def _own_parameters(self, block: Block) -> Parameters:
        return Parameters(block.dense_parameters, block.expert_parameters * self.job.local_experts)

    def of_block(self, block: Block) -> Parameters:
        """With the table that the embedding or the loss uses."""
        own = self._own_parameters(block)
        return own if block.is_layer else Parameters(own.dense + table_parameters(self.job.model, self.job.plan.tp), 0)

    def gather(self, parameters: Parameters) -> Price:
        return self._price(self._sharded("all_gather", parameters, self.gathered_bytes))

    def scatter(self, parameters: Parameters) -> Price:
        return self._price(self._sharded("reduce_scatter", parameters, self.job.grad_bytes))

    def final_reduce(self, parameters: Parameters) -> Price:
        """Gradient traffic that happens once a step."""
        job = self.job
        tasks = (
            [] if job.plan.scatters_every_micro_batch else self._sharded("reduce_scatter", parameters, job.grad_bytes)
        )
        for name, count, group in zip(Parameters._fields, parameters, self.replicas, strict=True):
            tasks.append(Collective("all_reduce", f"{name} copies", count / group.shards.size * job.grad_bytes))
        if parameters.experts and (spare := job.placement.slot_count - job.model.experts):
            # A redundant expert swaps gradients with its original; a rank does so for as many as it may hold.
            share = min(2 * spare / job.placement.slot_count, 1)
            tasks.append(Collective("sendrecv", "ep", parameters.experts * share * job.grad_bytes))
        return self._price(tasks)

    @staticmethod
    def _sharded(op: Any, parameters: Parameters, bytes_each: int) -> list[Collective]:
        return [Collective(op, f"{name} shards", count * bytes_each) for name, count in parameters._asdict().items()]

    def _price(self, tasks: list[Collective]) -> Price:
        """One after another."""
        prices = [self._pricer.price(task) for task in tasks if task.bytes] or [Price(0.0, 0.0, "dp")]
        return prices[0]._replace(
            seconds=sum(each.seconds for each in prices), link_s=sum((each.link_s for each in prices), IDLE_LINKS)
        )

    @cached_property
    def _pricer(self) -> Pricer:
        job, (dense, experts) = self.job, self.replicas
        groups = {"dense shards": dense.shards, "dense copies": dense.copies, "ep": job.ep_ring}
        groups |= {"experts shards": experts.shards, "experts copies": experts.copies}
        return job.shared.get(("weights", job.gpu, *groups.values()), lambda: Pricer(job.gpu, job.network, groups))

    @property
    def gathered_bytes(self) -> int:
        """MXFP8 has a copy in each layout, so it travels in BF16."""
        plan = self.job.plan
        return 1 if plan.gathers_fp8 and plan.precision != "mxfp8" else BF16_BYTES

    @property
    def updated_bytes(self) -> int:
        """Of a weight as the optimizer sees it."""
        return FP32_BYTES if self.job.plan.master_weights else BF16_BYTES

    @property
    def moment_bytes(self) -> int:
        return 2 * (FP32_BYTES if self.job.plan.optimizer_precision == "fp32" else BF16_BYTES)

    def optimizer_s(self) -> float:
        """The gradient norm, Adam, the copy back to BF16, zeroing the gradients, and casting weights for FP8."""
        job = self.job
        copied = FP32_BYTES + BF16_BYTES if job.plan.master_weights else 0
        updated = self.shard * (2 * (self.updated_bytes + self.moment_bytes) + 2 * job.grad_bytes + copied)
        held = self.shard if job.plan.gathers_every_micro_batch else sum(self.total)
        whole = held * (job.grad_bytes + (4 if job.plan.precision != "bf16" else 0))
        return self._pricer.price(Memory(updated + whole, access="adam", launches=ADAM_LAUNCHES)).seconds

    @cached_property
    def largest_block(self) -> int:
        """The most parameters that FSDP gathers at once."""
        blocks = {block for stage in self.by_stage for block in self.job.stage_blocks[stage]}
        return max((sum(self.of_block(block)) for block in blocks), default=0)

    def state_bytes(self) -> dict[str, float]:
        """FP8 keeps a row-wise and a column-wise copy of a weight: in place of the BF16 one, or else beside it."""
        job, plan, whole = self.job, self.job.plan, sum(self.total)
        weights, gradients = whole * BF16_BYTES, float(whole * job.grad_bytes)
        if plan.gathers_every_micro_batch:  # the block in use, the one prefetched, and FSDP2's buffer for it
            weights = min((3 if job.software.fsdp2 else 2) * self.largest_block, whole) * BF16_BYTES
        elif plan.precision != "bf16" and not plan.fp8_param_gather:
            weights *= 2
        if plan.scatters_every_micro_batch:
            gradients = min(self.shard + self.largest_block, whole) * job.grad_bytes
        own_copy = self.updated_bytes if plan.master_weights or plan.fsdp else 0
        return {"weights": weights, "gradients": gradients, "optimizer": self.shard * (own_copy + self.moment_bytes)}
