"""A pipeline rank's weights: the memory of their state, and their traffic between replicas and with the host."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from moesim.cost.price import IDLE_LINKS, Price, Pricer
from moesim.model.blocks import Block, table_parameters
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, CpuUpdate, Gemm, GroupedGemm, HostCopy
from moesim.train.job import Job
from moesim.train.lora import STORED_BYTES
from moesim.train.plan.defaults import stacks_experts

MOMENT_BYTES = {"fp32": FP32_BYTES, "bf16": BF16_BYTES, "int8": 1 + FP32_BYTES / 256}
Shapes = Counter[tuple[int, int]]


class Parameters(NamedTuple):
    """Those that are trained; and the bytes of the frozen ones, as their layers use them."""

    dense: float = 0
    experts: float = 0
    frozen_dense_bytes: float = 0
    frozen_expert_bytes: float = 0

    @property
    def trained(self) -> float:
        return self.dense + self.experts

    @property
    def frozen_bytes(self) -> float:
        return self.frozen_dense_bytes + self.frozen_expert_bytes

    @property
    def bytes(self) -> float:
        return self.trained * BF16_BYTES + self.frozen_bytes


def total_of(parts: Sequence[Parameters]) -> Parameters:
    return Parameters(*map(sum, zip(*parts, strict=True)))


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
            self.by_stage[stage] = total_of([self._tables(len(needed - tables)), *own])
            tables |= needed
        self.trains_embedding = "embedding" in tables and not job.plan.lora_rank
        self.total = total_of(list(self.by_stage.values()))
        self.shard = self.shard_of(self.total).trained

    def _tables(self, number: int) -> Parameters:
        count = number * table_parameters(self.job.model, self.job.plan.tp)
        return Parameters(frozen_dense_bytes=count * BF16_BYTES) if self.job.plan.lora_rank else Parameters(count)

    def _own_parameters(self, block: Block) -> Parameters:
        experts, (dense_bytes, expert_bytes) = self.job.local_experts, block.frozen_bytes
        return Parameters(
            block.dense_parameters, block.expert_parameters * experts, dense_bytes, expert_bytes * experts
        )

    def of_block(self, block: Block) -> Parameters:
        """With the table that the embedding or the loss uses."""
        own = self._own_parameters(block)
        return own if block.is_layer else total_of([own, self._tables(1)])

    def shard_of(self, parameters: Parameters) -> Parameters:
        """This rank's own. Only FSDP shards frozen weights."""
        sizes = [group.shards.size for group in self.replicas]
        sizes += sizes if self.job.plan.fsdp else [1, 1]
        return Parameters(*(each / size for each, size in zip(parameters, sizes, strict=True)))

    @cached_property
    def _blocks(self) -> Counter[Block]:
        return Counter(block for stage in self.by_stage for block in self.job.stage_blocks[stage])

    @cached_property
    def matrices(self) -> tuple[Shapes, Shapes]:
        """The layers' trained matrices: dense, and of the experts."""
        dense, experts = Shapes(), Shapes()
        for block, number in self._blocks.items():
            for task in (task for op in block.operators if block.is_layer and op.parameters for task in op.weight):
                if isinstance(task, Gemm):
                    dense[task.m, task.n] += number
                elif isinstance(task, GroupedGemm):
                    experts[task.out_features, task.in_features] += number * self.job.separate_experts
        return dense, experts

    def hooks_s(self, block: Block, frozen_too: bool) -> float:
        """Host time to gather or reduce a block's tensors one by one. Stacked experts are one tensor."""
        job = self.job
        if not job.plan.gathers_every_micro_batch:
            return 0.0
        experts = 1 if stacks_experts(job.plan, job.model) else job.local_experts
        tensors = sum(
            max(sum(isinstance(task, Gemm | GroupedGemm) for task in (op.forward if frozen_too else op.weight)), 1)
            * (experts if op.segment == "experts" else 1)
            for op in block.operators
            if op.parameters or (frozen_too and op.frozen_bytes)
        )
        return tensors * job.constants.sharded_tensor_operators * self.pricer.operator_s

    def gather(self, parameters: Parameters) -> Price:
        frozen = parameters[2:] if self.job.plan.fsdp else (0, 0)
        sizes = [count * self.gathered_bytes + more for count, more in zip(parameters[:2], frozen, strict=True)]
        tasks = self._sharded("all_gather", sizes)
        if "parameters" in self.job.plan.offload:
            tasks.append(HostCopy(self._stored_bytes(self.shard_of(parameters)), to_host=False))
        return self._price(tasks)

    def scatter(self, parameters: Parameters) -> Price:
        job = self.job
        tasks = self._sharded("reduce_scatter", [count * job.grad_bytes for count in parameters[:2]])
        if self.has_gradients_on_host:
            size = self.shard_of(parameters).trained * job.plan.host_share * job.grad_bytes
            added = 3 * size * (1 - 1 / job.micro_batches)  # to those of the earlier micro-batches
            tasks += [HostCopy(size, to_host=True), CpuUpdate(added, job.gpus_per_node)]
        return self._price(tasks)

    def final_reduce(self, parameters: Parameters) -> Price:
        """Gradient traffic that happens once a step."""
        job, sizes = self.job, [count * self.job.grad_bytes for count in parameters[:2]]
        tasks = [] if job.plan.scatters_every_micro_batch else self._sharded("reduce_scatter", sizes)
        for name, size, group in zip(("dense", "experts"), sizes, self.replicas, strict=True):
            tasks.append(Collective("all_reduce", f"{name} copies", size / group.shards.size))
        if parameters.experts and (spare := job.placement.slot_count - job.model.experts):
            # A redundant expert swaps gradients with its original; a rank does so for as many as it may hold.
            tasks.append(Collective("sendrecv", "ep", sizes[1] * min(2 * spare / job.placement.slot_count, 1)))
        return self._price(tasks)

    @staticmethod
    def _sharded(op: Any, sizes: Sequence[float]) -> list[Any]:
        return [Collective(op, f"{name} shards", size) for name, size in zip(("dense", "experts"), sizes, strict=True)]

    def _price(self, tasks: Sequence[Any]) -> Price:
        """One after another. They count as the kind of traffic that takes longer."""
        prices = [self.pricer.price(task) for task in tasks if task.bytes] or [Price(0.0, 0.0, "dp")]
        seconds = sum(each.seconds for each in prices)
        part = "offload" if 2 * sum(each.seconds for each in prices if each.part == "offload") > seconds else "dp"
        sms = sum(each.sms * each.seconds for each in prices) / seconds if seconds else 0  # on average
        return Price(seconds, 0.0, part, sum((each.link_s for each in prices), IDLE_LINKS), sms)

    @cached_property
    def pricer(self) -> Pricer:
        job, (dense, experts) = self.job, self.replicas
        groups = {"dense shards": dense.shards, "dense copies": dense.copies, "ep": job.ep_ring}
        groups |= {"experts shards": experts.shards, "experts copies": experts.copies}
        return job.shared.get(("weights", job.gpu, *groups.values()), lambda: Pricer(job.gpu, job.network, groups))

    @property
    def traffic_key(self) -> tuple[object, ...]:
        """Equal for ranks whose gathers and scatters of one block are equal."""
        job, plan = self.job, self.job.plan
        on_host = (plan.offload, plan.host_share, job.micro_batches) if self.has_gradients_on_host else None
        return self.replicas, job.grad_bytes, self.updated_bytes, bool(plan.fsdp), plan.base_weights, on_host

    @property
    def has_gradients_on_host(self) -> bool:
        plan = self.job.plan
        follow = self.job.software.offloads_gradients and plan.scatters_every_micro_batch
        return "parameters" in plan.offload or (follow and "optimizer" in plan.offload)

    @property
    def gathered_bytes(self) -> int:
        """MXFP8 has a copy in each layout, so it travels in BF16."""
        plan = self.job.plan
        return 1 if plan.gathers_fp8 and plan.precision != "mxfp8" else BF16_BYTES

    @property
    def updated_bytes(self) -> int:
        """Of a weight as the optimizer sees it."""
        return FP32_BYTES if self.job.plan.master_weights else BF16_BYTES

    def _stored_bytes(self, shard: Parameters) -> float:
        """Of the shards that FSDP gathers from. FSDP2 casts the optimizer's own weights, where others keep a copy."""
        plan = self.job.plan
        trained_bytes = shard.trained * (self.updated_bytes if self.job.software.fsdp2 else BF16_BYTES)
        return trained_bytes + shard.frozen_bytes * (2 if plan.base_weights == "fp32" else 1)

    @cached_property
    def moments_bytes(self) -> float:
        """Adam has two for each weight of the shard, and Muon one."""
        plan, moments = self.job.plan, 2 * self.shard
        if plan.optimizer == "muon":
            counts = (sum(m * n * number for (m, n), number in shapes.items()) for shapes in self.matrices)
            moments -= self.shard_of(Parameters(*counts)).trained
        return moments * MOMENT_BYTES[plan.optimizer_precision]

    @cached_property
    def _largest_block(self) -> Parameters:
        """That FSDP gathers at once."""
        return max(map(self.of_block, self._blocks), key=lambda each: each.bytes, default=Parameters())

    def state_bytes(self) -> dict[str, float]:
        """On the GPU. FP8 keeps a weight by rows and by columns: in place of the BF16 one, or else beside it."""
        job, plan, total = self.job, self.job.plan, self.total
        weights, gradients, stays = total.bytes, total.trained, 1 - plan.host_share
        if plan.gathers_every_micro_batch:  # the block in use, the one prefetched, and FSDP2's buffer for it
            weights = min((3 if job.software.fsdp2 else 2) * self._largest_block.bytes, weights)
        elif plan.precision != "bf16" and not plan.fp8_param_gather and plan.base_weights not in STORED_BYTES:
            weights *= 2
        if plan.fsdp and "parameters" not in plan.offload:
            weights += self._stored_bytes(self.shard_of(total._replace(dense=0, experts=0)))
            has_copy = job.software.keeps_bf16_shards and plan.master_weights
            weights += self.shard * BF16_BYTES * (1 if has_copy else plan.host_share)
        elif plan.base_weights == "fp32" and not plan.fsdp:
            weights += total.frozen_bytes
        if plan.scatters_every_micro_batch:
            kept = self.shard * (stays if self.has_gradients_on_host else 1)
            gradients = min(kept + self._largest_block.trained, gradients)
        return {"weights": weights, "gradients": gradients * job.grad_bytes, "optimizer": self._optimizer_bytes * stays}

    @property
    def _optimizer_bytes(self) -> float:
        plan = self.job.plan
        return self.shard * (self.updated_bytes if plan.master_weights or plan.fsdp else 0) + self.moments_bytes

    def host_bytes(self) -> float:
        """The offloaded part of the optimizer with its weights and gradients, and any offloaded frozen weights."""
        plan = self.job.plan
        if not plan.host_share:
            return 0.0
        copy_bytes = BF16_BYTES if plan.master_weights and not self.job.software.fsdp2 else 0
        size = self.shard * (2 * self.updated_bytes + copy_bytes) + self.moments_bytes
        frozen = self.shard_of(self.total._replace(dense=0, experts=0))
        return size * plan.host_share + (self._stored_bytes(frozen) if "parameters" in plan.offload else 0)
