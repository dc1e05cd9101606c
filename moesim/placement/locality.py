"""Simulated annealing that weighs the most loaded rank against the NVLink domains that each token reaches.

The tokens of a slot are a bit set, so the tokens that a domain would receive after a swap are counted exactly.
"""

from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from moesim.placement.evidence import Tokens
from moesim.placement.moves import Origin
from moesim.routing.balancer import SHARPNESS, Loads, Slots, replica_counts, sharpen, slot_loads, swap

Bits = NDArray[np.uint64]

SWEEPS = 64
WORD_BUDGET = 2**30
"""Bounds the work on a large model, which then gets fewer sweeps."""
HOT, COLD = 0.5, 0.005
"""Temperatures, as shares of the time that one slot of a layer stands for."""


def anneal(
    start: Slots,
    tokens: Tokens,
    domain_of: Slots,
    traffic_weight: Loads,
    effort: float = 1,
    toll: tuple[Origin, float] | None = None,
) -> Slots:
    """`traffic_weight` is the share of each layer's time at `start` that is taken to follow the domains reached.

    `toll` prices each move away from an origin, in the unit of the temperatures.
    """
    slots, (layers, size), ranks = start.copy(), start.shape, len(domain_of)
    random = np.random.default_rng(0)
    load = _Load(slot_loads(tokens.outlooks, slots), ranks)
    bins = domain_of if domain_of.any() else np.arange(ranks)  # inside one domain, a token is sent once to each rank
    reach = _Reach(_token_bits(slots, tokens.ids, tokens.outlooks.shape[1], random), bins.repeat(size // ranks))
    load_weight = size * (1 - traffic_weight[:, None]) / load.after_swaps(0)[:, :1]
    reach_weight = size * traffic_weight[:, None] / reach.after_swaps(0)[:, :1]
    sweeps = max(round(effort * min(WORD_BUDGET / (reach.bits.size * size), SWEEPS)), 2)
    hottest = COLD * (HOT / COLD) ** min(sweeps / 8, 1)  # with few sweeps there is no time to melt and refreeze
    for temperature in (*np.geomspace(hottest, COLD, sweeps - 1), 0):
        for slot in random.permutation(size).tolist():
            cost = load_weight * load.after_swaps(slot) + reach_weight * reach.after_swaps(slot)
            if toll:
                cost += toll[1] * toll[0].added_by_swaps(slots, np.full((layers, 1), slot))[:, 0]
            partner = (cost - temperature * random.gumbel(size=cost.shape)).argmin(1)
            swap(np.arange(layers), slot, partner, slots, load.sizes, reach.bits)
    return slots


def _norm_after(now: Loads, bin_of: Slots, slot: int, here: Loads, there: Loads) -> Loads:
    """The p-norm over bins, once the bin of `slot` holds `here` and the bin of each partner `there`."""
    powers = sharpen(now)
    others = powers.sum(1, keepdims=True) - powers[:, bin_of[slot], None] - powers[:, bin_of]
    after = np.maximum(others, 0) + sharpen(here) + sharpen(there)
    after[:, bin_of == bin_of[slot]] = powers.sum(1, keepdims=True)
    for _ in range(SHARPNESS.bit_length() - 1):
        np.sqrt(after, out=after)
    return after


class _Load:
    def __init__(self, sizes: Loads, ranks: int) -> None:
        self.sizes, self.rank_of = np.ascontiguousarray(sizes * ranks), np.arange(ranks).repeat(sizes.shape[1] // ranks)
        self.membership = (np.arange(ranks)[:, None] == self.rank_of).astype(float)

    def after_swaps(self, slot: int) -> Loads:
        """[layers, partner]: the most loaded rank's load, averaged over the outlooks."""
        now = self.membership @ self.sizes
        gained = self.sizes - self.sizes[:, slot, None]
        here, there = now[:, self.rank_of[slot], None] + gained, now[:, self.rank_of] - gained
        return _norm_after(now, self.rank_of, slot, here, there).mean(-1)


class _Reach:
    def __init__(self, bits: Bits, domain_of: Slots) -> None:
        self.bits, self.domain_of, sizes = bits, domain_of, np.bincount(domain_of)
        # Neighbouring domains of one size are worked on together; only the first and the last can differ.
        ends = np.cumsum([size * len(list(same)) for size, same in groupby(sizes)]).tolist()
        self.runs = [(slice(first, stop), sizes[domain_of[first]]) for first, stop in pairwise([0, *ends])]
        self.without, self.scratch = np.empty_like(bits), np.empty_like(bits)

    def after_swaps(self, slot: int) -> Loads:
        """[layers, partner]. A NIC receives its own domain's tokens and sends the others', so both count."""
        bits, without, domain_of = self.bits, self.without, self.domain_of
        now = np.concatenate([self._refresh(span, size) for span, size in self.runs], axis=1)
        here = _share(np.bitwise_or(without[:, slot, None], bits, out=self.scratch))
        there = _share(np.bitwise_or(without, bits[:, slot, None], out=self.scratch))
        change = (here + there - now[:, domain_of[slot], None] - now[:, domain_of]) * (domain_of != domain_of[slot])
        mean = (now.sum(1, keepdims=True) + change) / now.shape[1]
        return mean + _norm_after(now, domain_of, slot, here, there) + 1e-9

    def _refresh(self, span: slice, size: int) -> Loads:
        """The share of tokens that each domain receives. `without` gets those that it would without each slot."""
        layers, _, words = self.bits.shape
        own, without = (each[:, span].reshape(layers, -1, size, words) for each in (self.bits, self.without))
        once, twice = own[:, :, 0].copy(), np.zeros_like(own[:, :, 0])
        for member in range(1, size):
            twice |= once & own[:, :, member]
            once |= own[:, :, member]
        np.bitwise_and(own, ~twice[:, :, None], out=without)
        without ^= once[:, :, None]
        return _share(once)


def _share(bits: Bits) -> Loads:
    return np.bitwise_count(bits).sum(-1, dtype=np.uint16) / (64 * bits.shape[-1])


def _token_bits(slots: Slots, ids: NDArray[np.integer], experts: int, random: np.random.Generator) -> Bits:
    """[layers, slots, words]. A token takes any one replica of each expert that it chooses."""
    bits = []
    for layer, (row, replicas) in enumerate(zip(slots, replica_counts(slots, experts), strict=True)):
        chosen = ids[layer].astype(np.int64)
        token, choice = np.nonzero((chosen >= 0) & (chosen < experts))
        expert = chosen[token, choice]
        slot = np.argsort(row)[(np.cumsum(replicas) - replicas)[expert] + random.integers(replicas[expert])]
        used = np.zeros((len(row), len(chosen)), bool)
        used[slot, token] = True
        bits.append(np.packbits(used, axis=1).view(np.uint64))
    return np.stack(bits)
