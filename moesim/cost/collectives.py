"""NCCL's collectives: their time and their load on links. `size_bytes` is the whole buffer, as in nccl-tests."""

from math import ceil, log2
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.cost.limits import US, Seconds, soft_max
from moesim.hardware.constants import Constants
from moesim.hardware.fabric import LINKS
from moesim.hardware.routes import Ring, Routes
from moesim.hardware.topology import Topology

CHANNELS = 32  # peers that one rank serves at once
COPY_OVERLAP = 8
SWITCH_OVERLAP = 4
LL_PAYLOAD = 0.5  # the low-latency protocol sends a flag with every word
TREE_LEVEL_HOPS = 8  # a level of the tree between domains, in hops inside one


class Transfer(NamedTuple):
    seconds: Seconds
    """With the links to itself."""
    link_s: tuple[Seconds, ...] = (0.0,) * len(LINKS)
    """For how long it keeps the busiest link of each kind in `LINKS` busy, at the payload rate that it reaches."""


def ramped(transfer_s: Seconds, ramp_us: float) -> Seconds:
    """With the best chunk size, filling and draining a pipeline costs the square root of the transfer's time."""
    return transfer_s + (transfer_s * (ramp_us * US)) ** 0.5


class Network:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.constants = constants
        self.nvlink_bytes_per_s = topology.nvlink_gb_per_s * 1e9
        self.nic_bytes_per_s = topology.nic_gbps * 1e9 / 8
        self.host_bytes_per_s = topology.host_link_gb_per_s * 1e9
        self.shares_pcie_port = not topology.has_nvlink
        self.reduces_in_switch = topology.nvlink_kind == "switch"
        self.nics_per_gpu = topology.nics_per_node / topology.gpus_per_node
        self.needs_proxy = topology.needs_proxy
        self.pins_roce_paths = topology.transport == "roce" and topology.load_balancing == "ecmp"

    def link_bytes_per_s(self, routes: Routes) -> NDArray[np.float64]:
        """The full rate of each of their links."""
        return routes.lanes * np.where(routes.kinds == "nvlink", self.nvlink_bytes_per_s, self.nic_bytes_per_s)

    def collective(self, op: str, ring: Ring, size_bytes: Any) -> Transfer:
        """Even traffic. `sendrecv` passes the whole buffer to the next member."""
        if ring.size == 1:
            return Transfer(0.0)
        c, local, crosses = self.constants, ring.size / ring.domains, ring.domains > 1
        others, other_domains = 1 - 1 / ring.size, 1 - 1 / ring.domains
        # For a byte through one GPU's NVLink, and through one domain's NICs and its share of the uplinks.
        nvlink_s = 1 / (ring.nvlink_lanes * self.nvlink_bytes_per_s * c.nvlink_efficiency) if ring.nvlink_lanes else 0
        nic_s, uplink_s = (
            1 / (lanes * self.nic_bytes_per_s * c.nic_efficiency)
            for lanes in (ring.nic_lanes, ring.all_to_all_uplink_lanes if op == "alltoall" else ring.uplink_lanes)
        )

        def on_links(nvlink: float, between_domains: float) -> tuple[float, ...]:
            """From the bytes that each carries for a byte of the buffer."""
            return nvlink * nvlink_s, between_domains * nic_s, between_domains * uplink_s

        if op == "sendrecv":
            byte_s = on_links(1, local)
            seconds = self.direct_s(size_bytes * max(byte_s), size_bytes, 2, min(ring.domains, 2))
        elif op == "alltoall":
            byte_s = on_links(others if ring.exits_over_nvlink else 1 - 1 / local, other_domains * local)
            seconds = self.direct_s(size_bytes * max(byte_s), size_bytes, ring.size, ring.domains)
        elif op == "all_reduce":
            byte_s = on_links(2 * others, 2 * others)
            wire_s, in_switch = max(byte_s), on_links(1 / c.switch_reduce_efficiency, 2 * other_domains)
            hops = 2 * min(ring.size - 1, local - 1 + TREE_LEVEL_HOPS * log2(ring.domains))
            sent_bytes = size_bytes * 2 * others
            seconds = self.ring_s(size_bytes * wire_s, sent_bytes, hops, crosses)
            switch_s = soft_max(SWITCH_OVERLAP, in_switch[0], max(in_switch[1:]))
            if self.reduces_in_switch and switch_s < wire_s:
                switched_s = self.ring_s(size_bytes * switch_s, sent_bytes, hops, crosses, c.switch_reduce_ramp)
                seconds, byte_s = np.minimum(seconds, switched_s), in_switch
        else:
            byte_s = on_links(others, others)
            seconds = self.ring_s(size_bytes * max(byte_s), size_bytes * others, ring.size - 1, crosses)
        return Transfer(seconds, tuple(size_bytes * each for each in byte_s))

    def direct_s(self, wire_s: Seconds, copied_bytes: Any, ranks: int, domains: int) -> Seconds:
        """Sends between pairs that take `wire_s` on the busiest link. A rank copies its own slice too."""
        c = self.constants
        idle_channels = ceil(ranks / CHANNELS) * CHANNELS / max(ranks, CHANNELS)  # in the last round
        copy_s = copied_bytes * (idle_channels / (c.nccl_copy_gb_per_s * 1e9))
        latency_us = c.nccl_latency_us + c.nccl_peer_us * ranks
        if domains > 1:
            latency_us += c.nic_latency_us + c.nccl_proxy_us + c.nic_peer_us * ranks * (1 - 1 / domains)
        return latency_us * US + ramped(soft_max(COPY_OVERLAP, wire_s, copy_s), c.nccl_ramp_us)

    def ring_s(self, wire_s: Seconds, sent_bytes: Any, hops: float, crosses: bool, ramps: float = 1) -> Seconds:
        """A ring or a tree, with the faster of the low-latency and the bulk protocol."""
        c = self.constants
        larger, smaller = (np.maximum, np.minimum) if isinstance(wire_s, np.ndarray) else (max, min)
        flagged_s = larger(wire_s / LL_PAYLOAD, sent_bytes / (c.nccl_ll_gb_per_s * 1e9))
        low_latency_s = c.nccl_ll_hop_us * hops * US + flagged_s * (c.nccl_ll_nic_slowdown if crosses else 1)
        ramp_us = ramps * c.nccl_ramp_us * (1 if crosses else c.nccl_ring_ramp)
        bulk_s = (c.nccl_bulk_us + c.nccl_hop_us * hops) * US + ramped(wire_s, ramp_us)
        return (c.nccl_latency_us + c.nic_latency_us * crosses) * US + smaller(low_latency_s, bulk_s)
