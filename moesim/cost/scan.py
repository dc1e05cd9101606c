"""The time of a recurrent mixer's scan on an otherwise idle GPU. Formula and worked example: docs/costs.md."""

from math import hypot

from moesim.cost.limits import US
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import Scan


class ScanModel:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.constants = constants
        self.sms = topology.sms
        self.hbm_bytes_per_s = topology.hbm_tb_per_s * 1e12
        self.bf16_flops_per_s = topology.bf16_tflops * 1e12

    def scan_s(self, kernel: Scan) -> float:
        """The kernels load a tile, multiply it and store it in turn, so traffic and products add up."""
        c = self.constants
        floor_s = kernel.launches * c.kernel_floor_us * US
        hbm_bytes_per_s = self.hbm_bytes_per_s * c.stream_efficiency
        if kernel.rule == "selective":  # no tensor cores: an exponential and a prefix sum for each element of the state
            arithmetic_s = kernel.products * c.selective_scan_ps * 1e-12 / self.sms
            return floor_s + max(arithmetic_s, kernel.bytes / hbm_bytes_per_s)
        # Small tiles keep few loads in flight, so the SMs limit the traffic about as much as HBM does.
        gb_per_sm_s = {"kda": c.kda_gb_per_sm_s, "ssd": c.ssd_gb_per_sm_s}.get(kernel.rule, c.gdn_gb_per_sm_s)
        bytes_per_s = 1 / hypot(1 / hbm_bytes_per_s, 1 / (self.sms * gb_per_sm_s * 1e9))
        products_s = 2 * kernel.products / (self.bf16_flops_per_s * c.mma_sync_share)
        # A walk has a few programs for each head of each sequence. Too few to fill the SMs, they wait on latency.
        walk_s = max(kernel.walk_bytes / bytes_per_s, kernel.walk_chunks * c.scan_chunk_us * US)
        return floor_s + kernel.bytes / bytes_per_s + products_s + walk_s
