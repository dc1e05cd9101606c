"""Placements from expert loads alone: an EPLB-style greedy baseline, and a balancer that improves on it by swaps."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError

Slots = NDArray[np.int64]
Loads = NDArray[np.floating]

SHARPNESS = 32
MAX_SWAPS = 48
CLOSE_TO_EVEN = 1.0003
SWAP_CELLS = 2**13
"""Swaps that one layer weighs at a time."""


def eplb_style(loads: Loads, slots: int, ranks: int, groups: int = 1, nodes: int = 1) -> Slots:
    """Replicate the heaviest experts, then give each replica, heaviest first, to the lightest rank with room.

    `loads` is [layers, experts]. If `nodes` divides `groups`, each group of experts stays whole on one node.
    """
    return _arrange(loads, slots, ranks, groups, nodes, _pack_greedily)


def balance(loads: Loads, slots: int, ranks: int, groups: int = 1, nodes: int = 1) -> Slots:
    """Under the rules of `eplb_style`, and in no layer less even than it."""
    best = _arrange(loads, slots, ranks, groups, nodes, pack)
    if keeps_groups(groups, nodes):  # evener nodes can still hold a heavier rank
        greedy = eplb_style(loads, slots, ranks, groups, nodes)
        best = np.where((imbalance(loads, greedy, ranks) < imbalance(loads, best, ranks))[:, None], greedy, best)
    return best


def keeps_groups(groups: int, nodes: int) -> bool:
    return nodes > 1 and groups % nodes == 0


def take(values: NDArray, indices: Slots) -> NDArray:
    """`values[layer, indices[layer]]` for every layer."""
    return values[np.arange(len(values))[:, None], indices]


def replica_counts(slots: Slots, experts: int) -> Slots:
    flat = (slots + np.arange(len(slots))[:, None] * experts).ravel()
    return np.bincount(flat, minlength=len(slots) * experts).reshape(-1, experts)


def slot_loads(loads: Loads, slots: Slots) -> Loads:
    """`loads` may have further axes after [layers, experts]."""
    return take((loads.T / replica_counts(slots, loads.shape[1]).T).T, slots)


def imbalance(loads: Loads, slots: Slots, ranks: int) -> Loads:
    """The most loaded rank's load over the mean, for each layer."""
    return most_loaded(relative(loads), slots, ranks) * ranks


def most_loaded(loads: Loads, slots: Slots, ranks: int) -> Loads:
    return slot_loads(loads, slots).reshape(len(slots), ranks, -1, *loads.shape[2:]).sum(2).max(1)


def relative(loads: Loads) -> Loads:
    """Shares of each layer's load. A layer that saw no token counts as even."""
    loads = np.where(loads.any(-1, keepdims=True), loads, 1.0)
    return loads / loads.sum(-1, keepdims=True)


def check_slots(slots: int, experts: int, ranks: int) -> None:
    if slots < experts or slots % ranks:
        least = -experts % ranks
        raise InputError(
            f"redundant = {slots - experts}: {ranks} ranks cannot share {experts} + {slots - experts} experts evenly. "
            f"Set redundant to {least}, {least + ranks}, {least + 2 * ranks} or a further step of {ranks}."
        )


def _arrange(
    loads: Loads, slots: int, ranks: int, groups: int, nodes: int, packer: Callable[[Loads, int], Slots]
) -> Slots:
    layers, experts = loads.shape
    check_slots(slots, experts, ranks)
    loads, members = relative(loads), np.tile(np.arange(experts), (layers, 1))
    if keeps_groups(groups, nodes):
        order = packer(loads.reshape(layers, groups, -1).sum(-1), nodes)
        members = take(members.reshape(layers, groups, -1), order).reshape(layers, -1)
        # From here on each node is a problem of its own.
        loads, members = take(loads, members).reshape(layers * nodes, -1), members.reshape(layers * nodes, -1)
        slots, ranks = slots // nodes, ranks // nodes
    held = _replicate(loads, slots)
    return take(members, take(held, packer(slot_loads(loads, held), ranks))).reshape(layers, -1)


def _replicate(loads: Loads, slots: int) -> Slots:
    """Each extra slot goes to the expert whose replicas are heaviest."""
    (layers, experts), rows = loads.shape, np.arange(len(loads))
    held, replicas = np.tile(np.arange(slots), (layers, 1)), np.ones_like(loads)
    for slot in range(experts, slots):
        held[:, slot] = (loads / replicas).argmax(1)
        replicas[rows, held[:, slot]] += 1
    return held


def _pack_greedily(weights: Loads, bins: int) -> Slots:
    """The items of each row, bin by bin, with equally many in each."""
    (layers, items), rows = weights.shape, np.arange(len(weights))
    room, order = items // bins, np.argsort(-weights, axis=1, kind="stable")
    totals, filled, packed = np.zeros((layers, bins)), np.zeros((layers, bins), np.int64), np.empty_like(order)
    for item, weight in zip(order.T, take(weights, order).T, strict=True):
        lightest = totals.argmin(1)
        place = filled[rows, lightest]
        packed[rows, lightest * room + place] = item
        filled[rows, lightest] = place + 1
        totals[rows, lightest] += np.where(place + 1 < room, weight, np.inf)
    return packed


def pack(weights: Loads, bins: int) -> Slots:
    """Greedy packing; then the most loaded bin keeps making the swap that leaves both bins lightest."""
    packed, room = _pack_greedily(weights, bins), weights.shape[1] // bins
    sizes = take(weights, packed).astype(np.float32).reshape(len(weights), bins, room)
    partners = int(np.clip(SWAP_CELLS // (4 * room * room), 1, bins))
    active = np.arange(len(weights))
    for _ in range(MAX_SWAPS):
        own, rows = sizes[active], np.arange(len(active))
        totals = own.sum(-1)
        hottest, others = totals.argmax(1), np.argsort(totals, axis=1)[:, :partners]
        half_gap = (totals.max(1, keepdims=True) - take(totals, others)).repeat(room, 1)[:, None] / 2
        shifted = own[rows, hottest][:, :, None] - take(own, others).reshape(len(rows), 1, -1)
        gains = (half_gap - np.abs(shifted - half_gap)).reshape(len(rows), -1)
        best = gains.argmax(1)
        useful = (gains[rows, best] > 1e-6 * totals[:, 0]) & (totals.max(1) > CLOSE_TO_EVEN * totals.mean(1))
        mine, partner, theirs = np.unravel_index(best, (room, partners, room))
        one, other = (hottest * room + mine)[useful], (others[rows, partner] * room + theirs)[useful]
        active = active[useful]
        if not len(active):
            break
        swap(active, one, other, packed, sizes.reshape(len(sizes), -1))
    return packed


def swap(layers: Slots, one: Slots | int, other: Slots, *arrays: NDArray) -> None:
    """Exchange two slots in each of `layers`, in place."""
    for array in arrays:
        array[layers, one], array[layers, other] = array[layers, other], array[layers, one]


def sharpen(values: Loads) -> Loads:
    """To the power SHARPNESS, so that a sum stands in for a maximum and still feels the runners-up."""
    powers = values * values
    for _ in range(SHARPNESS.bit_length() - 2):
        powers *= powers
    return powers
