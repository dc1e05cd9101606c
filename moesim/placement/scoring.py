"""Times placements with the simulator itself, on one body of routing."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from moesim.model.kernels import BF16_BYTES, FP32_BYTES
from moesim.placement.balance import Loads, Slots
from moesim.placement.moves import Origin
from moesim.results.layer import layer_of
from moesim.routing.demand import Demand, balanced_demand
from moesim.routing.placement import Placement, contiguous
from moesim.routing.spec import Routing
from moesim.scenario.scenario import Scenario
from moesim.train.job import Job
from moesim.train.plan.fields import Plan
from moesim.train.step import Step
from moesim.train.work import SiteCosts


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
    fits: bool
    moved_share: float | None
    """Of the slots, from the scenario's placement."""


class LayerTimes(NamedTuple):
    """For each MoE layer, forward and backward together."""

    experts_s: Loads
    all_to_all_s: Loads
    nic_s: Loads
    """That the average NIC spends sending."""


class Workload:
    """One plan under one body of routing. Without `demand`, that is the scenario's own, exactly as `simulate` draws."""

    def __init__(self, name: str, scenario: Scenario, plan: Plan, demand: Demand | None = None) -> None:
        self.name, self.scenario, self.plan, self.demand = name, scenario, plan, demand
        self._steps: dict[tuple[int, bytes], Step] = {}

    def step(self, slots: Slots) -> Step:
        if (key := (slots.shape[1], slots.tobytes())) not in self._steps:
            self._steps[key] = Step(self._job(slots))
        return self._steps[key]

    def _job(self, slots: Slots) -> Job:
        job = Job(replace(self.scenario, placement=Placement(slots)), self.plan)
        if self.demand:
            job.demand = self.demand
        return job

    def layer_times(self, slots: Slots) -> LayerTimes:
        job = self._job(slots)
        costs, traffic = SiteCosts(job, job.pipelines[0].sites[0]), job.traffic()
        works = costs.works(next(block for block in job.blocks if block.moe))
        experts_s = sum(work.seconds for (segment, _), work in works.items() if segment == "experts")
        dispatch, size = costs.exchanges[0][0], 2 * (costs.token_bytes(False) + costs.token_bytes(True))
        remote = dispatch.hops[:, dispatch.domain_of[:, None] != dispatch.domain_of].sum(1, keepdims=True, dtype=float)
        nic_s = remote * size / (job.plan.ep * job.network.nic_bytes_per_s)
        return LayerTimes(
            *(
                np.broadcast_to(seconds, traffic.slot_rows.shape[:2]).max(1)[traffic.draw_of].mean(1)
                for seconds in (experts_s, 2 * sum(costs.all_to_all_s), nic_s)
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
            step.fits,
            moved,
        )


def perfect_balance(job: Job) -> Score:
    """Every slot gets equally many tokens, which pick at random. Locality can do better than that."""
    slots, demand = contiguous(job.model.experts, job.plan.ep).slots, balanced_demand(job.model, job.batch)
    assert demand.counts is not None
    shares = (np.bincount(slots[0]) * job.model.experts / slots.size).astype(np.float32)
    scenario = replace(job.scenario, routing=Routing(policy="balanced"))
    even = Workload("even", scenario, job.plan, replace(demand, counts=demand.counts * shares))
    return even.score("perfect balance", slots, None)


def moving_cost(step: Step, slots: Slots, origin: Origin) -> tuple[float, float]:
    """Bytes of weights and optimizer state over the whole job, and the seconds in which the busiest GPU receives."""
    job = step.job
    arrivals = origin.is_move(slots).reshape(len(slots), job.plan.ep, -1).sum(-1)
    parameters = next(block for block in job.blocks if block.moe).parameters(True)
    total_bytes = busiest_bytes = 0.0
    for weights in step.weights:
        state_bytes = (FP32_BYTES + weights.moment_bytes) / weights.replicas[1].shards.size
        each_bytes = parameters * (state_bytes + (0 if job.gathers_every_micro_batch else BF16_BYTES))
        layers = [layer for stage in weights.by_stage for layer in job.stage_moe_layers[stage]]
        received = arrivals[layers].sum(0) * each_bytes
        total_bytes += float(received.mean()) * job.gpus / job.plan.pp
        busiest_bytes = max(busiest_bytes, float(received.max()))
    return total_bytes, job.network.collective_s("sendrecv", job.ep_ring, busiest_bytes) if busiest_bytes else 0.0
