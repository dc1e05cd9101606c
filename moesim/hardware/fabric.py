"""The cluster as a graph of GPUs, NVSwitches, NICs, leaves and spines.

Capacities are in lanes: multiples of one NVLink port's or one NIC's rate. So the graph depends only on the wiring, and
is reused when rates change.
"""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moesim.base.errors import InputError
from moesim.hardware.ecmp import collision_factor
from moesim.hardware.slurm import leaf_of_each_host
from moesim.hardware.topology import NAMED_ALLOCATIONS, Topology

if TYPE_CHECKING:
    import networkx as nx

SPINE = "spines"
PCIE_NEIGHBOURS = 2
LINKS = ("nvlink", "nic", "uplink")
"""The kinds of link that traffic shares. `nvlink` is whatever joins the GPUs of a domain."""


class Wiring(NamedTuple):
    """Where each rank of a job sits. Methods take one rank or an array of them."""

    gpus: int
    gpus_per_node: int
    gpus_per_domain: int
    """Those that the job uses, which in a rack may be fewer than it has."""
    mesh_peers: int
    """Direct links of a GPU, or 0 behind a switch."""
    pcie: bool
    host_lanes: float
    """A GPU's share of a PCIe host, up to its own port's rate."""
    nics_per_node: int
    rails: bool
    rail_only: bool
    nodes_per_leaf: int
    node_pods: bytes
    """Each node's pod, as int32, unless the job is packed. Bytes, because they keep their hash."""
    oversubscription: float
    ecmp_flows: int
    """For each connection; 0 under adaptive routing."""
    bad_hashes: bool
    pxn: bool
    slow: tuple[tuple[str, int, float], ...]

    def domain(self, rank: Any) -> Any:
        return rank // self.gpus_per_domain

    def node(self, rank: Any) -> Any:
        return rank // self.gpus_per_node

    @property
    def ports_per_node(self) -> int:
        """The NICs of one GPU, if it has several, act as one port."""
        return min(self.nics_per_node, self.gpus_per_node)

    def rail(self, rank: Any) -> Any:
        return rank % self.gpus_per_node * self.ports_per_node // self.gpus_per_node

    def nic(self, rank: Any) -> Any:
        return self.node(rank) * self.ports_per_node + self.rail(rank)

    def pod(self, rank: Any) -> Any:
        """Nodes under the same leaf, or the same set of rail leaves."""
        if self.node_pods:
            return np.frombuffer(self.node_pods, np.int32)[self.node(rank)].astype(np.int64)
        return self.node(rank) // self.nodes_per_leaf

    def leaf(self, rank: Any) -> Any:
        return self.pod(rank) * self.ports_per_node + self.rail(rank) if self.rails else self.pod(rank)

    def pod_fill(self, rank: Any) -> Any:
        """The share of its pod's nodes that send. Around a job that is not packed, other jobs fill every pod."""
        if self.node_pods:
            return 1.0 + 0 * rank
        nodes = self.gpus / self.gpus_per_node
        if self.rails:  # a last, partial node is on some rails only
            nodes = np.ceil(nodes - rank % self.gpus_per_node / self.gpus_per_node)
        return np.minimum(nodes / self.nodes_per_leaf - self.pod(rank), 1)

    def collisions(self, connections_per_gpu: float) -> float:
        """The load of the job's busiest uplink over the average's, when each GPU has so many connections over them."""
        if not self.ecmp_flows:
            return 1.0
        rails = self.ports_per_node if self.rails else 1
        flows = self.nodes_per_leaf * self.gpus_per_node / rails * connections_per_gpu * self.ecmp_flows
        uplinks = self.nodes_per_leaf * self.nics_per_node / rails / self.oversubscription
        leaves = rails * len(np.unique(self.pod(np.arange(0, self.gpus, self.gpus_per_node))))
        return collision_factor(max(round(flows), 1), max(round(uplinks), 1), leaves, self.bad_hashes)

    def scale_up_lanes(self, groups: Any) -> float:
        """Of each member of `groups`, whose last axis holds ranks in rising order. PCIe neighbours skip the host."""
        leaves_pair = (np.diff(groups // PCIE_NEIGHBOURS) != 0) & (np.diff(self.domain(groups)) == 0)
        return self.host_lanes if leaves_pair.any() else 1

    def speed(self, part: str, rank: Any) -> Any:
        """Share of normal speed of the `gpu`, `nvlink`, `nic` or `uplink` that serves `rank`."""
        owners = {"nic": self.nic, "uplink": self.leaf, "node": self.node}
        speed = 1.0 + 0 * rank
        for slow_part, slow_rank, share in self.slow:
            if slow_part == part or (slow_part == "node" and part != "uplink"):
                owner = owners.get(slow_part, lambda rank: rank)
                speed = speed * share ** (owner(rank) == owner(slow_rank))
        return speed


@lru_cache(maxsize=256)
def wire(topology: Topology, gpus: int, together: int = 1, bad_hashes: bool = False) -> Wiring:
    """Place `gpus` ranks in order. A job larger than a rack takes equal parts that keep ranks `together`."""
    for slow in topology.slow:
        if slow.rank >= gpus:
            raise InputError(f"topology.slow names rank {slow.rank}, but gpus = {gpus}. Choose 0 to {gpus - 1}.")
    domain, pcie = topology.gpus_per_domain, not topology.has_nvlink
    if gpus > domain and topology.allocation in NAMED_ALLOCATIONS:
        parts = range(domain, max(domain // 3, 1), -topology.gpus_per_node)
        whole = [size for size in parts if size % together == 0 or together % size == 0]
        domain = next((size for size in whole if gpus % size == 0), whole[0] if whole else domain)
    # A leaf that serves one rack serves the part of it that the job uses.
    leaf_racks, odd_nodes = divmod(topology.nodes_per_leaf, topology.nodes_per_domain)
    return Wiring(
        gpus=gpus,
        gpus_per_node=topology.gpus_per_node,
        gpus_per_domain=domain,
        mesh_peers=max(topology.gpus_per_domain - 1, 1) if topology.nvlink_kind == "mesh" else 0,
        pcie=pcie,
        host_lanes=min(topology.pcie_host_gb_per_s / min(gpus, domain) / topology.nvlink_gb_per_s, 1) or 1,
        nics_per_node=topology.nics_per_node,
        rails=topology.fabric != "fat-tree",
        rail_only=topology.fabric == "rail-only",
        nodes_per_leaf=topology.nodes_per_leaf if odd_nodes else leaf_racks * domain // topology.gpus_per_node,
        node_pods=np.array(_node_pods(topology, gpus, domain), np.int32).tobytes(),
        oversubscription=topology.oversubscription,
        ecmp_flows=topology.qps_per_connection if topology.load_balancing == "ecmp" else 0,
        bad_hashes=bad_hashes,
        pxn=topology.pxn and topology.fabric != "fat-tree" and not pcie,
        slow=tuple((slow.part, slow.rank, slow.speed) for slow in topology.slow),
    )


def _node_pods(topology: Topology, gpus: int, gpus_per_domain: int) -> list[int]:
    if topology.allocation == "packed":
        return []
    first_ranks = range(0, gpus, topology.gpus_per_node)
    if topology.allocation == "scattered":
        pod_gpus = topology.nodes_per_leaf * topology.gpus_per_node  # a rack may be under several leaves
        return np.unique([rank - rank % gpus_per_domain % pod_gpus for rank in first_ranks], return_inverse=True)[
            1
        ].tolist()
    leaves = leaf_of_each_host(topology.allocation, topology.leaf_hosts)
    if len(leaves) < len(first_ranks):
        raise InputError(
            f"topology.allocation lists {len(leaves)} hosts, but gpus = {gpus} needs {len(first_ranks)}. List them "
            "all, or use packed or scattered."
        )
    return leaves[: len(first_ranks)]


def scale_up_switch(wiring: Wiring, rank: int) -> str:
    return f"{'pcie switch' if wiring.pcie else 'nvswitch'} {wiring.domain(rank)}"


def spine_above(wiring: Wiring, rank: int) -> str:
    return f"{SPINE} of rail {wiring.rail(rank)}" if wiring.rail_only else SPINE


def link_name(wiring: Wiring, kind: str, rank: int) -> str:
    """Of the link of that kind that carries what `rank` sends."""
    if kind == "nvlink":
        return f"gpu {rank} to {'its peers' if wiring.mesh_peers else scale_up_switch(wiring, rank)}"
    leaf = f"leaf {wiring.leaf(rank)}"
    return f"nic {wiring.nic(rank)} to {leaf}" if kind == "nic" else f"{leaf} to {spine_above(wiring, rank)}"


def build_graph(wiring: Wiring, ranks: Iterable[int]) -> "nx.DiGraph":
    """The part of the cluster that joins `ranks`. Every link has a `kind` and `lanes`.

    The job's other groups do the same work at the same time, so a link that also serves GPUs outside `ranks` counts
    only this group's share. The spines act as one switch; under ECMP, collisions take their toll of the uplinks.
    """
    import networkx as nx

    graph, members, node_gpus = nx.DiGraph(), list(ranks), wiring.gpus_per_node
    starts = {rank - rank % node_gpus for rank in members}
    nearby = [rank for start in starts for rank in range(start, min(start + node_gpus, wiring.gpus))]
    on_nic, all_on_nic = (Counter(map(wiring.nic, group)) for group in (members, nearby))
    on_leaf = Counter(map(wiring.leaf, members))
    # One connection to each domain under another leaf.
    domains_in = Counter(pod for _, pod in {(wiring.domain(rank), wiring.pod(rank)) for rank in members})
    collisions = {pod: wiring.collisions(max(domains_in.total() - own, 1)) for pod, own in domains_in.items()}
    gpu_uplink_lanes = wiring.nics_per_node / node_gpus / wiring.oversubscription
    scale_up_lanes = wiring.scale_up_lanes(np.array(members))

    def join(one: str, other: str, kind: str, lanes: float) -> None:
        graph.add_edges_from([(one, other), (other, one)], kind=kind, lanes=float(lanes))

    for rank in members:
        gpu, nic, leaf = f"gpu {rank}", wiring.nic(rank), wiring.leaf(rank)
        if wiring.mesh_peers:
            for peer in (peer for peer in members if peer < rank and wiring.domain(peer) == wiring.domain(rank)):
                slower = min(wiring.speed("nvlink", rank), wiring.speed("nvlink", peer))
                join(gpu, f"gpu {peer}", "nvlink", slower / wiring.mesh_peers)
        else:
            join(gpu, scale_up_switch(wiring, rank), "nvlink", scale_up_lanes * wiring.speed("nvlink", rank))
        join(gpu, f"nic {nic}", "pcie", float("inf"))
        port_lanes = wiring.nics_per_node / wiring.ports_per_node * on_nic[nic] / all_on_nic[nic]
        join(f"nic {nic}", f"leaf {leaf}", "nic", port_lanes * wiring.speed("nic", rank))
        uplink_lanes = on_leaf[leaf] * gpu_uplink_lanes / wiring.pod_fill(rank) / collisions[wiring.pod(rank)]
        join(f"leaf {leaf}", spine_above(wiring, rank), "uplink", uplink_lanes * wiring.speed("uplink", rank))
    return graph
