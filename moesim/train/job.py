"""A scenario with every choice settled, and what follows from it before any time is computed."""

from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import gcd, lcm

import numpy as np

from moesim.base.errors import InputError
from moesim.cost.collectives import Network
from moesim.cost.dispatch import DISPATCHERS, domains_of
from moesim.cost.kernels import Gpu
from moesim.hardware.fabric import wire
from moesim.hardware.routes import Ring, ring_of
from moesim.model.blocks import Block, model_blocks
from moesim.model.kernels import BF16_BYTES, FP32_BYTES
from moesim.model.layout import AUTO, Layout, even_layout, is_layout_string, parse_layout
from moesim.model.operators import Shard
from moesim.routing.demand import Batch, Demand, capacity_rows
from moesim.routing.placement import Placement, resolve_placement
from moesim.routing.pool import sample_demand
from moesim.routing.spec import Routing
from moesim.routing.traffic import Traffic, route
from moesim.scenario.scenario import Scenario
from moesim.train.plan.fields import Plan
from moesim.train.plan.sites import Pipeline, Replicas, pipelines, replicas
from moesim.train.software import constants_for, software_of
from moesim.train.stages import balanced_layout

Shared = dict[tuple[object, ...], object]


class Job:
    """`plan` comes from `complete_plan`. Jobs of one scenario may pass one `shared` dict to draw routing once."""

    def __init__(self, scenario: Scenario, plan: Plan, shared: Shared | None = None, fold: bool = True) -> None:
        self.scenario, self.plan, self.fold = scenario, plan, fold
        self.model, self.topology, self.gpus = scenario.model, scenario.topology, scenario.gpus
        self.routing = scenario.routing
        self.shared: Shared = {} if shared is None else shared
        if not self.model.experts and (
            self.routing.given() not in ({}, {"policy": "balanced"}) or scenario.placement != "contiguous"
        ):
            raise InputError("routing and placement need a model with experts. Leave them out.")

        self.software = software_of(plan)
        self.constants = constants_for(self.topology, self.software)
        self.gpu, self.network = Gpu(self.topology, self.constants), Network(self.topology, self.constants)
        self.lockstep = lcm(plan.tp * plan.cp, plan.etp * plan.ep)
        self.wiring = wire(self.topology, self.gpus, self.lockstep)
        self.micro_batches = plan.micro_batches(self.gpus)
        self.grad_bytes = FP32_BYTES if plan.grad_precision == "fp32" else BF16_BYTES

        self.dispatcher = DISPATCHERS[plan.dispatcher]
        usual_sms = self.constants.nccl_sms if self.dispatcher.sms is None else self.dispatcher.sms
        if plan.dispatcher == "hybridep" and not plan.a2a_overlap:  # no compute beside it needs them
            usual_sms *= 2
        self.dispatcher_sms = plan.dispatcher_sms or min(round(usual_sms), (self.topology.sms + 1) // 2)
        self.fp8_dispatch = plan.precision != "bf16" and self.software.fp8_dispatch and self.dispatcher.can_send_fp8

    @cached_property
    def placement(self) -> Placement:
        return resolve_placement(self.scenario.placement, self.model, self.plan.ep)

    @cached_property
    def local_experts(self) -> int:
        return self.placement.slot_count // self.plan.ep if self.model.experts else 0

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        plan, dispatcher, spread = self.plan, self.dispatcher, self.plan.ep > 1
        arrives_in_order = dispatcher.sender_permutes and self.local_experts == 1
        shard = Shard(
            *(plan.micro_batch, plan.seq_len, plan.tp, plan.cp, plan.etp, plan.sequence_parallel),
            cp_ring=plan.cp_comm == "ring",
            tp_overlap=plan.tp_overlap,
            precision=plan.precision,
            # A gradient is added to the accumulated one, or else written and copied to the buffer that is scattered.
            grad_bytes=self.grad_bytes + (BF16_BYTES if self.scatters_every_micro_batch else self.grad_bytes),
            sender_permutes=dispatcher.sender_permutes or not spread,
            receiver_permutes=dispatcher.receiver_permutes and spread and not arrives_in_order,
            arrivals_per_row=dispatcher.arrivals_per_row(plan.ep, self.model.top_k) if plan.etp > 1 else 1,
            fp8_dispatch=self.fp8_dispatch and spread,
            fp8_saves=self.software.fp8_saves,
            fp32_router_input=self.software.fp32_router_input,
        )
        return model_blocks(self.model, shard)

    def sm_loss(self, sms: float) -> float:
        """How much longer tensor-core kernels take while communication holds `sms`, as a share of their time."""
        return self.constants.sm_contention * sms / max(self.topology.sms - sms, 1)

    @property
    def gathers_every_micro_batch(self) -> bool:
        return self.plan.zero == 3 and self.plan.fsdp_reshard

    @property
    def scatters_every_micro_batch(self) -> bool:
        return self.plan.zero == 2 or self.gathers_every_micro_batch

    @cached_property
    def layout(self) -> Layout:
        if is_layout_string(self.plan.layout):
            return parse_layout(self.plan.layout)
        if self.plan.layout.strip().lower() == AUTO:
            return balanced_layout(self.model, self.plan)
        return even_layout(self.model, self.plan.stages)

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
        plan = self.plan
        return pipelines(self.wiring, plan.tp, plan.cp, plan.etp, plan.ep, plan.pp, self.fold)

    @cached_property
    def ep_ring(self) -> Ring:
        return ring_of(self.wiring, np.array([self.pipelines[0].sites[0].ep_groups[0]]))

    def replicas(self, pipeline_rank: int) -> tuple[Replicas, Replicas]:
        """Of this rank's dense weights and of its experts."""
        plan = self.plan
        holders = (pipeline_rank, plan.pp - 1 - pipeline_rank) if plan.schedule == "dualpipe" else (pipeline_rank,)
        dense, experts = plan.dp(self.gpus) * plan.cp * len(holders), plan.expert_dp(self.gpus) * len(holders)
        if plan.fsdp:
            dense, experts = plan.fsdp, gcd(experts, max(plan.fsdp * plan.tp // (plan.ep * plan.etp), 1))
        elif not plan.zero:
            dense = experts = 1
        return (
            replicas(self.wiring, plan.pp, holders, plan.tp, dense),
            replicas(self.wiring, plan.pp, holders, plan.etp * plan.ep, experts),
        )

    @cached_property
    def batch(self) -> Batch:
        """The ranks of one expert-tensor group pool their tokens, so they count as one source."""
        return Batch(self.plan.ep, self.plan.tokens_per_rank * self.plan.etp, self.plan.seq_len)

    @cached_property
    def demand(self) -> Demand:
        by_layer = self.placement.varies_by_layer
        key = ("demand", self.routing, self.batch, by_layer)
        if key not in self.shared:
            self.shared[key] = sample_demand(self.routing, self.model, self.batch, by_layer)
        return self.shared[key]  # type: ignore[return-value]

    @property
    def padded_rows(self) -> int:
        return (capacity_rows(self.routing, self.model, self.batch.tokens) or 0) if self.routing.pad_to_capacity else 0

    def traffic(self, ep_group: range | None = None) -> Traffic:
        """Of an expert-parallel group; the first by default. Rows are the same in every group, copies are not."""
        domain_of = domains_of(self.wiring, ep_group or self.pipelines[0].sites[0].ep_groups[0])
        key = ("traffic", self.routing, self.batch, self.scenario.placement, domain_of.tobytes())
        if key not in self.shared:
            self.shared[key] = route(
                self.demand, self.placement, self.model, domain_of, self.batch.tokens, self.padded_rows
            )
        return self.shared[key]  # type: ignore[return-value]

    @cached_property
    def shares_draws(self) -> bool:
        """Every layer draws from one pool, so stages with equal blocks take equally long."""
        return not self.model.experts or len(self.traffic().slot_rows) == self.traffic().draw_of.shape[1]

    @property
    def has_hot_experts(self) -> bool:
        """Some experts are busy in every micro-batch, so a placement can help."""
        return bool(self.routing.trace) or not (self.shares_draws or self.routing.policy in ("natural", "balanced"))

    def stage_draws(self, stage: int) -> np.ndarray:
        """[MoE layers of the stage, samples]."""
        layers = self.stage_moe_layers[stage]
        if not layers:
            return np.zeros((0, 1), np.int64)
        draw_of = self.traffic().draw_of
        return draw_of[np.arange(len(layers)) % len(draw_of) if self.shares_draws else list(layers)]

    def balanced(self) -> "Job":
        """The same job with perfectly even routing and no capacity limit."""
        scenario = replace(self.scenario, routing=Routing(policy="balanced"), placement="contiguous")
        return Job(scenario, self.plan, self.shared, self.fold)
