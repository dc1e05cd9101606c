"""The cluster as a graph of GPUs, NVSwitches, NICs, leaves and spines.

Capacities are in lanes: multiples of one NVLink port's or one NIC's rate. So the graph depends only on the wiring, and
is reused when rates change.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from moesim.base.errors import InputError
from moesim.hardware.topology import Topology

if TYPE_CHECKING:
    import networkx as nx

SPINE = "spines"


class Wiring(NamedTuple):
    """Where each rank of a job sits. Methods take one rank or an array of them."""

    gpus: int
    gpus_per_node: int
    gpus_per_domain: int
    """Those that the job uses, which in a rack may be fewer than it has."""
    mesh_peers: int
    """Direct links of a GPU, or 0 behind a switch."""
    nics_per_node: int
    rails: bool
    nodes_per_leaf: int
    oversubscription: float
    pxn: bool
    slow: tuple[tuple[str, int, float], ...]

    def domain(self, rank: Any) -> Any:
        return rank // self.gpus_per_domain

    @property
    def ports_per_node(self) -> int:
        """The NICs of one GPU, if it has several, act as one port."""
        return min(self.nics_per_node, self.gpus_per_node)

    def rail(self, rank: Any) -> Any:
        return rank % self.gpus_per_node * self.ports_per_node // self.gpus_per_node

    def nic(self, rank: Any) -> Any:
        return rank // self.gpus_per_node * self.ports_per_node + self.rail(rank)

    def pod(self, rank: Any) -> Any:
        """Nodes under the same leaf, or the same set of rail leaves."""
        return rank // self.gpus_per_node // self.nodes_per_leaf

    def leaf(self, rank: Any) -> Any:
        return self.pod(rank) * self.ports_per_node + self.rail(rank) if self.rails else self.pod(rank)

    def speed(self, part: str, rank: Any) -> Any:
        """Share of normal speed of the `gpu`, `nvlink`, `nic` or `uplink` that serves `rank`."""
        owner = {"nic": self.nic, "uplink": self.leaf}.get(part, lambda rank: rank)
        speed = 1.0 + 0 * rank
        for slow_part, slow_rank, share in self.slow:
            if slow_part == part:
                speed = speed * share ** (owner(rank) == owner(slow_rank))
        return speed


def wire(topology: Topology, gpus: int, lockstep: int = 1) -> Wiring:
    """Place `gpus` ranks in order. A job larger than a rack takes equal parts that keep `lockstep` ranks together."""
    for slow in topology.slow:
        if slow.rank >= gpus:
            raise InputError(f"topology.slow names rank {slow.rank}, but gpus = {gpus}. Choose 0 to {gpus - 1}.")
    domain = topology.gpus_per_domain
    if gpus > domain:
        parts = range(domain, max(domain // 3, 1), -topology.gpus_per_node)
        whole = [size for size in parts if size % lockstep == 0 or lockstep % size == 0]
        domain = next((size for size in whole if gpus % size == 0), whole[0] if whole else domain)
    # A leaf that serves one rack serves the part of it that the job uses.
    leaf_racks, odd_nodes = divmod(topology.nodes_per_leaf, topology.nodes_per_domain)
    return Wiring(
        gpus=gpus,
        gpus_per_node=topology.gpus_per_node,
        gpus_per_domain=domain,
        mesh_peers=max(topology.gpus_per_domain - 1, 1) if topology.nvlink_kind == "mesh" else 0,
        nics_per_node=topology.nics_per_node,
        rails=topology.fabric == "rail",
        nodes_per_leaf=topology.nodes_per_leaf if odd_nodes else leaf_racks * domain // topology.gpus_per_node,
        oversubscription=topology.oversubscription,
        pxn=topology.pxn and topology.fabric == "rail",
        slow=tuple((slow.part, slow.rank, slow.speed) for slow in topology.slow),
    )


def build_graph(wiring: Wiring, ranks: Iterable[int]) -> "nx.DiGraph":
    """The part of the cluster that joins `ranks`. Every link has a `kind` and `lanes`.

    The job's other groups do the same work at the same time, so a link that also serves GPUs outside `ranks` counts
    only this group's share. The spines act as one switch, since traffic is spread over them.
    """
    import networkx as nx

    graph = nx.DiGraph()
    members = list(ranks)
    pod_gpus = wiring.gpus_per_node * wiring.nodes_per_leaf
    starts = {rank - rank % pod_gpus for rank in members}
    nearby = [rank for start in starts for rank in range(start, min(start + pod_gpus, wiring.gpus))]
    on_nic, all_on_nic = (Counter(map(wiring.nic, group)) for group in (members, nearby))
    on_leaf, all_on_leaf = (Counter(map(wiring.leaf, group)) for group in (members, nearby))
    port_lanes = wiring.nics_per_node / wiring.ports_per_node
    leaf_lanes = (
        wiring.nodes_per_leaf * (port_lanes if wiring.rails else wiring.nics_per_node) / wiring.oversubscription
    )

    def join(one: str, other: str, kind: str, lanes: float) -> None:
        graph.add_edges_from([(one, other), (other, one)], kind=kind, lanes=lanes)

    for rank in members:
        gpu, nic, leaf = f"gpu {rank}", wiring.nic(rank), wiring.leaf(rank)
        if wiring.mesh_peers:
            for peer in (peer for peer in members if peer < rank and wiring.domain(peer) == wiring.domain(rank)):
                slower = min(wiring.speed("nvlink", rank), wiring.speed("nvlink", peer))
                join(gpu, f"gpu {peer}", "nvlink", slower / wiring.mesh_peers)
        else:
            join(gpu, f"nvswitch {wiring.domain(rank)}", "nvlink", wiring.speed("nvlink", rank))
        join(gpu, f"nic {nic}", "pcie", float("inf"))
        nic_share, leaf_share = on_nic[nic] / all_on_nic[nic], on_leaf[leaf] / all_on_leaf[leaf]
        join(f"nic {nic}", f"leaf {leaf}", "nic", port_lanes * nic_share * wiring.speed("nic", rank))
        join(f"leaf {leaf}", SPINE, "uplink", leaf_lanes * leaf_share * wiring.speed("uplink", rank))
    return graph
