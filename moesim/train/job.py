"""A training job with every choice resolved, and what follows from it before any time is computed."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import gcd
from typing import Any

import numpy as np

from moesim.base.errors import InputError
from moesim.cost.collectives import Network
from moesim.cost.dispatch import DISPATCHERS, Exchange, Load, domains_of, exchanges, token_bytes
from moesim.cost.gemm import NO_EXPERTS, ExpertRows, expert_rows
from moesim.cost.kernels import Gpu
from moesim.cost.price import Dispatch, Price, Pricer
from moesim.hardware.fabric import wire
from moesim.hardware.routes import Ring, ring_of
from moesim.hardware.topology import Topology, constants_for
from moesim.model.architecture import Model
from moesim.model.blocks import Block
from moesim.model.layout import AUTO, COUNT_ENDS, Layout, even_layout, is_layout_string, parse_layout
from moesim.model.operators import Shard, whole_sequences
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Kernel, TokenExchange
from moesim.routing.demand import Batch, Demand, capacity_rows
from moesim.routing.placement import Placement, resolve_placement
from moesim.routing.pool import sample_demand
from moesim.routing.spec import Routing
from moesim.routing.traffic import Traffic, route
from moesim.train.block_costs import BlockCosts, host_of
from moesim.train.kernels import kernels_of
from moesim.train.lora import Lora
from moesim.train.packing import Packing, packing_of
from moesim.train.plan.defaults import stacks_experts
from moesim.train.plan.fields import Plan
from moesim.train.plan.support import unsupported
from moesim.train.rank_groups import Pipeline, RankGroup, Replicas, first_group, pipelines, replicas
from moesim.train.shared import Shared
from moesim.train.stages import balanced_layout
from moesim.train.trained_blocks import trained_blocks


@dataclass(frozen=True)
class Setup:
    """What a user decides about a job. Its plan may leave fields open."""

    model: Model
    topology: Topology
    gpus: int
    plan: Plan
    routing: Routing
    placement: Placement | str
    """A name, the absolute path of a file, or a placement made in memory."""

    def unsupported(self, plan: Plan) -> list[str]:
        """Why its framework cannot run the completed `plan` with this model, cluster and routing."""
        drops, pads = self.routing.capacity_factor is not None, self.routing.pad_to_capacity
        return unsupported(plan, self.model, self.topology, self.gpus, drops_tokens=drops, pads=pads)


class Job:
    def __init__(
        self,
        setup: Setup,
        plan: Plan,
        shared: Shared | None = None,
        fold: bool = True,
        bad_hashes: bool = False,
        demand: Demand | None = None,
    ) -> None:
        """`plan` comes from `complete_plan`. `demand` stands in for the routing's own, and so is never shared."""
        self.setup, self.plan, self.fold, self._demand = setup, plan, fold, demand
        self._bad_hashes = bad_hashes
        self.model, self.topology, self.gpus = setup.model, setup.topology, setup.gpus
        self.routing = setup.routing
        self.shared = shared if shared and not demand else Shared()
        if not self.model.experts and (
            self.routing.given() not in ({}, {"policy": "balanced"}) or setup.placement != "contiguous"
        ):
            raise InputError("routing and placement need a model with experts. Leave them out.")

        self.software = plan.software
        self.gpu = self.shared.get(("gpu", self.topology, self.software), self._gpu)
        self.constants = self.gpu.constants
        self.network = Network(self.topology, self.constants)
        self.grid = plan.grid(self.gpus)
        self.wiring = wire(self.topology, self.gpus, self.grid.group_span, bad_hashes)
        self.micro_batches = plan.micro_batches(self.gpus)
        self.grad_bytes = FP32_BYTES if plan.grad_precision == "fp32" else BF16_BYTES

        self.dispatcher = dispatcher = DISPATCHERS[plan.dispatcher]
        self.dispatcher_sms = plan.dispatcher_sms or dispatcher.usual_sms(self.gpu, plan.a2a_overlap)
        self.fp8_dispatch = plan.precision != "bf16" and self.software.fp8_dispatch and dispatcher.can_send_fp8
        self._costs: dict[tuple[RankGroup, bool], BlockCosts] = {}

    def _gpu(self) -> Gpu:
        return Gpu(self.topology, constants_for(self.topology, self.software))

    @cached_property
    def placement(self) -> Placement:
        return resolve_placement(self.setup.placement, self.model, self.plan.ep)

    @cached_property
    def local_experts(self) -> int:
        return self.placement.slot_count // self.plan.ep if self.model.experts else 0

    @cached_property
    def shard(self) -> Shard:
        plan, dispatcher, spread = self.plan, self.dispatcher, self.plan.ep > 1
        arrives_in_order = dispatcher.sender_permutes and self.local_experts == 1
        kernels = kernels_of(plan, self.topology.generation)
        regroups = dispatcher.receiver_permutes if spread else kernels.moe_style == "chunks"  # even from one sender
        loops = kernels.experts == "loop"
        pads_rows = kernels.permutes == "eager" and kernels.moe_style == "indexing" and not loops
        return Shard(
            whole_sequences(plan.micro_batch, plan.seq_len),
            *(plan.tp, plan.cp, plan.etp, plan.sequence_parallel),
            cp_ring=plan.cp_comm == "ring",
            tp_overlap=plan.tp_overlap,
            precision=plan.precision,
            # A gradient is added to the accumulated one, or else written and copied to the buffer that is scattered.
            grad_bytes=self.grad_bytes + (BF16_BYTES if plan.scatters_every_micro_batch else self.grad_bytes),
            exchanges_tokens=spread,
            sender_permutes=dispatcher.sender_permutes or not spread,
            receiver_permutes=(regroups and not arrives_in_order) or pads_rows,
            dispatcher_sorts=dispatcher.stages_tokens and spread,
            local_experts=self.local_experts if plan.lora_rank else 0,
            sliced_experts=self.local_experts if loops and stacks_experts(plan, self.model) else 0,
            arrivals_per_row=dispatcher.arrivals_per_row(plan.ep, self.model.top_k) if spread or plan.etp > 1 else 1,
            fp8_dispatch=self.fp8_dispatch and spread,
            fp8_saves=self.software.fp8_saves,
            fp32_router_input=self.software.fp32_router_input,
            gathers_tokens=plan.dispatcher == "allgather" and spread,
            sums_in_fp32=self.software.sums_in_fp32,
            kernels=kernels,
        )

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        plan = self.plan
        offloaded_share = plan.activation_offload_share if "activations" in plan.offload else 0
        return trained_blocks(self.model, self.shard, self.packing, self.lora, offloaded_share)

    @property
    def lora(self) -> Lora | None:
        plan, sharing_experts = self.plan, max(self.local_experts, 1) // max(self.separate_experts, 1)
        if not plan.lora_rank:
            return None
        return Lora(plan.lora_rank, plan.lora_targets, plan.base_weights, plan.quantized_experts, sharing_experts)

    @property
    def packing(self) -> Packing | None:
        return packing_of(self.plan, self.gpus)

    @property
    def separate_experts(self) -> int:
        """The local experts that train weights of their own."""
        return 1 if self.plan.lora_rank and self.software.shares_expert_adapters else self.local_experts

    @property
    def gpus_per_node(self) -> int:
        return min(self.gpus, self.topology.gpus_per_node)

    @property
    def moe_block(self) -> Block:
        """The first layer with experts."""
        return next(block for block in self.blocks if block.moe)

    @cached_property
    def layout(self) -> Layout:
        if is_layout_string(self.plan.layout):
            return parse_layout(self.plan.layout)
        if (name := self.plan.layout.strip().lower()) == AUTO:
            return balanced_layout(self.model, self.plan)
        return even_layout(self.model, self.plan.stages, counts_ends=name == COUNT_ENDS)

    @cached_property
    def stage_positions(self) -> list[range]:
        """Indices into `blocks`, for each stage."""
        return [range(*ends) for ends in pairwise(accumulate(map(len, self.layout), initial=0))]

    @cached_property
    def stage_blocks(self) -> list[tuple[Block, ...]]:
        return [self.blocks[positions.start : positions.stop] for positions in self.stage_positions]

    @cached_property
    def stage_moe_layers(self) -> list[tuple[int, ...]]:
        """Each stage's MoE layers, counted among the model's. MTP routes as the last layer does."""
        last = len(self.model.moe_layer_ids) - 1
        before = list(accumulate((block.moe for block in self.blocks), initial=0))
        return [tuple(min(before[at], last) for at in stage if self.blocks[at].moe) for stage in self.stage_positions]

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        return pipelines(self.wiring, self.grid, self.fold)

    @cached_property
    def first_group(self) -> RankGroup:
        return first_group(self.wiring, self.grid)

    @cached_property
    def ep_ring(self) -> Ring:
        return ring_of(self.wiring, np.array([self.first_group.ep_groups[0]]))

    def gpu_of(self, pipeline_rank: int, ep_rank: int) -> int:
        """The first GPU in that position."""
        return int(self.grid.pipeline_ranks()[pipeline_rank, ep_rank * self.grid.ep_stride])

    def replicas(self, pipeline_rank: int) -> tuple[Replicas, Replicas]:
        """Of this rank's dense weights and of its experts."""
        plan = self.plan
        holders = (pipeline_rank, plan.pp - 1 - pipeline_rank) if plan.pipeline_schedule.mirrored else (pipeline_rank,)
        dense, experts = plan.dp(self.gpus) * plan.cp * len(holders), plan.expert_dp(self.gpus) * len(holders)
        if plan.fsdp:
            dense, experts = plan.fsdp, gcd(experts, max(plan.fsdp * plan.tp // (plan.ep * plan.etp), 1))
        elif not plan.zero:
            dense = experts = 1
        place = (self.wiring, self.grid, tuple(sorted(holders)))
        return replicas(*place, False, dense), replicas(*place, True, experts)

    @cached_property
    def batch(self) -> Batch:
        """The ranks of one expert-tensor group pool their tokens, so they count as one source."""
        return Batch(self.plan.ep, self.plan.tokens_per_rank * self.plan.etp, self.plan.seq_len)

    @cached_property
    def demand(self) -> Demand:
        asked = (self.routing, self.model, self.batch, self.placement.varies_by_layer)
        return self._demand or self.shared.get(("demand", *asked), lambda: sample_demand(*asked))

    @property
    def padded_rows(self) -> int:
        return (capacity_rows(self.routing, self.model, self.batch.tokens) or 0) if self.routing.pad_to_capacity else 0

    def traffic(self, ep_group: range | None = None) -> Traffic:
        """Of an expert-parallel group; the first by default. Rows are the same in every group, copies are not."""
        domain_of = domains_of(self.wiring, ep_group or self.first_group.ep_groups[0])
        return self.shared.get(
            ("traffic", *self._routed, domain_of.tobytes()),
            lambda: route(self.demand, self.placement, self.model, domain_of, self.batch.tokens, self.padded_rows),
        )

    @property
    def _routed(self) -> tuple[object, ...]:
        return self.routing, self.batch, self.setup.placement

    def exchanges(self, ep_group: range) -> tuple[Exchange, Exchange]:
        """Its dispatch and its combine."""

        def route_tokens() -> tuple[Exchange, Exchange]:
            traffic = self.traffic(ep_group)
            hops = self.dispatcher.hops(traffic.copies, domains_of(self.wiring, ep_group), traffic.tokens)
            return exchanges(self.dispatcher, hops / np.float32(self.plan.etp), self.wiring, ep_group)

        return self.shared.get(("exchanges", *self._sent(ep_group)), route_tokens)

    def _sent(self, ep_group: range) -> tuple[object, ...]:
        return *self._routed, self.dispatcher.hops, self.dispatcher.uses_pxn, self.plan.etp, self.wiring, ep_group

    def token_bytes(self, returns: bool) -> int:
        exchange = self.moe_block.segments.get("combine" if returns else "dispatch")
        task: Any = exchange[0].forward[0] if exchange else TokenExchange(self.model.token_width)
        return token_bytes(task.width, task.fp8)

    def _expert_rows(self) -> ExpertRows:
        rows = self.traffic().slot_rows
        alike = self.fold and len(rows) == 1 and (rows == rows[:, :1]).all()
        load = expert_rows(rows[0, 0] if alike else rows, exact=bool(self.padded_rows) or self.demand.ids is not None)
        return ExpertRows(load.experts, *map(float, load[1:])) if alike else load

    @cached_property
    def expert_rows(self) -> ExpertRows:
        return self.shared.get(("rows", *self._routed), self._expert_rows) if self.model.experts else NO_EXPERTS

    def loads(self, ep_group: range) -> list[Load]:
        return self.shared.get(
            ("loads", *self._sent(ep_group)), lambda: [each.load() for each in self.exchanges(ep_group)]
        )

    def costs(self, group: RankGroup, routed: bool = True) -> BlockCosts:
        """Unless `routed`, no routing is sampled, and the routed experts have no price."""
        if (group, routed) not in self._costs:
            drops = self.routing.capacity_factor is not None
            host = host_of(self.plan, self.constants, drops, bool(self.padded_rows), self._proxy_trips)
            tokens = (self._routed, self.plan.dispatcher, self.dispatcher_sms) if routed else None
            # Equal shards give the same block objects, so the last block stands for them all.
            key = ("costs", self.gpu, self.wiring, self.blocks[-1], group, self.gpus, host, tokens)
            self._costs[group, routed] = self.shared.get(
                key, lambda: BlockCosts(self._pricer(group, routed), host, self.gpus, group.slowdown)
            )
        return self._costs[group, routed]

    @cached_property
    def ep_domains(self) -> int:
        """NVLink domains that an expert-parallel group spans."""
        return int(domains_of(self.wiring, self.first_group.ep_groups[0])[-1]) + 1

    @property
    def _proxy_trips(self) -> int:
        """Through a host thread, before the token counts are known."""
        return self.dispatcher.proxy_trips if self.network.needs_proxy and self.ep_domains > 1 else 0

    def _pricer(self, group: RankGroup, routed: bool) -> Pricer:
        pricer = Pricer(self.gpu, self.network, {"tp": group.tp, "cp": group.cp, "etp": group.etp})
        if not routed:
            return pricer
        loads = [load for each in group.ep_groups for load in self.loads(each)] if self.plan.ep > 1 else []
        dispatch = Dispatch(self.dispatcher, self.dispatcher_sms, loads)
        kernels: dict[Kernel, Price] = self.shared.get(("kernels", self.gpu, *self._routed), dict)
        return replace(pricer, experts=self.expert_rows, dispatch=dispatch, kernels=kernels)

    @cached_property
    def layers_share_samples(self) -> bool:
        """Every layer takes its routing samples from one pool, so stages with equal blocks take equally long."""
        return not self.model.experts or len(self.traffic().slot_rows) == self.traffic().sample_of.shape[1]

    @property
    def has_hot_experts(self) -> bool:
        """Some experts are busy in every micro-batch, so a placement can help."""
        return bool(self.routing.trace) or not (
            self.layers_share_samples or self.routing.policy in ("natural", "balanced")
        )

    def stage_samples(self, stage: int) -> np.ndarray:
        """[MoE layers of the stage, sampled micro-batches]: the routing sample of each."""
        layers = self.stage_moe_layers[stage]
        if not layers:
            return np.zeros((0, 1), np.int64)
        sample_of = self.traffic().sample_of
        return sample_of[np.arange(len(layers)) % len(sample_of) if self.layers_share_samples else list(layers)]

    def with_setup(self, setup: Setup) -> "Job":
        return Job(setup, self.plan, self.shared, self.fold, self._bad_hashes, self._demand)

    def balanced(self) -> "Job":
        """The same job with perfectly even routing and no capacity limit."""
        setup = replace(self.setup, routing=Routing(policy="balanced"), placement="contiguous")
        return Job(setup, self.plan, self.shared, self.fold)
