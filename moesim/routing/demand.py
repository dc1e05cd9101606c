"""What the ranks of one expert-parallel group ask of the experts, as a seeded pool of micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, tanh
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.model.architecture import Model
from moesim.routing.spec import Routing

POOL_CELLS = 2**20
POOL_SAMPLES = (16, 512)
# Spread of the log-popularity of experts within one sequence. It reproduces the spread of expert rows in DeepSeek's
# profile (256 experts), and falls away for few, coarse experts, as Mixtral's small skew (8) shows.
SEQUENCE_SKEW = 1.05
COARSE_EXPERTS = 80
# The same for the favourites that all sequences of a young router share. Routers trained from random weights show it
# at step 100 (examples/young_router.py): about 1, and 0.45 with 8 experts and the stronger balancing loss usual there.
YOUNG_SKEW = 1.0
YOUNG_COARSE_EXPERTS = 16
# The same for a served model. Engines' recordings show 0.71 to 0.86 with 256 experts, 0.4 to 0.7 with 32 or 64, and 0.1
# with 8.
SERVED_SKEW = 0.75
SERVED_COARSE_EXPERTS = 32


class Batch(NamedTuple):
    """One micro-batch as an expert-parallel group sees it."""

    sources: int
    tokens: int
    """On each source."""
    seq_len: int

    @property
    def sources_per_sequence(self) -> int:
        return max(self.seq_len // self.tokens, 1)


@dataclass(frozen=True, eq=False)
class Demand:
    """A routing sample is one MoE layer in one micro-batch."""

    sample_of: NDArray[np.int64]
    """[MoE layers, micro-batches]: which routing sample each layer sees in each micro-batch of the pool."""
    counts: NDArray[np.float32] | None = None
    """[samples, sources, experts]: routed tokens, where only their number is known."""
    ids: Callable[[int], NDArray[np.integer]] | None = None
    """Or a function from a sample to its [sources, tokens, k] ids. One outside 0..experts-1 stands for no expert."""
    dropped_share: float = 0.0
    notes: tuple[str, ...] = ()


def capacity_rows(routing: Routing, model: Model, tokens: int) -> int | None:
    """Routed tokens that one source may send to one expert."""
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

    Layers are alike, so they share one pool, unless `by_layer` asks that each routing sample belong to one layer.
    """
    layers, random = len(model.moe_layer_ids), np.random.default_rng(routing.seed)
    sequences = max(batch.tokens // batch.seq_len, 1)
    distinct = ceil(batch.sources / batch.sources_per_sequence)
    scale = pool_cells // POOL_CELLS
    samples = scale * int(np.clip(POOL_CELLS // (batch.sources * max(model.experts, batch.sources)), *POOL_SAMPLES))
    sample_of = spread_samples(random, layers, samples, by_layer)

    spread = sequence_spread(model, routing.skew)
    # The sum of several sequences' log-normal popularities is close to one narrower log-normal.
    spread = np.sqrt(
        np.logaddexp(spread**2 - np.log(sequences), np.log1p(-1 / sequences) if sequences > 1 else -np.inf)
    )
    counts = lognormal_rates(random, (int(sample_of.max()) + 1, distinct), spread, model) * np.float32(batch.tokens)
    return Demand(sample_of, np.repeat(counts, batch.sources_per_sequence, axis=1)[:, : batch.sources])


def young_demand(model: Model, routing: Routing, batch: Batch) -> Demand:
    """The same experts are hot in every sequence, so each layer has one routing sample, with hot experts of its own."""
    return _lasting_demand(model, routing, batch, young_rates(model, routing))


def served_demand(model: Model, routing: Routing, batch: Batch) -> Demand:
    """A trained router is even only over its training data. One service's requests have lasting favourites."""
    spread = routing.skew * SERVED_SKEW * tanh(model.experts / SERVED_COARSE_EXPERTS)
    return _lasting_demand(model, routing, batch, _lognormal_profile(model, spread))


def _lasting_demand(model: Model, routing: Routing, batch: Batch, rates: NDArray[np.float32]) -> Demand:
    layers = len(model.moe_layer_ids)
    by_layer = np.random.default_rng(routing.seed).permuted(np.tile(rates, (layers, 1)), axis=1)
    counts = np.repeat(by_layer[:, None] * np.float32(batch.tokens), batch.sources, axis=1)
    note = (
        f"routing is the {routing.policy} policy (seed {routing.seed}): the same experts are hot in every sequence, "
        f"and the busiest gets {rates.max() / rates.mean():.1f} times the mean load"
    )
    return Demand(np.arange(layers)[:, None], counts, notes=(note,))


def young_rates(model: Model, routing: Routing) -> NDArray[np.float32]:
    """In rising order."""
    spread = routing.option("lasting_skew") * YOUNG_SKEW * tanh(model.experts / YOUNG_COARSE_EXPERTS)
    return _lognormal_profile(model, spread)


def _lognormal_profile(model: Model, spread: float) -> NDArray[np.float32]:
    logits = normal_quantiles(model.experts) * np.float32(spread)
    return routing_rates(np.exp(logits - logits.max()) + np.float32(1e-12), model)


def normal_quantiles(count: int) -> NDArray[np.float32]:
    """They take the place of a random sample where one profile stands for every layer."""
    return np.array([NormalDist().inv_cdf((at + 0.5) / count) for at in range(count)], np.float32)


def spread_samples(random: np.random.Generator, layers: int, samples: int, by_layer: bool) -> NDArray[np.int64]:
    """`Demand.sample_of` for layers that are alike."""
    if by_layer:
        return np.arange(layers * ceil(samples / layers)).reshape(layers, -1)
    return random.permuted(np.tile(np.arange(samples), (layers, 1)), axis=1)


def sequence_spread(model: Model, skew: float) -> float:
    """The standard deviation of the experts' log-popularity within one sequence."""
    return skew * SEQUENCE_SKEW * tanh(model.experts / COARSE_EXPERTS)


def lognormal_rates(
    random: np.random.Generator, shape: tuple[int, ...], spread: float, model: Model
) -> NDArray[np.float32]:
    logits = random.standard_normal((*shape, model.experts), np.float32) * np.float32(spread)
    return routing_rates(np.exp(logits - logits.max(-1, keepdims=True)) + np.float32(1e-12), model)


def routing_rates(popularity: NDArray[np.float32], model: Model) -> NDArray[np.float32]:
    """The share of tokens routed to each expert. They sum to top_k, and no token chooses an expert twice."""
    return share_out(popularity, model.top_k)


def share_out(weights: NDArray[np.float32], total: float | NDArray[np.float32]) -> NDArray[np.float32]:
    """Shares that sum to `total` along the last axis, in proportion to `weights` but none above 1."""
    totals = np.broadcast_to(np.asarray(total, weights.dtype), (*weights.shape[:-1], 1))
    shares = weights * (totals / weights.sum(-1, keepdims=True))
    crowded = shares.max(-1) > 1
    rows, totals = shares[crowded], totals[crowded]
    while rows.max(initial=0) > 1:  # each round fills at least one more
        full = rows >= 1
        spare = np.maximum(np.where(full, 0, rows).sum(-1, keepdims=True), 1e-30)
        rows = np.where(full, 1, rows * (np.maximum(totals - full.sum(-1, keepdims=True), 0) / spare))
    shares[crowded] = rows
    return shares
