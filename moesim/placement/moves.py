"""Getting from one placement to a better one in few moves. A move fills a slot with an expert that its GPU lacked."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from moesim.routing.balancer import Loads, Slots, replica_counts, sharpen, swap, take

LEAST_GAIN = 1e-3
"""Of the sum of sharpened loads, which is 0.003% of the most loaded rank's load."""
MAX_DONORS = 64
MAX_STEPS = 256


def held_by_rank(slots: Slots, experts: int, ranks: int) -> Slots:
    """[layers, ranks, experts]: replicas."""
    return replica_counts(slots.reshape(len(slots) * ranks, -1), experts).reshape(len(slots), ranks, experts)


class Origin:
    """The placement that moves are counted from."""

    def __init__(self, slots: Slots, experts: int, ranks: int) -> None:
        self.slots, self.experts, self.ranks = slots, experts, ranks
        self.lacks = (held_by_rank(slots, experts, ranks) == 0).astype(np.int8)

    def is_move(self, slots: Slots) -> NDArray[np.int8]:
        return np.take_along_axis(self.lacks, slots.reshape(len(slots), self.ranks, -1), 2).reshape(slots.shape)

    def moves(self, slots: Slots) -> Slots:
        return self.is_move(slots).sum(1)

    def added_by_swaps(self, slots: Slots, own: Slots) -> NDArray[np.int8]:
        """[layers, own, partner]: the change in moves if each of the slots `own` swaps with any other."""
        room, layers, before = slots.shape[1] // self.ranks, np.arange(len(slots))[:, None], self.is_move(slots)
        leaving = self.lacks[layers, :, take(slots, own)].repeat(room, 2)
        arriving = self.lacks[layers[..., None], own[..., None] // room, slots[:, None]]
        return leaving + arriving - take(before, own)[..., None] - before[:, None]

    def widened(self, slots: int) -> Slots:
        """With further slots on each rank that repeat its own experts, and so cost no move."""
        by_rank = self.slots.reshape(len(self.slots), self.ranks, -1)
        return by_rank[:, :, np.arange(slots // self.ranks) % by_rank.shape[2]].reshape(len(by_rank), -1)

    def align(self, slots: Slots, domain_of: Slots) -> Slots:
        """Renumber equal domains, and the ranks inside each, so that the most experts stay where they are."""
        members = [np.flatnonzero(domain_of == domain) for domain in range(domain_of[-1] + 1)]
        sizes, aligned = np.bincount(domain_of), []
        for lacks, by_rank in zip(self.lacks, slots.reshape(len(slots), self.ranks, -1), strict=True):
            moves = lacks[:, by_rank].sum(-1)  # [old rank, new rank]
            firsts = np.cumsum(sizes) - sizes
            between = np.add.reduceat(np.add.reduceat(moves, firsts, 0), firsts, 1)
            _, domains = linear_sum_assignment(np.where(sizes[:, None] == sizes, between, np.inf))
            order = [
                members[new][linear_sum_assignment(moves[np.ix_(members[old], members[new])])[1]]
                for old, new in enumerate(domains)
            ]
            aligned.append(by_rank[np.concatenate(order)].ravel())
        return np.stack(aligned)


def relieve(start: Slots, loads: Loads, origin: Origin, zone_of: Slots) -> Iterator[Slots]:
    """Step by step, unload each layer's most loaded rank in the way that gains most for its moves.

    A step swaps two experts, or gives the slot of a replica to another expert. Load stays among the ranks of one zone.
    `loads` holds shares.
    """
    slots, ranks, layers = start.copy(), origin.ranks, np.arange(len(start))
    room = slots.shape[1] // ranks
    rank_of = np.arange(ranks).repeat(room)
    for _ in range(MAX_STEPS):
        held = held_by_rank(slots, origin.experts, ranks)
        replicas = held.sum(1)
        totals = np.einsum("lre,le->lr", held, loads / replicas)
        most_loaded, scaled = totals.argmax(1), loads / totals.max(1, keepdims=True)
        totals /= totals.max(1, keepdims=True)
        own, near = most_loaded[:, None] * room + np.arange(room), zone_of[rank_of] == zone_of[most_loaded, None]

        sizes, others = take(scaled / replicas, slots), totals[:, None, rank_of]
        shifted = take(sizes, own)[..., None] - sizes[:, None]
        by_swap = 1 + sharpen(others) - sharpen(1 - shifted) - sharpen(others + shifted)
        by_swap *= (near & (rank_of != most_loaded[:, None]))[:, None] / np.maximum(
            origin.added_by_swaps(slots, own), 0.5
        )
        mine, partner = np.divmod(by_swap.reshape(len(slots), -1).argmax(1), slots.shape[1])
        swap_gain = by_swap[layers, mine, partner]

        copy_gain, donor, expert = _best_copy(slots, take(slots, own), scaled, held, totals, near)
        copying = copy_gain > np.maximum(swap_gain, LEAST_GAIN)
        swapping = ~copying & (swap_gain > LEAST_GAIN)
        if not (copying | swapping).any():
            return
        slots[copying, donor[copying]] = expert[copying]
        swap(layers[swapping], own[layers, mine][swapping], partner[swapping], slots)
        yield slots.copy()


def _best_copy(
    slots: Slots, hot: Slots, loads: Loads, held: Slots, totals: Loads, allowed: NDArray[np.bool_]
) -> tuple[Loads, Slots, Slots]:
    """The gain, the slot and the expert of the best way to give one of the `hot` experts another replica."""
    layers, ranks, replicas = np.arange(len(slots)), held.shape[1], held.sum(1)
    spare = allowed & (take(replicas, slots) > 1)
    count = int(np.clip(spare.sum(1).max(), 1, MAX_DONORS))
    donors = np.argsort(np.where(spare, take(loads / replicas, slots), np.inf), axis=1)[:, :count]
    cold, at_donor = take(slots, donors), donors[..., None] // (slots.shape[1] // ranks) == np.arange(ranks)

    def resized(experts: Slots, change: int) -> tuple[Loads, Loads]:
        size = take(loads / np.maximum(replicas + change, 1), experts)[..., None]
        return size, held[layers[:, None], :, experts] * (size - take(loads / replicas, experts)[..., None])

    (hot_size, relief), (cold_size, burden) = resized(hot, 1), resized(cold, -1)
    vacated = totals[:, None] + burden - at_donor * cold_size
    after = vacated[:, None] + relief[:, :, None] + at_donor[:, None] * hot_size[..., None]
    gains = sharpen(totals).sum(1)[:, None, None] - sharpen(after).sum(-1)
    gains *= take(spare, donors)[:, None] & (hot[..., None] != cold[:, None])
    mine, donor = np.divmod(gains.reshape(len(slots), -1).argmax(1), count)
    return gains[layers, mine, donor], donors[layers, donor], hot[layers, mine]


def spend(costs: Loads, moves: Slots, budget: float) -> Slots:
    """A candidate for each layer, from [candidates, layers]. Moves go where they save most. Candidate 0 needs none."""
    layers = np.arange(costs.shape[1])
    chosen = np.zeros_like(layers)
    while True:
        saved, added = costs[chosen, layers] - costs, moves - moves[chosen, layers]
        worth = np.where(added <= budget - moves[chosen, layers].sum(), saved / np.maximum(added, 1e-6), 0)
        candidate, layer = np.unravel_index(worth.argmax(), worth.shape)
        if worth[candidate, layer] <= 0:
            return chosen
        chosen[layer] = candidate
