"""Times placements with the simulator itself, on one body of routing."""

from dataclasses import dataclass, replace

import numpy as np

from moesim.model.operators import ALL_TO_ALLS
from moesim.model.tasks import BF16_BYTES, FP32_BYTES
from moesim.placement.candidates import LayerTimes
from moesim.placement.moves import Origin
from moesim.results.layer import layer_of
from moesim.routing.balancer import Slots
from moesim.routing.demand import Demand, balanced_demand
from moesim.routing.placement import Placement, contiguous
from moesim.routing.spec import Routing
from moesim.train.job import Job, Setup
from moesim.train.plan.fields import Plan
from moesim.train.step import Step


@dataclass(frozen=True)
class Score:
    placement: str
    step_time_s: float
    layer_time_s: float
    """Dispatch, experts and combine of one forward pass, as `layer` gives them."""
    rank_imbalance: float
    cross_node_bytes: float
    """Of one dispatch, over the whole group."""
    peak_memory_gib: float
    peak_reserved_gib: float
    fits: bool
    moved_share: float | None
    """Of the slots, from the scenario's placement."""


class Workload:
    """One plan under one body of routing. Without `demand`, that is the scenario's own, exactly as in `simulate`."""

    def __init__(self, name: str, setup: Setup, plan: Plan, demand: Demand | None = None) -> None:
        self.name, self.setup, self.plan, self.demand = name, setup, plan, demand
        self._steps: dict[tuple[int, bytes], Step] = {}

    def step(self, slots: Slots) -> Step:
        if (key := (slots.shape[1], slots.tobytes())) not in self._steps:
            self._steps[key] = Step(self._job(slots))
        return self._steps[key]

    def _job(self, slots: Slots) -> Job:
        return Job(replace(self.setup, placement=Placement(slots)), self.plan, demand=self.demand)

    def layer_times(self, slots: Slots) -> LayerTimes:
        """Forward and backward together."""
        job = self._job(slots)
        traffic = job.traffic()
        works = job.costs(job.first_group).works(job.moe_block, job.plan.recompute)
        all_to_all_s = sum(
            work.seconds for (name, phase), work in works.items() if name in ALL_TO_ALLS and phase != "R"
        )
        experts_s = sum(work.seconds for (segment, _), work in works.items() if segment == "experts")
        dispatch, size = (
            job.exchanges(job.first_group.ep_groups[0])[0],
            2 * (job.token_bytes(False) + job.token_bytes(True)),
        )
        remote = dispatch.hops[:, dispatch.domain_of[:, None] != dispatch.domain_of].sum(1, keepdims=True, dtype=float)
        nic_s = remote * size / (job.plan.ep * job.network.nic_bytes_per_s)
        return LayerTimes(
            *(
                np.broadcast_to(seconds, traffic.slot_rows.shape[:2]).max(1)[traffic.sample_of].mean(1)
                for seconds in (experts_s, all_to_all_s, nic_s)
            )
        )

    def score(self, name: str, slots: Slots, origin: Origin | None) -> Score:
        step = self.step(slots)
        layer, moved = layer_of(step.job), float(origin.is_move(slots).mean()) if origin else None
        return Score(
            name,
            step.seconds,
            layer.total_s,
            layer.rank_imbalance,
            layer.nic_bytes,
            step.peak_memory_gib,
            step.peak_reserved_gib,
            step.fits,
            moved,
        )


def perfect_balance(job: Job) -> Score:
    """Every slot gets equally many tokens, which choose at random. Locality can do better than that."""
    slots, demand = contiguous(job.model.experts, job.plan.ep).slots, balanced_demand(job.model, job.batch)
    assert demand.counts is not None
    shares = (np.bincount(slots[0]) * job.model.experts / slots.size).astype(np.float32)
    setup = replace(job.setup, routing=Routing(policy="balanced"))
    even = Workload("even", setup, job.plan, replace(demand, counts=demand.counts * shares))
    return even.score("perfect balance", slots, None)


def moving_cost(step: Step, slots: Slots, origin: Origin) -> tuple[float, float]:
    """Bytes of weights and optimizer state over the whole job, and the seconds in which the busiest GPU receives."""
    job = step.job
    arrivals = origin.is_move(slots).reshape(len(slots), job.plan.ep, -1).sum(-1)
    parameters, frozen_bytes = job.moe_block.expert_parameters, job.moe_block.frozen_bytes[1]
    total_bytes = busiest_bytes = 0.0
    for weights in step.weights:
        shards = weights.replicas[1].shards.size
        state_bytes = (FP32_BYTES + weights.moments_bytes / weights.shard) / shards if parameters else 0
        each_bytes = parameters * (state_bytes + (0 if job.plan.gathers_every_micro_batch else BF16_BYTES))
        each_bytes += frozen_bytes / (shards if job.plan.gathers_every_micro_batch else 1)
        layers = [layer for stage in weights.by_stage for layer in job.stage_moe_layers[stage]]
        received = arrivals[layers].sum(0) * each_bytes
        total_bytes += float(received.mean()) * job.gpus / job.plan.pp
        busiest_bytes = max(busiest_bytes, float(received.max()))
    return total_bytes, job.network.collective("sendrecv", job.ep_ring, busiest_bytes).seconds if busiest_bytes else 0.0
