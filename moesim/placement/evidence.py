"""What the optimiser learns from: one part of a trace, boiled down to loads and a sample of tokens."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moesim.model.architecture import Model
from moesim.routing.balancer import Loads, relative
from moesim.routing.capacity import count_routed
from moesim.routing.demand import Demand
from moesim.routing.policies.router import Router
from moesim.routing.spec import Routing
from moesim.routing.trace import Ids, Trace

SAMPLE_TOKENS = 4096
OUTLOOKS = 16
SWING = 0.5
"""How much of a short run's departure from the mean an outlook keeps."""
LEAST_TOKENS_TO_SPLIT = 64


class Tokens(NamedTuple):
    ids: Ids
    """[layers, SAMPLE_TOKENS, k]."""
    outlooks: Loads
    """[layers, experts, OUTLOOKS]: shares as they may be on other tokens, after those of short runs of the routing."""


class Evidence(NamedTuple):
    loads: Loads
    """[layers, experts]: shares."""
    tokens: Tokens | None = None
    """Where the routing tells which experts a token chooses together."""


def has_favourites(routing: Routing, model: Model) -> bool:
    """Whether some experts are busier than others for longer than a sequence."""
    if routing.trace or routing.policy in ("natural", "balanced"):
        return bool(routing.trace)
    router = Router(routing, model)
    return router.has_hot_experts or router.fixed_rates is not None


def evidence_of(demand: Demand, experts: int, recorded_tokens: int | None = None) -> Evidence:
    """`recorded_tokens` are those behind a demand that may repeat them. The fewer, the less sure are the loads."""
    if demand.ids is None:
        assert demand.counts is not None
        return Evidence(relative(demand.counts.sum(1, dtype=float)[demand.sample_of].sum(1)))
    random, loads, samples, runs = np.random.default_rng(0), np.zeros((len(demand.sample_of), experts)), [], []
    for layer, routed in enumerate(demand.sample_of):
        sample = []
        for number, at in enumerate(routed.tolist()):
            ids = demand.ids(at)
            ids = ids.reshape(-1, ids.shape[-1])
            loads[layer] += count_routed(ids, experts)
            sample.append(ids[random.integers(len(ids), size=-(-SAMPLE_TOKENS // len(routed)))])
            length = max(min(recorded_tokens or len(ids), len(ids)) // OUTLOOKS, 1)
            starts = random.integers(len(ids) - length + 1, size=len(range(number, OUTLOOKS, len(routed))))
            runs += [count_routed(ids[start : start + length], experts) for start in starts]
        samples.append(np.concatenate(sample)[:SAMPLE_TOKENS])
    shares, swings = relative(loads), relative(np.reshape(runs, (len(loads), OUTLOOKS, experts)))
    outlooks = np.maximum(shares[:, None] + SWING * (swings - swings.mean(1, keepdims=True)), 0)
    return Evidence(shares, Tokens(np.stack(samples), outlooks.swapaxes(1, 2)))


def split(trace: Trace, holdout: float) -> tuple[Trace, Trace] | None:
    """The earlier part and the later one, or None if the trace is one lump.

    Neighbouring tokens route alike, so the cut is made once, and between two sequences if there is such a place near.
    """
    length = len(trace.counts if trace.ids is None else trace.ids)
    if length < (2 if trace.ids is None else LEAST_TOKENS_TO_SPLIT):
        return None
    cut = int(np.clip(round(length * (1 - holdout)), 1, length - 1))
    if trace.ids is not None and trace.seq_lens is not None and trace.seq_lens.sum() == length:
        ends = np.cumsum(trace.seq_lens)
        nearest = int(ends[np.abs(ends - cut).argmin()])
        cut = nearest if abs(nearest - cut) < min(cut, length - cut) / 2 else cut
    earlier, later = (
        _part(trace, slice(cut), f"the first {cut / length:.0%} of {trace.name}"),
        _part(trace, slice(cut, None), f"the last {1 - cut / length:.0%} of {trace.name}"),
    )
    return (earlier, later) if all(part.counts.any((0, 2)).all() for part in (earlier, later)) else None


def _part(trace: Trace, span: slice, name: str) -> Trace:
    if trace.ids is None:
        return replace(trace, name=name, counts=trace.counts[span])
    ids = trace.ids[span]
    counts = np.array([[count_routed(ids[:, layer], trace.experts) for layer in range(trace.layers)]], float)
    return replace(trace, name=name, counts=counts, ids=ids, seq_lens=None, whole=None)
