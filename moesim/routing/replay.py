"""Fills the micro-batches of an expert-parallel group from a trace."""

from math import ceil

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.model.architecture import Model
from moesim.routing.demand import Batch, Demand, routing_rates
from moesim.routing.fit import fit_to_model
from moesim.routing.trace import Ids, Trace

MAX_MICRO_BATCHES = 256
# A stretched trace repeats itself, so a few micro-batches show all that it holds.
STRETCHED_MICRO_BATCHES = 4
STRETCHED_IDS = 2**25
COUNT_CELLS = 2**23


def replay_demand(trace: Trace, model: Model, batch: Batch, seed: int = 0, adapt: bool = False) -> Demand:
    """With `adapt`, a trace of another shape lends its skew to the model; without, it is an error."""
    try:
        trace = fit_to_model(trace, model)
        row_of, notes = _nearest_rows(trace, model)
    except InputError:
        if not (adapt and model.experts):
            raise
        layers = len(model.moe_layer_ids)
        row_of = ((np.arange(layers) + 0.5) * trace.layers / layers).astype(np.int64)
        notes = [
            f"The skew of {trace.name} ({trace.layers} layers of {trace.experts} experts) was adapted to {model.name} "
            f"({layers} of {model.experts}), by relative depth and by the quantiles of the experts' loads."
        ]
    random = np.random.default_rng(seed)
    if trace.ids is not None and (trace.experts, trace.top_k or trace.ids.shape[2]) == (model.experts, model.top_k):
        starts, how = _run_starts(trace.name, len(trace.ids), batch, len(row_of) * model.top_k, random)
        ids, batches = trace.ids, len(starts)
        return Demand(
            np.arange(len(row_of) * batches).reshape(-1, batches),
            ids=lambda sample: _runs(ids[:, row_of[sample // batches]], starts[sample % batches], batch.tokens),
            notes=(how, *trace.suspect, *notes, *trace.notes),
        )
    loads, how = _sampled_loads(trace, model, batch, random)
    popularity = _resized(loads, model.experts)[row_of].reshape(-1, 1, model.experts)
    popularity = (popularity / popularity.max(-1, keepdims=True) + 1e-12).astype(np.float32)
    counts = routing_rates(popularity, model) * np.float32(batch.tokens)
    return Demand(
        np.arange(len(counts)).reshape(len(row_of), -1),
        np.broadcast_to(counts, (len(counts), batch.sources, model.experts)),
        notes=(how, *trace.suspect, *notes, *trace.notes),
    )


def _nearest_rows(trace: Trace, model: Model) -> tuple[NDArray[np.int64], list[str]]:
    moe = model.moe_layer_ids
    row_of = np.abs(np.subtract.outer(moe, np.array(trace.layer_ids))).argmin(1)
    if trace.layers == len(moe):
        return row_of, []
    return row_of, [
        f"{trace.name} holds {trace.layers} of the {len(moe)} MoE layers; each of the others repeats the nearest one."
    ]


def _run_starts(
    name: str, held: int, batch: Batch, ids_per_token: int, random: np.random.Generator
) -> tuple[NDArray[np.int64], str]:
    """[micro-batches, sources]: where each source's run of consecutive tokens begins, in every layer."""
    needed = batch.sources * batch.tokens
    if held >= needed:
        windows = ceil(held / needed)
        batches = min(windows, MAX_MICRO_BATCHES)
        # Shuffled, so that a step of few micro-batches does not see only the beginning.
        first = random.permutation(np.linspace(0, held - needed, batches).astype(np.int64))
        used = f"all {held:,} tokens" if batches == windows else f"{batches * needed:,} evenly spread tokens"
        turns = f"{batches} micro-batches, used in turn" if batches > 1 else "every micro-batch"
        return first[:, None] + np.arange(batch.sources) * batch.tokens, (
            f"Routing replays {used} of {name} as {turns}. Each rank takes its own {batch.tokens:,} consecutive tokens."
        )
    batches = int(np.clip(STRETCHED_IDS // (needed * ids_per_token), 1, STRETCHED_MICRO_BATCHES))
    spaced = np.tile(np.arange(batch.sources) * held // batch.sources, (batches, 1))
    return (random.permuted(spaced, axis=1) + random.integers(held, size=(batches, 1))) % held, (
        f"{name} has {held:,} tokens and was stretched {needed / held:,.1f} times to fill a micro-batch of {needed:,}. "
        f"Each rank takes {batch.tokens:,} consecutive tokens from its own starting point, wrapping at the end."
    )


def _runs(layer: Ids, starts: NDArray[np.int64], tokens: int) -> Ids:
    """[sources, tokens, k] from one layer's [tokens, k]."""
    if layer.strides[1] != layer.itemsize:
        layer = np.ascontiguousarray(layer)
    # A token's experts move as one item, which is several times faster than id by id.
    packed = layer.view(f"V{layer.shape[1] * layer.itemsize}")[:, 0]
    if (np.diff(starts) == tokens).all() and starts[-1] + tokens <= len(packed):
        runs = packed[starts[0] : starts[-1] + tokens].copy()
    else:
        looped = np.resize(packed, len(packed) + tokens)
        runs = np.concatenate([looped[start : start + tokens] for start in starts])
    return runs.view(layer.dtype).reshape(len(starts), tokens, -1)


def _sampled_loads(
    trace: Trace, model: Model, batch: Batch, random: np.random.Generator
) -> tuple[NDArray[np.float64], str]:
    """[layers, micro-batches, experts]. Smaller steps are pooled, or their noise would pass for skew."""
    tokens = np.cumsum(trace.counts.sum(2).max(1)) / (trace.top_k or model.top_k)
    most = COUNT_CELLS // (len(model.moe_layer_ids) * batch.sources * model.experts)
    parts = max(min(int(tokens[-1] // (batch.sources * batch.tokens)), len(tokens), most, MAX_MICRO_BATCHES), 1)
    firsts = np.unique(np.searchsorted(tokens, np.arange(parts) * tokens[-1] / parts * (1 + 1e-9), side="right"))
    loads = random.permutation(np.add.reduceat(trace.counts, firsts))
    loads = np.where(loads.any(2, keepdims=True), loads, trace.counts.sum(0))
    when = "every micro-batch" if len(loads) == 1 else f"one of {len(loads)} stretches of it in each micro-batch"
    return loads.swapaxes(0, 1), (
        f"Routing scales the expert shares of {trace.name} to {batch.tokens:,} tokens, alike on every rank, for "
        f"{when}. Which experts a token chooses together is modelled."
    )


def _resized(loads: NDArray[np.float64], experts: int) -> NDArray[np.float64]:
    """The same distribution of loads over another number of experts, with the busy ones in the same places."""
    held = loads.shape[-1]
    if held == experts:
        return loads
    quantiles = np.sort(loads)[..., (2 * np.arange(experts) + 1) * held // (2 * experts)]
    local = np.add.reduceat(loads, np.arange(experts) * held // experts, axis=-1)
    return np.take_along_axis(quantiles, local.argsort(kind="stable").argsort(), axis=-1)
