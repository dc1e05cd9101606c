"""Times a pool's placements on one body of routing: layer by layer, as one step, and as the whole service."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from moesim.cost.dispatch import SERVING_DISPATCHERS, domains_of, exchanges
from moesim.placement.candidates import LayerTimes
from moesim.placement.evidence import OUTLOOKS, Evidence, evidence_of
from moesim.placement.moves import Origin
from moesim.placement.serving.pool import Target
from moesim.placement.verdict import name_of
from moesim.results.serving.result import ServingResult
from moesim.results.serving.simulate import MS, simulate_serving
from moesim.routing.balancer import Loads, Slots, slot_loads
from moesim.routing.placement import Placement
from moesim.routing.pool import trace_of
from moesim.routing.spec import Routing
from moesim.routing.traffic import Traffic, route
from moesim.serve.experts import demand_of
from moesim.serve.pools import ALL_TO_ALLS
from moesim.serve.service import Service

LOCAL_DISPATCHERS = ("deepep", "nvlink")
"""They send a token once to a node or a GPU, however many of its experts are there."""


@dataclass(frozen=True)
class ServingScore:
    placement: str
    step_time_ms: float
    """Of the phase's mean step, at the size that it has today. The figures below are those of `simulate`."""
    tokens_per_s_per_gpu: float
    tpot_ms: float | None
    ttft_ms: float | None
    e2e_ms: float | None
    overloaded: bool
    rank_imbalance: float
    kv_cache_gib: float
    """Of one GPU of the pool."""
    fits: bool
    moved_share: float | None
    """Of the slots, from the scenario's placement."""


def score_of(name: str, result: ServingResult, target: Target, origin: Origin | None) -> ServingScore:
    service = result.service
    rank_rates = service.costs(target.pool(service)).prices.placed.slot_rates.sum(-1)
    return ServingScore(
        placement=name,
        step_time_ms=target.step_time_s(service) / MS,
        tokens_per_s_per_gpu=result.tokens_per_s_per_gpu,
        tpot_ms=result.tpot_ms,
        ttft_ms=result.ttft_ms,
        e2e_ms=result.e2e_ms,
        overloaded=bool(result.overloaded),
        rank_imbalance=float((rank_rates.max(1) / rank_rates.mean(1)).mean()),
        kv_cache_gib=result.pools[target.index].memory_gib["kv_cache"],
        fits=result.fits,
        moved_share=float(origin.is_move(target.held(service).slots).mean()) if origin else None,
    )


class Trial:
    """The service under one body of routing. Slots of None stand for the scenario's own placement."""

    def __init__(self, target: Target, routing: Routing, today: ServingResult | None = None) -> None:
        self.target, self.routing, self.name = target, routing, name_of(routing)
        self._results: dict[bytes | None, ServingResult] = {None: today} if today else {}

    def service(self, slots: Slots | None) -> Service:
        if result := self._results.get(_key(slots)):
            return result.service
        return Service(self.target.variant(self.routing, None if slots is None else Placement(slots)))

    def result(self, slots: Slots | None) -> ServingResult:
        if (key := _key(slots)) not in self._results:
            placement = None if slots is None else Placement(slots)
            self._results[key] = simulate_serving(self.target.variant(self.routing, placement))
        return self._results[key]


def _key(slots: Slots | None) -> bytes | None:
    return None if slots is None else slots.tobytes()


class LayerTimer:
    """The step's own prices, for one MoE layer at a time."""

    def __init__(self, target: Target, service: Service) -> None:
        self.service, self.pool, self.shape = service, target.pool(service), target.shape
        pool = self.pool
        self.prices = service.costs(pool).prices
        self.ranks = range(pool.first_gpu, pool.first_gpu + pool.stage_gpus, pool.etp)
        self.domain_of = domains_of(service.wiring, self.ranks)
        self.demand, self.tokens = demand_of(service.model, service.setup.routing, pool.ep)
        # Pipeline stages and two-batch overlap each pass a part of the step at a time.
        parts = min(pool.pp, self.shape.sequences) * (2 if pool.two_batch_overlap else 1)
        self.rank_tokens = -(-self.shape.rank_tokens // parts)
        self.group_tokens = -(-self.shape.group_tokens // parts)

    @cached_property
    def evidence(self) -> Evidence:
        model, routing = self.service.model, self.service.setup.routing
        return evidence_of(self.demand, model.experts, trace_of(routing, model).tokens if routing.trace else None)

    def layer_times(self, slots: Slots) -> LayerTimes:
        traffic = route(self.demand, Placement(slots), self.service.model, self.domain_of, self.tokens)
        name, idle_s = self.prices.dispatcher(self.shape.decodes), np.zeros(len(slots))
        experts_s = self._experts_s(slots)
        all_to_all_s = self._all_to_all_s(traffic, name) if name in ALL_TO_ALLS else idle_s
        if name in LOCAL_DISPATCHERS:
            return LayerTimes(experts_s, all_to_all_s, idle_s)
        return LayerTimes(experts_s + all_to_all_s, idle_s, idle_s)  # all of it follows the load

    def _experts_s(self, slots: Slots) -> Loads:
        """The mean over the outlooks. Each has its own luck too, so that no candidate wins by suiting one."""
        (loads, tokens), prices, seconds = self.evidence, copy(self.prices), []
        outlooks = tokens.outlooks if tokens else np.repeat(loads[..., None], OUTLOOKS, 2)
        for rates in np.minimum(slot_loads(outlooks, slots) * self.service.model.top_k, 1):
            prices.placed = replace(prices.placed, slot_rates=rates.T.reshape(OUTLOOKS, self.pool.ep, -1))
            seconds.append(sum(prices.experts(self.group_tokens, self.shape.decodes).values()) / OUTLOOKS)
        return np.array(seconds)

    def _all_to_all_s(self, traffic: Traffic, name: str) -> Loads:
        prices, dispatcher = copy(self.prices), SERVING_DISPATCHERS[name]
        hops = dispatcher.hops(traffic.copies, self.domain_of, self.tokens) / np.float32(self.tokens)
        loads = tuple(each.load() for each in exchanges(dispatcher, hops, self.service.wiring, self.ranks))
        prices.placed = replace(prices.placed, loads={name: loads})
        by_sample_s = np.ravel(prices.exchange(self.rank_tokens, self.shape.decodes)[0]) / prices.moe_layers
        return by_sample_s[traffic.sample_of].mean(1)
