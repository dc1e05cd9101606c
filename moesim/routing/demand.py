"""What the ranks of one expert-parallel group ask of the experts, as a seeded pool of micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, log1p
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.model.architecture import Model
from moesim.routing.spec import Routing

POOL_CELLS = 2**20
POOL_DRAWS = (16, 512)
# Spread of the log-popularity of experts within one sequence, per unit of log(1 + experts / COARSE_EXPERTS).
# It reproduces the spread of expert rows in DeepSeek's profile (256 experts) and Mixtral's small skew (8).
SEQUENCE_SKEW = 0.45
COARSE_EXPERTS = 32


class Batch(NamedTuple):
    """One micro-batch as an expert-parallel group sees it."""

    sources: int
    tokens: int
    """On each source."""
    seq_len: int
    micro_batches: int


@dataclass(frozen=True, eq=False)
class Demand:
    """A draw is one MoE layer in one micro-batch."""

    draw_of: NDArray[np.int64]
    """[MoE layers, samples]: which draw each layer sees in each sampled micro-batch."""
    counts: NDArray[np.float32] | None = None
    """[draws, sources, experts]: picks, where only their number is known."""
    ids: Callable[[int], NDArray[np.integer]] | None = None
    """Or a function from a draw to its [sources, tokens, k] picks. An id outside 0..experts-1 is no pick."""
    dropped_share: float = 0.0
    notes: tuple[str, ...] = ()


def capacity_rows(routing: Routing, model: Model, tokens: int) -> int | None:
    """Picks that one source may send to one expert."""
    if routing.capacity_factor is None:
        return None
    return min(ceil(tokens * model.top_k / model.experts * routing.capacity_factor), tokens)


def balanced_demand(model: Model, batch: Batch) -> Demand:
    counts = np.full((1, batch.sources, model.experts), batch.tokens * model.top_k / model.experts, np.float32)
    return Demand(np.zeros((len(model.moe_layer_ids), 1), np.int64), counts)


def natural_demand(
    model: Model, routing: Routing, batch: Batch, by_layer: bool, pool_cells: int = POOL_CELLS
) -> Demand:
    """Even over the global batch, while each sequence has favourites of its own.

    Layers are alike, so they share one pool, unless `by_layer` asks that each draw belong to one layer.
    """
    layers, random = len(model.moe_layer_ids), np.random.default_rng(routing.seed)
    sequences = max(batch.tokens // batch.seq_len, 1)
    sources_per_sequence = max(batch.seq_len // batch.tokens, 1)
    distinct = ceil(batch.sources / sources_per_sequence)
    scale = pool_cells // POOL_CELLS
    draws = scale * int(np.clip(POOL_CELLS // (batch.sources * max(model.experts, batch.sources)), *POOL_DRAWS))
    if by_layer:
        draw_of = np.arange(layers * ceil(draws / layers)).reshape(layers, -1)
    else:
        draw_of = random.permuted(np.tile(np.arange(draws), (layers, 1)), axis=1)

    spread = routing.skew * SEQUENCE_SKEW * log1p(model.experts / COARSE_EXPERTS)
    # The sum of several sequences' log-normal popularities is close to one narrower log-normal.
    spread = np.sqrt(
        np.logaddexp(spread**2 - np.log(sequences), np.log1p(-1 / sequences) if sequences > 1 else -np.inf)
    )
    logits = random.standard_normal((int(draw_of.max()) + 1, distinct, model.experts), np.float32) * np.float32(spread)
    popularity = np.exp(logits - logits.max(-1, keepdims=True)) + np.float32(1e-12)
    counts = pick_rates(popularity, model) * np.float32(batch.tokens)
    return Demand(draw_of, np.repeat(counts, sources_per_sequence, axis=1)[:, : batch.sources])


def pick_rates(popularity: NDArray[np.float32], model: Model) -> NDArray[np.float32]:
    """Picks per token for each expert: they sum to top_k, and no expert is picked twice by one token."""
    rates = popularity * (model.top_k / popularity.sum(-1, keepdims=True))
    crowded = rates.max(-1) > 1
    rows = rates[crowded]
    for _ in range(model.top_k):
        full = rows >= 1
        spare = np.maximum(np.where(full, 0, rows).sum(-1, keepdims=True), 1e-30)
        rows = np.where(full, 1, rows * ((model.top_k - full.sum(-1, keepdims=True)) / spare))
        if rows.max(initial=0) <= 1:
            break
    rates[crowded] = rows
    return rates


def drop_overflow(demand: Demand, capacity: int) -> Demand:
    assert demand.counts is not None
    kept = np.minimum(demand.counts, capacity)
    return replace(demand, counts=kept, dropped_share=1 - float(kept.sum(dtype=float) / demand.counts.sum(dtype=float)))
