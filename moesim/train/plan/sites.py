"""Folds the GPUs of a job into the few places that behave differently.

Ranks that wait for one another in every layer form a site. One site on each pipeline rank forms a pipeline, which runs
alone until the gradients are reduced. Sites that are wired alike and equally fast count once, and so do pipelines.
"""

from functools import lru_cache
from math import lcm
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.hardware.fabric import Wiring
from moesim.hardware.routes import Ring, ring_of

_PARTS = ("gpu", "nvlink", "nic", "uplink")


class Site(NamedTuple):
    tp: Ring
    cp: Ring
    etp: Ring
    ep_groups: tuple[range, ...]
    """Its expert-parallel groups that differ."""
    slowdown: tuple[float, ...]
    """Of the slowest GPU at each expert-parallel position; empty if all are healthy."""


class Pipeline(NamedTuple):
    first_ranks: tuple[int, ...]
    sites: tuple[Site, ...]
    links: tuple[Ring, ...]
    """From each pipeline rank to the next, and from the last to the first."""


def _fingerprints(wiring: Wiring, groups: NDArray[np.int64]) -> list[bytes]:
    """Equal for the rows of `groups` whose traffic and compute take equally long."""
    domain = wiring.domain(groups) - wiring.domain(groups[:, :1])
    pod = wiring.pod(groups) - wiring.pod(groups[:, :1])
    uses_nics = domain.any(1, keepdims=True)
    # Uplinks can be the limit only if they are thinner than the NICs beneath them, or slowed.
    thin = wiring.oversubscription > 1 or any(part == "uplink" for part, _, _ in wiring.slow)
    pod_gpus = wiring.gpus_per_node * wiring.nodes_per_leaf
    pod_fill = np.minimum(wiring.gpus - wiring.pod(groups) * pod_gpus, pod_gpus)
    features = [domain, uses_nics * (groups % wiring.gpus_per_node), uses_nics * thin * (pod * pod_gpus + pod_fill)]
    if wiring.slow:
        features += [wiring.speed(part, groups) ** (uses_nics | (part in _PARTS[:2])) for part in _PARTS]
    return [row.tobytes() for row in np.concatenate(features, axis=1, dtype=float)]


def _groups(ranks: NDArray[np.int64], stride: int, size: int) -> NDArray[np.int64]:
    return ranks.reshape(-1, size, stride).transpose(0, 2, 1).reshape(-1, size)


def _site(wiring: Wiring, ranks: NDArray[np.int64], tp: int, cp: int, etp: int, ep: int) -> Site:
    ep_groups = _groups(ranks, etp, ep)
    distinct = dict(reversed(list(zip(_fingerprints(wiring, ep_groups), ep_groups[:, 0].tolist(), strict=True))))
    slowdown = 1 / wiring.speed("gpu", ep_groups).min(0)
    return Site(
        tp=ring_of(wiring, _groups(ranks, 1, tp)),
        cp=ring_of(wiring, _groups(ranks, tp, cp)),
        etp=ring_of(wiring, _groups(ranks, 1, etp)),
        ep_groups=tuple(range(first, first + ep * etp, etp) for first in sorted(distinct.values())),
        slowdown=tuple(slowdown.tolist()) if slowdown.max() > 1 else (),
    )


@lru_cache(maxsize=1024)
def pipelines(wiring: Wiring, tp: int, cp: int, etp: int, ep: int, pp: int, fold: bool = True) -> tuple[Pipeline, ...]:
    """The job's distinct pipelines, or all of them without `fold`. Ranks are in Megatron's order, tp-cp-ep-dp-pp."""
    size = lcm(tp * cp, etp * ep)
    ranks = np.arange(wiring.gpus).reshape(pp, -1, size)
    count = ranks.shape[1]
    hops = np.sort(np.stack([ranks, np.roll(ranks, -1, axis=0)], axis=-1))  # [pp, pipeline, member, end]
    if fold:
        site_keys: list[object] = list(_fingerprints(wiring, ranks.reshape(-1, size)))
        remote, far = (np.diff(place(hops))[..., 0] != 0 for place in (wiring.domain, wiring.pod))
        speeds = [wiring.speed(part, hops).min((2, 3)) for part in _PARTS[1:]]
        hop_keys: list[object] = [
            row.tobytes() for row in np.stack([remote.any(2), far.any(2), *speeds], -1).reshape(-1, 5)
        ]
    else:
        site_keys = hop_keys = list(range(pp * count))
    sites: dict[object, Site] = {}
    found: dict[object, Pipeline] = {}
    for column in range(count):
        key = (tuple(site_keys[column::count]), tuple(hop_keys[column::count]))
        if key not in found:
            for rank, site_key in enumerate(key[0]):
                if site_key not in sites:
                    sites[site_key] = _site(wiring, ranks[rank, column], tp, cp, etp, ep)
            found[key] = Pipeline(
                first_ranks=tuple(ranks[:, column, 0].tolist()),
                sites=tuple(sites[site_key] for site_key in key[0]),
                links=tuple(ring_of(wiring, hops[rank, column]) for rank in range(pp)),
            )
    return tuple(found.values())


class Replicas(NamedTuple):
    """The ranks that hold the same weights."""

    shards: Ring
    """Those that share out its state."""
    copies: Ring
    """Those that hold the same shard."""


@lru_cache(maxsize=4096)
def replicas(wiring: Wiring, pp: int, pipeline_ranks: tuple[int, ...], stride: int, shards: int) -> Replicas:
    """Among the GPUs of `pipeline_ranks` (two under DualPipe), every `stride`-th holds the same weights."""
    ranks = np.arange(wiring.gpus).reshape(pp, -1)[sorted(pipeline_ranks)].ravel()
    copies = _groups(ranks, stride * shards, len(ranks) // (stride * shards))
    return Replicas(ring_of(wiring, _groups(ranks, stride, shards)), ring_of(wiring, copies))
