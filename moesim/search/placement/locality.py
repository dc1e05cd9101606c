"""Simulated annealing that weighs the fullest rank against the NVLink domains that each token reaches.

The tokens of a slot are a bit set, so the tokens that a domain would receive after a swap are counted exactly.
"""

import numpy as np
from numpy.typing import NDArray

from moesim.search.placement.balance import SHARPNESS, Loads, Slots, replica_counts, sharpen, slot_loads, swap
from moesim.search.placement.moves import Origin

Bits = NDArray[np.uint64]

SWEEPS = 64
WORD_BUDGET = 2**30
"""Bounds the work on a large model, which then gets fewer sweeps."""
HOT, COLD = 0.5, 0.005
"""Temperatures, as shares of the time that one slot of a layer stands for."""


def anneal(
    start: Slots,
    loads: Loads,
    ids: NDArray[np.integer],
    domain_of: Slots,
    traffic_weight: Loads,
    effort: float = 1,
    toll: tuple[Origin, float] | None = None,
) -> Slots:
    """`loads` holds shares, and `ids` is [layers, tokens, k] with a multiple of 64 tokens, under 65,536.

    `traffic_weight` is the share of each layer's time at `start` that is taken to follow the domains reached.
    `toll` prices each move away from an origin, in the unit of the temperatures.
    """
    slots, (layers, size), ranks = start.copy(), start.shape, len(domain_of)
    random = np.random.default_rng(0)
    load = _Load(slot_loads(loads, slots), ranks)
    reach = _Reach(_token_bits(slots, ids, loads.shape[1], random), domain_of.repeat(size // ranks))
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
    return after ** (1 / SHARPNESS)


class _Load:
    def __init__(self, sizes: Loads, ranks: int) -> None:
        self.sizes, self.ranks, self.rank_of = sizes * ranks, ranks, np.arange(ranks).repeat(sizes.shape[1] // ranks)

    def after_swaps(self, slot: int) -> Loads:
        """[layers, partner]: the fullest rank's load."""
        now, gained = self.sizes.reshape(len(self.sizes), self.ranks, -1).sum(2), self.sizes - self.sizes[:, slot, None]
        here, there = now[:, self.rank_of[slot], None] + gained, now[:, self.rank_of] - gained
        return _norm_after(now, self.rank_of, slot, here, there)


class _Reach:
    def __init__(self, bits: Bits, domain_of: Slots) -> None:
        self.bits, self.domain_of = bits, domain_of
        self.firsts = np.flatnonzero(np.diff(domain_of, prepend=-1))

    def after_swaps(self, slot: int) -> Loads:
        """[layers, partner]. A NIC receives its own domain's tokens and sends the others', so both count."""
        bits, domain_of = self.bits, self.domain_of
        without, whole = np.empty_like(bits), []
        for first, stop in zip(self.firsts, (*self.firsts[1:], len(domain_of)), strict=True):
            own = bits[:, first:stop]
            so_far = np.bitwise_or.accumulate(own, axis=1)
            twice = np.bitwise_or.reduce(own[:, 1:] & so_far[:, :-1], axis=1, keepdims=True)
            np.bitwise_xor(so_far[:, -1:], own & ~twice, out=without[:, first:stop])
            whole.append(so_far[:, -1])
        now = _share(np.stack(whole, 1))
        here, there = _share(without[:, slot, None] | bits), _share(without | bits[:, slot, None])
        change = (here + there - now[:, domain_of[slot], None] - now[:, domain_of]) * (domain_of != domain_of[slot])
        mean = (now.sum(1, keepdims=True) + change) / len(self.firsts)
        return mean + _norm_after(now, domain_of, slot, here, there) + 1e-9


def _share(bits: Bits) -> Loads:
    return np.bitwise_count(bits).sum(-1, dtype=np.uint16) / (64 * bits.shape[-1])


def _token_bits(slots: Slots, ids: NDArray[np.integer], experts: int, random: np.random.Generator) -> Bits:
    """[layers, slots, words]. A token takes any one replica of each expert that it picks."""
    bits = []
    for layer, (row, replicas) in enumerate(zip(slots, replica_counts(slots, experts), strict=True)):
        picks = ids[layer].astype(np.int64)
        token, pick = np.nonzero((picks >= 0) & (picks < experts))
        expert = picks[token, pick]
        slot = np.argsort(row)[(np.cumsum(replicas) - replicas)[expert] + random.integers(replicas[expert])]
        used = np.zeros((len(row), len(picks)), bool)
        used[slot, token] = True
        bits.append(np.packbits(used, axis=1).view(np.uint64))
    return np.stack(bits)
