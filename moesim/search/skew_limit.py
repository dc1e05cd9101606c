"""How much lasting skew a plan's memory can take."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from moesim.routing.capacity import limit_demand
from moesim.routing.demand import Demand, routing_rates
from moesim.routing.spec import Routing
from moesim.train.job import Job
from moesim.train.step import Step

_KEPT_FIELDS = ("seed", "capacity_factor", "overflow", "pad_to_capacity")


@dataclass(frozen=True)
class SkewLimit:
    """With one rank that is the most loaded in every layer and micro-batch."""

    verdict: Literal["limited", "always fits", "never fits"]
    rank_imbalance: float
    """Its routed tokens over the mean, before any are dropped: the most that fits, or else the end of the range."""
    peak_memory_gib: float
    peak_reserved_gib: float
    """Both at that load."""
    fits_young: bool
    """With a young router instead, whose hot ranks differ from layer to layer."""
    young_peak_memory_gib: float
    young_peak_reserved_gib: float


def skew_limit(job: Job) -> SkewLimit:
    """By bisection, to 0.01. The scenario's seed, capacity and placement are kept."""
    routing = job.routing
    if routing.policy != "young":
        routing = Routing(policy="young", **{name: getattr(routing, name) for name in _KEPT_FIELDS})
    setup = replace(job.setup, routing=routing)
    even, hottest, most_load = _extreme_rates(job)
    sample_of = np.minimum(np.arange(len(job.model.moe_layer_ids)), len(even) - 1)[:, None]

    def at(percent: int) -> Step:
        rates = even + (hottest - even) * (percent / 100 - 1) / np.maximum(most_load - 1, 1e-9)
        counts = np.repeat(rates[:, None] * job.batch.tokens, job.batch.sources, axis=1).astype(np.float32)
        demand = limit_demand(Demand(sample_of, counts), routing, job.model, job.batch.tokens)
        return Step(Job(setup, job.plan, demand=demand))

    percents = range(100, max(round(100 * float(most_load.min())), 100) + 1)
    fitting = percents[: bisect_left(percents, True, key=lambda percent: not at(percent).fits)]
    percent, young = max(fitting, default=100), Step(Job(setup, job.plan, job.shared))
    skewed = at(percent)
    return SkewLimit(
        verdict="always fits" if fitting == percents else "limited" if fitting else "never fits",
        rank_imbalance=percent / 100,
        peak_memory_gib=skewed.peak_memory_gib,
        peak_reserved_gib=skewed.peak_reserved_gib,
        fits_young=young.fits,
        young_peak_memory_gib=young.peak_memory_gib,
        young_peak_reserved_gib=young.peak_reserved_gib,
    )


def _extreme_rates(job: Job) -> tuple[NDArray[np.float32], ...]:
    """[placements, experts]: routing rates that load all ranks alike, and rank 0 most. Then that rank's load."""
    model, slots = job.model, job.placement.slots
    replicas, on_rank = (
        np.array([np.bincount(layer, minlength=model.experts) for layer in held], np.float32)
        for held in (slots, slots[:, : job.local_experts])
    )
    share_on_rank = on_rank / replicas
    hottest = routing_rates(share_on_rank + np.float32(1e-12), model)
    most_load = (hottest * share_on_rank).sum(1, keepdims=True) * job.plan.ep / model.top_k
    return routing_rates(replicas, model), hottest, most_load
