"""The time of NCCL's collectives, in seconds. `size_bytes` is the whole buffer, as nccl-tests counts it."""

from typing import Any

from moesim.cost.kernels import US, Seconds
from moesim.hardware.constants import Constants
from moesim.hardware.routes import Ring
from moesim.hardware.topology import Topology


class Network:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.constants = constants
        self.nvlink_bytes_per_s = topology.nvlink_gb_per_s * 1e9
        self.nic_bytes_per_s = topology.nic_gbps * 1e9 / 8

    def collective_s(self, op: str, ring: Ring, size_bytes: Any) -> Seconds:
        """Even traffic. `sendrecv` passes the whole buffer to the next member."""
        if ring.size == 1:
            return 0.0
        c, local = self.constants, ring.size / ring.domains
        others, other_domains = 1 - 1 / ring.size, 1 - 1 / ring.domains
        # What crosses one GPU's NVLink and one domain's NICs, as shares of the buffer.
        if op == "alltoall":
            nvlink, nic = (1 - 1 / local) / (1 if ring.domains == 1 else ring.domains), other_domains * local
        elif op == "sendrecv":
            nvlink, nic = 1, local
        elif op == "all_reduce":
            nvlink, nic = min(2 * others, (1 + 1 / local) / c.switch_reduce_efficiency), 2 * other_domains
        else:
            nvlink, nic = others, others
        nvlink_s = nvlink / (ring.nvlink_lanes * self.nvlink_bytes_per_s) if ring.nvlink_lanes else 0
        nic_s = nic / (ring.nic_lanes * self.nic_bytes_per_s) if ring.nic_lanes else 0
        per_byte_s = max(nvlink_s / c.nvlink_efficiency, nic_s / c.nic_efficiency, self.copy_s(op == "alltoall"))
        steps = {"all_reduce": 2 * ring.size, "sendrecv": 2}.get(op, ring.size)
        return self.call_s(size_bytes * per_byte_s, steps, ring.domains > 1)

    def copy_s(self, size_bytes: Any) -> Seconds:
        """NCCL's channels copy a rank's own slice too, which limits small groups."""
        return size_bytes / (self.nvlink_bytes_per_s * self.constants.nccl_copy_rate)

    def call_s(self, transfer_s: Seconds, steps: int, leaves_domain: bool) -> Seconds:
        """A whole NCCL call around `transfer_s` on its busiest link."""
        c = self.constants
        latency_us = c.nccl_latency_us + c.nccl_hop_us * steps + c.nic_latency_us * leaves_domain
        return latency_us * US + transfer_s + (transfer_s * c.nccl_ramp_us * US) ** 0.5
