"""Which GPUs of which node each replica gets, and its ports."""

from collections.abc import Iterator
from dataclasses import dataclass

from moesim.base.errors import InputError
from moesim.interop.engines.commands import Expanded
from moesim.serve.pools import Pool
from moesim.serve.service import Service

FIRST_PORT, FIRST_RENDEZVOUS_PORT = 8100, 20_000
PORTS_PER_GPU = 10  # an engine takes a few after each that it is given


@dataclass(frozen=True)
class Server:
    """One process: a replica, or its share of one node."""

    pool: Pool
    replica: int
    node_rank: int
    """Within the replica. The first takes the requests."""
    nodes: int
    replica_gpu: int
    """The replica's first, counted over all nodes."""
    gpus_per_node: int

    @property
    def node(self) -> int:
        return self.replica_gpu // self.gpus_per_node + self.node_rank

    @property
    def gpus(self) -> range:
        """Counted within the node."""
        first = self.replica_gpu % self.gpus_per_node
        return range(first, first + self.pool.stage_gpus * self.pool.pp // self.nodes)

    @property
    def host(self) -> Expanded:
        return Expanded(f"${{HOSTS[{self.node}]}}")

    @property
    def leader_host(self) -> Expanded:
        return Expanded(f"${{HOSTS[{self.node - self.node_rank}]}}")

    @property
    def port(self) -> int:
        return FIRST_PORT + PORTS_PER_GPU * self.gpus.start

    @property
    def rendezvous_port(self) -> int:
        return FIRST_RENDEZVOUS_PORT + PORTS_PER_GPU * self.gpus.start

    @property
    def url(self) -> Expanded:
        return Expanded(f"http://{self.host.text}:{self.port}")


def prefix_of(service: Service, pool: Pool) -> str:
    """Of the names of the pool's own fields."""
    return "serve.prefill_" if pool is service.prefill_pool else "serve."


def servers_of(service: Service) -> Iterator[Server]:
    """The pool that decodes comes first. The other starts on a new node, if its replicas would straddle nodes."""
    per_node = service.topology.gpus_per_node
    for pool in reversed(service.pools):
        size, first = pool.stage_gpus * pool.pp, pool.first_gpu
        within_one = first % per_node + pool.gpus <= per_node
        if not within_one and any(gpus % per_node and per_node % gpus for gpus in (size, pool.stage_gpus, pool.tp)):
            raise InputError(
                f"{prefix_of(service, pool)}tp x dp x pp = {pool.tp} x {pool.dp} x {pool.pp} splits a replica unevenly "
                f"over nodes of {per_node} GPUs. Choose degrees that divide a node, or fill whole ones."
            )
        if not within_one and first % min(size, per_node):
            first += -first % per_node
        nodes = max(size // per_node, 1)
        for replica in range(pool.replicas):
            for node_rank in range(nodes):
                yield Server(pool, replica, node_rank, nodes, first + replica * size, per_node)
