"""Routing and placement in one pool: the share of tokens that each slot gets, and the copies on each link."""

from dataclasses import dataclass
from functools import lru_cache
from math import expm1

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.cost.dispatch import SERVING_DISPATCHERS, Load, domains_of, exchanges
from moesim.hardware.fabric import Wiring
from moesim.model.architecture import Model
from moesim.routing.balancer import eplb_style
from moesim.routing.demand import Batch, Demand, sequence_spread, served_demand
from moesim.routing.placement import NAMED_PLACEMENTS, Placement, contiguous, resolve_placement
from moesim.routing.pool import sample_demand
from moesim.routing.spec import Routing
from moesim.routing.traffic import route

BALANCER = "eplb"
SERVED_PLACEMENTS = (*NAMED_PLACEMENTS, BALANCER)
SAMPLED_TOKENS = 16_384  # of a group, in one routing sample


@dataclass(frozen=True, eq=False)
class PlacedExperts:
    placement: Placement
    slot_rates: NDArray[np.float64]
    """[MoE layers, ranks, slots on a rank]: the share of tokens that each slot gets in the long run."""
    sequence_variance: float
    """Of an expert's load within one prompt, relative to the long run."""
    loads: dict[str, tuple[Load, ...]]
    """For each all-to-all, its dispatch and combine when every rank sends one token."""
    notes: tuple[str, ...]


def demand_of(model: Model, routing: Routing, ep: int) -> tuple[Demand, int]:
    """With the tokens of each source."""
    tokens = max(SAMPLED_TOKENS // ep, 1)
    batch = Batch(ep, tokens, tokens)
    if routing.policy == "natural" and not routing.trace:
        return served_demand(model, routing, batch), tokens
    return sample_demand(routing, model, batch, by_layer=True), tokens


def expert_rates(model: Model, routing: Routing) -> NDArray[np.float64]:
    """[MoE layers, experts]: the share of tokens that each expert gets in the long run."""
    demand, tokens = demand_of(model, routing, 1)
    traffic = route(demand, contiguous(model.experts, 1), model, np.zeros(1, np.int64), tokens)
    return _by_layer(traffic.slot_rows, traffic.sample_of)[:, 0] / tokens


def _by_layer(samples: NDArray[np.float32], sample_of: NDArray[np.int64]) -> NDArray[np.float64]:
    return samples[sample_of].mean(1, dtype=float)


def place_experts(
    model: Model,
    routing: Routing,
    source: Placement | str,
    redundant: int,
    wiring: Wiring,
    ranks: range,
    dispatchers: tuple[str, ...],
) -> PlacedExperts:
    """Kept between calls unless it comes from files, which may change."""
    from_files = routing.trace is not None or source not in SERVED_PLACEMENTS
    place = _place_experts.__wrapped__ if from_files else _place_experts
    return place(model, routing, source, redundant, wiring, ranks, dispatchers)


@lru_cache(maxsize=256)
def _place_experts(
    model: Model,
    routing: Routing,
    source: Placement | str,
    redundant: int,
    wiring: Wiring,
    ranks: range,
    dispatchers: tuple[str, ...],
) -> PlacedExperts:
    ep, domain_of = len(ranks), domains_of(wiring, ranks)
    demand, tokens = demand_of(model, routing, ep)
    placement = _placement(model, routing, source, ep, model.experts + redundant, int(domain_of[-1]) + 1)
    traffic = route(demand, placement, model, domain_of, tokens)
    loads = {}
    for name in dispatchers:
        dispatcher = SERVING_DISPATCHERS[name]
        both_ways = exchanges(dispatcher, dispatcher.hops(traffic.copies, domain_of, tokens), wiring, ranks)
        loads[name] = tuple(_mean_per_token(each.load(), tokens) for each in both_ways)
    is_even = routing.policy == "balanced"
    slot_rates = _by_layer(traffic.slot_rows, traffic.sample_of) / (ep * tokens)
    variance = 0 if is_even else expm1(min(sequence_spread(model, routing.skew), 2) ** 2)
    return PlacedExperts(placement, slot_rates, variance, loads, demand.notes)


def _mean_per_token(load: Load, tokens: int) -> Load:
    link_copies, rank_copies = (each.mean(-1, keepdims=True) / tokens for each in (load.link_copies, load.rank_copies))
    return load._replace(link_copies=link_copies, rank_copies=rank_copies)


def _placement(model: Model, routing: Routing, source: Placement | str, ep: int, slots: int, domains: int) -> Placement:
    if source == BALANCER:
        nodes = domains if ep % domains == 0 else 1  # it keeps the router's groups whole where nodes divide them
        return Placement(eplb_style(expert_rates(model, routing), slots, ep, model.groups, nodes))
    if source == "contiguous":
        return contiguous(model.experts, ep, slots)
    if source == "round-robin":
        return Placement(contiguous(model.experts, ep, slots).slots.reshape(-1, ep).T.reshape(1, -1))
    try:
        return resolve_placement(source, model, ep)
    except InputError as error:
        raise InputError(str(error).replace("plan.ep", "serve.ep").replace("the plan", "the pool")) from None
