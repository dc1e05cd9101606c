"""Expert capacity: what one source may send to one expert in a micro-batch, and what becomes of the rest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from moesim.model.architecture import Model
from moesim.routing.demand import Demand, capacity_rows, share_out
from moesim.routing.spec import Routing

Ids = NDArray[np.integer]
NO_EXPERT = -1


def drop_overflow(ids: Ids, experts: int, capacity: int) -> Ids:
    """Each expert keeps its first `capacity` tokens of ids [tokens, k], in token order. The others become -1."""
    return _admit(ids.ravel(), np.full(experts, capacity)).reshape(ids.shape)


def spill_overflow(ids: Ids, scores: NDArray[np.floating], capacity: int) -> Ids:
    """A token that finds its expert full moves to its best other expert with room, or becomes -1.

    `scores` is [tokens, experts]; a token never goes where its score is minus infinity.
    """
    experts = scores.shape[1]
    kept = drop_overflow(ids, experts, capacity)
    room = capacity - count_routed(kept, experts)
    waiting = (ids >= 0) & (kept < 0)
    tokens = np.flatnonzero(waiting.any(1))
    options = scores[tokens]
    rows, places = np.nonzero(kept[tokens] >= 0)
    options[rows, kept[tokens[rows], places]] = -np.inf
    while len(tokens) and room.any():
        options += np.where(room > 0, 0, -np.inf).astype(options.dtype)
        rows, wanted = np.arange(len(tokens)), options.argmax(1)
        possible = options[rows, wanted] > -np.inf
        options[rows, wanted] = -np.inf
        granted = _admit(np.where(possible, wanted, NO_EXPERT), room)
        room -= count_routed(granted, experts)
        served = tokens[granted >= 0]
        places = waiting[served].argmax(1)
        kept[served, places], waiting[served, places] = granted[granted >= 0], False
        again = possible & waiting[tokens].any(1)
        tokens, options = tokens[again], options[again]
    return kept


def count_routed(ids: Ids, experts: int) -> NDArray[np.intp]:
    return np.bincount(_bins(ids.ravel(), experts), minlength=experts + 1)[:experts]


def join_ids(parts: Sequence[Ids]) -> NDArray[np.int16]:
    """The tokens of all parts, padded to the widest."""
    joined = np.full((sum(map(len, parts)), max(part.shape[1] for part in parts)), NO_EXPERT, np.int16)
    for part, end in zip(parts, np.cumsum([len(part) for part in parts]), strict=True):
        joined[end - len(part) : end, : part.shape[1]] = part
    return joined


def _bins(ids: Ids, experts: int) -> NDArray[np.int16]:
    """What stands for no expert goes to one more bin. 16 bits let a stable sort take linear time."""
    bins = ids.astype(np.int16)
    bins[(ids < 0) | (ids >= experts)] = experts
    return bins


def _admit(ids: Ids, room: NDArray[np.integer]) -> NDArray[np.int16]:
    bins = _bins(ids, len(room))
    asked = np.bincount(bins, minlength=len(room) + 1)
    queue_end = np.repeat(np.cumsum(asked) - asked + np.append(room, 0), asked)
    bins[np.argsort(bins, kind="stable")[np.arange(len(bins)) >= queue_end]] = NO_EXPERT
    return bins


def limit_demand(demand: Demand, routing: Routing, model: Model, tokens: int) -> Demand:
    """Capacity for a demand without router scores. Spilled tokens go to experts in proportion to their popularity."""
    experts, capacity, spill = model.experts, capacity_rows(routing, model, tokens), routing.spills
    if capacity is None:
        return demand
    counts, ids = demand.counts, demand.ids
    if counts is None:
        assert ids is not None
        samples = range(int(demand.sample_of.max()) + 1)
        counts = np.array([[count_routed(source, experts) for source in ids(sample)] for sample in samples], np.float32)
    kept = np.minimum(counts, capacity)
    if spill:
        fitting = np.minimum(counts.sum(-1, keepdims=True) / capacity, experts)
        kept = share_out(counts + np.float32(1e-6), fitting) * np.float32(capacity)
    dropped = 1 - float(kept.sum(dtype=float) / max(counts.sum(dtype=float), 1e-30))
    demand = replace(demand, dropped_share=dropped if dropped > 1e-6 else 0.0)  # less is float32 rounding
    if ids is None:
        return replace(demand, counts=kept)
    if spill:
        note = "a trace holds no next choices, so tokens spill by popularity and token copies are expected values"
        return replace(demand, counts=kept, ids=None, notes=(*demand.notes, note))
    return replace(
        demand, ids=lambda sample: np.stack([drop_overflow(each, experts, capacity) for each in ids(sample)])
    )
