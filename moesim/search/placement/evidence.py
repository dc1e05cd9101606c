"""What the optimiser learns from: one part of a trace, boiled down to loads and a sample of tokens."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moesim.routing.demand import Demand
from moesim.routing.trace import Ids, Trace
from moesim.search.placement.balance import Loads, relative

SAMPLE_TOKENS = 4096
LEAST_TOKENS_TO_SPLIT = 64


class Evidence(NamedTuple):
    loads: Loads
    """[layers, experts]: shares."""
    ids: Ids | None
    """[layers, SAMPLE_TOKENS, k], where the routing tells which experts a token picks together."""


def evidence_of(demand: Demand, experts: int) -> Evidence:
    if demand.ids is None:
        assert demand.counts is not None
        return Evidence(relative(demand.counts.sum(1, dtype=float)[demand.draw_of].sum(1)), None)
    random, loads, samples = np.random.default_rng(0), np.zeros((len(demand.draw_of), experts)), []
    for layer, draws in enumerate(demand.draw_of):
        sample = []
        for draw in draws.tolist():
            ids = demand.ids(draw)
            ids = ids.reshape(-1, ids.shape[-1])
            loads[layer] += _tally(ids, experts)
            sample.append(ids[random.integers(len(ids), size=-(-SAMPLE_TOKENS // len(draws)))])
        samples.append(np.concatenate(sample)[:SAMPLE_TOKENS])
    return Evidence(relative(loads), np.stack(samples))


def _tally(ids: Ids, experts: int) -> Loads:
    return np.bincount(ids[(ids >= 0) & (ids < experts)], minlength=experts).astype(float)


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
    counts = np.array([[_tally(ids[:, layer], trace.experts) for layer in range(trace.layers)]])
    return replace(trace, name=name, counts=counts, ids=ids, seq_lens=None, whole=None)
