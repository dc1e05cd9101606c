"""Demand meets placement: the rows of each expert, and the token copies between ranks."""

from dataclasses import dataclass
from math import lcm
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.model.architecture import Model
from moesim.routing.demand import Demand
from moesim.routing.placement import Placement

Counts = NDArray[np.float32]
_OCTET_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)


class Copies(NamedTuple):
    """Tokens sent, as [samples, source rank, destination], by each way of counting them."""

    assignments: Counts
    """To each rank, one for every token-expert assignment."""
    ranks: Counts
    """To each rank, one however many of its experts were chosen."""
    domains: Counts
    """To each NVLink domain, one however many of its ranks were chosen."""


@dataclass(frozen=True, eq=False)
class Traffic:
    sample_of: NDArray[np.int64]
    slot_rows: Counts
    """[samples, ranks, slots on a rank]: tokens that each expert processes."""
    copies: Copies
    tokens: int
    """On each source rank."""


def route(
    demand: Demand, placement: Placement, model: Model, domain_of: NDArray[np.int64], tokens: int, padded_rows: int = 0
) -> Traffic:
    """`domain_of` numbers each rank's NVLink domain from 0. `padded_rows` fills every expert's share to that size."""
    sample_of, counts = demand.sample_of, demand.counts
    if padded_rows:
        sample_of = np.zeros((len(sample_of), 1), np.int64)
        counts = np.full((1, len(domain_of), model.experts), padded_rows, np.float32)
    if counts is None:
        assert demand.ids is not None
        layer_of = {int(sample): layer for layer, samples in enumerate(sample_of) for sample in samples}
        parts = [
            _count_tokens(demand.ids(sample), placement.of_layer(layer_of[sample]), model.experts, domain_of)
            for sample in range(len(layer_of))
        ]
    elif placement.varies_by_layer:
        parts = [
            _expect(counts[samples] / np.float32(tokens), placement.of_layer(layer), model, domain_of, tokens)
            for layer, samples in enumerate(sample_of)
        ]
        sample_of = np.arange(sample_of.size).reshape(sample_of.shape)
    else:
        parts = [_expect(counts / np.float32(tokens), placement.of_layer(0), model, domain_of, tokens)]
    rows, *copies = parts[0] if len(parts) == 1 else (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return Traffic(sample_of, rows.reshape(len(rows), len(domain_of), -1), Copies(*copies), tokens)


def _count_tokens(
    ids: NDArray[np.integer], slots: NDArray[np.int64], experts: int, domain_of: NDArray[np.int64]
) -> tuple[Counts, ...]:
    """Exact copies for one routing sample. The tokens of a replicated expert take its slots in turn."""
    (sources, tokens, _), ranks = ids.shape, len(domain_of)
    replicas = np.bincount(slots, minlength=experts)
    turns = int(replicas.max())
    period = min(lcm(*np.unique(replicas).tolist()), tokens)
    slot_of = np.full((period, experts + 1), len(slots))  # the last column takes what stands for no expert
    slot_of[:, :experts] = np.argsort(slots, kind="stable")[
        np.cumsum(replicas) - replicas + np.arange(period)[:, None] % replicas
    ]
    rank_of = np.append(np.arange(len(slots)) // (len(slots) // ranks), ranks)
    # One bit for each rank and domain: the OR over a token's experts is the set of those that it reaches.
    domains = int(domain_of.max()) + 1
    rank_bits, domain_bits = _bit_words(rank_of, ranks), _bit_words(np.append(domain_of, domains)[rank_of], domains)
    if turns == 1:  # ids index the tables directly
        rank_bits, domain_bits = rank_bits[:, slot_of[0]], domain_bits[:, slot_of[0]]
    turn = np.arange(tokens) % period * (experts + 1)
    tallies = np.empty((sources, rank_bits.shape[1]), np.float32)
    to_rank, to_domain = np.empty((sources, ranks), np.float32), np.empty((sources, domains), np.float32)
    if ids.min() < 0 or ids.max() > experts:
        ids = np.where((ids < 0) | (ids > experts), np.int32(experts), ids)
    for source, chosen in enumerate(ids):  # one source at a time stays in the cache
        index = chosen.T.astype(np.intp, order="C")
        index = slot_of.take(index + turn) if turns > 1 else index
        tallies[source] = np.bincount(index.ravel(), minlength=tallies.shape[1])
        to_rank[source] = _count_reached(rank_bits, index)[:ranks]
        to_domain[source] = _count_reached(domain_bits, index)[:domains]
    to_slot = tallies[:, :-1] if turns > 1 else tallies[:, slots]
    return to_slot.sum(0)[None], to_slot.reshape(1, sources, ranks, -1).sum(-1), to_rank[None], to_domain[None]


def _bit_words(bin_of: NDArray[np.int64], bins: int) -> NDArray[np.unsignedinteger]:
    """[words, len(bin_of)]: each entry's bin as one set bit, in the narrowest words that serve."""
    word_bytes = next(size for size in (1, 2, 4, 8) if bins <= 8 * size or size == 8)
    width = -(-bins // (8 * word_bytes)) * 8 * word_bytes
    hot = (bin_of[:, None] == np.arange(width)) & (bin_of[:, None] < bins)
    return np.packbits(hot, axis=1).view(f"u{word_bytes}").T.copy()


def _count_reached(words: NDArray[np.unsignedinteger], index: NDArray[np.intp]) -> Counts:
    """For each bit, the tokens that set it. `index` is [k, tokens]."""
    counts = []
    for word in words:
        reached = np.bitwise_or.reduce(word.take(index, mode="wrap"))
        octets = reached.view(np.uint8).reshape(len(reached), -1).T
        counts += [np.bincount(octet, minlength=256) for octet in octets]
    return (np.array(counts, np.float32) @ _OCTET_BITS).ravel()


def _expect(
    rates: Counts, slots: NDArray[np.int64], model: Model, domain_of: NDArray[np.int64], tokens: int
) -> tuple[Counts, ...]:
    """Expected copies, from the share of tokens routed to each expert."""
    ranks = len(domain_of)
    if rates.shape[1] > 1 and (rates[0] == rates[0, :1]).all() and (rates == rates[:, :1]).all():  # sources are alike
        rows, *copies = _expect(rates[:, :1], slots, model, domain_of, tokens)
        return rows * ranks, *(np.repeat(each, ranks, axis=1) for each in copies)
    share = (1 / np.bincount(slots, minlength=model.experts)).astype(np.float32)[slots]
    slot_rates = rates if np.array_equal(slots, np.arange(model.experts)) else rates[..., slots] * share
    rank_of = np.arange(len(slots)) // (len(slots) // ranks)
    assignments = _sum_by(slot_rates, rank_of)
    to_rank = np.minimum(reach(slot_rates, slots, rank_of, model), assignments)
    to_domain = np.minimum(reach(slot_rates, slots, domain_of[rank_of], model), _sum_by(to_rank, domain_of))
    return slot_rates.sum(1) * tokens, assignments * tokens, to_rank * tokens, to_domain * tokens


def reach(slot_rates: Counts, slots: NDArray[np.int64], bin_of: NDArray[np.int64], model: Model) -> Counts:
    """The chance that a token chooses at least one slot of each bin.

    A token chooses `chosen` of `units` without replacement: groups under a group limit, otherwise experts. A bin that
    is worth s average units is missed with the hypergeometric probability, which is exact for even routing.
    """
    limited = model.top_groups < min(model.groups, model.top_k)
    units, chosen = (model.groups, model.top_groups) if limited else (model.experts, model.top_k)
    if chosen == units:
        return np.minimum(_sum_by(slot_rates, bin_of), 1)
    if limited:
        group_of = slots // (model.experts // model.groups)
        cells, cell_of = np.unique(bin_of * units + group_of, return_inverse=True)
        cell_rates = _sum_by(slot_rates, cell_of)
        group_rates = np.maximum(_sum_by(cell_rates, cells % units), 1e-9)
        # A busier group is chosen more often, and also takes more of the experts of a token that chooses it.
        chance = 1 - np.float32(1 - chosen / units) ** (group_rates * np.float32(units / model.top_k))
        experts_if_chosen = np.maximum(group_rates / np.maximum(chance, 1e-9), 1)[..., cells % units]
        covered = 1 - np.maximum(1 - cell_rates / group_rates[..., cells % units], 0) ** experts_if_chosen
        worth = _sum_by(covered * group_rates[..., cells % units] * np.float32(units / model.top_k), cells // units)
    else:
        worth = _sum_by(np.log1p(-np.minimum(slot_rates, 0.999999)), bin_of) / np.float32(np.log1p(-chosen / units))
    missed = np.cumprod(np.append(1, np.maximum(1 - chosen / (units - np.arange(units)), 0)))
    return (1 - np.interp(worth, np.arange(units + 1), missed)).astype(np.float32)


def _one_hot(bin_of: NDArray[np.int64], bins: int) -> Counts:
    return (bin_of[:, None] == np.arange(bins)).astype(np.float32)


def _sum_by(values: Counts, bin_of: NDArray[np.int64]) -> Counts:
    flat = values.reshape(-1, values.shape[-1]) @ _one_hot(bin_of, int(bin_of.max()) + 1)
    return flat.reshape(*values.shape[:-1], -1)
