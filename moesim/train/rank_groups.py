"""Folds the GPUs of a job into the few places that behave differently.

Ranks that wait for one another in every layer form a rank group. One on each pipeline rank forms a pipeline, which runs
alone until the gradients are reduced. Groups that are wired alike and equally fast count once, and so do pipelines.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.hardware.fabric import LINKS, Wiring
from moesim.hardware.routes import Ring, ring_of
from moesim.train.plan.rank_order import RankGrid


class RankGroup(NamedTuple):
    tp: Ring
    cp: Ring
    etp: Ring
    ep_groups: tuple[range, ...]
    """Its expert-parallel groups that differ."""
    slowdown: tuple[float, ...]
    """Of the slowest GPU at each expert-parallel position; empty if all are healthy."""


class Pipeline(NamedTuple):
    gpus: NDArray[np.int64]
    """[pipeline rank, member of its rank group]."""
    groups: tuple[RankGroup, ...]
    links: tuple[Ring, ...]
    """From each pipeline rank to the next, and from the last to the first."""


def _fingerprints(wiring: Wiring, groups: NDArray[np.int64]) -> list[bytes]:
    """Equal for the rows of `groups` whose traffic and compute take equally long."""
    domain = wiring.domain(groups) - wiring.domain(groups[:, :1])
    uses_nics = domain.any(1, keepdims=True)
    features = [domain, np.where(uses_nics, groups % wiring.gpus_per_node, 0)]
    # Uplinks can be the limit only if they are thinner than the NICs under them, collide, or are slowed.
    if wiring.oversubscription > 1 or wiring.ecmp_flows or any(part == "uplink" for part, _, _ in wiring.slow):
        pod = wiring.pod(groups) - wiring.pod(groups[:, :1])
        features += [np.where(uses_nics, each, 0) for each in (pod, wiring.pod_fill(groups))]
    if wiring.slow:
        features += [wiring.speed(part, groups) for part in ("gpu", "nvlink")]
        features += [np.where(uses_nics, wiring.speed(part, groups), 1) for part in ("nic", "uplink")]
    return [row.tobytes() for row in np.concatenate(features, axis=1, dtype=float)]


def _groups(ranks: NDArray[np.int64], stride: int, size: int) -> NDArray[np.int64]:
    """[groups, members]: `size` ranks, every `stride`-th."""
    return ranks.reshape(-1, size, stride if size > 1 else 1).transpose(0, 2, 1).reshape(-1, size)


def _rank_group(wiring: Wiring, grid: RankGrid, ranks: NDArray[np.int64]) -> RankGroup:
    ep_groups = _groups(ranks, grid.ep_stride, grid.ep)
    distinct = dict(reversed(list(zip(_fingerprints(wiring, ep_groups), ep_groups[:, 0].tolist(), strict=True))))
    step = int(ep_groups[0, 1] - ep_groups[0, 0]) if grid.ep > 1 else 1
    slowdown = 1 / wiring.speed("gpu", ep_groups).min(0)
    return RankGroup(
        tp=ring_of(wiring, _groups(ranks, 1, grid.tp)),
        cp=ring_of(wiring, _groups(ranks, grid.cp_stride, grid.cp)),
        etp=ring_of(wiring, _groups(ranks, 1, grid.etp)),
        ep_groups=tuple(range(first, first + grid.ep * step, step) for first in sorted(distinct.values())),
        slowdown=tuple(slowdown.tolist()) if slowdown.max() > 1 else (),
    )


def first_group(wiring: Wiring, grid: RankGrid) -> RankGroup:
    if grid.group_size <= grid.pp_stride:  # the pipeline's depth does not matter, so plans can share it
        grid = grid._replace(pp=1, pp_stride=grid.gpus)
    return _first_group(wiring, grid)


@lru_cache(maxsize=1024)
def _first_group(wiring: Wiring, grid: RankGrid) -> RankGroup:
    return _rank_group(wiring, grid, grid.pipeline_ranks()[0, : grid.group_size])


@lru_cache(maxsize=1024)
def pipelines(wiring: Wiring, grid: RankGrid, fold: bool = True) -> tuple[Pipeline, ...]:
    """The job's distinct pipelines, or all of them without `fold`."""
    ranks = grid.pipeline_ranks().reshape(grid.pp, -1, grid.group_size)
    count = ranks.shape[1]
    hops = np.sort(np.stack([ranks, np.roll(ranks, -1, axis=0)], axis=-1))  # [pp, pipeline, member, end]
    if fold:
        group_keys: list[object] = list(_fingerprints(wiring, ranks.reshape(-1, grid.group_size)))
        traits = [np.diff(place(hops)).any((2, 3)) for place in (wiring.domain, wiring.pod, wiring.rail)]
        traits += [wiring.speed(part, hops).min((2, 3)) for part in LINKS]
        hop_keys: list[object] = [row.tobytes() for row in np.stack(traits, -1).reshape(-1, len(traits))]
    else:
        group_keys = hop_keys = list(range(grid.pp * count))
    groups: dict[object, RankGroup] = {}
    found: dict[object, Pipeline] = {}
    for column in range(count):
        key = (tuple(group_keys[column::count]), tuple(hop_keys[column::count]))
        if key not in found:
            for rank, group_key in enumerate(key[0]):
                if group_key not in groups:
                    groups[group_key] = _rank_group(wiring, grid, ranks[rank, column])
            found[key] = Pipeline(
                gpus=ranks[:, column],
                groups=tuple(groups[group_key] for group_key in key[0]),
                links=tuple(ring_of(wiring, hops[rank, column]) for rank in range(grid.pp)),
            )
    return tuple(found.values())


class Replicas(NamedTuple):
    """The ranks that hold the same weights."""

    shards: Ring
    """Those that share out its state."""
    copies: Ring
    """Those that hold the same shard."""


@lru_cache(maxsize=4096)
def replicas(wiring: Wiring, grid: RankGrid, holders: tuple[int, ...], experts: bool, shards: int) -> Replicas:
    """Of the dense weights or the experts of some pipeline ranks that hold the same stages."""
    ranks = grid.pipeline_ranks()[list(holders)]
    if experts:
        by_position = ranks.reshape(-1, grid.ep, grid.ep_stride // grid.etp if grid.ep > 1 else 1, grid.etp)
        alike = by_position.transpose(1, 3, 0, 2).reshape(grid.ep * grid.etp, -1)
    else:
        alike = ranks.reshape(-1, grid.tp).T
    by_shard = np.sort(alike).reshape(len(alike), -1, shards)
    copies = by_shard.swapaxes(1, 2).reshape(-1, by_shard.shape[1])
    return Replicas(ring_of(wiring, by_shard.reshape(-1, shards)), ring_of(wiring, copies))
