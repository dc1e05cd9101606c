"""Paths through the graph, compiled once so that a traffic matrix becomes link loads in one NumPy step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.hardware.fabric import Wiring, build_graph, scale_up_switch, spine_above

CELLS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Routes:
    """The links that carry traffic between the ranks of one group."""

    links: list[tuple[str, str]]
    kinds: NDArray[np.str_]
    lanes: NDArray[np.float64]
    pairs: NDArray[np.int64]
    """Flat (source, destination) indices, grouped by the link that they cross."""
    first_pair: NDArray[np.int64]

    def loads(self, traffic: NDArray[np.float32]) -> NDArray[np.float64]:
        """[routing samples, source, destination] to [routing samples, link], in the same unit."""
        flat = traffic.reshape(len(traffic), -1)
        loads = np.zeros((len(flat), len(self.links)))
        step = max(CELLS_AT_ONCE // max(len(self.pairs), 1), 1)
        for start in range(0, len(flat) if self.links else 0, step):
            crossing = flat[start : start + step].take(self.pairs, axis=1)
            loads[start : start + step] = np.add.reduceat(crossing, self.first_pair, axis=1)
        return loads


@lru_cache(maxsize=64)
def compile_routes(wiring: Wiring, ranks: range, pxn: bool) -> Routes:
    """Inside a domain traffic takes NVLink; otherwise NIC, leaf, and the spines if the leaves differ.

    With `pxn` it first crosses NVLink to the GPU of its own node that is on the receiver's rail. On a
    rail-only fabric that GPU may be in another group, which loads the sender's links in the same way.
    """
    graph = build_graph(wiring, ranks)
    links = list(graph.edges)
    number = {link: index for index, link in enumerate(links)}
    rank, size = np.array(ranks), len(ranks)
    source, target = np.divmod(np.arange(size * size), size)
    remote = wiring.domain(rank)[source] != wiring.domain(rank)[target]

    exit_gpu, other_rail = np.where(remote, source, target), np.zeros_like(remote)
    if pxn:
        wanted = rank[source] - rank[source] % wiring.gpus_per_node + rank[target] % wiring.gpus_per_node
        relay = np.minimum(np.searchsorted(rank, wanted), size - 1)
        other_rail = remote & (wiring.rail(rank)[source] != wiring.rail(rank)[target])
        exit_gpu = np.where(other_rail & (rank[relay] == wanted), relay, exit_gpu)

    def both_ways(inner: Sequence[str], outer: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        ends = list(zip(inner, outer, strict=True))
        return np.array([number[a, b] for a, b in ends]), np.array([number[b, a] for a, b in ends])

    gpus, leaves = [f"gpu {r}" for r in ranks], [f"leaf {wiring.leaf(r)}" for r in ranks]
    on_nvlink = exit_gpu != source
    if wiring.mesh_peers:
        direct = np.array([[number.get((one, other), -1) for other in gpus] for one in gpus])
        hops = [(on_nvlink, direct[source, exit_gpu])]
    else:
        out, back = both_ways(gpus, [scale_up_switch(wiring, r) for r in ranks])
        on_nvlink |= other_rail & wiring.rail_only
        hops = [(on_nvlink, out[source]), (on_nvlink, back[exit_gpu])]
        if wiring.pcie:  # the NIC is on the far side of the GPU's port
            hops += [(remote, out[exit_gpu]), (remote, back[target])]
    out, back = both_ways([f"nic {wiring.nic(r)}" for r in ranks], leaves)
    hops += [(remote, out[exit_gpu]), (remote, back[target])]
    out, back = both_ways(leaves, [spine_above(wiring, r) for r in ranks])
    leaf = wiring.pod(rank) if wiring.rail_only else wiring.leaf(rank)
    between_leaves = remote & (leaf[exit_gpu] != leaf[target])
    hops += [(between_leaves, out[exit_gpu]), (between_leaves, back[target])]

    link_of = np.concatenate([link[used] for used, link in hops])
    order = np.argsort(link_of, kind="stable")
    used_links, first_pair = np.unique(link_of[order], return_index=True)
    return Routes(
        links=[links[index] for index in used_links],
        kinds=np.array([graph.edges[links[index]]["kind"] for index in used_links], str),
        lanes=np.array([graph.edges[links[index]]["lanes"] for index in used_links]),
        pairs=np.concatenate([np.flatnonzero(used) for used, _ in hops])[order],
        first_pair=first_pair,
    )


class Ring(NamedTuple):
    """What a collective over a group can use. It runs at the pace of its slowest link."""

    size: int
    domains: int
    nvlink_lanes: float
    """Of each member; 0 if its traffic does not use them."""
    nic_lanes: float = inf
    uplink_lanes: float = inf
    """Both of the members of one domain together."""
    all_to_all_uplink_lanes: float = inf
    """The same when every member sends to every other, which loads the uplinks more."""
    exits_over_nvlink: bool = False
    """Traffic for other domains crosses a GPU's scale-up link too: to change rail, or because that link is PCIe."""


def ring_of(wiring: Wiring, groups: NDArray[np.int64]) -> Ring:
    """The worst ring among `groups`, a [groups, members] array of ranks in rising order, all running at once."""
    size = groups.shape[1]
    if size == 1:
        return Ring(1, 1, 0)
    domains = int((np.diff(wiring.domain(groups)) != 0).sum(1).max()) + 1
    pods = int((np.diff(wiring.pod(groups)) != 0).sum(1).max()) + 1
    local = size / domains
    nvlink = wiring.scale_up_lanes(groups) * float(wiring.speed("nvlink", groups).min())
    if wiring.mesh_peers:
        nvlink *= min((local - 1 or 1) / wiring.mesh_peers, 1)
    if domains == 1:
        return Ring(size, 1, nvlink)
    members = local * wiring.nics_per_node / wiring.gpus_per_node
    changes_rail = wiring.rail_only and local == 1 and bool(np.diff(wiring.rail(groups)).any())
    exits = wiring.pcie or changes_rail
    nic = members * float(wiring.speed("nic", groups).min())
    ring = Ring(size, domains, nvlink if local > 1 or exits else 0, nic, exits_over_nvlink=exits)
    if pods == 1:
        return ring
    uplink = members * float(wiring.speed("uplink", groups).min()) / wiring.oversubscription
    # A ring enters and leaves a leaf once, however many of its domains are under it. Where other jobs take their share
    # of the uplinks, the leaf with the fewest sets the pace.
    in_pod = domains / pods
    if wiring.node_pods:
        begins_pod = np.diff(wiring.pod(groups), prepend=-1) != 0
        in_pod = min(in_pod, max(float(np.diff(np.flatnonzero(np.append(begins_pod, True))).min()) / local, 1))
    remote = domains - in_pod
    return ring._replace(
        uplink_lanes=uplink * in_pod / wiring.collisions(1 / in_pod),
        all_to_all_uplink_lanes=uplink * (domains - 1) / remote / wiring.collisions(remote),
    )
